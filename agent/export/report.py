"""A self-contained page for printing, with a sheet for each case."""

import base64
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import jinja2

from agent.export.record import CaseRecord
from agent.messages.schema import CellMessage
from agent.messages.wording import class_title, flag_name
from agent.models.classes import reported_class

PICTURED = ("blast", "immature_granulocyte", "reactive_lymphocyte", "erythroblast")
PICTURES_OF_A_CLASS = 8


@cache
def _template() -> jinja2.Template:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("agent.export", ""), autoescape=True)
    pages.filters.update(class_title=class_title, flag_name=flag_name)
    return pages.get_template("report.html")


def write(records: Iterable[CaseRecord]) -> Iterator[bytes]:
    return (part.encode() for part in _template().generate(sheets=map(_sheet, records)))


def _sheet(record: CaseRecord) -> dict[str, Any]:
    cells = [cell for cell in record.cells() if cell.standing == "counted"]
    return {
        "record": record,
        "pictures": {name: _pictures(record, cells, name) for name in PICTURED},
        "rejected": [capture for capture in record.captures() if capture.status == "rejected"],
        "cells": len(cells),
        "checked": sum(cell.reviewed_by is not None for cell in cells),
        "corrected": sum(cell.label != cell.model_label for cell in cells),
        "models": sorted({cell.model_id for cell in cells}),
        "calibrations": sorted(
            {c.calibration_id if c.calibrated else "none" for c in cells}, key=str
        ),
    }


def _pictures(record: CaseRecord, cells: list[CellMessage], name: str) -> list[str]:
    own = [cell for cell in cells if reported_class(cell.label) == name][:PICTURES_OF_A_CLASS]
    return [base64.b64encode(jpeg).decode() for jpeg in map(record.image, own) if jpeg]
