"""A trace's result, for a terminal and for a notebook."""

import linecache
import math
import textwrap
from dataclasses import dataclass, field
from functools import cache
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

_SYMPTOMS = {
    "guard": "a clamp or an epsilon changes the result",
    "underflow": "values underflow that the result needs",
    "subnormal": "values fall below the normal range and lose their digits",
    "overflow": "values overflow",
    "infinity": "the first infinity arises",
    "narrow": "values are held in too few bits",
    "cancellation": "nearly equal numbers cancel, which magnifies their rounding",
    "NaN": "the first NaN arises",
    "given": "a NaN comes in with an input or a parameter",
    "rounding": "values are rounded, and later steps magnify that",
}


@cache
def in_library(file: str, line: int) -> str:
    """Such as "pyro/ops/special.py, line 20", or nothing if no installed package has the file."""
    folders = (folder for folder in Path(file).parents[1:] if any(folder.glob("*.dist-info")))
    return next((f"{Path(file).relative_to(folder).as_posix()}, line {line}" for folder in folders), "")


def short_name(file: str) -> str:
    """Jupyter gives each cell a file with a meaningless name."""
    return "a cell" if Path(file).parent.name.startswith("ipykernel_") else Path(file).name


class Line(NamedTuple):
    """In the `backward` pass, an operation has the line that it differentiates, or that of a custom backward."""

    file: str
    line: int
    function: str
    backward: bool = False

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{short_name(self.file)}:{self.line}" + (" (backward)" if self.backward else "")


@dataclass(frozen=True)
class Culprit:
    """The line whose effect on the result stands out from ordinary rounding.

    Args:
        file, line, source: Where it is, and its text.
        module: The innermost torch module that ran it, if any.
        operation: The operator of torch that shows the symptom.
        symptom: "guard", "underflow", "overflow", "narrow", "cancellation", "NaN", "infinity", "given" or "rounding".
            An audit says "subnormal" in place of "underflow" where the result is too high.
        effect: How far it moves the result, in nats. For a guard, that is what removing it would change.
        backward: True if the fault is in this line's backward pass.
        cure: What mends this operation, or nothing if no advice is known to apply.
        inside: The library's file and line, if the operation lies in one.
    Example:
        >>> culprit = pcnum.trace(lambda x: x.exp().sum().log(), torch.tensor([-200.0])).culprit
        >>> culprit.operation, culprit.symptom, culprit.effect
        ('exp', 'underflow', inf)
    """

    file: str
    line: int
    source: str
    module: str
    operation: str
    symptom: str
    effect: float
    backward: bool = False
    cure: str = field(default="", kw_only=True)
    inside: str = field(default="", kw_only=True)

    def __str__(self) -> str:
        place = f"{short_name(self.file)}, line {self.line}" + (f", in {self.module}" if self.module else "")
        size = f"It moves the result by {self.effect:.3g} nats." if self.effect < math.inf else "A result is lost."
        phase = " of the backward pass" if self.backward else ""
        inside = f" That is inside a library, at {self.inside}." if self.inside else ""
        said = f"At the operation `{self.operation}`{phase}, {_SYMPTOMS[self.symptom]}.{inside} {size} {self.cure}"
        return f"{place}:\n    {self.source}\n{textwrap.fill(said, 110)}"


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What `trace` found. It prints as a summary.

    A row of `table` has an `operation`, its place, the number of that `call`, and the `effect` of its line. Of the
    result, it has the `dtype`, the number of `values`, and how many `underflowed`, `overflowed`, `became_nan` or were
    `clamped`. `local_error` is the largest error against float64 on the same inputs, and `error` against the shadow.
    Both are absolute if it `is_log`, and otherwise relative. `cancelled_bits` is the most leading bits that a sum lost,
    and `narrowed` marks a cast to fewer bits.

    Args:
        result: What the function returned, or None if it raised.
        error: The largest distance of that from its float64 shadow, in nats. It is NaN if no tensor came out.
        culprit: The line to blame, or None if nothing but ordinary rounding happened.
        lines: A row for each source line, with its `symptoms`, the largest `effect` first. It is NaN if not followed.
        table: A row for each operation that computed, in their order.
        unseen: What the trace could not follow in this run, with the line of each.
    Example:
        >>> found = pcnum.trace(lambda x: x.logsumexp(0), torch.tensor([-200.0, 0.0]))
        >>> found.culprit, found.table["operation"].tolist(), found.error < 1e-6
        (None, ['logsumexp'], True)
    """

    result: Any
    error: float
    culprit: Culprit | None
    lines: pd.DataFrame
    table: pd.DataFrame
    unseen: list[str]

    @property
    def verdict(self) -> str:
        """The finding as a sentence."""
        if self.culprit:
            return "One line stands out from ordinary rounding."
        if math.isnan(self.error) or self.table.empty:
            return "Nothing could be judged, since no floating-point tensor that torch computed came out."
        seen = "Of what could be seen, no" if self.unseen else "No"
        return f"{seen} line stands out from ordinary rounding. The result is {self.error:.2g} nats from float64's."

    def plot(self) -> Any:
        """Draw the error along the computation.

        Returns:
            A matplotlib figure.
        Example:
            >>> figure = pcnum.trace(lambda x: x.exp().sum().log(), torch.tensor([-200.0])).plot()
        """
        from pcnum.plots.trace import along  # a room above this one

        return along(self)

    def __repr__(self) -> str:
        top = self.lines.dropna(subset="effect").head(5).assign(nats=lambda rows: rows["effect"].map("{:.2g}".format))
        top["line"] = [str(Line(*place)) for place in top[list(Line._fields)].to_numpy()]
        ranking = top[["nats", "line", "symptoms", "source"]].to_markdown(index=False, disable_numparse=True)
        notes = [f"Not seen: {reason}." for reason in self.unseen]
        if self.lines["effect"].isna().any():
            notes.append("In so large a run, only lines with a symptom get an effect, unless every_line=True.")
        ending = "\n".join(textwrap.fill(note, 110) for note in notes)
        return "\n\n".join(filter(None, [self.verdict, str(self.culprit or ""), ranking if len(top) else "", ending]))

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"
