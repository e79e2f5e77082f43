"""One operation of a trace: it runs for real and in each world, and its symptoms go into the ledger."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pcnum.arithmetic import operators
from pcnum.arithmetic.operators import is_plain, only_moves, operator_name, tensors_in, widen, written_by
from pcnum.arithmetic.precision import dtype_name
from pcnum.referee.tracing import symptoms
from pcnum.referee.tracing.report import Line
from pcnum.referee.tracing.shadows import SHADOW, UNGUARDED, Ledger, LineSummary, World, is_shared

MOST_SUSPECTS = 32
BLANK = "what a compiled or custom kernel wrote into an empty tensor"
# Following a line costs one more float64 operation at each step. So once a tensor has more values than this, or the
# ledger's evaluations are spent, only the lines with a symptom keep their worlds.
_SMALL = 2**15
_CANCELS = 8  # leading bits that a difference must lose to count as a cancellation


class Step:
    def __init__(
        self,
        ledger: Ledger,
        line: Line,
        module: str,
        operator: Any,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        self.ledger, self.operator, self.arguments, self.options = ledger, operator, arguments, options
        self.name, self.inputs = operator_name(operator), tensors_in((arguments, options))
        self.written = written_by(operator, arguments, options)
        self.line, self.module = line, module
        self.vanishes = False

    def run(self) -> Any:
        ledger = self.ledger
        self.before = {id(tensor): tensor.clone() for tensor in self.written}
        result = self.operator(*self.arguments, **self.options)
        self.outputs = self.written or tensors_in(result)
        if not all(map(is_plain, self.inputs + self.outputs)):
            self._give_up("an operation has sparse, complex or subclassed tensors")
            return result
        self.shadows = {id(tensor): found for tensor in self.inputs if (found := ledger.shadows.of(tensor))}
        for tensor in self.inputs:
            if id(tensor) in self.shadows and is_shared(tensor):
                ledger.shadows.forget(tensor)
                del self.shadows[id(tensor)]
        for tensor in self.written:
            if id(tensor) in self.shadows:
                self.shadows[id(tensor)].is_blank = False
        self.has_worlds = any(shadow.buffers for shadow in self.shadows.values())
        if self.name == "_local_scalar_dense" and self.inputs[0].is_floating_point():
            ledger.last_export = self.inputs[0]
            ledger.unseen.setdefault("a value leaves torch as a Python number", self.line)
        elif self.operator.namespace != "aten":
            self._give_up(f"{self.operator} is a custom kernel" if self.outputs else "")
        elif operators.only_allocates(self.operator) or self.name == "_unsafe_view":
            if "empty" in self.name and result.is_floating_point():
                ledger.shadows.write(result, {}).is_blank = True
        elif torch.Tag.nondeterministic_seeded in self.operator.tags:
            self._give_up(f"{self.name} may draw random numbers, so it runs only once" if self.has_worlds else "")
        elif self.inputs and self.outputs and all(output.numel() for output in self.outputs):
            try:
                self._follow()
            except (RuntimeError, IndexError) as error:
                self._give_up(f"{self.name} does not run alike in float64 ({str(error).splitlines()[0]:.80})")
        return result

    def _give_up(self, reason: str) -> None:
        for tensor in filter(is_plain, self.written):
            if self.ledger.shadows.of(tensor):
                self.ledger.shadows.write(tensor, {})
        if reason:
            self.ledger.unseen.setdefault(reason, self.line)

    def _real(self, tensor: Tensor) -> Tensor:
        return self.before.get(id(tensor), tensor)

    def _in_world(self, world: World) -> Callable[[Tensor], Tensor]:
        def read(tensor: Tensor) -> Tensor:
            shadow = self.shadows.get(id(tensor))
            found = shadow.read(tensor, world) if shadow else None
            return self._real(tensor) if found is None else found

        return read

    def _evaluate(self, read: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """The outputs in float64, from the inputs that `read` gives. Nothing is written to those."""

        def copy(tensor: Tensor) -> Tensor:
            is_written = id(tensor) in self.before or "batch_norm" in self.name  # whose schema does not say so
            return widen(read(tensor)).clone() if is_written else widen(read(tensor))

        arguments, options = operators.widened((self.arguments, self.options), copy)
        result = self.operator(*arguments, **options)
        outputs = written_by(self.operator, arguments, options) if self.written else tensors_in(result)
        if [output.shape for output in outputs] != [output.shape for output in self.outputs]:
            raise RuntimeError("its result has another shape")
        if self.vanishes:
            given = tree_map_only(Tensor, read, self.arguments) if self.written else arguments
            outputs[0] = symptoms.keep_positive(self.name, given, outputs[0])
        return outputs

    def _follow(self) -> None:
        ledger, real = self.ledger, self.outputs[0]
        if any(shadow.is_blank for shadow in self.shadows.values()):
            ledger.unseen.setdefault(BLANK, self.line)
        floats = [tensor for tensor in self.inputs if tensor.is_floating_point()]
        self.narrows = self.name in ("_to_copy", "copy") and real.is_floating_point() and bool(floats)
        self.narrows = self.narrows and torch.finfo(real.dtype).eps > torch.finfo(floats[-1].dtype).eps
        moves = only_moves(self.operator, self.arguments) or self.name == "_to_copy"
        self.limit = self._limit(self._real, real)
        computes = real.is_floating_point() and bool(not moves or self.narrows or self.limit)
        logs = any(shadow.is_log for shadow in self.shadows.values()) and self.name not in symptoms.EXPONENTIALS
        self.is_log = real.is_floating_point() and (logs or self.name in symptoms.LOGARITHMS)
        self.spoiled = next((shadow.spoiled for shadow in self.shadows.values() if shadow.spoiled), None)
        if computes:
            self.low, self.high = (bound.item() for bound in (real if real.itemsize > 1 else real.float()).aminmax())
            self.vanishes = self.name in symptoms.VANISHING and self.low == 0
        is_exact = real.dtype == torch.float64 and not self.vanishes and not self.limit
        worlds: dict[World, list[Tensor]] = {}
        if self.has_worlds or (computes and not is_exact):
            worlds = {world: self._evaluate(self._in_world(world)) for world in self._worlds()}
        if UNGUARDED in worlds and not self.limit:  # an earlier guard may have done this one's work
            hidden = self._limit(self._in_world(UNGUARDED), worlds[UNGUARDED][0])
            if hidden:
                self._lift(hidden, worlds, [UNGUARDED, self.line] if self.line in ledger.guards else [UNGUARDED])
        if computes:
            self._examine(worlds, is_exact)
        for place, output in enumerate(self.outputs):
            own = {world: values[place] for world, values in worlds.items()}
            if not output.is_floating_point():  # decisions are mostly the same everywhere
                own = {w: value for w, value in own.items() if w == SHADOW or not value.equal(own[SHADOW])}
                if len(own) == 1 and own[SHADOW].equal(output):
                    own = {}
            if own or self.shadows or computes or self.written:
                shadow = ledger.shadows.write(output, own)
                shadow.is_log, shadow.spoiled = self.is_log, self.spoiled

    def _limit(self, read: Callable[[Tensor], Tensor], result: Tensor) -> symptoms.Limit | None:
        """Of two computed tensors, neither is a level, even if its values are all the same."""
        if not result.is_floating_point() or (self.name != "add" and self.name not in symptoms.LIMITING):
            return None
        if sum(id(given) in self.shadows and given.is_floating_point() and given.ndim > 0 for given in self.inputs) > 1:
            return None
        return symptoms.find_limit(self.name, tree_map_only(Tensor, read, self.arguments), result)

    def _lift(self, limit: symptoms.Limit, worlds: dict[World, list[Tensor]], lifted: list[World]) -> None:
        for world in lifted:
            given = widen(self._in_world(world)(self.arguments[limit.place]))
            worlds[world] = [limit.lift(given, worlds.get(world, worlds[SHADOW])[0].clone())]

    def _worlds(self) -> list[World]:
        ledger = self.ledger
        worlds = dict.fromkeys([SHADOW, *(world for shadow in self.shadows.values() for world in shadow.buffers)])
        ledger.evaluations_left -= len(worlds)
        if ledger.evaluations_left < 0 or (ledger.evaluations_left < math.inf and self.outputs[0].numel() > _SMALL):
            ledger.follows_all = False
        return [world for world in worlds if ledger.follows_all or world == SHADOW or world in ledger.suspects]

    def _examine(self, worlds: dict[World, list[Tensor]], is_exact: bool) -> None:
        """Write the operation's row, and give its line's world what it did."""
        ledger, real, line = self.ledger, self.outputs[0], self.line
        ledger.calls[line, self.name] += 1
        row: dict[str, Any] = {**line._asdict(), "module": self.module, "operation": self.name}
        row |= {"call": ledger.calls[line, self.name], "dtype": dtype_name(real.dtype), "values": real.numel()}
        row |= {"is_log": self.is_log, "local_error": 0.0, "error": 0.0, "underflowed": 0, "overflowed": 0}
        row |= {"became_nan": self._new_nans(), "cancelled_bits": 0.0, "narrowed": self.narrows}
        row["clamped"] = self.limit.changed if self.limit else 0
        wide = exact = real.double()
        if worlds:
            shadow = worlds[SHADOW][0]
            if not is_exact:
                exact = self._evaluate(self._real)[0] if self.has_worlds else shadow
                row["local_error"] = symptoms.error_of(wide, exact, self.is_log)
                if not self.is_log:  # a logarithm near 0 has lost nothing
                    row["underflowed"] = symptoms.underflows(wide, exact, real.dtype, self.low, self.high)
                row["overflowed"] = symptoms.overflows(wide, exact, self.low, self.high)
                row["cancelled_bits"] = self._cancelled(shadow)
            row["error"] = row["local_error"] if exact is shadow else symptoms.error_of(wide, shadow, self.is_log)
        ledger.rows.append(row)
        shown = self._note(row)
        if not worlds:
            return
        if self.limit and "guard" in shown and line in ledger.suspects:
            ledger.guards.add(line)
            self._lift(self.limit, worlds, [line, UNGUARDED])
        elif ledger.follows_all or (shown and line in ledger.suspects):
            start = worlds.get(line) or [output.clone() for output in worlds[SHADOW]]
            if "cancellation" in shown:  # its fault is to take operands that have been rounded
                start = self._evaluate(lambda tensor: self._in_world(line)(tensor).to(tensor.dtype))
            # The line's world takes on the relative error that the real operation made.
            if row["local_error"]:
                scale = start[0] / exact  # far from 1, the real operation says nothing about this world's
                start = [torch.where((scale - 1).abs_() < 0.5, wide * scale, start[0]), *start[1:]]
            worlds[line] = start

    def _new_nans(self) -> int:
        """Also notes which line a NaN or +inf goes back to."""
        if self.high < math.inf:
            self.spoiled = None
            return 0
        is_bad = torch.isnan if math.isnan(self.high) else torch.isinf
        given = [tensor for tensor in self.inputs if tensor.is_floating_point() and is_bad(self._real(tensor)).any()]
        earlier = [self.shadows[id(tensor)].spoiled for tensor in given if id(tensor) in self.shadows]
        self.spoiled = next(filter(None, earlier), self.line)
        if self.spoiled is self.line:
            symptom = "infinity"
            if math.isnan(self.high):
                symptom = "given" if given else "NaN"
            summary = self.ledger.lines.setdefault(self.line, LineSummary(self.module))
            summary.symptoms.setdefault(symptom, (self.name, self.module))
        return 0 if given else int(self.outputs[0].isnan().count_nonzero())

    def _cancelled(self, shadow: Tensor) -> float:
        if self.name in symptoms.ADDING:
            first = self.arguments[0]
            return symptoms.cancelled_bits(self._real(first) if isinstance(first, Tensor) else first, shadow)
        is_signed = self.name in symptoms.SUMMING and any(given.numel() and given.amin() < 0 for given in self.inputs)
        if is_signed and (len(self.inputs) > 1 or self.inputs[0].amax() > 0):
            return symptoms.cancelled_bits(self._evaluate(lambda tensor: self._real(tensor).abs())[0], shadow)
        return 0.0

    def _note(self, row: dict[str, Any]) -> list[str]:
        ledger, dtype = self.ledger, self.outputs[0].dtype
        found = {
            "guard": self.limit and (self.limit.raises or self.limit.lowers),
            "overflow": row["overflowed"],
            "underflow": row["underflowed"],
            "narrow": row["local_error"] and (self.narrows or dtype.itemsize < 4),
            "cancellation": row["cancelled_bits"] >= _CANCELS,
        }
        shown = [symptom for symptom, is_there in found.items() if is_there]
        summary = ledger.lines.setdefault(self.line, LineSummary(self.module))
        summary.dtypes.add(dtype)
        summary.symptoms = dict.fromkeys(shown, (self.name, self.module)) | summary.symptoms
        if shown:
            summary.first, summary.last = summary.first or len(ledger.rows), len(ledger.rows)
            summary.lifted = max(summary.lifted, self.limit.most if self.limit and found["guard"] else 0)
            if len(ledger.suspects) <= MOST_SUSPECTS or ledger.follows_all:
                ledger.suspects.add(self.line)
            elif self.line not in ledger.suspects:
                ledger.unseen.setdefault(f"over {MOST_SUSPECTS} lines have symptoms; pass every_line=True", self.line)
        return shown
