"""How few bits a circuit needs: the formats that suit a scheme, and a search among them."""

import heapq
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.arithmetic import wide
from pcnum.arithmetic.emulation import CARRIER, EmulatedEvaluator
from pcnum.arithmetic.formats import Fixed, Float, Format, Logarithmic, Posit
from pcnum.arithmetic.precision import Precision, strict
from pcnum.arithmetic.queries import log_likelihood
from pcnum.arithmetic.schemes import ExponentOverflow, Linear, LogSumExp, PowerOfTwo, Scheme, check_scheme
from pcnum.arithmetic.walk import parts
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MAX_SEED, one_of, positive_number, share, whole_number
from pcnum.referee.choice import MEASURES, Judge
from pcnum.referee.probe import listed
from pcnum.reference.inputs import values_per_input
from pcnum.reference.truth import Truth

FAMILIES = (Float, Fixed, Posit, Logarithmic)
_MOST_RANGE = 16  # bits of an exponent, beyond what the data is known to need
_WATCHED_ROWS = 4  # of the least likely, on which a scheme shows its needs, beside the likeliest
WIDTHS = (32, 24, 20, 16, 14, 12, 10, 8, 6, 4)
_WIDEST = 56
_SCHEMES = (Linear(), LogSumExp(), PowerOfTwo())
_PILOT_VALUES, _FEWEST_PILOT_ROWS = 2**19, 4  # every format is first tried on so few values
_USELESS = 100.0  # nats, past which no narrower format is tried, unless the tolerance allows it


class Needs(NamedTuple):
    """What a scheme holds on some data.

    Its results are below 2**`top` in size, some of them are `signed`, and those that matter reach down to 2**`bottom`.
    For each value it keeps `own` numbers in the format and `own_bits` of whole numbers. A region shares the others.
    """

    signed: bool
    top: int
    bottom: float
    own: int
    own_bits: int
    shared: int
    shared_bits: int


@dataclass(frozen=True, repr=False)
class _Watch(Float):
    """A format that rounds nothing, and notes the sign and the exponent of the largest finite result."""

    seen: dict[str, Any] = field(default_factory=lambda: {"signed": False, "top": 1}, compare=False)

    def rounded(self, values: Tensor, generator: torch.Generator | None = None, how: str = "") -> Tensor:
        numbers = wide.pair(values)
        finite = numbers.real.isfinite() & (numbers.real != 0)
        if finite.any():
            self.seen["top"] = max(self.seen["top"], int(numbers.imag[finite].max()))
        self.seen["signed"] |= bool((numbers.real < 0).any())
        return values


def _needs(judge: Judge, scheme: Scheme, rows: np.ndarray) -> Needs:
    """Watch the scheme at work, in a format that is wide enough for anything."""
    sizes = np.nan_to_num(judge.truth.high[rows], neginf=0).min(1)
    by_size = rows[np.argsort(sizes)]
    rows = np.unique([*by_size[:_WATCHED_ROWS], by_size[-1]])
    watch = _Watch(30, 52)
    evaluator = EmulatedEvaluator(judge.circuit, scheme, Precision(watch), judge.weights)
    try:
        with strict(judge.circuit.device):
            layers = [parts(value) for value in evaluator.values(judge.evidence.codes(rows))]
    except ExponentOverflow:
        return Needs(True, 1, 0, 1, 0, 0, 0)
    counts = np.zeros((2, 2), int)  # [own, shared] by [numbers in the format, bits of whole numbers]
    bottom = -16.0  # a first guess of how far below the root the values that matter lie; the search corrects it
    widest = max(layers, key=lambda value: value[0].shape[2])
    for number, part in enumerate(widest):
        is_shared = int(part.ndim < 3 or part.shape[2] < widest[0].shape[2])
        if part.dtype == CARRIER:
            counts[is_shared, 0] += 1
        else:
            spread = max(value[number].max() for value in layers) - min(value[number].min() for value in layers)
            counts[is_shared, 1] += max(1, int(spread).bit_length())
    root = layers[-1][0].abs().double().log2()
    if root.isfinite().any():
        bottom += min(0, float(root[root.isfinite()].min()))
    return Needs(watch.seen["signed"], watch.seen["top"], bottom, *counts.ravel().tolist())


@dataclass(frozen=True, eq=False)
class Family:
    """A kind of format for a scheme. `exponent` is the bits of range, which in a logarithm are its integer part."""

    scheme: Scheme
    kind: type
    needs: Needs

    @property
    def first_exponent(self) -> int:
        span = max(2, self.needs.top - self.needs.bottom)
        bits = math.ceil(math.log2(span / 8 if self.kind is Posit else span + 2))
        return 0 if self.kind is Fixed else min(max(0, bits), _MOST_RANGE if self.kind is Posit else 30)

    def has(self, exponent: int) -> bool:
        return self.kind is not Fixed and (0 if self.kind is Posit else 1) <= exponent <= self.first_exponent + 3

    def stored_bits(self, width: int) -> tuple[int, int]:
        """Of one value, and of the scale that a region shares."""
        return width * self.needs.own + self.needs.own_bits, width * self.needs.shared + self.needs.shared_bits

    def make(self, width: int, exponent: int) -> Format | None:
        """The format whose range ends just above the scheme's largest result, or None if there is no such format."""
        signed, top = self.needs.signed, self.needs.top
        try:
            if self.kind is Float:  # it keeps no codes for NaN, and a rare overflow saturates
                return Float(exponent, width - signed - exponent, signed, 2**exponent - top, specials="none")
            if self.kind is Logarithmic:
                return Logarithmic(exponent, width - signed - exponent, signed, 2**exponent - top)
            if self.kind is Fixed:
                return Fixed(max(0, top), width - signed - max(0, top), signed)
            return Posit(width, exponent)
        except ValueError:
            return None


@dataclass(frozen=True, eq=False, repr=False)
class Narrowest:
    """What `fewest_bits` found. It is false if no format met the tolerance.

    The columns of `table` are these:

    - `scheme`, `family`, `dtype`: the format.
    - `bits`, `shared_bits`: those of one value, with any exponent of its own, and of a scale that a region shares.
    - `error`, `inputs`: the measure, and on how many rows. A format far from the front is tried only on a few.
    - `held_out_error`: the measure on the rows that the search did not see.
    - `front`, `chosen`: whether no narrower format beats it, and whether it won.

    Args:
        scheme, dtype, bits: The narrowest pair within the tolerance and its stored bits, or None for each.
        tolerance, measure: As they were given.
        table: The best format of each scheme, family and width that was tried.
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
    exponent: int
    errors: list[float] = field(default_factory=list)

    @property
    def format(self) -> Format | None:
        return self.family.make(self.width, self.exponent)

    @property
    def bits(self) -> int:
        return self.family.stored_bits(self.width)[0]

    @property
    def error(self) -> float:
        """On the rows of the search if it has met them, and otherwise on the pilot."""
        return self.errors[1] if len(self.errors) > 1 else self.errors[0]


class _Search:
    def __init__(self, judge: Judge, stages: list[np.ndarray], tolerance: float) -> None:
        self.judge, self.stages, self.tolerance = judge, stages, tolerance
        self.best: dict[tuple[Family, int], _Candidate] = {}

    def test(self, candidate: _Candidate, stage: int) -> float:
        while len(candidate.errors) <= stage:
            rows, format = self.stages[len(candidate.errors)], candidate.format
            if len(candidate.errors) == 1 and len(rows) == len(self.stages[0]):
                candidate.errors.append(candidate.errors[0])
            elif not len(rows):
                candidate.errors.append(math.nan)
            else:
                candidate.errors.append(self.judge.error(rows, candidate.family.scheme, format) if format else math.inf)
        return candidate.errors[stage]

    def tune(self, family: Family, width: int, exponent: int, steps: tuple[int, ...]) -> _Candidate:
        """The family's best at this width, found by moving bits to and from the exponent for as long as that helps."""
        best = _Candidate(family, width, exponent)
        for step in steps:
            while family.has(best.exponent + step):
                other = _Candidate(family, width, best.exponent + step)
                if not self.test(other, 0) < self.test(best, 0):
                    break
                best = other
        self.test(best, 0)
        self.best[family, width] = best
        return best

    def survey(self, family: Family) -> None:
        """From wide to narrow. A narrower format can only afford less range, so the exponent only falls."""
        exponent = family.first_exponent
        for width in WIDTHS:
            found = self.tune(family, width, exponent, (1, -1) if width == WIDTHS[0] else (-1,))
            exponent = found.exponent
            if not found.error <= max(self.tolerance, 0.999 if self.judge.counts_changes else _USELESS):
                break

    def choose(self, families: list[Family]) -> _Candidate | None:
        """Try the narrowest candidate on ever more rows, and widen any that fails."""
        queue: list[Any] = []
        order = itertools.count()

        def push(family: Family, width: int, exponent: int) -> None:
            known = self.best.get((family, width))
            error = known.error if known else 0.0  # so that the others of its width are known before one is taken
            if width <= _WIDEST:
                heapq.heappush(queue, (family.stored_bits(width), error, next(order), family, width, exponent))

        for family in families:
            tried = [found for found in self.best.values() if found.family is family]
            meeting = min((found.width for found in tried if found.error <= self.tolerance), default=_WIDEST + 1)
            narrower = [found for found in tried if found.width < meeting]
            failed = max(narrower, key=lambda found: found.width, default=None)
            if failed is None:
                push(family, 2, tried[-1].exponent)
            elif failed.error < math.inf or meeting <= _WIDEST:
                push(family, min(self._next_width(failed), meeting), failed.exponent)
        while queue:
            *_, family, width, exponent = heapq.heappop(queue)
            found = self.best.get((family, width))
            if found is None:
                push(family, width, self.tune(family, width, exponent, (1, -1)).exponent)
            elif any(self.test(found, stage) > self.tolerance for stage in range(3)):
                if width < WIDTHS[0] or found.errors[-1] < math.inf:
                    push(family, self._next_width(found), found.exponent)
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
    It goes from wide to narrow, and at each width moves bits between range and precision while that helps. So it is a
    local search, and may miss a better format. The truth is the default arithmetic in float64.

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
    circuit, measure = circuit.on(device), one_of("measure", measure, MEASURES)
    log_p = log_likelihood(circuit, evidence.x, dtype=torch.float64, observed=evidence.observed)
    judge = Judge(circuit, evidence, Truth.of(log_p.view(len(evidence), -1).cpu().numpy()), measure)
    tolerance = share("tolerance", tolerance) if judge.counts_changes else positive_number("tolerance", tolerance)
    kinds = listed(families, "families")
    if not all(kind in FAMILIES for kind in kinds) or (measure == "bound" and Float not in kinds):
        raise ValueError("families must be among pcnum.Float, Fixed, Posit and Logarithmic, and a bound needs Float")
    rows = np.random.default_rng(whole_number("seed", seed, 0, MAX_SEED)).permutation(len(evidence))
    unseen, seen = np.split(rows, [int(held_out * len(rows))])
    pilot = (
        seen if judge.counts_changes else seen[: max(_FEWEST_PILOT_ROWS, _PILOT_VALUES // values_per_input(circuit))]
    )
    search, plan = _Search(judge, [np.sort(part) for part in (pilot, seen, unseen)], tolerance), []
    for scheme in map(check_scheme, listed(schemes, "schemes")):
        needs = _needs(judge, scheme, seen)
        plan += [Family(scheme, kind, needs) for kind in ([Float] if measure == "bound" else kinds)]
    for family in plan:
        search.survey(family)
    chosen = search.choose(plan)
    front, table = search.front(), []
    for found in sorted(search.best.values(), key=lambda found: (found.bits, found.error)):
        row = {
            "scheme": found.family.scheme.name,
            "family": found.family.kind.__name__,
            "dtype": repr(found.format),
            "bits": found.bits,
            "shared_bits": found.family.stored_bits(found.width)[1],
            "error": found.error,
            "inputs": len(seen if len(found.errors) > 1 else pilot),
            "held_out_error": found.errors[2] if len(found.errors) > 2 else math.nan,
            "front": found in front,
            "chosen": found is chosen,
        }
        if found.format:
            table.append(row | {"measure": measure, "tolerance": tolerance})
    if chosen is None:
        return Narrowest(None, None, None, tolerance, measure, pd.DataFrame(table))
    return Narrowest(chosen.family.scheme, chosen.format, chosen.bits, tolerance, measure, pd.DataFrame(table))
