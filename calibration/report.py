"""One self-contained HTML page from the figures of a calibration or an evaluation."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader

from calibration.metrics import Figures


@dataclass(frozen=True)
class Suspect:
    """A cell that may be mislabelled."""

    name: str
    jpeg: bytes = field(repr=False)
    label: str
    predicted: str
    confidence: float

    @property
    def url(self) -> str:
        return f"data:image/jpeg;base64,{base64.b64encode(self.jpeg).decode()}"


def percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"


def decimal(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def with_interval(figures: Mapping, name: str) -> str:
    interval = figures.get(f"{name}_interval")
    spread = f" ({100 * interval[0]:.1f}–{100 * interval[1]:.1f})" if interval else ""
    return percent(figures[name]) + spread


def render_report(title: str, figures: Figures, suspects: Sequence[Suspect]) -> str:
    pages = Environment(loader=PackageLoader("calibration", "."), autoescape=True, trim_blocks=True)
    pages.filters |= {"percent": percent, "decimal": decimal, "with_interval": with_interval}
    page = pages.get_template("report.html").render(title=title, f=figures, suspects=suspects)
    return page.encode(errors="replace").decode()  # a file's name need not be valid text
