"""`agent demo`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from agent.cli.options import BundleFolder, ConfigFile, Scale

app = typer.Typer()


@app.command()
def demo(
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Replay these images instead.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit when the cases are done.")] = False,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the results in a new folder below DIR.")
    ] = None,
    config: ConfigFile = None,
    bundle: BundleFolder = None,
    um_per_px: Scale = None,
) -> None:
    """Run the whole product on a simulated microscope."""
    from agent.config import load_config
    from agent.demo.run import run_demo

    settings = load_config(config, bundle=bundle, um_per_px=um_per_px)
    run_demo(settings, images, state, serve=sys.stdout.isatty() and not once)
    if not (once or sys.stdout.isatty()):
        print("\nNo dashboard was started, because the output is not a terminal. Run it in one.")
