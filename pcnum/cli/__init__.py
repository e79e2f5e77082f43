"""The `pcnum` command: options in, library calls, text out."""

import sys
import warnings
from typing import Any

import typer

from pcnum.cli import bench, circuits, studies

app = typer.Typer(
    help="The numerical referee for probabilistic circuits.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: list[Any] = [
    circuits.train, circuits.score, circuits.probe, circuits.precision, studies.notebooks, studies.reproduce,
    studies.sweep, studies.figures, studies.claims, bench.bench,
]  # fmt: skip
for command in _COMMANDS:
    app.command()(command)


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"pcnum: warning: {message}", file=sys.stderr)
            app()
    except (ValueError, OSError) as error:
        sys.exit(f"pcnum: {error}")
