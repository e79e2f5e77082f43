"""The buffers of one circuit's kernels. The kernels check no bounds, so every size and address is settled here."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pcnum.arithmetic.schemes import BinaryScaled, LogScaled, LogSumExp, NoFlo, PowerOfTwo, Scheme
from pcnum.arithmetic.trusted import least_sure_exponent
from pcnum.arithmetic.walk import Value, parts
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.compiled import together
from pcnum.circuit.limits import require_memory
from pcnum.kernels.cpu import layout
from pcnum.kernels.cpu.layout import BACKWARD, BAND, CHUNK, FORWARD, JOB, REGION, SCRATCH, stride
from pcnum.kernels.cpu.schedule import Wave, count_slots, run, schedule
from pcnum.kernels.cpu.simd import LANES

_SCHEMES = {LogSumExp: layout.LOG_SUM_EXP, NoFlo: layout.NOFLO, PowerOfTwo: layout.POWER_OF_TWO}
_WORK_PER_THREAD = 2**21  # floats to touch, below which waking another thread costs more than it saves


def floats_kept(circuit: Circuit) -> int:
    """What the forward pass keeps of one input for the backward pass."""
    shapes = (layer.logits.shape for layer in circuit.layers)
    return circuit.starts[-1] + sum(regions * (stride(inputs) + stride(outputs)) for regions, inputs, outputs in shapes)


def widest(circuit: Circuit) -> int:
    """The largest stride of any value."""
    return max(stride(table.logits.shape[2]) for table in circuit.tables)


def _buffer(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """From NumPy, which asks for huge pages: they are far cheaper to touch first. It starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size]).view(dtype).view(shape)


class Workspace:
    """Room for `block` inputs. With `every_value` no slot is reused; with `gradients` the backward pass can follow."""

    def __init__(
        self, circuit: Circuit, scheme: Scheme, block: int, *, every_value: bool = False, gradients: bool = False
    ) -> None:
        self.circuit, self.block, self.scheme = circuit, block, scheme
        self.shapes = [tuple(table.logits.shape) for table in circuit.tables]
        # Each weight is touched once, and each value about 16 times on its way through a region.
        work = sum(regions * outputs * (inputs + 16 * block) for regions, inputs, outputs in self.shapes)
        threads = max(1, min(torch.get_num_threads(), work // _WORK_PER_THREAD))
        self.schedule = schedule(circuit, threads)
        self.regions = regions = self._describe_regions()
        slots = np.arange(circuit.starts[-1]) if every_value else self.schedule.slots
        shared, own = count_slots(slots)
        width = widest(circuit)
        scratch = self._scratch_sizes(width)
        # Besides its values, a row has a float64 scale, a float64 floor and an int32 index: five words.
        total = (shared + threads * own) * block * (width + 5) + threads * sum(scratch.values())
        if gradients:
            total += block * floats_kept(circuit)
        require_memory(4 * total, f"a block of {block:,} inputs")
        self.values = _buffer(shared + threads * own, block * width)
        self.scales = _buffer(len(self.values), block, dtype=torch.float64)
        self.floors = _buffer(len(self.values), block, dtype=torch.float64)
        self.rows = _buffer(len(self.values), block, dtype=torch.int32)
        self.ticket = np.zeros(1, np.int32)
        self.held: dict[str, Sequence[Tensor]] = {}  # whatever the records point to

        self.jobs = jobs = np.zeros(threads, JOB)
        jobs["scheme"] = _SCHEMES.get(type(scheme), -1)
        jobs["compensated"] = isinstance(scheme, PowerOfTwo) and bool(scheme.compensated)
        jobs["block"] = block
        jobs["slot_size"] = block * width
        jobs["variables"] = circuit.variables
        jobs["last_slot"] = shared - 1 + own * np.arange(1, threads + 1)
        jobs["ticket"] = self.ticket.ctypes.data
        jobs["values"] = self.values.data_ptr()
        jobs["scales"] = self.scales.data_ptr()
        jobs["floors"] = self.floors.data_ptr()
        jobs["rows"] = self.rows.data_ptr()
        for name in SCRATCH:
            self.held["job " + name] = [_buffer(scratch[name], dtype=torch.int32) for _ in range(threads)]
            jobs[name] = [buffer.data_ptr() for buffer in self.held["job " + name]]
        for buffer in self.held["job row_of"]:
            buffer.numpy().fill(-1)

        regions["slot"] = slots
        if gradients:
            self.point("products", [_buffer(r, block, stride(i)) for r, i, _ in self.shapes[1:]], first_layer=1)
            self.point("sums", [_buffer(r, block, stride(o)) for r, _, o in self.shapes[1:]], first_layer=1)
            self.upstream = np.zeros((block, stride(circuit.heads)), np.float32)
            regions["flows"][self.schedule.children] = np.repeat(regions["products"], regions["arity"])
            regions["flows"][-1] = self.upstream.ctypes.data
            self.links = np.empty((len(regions), block), np.int32)
            regions["links"] = self.links.ctypes.data + 4 * block * np.arange(len(regions))

    def _describe_regions(self) -> np.ndarray:
        """Each region's sizes and children. The logits can have been replaced since the circuit was checked."""
        counts, inputs, outputs = zip(*self.shapes, strict=True)
        arities, children = self.schedule.arities, self.schedule.children
        regions = np.zeros(sum(counts), REGION)
        regions["inputs"], regions["outputs"] = np.repeat(inputs, counts), np.repeat(outputs, counts)
        if not (
            np.array_equal(counts, np.diff(self.circuit.starts))
            and min(*inputs, *outputs) > 0
            and np.array_equal(regions["outputs"][children], np.repeat(regions["inputs"], arities))
        ):
            raise ValueError(f"the logits no longer fit the circuit's wiring: their shapes are now {self.shapes}")
        regions["arity"] = arities
        regions["children"] = children.ctypes.data + 4 * (arities.cumsum() - arities)
        return regions

    def _scratch_sizes(self, width: int) -> dict[str, int]:
        """In words of four bytes."""
        tiles = [(inputs + LANES) * stride(outputs) for _, inputs, outputs in self.shapes]
        matrix, chunk, column = max(*tiles[1:], BAND * width), CHUNK * width, max(self.block, CHUNK) + LANES
        return (
            dict.fromkeys(("weights", "high", "low"), matrix)
            | dict.fromkeys(("p", "p_high", "p_low", "p_pairs", "sums"), chunk)
            | dict.fromkeys(("largest", "picked", "used"), column)
            | dict.fromkeys(("wide_total", "total", "mass"), 2 * width)
            | {"wide": 2 * max(tiles), "rest": max(chunk, self.block * BAND), "ratios": column * width}
            | {"row_of": self.circuit.categories + 1, "keys": 2 * column, "table": 8 * column}
        )

    def point(self, field: str, tensors: Sequence[Tensor], first_layer: int = 0) -> None:
        """Give each region its part of its layer's tensor."""
        self.held[field] = [tensor.detach() for tensor in tensors]
        for number, tensor in enumerate(tensors, start=first_layer):
            if tensor.dtype != torch.float32 or not tensor.is_contiguous() or tensor.device.type != "cpu":
                raise ValueError(f"the kernels need the {field} of layer {number} as contiguous float32 on the CPU")
            addresses = tensor.data_ptr() + 4 * (tensor.numel() // len(tensor)) * np.arange(len(tensor))
            self.regions[field][self.circuit.starts[number] : self.circuit.starts[number + 1]] = addresses

    def run(self, action: int, waves: Sequence[Wave] | None = None) -> None:
        waves = waves or self.schedule.waves
        jobs = self.jobs
        jobs["action"] = action
        for wave in waves[::-1] if action == BACKWARD else waves:
            tasks = len(wave.bounds) - 1
            self.ticket[0] = 0
            jobs["order"], jobs["bounds"], jobs["tasks"] = wave.order.ctypes.data, wave.bounds.ctypes.data, tasks
            together(lambda thread: run(jobs, thread, self.regions), range(min(tasks, len(jobs))))

    def forward(self, codes: Tensor, *, watch: bool = False) -> Tensor:
        """Log-likelihoods [batch, heads]. With `watch`, they are those of `trusted.watched_root`."""
        self.jobs["least_sure"] = least_sure_exponent(torch.float32) if watch else 0
        self.codes = np.ascontiguousarray(codes.numpy(), np.int32)
        self.jobs["codes"], self.jobs["batch"] = self.codes.ctypes.data, len(codes)
        self.run(FORWARD)
        if self.jobs["invalid"].any():
            self.circuit.check_parameters()
        log_p = self.scheme.read(self.read(len(self.shapes) - 1))[0]
        if watch:
            root = self.regions["slot"][-1]
            floors = self.floors[root][self.rows[root, : len(codes)]]
            log_p.masked_fill_(floors[:, None] > -math.inf, math.nan)
        return log_p

    def backward(self, upstream: np.ndarray, unit: float) -> None:
        """Follow a forward pass with the flows `upstream` * `unit` [batch, heads] into the root."""
        self.upstream[: len(upstream), : self.circuit.heads] = upstream
        self.jobs["unit"] = unit
        self.links[-1] = self.rows[self.regions["slot"][-1]].numpy()
        self.regions["linked"][-1] = len(upstream)
        self.run(BACKWARD)

    def _layer(self, number: int) -> tuple[Tensor, Tensor, Tensor]:
        regions, _, outputs = self.shapes[number]
        first = int(self.regions["slot"][self.circuit.starts[number]])
        slots, batch = slice(first, first + regions), int(self.jobs["batch"][0])
        values = self.values[slots, : batch * stride(outputs)].unflatten(1, (batch, -1))
        return values, self.scales[slots, :batch, None], self.rows[slots, :batch, None]

    def read(self, number: int) -> Value:
        """A copy of a layer's values, as the plain scheme holds them. Without `every_value`, only the root's remain."""
        values, scales, rows = self._layer(number)
        outputs = self.shapes[number][2]
        values = values[..., :outputs].take_along_dim(rows.long(), 1)
        scales = scales.take_along_dim(rows.long(), 1)
        if isinstance(self.scheme, LogSumExp):
            return values
        if isinstance(self.scheme, NoFlo):
            return LogScaled(values, scales.float())
        return BinaryScaled(values, scales.int())

    def write(self, number: int, regions: Tensor, value: Value) -> None:
        """The reverse of `read`, for some regions of the layer."""
        mantissa, *scale = (part[regions] for part in parts(value))
        batch = self.jobs["batch"] = mantissa.shape[1]
        values, scales, rows = self._layer(number)
        padding = (0, values.shape[2] - mantissa.shape[2])
        values[regions] = pad(mantissa.float(), padding, value=0 if scale else -math.inf)
        scales[regions] = scale[0].double() if scale else 0
        rows[regions] = torch.arange(batch, dtype=torch.int32, device="cpu")[:, None]
