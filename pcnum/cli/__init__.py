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
app.command()(circuits.train)
app.command()(circuits.score)
app.command()(circuits.probe)
app.command()(circuits.precision)
app.command()(circuits.bits)
app.command()(studies.notebooks)
app.command()(studies.reproduce)
app.command()(studies.sweep)
app.command()(studies.figures)
app.command()(studies.claims)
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
