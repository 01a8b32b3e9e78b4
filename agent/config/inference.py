"""The `inference` section of the configuration."""

from typing import Literal

from pydantic import Field

from agent.config.strict import StrictModel


class InferenceSettings(StrictModel):
    # `auto` takes the GPU if it works and else the CPU; `tensorrt` never takes the CPU.
    backend: Literal["auto", "tensorrt", "cpu"] = "auto"
    max_batch: int = Field(default=32, ge=1, le=256)
    # An 8 GB Orin Nano shares its memory with the system.
    workspace_mb: int = Field(default=1024, ge=16)
    optimization_level: int = Field(default=3, ge=0, le=5)
