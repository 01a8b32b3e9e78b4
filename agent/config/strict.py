"""The base of everything that is read from a file a person may have edited."""

from pydantic import BaseModel, ConfigDict, ValidationError

MOST_PROBLEMS = 10
LONGEST_KEY = 100


class StrictModel(BaseModel):
    """Immutable, and refuses unknown keys so that a typing error is never ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


def explain(error: ValidationError) -> str:
    """One line that names the offending keys."""
    problems = [
        f"{'.'.join(map(str, problem['loc']))[:LONGEST_KEY] or 'top level'}: {problem['msg']}"
        for problem in error.errors()[:MOST_PROBLEMS]
    ]
    if (more := error.error_count() - MOST_PROBLEMS) > 0:
        problems.append(f"and {more} more")
    return "; ".join(problems)
