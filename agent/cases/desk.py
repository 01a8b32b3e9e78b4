"""Carrying out a person's review at the station, which alone decides whether it is still valid."""

from agent.cases.book import Case, Casebook
from agent.cases.review import revise_cell
from agent.errors import UserError
from agent.messages import CellMessage, Review, now
from agent.store.journal import Journal, scope_of


def carry_out(review: Review, casebook: Casebook, journal: Journal) -> None:
    """Makes one new revision of the case, or raises `UserError` before it has changed anything."""
    case = casebook.find(review.case_id)
    if case is None:
        raise UserError("this station has no such case")
    if (case.state == "verified") != (review.action == "reopen"):
        signed = case.state == "verified"
        raise UserError(
            "the case is signed off; reopen it first" if signed else "the case is unsigned"
        )
    if review.cells:
        time = now()
        cells = [revise_cell(_cell(name, review, journal), review, time) for name in review.cells]
        for cell in cells:
            casebook.put_cell(cell, scope_of(case.case_id, ""))
        return
    if review.revision != case.revision:
        raise UserError(
            f"the case has changed: it is at revision {case.revision}, not {review.revision}"
        )
    if review.action == "sign_off":
        _require_settled(case)
        casebook.edit(case.case_id).sign_off(review.reviewer, review.comment)
        casebook.offer_for_calibration(case)
    else:
        casebook.edit(case.case_id).reopen(review.reviewer, review.comment)


def _cell(cell_id: str, review: Review, journal: Journal) -> CellMessage:
    cell = journal.find(CellMessage, cell_id)
    if cell is None or cell.case_id != review.case_id:
        raise UserError("the station holds no such cell in this case")
    if cell.revision != review.cells[cell_id]:
        by = f" by {cell.history[-1].by}" if cell.history else ""
        raise UserError(f"a cell has been changed{by} since the revision that was reviewed")
    return cell


def _require_settled(case: Case) -> None:
    if pending := case.tally.pending.total() + case.tally.held:
        raise UserError(f"{pending} cells still need review")
