"""How few bits a circuit needs: the formats that suit a scheme, and a search among them."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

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
from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MAX_SEED, one_of, positive_number, share, whole_number
from pcnum.referee.choice import MEASURES, Candidate, Choice, Search
from pcnum.referee.probe import listed
from pcnum.reference.inputs import values_per_input
from pcnum.reference.truth import Truth

FAMILIES = (Float, Fixed, Posit, Logarithmic)
_MOST_RANGE = 16  # bits of an exponent, beyond what the data is known to need
_WATCHED_ROWS = 4  # of the least likely, on which a scheme shows its needs, beside the likeliest
WIDTHS = (32, 24, 20, 16, 14, 12, 10, 8, 6, 4)
_WIDEST = 56
_SHARES = ("classes", "completions")
_SCHEMES = (Linear(), LogSumExp(), PowerOfTwo())
_PILOT_VALUES, _FEWEST_PILOT_ROWS = 2**19, 4  # every format is first tried on so few values
_USELESS = 100.0  # nats, past which no narrower format is tried, unless the tolerance allows it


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


@dataclass(frozen=True, eq=False)
class Family:
    """A kind of format, and what a scheme must hold in it.

    Its results are below 2**`top` in size, some of them are `signed`, and those that matter reach down to 2**`bottom`.
    For each value it keeps `own` numbers in the format and `own_bits` of whole numbers. A region shares the others.
    An `exponent` is the bits of range, which in a logarithm are its integer part.
    """

    scheme: Scheme
    signed: bool = True
    top: int = 1
    bottom: float = 0
    own: int = 1
    own_bits: int = 0
    shared: int = 0
    shared_bits: int = 0
    kind: type = Float

    @property
    def first_exponent(self) -> int:
        span = max(2, self.top - self.bottom)
        bits = math.ceil(math.log2(span / 8 if self.kind is Posit else span + 2))
        return 0 if self.kind is Fixed else min(max(0, bits), _MOST_RANGE if self.kind is Posit else 30)

    def has(self, exponent: int) -> bool:
        return self.kind is not Fixed and (0 if self.kind is Posit else 1) <= exponent <= self.first_exponent + 3

    def make(self, width: int, exponent: int) -> Format | None:
        """The format whose range ends just above the scheme's largest result, or None if there is no such format."""
        signed, top = self.signed, self.top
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


@dataclass(eq=False, kw_only=True)
class _Member(Candidate):
    family: Family
    width: int
    exponent: int

    @property
    def error(self) -> float:
        """On the rows of the search if it has met them, and otherwise on the pilot."""
        return self.errors[:2][-1]


@dataclass(frozen=True, eq=False, repr=False)
class Narrowest(Choice):
    """What `fewest_bits` found. It is false if no format met the tolerance.

    The columns of `table` are these:

    - `scheme`, `family`, `dtype`: the format.
    - `bits`, `shared_bits`: those of one value, with any exponent of its own, and of a scale that a region shares.
    - `error`, `inputs`: the measure, and on how many rows. A format far from the front is tried only on a few. For a
      proof, `inputs` is inf.
    - `held_out_error`: the measure on the rows that the search did not see.
    - `front`, `chosen`: whether no narrower format beats it, and whether it won.

    Args:
        scheme, dtype, bits: The narrowest pair within the tolerance and its stored bits, or None for each.
        tolerance, measure: As they were given.
        table: The best format of each scheme, family and width that was tried.
        proved: Whether the search was for every input. Otherwise its choice holds for the given rows alone.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> pcnum.fewest_bits(circuit, [[0], [1]], 0.01, families=[pcnum.Fixed]).dtype
        Fixed(integer=1, fraction=2, signed=False)
    """

    bits: int | None
    measure: str
    proved: bool

    @property
    def front(self) -> pd.DataFrame:
        """The rows of `table` that no narrower one beats."""
        return self.table[self.table["front"]].reset_index(drop=True)

    @property
    def verdict(self) -> str:
        goal = f"{MEASURES[self.measure]} within {self.tolerance:g}"
        if not self:
            return f"No format of up to {_WIDEST} bits keeps {goal}{' for every input' if self.proved else ''}."
        row = self.table[self.table["chosen"]].iloc[0]
        beside = f", beside {row['shared_bits']} bits for each region's scale" if row["shared_bits"] else ""
        found = f"{row['scheme']} in {row['dtype']} keeps {goal} in {self.bits} bits{beside}."
        if self.proved:
            return f"{found} The bound is {row['error']:.2g}, and is proved for every input and mask."
        unseen = "No rows were left to check it on"
        if pd.notna(row["held_out_error"]):
            unseen = f"On the rows that it did not see, it is {row['held_out_error']:.2g}"
        return (
            f"{found} On the search's {row['inputs']:,} rows it is {row['error']:.2g}. {unseen}. "
            "That holds for those rows alone, and another input may be lost. For a proof, search without data."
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
class _Widths(Search):
    """The search, with a ladder of widths for each family. Its stages are a pilot, the rows that it sees, the rest."""

    best: dict[tuple[Family, int], _Member] = field(default_factory=dict)

    def needs(self, scheme: Scheme) -> Family:
        """Watch the scheme at work, in a format that is wide enough for anything."""
        if self.evidence is None:  # any row shows what the scheme stores, and the ranges say how large that gets
            blank = np.zeros((1, self.circuit.variables), bool)
            codes = Evidence(self.circuit, blank, blank).codes()
            span = max(float((layer.high - layer.low).max()) for layer in self.extremes) / math.log(2) + 2
        else:
            rows = self.stages[1][np.argsort(np.nan_to_num(self.truth.high[self.stages[1]], neginf=0).min(1))]
            codes, span = self.evidence.codes(np.unique([*rows[:_WATCHED_ROWS], rows[-1]])), 0
        watch = _Watch(30, 52)
        evaluator = EmulatedEvaluator(self.circuit, scheme, Precision(watch), self.weights)
        try:
            with strict(self.circuit.device):
                layers = [parts(value) for value in evaluator.values(codes)]
        except ExponentOverflow:
            return Family(scheme)
        counts = np.zeros((2, 2), int)  # [own, shared] by [numbers in the format, bits of whole numbers]
        widest = max(layers, key=lambda value: value[0].shape[2])
        for number, part in enumerate(widest):
            is_shared = int(part.ndim < 3 or part.shape[2] < widest[0].shape[2])
            if part.dtype == CARRIER:
                counts[is_shared, 0] += 1
            else:
                spread = max(value[number].max() for value in layers) - min(value[number].min() for value in layers)
                counts[is_shared, 1] += max(1, int(spread), int(span)).bit_length()
        root = layers[-1][0].abs().double().log2().nan_to_num(0, 0, 0)
        bottom = min(-span, float(root.min())) - 16  # a first guess of how far down values matter; `tune` corrects it
        family = Family(scheme, watch.seen["signed"], watch.seen["top"], bottom, *counts.ravel().tolist())
        if self.measure != "bound":
            return family

        def is_bounded(top: int, signed: bool = True) -> bool:
            wide = Float(30, 52, signed, 2**30 - top, specials="none")
            return self.test(Candidate(scheme, wide), 0) < math.inf

        top = bisect_left(range(1024), True, 1, key=is_bounded)  # a bound wants room that no watched row took
        return replace(family, top=top, signed=not is_bounded(top, signed=False))

    def tune(self, family: Family, width: int, exponent: int, steps: tuple[int, ...] = (1, -1)) -> _Member:
        """The family's best at this width, found by moving bits to and from the exponent for as long as that helps."""

        def tried(exponent: int) -> _Member:
            format, bits = family.make(width, exponent), width * family.own + family.own_bits
            member = _Member(family.scheme, format, bits, family=family, width=width, exponent=exponent)
            self.test(member, 0)
            return member

        best = tried(exponent)
        for step in steps:
            while family.has(best.exponent + step) and (other := tried(best.exponent + step)).error < best.error:
                best = other
        self.best[family, width] = best
        return best

    def ladder(self, family: Family) -> Iterator[Candidate]:
        """Survey some widths from wide to narrow, and then climb from the widest that is too narrow."""
        found, failed = self.tune(family, WIDTHS[0], family.first_exponent), None
        for width in WIDTHS:
            # A narrower format can only afford less range, so the exponent only falls.
            found = self.best.get((family, width)) or self.tune(family, width, found.exponent, (-1,))
            failed = None if found.error <= self.tolerance else failed or found
            if not found.error <= max(self.tolerance, 0.999 if self.measure in _SHARES else _USELESS):
                break
        found = failed or found
        for width in range(failed.width + 1 if failed else 2, _WIDEST + 1):
            if found.width >= WIDTHS[0] and found.errors[-1] == math.inf and self.evidence is not None:
                return  # more digits do not bring back a lost input
            # This has no format, and fails. So the width is tuned only once every narrower candidate has failed too.
            yield Candidate(family.scheme, None, width * family.own + family.own_bits - 1)
            found = self.best.get((family, width)) or self.tune(family, width, found.exponent)
            yield found

    def front(self) -> list[_Member]:
        """Those that no narrower one beats, each judged on all of the search's rows."""
        while True:
            front: list[_Member] = []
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
        circuit, x: As in `log_likelihood`. The choice holds for those rows alone. With None for `x`, it is the
            narrowest float that `error_bound` proves for every input and mask.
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
    circuit, measure = check_circuit(circuit).on(device), one_of("measure", measure, MEASURES)
    tolerance = share("tolerance", tolerance) if measure in _SHARES else positive_number("tolerance", tolerance)
    held_out, rng = share("held_out", held_out), np.random.default_rng(whole_number("seed", seed, 0, MAX_SEED))
    schemes, kinds = list(map(check_scheme, listed(schemes, "schemes"))), listed(families, "families")
    if x is None and (measure not in ("largest", "bound") or observed is not None):
        raise ValueError(
            "without x, the largest error is bounded for every mask, so leave out `measure` and `observed`"
        )
    measure = "bound" if x is None else measure
    if not all(kind in FAMILIES for kind in kinds) or (measure == "bound" and Float not in kinds):
        raise ValueError("families must be among pcnum.Float, Fixed, Posit and Logarithmic, and a bound needs Float")
    if x is None:
        search, sizes = _Widths(circuit, None, None, [None, None], tolerance, measure), [math.inf] * 2
    else:
        evidence = Evidence(circuit, x, observed)
        evidence.require_inputs()
        log_p = log_likelihood(circuit, evidence.x, dtype=torch.float64, observed=evidence.observed)
        truth = Truth.of(log_p.view(len(evidence), -1).cpu().numpy())
        unseen, seen = np.split(rng.permutation(len(evidence)), [int(held_out * len(evidence))])
        few = len(seen) if measure in _SHARES else max(_FEWEST_PILOT_ROWS, _PILOT_VALUES // values_per_input(circuit))
        stages = [np.sort(rows) for rows in (seen[:few], seen, unseen) if len(rows)]
        search, sizes = _Widths(circuit, evidence, truth, stages, tolerance, measure), list(map(len, stages))
    kinds = [Float] if measure == "bound" else kinds
    plan = [replace(family, kind=kind) for family in map(search.needs, schemes) for kind in kinds]
    chosen = next(search.passing(map(search.ladder, plan)), None)
    front, table = search.front(), []
    for found in sorted(search.best.values(), key=lambda found: (found.bits, found.error)):
        row = {
            "scheme": found.scheme.name,
            "family": found.family.kind.__name__,
            "dtype": repr(found.dtype),
            "bits": found.bits,
            "shared_bits": found.width * found.family.shared + found.family.shared_bits,
            "error": found.error,
            "inputs": sizes[len(found.errors) > 1],
            "held_out_error": found.errors[2] if len(found.errors) > 2 else math.nan,
            "front": found in front,
            "chosen": found is chosen,
        }
        if found.dtype:
            table.append(row | {"measure": measure, "tolerance": tolerance})
    scheme, dtype, bits = (chosen.scheme, chosen.dtype, chosen.bits) if chosen else (None, None, None)
    return Narrowest(scheme, dtype, tolerance, pd.DataFrame(table), bits, measure, x is None)
