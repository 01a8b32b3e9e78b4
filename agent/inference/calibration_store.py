"""Calibrations on disk: a folder for each, never changed, and a file naming the one in force."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import ValidationError

from agent.config.strict import StrictModel, explain
from agent.errors import UserError
from agent.models.bundle import pack_arrays
from agent.models.classifier import Level
from agent.system.files import atomic

SUMMARY = "calibration.json"
ARRAYS = "arrays.npz"
REPORT = "report.html"
CURRENT = "current"


class Summary(StrictModel):
    format: Literal[1] = 1
    id: str
    created: datetime
    bundle: str
    precision: str
    class_level: Level
    um_per_px: float
    alpha: float
    cells: int
    classes: tuple[str, ...]
    covered: tuple[str, ...]  # the classes for which coverage is claimed
    drift_limits: dict[str, tuple[float, float]]
    sha256: str = ""  # of the arrays


@dataclass(frozen=True)
class Calibration:
    summary: Summary
    arrays: Mapping[str, np.ndarray] = field(repr=False)  # of `Model.to_arrays`
    images: frozenset[str] = field(repr=False)  # digests of the files that it was fitted on


class CalibrationStore:
    def __init__(self, state: Path) -> None:
        self.folder = state / "calibrations"

    def current_id(self) -> str | None:
        try:
            return (self.folder / CURRENT).read_text("utf-8", "replace").strip()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"cannot read {self.folder / CURRENT}: {error.strerror}") from error

    def ids(self) -> list[str]:
        """Oldest first."""
        return sorted(path.parent.name for path in self.folder.glob(f"[!.]*/{SUMMARY}"))

    def report(self, name: str) -> Path:
        return self.folder / name / REPORT

    def load(self, name: str) -> Calibration:
        if name not in self.ids():
            raise UserError(f"there is no calibration {name!r}; see `agent calibrate --list`")
        try:
            summary = Summary.model_validate_json((self.folder / name / SUMMARY).read_bytes())
            content = (self.folder / name / ARRAYS).read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
        except ValidationError as error:
            raise UserError(f"calibration {name} cannot be read: {explain(error)}") from error
        if hashlib.sha256(content).hexdigest() != summary.sha256:
            raise UserError(f"calibration {name} is damaged: {ARRAYS} does not match its hash")
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            arrays = dict(archive)
        return Calibration(summary, arrays, frozenset(arrays["images"].tolist()))

    def save(self, calibration: Calibration, report: str) -> None:
        """Keep it, and put it in force. A crash leaves the old one or the new one, whole."""
        images = np.array(sorted(calibration.images), str)
        arrays = pack_arrays({**calibration.arrays, "images": images})
        digest = hashlib.sha256(arrays).hexdigest()
        summary = calibration.summary.model_copy(update={"sha256": digest})
        listing = summary.model_dump_json(indent=2).encode()
        with self._writing(summary.id) as folder:
            folder.mkdir()
            for name, content in {
                ARRAYS: arrays,
                REPORT: report.encode(),
                SUMMARY: listing,
            }.items():
                (folder / name).write_bytes(content)
        self.restore(summary.id)

    def restore(self, name: str) -> None:
        self.load(name)
        with self._writing(CURRENT) as file:
            file.write_text(f"{name}\n", "utf-8")

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic(self.folder / name) as partial:
                yield partial
        except OSError as error:
            raise UserError(f"cannot write to {self.folder}: {error.strerror}") from error
