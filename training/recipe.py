"""What to train, and how. The shipped recipes are the YAML files in `recipes/`."""

from typing import Any

from pydantic import Field

from agent.strict import StrictModel


class NetworkRecipe(StrictModel):
    architecture: str
    weights: str | None = None  # a Hugging Face model id or a safetensors file
    options: dict[str, Any] = Field(default_factory=dict)  # for timm.create_model
    dropout: float = Field(0, ge=0, lt=1)
    rate: float = Field(gt=0)
    weight_decay: float = Field(0.05, ge=0)


class TeacherRecipe(NetworkRecipe):
    epochs: float = Field(gt=0)
    share: float = Field(0.6, ge=0, le=1)  # of the students' class loss
    feature_weight: float = Field(1, ge=0)


class ClassifierRecipe(StrictModel):
    classes: tuple[str, ...]
    crop_um: float = Field(24, gt=0, le=30)
    input_px: int = Field(128, ge=32, multiple_of=8)
    epochs: float = Field(gt=0)
    batch: int = Field(256, ge=2)
    augmentation: float = Field(1, ge=0, le=1.5)
    class_weights: dict[str, float] = Field(default_factory=dict)
    label_noise: dict[str, float] = Field(default_factory=dict)  # by site
    members: dict[str, NetworkRecipe] = Field(min_length=1)
    teacher: TeacherRecipe | None = None


class FinderRecipe(StrictModel):
    steps: int = Field(gt=0)
    batch: int = Field(128, ge=2)
    rate: float = Field(4e-3, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    augmentation: float = Field(1.2, ge=0, le=1.5)
