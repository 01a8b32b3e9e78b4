"""Recognising a cell that an overlapping field of the same case has already shown.

Blasts of one patient look alike, but the red cells around each are a fingerprint. They suggest
how two fields might overlap; the whole overlap must then agree, and so must the cell itself.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from agent.vision.detector import FrameDetections
from agent.vision.neighbours import near
from agent.vision.scale import ratio

# Lengths are in pixels of a view.
VIEW_UM_PER_PX = 0.8
SAME_MAGNIFICATION = 1.35
CONTEXT = 25  # samples a side, two pixels apart
SLACK = 2  # samples by which two detections may differ on a cell's centre
SEARCH = 4
ANCHORS_KEPT = 600
SHORTLIST = 12
CANDIDATES = 4  # for each cell
MOST_REGISTRATIONS = 48  # for each field; every one reads the whole overlap
MIN_CONTRAST = 3.0  # grey levels; below this is noise
MIN_EVIDENCE = 60  # landmark pixels in common: about two red cells
CONTEXT_MATCH = 0.5
OVERLAP_MATCH = 0.8
CELL_MATCH = 0.8


@dataclass(eq=False)
class View:
    """A field in grey at low resolution, and where its cells are."""

    grey: np.ndarray
    step: float  # frame pixels a view pixel
    um_per_px: float  # of the frame
    cells: np.ndarray  # a row of x, y, radius a cell
    ids: list[str] = field(default_factory=list)

    def pack(self) -> bytes:
        facts = [self.grey.shape, self.step, self.um_per_px, self.cells.tolist(), self.ids]
        return json.dumps(facts).encode() + b"\n" + self.grey.tobytes()

    @classmethod
    def unpack(cls, packed: bytes) -> "View":
        facts, _, pixels = packed.partition(b"\n")
        shape, step, um_per_px, cells, ids = json.loads(facts)
        grey = np.frombuffer(pixels, np.uint8).reshape(shape)
        return cls(grey, step, um_per_px, np.array(cells), ids)

    @cached_property
    def texture(self) -> np.ndarray:
        """The red cells, free of lighting and stain strength; exactly zero under white cells."""
        clear = self._clear_of_cells(margin=2)
        # Averaging over clear pixels only keeps a dark cell from casting a halo of its own shape.
        weighted = cv2.merge([self.grey * clear, clear])
        fine, coarse = (
            cv2.GaussianBlur(weighted, (size, size), sigma, borderType=cv2.BORDER_CONSTANT)
            for size, sigma in ((5, 0.8), (17, 4))
        )
        detail = fine[..., 0] / (fine[..., 1] + 1e-6) - coarse[..., 0] / (coarse[..., 1] + 1e-6)
        detail *= clear
        limit = 2 * cv2.norm(detail) / np.sqrt(clear.sum() + 1)  # dust must not outvote red cells
        return np.clip(detail, -limit, limit).astype(np.float32)

    @cached_property
    def landmarks(self) -> np.ndarray:
        """The pixels of red cells, far enough out that a white cell's own rim is never one."""
        return (self.texture < -MIN_CONTRAST) & (self._clear_of_cells(margin=4) > 0)

    @cached_property
    def anchors(self) -> np.ndarray:
        """Where each cell's centre is likely to be. A cell that the edge cuts is further out."""
        centres, radius = self.cells[:, :2], self.cells[:, 2:]
        return centres + 2 * (centres > self.grey.shape[::-1] - radius) - 2 * (centres < radius)

    def contexts(self, anchor: np.ndarray, slack: int = 0) -> np.ndarray:
        """The texture around `anchor`, with a mean square of one where it is known.

        There is a row for each displacement of up to `slack` samples, in reading order.
        """
        side = CONTEXT + 2 * slack
        x, y = anchor - (side - 1)
        to_view = np.array([[2, 0, x], [0, 2, y]], np.float32)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        patch = cv2.warpAffine(self.texture, to_view, (side, side), flags=flags)
        patch *= np.sqrt(np.count_nonzero(patch) / (np.vdot(patch, patch) + 1e-6))
        return sliding_window_view(patch, (CONTEXT, CONTEXT)).reshape(-1, CONTEXT * CONTEXT)

    def _clear_of_cells(self, margin: int) -> np.ndarray:
        clear = np.ones(self.grey.shape, np.float32)
        for x, y, radius in self.cells.tolist():
            cv2.circle(clear, (round(x), round(y)), round(radius + margin), (0,), -1)
        return clear


@dataclass(frozen=True)
class Repeats:
    earlier_ids: dict[int, str]  # by the cell's index in the new field
    same_picture: bool


class RepeatIndex:
    """The latest fields of one case. A bounded memory keeps the cost of a capture flat."""

    def __init__(self, stored: Sequence[bytes] = ()) -> None:
        self._contexts = np.zeros((ANCHORS_KEPT, CONTEXT * CONTEXT), np.float32)
        self._anchors: dict[int, tuple[View, np.ndarray]] = {}
        self._added = 0
        self._steps: dict[float, float] = {}
        for packed in stored:
            self.add(View.unpack(packed))

    def view_of(self, detected: FrameDetections, frame_width: int) -> View:
        # Estimates of the scale wander from frame to frame, but the camera's pixels do not.
        step = self._step_for(detected.um_per_px, VIEW_UM_PER_PX / detected.um_per_px)
        shrink = frame_width / detected.overview.shape[1] / step
        green = cv2.GaussianBlur(detected.overview[..., 1], (0, 0), 0.4 / shrink)
        shrink = max(shrink, 1 / min(green.shape))  # never to nothing
        grey = cv2.resize(green, None, fx=shrink, fy=shrink)
        cells = np.array([(seen.x, seen.y, seen.diameter / 2) for seen in detected.detections])
        return View(grey, step, detected.um_per_px, cells / step)

    def add(self, view: View) -> None:
        self._step_for(view.um_per_px, view.step)
        for anchor in view.anchors:
            slot = self._added % ANCHORS_KEPT
            self._contexts[slot], self._anchors[slot] = view.contexts(anchor)[0], (view, anchor)
            self._added += 1

    def repeats(self, view: View) -> Repeats:
        earlier_ids: dict[int, str] = {}
        same_picture = False
        registered: set[View] = set()
        taken: set[str] = set()
        best_first = sorted(self._candidates(view), key=lambda candidate: -candidate[0])
        untried = (candidate for candidate in best_first if candidate[1] not in registered)
        for _, earlier, guess in islice(untried, MOST_REGISTRATIONS):
            if (shift := _register(view, earlier, guess)) is None:
                continue
            registered.add(earlier)
            for index, other in _pair_cells(view, earlier, shift):
                if index not in earlier_ids and earlier.ids[other] not in taken:
                    earlier_ids[index] = earlier.ids[other]
                    taken.add(earlier.ids[other])
            # Views of one picture differ by a pixel when its scale was estimated differently.
            differences = [*shift, *np.subtract(view.grey.shape, earlier.grey.shape)]
            same_picture |= bool(np.abs(differences).max() <= 1)
        return Repeats(earlier_ids, same_picture and len(earlier_ids) == len(view.cells))

    def _step_for(self, um_per_px: float, otherwise: float) -> float:
        for known, step in self._steps.items():
            if ratio(um_per_px, known) < SAME_MAGNIFICATION:
                return step
        return self._steps.setdefault(um_per_px, otherwise)

    def _candidates(self, view: View) -> Iterator[tuple[float, View, np.ndarray]]:
        """Earlier fields that this one may overlap, each with a score and a rough shift."""
        known = self._contexts[: len(self._anchors)]
        if not len(known):
            return
        for anchor in view.anchors:
            contexts = view.contexts(anchor, SLACK)
            products = known @ contexts.T
            slots = np.argsort(-products.max(axis=1))[:SHORTLIST]
            shortlisted = known[slots]
            energy = (shortlisted**2 @ (contexts != 0).T) * ((shortlisted != 0) @ contexts.T**2)
            scores = products[slots] / np.sqrt(energy + 1e-6)
            for rank in np.flatnonzero(scores.max(axis=1) > CONTEXT_MATCH)[:CANDIDATES]:
                earlier, its_anchor = self._anchors[slots[rank]]
                down, across = divmod(products[slots[rank]].argmax(), 2 * SLACK + 1)
                displaced = anchor + 2 * (np.array([across, down]) - SLACK)
                if earlier.step == view.step:
                    yield scores[rank].max(), earlier, np.rint(its_anchor - displaced).astype(int)


def _overlap(new: np.ndarray, old: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The parts of two arrays that coincide when new's (x, y) is old's (x, y) + shift."""
    dx, dy = shift
    new, old = new[max(0, -dy) :, max(0, -dx) :], old[max(0, dy) :, max(0, dx) :]
    height, width = np.minimum(new.shape, old.shape)
    return new[:height, :width], old[:height, :width]


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / np.sqrt((first @ first) * (second @ second) + 1e-6))


def _register(view: View, earlier: View, guess: np.ndarray) -> np.ndarray | None:
    """The shift near `guess` at which all the red cells that both fields show agree, if any."""
    new, old = _overlap(view.texture, earlier.texture, guess)
    if new.size < MIN_EVIDENCE:
        return None
    fits = cv2.matchTemplate(np.pad(old, SEARCH), new, cv2.TM_CCORR)
    shift = guess + cv2.minMaxLoc(fits)[3] - SEARCH
    new, old = _overlap(view.texture, earlier.texture, shift)
    evidence = np.count_nonzero(np.logical_and(*_overlap(view.landmarks, earlier.landmarks, shift)))
    shared = (new != 0) & (old != 0)
    agree = evidence >= MIN_EVIDENCE and _correlation(new[shared], old[shared]) >= OVERLAP_MATCH
    return shift if agree else None


def _pair_cells(view: View, earlier: View, shift: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cells of two registered fields that lie on each other and look the same."""
    new, old = _overlap(view.grey, earlier.grey, shift)
    places, earlier_places = view.cells[:, :2] + shift, earlier.cells[:, :2]
    widest = max(view.cells[:, 2].max(), earlier.cells[:, 2].max())
    back = _nearest(earlier_places, places, widest)
    for index, other in _nearest(places, earlier_places, widest).items():
        radius = max(view.cells[index, 2], earlier.cells[other, 2])
        if back.get(other) != index or math.dist(places[index], earlier_places[other]) > radius:
            continue
        x, y = view.cells[index, :2] - np.maximum(0, -shift)
        window = tuple(
            slice(max(0, math.floor(middle - radius - 1)), max(0, math.ceil(middle + radius + 2)))
            for middle in (y, x)
        )
        rows, columns = np.indices(new[window].shape)
        rows, columns = rows + window[0].start, columns + window[1].start
        disc = (columns - x) ** 2 + (rows - y) ** 2 <= (radius + 1) ** 2
        if disc.sum() > 9 and _correlation(new[window][disc], old[window][disc]) >= CELL_MATCH:
            yield index, other


def _nearest(places: np.ndarray, others: np.ndarray, radius: float) -> dict[int, int]:
    return {
        index: close[np.linalg.norm(others[close] - places[index], axis=1).argmin()]
        for index, close in enumerate(near(places, others, radius))
        if close
    }
