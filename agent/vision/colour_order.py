"""Noticing that a camera or a converter has exchanged red and blue.

Every Romanowsky stain leaves a nucleus between blue and magenta, so it absorbs at least as much
red as blue. Exchanged, it is redder than that, and redder than its red cells.
"""

from statistics import median_low

import numpy as np

from agent.errors import UnreadableImage
from agent.vision.finder import SURE_SCORE, Finder
from agent.vision.scale import ScaledFrame

EXCHANGED = (
    "the colours are wrong: red and blue seem to be exchanged (BGR saved as RGB?); "
    "check the colour order in the camera's software"
)
REDDEST_NUCLEUS = 0.1  # real ones reach 0.03, at ten laboratories
BLUER_RED_CELLS = 0.05
CELLS_CHECKED = 5


def require_colour_order(scaled: ScaledFrame, finder: Finder) -> None:
    """The finder may have missed the cells for their colour, so it is then shown them exchanged."""
    overview, cells = scaled.overview, scaled.cells[scaled.cells[:, 3] >= SURE_SCORE]
    if missed := not len(cells):
        cells = finder(overview[..., ::-1]).cells(SURE_SCORE)
    if not len(cells):
        return
    surest = cells[np.argsort(-cells[:, 3])[:CELLS_CHECKED]]
    nuclei = median_low(
        _redness(_nucleus(scaled.density.of(_middle(overview, *cell[:3])))) for cell in surest
    )
    if nuclei <= REDDEST_NUCLEUS:
        return
    around = scaled.density.stained
    red_cells = _redness(np.median(around, axis=0)) if len(around) else 0
    # Among red cells that are red, what only looks like a nucleus when exchanged is brown dirt.
    if red_cells < nuclei - BLUER_RED_CELLS and not (missed and red_cells > BLUER_RED_CELLS):
        raise UnreadableImage(EXCHANGED)


def _middle(overview: np.ndarray, x: float, y: float, diameter: float) -> np.ndarray:
    half = max(1, round(0.35 * diameter))
    row, column = np.clip([round(y), round(x)], 0, np.subtract(overview.shape[:2], 1))
    return overview[max(0, row - half) : row + half, max(0, column - half) : column + half]


def _nucleus(density: np.ndarray) -> np.ndarray:
    darkest = np.argsort(-density[:, 1])
    return density[darkest[: 1 + len(darkest) // 3]].mean(0)


def _redness(density: np.ndarray) -> float:
    """From −1, for what absorbs only red, to 1, for what absorbs only blue."""
    return float((density[2] - density[0]) / (np.abs(density).sum() + 1e-6))
