"""Choosing a back end."""

from pathlib import Path
from typing import Literal

from agent.models.backend import Backend
from agent.models.bundle import Bundle
from agent.models.cpu import CpuBackend
from agent.strict import StrictModel


class InferenceSettings(StrictModel):
    backend: Literal["auto", "cpu"] = "auto"


def open_backend(bundle: Bundle, settings: InferenceSettings, state: Path) -> Backend:
    return CpuBackend(bundle)
