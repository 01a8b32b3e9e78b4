"""Commands that concern the machine."""

from pathlib import Path
from typing import Annotated

import typer

from agent.cli.options import BundleFolder, ConfigFile, StateFolder

app = typer.Typer()


@app.command()
def build(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where engines go, in place of the state folder."),
    ] = None,
    compile_only: Annotated[
        bool,
        typer.Option("--compile-only", help="Do not run the engines. TensorRT-RTX needs no GPU."),
    ] = False,
    config: ConfigFile = None,
    state: StateFolder = None,
    bundle: BundleFolder = None,
) -> None:
    """Build FP16 TensorRT engines, and prove them against FP32."""
    from agent.config import load_config
    from agent.models.bundle import Bundle
    from agent.models.gpu.engines import engine_folder
    from build_engines.build import plan_engines
    from build_engines.report import build_with_progress

    settings = load_config(config, state=state, bundle=bundle)
    engines = plan_engines(
        Bundle.open(settings.bundle),
        settings.inference,
        out or engine_folder(settings.state),
        need_gpu=not compile_only,
    )
    build_with_progress(engines, prove=not compile_only)
