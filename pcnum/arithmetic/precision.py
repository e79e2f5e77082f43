"""The floating-point formats: rounding into them, and holding torch to them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """One of the four formats, given as a torch dtype or by its name."""
    for known in DTYPES:
        if dtype is known or (isinstance(dtype, str) and dtype.lower() == dtype_name(known)):
            return known
    raise ValueError(f"dtype must be one of torch's {', '.join(map(dtype_name, DTYPES))}, not {dtype!r}")


def unit_roundoff(dtype: torch.dtype) -> float:
    """u: the largest relative error of one rounding, in the normal range."""
    return torch.finfo(dtype).eps / 2


def round_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round once, to nearest. Gradients pass through unchanged.

    torch takes float64 to a 16-bit format by way of float32, which rounds twice. Rounding that first step to odd
    makes the second one correct.
    """
    if values.dtype != torch.float64 or dtype.itemsize > 2:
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
            for flag in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction",
                         "allow_fp16_accumulation"):  # fmt: skip
                if getattr(cuda, flag):
                    stack.callback(setattr, cuda, flag, True)
                    setattr(cuda, flag, False)
        yield


def _restore_precision(backend: Any, precision: str) -> None:
    backend.fp32_precision = "none"  # inherit from the global switch, if that is where the caller's value came from
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision
