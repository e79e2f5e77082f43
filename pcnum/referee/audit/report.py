"""An audit's result, for a terminal and for a notebook."""

import textwrap
from dataclasses import dataclass, field
from html import escape
from typing import Any

import pandas as pd

from pcnum.referee.tracing.report import Culprit

_MARKS = {"passed": "passed", "failed": "FAILED", "inconclusive": "INCONCLUSIVE", "not run": "not run"}
_COLOURS = {"passed": "#007A5A", "failed": "#C23B00", "inconclusive": "#9A6700", "not run": "#777777"}


@dataclass(frozen=True)
class Finding:
    """The result of one of an audit's checks.

    Args:
        check: The check's name, such as "floor".
        passed: True if it passed, None if it could not run, and otherwise False.
        evidence: What was measured, and on which input.
        cause: The likely cause of a failure, or how to settle an inconclusive result.
        general: True if the cause says less than that of any other check.
        caveat: True if it passed, but found the end of the candidate's range.
        inconclusive: True if it did not pass, although correct code could give the same results.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> report = pcnum.audit(lambda x, dtype: np.log2([0.25, 0.75])[x], circuit, np.array([[1]]))
        >>> report.findings[0].check, report.findings[0].outcome
        ('reference', 'failed')
    """

    check: str
    passed: bool | None
    evidence: str
    cause: str = ""
    general: bool = field(default=False, repr=False)
    caveat: bool = field(default=False, repr=False)
    inconclusive: bool = field(default=False, kw_only=True)

    @property
    def outcome(self) -> str:
        """One of "passed", "failed", "inconclusive" and "not run"."""
        if self.passed is None:
            return "not run"
        if self.passed:
            return "passed"
        return "inconclusive" if self.inconclusive else "failed"

    def __str__(self) -> str:
        return f"{self.check}: {self.evidence} {self.cause}".strip()


@dataclass(frozen=True, eq=False)
class Worst:
    """The input with the largest error for its tolerance. `row` is its place in `x`, or None if the audit made it."""

    row: int | None
    x: Any
    observed: Any
    dtype: str
    head: int
    value: float
    truth: float
    description: str


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `audit` found. It prints as a summary, and is true only if the candidate passed.

    Args:
        checks: The result of every check.
        worst: The worst input `x`, its `row` if it is one of yours, the candidate's `value` and the `truth`.
        errors: The judged results: their `input`, `head`, `dtype`, `value`, `truth`, `error`, and the `tolerance` that
            rounding explains. The `grade` says what can explain the error: "rounding", a "large" tolerance,
            "underflow", "subnormal" numbers, "overflow", "weights" kept in float32, or nothing, which is "wrong".
        scope: Which inputs were tried, in words.
        unjudged: How many inputs have probability 0 on both sides, or a large error that may or may not be a fault.
        culprit: The line that a trace blames, if a candidate in torch did not pass and one stands out.
        has_circuit: False if the audit had none, so that the widest dtype stood in for the truth.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> report = pcnum.audit(lambda x, dtype: np.log([0.25, 0.75])[x], circuit, np.array([[1]]))
        >>> report.outcome, report.findings, report.unjudged
        ('passed', [], 0)
    """

    checks: list[Finding]
    worst: Worst
    errors: pd.DataFrame
    scope: str
    unjudged: int = field(default=0, kw_only=True)
    culprit: Culprit | None = field(default=None, kw_only=True)
    has_circuit: bool = field(default=True, kw_only=True)

    @property
    def findings(self) -> list[Finding]:
        """The checks that failed, the most telling first, and then those that were inconclusive."""
        found = [check for check in self.checks if check.passed is False]
        return sorted(found, key=lambda check: (check.inconclusive, check.general))

    @property
    def outcome(self) -> str:
        """One of "passed", "failed" and "inconclusive"."""
        return self.findings[0].outcome if self.findings else "passed"

    @property
    def passed(self) -> bool:
        """True if the outcome is "passed"."""
        return self.outcome == "passed"

    @property
    def verdict(self) -> str:
        """The outcome as a sentence."""
        if self.passed and not self.has_circuit:
            return "Passed all that could be checked without a circuit."
        if self.passed and any(check.caveat for check in self.checks):
            return "Passed: every error on your inputs is rounding. Harder inputs are at the end of its range."
        if self.passed:
            return "Passed: every error is rounding."
        failed = [finding.check for finding in self.findings if finding.outcome == "failed"]
        if not failed:
            return "Inconclusive: the audit can neither show a fault nor rule one out."
        if failed == ["range"]:
            return "Failed: the inputs are out of this implementation's range."
        if failed == ["gradient"]:
            return "Failed: the gradient is not that of its values."
        return "Failed: this is not rounding."

    @property
    def cause(self) -> str:
        """The likely cause of a failure, or how to settle an inconclusive audit. It is empty after a pass."""
        return self.findings[0].cause if self.findings else ""

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [self.verdict, *(textwrap.fill(f"{name}: {text}", 110) for name, text in self._summary()), ""]
        if self.culprit:
            lines += [f"The trace blames {self.culprit}", ""]
        width = 2 + max(len(_MARKS[check.outcome]) for check in self.checks)
        for check in self._ordered():
            start = f"{_MARKS[check.outcome]:<{width}}{check.check:<11}"
            indent = " " * len(start)
            lines.append(textwrap.fill(self._text(check), 110, initial_indent=start, subsequent_indent=indent))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left; vertical-align: top; {}">{}</td>'.format
        rows = "".join(
            f"<tr>{cell(f'white-space: nowrap; color: {_COLOURS[check.outcome]}', _MARKS[check.outcome])}"
            f"{cell('', escape(check.check))}{cell('', escape(self._text(check)))}</tr>"
            for check in self._ordered()
        )
        summary = "<br>".join(f"<b>{name}:</b> {escape(text)}" for name, text in self._summary())
        culprit = f"<pre>The trace blames {escape(str(self.culprit))}</pre>" if self.culprit else ""
        return (
            f'<div class="tex2jax_ignore"><p style="color: {_COLOURS[self.outcome]}"><b>{escape(self.verdict)}</b></p>'
            f"<p>{summary}</p>{culprit}<table>{rows}</table></div>"
        )

    def _summary(self) -> list[tuple[str, str]]:
        title = "What to do" if self.outcome == "inconclusive" else "Likely cause"
        parts = {title: self.cause, "Worst input": self.worst.description + ".", "Scope": self.scope}
        return [(name, text) for name, text in parts.items() if text]

    def _ordered(self) -> list[Finding]:
        return [*self.findings, *(check for check in self.checks if check.passed is not False)]

    def _text(self, check: Finding) -> str:
        return f"{check.evidence} {'' if check.cause == self.cause else check.cause}".strip()
