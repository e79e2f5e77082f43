"""What every kernel is made of: IEEE float32 steps and tiles, and how it is launched and captured."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from pcnum.arithmetic.schemes import LogSumExp, NoFlo, PowerOfTwo
from pcnum.circuit.hardware import say_compiling

ROWS = 32  # the inputs that one program takes through a layer
DEPTH = 16  # the terms that one `tl.dot` adds, and the fewest that it accepts
_STRIP_VALUES = 2048  # in a tile of whole rows: 16 registers a thread

# Triton's defaults fuse a * b + c into one rounding, and let libdevice flush subnormals to zero.
IEEE = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

KINDS = {LogSumExp: 0, NoFlo: 1, PowerOfTwo: 2}  # a kernel's KIND
LOG_SUM_EXP, NO_FLO = tl.constexpr(KINDS[LogSumExp]), tl.constexpr(KINDS[NoFlo])
INFINITY = tl.constexpr(float("inf"))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter has NumPy in place of libdevice


def _after_compiling(*, src: Any, cache_hit: bool, **more: Any) -> None:
    """Triton has one listener for the whole process, so this passes over others' kernels and calls the one before."""
    if not cache_hit and isinstance(src, ASTSource) and src.fn.__module__.startswith("pcnum."):
        say_compiling("GPU")
    if _earlier_listener:
        _earlier_listener(src=src, cache_hit=cache_hit, **more)


_earlier_listener = triton.knobs.compilation.listener
triton.knobs.compilation.listener = _after_compiling


def launch(kernel: Any, programs: int, *arguments: Tensor | int, **constants: int) -> None:
    """Run a kernel on the device of its first argument. The grid has one axis, since the others end at 65,535."""
    first = arguments[0]
    assert isinstance(first, Tensor)
    with _current(first.device):
        kernel[(programs,)](*arguments, **constants, **IEEE)


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Something that repeats `work`: on CUDA a graph, which is recorded here without running.

    `work` must have run before, so that its kernels are loaded, and its tensors must outlive the result.
    """
    if device.type != "cuda":
        return work
    with _current(device), ExitStack() as stack:
        if gc.isenabled():  # collecting some other graph in the middle of a capture would invalidate it
            stack.callback(gc.enable)
            gc.disable()
        graph = torch.cuda.CUDAGraph()
        # torch's default capture stream is on whichever device came first. Other threads may go on using CUDA.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            work()

    def replay() -> None:
        with _current(device):
            graph.replay()

    return replay


def _current(device: torch.device) -> AbstractContextManager:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def padded(width: int) -> int:
    """The side of a tile that holds a whole row."""
    return max(DEPTH, 1 << (width - 1).bit_length())


def side(width: int, most: int = 64) -> int:
    """The side of a tile that holds a piece of a row."""
    return min(padded(width), most)


def strip(width: int) -> int:
    """How many whole rows go into one tile. It divides `ROWS`."""
    return max(1, min(ROWS, _STRIP_VALUES // padded(width)))


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


@triton.jit
def split(number: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Take one axis off a program's number: what is left of it, and where the tile starts on that axis.

    Both are int64, and so is every offset made from them.
    """
    count = (size + TILE - 1) // TILE
    return (number // count).to(tl.int64), (number % count).to(tl.int64) * TILE


@triton.jit
def load(
    matrix: tl.tensor, rows: tl.tensor, height: tl.tensor, columns: tl.tensor, width: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    """matrix[rows, columns] of a contiguous [height, width], and `other` outside it. The two indices broadcast."""
    return tl.load(matrix + rows * width + columns, (rows < height) & (columns < width), other)


@triton.jit
def store(
    matrix: tl.tensor, rows: tl.tensor, height: tl.tensor, columns: tl.tensor, width: tl.tensor, tile: tl.tensor
) -> None:
    """The converse of `load`."""
    tl.store(matrix + rows * width + columns, tile, (rows < height) & (columns < width))


# The schemes' elementary steps in IEEE float32.
#
# Triton's own `/`, `tl.sqrt`, `tl.exp` and `tl.dot` are approximate on a GPU, so no kernel uses them bare.


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x) if INTERPRETED else libdevice.log(x)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def add_apart(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a + b. Triton would rewrite `dot + b` to start the dot's running sum at b, which undoes a compensated sum."""
    return tl.fma(a, 1.0, b)


@triton.jit
def truncate(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Round down to a multiple of 2**-BITS."""
    return tl.floor(x * 2.0**BITS) * (1 / 2.0**BITS)


@triton.jit
def softmax_weight(logit: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.div_rn(exp(logit - peak), total)


@triton.jit
def rescale(values: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Linear values [rows, width], padded with 0, as the scheme stores them, and what that adds to each row's scale."""
    if KIND == LOG_SUM_EXP:
        stored, scale = log(values), tl.zeros((values.shape[0], 1), tl.float32)
    else:
        largest = tl.max(values, 1, keep_dims=True)
        largest = tl.where(largest == 0, 1.0, largest)
        if KIND == NO_FLO:
            stored, scale = tl.div_rn(values, largest), log(largest)
        else:
            # The factor makes a subnormal normal, so that its exponent field is its exponent.
            field = (largest * 2.0**32).to(tl.int32, bitcast=True) & 0x7F800000
            stored = tl.div_rn(values, field.to(tl.float32, bitcast=True) * 2.0**-32)
            scale = (field >> 23) - (127 + 32)
    return stored, scale
