"""The formats, by name."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from agent.errors import UserError
from agent.export import fhir, hl7, report, tables
from agent.export.record import CaseRecord
from agent.system.files import atomic


@dataclass(frozen=True)
class Format:
    suffix: str
    media_type: str
    write: Callable[[Iterable[CaseRecord]], Iterable[bytes]]


FORMATS = {
    "csv": Format(".csv", "text/csv", tables.cases),
    "cells": Format(".csv", "text/csv", tables.cells),
    "html": Format(".html", "text/html", report.write),
    "fhir": Format(".json", "application/fhir+json", fhir.write),
    "hl7": Format(".hl7", "x-application/hl7-v2+er7", hl7.write),
}


def choose_format(name: str | None, out: Path | None) -> Format:
    if name is None:
        suffix = out.suffix.lower() if out else ".csv"
        name = next((name for name, form in FORMATS.items() if form.suffix == suffix), "")
    if name.lower() not in FORMATS:
        raise UserError(f"give a --format from {', '.join(FORMATS)}")
    return FORMATS[name.lower()]


def write_whole(file: Path, parts: Iterable[bytes]) -> None:
    """An interface engine that watches the folder never sees half a file."""
    try:
        if file.exists() and not file.is_file():
            raise UserError(f"{file} is not a plain file")
        with atomic(file) as partial, partial.open("xb") as stream:
            stream.writelines(parts)
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror}") from error
