"""The floating-point formats: rounding into them, and holding torch to them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    """All that the bounds, the probe and the default arithmetic know of a number format."""

    unit_roundoff: float
    """u: the largest relative error of one rounding, in the normal range."""

    smallest_normal: float
    """Below it, a number has fewer digits."""

    largest: float
    """Above it, a number overflows."""

    accumulator: torch.dtype
    """The format in which a matrix product adds up its terms."""

    flushes: bool = False
    """True if some hardware treats a subnormal number as 0."""

    @property
    def log_underflow_error(self) -> float:
        """log η: the largest absolute error of one rounding below the normal range."""
        return math.log(self.smallest_normal) + (0 if self.flushes else math.log(self.unit_roundoff))


def _native(dtype: torch.dtype, accumulator: torch.dtype, flushes: bool = False) -> Format:
    limits = torch.finfo(dtype)
    return Format(limits.eps / 2, limits.tiny, limits.max, accumulator, flushes)


FORMATS = {
    torch.float64: _native(torch.float64, accumulator=torch.float64),
    torch.float32: _native(torch.float32, accumulator=torch.float32),
    torch.bfloat16: _native(torch.bfloat16, accumulator=torch.float32, flushes=True),
    torch.float16: _native(torch.float16, accumulator=torch.float32),
}
DTYPES = tuple(FORMATS)
_NARROW_SUMS_ON_CUDA = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """One of the four formats, given as a torch dtype or by its name."""
    for known in DTYPES:
        if dtype is known or (isinstance(dtype, str) and dtype.lower() == dtype_name(known)):
            return known
    raise ValueError(f"dtype must be one of torch's {', '.join(map(dtype_name, DTYPES))}, not {dtype!r}")


def unit_roundoff(dtype: torch.dtype) -> float:
    return FORMATS[dtype].unit_roundoff


def is_narrow(dtype: torch.dtype) -> bool:
    """True for a format below float32, whose sums accumulate in a wider one."""
    return FORMATS[dtype].accumulator != dtype


def round_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round once, to nearest. Gradients pass through unchanged.

    torch takes float64 to a 16-bit format by way of float32, which rounds twice. Rounding that first step to odd
    makes the second one correct.
    """
    if values.dtype != torch.float64 or not is_narrow(dtype):
        return values.to(dtype)
    single = values.float()
    near, exact = single.detach(), values.detach()
    towards_zero = near.view(torch.int32) - (near.abs() > exact.abs()).int()
    odd = (towards_zero | (near != exact).int()).view(torch.float32)
    return (single + torch.where(near.isfinite(), odd - near, 0)).to(dtype)


@contextmanager
def strict(device: torch.device, *, tf32: bool = False) -> Iterator[None]:
    """Switch off what lets torch compute in less than the dtype says, and restore the caller's settings after.

    That is autocast, TF32 and bfloat16 inside float32 matrix products, and 16-bit accumulators on CUDA.
    """
    cuda: Any = torch.backends.cuda.matmul
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        backends = [cuda, getattr(torch.backends.mkldnn, "matmul")]  # noqa: B009 (absent from torch's stubs)
        reduced = any(backend.fp32_precision not in ("ieee", "none") for backend in backends)
        if tf32 or reduced or torch.get_float32_matmul_precision() != "highest":
            for backend in backends:
                stack.callback(_restore_precision, backend, backend.fp32_precision)
                backend.fp32_precision = "ieee"
            # torch keeps an older switch too, and raises an error wherever the two disagree.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
            backends[1].fp32_precision = "ieee"  # "high" reaches the CPU too, and `tf32` is for a GPU alone
        if device.type == "cuda":
            for flag in _NARROW_SUMS_ON_CUDA:
                if getattr(cuda, flag):
                    stack.callback(setattr, cuda, flag, True)
                    setattr(cuda, flag, False)
        yield


def _restore_precision(backend: Any, precision: str) -> None:
    backend.fp32_precision = "none"  # inherit from the global switch, if that is where the caller's value came from
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision
