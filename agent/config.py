"""The station's configuration."""

from pathlib import Path
from typing import Any, Literal

import yaml

from agent.models.selection import InferenceSettings
from agent.strict import StrictModel


class Config(StrictModel):
    state: Path = Path.home() / ".local/state/wbc-agent"
    bundle: Path | None = None
    um_per_px: float | None = None
    class_level: Literal["standard", "fine"] = "standard"
    inference: InferenceSettings = InferenceSettings()


def load_config(file: Path | None, **overrides: Any) -> Config:
    """The file's settings, under those overrides that are not None."""
    settings = yaml.safe_load(file.read_bytes()) if file else {}
    return Config(
        **settings | {key: value for key, value in overrides.items() if value is not None}
    )
