"""What to train, and how. The shipped recipes are the YAML files in `recipes/`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from agent.errors import UserError
from agent.models.bundle import FileName
from agent.settings import read_settings
from agent.strict import StrictModel, explain

SHIPPED = Path(__file__).parent / "recipes"

Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class NetworkRecipe(StrictModel):
    architecture: str
    weights: str | None = None  # a Hugging Face model id or a safetensors file
    options: dict[str, int | float] = Field(default_factory=dict)  # for timm.create_model
    dropout: float = Field(0, ge=0, lt=1)
    rate: Positive
    weight_decay: float = Field(0.05, ge=0)


class TeacherRecipe(NetworkRecipe):
    length: Positive  # of its training, as a share of the members' epochs
    share: Share = 0.6  # of the students' class loss
    feature_weight: float = Field(1, ge=0)


class HeadRecipe(StrictModel):
    epochs: Positive = 5
    rate: Positive = 3e-3
    augmented_share: float = Field(default=0.3, gt=0, lt=1)
    odds: dict[str, Positive] = Field(default_factory=dict)  # factors on each class's probability


class BaseRecipe(StrictModel):
    um_per_px: dict[str, Positive] = Field(default_factory=dict)  # by site; else it is measured
    untyped_sites: tuple[str, ...] = ()  # their boxes say where cells are, but teach no class
    label_noise: dict[str, Share] = Field(default_factory=dict)  # by site
    credits: tuple[str, ...] = ()
    batch: int = Field(256, ge=2)
    augmentation: float = Field(1, ge=0, le=1.5)


class ClassifierRecipe(BaseRecipe):
    recipe: Literal["ensemble"] = "ensemble"
    classes: tuple[str, ...]
    crop_um: float = Field(24, gt=0, le=30)
    input_px: int = Field(128, ge=32, multiple_of=8)
    epochs: Positive
    class_weights: dict[str, Positive] = Field(default_factory=dict)
    members: dict[FileName, NetworkRecipe] = Field(min_length=1)
    teacher: TeacherRecipe | None = None
    heads: HeadRecipe = HeadRecipe()
    passes: int = Field(20, gt=0)


class FinderRecipe(BaseRecipe):
    recipe: Literal["finder"] = "finder"
    steps: int = Field(gt=0)
    rate: Positive = 4e-3
    weight_decay: float = Field(0.05, ge=0)


Recipe = ClassifierRecipe | FinderRecipe


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml") if path.stem != "corpus")


def load_recipe(name: str, *, epochs: float | None = None, teacher: bool = True) -> Recipe:
    """A shipped recipe by name, or a YAML file of changes to the one that its `recipe` names."""
    is_file = name not in shipped_recipes() and Path(name).is_file()
    changes = _read(Path(name)) if is_file else {"recipe": name}
    base = changes.get("recipe", "ensemble")
    if base not in shipped_recipes():
        choices = ", ".join(shipped_recipes())
        raise UserError(f"no recipe is called {base!r}: give one of {choices}, or a YAML file")
    settings = _read(SHIPPED / "corpus.yaml") | _read(SHIPPED / f"{base}.yaml")
    settings = _changed(settings, changes)
    if epochs is not None:
        settings["epochs"] = epochs
    if not teacher:
        settings.pop("teacher", None)
    try:
        return TypeAdapter(Annotated[Recipe, Field(discriminator="recipe")]).validate_python(
            settings
        )
    except ValidationError as error:
        raise UserError(f"{name}: {explain(error)}") from error


def _read(file: Path) -> dict[str, Any]:
    return read_settings(file, StrictModel)


def _changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Sections merge key by key, and `null` removes a key."""
    merged = dict(settings)
    for key, value in changes.items():
        if value is None and key in merged:
            del merged[key]
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _changed(merged[key], value)
        elif value is not None:
            merged[key] = value
    return merged
