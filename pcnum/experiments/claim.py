"""What a paper claims, what we tried besides, and the rules that give a claim its verdict.

A study's `claims.py` has sections. Each reads result tables, and yields `Claim`s, `Experiment`s and `Cells`. Its
`report(results)` gathers them into a `Report`, of which the claims page and index.html are made.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from pcnum.circuit.files import StrPath
from pcnum.experiments.sweep import read_table

REPRODUCED, PARTLY, INCONCLUSIVE, NOT_REPRODUCED = "reproduced", "partly", "inconclusive", "not reproduced"
NOT_RUN = "not run"
VERDICTS = {
    REPRODUCED: "We find what the authors wrote.",
    PARTLY: "We find the same direction at a smaller size, or we find it in some cases and not in others.",
    INCONCLUSIVE: "Our runs cannot decide it, for example because a difference lies within the seeds' spread.",
    NOT_REPRODUCED: "We find the opposite, or no effect where the authors' figure would have been plain to see.",
    NOT_RUN: "No recorded run tests it under the paper's conditions.",
}
"""Every verdict, and what it means."""


@dataclass(frozen=True)
class Claim:
    """Something that a paper's authors wrote, beside what we found."""

    claim: str
    """What they wrote, with no threshold of ours in it."""
    paper: str
    """Their figure, or "no number"."""
    notebook: str
    ours: str = ""
    holds: bool | None = None
    """True if it is reproduced, False if it is not, and None for any other verdict."""
    _: KW_ONLY
    place: str = ""
    """Where they wrote it, such as "§4.1" or "Table 3"."""
    main: bool = False
    """Whether it is one of the paper's five or so main claims, which open the page."""
    figure: str = ""
    """The name in the gallery of the figure that shows it. index.html sets a main claim's figure beside it."""
    undecided: str = NOT_RUN
    """The verdict while `holds` is None."""

    @property
    def verdict(self) -> str:
        if self.holds is None:
            return self.undecided
        return REPRODUCED if self.holds else NOT_REPRODUCED

    def found(self, ours: str, holds: str | bool | np.bool_) -> "Claim":
        """This claim with our result. `holds` is one of `VERDICTS`, or a bool for a matter of yes or no."""
        if not isinstance(holds, str):
            holds = REPRODUCED if holds else NOT_REPRODUCED
        if holds not in VERDICTS:
            raise ValueError(f"there is no verdict {holds!r}; choose from {', '.join(VERDICTS)}")
        if holds in (REPRODUCED, NOT_REPRODUCED):
            return replace(self, ours=ours, holds=holds == REPRODUCED, undecided=NOT_RUN)
        return replace(self, ours=ours, holds=None, undecided=holds)


@dataclass(frozen=True)
class Experiment:
    """A question of our own. No author claimed its answer, so it gets no verdict."""

    question: str
    notebook: str
    ours: str = NOT_RUN
    _: KW_ONLY
    main: bool = False
    """Whether index.html counts it among the findings."""
    figure: str = ""

    def found(self, ours: str) -> "Experiment":
        return replace(self, ours=ours)


@dataclass(frozen=True, eq=False)
class Cells:
    """A table for the page: a paper's table beside our runs or, if `own`, the figures of an experiment of ours."""

    title: str
    caption: str
    """Markdown, as in `docs/`."""
    table: pd.DataFrame
    """It is shown as it is, without its index, so format its numbers first. An empty one reads "None has run"."""
    _: KW_ONLY
    own: bool = False


@dataclass(frozen=True)
class Report:
    """All that the claims page says of one paper."""

    title: str
    """Such as "The NoFlo paper"."""
    introduction: str
    """Markdown: which paper it is, how our protocol differs, and which thresholds are ours."""
    claims: list[Claim]
    experiments: list[Experiment]
    tables: list[Cells]


ReadTable = Callable[[str], pd.DataFrame]
Section = Callable[[ReadTable], Iterable[Claim | Experiment | Cells]]


def gather(results: StrPath, sections: Iterable[Section], title: str = "", introduction: str = "") -> Report:
    """Run the sections on a folder of results, and sort what they yield by its kind."""
    read_once = cache(lambda name: read_table(results, name))
    found = [item for section in sections for item in section(lambda name: read_once(name).copy())]
    claims = [item for item in found if isinstance(item, Claim)]
    experiments = [item for item in found if isinstance(item, Experiment)]
    return Report(title, introduction, claims, experiments, [item for item in found if isinstance(item, Cells)])


def judge(results: StrPath, sections: Iterable[Section]) -> pd.DataFrame:
    """One row for each claim: its place and words, the paper's number, ours, the verdict and the notebook."""
    rows = [
        (f"{c.place}: {c.claim}" if c.place else c.claim, c.paper, c.ours or NOT_RUN, c.verdict, c.notebook)
        for c in gather(results, sections).claims
    ]
    return pd.DataFrame(rows, columns=["claim", "the paper's", "ours", "verdict", "notebook"])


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


def marked(verdict: str) -> str:
    """A verdict in Markdown."""
    return verdict if verdict == NOT_RUN else f"**{verdict}**"


def count(number: int, thing: str, things: str = "") -> str:
    """Such as "1 seed" or "3 seeds"."""
    return f"{number:,} {thing if number == 1 else things or thing + 's'}"


def select(table: pd.DataFrame, query: str) -> pd.DataFrame:
    """`table.query`, for a table that may be empty and so have no columns."""
    return table if table.empty else table.query(query)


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
