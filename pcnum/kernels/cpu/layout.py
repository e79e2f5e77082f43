"""The records through which Python tells the kernels where everything is. An address is 0 where there is nothing."""

import numpy as np
from numba.extending import register_jitable

from pcnum.kernels.cpu.simd import LANES

FORWARD, BACKWARD, NORMALISE, UPDATE = range(4)  # what to do in each region
LOG_SUM_EXP, NOFLO, POWER_OF_TWO = range(3)

EXACT, RUNNING, GIVEN = range(3)
"""Where weights come from: a float64 softmax rounded once, a float32 one from `normaliser`, or a table of weights."""

CHUNK = 96  # rows that pass through a region together
BAND = 64  # rows of a weight matrix that the backward pass takes together

FLOW_SCALE = 2.0**-24
"""The most that the flows into the root add up to. No flow divided by a subnormal sum can then overflow."""

REGION = np.dtype(
    [
        ("inputs", np.int64),  # or categories, in a leaf
        ("outputs", np.int64),
        ("arity", np.int64),  # 0 in a leaf
        ("children", np.int64),  # address: int32 region numbers
        ("slot", np.int64),  # where the value goes. A negative one counts back from the thread's `last_slot`
        ("logits", np.int64),  # addresses of float32 [inputs, outputs], without padding
        ("first", np.int64),
        ("second", np.int64),
        ("counts", np.int64),
        ("normaliser", np.int64),  # address: [2, outputs], for weights exp(logits - normaliser[0]) * normaliser[1]
        ("products", np.int64),  # address: [rows, inputs], kept for the backward pass, which leaves flows there
        ("sums", np.int64),  # address: [rows, outputs], kept likewise
        ("flows", np.int64),  # address: the parent's `products`
        ("distinct", np.int64),  # how many rows the value has
        ("links", np.int64),  # address: int32, this region's row under each of the parent's
        ("linked", np.int64),  # how many rows the parent has
    ]
)

_SETTINGS = ("action", "scheme", "compensated", "source", "batch", "block", "slot_size", "last_slot", "variables")
_SHARED = ("codes", "values", "scales", "floors", "rows", "order", "bounds", "tasks", "ticket")
_FOR_WEIGHTS = ("weights", "high", "low", "wide", "wide_total")
_FOR_SUMS = ("p", "p_high", "p_low", "p_pairs", "sums", "rest", "largest")
_FOR_ROWS = ("picked", "row_of", "used", "keys", "table")
_FOR_GRADIENTS = ("ratios", "total", "mass")
SCRATCH = (*_FOR_WEIGHTS, *_FOR_SUMS, *_FOR_ROWS, *_FOR_GRADIENTS)  # each thread's own buffers

JOB = np.dtype(
    [(name, np.int64) for name in (*_SETTINGS, *_SHARED, *SCRATCH, "invalid", "least_sure")]
    + [(name, np.float64) for name in ("unit", "rate", "gain")]
)
"""One for each thread. Slot n holds `block` rows of `values`, `scales` and `floors`.

Input b's row is `rows[n * block + b]`. If `least_sure` is not 0, `PowerOfTwo` watches for underflow, with that value
of `least_sure_exponent`.
"""


@register_jitable
def stride(width: int) -> int:
    """Floats from one row of a buffer to the next: whole vectors, and one more where rows would share cache sets."""
    padded = (width + LANES - 1) // LANES * LANES
    return padded + LANES if padded % 128 == 0 else padded
