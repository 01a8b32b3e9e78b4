"""What an engine is built for, and the folder that keeps engines."""

import hashlib
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.config.inference import InferenceSettings
from agent.models.bundle import Bundle, graph_file
from agent.models.gpu.libraries import Gpu, TensorRT
from agent.system.files import atomic

Shape = tuple[int, int, int, int]

INPUT = "image"
OUTPUT = "features"
SIDE_STEP = 16
# Raise this when the conversion to FP16 or the builder's flags change.
RECIPE_VERSION = 1


def engine_folder(state: Path) -> Path:
    return state / "engines"


@dataclass(frozen=True)
class Profile:
    """The input shapes that an engine accepts. It is tuned for `usual`."""

    smallest: Shape
    usual: Shape
    largest: Shape

    @classmethod
    def of(cls, bundle: Bundle, network: str, settings: InferenceSettings) -> "Profile":
        limits = bundle.manifest.networks[network]
        low, high = limits.min_px, limits.max_px
        batch = min(limits.max_batch, settings.max_batch)
        side = min(max(low, 16 * SIDE_STEP), high)
        return cls((1, low, low, 3), (min(batch, 8), side, side, 3), (batch, high, high, 3))


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@dataclass(frozen=True)
class KeyedFile:
    """`<subject>-<key>-<hash of content><suffix>`: the name alone shows staleness and damage."""

    folder: Path
    subject: str
    key: str
    suffix: str

    def find(self) -> Path | None:
        """The file for this key, if it is whole."""
        for path in self.folder.glob(f"{self.subject}-{self.key}-*{self.suffix}"):
            with suppress(OSError):
                if path == self._path_of(path.read_bytes()):
                    return path
        return None

    def read(self) -> bytes | None:
        path = self.find()
        return path.read_bytes() if path else None

    def write(self, content: bytes) -> Path:
        """Replace whatever is kept on this subject. Writers take turns."""
        path = self._path_of(content)
        with atomic(path) as partial:
            partial.write_bytes(content)
            self.discard()
        return path

    def discard(self) -> None:
        for path in self.folder.glob(f"{self.subject}-*{self.suffix}"):
            path.unlink(missing_ok=True)

    def _path_of(self, content: bytes) -> Path:
        return self.folder / f"{self.subject}-{self.key}-{fingerprint(content)}{self.suffix}"


@dataclass(frozen=True)
class EngineSet:
    """A bundle's engines for one TensorRT and one GPU, whether or not they are built yet."""

    bundle: Bundle
    settings: InferenceSettings
    folder: Path
    tensorrt: TensorRT
    gpu: Gpu | None

    @property
    def networks(self) -> list[str]:
        return list(self.bundle.manifest.networks)

    def profile(self, network: str) -> Profile:
        return Profile.of(self.bundle, network, self.settings)

    def engine(self, network: str) -> KeyedFile:
        model = self.bundle.manifest.sha256.get(graph_file(network), "")
        key = self._key(
            model,
            RECIPE_VERSION,
            self.profile(network),
            self.settings.workspace_mb,
            self.settings.optimization_level,
        )
        # The model is part of the subject so that two bundles can share a folder.
        return KeyedFile(self.folder, f"{network}-{model[:8]}", key, ".engine")

    def timing_cache(self) -> KeyedFile:
        return KeyedFile(self.folder, "timing", self._key(), ".cache")

    def _key(self, *options: object) -> str:
        target = (str(self.tensorrt), platform.machine(), self.gpu and self.gpu.description)
        return fingerprint(repr((target, options)).encode())
