"""A trace's result, for a terminal and for a notebook."""

import math
import textwrap
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

OWN_SHIFTS = "Keep logarithms, and give each output of a sum its own shift, as torch.logsumexp does."
CURES = {
    "guard": (
        "a clamp or an epsilon changes the result",
        "Remove it, and let the probability 0 be -inf. Guard only a shift or a scale, where it is -inf or 0.",
    ),
    "underflow": ("values underflow that the result needs", OWN_SHIFTS),
    "subnormal": ("values fall below the normal range and lose their digits", OWN_SHIFTS),
    "overflow": ("values overflow", "Subtract the maximum before an exponential, or take a dtype with more range."),
    "infinity": ("the first +inf arises", "Subtract the maximum before an exponential, and do not divide by 0."),
    "narrow": (
        "values are held in fewer bits than the result has",
        "Keep this step in the result's dtype: look for a cast, a parameter in 16 bits, or autocast.",
    ),
    "cancellation": (
        "nearly equal numbers cancel, which magnifies their rounding",
        "Rewrite the formula so that the difference is never taken: centre first, or use log1p and expm1.",
    ),
    "NaN": (
        "the first NaN arises",
        "Look for inf - inf, 0 × inf, 0 / 0 or the logarithm of a negative number, and treat that case apart.",
    ),
    "given": ("a NaN comes in with an input or a parameter", "Trace the code that made it, or mask it before use."),
    "rounding": ("its rounding is magnified later", "Compute from here on in float64."),
}
_SHOWN = 5
_BLIND = "No trace sees into NumPy or into compiled and custom kernels, nor the rounding of float64 itself."


def short_name(file: str) -> str:
    """Jupyter gives each cell a file with a meaningless name."""
    return "a cell" if Path(file).parent.name.startswith("ipykernel_") else Path(file).name


class Line(NamedTuple):
    """An operation of the `backward` pass has the line of the forward one that it differentiates."""

    file: str
    line: int
    function: str
    backward: bool = False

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
        effect: How far it moves the result, in nats. For a guard that is what removing it would change, and for a
            cancellation what rounding its operands does.
        backward: True if the fault is in this line's backward pass.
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

    @property
    def cure(self) -> str:
        """What usually mends such a line."""
        return CURES[self.symptom][1]

    def __str__(self) -> str:
        place = f"{short_name(self.file)}, line {self.line}" + (f", in {self.module}" if self.module else "")
        size = f"It moves the result by {self.effect:.3g} nats." if self.effect < math.inf else "A result is lost."
        phase = " of its backward pass" if self.backward else ""
        said = f"At the operation `{self.operation}`{phase}, {CURES[self.symptom][0]}. {size} {self.cure}"
        return f"{place}:\n    {self.source}\n{textwrap.fill(said, 110)}"


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What `trace` found. It prints as a summary.

    The columns of `table` are these:

    - `file`, `line`, `function`, `module`, `backward`: where it ran. `module` is the innermost `nn.Module`.
    - `operation`, `call`, `dtype`, `values`: torch's operator, how often this line has run it, and its result's dtype
      and size.
    - `local_error`, `error`: the largest error against float64 on the same inputs, and against the shadow.
    - `is_log`: True if the result comes from a logarithm. Then errors are absolute, and otherwise relative.
    - `underflowed`, `overflowed`, `became_nan`, `clamped`: how many values did so. Subnormal numbers that lost digits
      count as underflowed.
    - `cancelled_bits`, `narrowed`: the most leading bits that cancelled, and whether it is a cast to fewer bits.
    - `effect`: that of the whole line, or NaN if the line was not followed.

    Args:
        result: What the function returned.
        error: The largest distance of that from its float64 shadow, in nats. It is NaN if no tensor came out.
        culprit: The line to blame, or None if nothing but ordinary rounding happened.
        lines: A row for each source line, with its `symptoms`, the largest `effect` first.
        table: A row for each operation that computed, in their order, with the columns below.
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
            return "Nothing could be judged, since no floating-point tensor that torch computed was returned."
        seen = "Of what could be seen, no" if self.unseen else "No"
        return f"{seen} line stands out from ordinary rounding. The result is {self.error:.2g} nats from its shadow."

    def plot(self) -> Any:
        """Draw the error along the computation.

        Returns:
            A matplotlib figure.
        Example:
            >>> figure = pcnum.trace(lambda x: x.exp().sum().log(), torch.tensor([-200.0])).plot()
        """
        from pcnum.plots.trace import along  # a room above this one

        return along(self)

    def _ranking(self) -> pd.DataFrame:
        top = self.lines[self.lines["effect"].notna()].head(_SHOWN)
        marks = [" (backward)" if backward else "" for backward in top["backward"]]
        places = [f"{short_name(f)}:{n}{mark}" for f, n, mark in zip(top["file"], top["line"], marks, strict=True)]
        shown = {
            "nats": [f"{effect:.2g}" for effect in top["effect"]],
            "line": places,
            "symptoms": list(top["symptoms"]),
        }
        return pd.DataFrame(shown | {"source": [textwrap.shorten(text, 70) for text in top["source"]]})

    def _notes(self) -> list[str]:
        notes = [f"Not seen: {reason}." for reason in self.unseen]
        if self.lines["effect"].isna().any():
            notes.append("In so large a run, only lines with a symptom get an effect, unless every_line=True.")
        return [*notes, _BLIND]

    def __repr__(self) -> str:
        ranking = self._ranking()
        rows: list[list[str]] = [list(map(str, ranking)), *ranking.to_numpy().tolist()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows) if len(ranking) else ""
        notes = "\n".join(textwrap.fill(note, 110) for note in self._notes())
        return "\n\n".join(filter(None, [self.verdict, str(self.culprit or ""), table, notes]))

    def _repr_html_(self) -> str:
        culprit = f"<pre>{escape(str(self.culprit))}</pre>" if self.culprit else ""
        ranking = self._ranking().to_html(index=False, border=0, justify="left")
        ranking = ranking.replace("<td>", '<td style="text-align: left">')
        notes = "<br>".join(map(escape, self._notes()))
        return f'<div class="tex2jax_ignore"><p><b>{escape(self.verdict)}</b></p>{culprit}{ranking}<p>{notes}</p></div>'
