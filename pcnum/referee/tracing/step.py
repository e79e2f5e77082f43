"""One operation of a trace: it runs for real and in each world, and each part of its error goes to that of a cause."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from pcnum.arithmetic import operators
from pcnum.arithmetic.operators import is_plain, only_moves, operator_name, tensors_in, widen, written_by
from pcnum.arithmetic.precision import dtype_name
from pcnum.referee.tracing import symptoms
from pcnum.referee.tracing.report import Line
from pcnum.referee.tracing.shadows import SHADOW, UNGUARDED, Cause, Ledger, Operation, World, is_shared

BLANK = "what a compiled or custom kernel wrote into an empty tensor"
ORDINARY = 16  # roundings that a value may gather on its way through correct code
_HUGE = 2.0**1000  # with room for sums
_MOST_SUSPECTS = 48  # causes that are followed in a large run

Place = tuple[Line, str, str]  # the user's line, its module, and the line of torch's own that it has called, if any
Change = Callable[[Tensor], Tensor]


class Step:
    def __init__(self, ledger: Ledger, place: Place, operator: Any, arguments: Any, options: dict[str, Any]) -> None:
        self.ledger, self.operator, self.arguments, self.options = ledger, operator, arguments, options
        self.line, self.module, self.inside = place
        self.name, self.inputs = operator_name(operator), tensors_in((arguments, options))
        self.floats = [tensor for tensor in self.inputs if tensor.is_floating_point()]
        self.written = written_by(operator, arguments, options)
        self.before = {id(tensor): tensor.clone() for tensor in self.written}

    def run(self) -> Any:
        ledger = self.ledger
        earlier, ledger.last_read = ledger.last_read, self.floats or ledger.last_read
        result = self.operator(*self.arguments, **self.options)
        self.outputs = self.written or tensors_in(result)
        if self.name == "linalg_cholesky_ex":  # torch raises next, unless these pivots are positive
            ledger.last_read = [self.outputs[0].diagonal(0, -2, -1)]
        elif self.outputs and all(output.is_floating_point() for output in self.outputs):
            ledger.last_read = earlier  # it has neither raised nor decided anything
        if not all(map(is_plain, self.inputs + self.outputs)):
            self._give_up("an operation has sparse, complex or subclassed tensors")
            return result
        for tensor in filter(is_shared, self.inputs):
            ledger.by_storage.pop(tensor.untyped_storage(), None)
        self.shadows = {id(tensor): found for tensor in self.inputs if (found := ledger.shadow_of(tensor))}
        self.has_worlds = any(shadow.buffers for shadow in self.shadows.values())
        if self.name == "_local_scalar_dense" and self.floats:
            ledger.unseen.setdefault("a value leaves torch as a Python number", self.line)
            # Between a failed test and its error, a message may print other numbers.
            spoiled = [tensor for tensor in earlier if is_plain(tensor) and not tensor.isfinite().all()]
            ledger.last_read = spoiled[:1] + self.floats
        elif self.operator.namespace != "aten":
            self._give_up(f"{self.operator} is a custom kernel" if self.outputs else "")
        elif operators.only_allocates(self.operator) or self.name == "_unsafe_view":
            if "empty" in self.name and result.is_floating_point():
                ledger.write(result, {}).is_blank = True
        elif torch.Tag.nondeterministic_seeded in self.operator.tags:
            self._give_up(f"{self.name} may draw random numbers, so it runs only once" if self.has_worlds else "")
        elif self.outputs and all(output.numel() for output in self.outputs):
            try:
                if self.inputs or (self.name == "arange" and result.itemsize < 4):  # 16 bits cannot count far
                    self._follow()
            except (RuntimeError, IndexError) as error:
                self._give_up(f"{self.name} does not run alike in float64 ({str(error).splitlines()[0]:.80})")
        return result

    def _give_up(self, reason: str) -> None:
        for tensor in filter(is_plain, self.written):
            if self.ledger.shadow_of(tensor):
                self.ledger.write(tensor, {})
        if reason:
            self.ledger.unseen.setdefault(reason, self.line)

    def _real(self, tensor: Tensor) -> Tensor:
        return self.before.get(id(tensor), tensor)

    def _in_world(self, world: World) -> Change:
        def read(tensor: Tensor) -> Tensor:
            shadow = self.shadows.get(id(tensor))
            return widen(shadow.read(tensor, world) if shadow and shadow.buffers else self._real(tensor))

        return read

    def _evaluate(self, read: Change, keeps_in_range: bool = False) -> list[Tensor]:
        """The outputs in float64, from the inputs that `read` gives. Nothing is written to those."""

        def copy(tensor: Tensor) -> Tensor:
            is_written = id(tensor) in self.before or "batch_norm" in self.name  # whose schema does not say so
            return widen(read(tensor)).clone() if is_written else widen(read(tensor))

        arguments, options = operators.widened((self.arguments, self.options), copy)
        result = self.operator(*arguments, **options)
        outputs = written_by(self.operator, arguments, options) if self.written else tensors_in(result)
        if [output.shape for output in outputs] != [output.shape for output in self.outputs]:
            raise RuntimeError("its result has another shape")
        if keeps_in_range and self.name in ("exp", "exp2"):  # what overflows even in float64 gets a huge number
            outputs[0] = outputs[0].masked_fill(outputs[0].isinf() & read(self.floats[0]).isfinite(), _HUGE)
        if keeps_in_range and not outputs[0].all():
            # What underflows even in float64 gets the least number. A true 0 is one for the operands' signs too.
            if self.name == "_linalg_det":
                signs = torch.linalg.slogdet(copy(self.floats[0])).sign.abs()
            else:
                signs = self._evaluate(lambda tensor: read(tensor).where(read(tensor).isinf(), read(tensor).sign()))[0]
            outputs[0] = outputs[0].masked_fill((signs > 0) & (outputs[0] == 0), math.ulp(0))
        return outputs

    def _follow(self) -> None:
        ledger, real, given = self.ledger, self.outputs[0], self.shadows.values()
        if any(shadow.is_blank for key, shadow in self.shadows.items() if key not in self.before):
            ledger.unseen.setdefault(BLANK, self.line)
        operands = [shadow.made_by for shadow in given if shadow.made_by]
        made_by = max(operands, key=lambda step: (step.spoiled is not None, step.is_log, step.index), default=None)
        narrows = self.name in ("_to_copy", "copy") and _roundoff(real) > _roundoff(self.inputs[-1])
        moves = only_moves(self.operator, self.arguments) or self.name == "_to_copy"
        limit = self._limit(self._real, real)
        computes = real.is_floating_point() and bool(not moves or narrows or limit)
        self.is_signed = self.name in symptoms.SUMMING and any(x.numel() and x.amin() < 0 for x in self.floats)
        vanishes = computes and self.name in symptoms.VANISHING and not self.is_signed and not real.all()
        overflows = computes and self.name in ("exp", "exp2") and real.amax().item() == math.inf
        self.leaves_range = vanishes or overflows
        inherited = [world for shadow in given for world in shadow.buffers]
        worlds = dict.fromkeys([SHADOW, *inherited] if computes else inherited)
        # Each world costs one more operation at each step, so in a large run only causes with a symptom keep theirs.
        ledger.evaluations_left -= len(worlds)
        if worlds and real.numel() > symptoms.SMALL and ledger.evaluations_left < math.inf:
            ledger.evaluations_left = -1
        ledger.follows_all = ledger.evaluations_left >= 0
        if real.dtype == torch.float64 and not (ledger.follows_all or self.has_worlds or self.leaves_range or limit):
            worlds = {}  # a large float64 result is its own shadow, until something happens to it
        self.worlds = {w: self._evaluate(self._in_world(w), self.leaves_range) for w in worlds if ledger.follows(w)}
        if computes:
            self.operation = made_by = self._record(operands, narrows)
            self._examine()
        self._unguard(limit)
        for place, output in enumerate(self.outputs):
            own = {world: values[place] for world, values in self.worlds.items()}
            if not output.is_floating_point():  # decisions are mostly the same everywhere
                own = {w: value for w, value in own.items() if w == SHADOW or not value.equal(own[SHADOW])}
                if len(own) == 1 and own[SHADOW].equal(output):
                    own = {}
            if own or computes or self.shadows or self.written:
                ledger.write(output, own).made_by = made_by if output.is_floating_point() else None

    def _record(self, operands: list[Operation], narrows: bool) -> Operation:
        name, real, operations = self.name, self.outputs[0], self.ledger.operations
        number = next((given for given in self.arguments[1:2] if isinstance(given, int | float)), math.nan)
        idiom = symptoms.IDIOMS.get((name, number), name)
        if name == "mul" and self.arguments[0] is self.arguments[1]:
            idiom = "square"
        formulas = [operand.formula for operand in operands]
        formula = max(formulas, default=0) if name in symptoms.SELECTING else hash((name, *formulas))
        is_log = name in symptoms.LOGARITHMS or (name not in symptoms.EXPONENTIALS and any(o.is_log for o in operands))
        may_hide = is_log or any(operand.may_hide for operand in operands)
        scales = name in ("mul", "div") or "pool" in name
        was_signed = idiom in symptoms.FOLDING or (scales and any(operand.was_signed for operand in operands))
        row = {"module": self.module, "operation": name, "dtype": dtype_name(real.dtype), "values": real.numel()}
        row |= {"is_log": is_log, "narrowed": narrows, "local_error": 0.0, "cancelled_bits": 0.0}
        index = len(operations)
        operation = Operation(
            self.line, self.inside, idiom, index, real.dtype, operands, formula, is_log, may_hide, was_signed, row
        )
        operations.append(operation)
        return operation

    def _err(self, cause: Cause, strength: float, change: Change) -> None:
        """Note a cause, and let it `change` this operation's result in its world."""
        ledger = self.ledger
        if cause not in ledger.causes or strength > ledger.causes[cause][0]:
            ledger.causes[cause] = strength, self.operation
        if cause.symptom != "rounding" and (ledger.follows(cause) or len(ledger.suspects) < _MOST_SUSPECTS):
            ledger.suspects.add(cause)
        if ledger.follows(cause):
            self._change(cause, change)
        elif cause.symptom != "rounding":
            ledger.unseen.setdefault("the effects of further symptoms; pass every_line=True", self.line)

    def _change(self, world: World, change: Change) -> None:
        self.worlds = self.worlds or {SHADOW: [output.clone() for output in self.outputs]}
        first, *others = self.worlds.get(world, self.worlds[SHADOW])
        self.worlds[world] = [change(first), *(other.clone() for other in others)]

    def _examine(self) -> None:
        operation, row, shadow = self.operation, self.operation.row, self.worlds.get(SHADOW, self.outputs)[0]
        real = exact = self.outputs[0].double()
        is_wide, tiny = operation.dtype == torch.float64, torch.finfo(operation.dtype).tiny
        low, high = (bound.item() for bound in (self.outputs[0] if operation.dtype.itemsize > 1 else real).aminmax())
        row["error"] = symptoms.error_of(real, shadow, operation.is_log) if self.worlds else 0.0
        is_finite = math.isfinite(low) and math.isfinite(high)
        if not is_finite:
            operation.spoiled = self._spoiled(math.isnan(high))
        if self.name in symptoms.SELECTING:
            return
        if self.leaves_range or not is_wide:
            exact = self._evaluate(self._real, self.leaves_range)[0] if self.has_worlds else shadow
            row["local_error"] = symptoms.error_of(real, exact, operation.is_log) if self.has_worlds else row["error"]
        numbers = (shadow.new_tensor(given) for given in self.arguments[:2] if isinstance(given, int | float))
        given = chain(map(self._in_world(SHADOW), self.inputs), numbers)
        absorbs = (is_wide or not operation.may_hide) and symptoms.absorbs(self.name, given, shadow)
        operation.may_hide |= absorbs
        self._cancel(real, shadow)
        may_underflow = not (low >= tiny or high <= -tiny or operation.is_log)  # a logarithm near 0 has lost nothing
        if is_wide and (self.ledger.follows_all or (may_underflow and self.name in symptoms.VANISHING)):
            # Nothing wider can measure float64's rounding, so what it has rounded is taken to be off in its last digit.
            is_rounded = (symptoms.is_long(real) | absorbs) & real.isfinite()
            real = real.nextafter(real.new_zeros(())).where(is_rounded, real)
        ways = {}
        if may_underflow and real is not exact:
            ways["underflow"] = (real.abs() < tiny) & (exact.abs() < tiny) & (real != exact)
        if not is_finite:
            ways["overflow"] = real.isinf() & exact.isfinite()
        for symptom, where in ways.items():
            count = row[f"{symptom}ed"] = int(where.count_nonzero())
            if count:
                self._err(Cause(self.line, symptom, self.name, is_wide), count, partial(_erring, real, exact, where))
        if is_wide or row["local_error"]:
            symptom = "narrow" if row["narrowed"] or operation.dtype.itemsize < 4 else "rounding"
            self._err(Cause(self.line, symptom, "", is_wide), row["local_error"], partial(_erring, real, exact, True))

    def _cancel(self, real: Tensor, shadow: Tensor) -> None:
        """A sum that is far smaller than its terms magnifies their rounding, whichever line has rounded them."""
        operation, read = self.operation, self._in_world(SHADOW)
        formulas, adds = [step.formula for step in operation.operands], self.name in symptoms.ADDING
        unit, is_wide = _roundoff(self.outputs[0]), operation.dtype == torch.float64
        is_mixed = self.is_signed and (len(self.floats) > 1 or self.floats[0].amax() > 0)
        if not is_mixed and not (adds and self.floats and (any(formulas) or not is_wide)):  # given numbers are exact
            return
        terms = read(self.floats[0]) if adds else self._evaluate(lambda tensor: read(tensor).abs())[0]
        bits = operation.row["cancelled_bits"] = math.log2((terms / shadow).nan_to_num_(0, 0, 0).abs_().max().clamp(1))
        if not is_wide and bits >= -math.log2(unit) / 3:
            # It takes the real error, but what is beyond ordinary rounding is the fault of the line that made a term.
            reach, cause = terms.abs().mul_(ORDINARY * unit), Cause(self.line, "cancellation", self.name)
            self._err(cause, bits, lambda values: (real - values).clamp_(-reach, reach).nan_to_num_(0, 0, 0) + values)
        # Equal values of one formula are copies, as in x - x.max(), unless it levels off at 1 as a distribution does.
        are_copies = len(formulas) == 2 and formulas[0] == formulas[1] and terms.amax() != 1
        hides = adds and any(formulas) and not are_copies and not shadow.all()
        is_deep = bits >= 18 if is_wide else bits >= 36 and not are_copies
        if hides or (is_deep and (any(formulas) or not adds)):  # float64 has lost digits that matter, too
            unsure = (shadow.abs() < 2.0**-18 * terms.abs()) & ((shadow != 0) | hides)
            unsure &= symptoms.is_long(terms) | operation.may_hide
            # The terms may be off in their last digit. A result of only a few such digits has no sure sign either.
            step = symptoms.LAST_DIGIT * terms * unsure
            if step.nan_to_num_(0, 0, 0).any():
                cause = Cause(self.line, "cancellation", self.name, is_estimated=True)
                self._err(cause, bits, lambda x: x.copysign(step).where(x.abs() < ORDINARY * step.abs(), x) + step)

    def _limit(self, read: Change, result: Tensor) -> symptoms.Limit | None:
        """Of two computed tensors, neither is a level, even if its values are all the same."""
        may_limit = result.is_floating_point() and (self.name == "add" or self.name in symptoms.LIMITING)
        if not may_limit or sum(id(given) in self.shadows and given.ndim > 0 for given in self.floats) > 1:
            return None
        return symptoms.find_limit(self.name, self.arguments, result, read)

    def _unguard(self, limit: symptoms.Limit | None) -> None:
        """In the world of a guard, and in `UNGUARDED`, values pass it, also those that an earlier guard has hidden."""
        cause = Cause(self.line, "guard", self.name)
        if limit:
            self.operation.row["clamped"], unguarded = limit
            if most := symptoms.gaps(self.outputs[0], unguarded, by_ratio=False).max().item():
                self._err(cause, most, torch.clone)
                self._change(UNGUARDED, torch.clone)
        for world in [world for world in self.worlds if world in (UNGUARDED, cause)]:
            if found := self._limit(self._in_world(world), self.worlds[world][0]):
                self.worlds[world][0] = found[1]

    def _spoiled(self, has_nan: bool) -> Cause | None:
        """What a NaN or an infinity in the result goes back to."""
        given = [tensor for tensor in map(self._real, self.floats) if not tensor.isfinite().all()]
        earlier = [step.spoiled for step in self.operation.operands if step.spoiled and given]
        symptom = "" if given else "infinity"
        if has_nan:
            symptom = "given" if any(tensor.isnan().any() for tensor in given) else "NaN"
            if symptom == "NaN":
                self.operation.row["became_nan"] = int(self.outputs[0].isnan().count_nonzero())
            # The logarithm of 0 is rightly -inf, so the fault is with the line that cannot take that.
            earlier = [cause for cause in earlier if cause.symptom != "infinity" or "log" not in cause.operation]
        if earlier or not symptom:
            return min(earlier, key=lambda cause: cause.symptom == "infinity", default=None)
        cause = Cause(self.line, symptom, self.name)
        self.ledger.causes.setdefault(cause, (0, self.operation))
        return cause


def _erring(real: Tensor, exact: Tensor, where: Tensor | bool, values: Tensor) -> Tensor:
    """A world's `values` with the relative error of the real operation, which says nothing where they are far apart."""
    if values is exact and where is True:
        return real
    scale = values / exact
    return (real * scale).where((scale.sub_(1).abs_() < 0.5) & where, values)


def _roundoff(tensor: Tensor) -> float:
    """Whole numbers are taken to fit float32."""
    return torch.finfo(tensor.dtype if tensor.is_floating_point() else torch.float32).eps / 2
