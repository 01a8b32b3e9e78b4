"""`agent calibrate` and `agent evaluate`."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from agent.cli.options import AsJson, BundleFolder, ConfigFile, Scale, StateFolder
from agent.errors import UserError

app = typer.Typer()

LABELS_HELP = "A folder of class folders, or a CSV with path and label columns."
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Only the rows of this split.")]
Site = Annotated[str | None, typer.Option(metavar="NAME", help="Only the rows of this site.")]
Report = Annotated[Path | None, typer.Option(metavar="FILE", help="Where to put the HTML report.")]


@app.command()
def calibrate(
    labels: Annotated[Path | None, typer.Argument(help=LABELS_HELP)] = None,
    alpha: Annotated[float, typer.Option(help="The share of cells whose set may miss.")] = 0.05,
    verified: Annotated[
        bool, typer.Option("--verified", help="Add the verified cases; implied with no LABELS.")
    ] = False,
    since: Annotated[
        datetime | None, typer.Option(help="Only verified cases signed since this local time.")
    ] = None,
    split: Split = None,
    site: Site = None,
    new_class: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Teach a class of your own.")
    ] = None,
    adapt: Annotated[bool, typer.Option(help="Refit the heads where that helps.")] = True,
    per_class: Annotated[
        bool, typer.Option("--per-class/--single-threshold", help="What coverage holds for.")
    ] = True,
    holdout: Annotated[
        bool,
        typer.Option(
            "--holdout", help="Keep half of the cells for thresholds: an exact guarantee."
        ),
    ] = False,
    show: Annotated[bool, typer.Option("--list", help="List the kept calibrations.")] = False,
    restore: Annotated[
        str | None, typer.Option(metavar="ID", help="Put an earlier calibration back in force.")
    ] = None,
    report: Report = None,
    as_json: AsJson = False,
    um_per_px: Scale = None,
    config: ConfigFile = None,
    state: StateFolder = None,
    bundle: BundleFolder = None,
) -> None:
    """Fit the classifier and its thresholds to this laboratory's labelled cells."""
    from agent.cli.figures import print_calibrations
    from agent.config import load_config
    from agent.datasets.labels import read_labels
    from agent.evaluation import calibrate as fitting
    from agent.evaluation.verified import verified_crops
    from agent.inference.calibration_store import CalibrationStore
    from agent.inference.pipeline import open_pipeline
    from agent.system.progress import progress_bar
    from calibration.fit import Method

    verified |= since is not None
    if [labels is not None or verified, show, restore is not None].count(True) > 1:
        raise UserError("give one of LABELS or --verified, --list and --restore ID")
    if not 0 < alpha <= 0.5:
        raise UserError(f"--alpha must be above 0 and at most 0.5 (0.05 covers 95%), not {alpha}")
    settings = load_config(config, state=state, bundle=bundle, um_per_px=um_per_px)
    if show or restore is not None:
        store = CalibrationStore(settings.state)
        if restore is not None:
            store.restore(restore)
        print_calibrations(store)
        return
    _check_destination(report)
    extra = new_class or ()
    records = read_labels(labels, split=split, site=site, extra_classes=extra) if labels else []
    method = Method(alpha, adapt, per_class, cross=not holdout)
    with open_pipeline(settings) as pipeline:
        side = pipeline.bundle.manifest.input_px
        crops = verified_crops(settings.state, side, since) if verified or not labels else []
        outcome = fitting.calibrate(pipeline, records, crops, method=method, progress=progress_bar)
    if report:
        _write(report, outcome.report.read_text("utf-8"))
    _show(outcome.figures, report or outcome.report, as_json)
    if not as_json:
        print(f"Calibration {outcome.summary.id} is in force.")


@app.command()
def evaluate(
    labels: Annotated[Path, typer.Argument(help=LABELS_HELP)],
    split: Split = None,
    site: Site = None,
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...",
            help="Drop all other classes and renormalise, to compare with published figures.",
        ),
    ] = None,
    report: Report = None,
    as_json: AsJson = False,
    um_per_px: Scale = None,
    config: ConfigFile = None,
    state: StateFolder = None,
    bundle: BundleFolder = None,
) -> None:
    """Measure the finder and the classifier, as they would serve, on labelled images."""
    from agent.config import load_config
    from agent.datasets.labels import read_labels
    from agent.evaluation import evaluate as measuring
    from agent.inference.pipeline import open_pipeline
    from agent.models.classes import class_name, recognise
    from agent.system.progress import progress_bar
    from calibration.report import render_report

    settings = load_config(config, state=state, bundle=bundle, um_per_px=um_per_px)
    _check_destination(report)
    with open_pipeline(settings) as pipeline:
        own = pipeline.classifier.classes
        names = filter(class_name, (classes or "").split(","))
        only = [recognise(name, own) or class_name(name) for name in names]
        records = read_labels(labels, split=split, site=site, extra_classes=own)
        figures, suspects = measuring.evaluate(pipeline, records, only=only, progress=progress_bar)
    report = report or settings.state / f"reports/evaluation-{datetime.now():%Y%m%d-%H%M%S-%f}.html"
    _write(report, render_report("Evaluation", figures, suspects))
    _show(figures, report, as_json)


def _check_destination(report: Path | None) -> None:
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--report must name an .html file, not {report}")


def _write(report: Path, page: str) -> None:
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(page, "utf-8")
    except OSError as error:
        raise UserError(f"cannot write the report {report}: {error.strerror}") from error


def _show(figures: dict, report: Path, as_json: bool) -> None:
    from agent.cli.figures import print_figures

    if as_json:
        print(json.dumps(figures | {"report": str(report)}, allow_nan=False))
    else:
        print_figures(figures)
        print(f"Report: {report}")
