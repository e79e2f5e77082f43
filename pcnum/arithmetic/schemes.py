"""The five ways to hold a probability in floating point, and the base class for more."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pcnum.arithmetic.precision import limits_held, round_to
from pcnum.arithmetic.walk import Value, repeat_components
from pcnum.circuit.leaves import Leaves


class Exact(NamedTuple):
    """True values for `Scheme.encode`: fraction * 2**exponent with the fraction in [1, 2) or 0, and the logarithm.

    All are [regions, batch, components]. `fraction` and `log` are rounded to float64.
    """

    fraction: Tensor
    exponent: Tensor
    log: Tensor


Factors = tuple[Tensor | None, Tensor | None, Tensor | None]
"""(mantissa, exponent, log_scale), which stand for mantissa * 2**exponent * exp(log_scale). None is a factor of 1."""


@dataclass(frozen=True)
class Scheme(ABC):
    """How to make a leaf value, a product and a weighted sum, and how to read a value.

    A scheme computes in the dtype of the tensors that it is given, and never mixes regions or inputs. A subclass
    needs `leaf`, `product`, `weighted_sum` and `read`. A value is a tensor [regions, batch, components], or a tuple
    of tensors that begin [regions, batch]. A scheme whose `store` returns a tuple overrides `layer_sums` too.

    Example:
        >>> class Bits(pcnum.Scheme):  # logarithms to the base 2
        ...     def leaf(self, stored):
        ...         return stored.log2()
        ...     def product(self, children):
        ...         return sum(children)
        ...     def weighted_sum(self, weights, value):
        ...         return (value.exp2() @ weights.mT).log2()
        ...     def read(self, value):
        ...         return value.double() * np.log(2)
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> round(circuit([[0]], Bits()).exp().item(), 4)
        0.25
    """

    per_edge: ClassVar[bool] = False
    """True if a sum builds a tensor over all its edges. Inputs are then evaluated in smaller blocks."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def store(self, probabilities: Tensor, dtype: torch.dtype) -> Value:
        """Leaf probabilities or sum weights as the scheme keeps them, element by element."""
        return round_to(probabilities, dtype)

    @abstractmethod
    def leaf(self, stored: Value) -> Value:
        """The value of the stored probabilities [variables, batch, components] of the observed categories."""

    def leaf_from_log(self, log_density: Tensor, dtype: torch.dtype) -> Value:
        """The value of a computed leaf, such as a Gaussian, from its float64 logarithm. By default it is stored."""
        return self.leaf(self.store(log_density.exp(), dtype))

    def marginal(self, leaves: Leaves, weights: Tensor) -> Tensor:
        """The factor that a variable gives its leaves if it is not observed: one, or [regions, width, components].

        Summing over the variable gives exactly 1. A scheme that maximises returns `leaves.modes(weights).heights`.
        """
        return weights.new_ones(())

    @abstractmethod
    def product(self, children: Sequence[Value]) -> Value:
        """The elementwise product of one or more values."""

    def outer(self, children: Sequence[Value]) -> Value:
        """The products of one component from each child, the last child's changing fastest."""
        return self.product([repeat_components(child, place, len(children)) for place, child in enumerate(children)])

    def concatenate(self, partitions: Sequence[Value]) -> Value:
        """One value that holds the products of several partitions in turn. Any scales must become one."""
        if not isinstance(partitions[0], Tensor):
            raise ValueError(
                f"{self.name} holds a value in several parts, so it needs its own `concatenate` for a mixture layer"
            )
        return torch.cat(list(partitions), 2)

    @abstractmethod
    def weighted_sum(self, weights: Value, value: Value) -> Value:
        """Apply stored weights [regions, outputs, inputs] to a product."""

    def layer_sums(self, stored: Value, products: Value) -> Value:
        """`weighted_sum`, for stored weights that are shaped like the layer's logits."""
        return self.weighted_sum(stored.mT, products)

    @abstractmethod
    def read(self, value: Value) -> Tensor:
        """The logarithm in float64. Widen the stored parts first, and only then combine them."""

    def read_exactly(self, value: Value) -> Factors | None:
        """The stored numbers as (mantissa, exponent, log_scale), with None for those that the scheme lacks.

        The value is mantissa * 2**exponent * exp(log_scale), which the probe then reads exactly. Without this method it
        calls `read`, whose float64 logarithm hides any error below its own last place.
        """
        return None

    def encode(self, exact: Exact, dtype: torch.dtype) -> Value | None:
        """The value nearest to the truth, which the probe feeds to a layer to find its local error.

        Without it, the probe rounds the scheme's own float64 values.
        """
        return None


def log(probabilities: Tensor) -> Tensor:
    """The logarithm, with log 0 = -inf and a gradient of 0 there in place of NaN.

    Args:
        probabilities: A tensor of numbers that are not negative.
    Returns:
        Their natural logarithms, in the same dtype.
    Example:
        >>> pcnum.log(torch.tensor([0.0, 1.0])).tolist()
        [-inf, 0.0]
    """
    refuse_nested_forward_mode()
    return _Log.apply(probabilities)


def refuse_nested_forward_mode() -> None:
    """torch does not differentiate a custom operation's forward derivative, and would give zeros."""
    functorch = torch._C._functorch
    if sum(level.key() == functorch.TransformType.Jvp for level in functorch.get_interpreter_stack() or ()) > 1:
        raise ValueError("forward-mode derivatives of a circuit cannot be nested; use torch.func.hessian, or jacrev")


class _Log(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(probabilities: Tensor) -> Tensor:
        return probabilities.log()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (probabilities,) = ctx.saved_tensors
        return gradients[0] / probabilities.masked_fill(probabilities == 0, math.inf)

    jvp = backward


def scale_of(values: Tensor, zero: float, one: float) -> Tensor:
    """The maximum over the last axis, as a scale: `one` where all probabilities are `zero`.

    Any scale gives the same result in exact arithmetic, so it is a constant to autograd.
    """
    largest = values.detach().amax(-1, keepdim=True)
    return largest.masked_fill(largest == zero, one)


@dataclass(frozen=True)
class Linear(Scheme):
    """Probabilities as they are: p = W (a ⊙ b). Fails below the dtype's smallest number, e^-103 in float32.

    Example:
        >>> coins = pcnum.Circuit.from_arrays([[[0.5, 0.5]]] * 200, [([range(200)], [[[1.0]]])])
        >>> round(coins([[0] * 200], pcnum.Linear()).item(), 2)
        -inf
    """

    def leaf(self, stored: Tensor) -> Tensor:
        return stored

    def product(self, children: Sequence[Tensor]) -> Tensor:
        return reduce(torch.mul, children)

    def weighted_sum(self, weights: Tensor, value: Tensor) -> Tensor:
        return value @ weights.mT

    def read(self, value: Tensor) -> Tensor:
        return log(value.double())

    def read_exactly(self, value: Tensor) -> Factors:
        return value, None, None

    def encode(self, exact: Exact, dtype: torch.dtype) -> Tensor:
        return round_to(exact.fraction * exact.exponent.double().exp2(), dtype)


@dataclass(frozen=True)
class _LogDomain(Scheme):
    def leaf_from_log(self, log_density: Tensor, dtype: torch.dtype) -> Tensor:
        return round_to(log_density, dtype)

    def product(self, children: Sequence[Tensor]) -> Tensor:
        return reduce(torch.add, children)

    def read(self, value: Tensor) -> Tensor:
        return value.double()

    def read_exactly(self, value: Tensor) -> Factors:
        return None, None, value

    def encode(self, exact: Exact, dtype: torch.dtype) -> Tensor:
        return round_to(exact.log, dtype)


@dataclass(frozen=True)
class LogSumExp(_LogDomain):
    """The paper's Algorithm 1, with one shift a region: log(W exp(λ - α)) + α, where α = max λ.

    Fails where a weight, or a component relative to the region's largest, is below the dtype's smallest number.

    Example:
        >>> coins = pcnum.Circuit.from_arrays([[[0.5, 0.5]]] * 200, [([range(200)], [[[1.0]]])])
        >>> round(coins([[0] * 200], pcnum.LogSumExp()).item(), 2)
        -138.63
    """

    def leaf(self, stored: Tensor) -> Tensor:
        return log(stored)

    def weighted_sum(self, weights: Tensor, value: Tensor) -> Tensor:
        shift = scale_of(value, -math.inf, 0)
        return log((value - shift).exp() @ weights.mT) + shift


@dataclass(frozen=True)
class EdgeLogSumExp(_LogDomain):
    """One shift an output, on log weights: log Σ exp(t - α) + α, where t = log W + λ and α = max t.

    It takes an exponential for every edge, and fails only where a logarithm overflows (-65504 in float16).

    Example:
        >>> coins = pcnum.Circuit.from_arrays([[[0.5, 0.5]]] * 200, [([range(200)], [[[1.0]]])])
        >>> round(coins([[0] * 200], pcnum.EdgeLogSumExp()).item(), 2)
        -138.63
    """

    per_edge: ClassVar[bool] = True

    def store(self, probabilities: Tensor, dtype: torch.dtype) -> Tensor:
        return round_to(log(probabilities), dtype)

    def leaf(self, stored: Tensor) -> Tensor:
        return stored

    def weighted_sum(self, weights: Tensor, value: Tensor) -> Tensor:
        terms = weights.contiguous()[:, None] + value[:, :, None]
        shift = scale_of(terms, -math.inf, 0)
        return log((terms - shift).exp().sum(-1)) + shift[..., 0]


class LogScaled(NamedTuple):
    """mantissa * exp(log_scale). The scale is [regions, batch, 1]."""

    mantissa: Tensor
    log_scale: Tensor


@dataclass(frozen=True)
class NoFlo(Scheme):
    """The paper's Algorithm 2: π = W (a ⊙ b), γ = max π, and the value is (π / γ, β_a + β_b + log γ).

    Fails where a weight, or a product of mantissas, is below the dtype's smallest number.

    Example:
        >>> coins = pcnum.Circuit.from_arrays([[[0.5, 0.5]]] * 200, [([range(200)], [[[1.0]]])])
        >>> round(coins([[0] * 200], pcnum.NoFlo()).item(), 2)
        -138.63
    """

    def rescale(self, values: Tensor, log_scale: Tensor | float) -> LogScaled:
        largest = scale_of(values, 0, 1)
        return LogScaled(values / largest, log_scale + largest.log())  # 1 / γ would overflow for a small γ

    def leaf(self, stored: Tensor) -> LogScaled:
        return self.rescale(stored, 0)

    def leaf_from_log(self, log_density: Tensor, dtype: torch.dtype) -> LogScaled:
        log_scale = scale_of(log_density, -math.inf, 0)
        return LogScaled(round_to((log_density - log_scale).exp(), dtype), round_to(log_scale, dtype))

    def concatenate(self, partitions: Sequence[LogScaled]) -> LogScaled:
        mantissas, scales, largest = _common_scale(partitions)
        return LogScaled((mantissas * (scales - largest).exp()[..., None]).flatten(2), largest)

    def product(self, children: Sequence[LogScaled]) -> LogScaled:
        return reduce(lambda a, b: LogScaled(a.mantissa * b.mantissa, a.log_scale + b.log_scale), children)

    def weighted_sum(self, weights: Tensor, value: LogScaled) -> LogScaled:
        return self.rescale(value.mantissa @ weights.mT, value.log_scale)

    def read(self, value: LogScaled) -> Tensor:
        return log(value.mantissa.double()) + value.log_scale.double()

    def read_exactly(self, value: LogScaled) -> Factors:
        return value.mantissa, None, value.log_scale

    def encode(self, exact: Exact, dtype: torch.dtype) -> LogScaled:
        values, _ = _relative(exact)
        mantissa, log_scale = values / scale_of(values, 0, 1), scale_of(exact.log, -math.inf, 0)
        return LogScaled(round_to(mantissa, dtype), round_to(log_scale, dtype))


class ExponentOverflow(ValueError):
    """A logarithm is too large for an integer exponent."""


class BinaryScaled(NamedTuple):
    """mantissa * 2**exponent. The exponent is int32 [regions, batch, 1], or int64 above computed leaves."""

    mantissa: Tensor
    exponent: Tensor


@dataclass(frozen=True)
class PowerOfTwo(Scheme):
    """NoFlo with a power of two for its scale, which puts the largest mantissa in [1, 2) and rounds nothing.

    What error remains is mostly a bias: a running sum drops every term below half its last place, and all terms
    are positive. A `compensated` sum splits both factors into a high part on a fixed grid and the rest. The high
    parts' dot product is exact, and the rest is too small for its bias to count. That takes three matrix products
    in place of one, all in the dtype. A format whose sums accumulate in another, as in 16 bits, skips it.

    Fails where NoFlo does.

    Args:
        compensated: Whether to take the compensated sum.
    Example:
        >>> coins = pcnum.Circuit.from_arrays([[[0.5, 0.5]]] * 200, [([range(200)], [[[1.0]]])])
        >>> round(coins([[0] * 200], pcnum.PowerOfTwo(), torch.float16).item(), 2)
        -138.63
    """

    compensated: bool = field(default=True, kw_only=True)

    @property
    def name(self) -> str:
        return super().name + ("" if self.compensated else "(compensated=False)")

    def rescale(self, values: Tensor, exponent: Tensor | int) -> BinaryScaled:
        largest = scale_of(values, 0, 1)
        fraction, power = torch.frexp(largest)
        return BinaryScaled(values / (largest / (2 * fraction)), exponent + (power - 1))

    def leaf(self, stored: Tensor) -> BinaryScaled:
        return self.rescale(stored, 0)

    def leaf_from_log(self, log_density: Tensor, dtype: torch.dtype) -> BinaryScaled:
        exponent = (scale_of(log_density, -math.inf, 0) / math.log(2)).floor()
        # The exponents are summed up the circuit and read in float64, which must still hold the sum exactly.
        if (exponent.abs().sum(0) > 2**50).any():
            raise ExponentOverflow(
                f"an input is so far from the leaves' means that {self.name}'s exponent cannot hold it; "
                "name no scheme, or take ExtendedRange()"
            )
        return self.rescale(round_to((log_density - exponent * math.log(2)).exp(), dtype), exponent.long())

    def concatenate(self, partitions: Sequence[BinaryScaled]) -> BinaryScaled:
        mantissas, powers, largest = _common_scale([(mantissa, power.double()) for mantissa, power in partitions])
        factors = (powers - largest).exp2().to(mantissas.dtype)
        return BinaryScaled((mantissas * factors[..., None]).flatten(2), largest.long())

    def product(self, children: Sequence[BinaryScaled]) -> BinaryScaled:
        return reduce(lambda a, b: self.rescale(a.mantissa * b.mantissa, a.exponent + b.exponent), children)

    def weighted_sum(self, weights: Tensor, value: BinaryScaled) -> BinaryScaled:
        p, w = value.mantissa, weights.mT
        if not self.compensated or limits_held(p).sums:
            return self.rescale(p @ w, value.exponent)
        # W p = W_high p_high + (W_low p_high + W p_low). In float32 the grids are 2**-11 for mantissas and 2**-12 for
        # weights, so every partial sum of the first product is a multiple of 2**-23 below 2, and exact.
        bits = round(-math.log2(2 * limits_held(p).unit_roundoff))
        p_high, w_high = _truncate(p, bits // 2), _truncate(w, bits - bits // 2)
        return self.rescale(p_high @ w_high + (p_high @ (w - w_high) + (p - p_high) @ w), value.exponent)

    def read(self, value: BinaryScaled) -> Tensor:
        return log(value.mantissa.double()) + value.exponent.double() * math.log(2)

    def read_exactly(self, value: BinaryScaled) -> Factors:
        return value.mantissa, value.exponent, None

    def encode(self, exact: Exact, dtype: torch.dtype) -> BinaryScaled:
        values, exponent = _relative(exact)
        return BinaryScaled(
            round_to(values, dtype), exponent.int() if exponent.abs().sum(0).max() < 2**30 else exponent.long()
        )


def _common_scale(partitions: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    """The stacked mantissas, each partition's scale (-inf if it is all 0), and the largest scale."""
    mantissas, scales = torch.stack([m for m, _ in partitions], 2), torch.cat([scale for _, scale in partitions], 2)
    scales = scales.masked_fill(mantissas.detach().amax(3) == 0, -math.inf)
    return mantissas, scales, scale_of(scales, -math.inf, 0)


def _truncate(values: Tensor, bits: int) -> Tensor:
    """Round down to a multiple of 2**-bits, as a constant to autograd."""
    return (values.detach() * 2.0**bits).floor_().mul_(2.0**-bits)


def _relative(exact: Exact) -> tuple[Tensor, Tensor]:
    """The true values divided by the power of two of each region's largest, and that power."""
    exponents = exact.exponent.double().masked_fill_(exact.fraction == 0, -math.inf)
    largest = scale_of(exponents, -math.inf, 0)
    return exponents.sub_(largest).exp2().mul_(exact.fraction), largest


SCHEMES = (Linear(), LogSumExp(), EdgeLogSumExp(), NoFlo(), PowerOfTwo())
"""The schemes that the probe compares, unless it is given others."""


def check_scheme(scheme: Scheme) -> Scheme:
    if not isinstance(scheme, Scheme):
        raise ValueError(f"a scheme is an instance of pcnum.Scheme, such as pcnum.NoFlo(), not {scheme!r}")
    return scheme
