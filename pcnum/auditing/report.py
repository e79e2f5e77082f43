"""An audit's result, for a terminal and for a notebook."""

import textwrap
from dataclasses import dataclass, field
from html import escape
from typing import Any

import pandas as pd

_MARKS = {True: "passed", False: "FAILED", None: "not run"}
_COLOURS = {True: "#007A5A", False: "#C23B00", None: "#777777"}


@dataclass(frozen=True)
class Finding:
    """One check's result. `passed` is None if it could not run. A `general` cause says less than any other."""

    check: str
    passed: bool | None
    evidence: str
    cause: str = ""
    general: bool = field(default=False, repr=False)
    caveat: bool = field(default=False, repr=False)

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
    """All `checks`, the `worst` input, and a table of the `errors` that the reference judged. True if passed."""

    checks: list[Finding]
    worst: Worst
    errors: pd.DataFrame
    scope: str

    @property
    def findings(self) -> list[Finding]:
        """The checks that failed, the most telling first."""
        return sorted((check for check in self.checks if check.passed is False), key=lambda check: check.general)

    @property
    def passed(self) -> bool:
        return not self.findings

    @property
    def verdict(self) -> str:
        if self.passed and any(check.caveat for check in self.checks):
            return "Passed: every error on your inputs is rounding. Harder inputs are out of its range."
        if self.passed:
            return "Passed: every error is rounding."
        if [finding.check for finding in self.findings] == ["range"]:
            return "Failed: the inputs are out of this implementation's range."
        return "Failed: this is not rounding."

    @property
    def cause(self) -> str:
        """The likeliest one, or nothing if it passed."""
        return self.findings[0].cause if self.findings else ""

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [self.verdict, *(textwrap.fill(f"{name}: {text}", 110) for name, text in self._summary()), ""]
        for check in self._ordered():
            start = f"{_MARKS[check.passed]:<9}{check.check:<11}"
            lines.append(textwrap.fill(self._text(check), 110, initial_indent=start, subsequent_indent=" " * 20))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left; vertical-align: top; {}">{}</td>'.format
        rows = "".join(
            f"<tr>{cell(f'white-space: nowrap; color: {_COLOURS[check.passed]}', _MARKS[check.passed])}"
            f"{cell('', escape(check.check))}{cell('', escape(self._text(check)))}</tr>"
            for check in self._ordered()
        )
        summary = "<br>".join(f"<b>{name}:</b> {escape(text)}" for name, text in self._summary())
        return (
            f'<div class="tex2jax_ignore"><p style="color: {_COLOURS[self.passed]}"><b>{escape(self.verdict)}</b></p>'
            f"<p>{summary}</p><table>{rows}</table></div>"
        )

    def _summary(self) -> list[tuple[str, str]]:
        parts = {"Likely cause": self.cause, "Worst input": self.worst.description + ".", "Scope": self.scope}
        return [(name, text) for name, text in parts.items() if text]

    def _ordered(self) -> list[Finding]:
        return [*self.findings, *(check for check in self.checks if check.passed is not False)]

    def _text(self, check: Finding) -> str:
        return f"{check.evidence} {'' if check.cause == self.cause else check.cause}".strip()
