"""The dispatch mode that computes every operation in the real run and in its worlds."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from pcnum.arithmetic import operators
from pcnum.arithmetic.operators import is_plain, only_moves, operator_name, tensors_in, widen, written_by
from pcnum.arithmetic.precision import dtype_name
from pcnum.referee.tracing import symptoms
from pcnum.referee.tracing.shadows import SHADOW, UNGUARDED, Shadows, World
from pcnum.referee.tracing.sources import Line, Sources

aten = torch.ops.aten
MOST_SUSPECTS = 32
BLANK = "what a compiled or custom kernel wrote into an empty tensor"
_SMALL, _MOST_EVALUATIONS = 2**15, 10_000  # past either, only lines with a symptom keep their worlds
_CANCELS = 8  # bits
_FROM_ARRAYS = (aten.lift_fresh.default, aten.view.dtype)


@dataclass
class Record:
    """What a line did. `signs` has the operator and module that first showed each symptom.

    `first` and `last` are the steps at which it had one.
    """

    module: str
    signs: dict[str, tuple[str, str]] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    first: int = 0
    last: int = 0
    lifted: float = 0.0


class Tracer(TorchDispatchMode):
    def __init__(self, sources: Sources, every_line: bool) -> None:
        super().__init__()
        self.sources, self.shadows = sources, Shadows()
        self.rows: list[dict[str, Any]] = []
        self.records: dict[Line, Record] = {}
        self.calls: Counter[tuple[Line, str]] = Counter()
        self.unseen: dict[str, Line] = {}
        self.suspects: set[World] = {UNGUARDED}
        self.guards: set[World] = {UNGUARDED}
        self.follows_all, self.evaluations_left = True, math.inf if every_line else _MOST_EVALUATIONS
        self.detached: tuple[Tensor, Line] | None = None
        self.last_export: Tensor | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        self.notice_numpy()
        if operators.is_composite(operator):
            with self:
                return operators.take_apart(operator, args, options)
        if operator is aten.detach.default and is_plain(args[0]) and not _is_shared(args[0]):
            self.detached = args[0], self.sources.here()[0]
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            if operator is aten.view.dtype and self.shadows.of(args[0]):
                self.unseen.setdefault("the bits of a number are read as another dtype", self.sources.here()[0])
            elif operator in _FROM_ARRAYS and _is_shared(args[0]) and (args[1:] or args[0].is_floating_point()):
                self.unseen.setdefault("how NumPy, or a kernel on arrays, made some values", self.sources.here()[0])
            elif torch.is_grad_enabled():
                self.sources.here()
            return operator(*args, **options)
        return Step(self, operator, args, options).run()

    def notice_numpy(self) -> None:
        """`numpy()` detaches a tensor before it shares it."""
        if self.detached and _is_shared(self.detached[0]):
            self.last_export = self.detached[0]
            self.unseen.setdefault("a tensor goes to NumPy, or to a kernel that works on arrays", self.detached[1])
        self.detached = None


def _is_shared(tensor: Tensor) -> bool:
    """With NumPy, which fixes a storage's size. NumPy may write there at any time, so such a tensor has no worlds."""
    return not tensor.untyped_storage().resizable()


class Step:
    """One operation."""

    def __init__(self, tracer: Tracer, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.tracer, self.operator, self.arguments, self.options = tracer, operator, arguments, options
        self.name, self.inputs = operator_name(operator), tensors_in((arguments, options))
        self.written = written_by(operator, arguments, options)
        self.line, self.module = tracer.sources.here()
        self.vanishes = False

    def run(self) -> Any:
        tracer = self.tracer
        self.before = {id(tensor): tensor.clone() for tensor in self.written}
        result = self.operator(*self.arguments, **self.options)
        self.outputs = self.written or tensors_in(result)
        if not all(map(is_plain, self.inputs + self.outputs)):
            self._give_up("an operation has sparse, complex or subclassed tensors")
            return result
        self.shadows = {id(tensor): found for tensor in self.inputs if (found := tracer.shadows.of(tensor))}
        for tensor in self.inputs:
            if id(tensor) in self.shadows and _is_shared(tensor):
                tracer.shadows.forget(tensor)
                del self.shadows[id(tensor)]
        for tensor in self.written:
            if id(tensor) in self.shadows:
                self.shadows[id(tensor)].is_blank = False
        self.has_worlds = any(shadow.buffers for shadow in self.shadows.values())
        if self.name == "_local_scalar_dense" and self.inputs[0].is_floating_point():
            tracer.last_export = self.inputs[0]
            tracer.unseen.setdefault("a value leaves torch as a Python number", self.line)
        elif self.operator.namespace != "aten":
            self._give_up(f"{self.operator} is a custom kernel" if self.outputs else "")
        elif operators.only_allocates(self.operator) or self.name == "_unsafe_view":
            if "empty" in self.name and result.is_floating_point():
                tracer.shadows.write(result, {}).is_blank = True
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
            if self.tracer.shadows.of(tensor):
                self.tracer.shadows.write(tensor, {})
        if reason:
            self.tracer.unseen.setdefault(reason, self.line)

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
        tracer, real = self.tracer, self.outputs[0]
        if any(shadow.is_blank for shadow in self.shadows.values()):
            tracer.unseen.setdefault(BLANK, self.line)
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
                self._lift(hidden, worlds, [UNGUARDED, self.line] if self.line in tracer.guards else [UNGUARDED])
        if computes:
            self._examine(worlds, is_exact)
        for place, output in enumerate(self.outputs):
            own = {world: values[place] for world, values in worlds.items()}
            if not output.is_floating_point():  # decisions are mostly the same everywhere
                own = {w: value for w, value in own.items() if w == SHADOW or not value.equal(own[SHADOW])}
                own = {} if len(own) == 1 and own[SHADOW].equal(output) else own
            if own or self.shadows or computes or self.written:
                shadow = tracer.shadows.write(output, own)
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
        tracer = self.tracer
        worlds = dict.fromkeys([SHADOW, *(world for shadow in self.shadows.values() for world in shadow.buffers)])
        tracer.evaluations_left -= len(worlds)
        if tracer.evaluations_left < 0 or (tracer.evaluations_left < math.inf and self.outputs[0].numel() > _SMALL):
            tracer.follows_all = False
        return [world for world in worlds if tracer.follows_all or world == SHADOW or world in tracer.suspects]

    def _examine(self, worlds: dict[World, list[Tensor]], is_exact: bool) -> None:
        """Write the operation's row, and give its line's world what it did."""
        tracer, real, line = self.tracer, self.outputs[0], self.line
        tracer.calls[line, self.name] += 1
        row: dict[str, Any] = {**line._asdict(), "module": self.module, "operation": self.name}
        row |= {"call": tracer.calls[line, self.name], "dtype": dtype_name(real.dtype), "values": real.numel()}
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
        tracer.rows.append(row)
        signs = self._note(row)
        if not worlds:
            return
        if self.limit and "guard" in signs and line in tracer.suspects:
            tracer.guards.add(line)
            self._lift(self.limit, worlds, [line, UNGUARDED])
        elif tracer.follows_all or (signs and line in tracer.suspects):
            start = worlds.get(line) or [output.clone() for output in worlds[SHADOW]]
            if "cancellation" in signs:  # its fault is to take operands that have been rounded
                start = self._evaluate(lambda tensor: self._in_world(line)(tensor).to(tensor.dtype))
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
            sign = "given" if given and math.isnan(self.high) else "NaN" if math.isnan(self.high) else "infinity"
            record = self.tracer.records.setdefault(self.line, Record(self.module))
            record.signs.setdefault(sign, (self.name, self.module))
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
        tracer, dtype = self.tracer, self.outputs[0].dtype
        found = {
            "guard": self.limit and (self.limit.raises or self.limit.lowers),
            "overflow": row["overflowed"],
            "underflow": row["underflowed"],
            "narrow": row["local_error"] and (self.narrows or dtype.itemsize < 4),
            "cancellation": row["cancelled_bits"] >= _CANCELS,
        }
        signs = [sign for sign, is_there in found.items() if is_there]
        record = tracer.records.setdefault(self.line, Record(self.module))
        record.dtypes.add(dtype)
        record.signs = dict.fromkeys(signs, (self.name, self.module)) | record.signs
        if signs:
            record.first, record.last = record.first or len(tracer.rows), len(tracer.rows)
            record.lifted = max(record.lifted, self.limit.most if self.limit and found["guard"] else 0)
            if len(tracer.suspects) <= MOST_SUSPECTS or tracer.follows_all:
                tracer.suspects.add(self.line)
            elif self.line not in tracer.suspects:
                tracer.unseen.setdefault(f"over {MOST_SUSPECTS} lines have symptoms; pass every_line=True", self.line)
        return signs
