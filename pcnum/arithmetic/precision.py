"""What a computation runs in: one of torch's dtypes, or emulated formats. And holding torch to its dtypes."""

import ast
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from pcnum.arithmetic.formats import E4M3, E5M2, Fixed, Float, Format, Logarithmic, Posit, open_blocks
from pcnum.circuit.limits import one_of, whole_number

_AS_FORMATS = {
    torch.float64: Float(11, 52),
    torch.float32: Float(8, 23),
    torch.bfloat16: Float(8, 7),
    torch.float16: Float(5, 10),
}
DTYPES = tuple(_AS_FORMATS)
"""The dtypes of torch in which every scheme runs without emulation."""
# torch's name means what the installed torch does past 448: it gives NaN before version 2.12, and saturates from there.
_SATURATES = bool(torch.tensor(1000.0, device="cpu").to(torch.float8_e4m3fn).float().isfinite())
_TORCHS_E4M3 = replace(E4M3, overflow="saturate") if _SATURATES else E4M3
_NAMED = {"e4m3": E4M3, "e5m2": E5M2, "float8_e4m3fn": _TORCHS_E4M3, "float8_e5m2": E5M2}


@dataclass(frozen=True, repr=False)
class Precision:
    """Formats for values, weights and sums apart, and by layer. It serves as a dtype, as one format alone does.

    Args:
        values: The format of every operation's result. Here a dtype of torch stands for its format, emulated.
        weights: That of the stored weights, and of categorical leaves in a table. By default the same.
        accumulator: That of a sum's running total, whose terms are exact products. By default, or with "exact", a sum
            is taken in float64. Either way its result is then rounded to `values`.
        layers: Another format or `Precision` for some layers, by their numbers. The leaves are layer 0.
        order: How an accumulator adds: "sequential", from the first input to the last, or "pairwise", half and half.
        keep_mass: Round each row of weights up and down so that it keeps its sum, in place of each weight alone.
    Example:
        >>> half = pcnum.Float(exponent=5, fraction=10)
        >>> pcnum.Precision(values=half, weights=pcnum.E5M2, accumulator=torch.float32, layers={0: pcnum.E5M2}).bits
        16
    """

    values: Any
    weights: Any = None
    accumulator: Any = None
    layers: Any = ()
    _: KW_ONLY
    order: str = "sequential"
    keep_mass: bool = False

    def __post_init__(self) -> None:
        one_of("order", self.order, ("sequential", "pairwise"))
        if not isinstance(self.layers or (), Mapping | tuple):
            raise ValueError(f"layers must map layers' numbers to formats, not be {self.layers!r}")
        values, is_exact = _one_format(self.values), self.accumulator is None or self.accumulator == "exact"
        vars(self).update(values=values, weights=values if self.weights is None else _one_format(self.weights))
        vars(self).update(accumulator=None if is_exact else _one_format(self.accumulator))
        layers = {}
        for number, given in dict(self.layers or ()).items():
            own = given if isinstance(given, Precision) else replace(self, values=given, weights=None, layers=())
            if own.layers:
                raise ValueError(f"the precision of layer {number} has layers of its own")
            layers[whole_number("a layer's number", number, 0)] = own
        vars(self).update(layers=tuple(sorted(layers.items())))

    def __repr__(self) -> str:
        defaults: dict[str, Any] = {
            "weights": self.values,
            "accumulator": None,
            "layers": {},
            "order": "sequential",
            "keep_mass": False,
        }
        given = {name: getattr(self, name) for name in defaults} | {"layers": dict(self.layers)}
        others = "".join(f", {name}={value!r}" for name, value in given.items() if value != defaults[name])
        return f"Precision(values={self.values}{others})" if others else repr(self.values)

    @property
    def bits(self) -> int:
        """Of the widest stored value or weight."""
        return max(format.bits for format in self.formats())

    @cached_property
    def is_wide(self) -> bool:
        return any(format.is_wide for format in self.formats(accumulators=True))

    def formats(self, *, accumulators: bool = False) -> list[Any]:
        parts = [self, *dict(self.layers).values()]
        found = [format for part in parts for format in (part.values, part.weights)]
        return found + [part.accumulator for part in parts if accumulators and part.accumulator]

    def of_layer(self, number: int) -> "Precision":
        return dict(self.layers).get(number, self._without_layers)

    @cached_property
    def _without_layers(self) -> "Precision":
        return replace(self, layers=()) if self.layers else self

    def fits(self, dtype: torch.dtype) -> bool:
        """Whether a tensor of this dtype can hold the values, or logarithms near enough to round to themselves."""
        ours, holder = self.values, _AS_FORMATS[as_dtype(dtype)]
        extra: dict[type, int] = {Fixed: ours.span[1] - 1, Logarithmic: 2}
        digits = extra.get(type(ours), 0) - math.log2(ours.spacing)
        return digits <= holder.fraction and holder.span[0] <= ours.span[0] and ours.span[1] <= holder.span[1]


Dtype = torch.dtype | Precision


@dataclass(frozen=True)
class Limits:
    """All that the bounds, the probe and the schemes know of a dtype. Of several formats, each is the worst."""

    unit_roundoff: float
    """u: the largest relative error of one rounding, in the normal range. Near 1, unless it is a float."""

    log_smallest_normal: float
    """Below it, a float has fewer digits."""

    log_underflow_error: float
    """log η: the largest absolute error of one rounding below the normal range."""

    largest: float
    """Above it, a number overflows."""

    sums: "Limits | None" = None
    """The format in which a matrix product adds up its terms, if it is another."""

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** round(max(-1022, self.log_smallest_normal / math.log(2)))

    @property
    def accumulator(self) -> "Limits":
        return self.sums or self


def _limits(formats: list[Any], directed: bool = False, flushes: bool = False) -> Limits:
    rows = []
    for format in formats:
        places = 1 if directed or format.rounding != "nearest" else 0.5  # the most that one rounding is off
        least = (1 - format.bias) * math.log(2) if isinstance(format, Float) else -math.inf
        lost = (
            least if flushes or not getattr(format, "subnormals", True) else least + math.log(places * format.spacing)
        )
        largest = min(format.largest(), sys.float_info.max) if isinstance(format, Float) else math.inf
        rows.append((places * format.spacing, least, lost, -largest))
    u, least, lost, largest = map(max, zip(*rows, strict=True))
    return Limits(u, least, lost, -largest)


# Some processors' bfloat16 matrix instructions flush subnormals, and torch sums both 16-bit dtypes in float32.
FORMATS = {dtype: _limits([format], flushes=dtype == torch.bfloat16) for dtype, format in _AS_FORMATS.items()}
FORMATS |= {dtype: replace(FORMATS[dtype], sums=FORMATS[torch.float32]) for dtype in (torch.bfloat16, torch.float16)}
_NARROW_SUMS_ON_CUDA = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


@cache
def limits_of(dtype: Dtype) -> Limits:
    if not isinstance(dtype, Precision):
        return FORMATS[dtype]
    parts = [dtype, *dict(dtype.layers).values()]
    own = _limits(dtype.formats(), directed=any(part.keep_mass for part in parts))
    sums = [part.accumulator or _AS_FORMATS[torch.float64] for part in parts]
    if isinstance(dtype.values, Float) and set(sums) | set(dtype.formats()) == {dtype.values}:
        return own
    exact = not any(part.accumulator for part in parts)  # which has any range that the values have
    return replace(
        own, sums=replace(_limits(sums), log_underflow_error=-1e100) if exact and dtype.is_wide else _limits(sums)
    )


def limits_held(tensor: Tensor) -> Limits:
    """Of the format that a tensor is in. An emulated one carries its own."""
    return getattr(tensor, "limits", None) or FORMATS[tensor.dtype]


def dtype_name(dtype: Dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_dtype(dtype: Any) -> torch.dtype:
    """One of torch's four formats, given as a dtype or by its name."""
    for known in DTYPES:
        if dtype is known or (isinstance(dtype, str) and dtype.lower() == dtype_name(known)):
            return known
    where = ". An emulated format serves the likelihoods, the probe, its bound, most_probable and fit"
    raise ValueError(
        f"dtype must be one of torch's {', '.join(map(dtype_name, DTYPES))}, not {dtype!r}"
        + (where if isinstance(dtype, Format | Precision) else "")
    )


def as_format(dtype: Any) -> Dtype:
    """One of torch's four dtypes, or else a `Precision`. A text is a name, or the call that makes a format."""
    if isinstance(dtype, str) and "(" in dtype:
        dtype = _parse(dtype)
    if isinstance(dtype, str | torch.dtype):
        dtype = _NAMED.get(dtype_name(dtype).lower(), dtype)  # type: ignore[arg-type]
    if isinstance(dtype, Format | Precision):
        return dtype if isinstance(dtype, Precision) else Precision(dtype)
    try:
        return as_dtype(dtype)
    except ValueError as error:
        raise ValueError(f"{error}. It may also be e4m3, e5m2, or a format such as Posit(16, 1)") from None


def _one_format(given: Any) -> Format:
    if isinstance(given, Format):
        return given
    found = as_format(given)
    if isinstance(given, Precision) or (isinstance(found, Precision) and found != Precision(found.values)):
        raise ValueError(f"a Precision is made of single formats, and not of {given}")
    return found.values if isinstance(found, Precision) else _AS_FORMATS[found]


def _parse(text: str) -> Any:
    """Nothing is executed but the formats' own constructors."""
    makers = {kind.__name__.lower(): kind for kind in (Float, Fixed, Posit, Logarithmic, Precision)}

    def value(node: Any) -> Any:
        if isinstance(node, ast.Call):
            options = {str(keyword.arg): value(keyword.value) for keyword in node.keywords}
            return makers[node.func.id.lower()](*map(value, node.args), **options)  # type: ignore[attr-defined]
        if isinstance(node, ast.Dict):
            return dict(zip(map(value, node.keys), map(value, node.values), strict=True))
        if isinstance(node, ast.Name):
            return {"true": True, "false": False}.get(node.id.lower(), node.id)
        return ast.literal_eval(node)

    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{text!r:.80} is not a format, such as 'Float(4, 3)' or 'Posit(16, 1)': {error}") from None


def unit_roundoff(dtype: Dtype) -> float:
    return limits_of(dtype).unit_roundoff


def is_narrow(dtype: Dtype) -> bool:
    """True for a format whose sums accumulate in another, as those below float32 do."""
    return limits_of(dtype).sums is not None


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
    if open_blocks():  # which would round a query's checks and miss its kernels
        raise ValueError("a circuit cannot be evaluated inside `rounding`; give the format as the call's dtype")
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
