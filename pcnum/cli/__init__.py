"""The `pcnum` command: options in, library calls, text out."""

import io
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
for command in (circuits.train, circuits.score, circuits.probe, circuits.precision, circuits.bits):
    app.command()(command)
for command in (studies.notebooks, studies.reproduce, studies.sweep, studies.figures, studies.claims):
    app.command()(command)
app.command()(bench.bench)


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"pcnum: warning: {message}", file=sys.stderr)


def main() -> None:
    """Run the command line. A mistake ends it with one message, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a file would get a code page that lacks signs like ≤
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app()
    except (ValueError, OSError) as error:
        sys.exit(f"pcnum: {error}")
