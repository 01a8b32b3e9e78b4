"""Classifying files on demand, with no store and no broker."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path

from agent.annotate import write_pictures
from agent.cases.naming import as_text
from agent.config import Config
from agent.errors import UnreadableImage, UserError
from agent.messages import CellMessage, Origin
from agent.parallel import core_count, ordered_map
from agent.pipeline import BATCH_CELLS, FrameResult, open_pipeline
from agent.results import cell_id, cell_message
from agent.vision.filenames import is_picture_name, is_side_folder
from agent.vision.frame import Frame
from agent.vision.survey import Survey

SMALL_FILE_BYTES = 500_000


@dataclass(frozen=True)
class Classified:
    path: str
    result: FrameResult | None = None  # None for a file that cannot be read
    cells: tuple[CellMessage, ...] = ()
    problem: str = ""


def find_pictures(paths: Sequence[str]) -> list[str]:
    """Files as they were given, and the pictures below each folder."""
    found = []
    for path in paths:
        if not Path(path).is_dir():
            found.append(path)
            continue
        before = len(found)
        for folder, children, files in os.walk(path, onerror=_refuse):
            children[:] = sorted(child for child in children if not is_side_folder(child))
            prefix = folder.removesuffix("/")
            found += [f"{prefix}/{file}" for file in sorted(files) if is_picture_name(file)]
        if len(found) == before:
            raise UserError(f"{as_text(path)} holds no images")
    return found


def _refuse(error: OSError) -> None:
    raise UserError(f"{as_text(error.filename)}: {error.strerror}") from error


def classify(
    config: Config, paths: Sequence[str], *, cropped: bool, pictures: Path | None = None
) -> Iterator[Classified]:
    files = find_pictures(paths)
    origin = Origin(config.site, config.station)
    with open_pipeline(config) as pipeline:

        def look(file: str) -> tuple[Frame, Survey] | UnreadableImage:
            try:
                frame = Frame.read(Path(file))
                centres = [(frame.width / 2, frame.height / 2)] if cropped else None
                return frame, pipeline.look(frame, centres)
            except UnreadableImage as error:
                return error

        def finish(name: str, frame: Frame, result: FrameResult | UnreadableImage) -> Classified:
            if isinstance(result, UnreadableImage):
                return Classified(name, problem=str(result))
            capture_id = origin.make_id(name, frame.digest, "")
            if pictures:
                write_pictures(pictures, name, capture_id[:8], frame, result)
            cells = tuple(
                cell_message(
                    cell,
                    pipeline,
                    origin,
                    identity=cell_id(capture_id, index),
                    capture_id=capture_id,
                    capture=name,
                    case_id=None,
                )
                for index, cell in enumerate(result.cells)
            )
            return Classified(name, result, cells, result.survey.problem or "")

        def work(batch: list[str]) -> list[Classified]:
            looks = list(map(look, batch))
            results = iter(pipeline.judge_each([x[1] for x in looks if isinstance(x, tuple)]))
            return [
                finish(name, seen[0], next(results))
                if isinstance(seen, tuple)
                else Classified(name, problem=str(seen))
                for name, seen in zip(map(as_text, batch), looks, strict=True)
            ]

        for classified in chain.from_iterable(ordered_map(work, batches_of(files))):
            if classified.result:
                pipeline.observe(classified.result)
            yield classified


def batches_of(files: Sequence[str]) -> Iterator[list[str]]:
    """Small files share a batch. A large one has its own, as its frame fills memory."""
    most = min(BATCH_CELLS, math.ceil(len(files) / core_count()))
    for small, run in groupby(files, _is_small):
        while batch := list(islice(run, most if small else 1)):
            yield batch


def _is_small(file: str) -> bool:
    try:
        return Path(file).stat().st_size < SMALL_FILE_BYTES
    except OSError:
        return True  # reading it names the fault


def describe(cell: CellMessage) -> str:
    line = f"  ({cell.x:5.0f}, {cell.y:5.0f})  {cell.label:<21} {cell.confidence:6.1%}"
    if cell.prediction_set != (cell.label,):
        line += f"  set: {', '.join(cell.prediction_set) or 'empty'}"
    return f"{line}  review: {', '.join(cell.review_reasons)}" if cell.review else line
