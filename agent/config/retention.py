from pydantic import PositiveFloat

from agent.config.strict import StrictModel


class RetentionSettings(StrictModel):
    days: PositiveFloat = 90
    max_mb: PositiveFloat = 10_000
