"""From the pipeline's cells to cell messages."""

from typing import Any

from agent.messages import CellMessage, Origin
from agent.pipeline import Cell, Pipeline


def cell_id(capture_id: str, index: int) -> str:
    return f"{capture_id}-{index}"


def cell_message(
    cell: Cell,
    pipeline: Pipeline,
    origin: Origin,
    *,
    identity: str,
    capture_id: str,
    capture: str,
    case_id: str | None,
    more_reasons: tuple[str, ...] = (),
) -> CellMessage:
    reasons = tuple(dict.fromkeys(cell.verdict.review_reasons + more_reasons))
    verdict: dict[str, Any] = vars(cell.verdict) | {"review_reasons": reasons}
    return CellMessage(
        **origin.envelope(identity),
        **verdict,
        **vars(cell.attention),
        model_label=cell.verdict.label,
        review=bool(reasons),
        case_id=case_id,
        capture=capture,
        capture_id=capture_id,
        x=round(cell.sighting.x, 1),
        y=round(cell.sighting.y, 1),
        diameter=round(cell.sighting.diameter, 1),
        model_id=pipeline.bundle.id,
        backend=pipeline.backend.name,
        precision=pipeline.backend.precision,
    )
