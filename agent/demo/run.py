"""`agent demo`: the real daemon, broker and pipeline, on a folder that the demo fills."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from agent.config import Config
from agent.daemon.daemon import open_daemon
from agent.dashboard.server import open_dashboard
from agent.datasets.labels import read_labels
from agent.demo import captures
from agent.demo.display import console, showing_results
from agent.demo.smear import Microscope
from agent.evaluation.calibrate import calibrate
from agent.inference.pipeline import open_pipeline
from agent.system.progress import progress_bar

KEPT_SETTINGS = ("bundle", "um_per_px", "class_level", "inference", "cases", "screening")


@contextmanager
def _own_folder(keep_below: Path | None) -> Iterator[Path]:
    """Never a station's own state: a calibration on drawings must not come into force there."""
    if keep_below is None:
        with tempfile.TemporaryDirectory(prefix="wbc-demo-") as folder:
            yield Path(folder)
    else:
        keep_below.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="demo-", dir=keep_below.absolute())
        console.print(f"Captures and results are kept in {folder}")
        yield Path(folder)


def _calibrate_on_drawings(config: Config, microscope: Microscope, folder: Path) -> None:
    console.print("Calibrating the simulated site, as `agent calibrate` does for a real one.")
    captures.write_labelled_cells(microscope, folder)
    with open_pipeline(config) as pipeline:
        outcome = calibrate(pipeline, read_labels(folder), progress=progress_bar)
    console.print(f"Calibrated on {outcome.summary.cells} simulated cells.\n")


def run_demo(config: Config, images: Path | None, keep_below: Path | None, *, serve: bool) -> None:
    files = captures.list_images(images) if images else []
    with _own_folder(keep_below) as folder:
        watched = folder / "captures"
        watched.mkdir()
        # Only what shapes a result is kept: a laboratory's broker must never hear of these cases.
        kept = {key: getattr(config, key) for key in KEPT_SETTINGS}
        config = Config(site="demo", state=folder / "state", **kept)
        if images:
            console.print(f"Replaying {len(files)} images from {images}. For research use only.")
            console.print("This site has not calibrated, so every cell is marked for review.\n")
            capture = partial(captures.replay, images, files, watched)
        else:
            console.print("SIMULATED microscope: these cells are drawings.", style="bold")
            console.print("All else is the real pipeline. For research use only.\n")
            cases = config.cases.model_copy(update={"target_count": captures.TARGET_COUNT})
            simulated = {"station": "simulated", "um_per_px": None, "cases": cases}
            config, microscope = config.model_copy(update=simulated), Microscope()
            _calibrate_on_drawings(config, microscope, folder / "labelled")
            capture = partial(captures.simulate, microscope, watched)

        _run_station(config, watched, capture, serve)


def _run_station(config: Config, watched: Path, capture: Callable[[], None], serve: bool) -> None:
    with open_daemon(config, watched) as daemon, ExitStack() as stack:
        if serve:
            central = config.model_copy(update={"broker": str(daemon.address)})
            dashboard = stack.enter_context(open_dashboard(central))
            dashboard.listener.subscribed.wait(30)
            console.print(f"Dashboard: {dashboard.url}", style="bold")
        console.print(f"Results as a subscriber hears them at {daemon.address}, on wbc/v1/#:")
        with showing_results(daemon.address):
            daemon.start()
            capture()
            daemon.drain()
        if serve:
            with suppress(KeyboardInterrupt):
                console.print(f"\nReview the cases at {dashboard.url}", style="bold")
                console.print(f"Still watching {watched}. Ctrl-C ends the demo.")
                daemon.serve()
