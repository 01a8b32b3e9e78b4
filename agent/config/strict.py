"""The base of everything that is read from a file a person may have edited."""

from pydantic import BaseModel, ConfigDict, ValidationError


class StrictModel(BaseModel):
    """Immutable, and refuses unknown keys so that a typing error is never ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


def explain(error: ValidationError) -> str:
    """One line that names each offending key."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc'])) or 'top level'}: {problem['msg']}"
        for problem in error.errors()
    )
