"""An experiment: the jobs, the picture, the table and the claims that belong to one figure."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from pcnum.circuit.files import StrPath
from pcnum.experiments.checks import Check
from pcnum.experiments.sweep import Job, read_table
from pcnum.plots.style import NothingToDraw, captioned, printed

REPRODUCED, PARTLY, INCONCLUSIVE, NOT_REPRODUCED = "reproduced", "partly", "inconclusive", "not reproduced"
NOT_RUN = "not run"

Parameters = Mapping[str, Any]
"""A reader's checked parameters, by their names in the notebook, such as "C"."""


class Results:
    """A folder of result tables. `results["density"]` reads one, which is empty if nothing has been recorded."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)

    def __getitem__(self, table: str) -> pd.DataFrame:
        return read_table(self.folder, table)

    def rows(self, table: str, **settings: Any) -> pd.DataFrame:
        """The rows that have these values, where a list allows any of its own. Raises `NothingToDraw` for none."""
        rows = self[table]
        for column, value in settings.items():
            if len(rows):
                rows = rows[rows[column].isin(value if isinstance(value, list | tuple) else [value])]
        if rows.empty:
            raise NothingToDraw(f"the table {table} has no such run")
        return rows


@dataclass(frozen=True)
class Claim:
    """Something that a paper's authors wrote, beside what we found. All of it is plain text."""

    place: str
    """The paper and the place in it, such as "NoFlo, §4.1"."""
    claim: str
    """What they wrote, with no threshold of ours in it."""
    paper: str
    """Their figure, or "no number"."""
    ours: str = NOT_RUN
    verdict: str = NOT_RUN

    def tested(self, test: Callable[[Results], tuple[str, str]], results: Results) -> "Claim":
        """This claim with the figure and the verdict that `test` returns. Without its runs, it stays "not run"."""
        try:
            ours, verdict = test(results)
        except NothingToDraw:
            return self
        return replace(self, ours=ours, verdict=verdict)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One figure. A function that finds its runs missing raises `NothingToDraw`, as `Results.rows` does."""

    name: str
    """The figure's name, and so its files'."""
    notebook: str
    """The name of the notebook that explains it, without the suffix."""
    draw: Callable[[Results], Figure]
    caption: Callable[[Results], str]
    """Plain text: the picture's message, with the data and the hardware."""
    jobs: Callable[[str, str], Sequence[Job]] = lambda profile, device: ()
    """The jobs of a profile, for the device "cpu" or "cuda". Experiments may share jobs."""
    own_jobs: Callable[[Parameters], Sequence[Job]] = lambda given: ()
    """The jobs for a reader's parameters."""
    checks: Mapping[str, Check] = field(default_factory=dict)
    """The parameters that it adds to `checks.CHECKS`."""
    table: Callable[[Results], pd.DataFrame] | None = None
    """It is shown and written as LaTeX as it is, without its index, so its numbers are formatted."""
    claims: Callable[[Results], Sequence[Claim]] = lambda results: ()
    finding: str = ""
    """The topic, if its picture and caption head the site."""

    def figure(self, results: Results) -> Figure | None:
        """The picture, whose `get_suptitle()` is its caption, or None if its runs are not among the results."""
        try:
            with printed():
                return captioned(self.draw(results), self.caption(results))
        except NothingToDraw:
            return None


def effect_verdict(effect: float, spread: float = 0.0, *, enough: float = 0.0, published: float = 0.0) -> str:
    """The verdict on a claim that something is larger, where we find it larger by `effect`.

    `spread` is how far the seeds alone move the effect. `enough` is our own reading of a word such as "far", and
    `published` is the least effect that the authors' figure allows. To fall short of either is "partly". An effect
    within the spread is inconclusive, unless the spread is too small to have hidden the published one.
    """
    if math.isnan(effect) or math.isnan(spread):
        return INCONCLUSIVE
    if abs(effect) <= spread:
        return NOT_REPRODUCED if published > 0 and effect + spread < published else INCONCLUSIVE
    if effect < 0:
        return NOT_REPRODUCED
    return REPRODUCED if effect + spread >= max(enough, published) else PARTLY


def power_verdict(power: float, claimed: float = 1.0, tolerance: float = 0.25) -> str:
    """The verdict on a claim that a cost grows with the power `claimed`, where we measure `power`.

    A lower power shows only that fixed costs rule at our sizes.
    """
    if abs(power - claimed) <= tolerance:
        return REPRODUCED
    return NOT_REPRODUCED if power > claimed else INCONCLUSIVE


def overall(verdicts: Iterable[str]) -> str:
    """The verdict on a claim about several cases, from those of its cases. Cases that were not run have no say."""
    found = set(verdicts) - {NOT_RUN}
    if len(found) <= 1:
        return found.pop() if found else NOT_RUN
    return PARTLY if found & {REPRODUCED, PARTLY} else NOT_REPRODUCED


def count(number: int, thing: str, things: str = "") -> str:
    """Such as "1 seed" or "3 seeds"."""
    return f"{number:,} {thing if number == 1 else things or thing + 's'}"


def span(values: pd.Series, form: str) -> str:
    """The range of some numbers in words, such as "0.03 to 0.04". It names any that are NaN."""
    if values.empty:
        return f"({NOT_RUN})"
    known, parts = values.dropna(), []
    if len(known):
        low, high = format(known.min(), form), format(known.max(), form)
        parts.append(low if low == high else f"{low} to {high}")
    if len(known) < len(values):
        parts.append("NaN")
    return " or ".join(parts)
