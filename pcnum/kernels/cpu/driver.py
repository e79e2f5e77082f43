"""The CPU's `Evaluator`, its counter and its `Stepper`s."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.plain import block_size, read_root
from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.walk import Value, parts, walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.leaves.categorical import look_up
from pcnum.circuit.limits import LARGE, block_rows, require_memory
from pcnum.kernels.cpu.layout import EXACT, FLOW_SCALE, FORWARD, GIVEN, NORMALISE, RUNNING, UPDATE, stride
from pcnum.kernels.cpu.schedule import count_slots, schedule, wave
from pcnum.kernels.cpu.workspace import Workspace, floats_kept, widest
from pcnum.kernels.step import Adam

_LARGEST_BLOCK = 2048  # inputs; enough to pay for normalising the weights, which every block does afresh


def _block(floats_per_input: int) -> int:
    """A gradient is summed block by block, so another size here would change the last bits of a training run."""
    return min(_LARGEST_BLOCK, block_rows(floats_per_input, room=8 * LARGE))


def _gradient_block(circuit: Circuit) -> int:
    return _block(floats_kept(circuit))


def _zero_counts(circuit: Circuit) -> list[Tensor]:
    require_memory(4 * sum(table.logits.numel() for table in circuit.tables), "this circuit's gradient")
    return [torch.zeros(table.logits.shape, dtype=torch.float32, device="cpu") for table in circuit.tables]


class CpuEvaluator:
    """It reads the logits themselves in every block, so there is no cache to go stale."""

    path = "fast"

    def __init__(self, circuit: Circuit, scheme: Scheme) -> None:
        self.circuit, self.scheme = circuit, scheme
        slots = schedule(circuit, torch.get_num_threads()).slots
        shared, own = count_slots(slots)
        self.block = _block((shared + own * torch.get_num_threads()) * widest(circuit))
        self.space: Workspace | None = None
        self.layer_space: Workspace | None = None
        # The kernels take the softmax of plain float32 logits themselves. Any other weights are rounded here.
        if all(table.logits.dtype == torch.float32 and table.correction is None for table in circuit.tables):
            self.source, self.tables = EXACT, [table.logits.detach().contiguous() for table in circuit.tables]
            return
        sizes = [table.logits.numel() for table in circuit.tables]
        require_memory(4 * sum(sizes) + 24 * max(sizes), "rounding this circuit's weights")
        circuit.check_parameters()
        with torch.no_grad():
            self.source, self.tables = GIVEN, [table.weights().float().contiguous() for table in circuit.tables]

    def _workspace(self, block: int, *, every_value: bool = False, gradients: bool = False) -> Workspace:
        space = Workspace(self.circuit, self.scheme, block, every_value=every_value, gradients=gradients)
        space.jobs["source"] = self.source
        space.point("logits", self.tables)
        return space

    def root(self, codes: Tensor) -> Tensor:
        return self._root(codes, watch=False)

    def watched_root(self, codes: Tensor) -> Tensor:
        """A copy of `trusted.watched_root`."""
        return self._root(codes, watch=True)

    def _root(self, codes: Tensor, *, watch: bool) -> Tensor:
        if self.space is None or self.space.block < len(codes):
            self.space = self._workspace(len(codes))
        return self.space.forward(codes, watch=watch)

    def values(self, codes: Tensor) -> list[Value]:
        space = self._workspace(len(codes), every_value=True)
        space.forward(codes)
        return [space.read(number) for number in range(len(self.circuit.tables))]

    def layer(self, number: int, earlier: Sequence[Value]) -> Value:
        batch = parts(earlier[0])[0].shape[1]
        if self.layer_space is None or self.layer_space.block != batch:
            self.layer_space = self._workspace(batch, every_value=True)
        space = self.layer_space
        for source, regions in self.circuit.layer(number).indices():
            space.write(source, regions, earlier[source])
        first, end = self.circuit.starts[number], self.circuit.starts[number + 1]
        space.run(FORWARD, [wave([[region] for region in range(first, end)])])
        return space.read(number)

    def flows(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        counts, size = _zero_counts(self.circuit), _gradient_block(self.circuit)
        space: Workspace | None = None
        for long_codes, long_upstream in blocks:
            for codes, upstream in zip(long_codes.split(size), long_upstream.detach().split(size), strict=True):
                if space is None or space.block < len(codes):
                    space = self._workspace(len(codes), gradients=True)
                    space.point("counts", counts)
                total = float(upstream.nan_to_num(0, 0, 0).abs().sum())
                # A power of two, which rounds nothing, and brings the flows' total below `FLOW_SCALE`.
                unit = math.ldexp(1 / FLOW_SCALE, math.frexp(total)[1])
                space.forward(codes)
                space.backward(upstream.numpy() / unit, unit)
        return counts


def _normalisers(circuit: Circuit) -> list[Tensor]:
    shapes = ((len(table.logits), 2, stride(table.logits.shape[2])) for table in circuit.tables)
    return [torch.zeros(shape, dtype=torch.float32, device="cpu") for shape in shapes]


class CpuCounter:
    """One pass forward and one back, from a float32 softmax, in buffers that it keeps."""

    def __init__(self, circuit: Circuit, scheme: Scheme, *, watch: bool) -> None:
        self.circuit, self.scheme, self.watch, self.normalisers = circuit, scheme, watch, _normalisers(circuit)
        self.space = Workspace(circuit, scheme, 1, gradients=True)

    def add(self, codes: Tensor, counts: Sequence[Tensor], weight: float) -> Tensor:
        """Add `weight` times the inputs' mean counts, and return their log p. A row in doubt adds none, and is NaN."""
        batch, roots = len(codes), []
        blocks = codes.tensor_split(math.ceil(batch / _gradient_block(self.circuit)))
        if self.space.block < len(blocks[0]):
            self.space = Workspace(self.circuit, self.scheme, len(blocks[0]), gradients=True)
        space = self.space
        space.jobs["source"] = RUNNING
        space.point("logits", [table.logits for table in self.circuit.tables])
        space.point("normaliser", self.normalisers)
        space.point("counts", counts)
        space.run(NORMALISE)
        for block in blocks:
            roots.append(space.forward(block, watch=self.watch))
            space.backward(np.where(roots[-1].isnan(), 0, FLOW_SCALE / batch), weight / FLOW_SCALE)
        return torch.cat(roots)


class _FusedAdam:
    """Softmax gradient and Adam in one pass over each table, which also leaves the next step's normaliser."""

    def __init__(self, circuit: Circuit, scheme: Scheme, adam: Adam) -> None:
        self.circuit, self.scheme, self.adam = circuit, scheme, adam
        self.normalisers = _normalisers(circuit)
        self.counts: list[Tensor] = []
        self.space = Workspace(circuit, scheme, 1, gradients=True)

    def reset(self) -> None:
        self._connect()
        self.space.run(NORMALISE)

    def _connect(self) -> None:
        self.logits: list[Tensor] = [table.logits for table in self.circuit.tables]
        self.space.jobs["source"] = RUNNING
        self.space.point("logits", self.logits)
        self.space.point("first", self.adam.first)
        self.space.point("second", self.adam.second)
        self.space.point("normaliser", self.normalisers)

    def _advance(self) -> None:
        self.space.jobs["rate"], self.space.jobs["gain"] = self.adam.advance()
        torch.autograd.graph.increment_version(self.logits)

    def _start_counting(self) -> None:
        if not self.counts:
            self.counts = _zero_counts(self.circuit)
        self.space.point("counts", self.counts)

    def _finish_counting(self, loss: float) -> float:
        """Take the step that the counts ask for, unless the loss is not finite. Either way, they return to zero."""
        if math.isfinite(loss):
            self._advance()
            self.space.jobs["unit"] = 1
            self.space.run(UPDATE)
        else:
            self.counts = []
        self.space.regions["counts"] = 0
        return loss


class CpuStepper(_FusedAdam):
    """The whole step in kernels. No gradient is ever stored, unless the batch needs several blocks."""

    path = "fast"

    def __init__(self, circuit: Circuit, scheme: Scheme, adam: Adam, *, watch: bool = False) -> None:
        super().__init__(circuit, scheme, adam)
        self.watch = watch

    def step(self, codes: Tensor) -> float:
        batch = len(codes)
        if self.space.block < batch:
            block = min(batch, _gradient_block(self.circuit))
            if self.space.block < block:
                self.space = Workspace(self.circuit, self.scheme, block, gradients=True)
                self._connect()
        if batch <= self.space.block:
            loss = self._forward(codes) / batch
            if math.isfinite(loss):
                self._advance()
                self._backward(batch, batch)
            return loss
        self._start_counting()
        loss = 0.0
        for block in codes.split(self.space.block):
            loss += self._forward(block) / batch
            self._backward(len(block), batch)
        return self._finish_counting(loss)

    def _forward(self, codes: Tensor) -> float:
        return -float(self.space.forward(codes, watch=self.watch).sum())

    def _backward(self, inputs: int, batch: int) -> None:
        self.space.backward(np.full((inputs, 1), FLOW_SCALE / batch), 1 / FLOW_SCALE)


class WalkStepper(_FusedAdam):
    """The plain walk and autograd, in any scheme and dtype, under the fused optimiser."""

    path = "plain walk, fused Adam"

    def __init__(self, circuit: Circuit, scheme: Scheme, dtype: torch.dtype, adam: Adam) -> None:
        super().__init__(circuit, scheme, adam)
        self.dtype = dtype

    def step(self, codes: Tensor) -> float:
        circuit, scheme, loss = self.circuit, self.scheme, 0.0
        self._start_counting()
        leaves, *layers = (logits.detach() for logits in self.logits)
        shift, inverse = self.normalisers[0][:, :, None, : leaves.shape[2]].unbind(1)
        weights = [logits.softmax(1).requires_grad_() for logits in layers]
        for block in codes.split(block_size(circuit, scheme)):
            seen = (circuit.categories > block.T)[..., None]
            picked = (look_up(leaves, block, -math.inf) - shift).exp_().mul_(inverse).requires_grad_()
            with torch.enable_grad():
                filled = picked if seen.all() else picked.masked_fill(~seen, 1)
                stored, *rest = (scheme.store(table, self.dtype) for table in (filled, *weights))
                share = read_root(scheme, walk(circuit, scheme, scheme.leaf(stored), rest)).sum() / len(codes)
            loss -= share.item()
            if not math.isfinite(loss):
                break
            gradients = torch.autograd.grad(share, [picked, *weights], materialize_grads=True)
            for counts, table, gradient in zip(self.counts[1:], weights, gradients[1:], strict=True):
                counts.addcmul_(table.detach(), gradient)
            first_rows = circuit.categories * torch.arange(circuit.variables, device="cpu")[:, None]
            rows = first_rows + torch.where(seen[..., 0], block.T, 0)  # a marginalised leaf adds 0 to its first row
            self.counts[0].flatten(0, 1).index_add_(0, rows.flatten(), (picked.detach() * gradients[0]).flatten(0, 1))
        return self._finish_counting(loss)
