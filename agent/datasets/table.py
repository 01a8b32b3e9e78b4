"""Rows of a labels table, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from agent.errors import UserError

BOX_COLUMNS = ("x0", "y0", "x1", "y1")
HEADINGS = {
    "path": "path file filename filepath image imagepath imagefile imagename",
    "label": "label class celltype cellclass classification",
    "patient": "patient patientid patientno patientnumber",
    "split": "split",
    "site": "site",
    "x0": "x0 xmin",
    "y0": "y0 ymin",
    "x1": "x1 xmax",
    "y1": "y1 ymax",
}
MAX_TITLE_ROWS = 50
POSITION = re.compile(
    r"(^| )(c?[xy]\d?|[xy](c|m|min|max|pos|px|cent(er|re))|(cent(er|re)|pos)[xy]|centroid[xy]?"
    r"|bbox|left|top|coord\w*)( |$)"
)


def read_table(file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's number, as a spreadsheet shows it, and its values in the known columns."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        delimiter, header_row, header = _find_header(file, text)
        columns = _locate_columns(header)
        _check_columns(f"{file}, row {header_row}", columns)
        if "x0" not in columns:
            _refuse_positions(f"{file}, row {header_row}", header)
        for number, cells in islice(_rows(text, delimiter), header_row, None):
            if any("\n" in cell for places in columns.values() for cell in cells[places[0] :][:1]):
                raise UserError(f"{file}, row {number}: a value runs over lines; close its quote")
            if any(cells[len(header) :]):
                raise UserError(
                    f"{file}, row {number}: more values than the header has columns; "
                    f"put quotes around a value that holds {delimiter!r}"
                )
            if any(cells) and cells != header:
                cells += [""] * (len(header) - len(cells))
                yield number, {name: cells[places[0]] for name, places in columns.items()}
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
    except csv.Error as error:
        raise UserError(
            f"{file}: a quote is never closed, or this is no table ({error})"
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not a UTF-8 table ({error}); save it as CSV UTF-8") from error


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return enumerate(([cell.strip() for cell in cells] for cells in reader), start=1)


def _find_header(file: Path, text: str) -> tuple[str, int, list[str]]:
    for delimiter in ",;\t|":
        for number, cells in islice(_rows(text, delimiter), MAX_TITLE_ROWS + 1):
            if {"path", "label"} <= _locate_columns(cells).keys():
                return delimiter, number, cells
    raise UserError(f"{file} has no header row with the columns path and label")


def _locate_columns(header: list[str]) -> dict[str, list[int]]:
    """Where each known column is. Its own name beats a synonym."""
    keys = [re.sub(r"[\W_]", "", heading.casefold()) for heading in header]
    columns = {
        name: [place for place, key in enumerate(keys) if key == name]
        or [place for place, key in enumerate(keys) if key in synonyms.split()]
        for name, synonyms in HEADINGS.items()
    }
    return {name: places for name, places in columns.items() if places}


def _check_columns(where: str, columns: dict[str, list[int]]) -> None:
    for name, places in columns.items():
        if len(places) > 1:
            raise UserError(f"{where}: {len(places)} columns could be the {name}; keep one")
    missing = [name for name in BOX_COLUMNS if name not in columns]
    if 0 < len(missing) < len(BOX_COLUMNS):
        raise UserError(f"{where}: boxes also need the column {', '.join(missing)}")


def _refuse_positions(where: str, header: list[str]) -> None:
    """Without a box a row means its image's centre, which would be another cell."""
    for heading in header:
        if POSITION.search(re.sub(r"[\W_]+", " ", heading.casefold())):
            raise UserError(
                f"{where}: the column {heading[:50]!r} seems to give a position; give each cell's "
                "box as x0, y0, x1, y1 in pixels, or remove the column if the cells are centred"
            )
