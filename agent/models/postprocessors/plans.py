"""What a manifest says of the systems that can be added to a bundle's members."""

from typing import Literal, get_args

from pydantic import Field, PositiveFloat, model_validator

from agent.config.strict import StrictModel

Lookalike = Literal["lymphocyte", "reactive_lymphocyte", "monocyte", "erythroblast"]
LOOKALIKES: tuple[Lookalike, ...] = get_args(Lookalike)
Verifier = Literal["lymphocyte_verifier", "erythroblast_verifier"]
Stage = Literal["step_one", Verifier]
# For each of step one's answers, the verifiers that follow, in order.
Routes = dict[Literal["lymphocyte", "monocyte", "erythroblast"], tuple[Verifier, ...]]
Rule = Literal["mean", "majority", "weighted"]

# Each output of each stage, as the classes that it stands for.
STAGES: dict[Stage, tuple[tuple[str, ...], ...]] = {
    "step_one": (
        ("neutrophil",),
        ("eosinophil",),
        ("basophil",),
        ("monocyte",),
        ("lymphocyte", "reactive_lymphocyte"),
        ("erythroblast",),
    ),
    "lymphocyte_verifier": (("monocyte",), ("lymphocyte",), ("reactive_lymphocyte",)),
    "erythroblast_verifier": (("lymphocyte",), ("reactive_lymphocyte",), ("erythroblast",)),
}


class TandemPlan(StrictModel):
    network: str | None = None  # whose pooled features the stages read; else the members'
    stages: tuple[Stage, ...]
    routes: Routes
    in_question: float = Field(gt=0, le=1)  # the lookalikes' joint probability, at least
    settled: float = Field(gt=0, le=1)  # above this probability, no class is in question
    odds: dict[Lookalike, PositiveFloat] = Field(default_factory=dict)  # factors on its opinion
    trust: float = Field(default=1, gt=0, le=1)  # its weight in the pool with the members

    @model_validator(mode="after")
    def _has_its_verifiers(self) -> "TandemPlan":
        if missing := {stage for route in self.routes.values() for stage in route} - {*self.stages}:
            raise ValueError(f"stages lacks {', '.join(sorted(missing))}")
        return self


class MaturityPlan(StrictModel):
    """Bags of heads that tell immature cells from mature ones."""

    networks: tuple[str, ...] = ()  # a bag reads each one's pooled features
    members: tuple[str, ...] = ()  # and each one's features
    rule: Rule = "mean"
