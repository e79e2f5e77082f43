"""The schemes' elementary steps in IEEE float32.

Triton's own `/`, `tl.sqrt`, `tl.exp` and `tl.dot` are approximate on a GPU, so no kernel uses them bare.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from pcnum.arithmetic.schemes import LogSumExp, NoFlo, PowerOfTwo

KINDS = {LogSumExp: 0, NoFlo: 1, PowerOfTwo: 2}  # a kernel's KIND
LOG_SUM_EXP, NO_FLO = tl.constexpr(KINDS[LogSumExp]), tl.constexpr(KINDS[NoFlo])
INFINITY = tl.constexpr(float("inf"))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter has NumPy in place of libdevice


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
