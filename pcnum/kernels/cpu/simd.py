"""Vectors and pointers for Numba, and exp and log on them.

Each operation is one IEEE operation in every lane. Numba's own vectoriser would need `fastmath`, which lets it reorder
sums and assume that nothing is infinite, and a scheme under study must round just as it is written.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_X86 = binding.get_process_triple().startswith("x86_64")
_FEATURES = numba.config.CPU_FEATURES
AVX512 = _X86 and "+avx512f" in (binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES)
LANES = 16  # Where that takes two registers, their operations alternate, which hides each one's latency.
I32 = ir.IntType(32)

Pointer = Any
"""A pointer made by `floats`, `doubles` or `integers`. It takes `[index]` and `+ offset`, and checks no bounds."""
Lanes = Any
"""A vector. It takes + - * / << >> < >, with another vector or with a scalar on its right."""

# NumPy's error model divides by 0 without raising. No kernel allocates, so none needs Numba's runtime, and leaving out
# the wrappers for Python shortens compiling.
kernel: Callable[[Any], Any] = numba.njit(
    error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True
)
inlined: Callable[[Any], Any] = numba.njit(
    error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)

_LOG_2_HIGH = float.fromhex("0x1.62e4p-1")  # short, so that its product with an exponent is exact
_LOG_2_LOW = float.fromhex("0x1.7f7d1cf79abcap-20")
LARGEST_EXPONENT = 64.0
_LIFT = 32  # exp multiplies e^r / 2^32 by 2^(n + 32). Both are normal numbers, so a subnormal result is rounded once.
# Adding this rounds to an integer n, and leaves the exponent of 2^(n + 32) in the low bits.
_ROUNDER = 1.5 * 2**23 + 127 + _LIFT
# Taylor's series, for |r| <= log(2) / 2. The first term that is left out is 5e-9 in the one, and 2e-16 in the other.
_EXP_SINGLE = tuple(2.0**-_LIFT / math.factorial(n) for n in range(7, -1, -1))
_EXP_DOUBLE = tuple(1 / math.factorial(n) for n in range(12, -1, -1))
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


class Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), LANES))


def instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a Numba function of `emit(builder, *values)`. `result` gives its type from the arguments' types."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, arguments: Any) -> Any:
            def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
                return emit(builder, *cgutils.unpack_tuple(builder, values[0])) or target.get_dummy_value()

            return result(*arguments)(arguments), generate

        packed = intrinsic(typer)

        def function(*arguments: Any) -> Any:
            raise TypeError(f"{emit.__name__} runs only inside a kernel")

        overload(function, jit_options={"forceinline": True}, strict=False)(lambda *_: lambda *all: packed(all))
        return function

    return decorate


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _math(builder: Any, name: str, *arguments: Any) -> Any:
    vector = arguments[0].type
    return call(builder, f"llvm.{name}.v{LANES}{vector.element.intrinsic_name}", vector, *arguments)


def _convert(builder: Any, value: Any, to: Any) -> Any:
    """Change a scalar's or a vector's type of number."""
    old, new = (getattr(kind, "element", kind) for kind in (value.type, to))
    if old == new:
        return value
    if isinstance(old, ir.IntType) and isinstance(new, ir.IntType):
        return (builder.sext if new.width > old.width else builder.trunc)(value, to)
    if isinstance(old, ir.IntType):
        return builder.sitofp(value, to)
    return (builder.fpext if isinstance(new, ir.DoubleType) else builder.fptrunc)(value, to)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, LANES), lanes))


def spread(builder: Any, value: Any, vector: Any) -> Any:
    """A vector as it is, or a scalar in every lane."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(vector(ir.Undefined), _convert(builder, value, vector.element), I32(0))
    return shuffle(builder, first, first, [0] * LANES)


def lanes_at(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def _binary(operation: Any, real: str | None, whole: str | None = None, comparison: str | None = None) -> None:
    @instruction(lambda a, b: Vector(types.boolean) if comparison else a)
    def apply(builder: Any, a: Any, b: Any) -> Any:
        b = spread(builder, b, a.type)
        if comparison:
            return builder.fcmp_ordered(comparison, a, b)
        return getattr(builder, str(whole if isinstance(a.type.element, ir.IntType) else real))(a, b)

    overload(operation, jit_options={"forceinline": True})(
        lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None
    )


_binary(operator.add, "fadd", "add")
_binary(operator.sub, "fsub", "sub")
_binary(operator.mul, "fmul")
_binary(operator.truediv, "fdiv")
_binary(operator.lshift, None, "shl")
_binary(operator.rshift, None, "ashr")
_binary(operator.lt, None, comparison="<")
_binary(operator.gt, None, comparison=">")


def _first(*arguments: Any) -> Any:
    return arguments[0]


def _nothing(*arguments: Any) -> Any:
    return types.none


def _address(element: Any, llvm: Any) -> Any:
    return instruction(lambda _: types.CPointer(element))(lambda builder, to: builder.inttoptr(to, llvm.as_pointer()))


floats = _address(types.float32, ir.FloatType())
doubles = _address(types.float64, ir.DoubleType())
integers = _address(types.int32, I32)
_offset = instruction(_first)(lambda builder, pointer, count: builder.gep(pointer, [count]))
overload(operator.add, jit_options={"forceinline": True})(
    lambda a, b: (lambda a, b: _offset(a, b)) if isinstance(a, types.CPointer) else None
)


def _conversion(element: Any, llvm: Any) -> Any:
    vector = ir.VectorType(llvm, LANES)
    return instruction(lambda _: Vector(element))(lambda b, value: _convert(b, spread(b, value, vector), vector))


single = _conversion(types.float32, ir.FloatType())
double = _conversion(types.float64, ir.DoubleType())
_TWINS = {types.float32: types.int32, types.float64: types.int64}
_TWINS |= {whole: real for real, whole in _TWINS.items()}


@instruction(lambda a: Vector(_TWINS[a.element]))
def reinterpret(builder: Any, a: Any) -> Any:
    """Floats as their bits, or bits as floats."""
    twins = {"float": I32, "double": ir.IntType(64), "i32": ir.FloatType(), "i64": ir.DoubleType()}
    return builder.bitcast(a, ir.VectorType(twins[str(a.type.element)], LANES))


@instruction(_first)
def fma(builder: Any, *abc: Any) -> Any:
    """a * b + c, rounded once."""
    return _math(builder, "fma", *(spread(builder, value, abc[0].type) for value in abc))


sqrt = instruction(_first)(lambda builder, a: _math(builder, "sqrt", a))
floor = instruction(_first)(lambda builder, a: _math(builder, "floor", a))


@instruction(lambda mask, a, b: a if isinstance(a, Vector) else b)
def where(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    vector = (a if isinstance(a.type, ir.VectorType) else b).type
    return builder.select(mask, spread(builder, a, vector), spread(builder, b, vector))


@inlined
def larger(a: Lanes, b: Lanes) -> Lanes:
    """b, if either is NaN."""
    return where(a > b, a, b)


@instruction(lambda a: a.element)
def sum_of_lanes(builder: Any, a: Any) -> Any:
    """In pairs, in an order that is the same on every processor."""
    for distance in (LANES >> step for step in range(1, LANES.bit_length())):
        a = builder.fadd(a, shuffle(builder, a, a, [lane ^ distance for lane in range(LANES)]))
    return builder.extract_element(a, I32(0))


@instruction(lambda a: a.element)
def largest_lane(builder: Any, a: Any) -> Any:
    for distance in (LANES >> step for step in range(1, LANES.bit_length())):
        other = shuffle(builder, a, a, [lane ^ distance for lane in range(LANES)])
        a = builder.select(builder.fcmp_ordered(">", a, other), a, other)
    return builder.extract_element(a, I32(0))


@instruction(lambda pointer, index: Vector(pointer.dtype))
def load(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(lanes_at(builder, pointer, index), align=4)


@instruction(_nothing)
def store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    builder.store(value, lanes_at(builder, pointer, index), align=4)


def _mask(builder: Any, count: Any) -> Any:
    vector = ir.VectorType(I32, LANES)
    return builder.icmp_signed("<", vector(list(range(LANES))), spread(builder, count, vector))


@instruction(lambda *_: Vector(types.float32))
def _load_some(builder: Any, pointer: Any, index: Any, count: Any) -> Any:
    at, vector = lanes_at(builder, pointer, index), ir.VectorType(ir.FloatType(), LANES)
    return call(builder, f"llvm.masked.load.v{LANES}f32.p0", vector, at, I32(4), _mask(builder, count), vector(None))


@instruction(_nothing)
def _store_some(builder: Any, pointer: Any, index: Any, count: Any, value: Any) -> None:
    at = lanes_at(builder, pointer, index)
    call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, at, I32(4), _mask(builder, count))


@inlined
def load_within(row: Pointer, index: int, length: int) -> Lanes:
    """Load from a row that has no padding. Lanes past its end are 0."""
    return load(row, index) if index + LANES <= length else _load_some(row, index, length - index)


@inlined
def store_within(row: Pointer, index: int, length: int, value: Lanes) -> None:
    if index + LANES <= length:
        store(row, index, value)
    else:
        _store_some(row, index, length - index, value)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Ask for a line in the second-level cache. Any address is safe."""
    at = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), at, I32(0), I32(2), I32(1))


prefetch = instruction(_nothing)(emit_prefetch)


@instruction(lambda counter: types.int32)
def take_ticket(builder: Any, counter: Any) -> Any:
    """Add 1 atomically, and return the number before."""
    return builder.atomic_rmw("add", counter, I32(1), "monotonic")


# An operation on a subnormal number takes many times as long. A named scheme's forward pass keeps them all the same,
# since they are part of what is studied. Gradients, and the kernels that count what underflow may cost, flush them.
GRADUAL, FLUSHING = 0x1F80, 0x9F80  # x86's MXCSR: round to nearest, with subnormal results kept or set to 0


@instruction(lambda mode: types.int32)
def swap_underflow(builder: Any, mode: Any) -> Any:
    """Set this thread's floating-point mode, and return the one before. Other processors than x86 keep theirs."""
    if not _X86:
        return I32(0)
    word = cgutils.alloca_once(builder, I32)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(word, cgutils.voidptr_t))
    before = builder.load(word)
    builder.store(_convert(builder, mode, I32), word)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(word, cgutils.voidptr_t))
    return before


@kernel
def fill(buffer: Pointer, count: int, value: float) -> None:
    for j in range(0, count, LANES):
        store(buffer, j, single(value))


# exp and log on vectors. In float32 both are within one unit in the last place, subnormals included.
#
# Over every float32 in their ranges, the largest errors are 0.94 units for exp and 0.85 for log.


def _log_coefficients() -> tuple[float, ...]:
    """A polynomial near (log(1 + f) - f) / f², for 1 + f between √½ and √2."""
    series: Any = np.polynomial.Polynomial([(-1) ** (n + 1) / (n + 2) for n in range(60)])
    fitted = np.polynomial.Chebyshev.interpolate(series, 9, (math.sqrt(0.5) - 1, math.sqrt(2) - 1))
    return tuple(fitted.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


_LOG = _log_coefficients()


@inlined
def _horner(x: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    result = fma(x, coefficients[0], coefficients[1])
    for index in range(2, len(coefficients)):
        result = fma(result, x, coefficients[index])
    return result


@inlined
def exp(x: Lanes) -> Lanes:
    """e^x in float32, for x up to `LARGEST_EXPONENT`. Below -104 the nearest float32 is 0."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER  # the integer nearest to x / log 2
    lowered = _horner(fma(n, -_LOG_2_LOW, fma(n, -_LOG_2_HIGH, x)), _EXP_SINGLE)
    return where(x < -104.0, 0.0, lowered * reinterpret(reinterpret(shifted) << 23))


@inlined
def exp_wide(x: Lanes) -> Lanes:
    """e^x in float64, for x <= 0, on its way to float32. It gives 0 below -200, far past float32's range."""
    # Adding 1.5 * 2^52 rounds to an integer, and leaves it in the low bits.
    shifted = fma(x, 1 / math.log(2), 1.5 * 2**52)
    n = shifted - 1.5 * 2**52
    near_one = _horner(fma(n, -_LOG_2_LOW, fma(n, -_LOG_2_HIGH, x)), _EXP_DOUBLE)
    return where(x < -200.0, double(0.0), near_one * reinterpret((reinterpret(shifted) + 1023) << 52))


@inlined
def log(x: Lanes) -> Lanes:
    """log x in float32, for finite x >= 0 or NaN."""
    subnormal = x < 2.0**-126
    bits = reinterpret(where(subnormal, x * 2.0**24, x))
    # x = 2^n (1 + f) with 1 + f between √½ and √2, so that the two logarithms cannot cancel.
    power = (bits - _SQRT_HALF_BITS) >> 23
    f = reinterpret(bits - (power << 23)) - 1.0
    n = single(where(subnormal, power - 24, power))
    # The small terms are added first, so that only the last addition rounds at the result's size.
    result = fma(n, _LOG_2_HIGH, f + fma(f * f, _horner(f, _LOG), n * _LOG_2_LOW))
    return where(x > 0.0, result, x - math.inf)  # -inf for 0, and NaN for NaN
