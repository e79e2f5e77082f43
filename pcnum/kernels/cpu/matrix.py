"""Small float32 matrix products and transposes. Every row is padded to a whole number of vectors."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pcnum.kernels.cpu.simd import (
    AVX512,
    LANES,
    Pointer,
    call,
    emit_prefetch,
    inlined,
    instruction,
    kernel,
    lanes_at,
    shuffle,
    spread,
)

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_WIDE = 4 if AVX512 else 1  # vectors in a row of a tile: six such rows fill three quarters of the registers
_DEPTH = 64  # rows of the right factor that stay in the first-level cache


def _add_product(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", _VECTOR, left, right, total)


def _add_two_products(builder: Any, left: Any, right: Any, total: Any) -> Any:
    """Each lane's bits hold two int16 in the factors, and one int32 in the total. x86 has an instruction for it."""
    short, long, whole = (ir.VectorType(ir.IntType(bits), n * LANES) for bits, n in ((16, 2), (32, 2), (32, 1)))
    products = builder.mul(*(builder.sext(builder.bitcast(factor, short), long) for factor in (left, right)))
    pairs = builder.add(*(shuffle(builder, products, products, list(range(odd, 2 * LANES, 2))) for odd in (0, 1)))
    return builder.bitcast(builder.add(builder.bitcast(total, whole), pairs), _VECTOR)


def _tile(rows: int, vectors: int, step: Callable[..., Any]) -> Any:
    """A block of a product whose sums stay in registers. Each step also prefetches, `pace` floats further on."""

    def emit(builder: Any, a: Any, a_row: Any, a_step: Any, b: Any, b_row: Any, c: Any, c_row: Any, *rest: Any) -> None:
        depth, accumulate, ahead, pace = rest
        index = depth.type
        cells = [(i, j) for i in range(rows) for j in range(vectors)]
        places = [lanes_at(builder, builder.gep(c, [builder.mul(c_row, index(i))]), index(j * LANES)) for i, j in cells]
        sums = [cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in cells]
        with builder.if_then(accumulate):
            for place, total in zip(places, sums, strict=True):
                builder.store(builder.load(place, align=4), total)
        with cgutils.for_range(builder, depth) as loop:
            emit_prefetch(builder, builder.gep(ahead, [builder.mul(loop.index, pace)]))
            a_column, b_line = (builder.gep(p, [builder.mul(loop.index, n)]) for p, n in ((a, a_step), (b, b_row)))
            right = [builder.load(lanes_at(builder, b_line, index(j * LANES)), align=4) for j in range(vectors)]
            for (i, j), total in zip(cells, sums, strict=True):
                if j == 0:
                    left = spread(builder, builder.load(builder.gep(a_column, [builder.mul(a_row, index(i))])), _VECTOR)
                builder.store(step(builder, left, right[j], builder.load(total)), total)
        for place, total in zip(places, sums, strict=True):
            builder.store(builder.load(total), place, align=4)

    return instruction(lambda *_: types.none)(emit)


def _panel(vectors: int, step: Callable[..., Any]) -> Any:
    six, four, two, one = (_tile(rows, vectors, step) for rows in (6, 4, 2, 1))

    @kernel
    def panel(a: Any, b: Any, c: Any, rows: int, depth: int, add: bool, ahead: Pointer, pace: int) -> Pointer:
        row = 0
        while row < rows:
            left = rows - row
            arguments = (a[0] + row * a[1], a[1], a[2], b[0], b[1], c[0] + row * c[1], c[1], depth, add, ahead, pace)
            if left >= 6 and left != 8:  # two tiles of four keep more sums in flight than six and two
                six(*arguments)
                row += 6
            elif left >= 4:
                four(*arguments)
                row += 4
            elif left >= 2:
                two(*arguments)
                row += 2
            else:
                one(*arguments)
                row += 1
            ahead = ahead + depth * pace
        return ahead

    return panel


def _product(step: Callable[..., Any]) -> Any:
    wide_panel, narrow_panel = _panel(_WIDE, step), _panel(1, step)

    @kernel
    def multiply(a: Any, b: Any, c: Any, shape: tuple[int, int, int], add: bool, wanted: tuple[Pointer, int]) -> None:
        """c = a @ b, or c += a @ b, with `shape` = (rows, depth, columns). Each sum takes its terms in order.

        `a` is (pointer, row stride, column stride); `b` and `c` are (pointer, row stride). The arithmetic hides the
        wait for `wanted` = (pointer, floats), which is fetched from memory meanwhile.
        """
        rows, depth, columns = shape
        ahead, size = wanted
        steps = (rows + 5) // 6 * depth * ((columns + _WIDE * LANES - 1) // (_WIDE * LANES))
        pace = min(16, (size + steps - 1) // steps)  # a cache line at the most, so that none is skipped
        column = 0
        while column < columns:
            wide = columns - column > (_WIDE - 1) * LANES
            for start in range(0, depth, _DEPTH):
                left, right = (a[0] + start * a[2], a[1], a[2]), (b[0] + (start * b[1] + column), b[1])
                arguments = (left, right, (c[0] + column, c[1]), rows, min(_DEPTH, depth - start), add or start > 0)
                ahead = wide_panel(*arguments, ahead, pace) if wide else narrow_panel(*arguments, ahead, pace)
            column += _WIDE * LANES if wide else LANES

    return multiply


multiply, multiply_pairs = _product(_add_product), _product(_add_two_products)


@instruction(lambda *_: types.none)
def _transpose_square(builder: Any, source: Any, source_row: Any, target: Any, target_row: Any) -> None:
    def line(pointer: Any, stride: Any, row: int) -> Any:
        return lanes_at(builder, pointer, builder.mul(stride, stride.type(row)))

    rows = [builder.load(line(source, source_row, row), align=4) for row in range(LANES)]
    for bit in (1 << step for step in range(LANES.bit_length() - 1)):  # swap this bit of the row and of the column
        low = [LANES + (lane ^ bit) if lane & bit else lane for lane in range(LANES)]
        high = [LANES + lane if lane & bit else lane ^ bit for lane in range(LANES)]
        rows = [shuffle(builder, rows[n & ~bit], rows[n | bit], high if n & bit else low) for n in range(LANES)]
    for row, value in enumerate(rows):
        builder.store(value, line(target, target_row, row), align=4)


@inlined
def transpose(source: Pointer, source_row: int, target: Pointer, target_row: int, rows: int, columns: int) -> None:
    """Both sides are taken up to whole vectors."""
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            _transpose_square(source + (i * source_row + j), source_row, target + (j * target_row + i), target_row)
