"""How few bits a circuit needs: a search over schemes and formats."""

import heapq
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from pcnum.arithmetic.formats import Float, Format
from pcnum.arithmetic.schemes import Linear, LogSumExp, PowerOfTwo, Scheme, check_scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MAX_SEED, one_of, positive_number, share, whole_number
from pcnum.referee.families import FAMILIES, Family
from pcnum.referee.judge import MEASURES, Judge
from pcnum.referee.probe import listed

WIDTHS = (32, 24, 20, 16, 14, 12, 10, 8, 6, 4)
_WIDEST = 56
_SCHEMES = (Linear(), LogSumExp(), PowerOfTwo())
_PILOT_VALUES, _FEWEST_PILOT_ROWS = 2**19, 4  # every format is first tried on so few values
_USELESS = 100.0  # nats, past which no narrower format is tried, unless the tolerance allows it


@dataclass(frozen=True, eq=False, repr=False)
class Narrowest:
    """What `fewest_bits` found. It is false if no format met the tolerance.

    Args:
        scheme, dtype, bits: The narrowest pair within the tolerance and its stored bits, or None for each.
        tolerance, measure: As they were given.
        table: The best format of each scheme, family and width that was tried. docs/bits.md has its columns.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> pcnum.fewest_bits(circuit, [[0], [1]], 0.01, families=[pcnum.Fixed]).dtype
        Fixed(integer=1, fraction=2, signed=False)
    """

    scheme: Scheme | None
    dtype: Format | None
    bits: int | None
    tolerance: float
    measure: str
    table: pd.DataFrame

    def __bool__(self) -> bool:
        return self.scheme is not None

    @property
    def front(self) -> pd.DataFrame:
        """The rows of `table` that no narrower one beats."""
        return self.table[self.table["front"]].reset_index(drop=True)

    @property
    def verdict(self) -> str:
        goal = f"{MEASURES[self.measure]} within {self.tolerance:g}"
        if not self:
            return f"No format of up to {_WIDEST} bits keeps {goal}."
        row = self.table[self.table["chosen"]].iloc[0]
        beside = f", beside {row['shared_bits']} bits for each region's scale" if row["shared_bits"] else ""
        unseen = "No rows were left to check it on."
        if pd.notna(row["held_out_error"]):
            unseen = f"On the rows that it did not see, it is {row['held_out_error']:.2g}."
        return (
            f"{row['scheme']} in {row['dtype']} keeps {goal} in {self.bits} bits{beside}. "
            f"On the search's {row['inputs']:,} rows it is {row['error']:.2g}. {unseen}"
        )

    def plot(self) -> Any:
        """Draw the error against the bits.

        Returns:
            A matplotlib figure.
        Example:
            >>> circuit = pcnum.Circuit.from_arrays([[[0.3, 0.7]]], [([[0]], [[[1.0]]])])
            >>> figure = pcnum.fewest_bits(circuit, [[0], [1]], 0.01, families=[pcnum.Fixed]).plot()
        """
        from pcnum.plots.bits import front  # a room above this one

        return front(self.table)

    def __repr__(self) -> str:
        shown = self.front[["bits", "error", "scheme", "dtype"]]
        return f"{self.verdict}\n\n{shown.to_string(index=False, float_format='{:.3g}'.format)}"


@dataclass(eq=False)
class _Candidate:
    """One format of a family. `errors` are on the rows that it has met: the pilot, the search, the rest."""

    family: Family
    width: int
    knob: int
    errors: list[float] = field(default_factory=list)

    @property
    def bits(self) -> int:
        return self.family.stored_bits(self.width)[0]

    @property
    def error(self) -> float:
        return self.errors[:2][-1]


class _Search:
    def __init__(self, judge: Judge, stages: list[np.ndarray], tolerance: float) -> None:
        self.judge, self.stages, self.tolerance = judge, stages, tolerance
        self.best: dict[tuple[Family, int], _Candidate] = {}

    def test(self, candidate: _Candidate, stage: int) -> float:
        while len(candidate.errors) <= stage:
            rows, format = self.stages[len(candidate.errors)], candidate.family.make(candidate.width, candidate.knob)
            if len(candidate.errors) == 1 and len(rows) == len(self.stages[0]):
                candidate.errors.append(candidate.errors[0])
            elif not len(rows):
                candidate.errors.append(math.nan)
            else:
                candidate.errors.append(self.judge.error(candidate.family.scheme, format, rows) if format else math.inf)
        return candidate.errors[stage]

    def tune(self, family: Family, width: int, knob: int, steps: tuple[int, ...]) -> _Candidate:
        """The family's best at this width, found by moving its knob each way for as long as that helps."""
        best = _Candidate(family, width, knob)
        for step in steps:
            while family.has(best.knob + step):
                other = _Candidate(family, width, best.knob + step)
                if not self.test(other, 0) < self.test(best, 0):
                    break
                best = other
        self.test(best, 0)
        self.best[family, width] = best
        return best

    def survey(self, family: Family) -> None:
        """From wide to narrow. A narrower format can only afford less range, so the knob only falls."""
        knob = family.first_knob
        for width in WIDTHS:
            found = self.tune(family, width, knob, (1, -1) if width == WIDTHS[0] else (-1,))
            knob = found.knob
            if not found.error <= max(self.tolerance, 0.999 if self.judge.counts_changes else _USELESS):
                break

    def choose(self, families: list[Family]) -> _Candidate | None:
        """Try the narrowest candidate on ever more rows, and widen any that fails."""
        queue: list[Any] = []
        order = itertools.count()

        def push(family: Family, width: int, knob: int) -> None:
            known = self.best.get((family, width))
            error = known.error if known else 0.0  # so that the others of its width are known before one is taken
            if width <= _WIDEST:
                heapq.heappush(queue, (family.stored_bits(width), error, next(order), family, width, knob))

        for family in families:
            tried = [found for found in self.best.values() if found.family is family]
            meeting = min((found.width for found in tried if found.error <= self.tolerance), default=_WIDEST + 1)
            failed = max(
                (found for found in tried if found.width < meeting), key=lambda found: found.width, default=None
            )
            if failed is None:
                push(family, 2, tried[-1].knob)
            elif failed.error < math.inf or meeting <= _WIDEST:
                push(family, min(self._next_width(failed), meeting), failed.knob)
        while queue:
            *_, family, width, knob = heapq.heappop(queue)
            found = self.best.get((family, width))
            if found is None:
                push(family, width, self.tune(family, width, knob, (1, -1)).knob)
            elif any(self.test(found, stage) > self.tolerance for stage in range(3)):
                if width < WIDTHS[0] or found.errors[-1] < math.inf:
                    push(family, self._next_width(found), found.knob)
            else:
                return found
        return None

    def _next_width(self, failed: _Candidate) -> int:
        """Among wide formats, a further bit at best quarters the error."""
        if failed.width < WIDTHS[0] or self.judge.counts_changes or failed.errors[-1] == math.inf:
            return failed.width + 1
        return failed.width + max(1, int(math.log2(failed.errors[-1] / self.tolerance) / 2))

    def front(self) -> list[_Candidate]:
        """Those that no narrower one beats, each judged on all of the search's rows."""
        while True:
            front: list[_Candidate] = []
            for found in sorted(self.best.values(), key=lambda found: (found.bits, found.error)):
                if found.error < (front[-1].error if front else math.inf):
                    front.append(found)
            if all(len(found.errors) > 1 for found in front):
                return front
            for found in front:
                self.test(found, 1)


@torch.no_grad()
def fewest_bits(
    circuit: Circuit,
    x: Any,
    tolerance: float,
    *,
    measure: str = "largest",
    schemes: Iterable[Scheme] = _SCHEMES,
    families: Iterable[type] = FAMILIES,
    observed: Any = None,
    held_out: float = 0.5,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Narrowest:
    """Search schemes and formats for the fewest stored bits that meet a tolerance. Sums are exact.

    The search sees a part of the rows. What it finds must hold on the others too, or else the next narrowest is taken.

    Args:
        circuit, x: As in `log_likelihood`.
        tolerance: The most that the measure may be.
        measure: The "largest" or the "median" error of log p in nats, or the largest a priori "bound" on it, which only
            floats have. Or the share of the "classes" or of the most probable "completions" that change.
        schemes: The schemes to try, which may be your own.
        families: The kinds of format to try, among `Float`, `Fixed`, `Posit` and `Logarithmic`.
        observed: A mask; False marginalises a variable, or for "completions" has it filled in.
        held_out: The share of the rows that the search does not see.
        seed: Decides which those are.
        device: Where to compute.
    Returns:
        A `Narrowest`, with the whole front of bits against error.
    Example:
        >>> circuit = pcnum.Circuit.random(pcnum.table_tree(4), 2, 2)
        >>> x = pcnum.sample(circuit, 20)
        >>> choice = pcnum.fewest_bits(circuit, x, 0.01, families=[pcnum.Float])
        >>> bool((circuit(x, choice.scheme, choice.dtype) - circuit(x)).abs().max() <= 0.01)
        True
    """
    evidence, held_out = Evidence(circuit, x, observed), share("held_out", held_out)
    evidence.require_inputs()
    judge = Judge(circuit.on(device), evidence, one_of("measure", measure, MEASURES))
    tolerance = share("tolerance", tolerance) if judge.counts_changes else positive_number("tolerance", tolerance)
    kinds = listed(families, "families")
    if not all(kind in FAMILIES for kind in kinds) or (measure == "bound" and Float not in kinds):
        raise ValueError("families must be among pcnum.Float, Fixed, Posit and Logarithmic, and a bound needs Float")
    rows = np.random.default_rng(whole_number("seed", seed, 0, MAX_SEED)).permutation(len(evidence))
    unseen, seen = np.split(rows, [int(held_out * len(rows))])
    values = sum(table.logits[:, 0].numel() for table in circuit.tables)
    pilot = seen if judge.counts_changes else seen[: max(_FEWEST_PILOT_ROWS, _PILOT_VALUES // values)]
    search, plan = _Search(judge, [np.sort(part) for part in (pilot, seen, unseen)], tolerance), []
    for scheme in map(check_scheme, listed(schemes, "schemes")):
        needs = judge.needs(scheme, seen)
        plan += [Family(scheme, kind, needs) for kind in ([Float] if measure == "bound" else kinds)]
    for family in plan:
        search.survey(family)
    chosen = search.choose(plan)
    front, table = search.front(), []
    for found in sorted(search.best.values(), key=lambda found: (found.bits, found.error)):
        format = found.family.make(found.width, found.knob)
        row = {
            "scheme": found.family.scheme.name,
            "family": found.family.kind.__name__,
            "dtype": repr(format),
            "bits": found.bits,
            "shared_bits": found.family.stored_bits(found.width)[1],
            "error": found.error,
            "inputs": len(seen if len(found.errors) > 1 else pilot),
            "held_out_error": found.errors[2] if len(found.errors) > 2 else math.nan,
            "front": found in front,
            "chosen": found is chosen,
        }
        if format:
            table.append(row | {"measure": measure, "tolerance": tolerance})
    if chosen is None:
        return Narrowest(None, None, None, tolerance, measure, pd.DataFrame(table))
    format = chosen.family.make(chosen.width, chosen.knob)
    return Narrowest(chosen.family.scheme, format, chosen.bits, tolerance, measure, pd.DataFrame(table))
