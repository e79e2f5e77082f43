"""The error along a traced computation."""

import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcnum.plots.style import PAGE, PAPER, described, legend, literal, picture, printed, require
from pcnum.referee.tracing.report import Trace, short_name

_ACCUMULATED = {"color": "#0072B2", "linewidth": 1.2}
_LOCAL = {"color": "#E69F00", "marker": ".", "markersize": 4, "linestyle": ""}
_LOST = {"color": PAPER, "marker": "x", "markersize": 4, "linestyle": ""}
_CULPRIT = {"color": "#D55E00", "alpha": 0.3, "linewidth": 4}


@printed()
def along(found: Trace) -> Figure:
    """Each operation's own and accumulated error, and where the culprit ran."""
    table, culprit = found.table, found.culprit
    require(table, "error", "local_error")
    figure = picture(PAGE, 2.4)
    panel = figure.subplots()
    steps = np.arange(1, len(table) + 1)
    finite = table[["error", "local_error"]].where(lambda errors: (errors > 0) & (errors < math.inf))
    panel.plot(steps, finite["error"], **_ACCUMULATED)  # type: ignore[arg-type]
    panel.plot(steps, finite["local_error"], **_LOCAL)  # type: ignore[arg-type]
    entries = {"accumulated": _ACCUMULATED, "local": _LOCAL}
    top = panel.get_xaxis_transform()
    lost = steps[(table["error"] == math.inf) | (table["became_nan"] > 0)]
    if len(lost):
        panel.plot(lost, np.ones(len(lost)), transform=top, clip_on=False, **_LOST)  # type: ignore[arg-type]
        entries["some value is lost"] = _LOST
    if culprit:
        own = (table["file"] == culprit.file) & (table["line"] == culprit.line)
        own &= (table["operation"] == culprit.operation) & (table["backward"] == culprit.backward)
        panel.vlines(steps[own], 0, 1, transform=top, zorder=0, **_CULPRIT)  # type: ignore[arg-type]
        name = f"{short_name(culprit.file)}:{culprit.line}, {culprit.operation}: {culprit.effect:.3g} nats"
        entries[literal(name)] = _CULPRIT
    if finite.notna().any(axis=None):
        panel.set_yscale("log")
    panel.set(xlabel="operation", ylabel="largest error against float64")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure, [], entries)
    return described(figure, "The error along the computation", table, None)
