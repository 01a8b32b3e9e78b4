"""The `agent` command."""

import sys

import typer

from agent.cli import central, demo, hardware, site, station, train
from agent.errors import UserError

app = typer.Typer(
    help="Blood cell classification beside a microscope. For research use only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (demo, station, site, central, hardware, train):
    app.add_typer(commands.app)


def main() -> None:
    try:
        app()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
