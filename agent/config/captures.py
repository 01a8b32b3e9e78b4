from pydantic import PositiveFloat, PositiveInt

from agent.config.strict import StrictModel


class CaptureSettings(StrictModel):
    events: bool = True
    poll_s: PositiveFloat = 1.0
    quiet_s: PositiveFloat = 1.0
    give_up_s: PositiveFloat = 15.0
    stall_s: PositiveFloat = 300.0
    workers: PositiveInt | None = None
