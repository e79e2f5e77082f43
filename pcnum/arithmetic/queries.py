"""Likelihoods, marginals and conditionals, each as one operation of autograd in the logits and in real inputs."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import ExtendedRange, log_ratio, relative_logs
from pcnum.arithmetic.paths import Task, choose_evaluator, choose_kernel
from pcnum.arithmetic.plain import PlainEvaluator
from pcnum.arithmetic.precision import Precision, as_format, is_narrow, strict
from pcnum.arithmetic.schemes import PowerOfTwo, Scheme, check_scheme, refuse_nested_forward_mode
from pcnum.arithmetic.trusted import (
    FAR,
    Answer,
    ExtendedEvaluator,
    Tolerance,
    is_far,
    rounding_error,
    row_blocks,
    settle,
)
from pcnum.arithmetic.walk import Value, map_parts
from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import require_memory, whole_number

POWER_OF_TWO = PowerOfTwo()
_NO_GRADIENT = (
    "some given values have a log-likelihood below -1e9, where a conditional's gradient is a difference of slopes that "
    "float64 cannot resolve; standardise the inputs, or leave that one out"
)
_HEADROOM = 80  # bits by which a float64 gradient is scaled down, so that it can be divided by a subnormal weight
_TOO_FAR = (
    "an input has a log-likelihood below -1e9, where a second derivative is a difference of squared slopes that "
    "float64 cannot resolve; standardise the inputs, or leave that one out"
)
_TOO_SMALL = "a weight is below 1e-300, where a second derivative overflows float64; set such weights to 0"


def log_likelihood(
    circuit: Circuit,
    x: Any,
    scheme: Scheme | None = None,
    dtype: Any = torch.float32,
    observed: Any = None,
    *,
    device: str | torch.device | None = None,
    path: str = "auto",
    tf32: bool = False,
) -> Tensor:
    """The log-likelihood of each input, in nats.

    With no scheme, in float32 or float64, it is within 1e-4 nats or 1e-6 of its size for every input: a row that
    underflow or rounding could spoil is computed again in a safer way. A named scheme follows its own algorithm,
    failures included. The result is differentiable in the circuit's parameters, and in a real-valued `x`.

    Args:
        circuit: The circuit.
        x: An array or tensor [batch, variables], a batch of images, a data frame or a file.
        scheme: The arithmetic to study, such as `NoFlo()`, or None for the one to trust.
        dtype: The format to compute in: one of torch's four, or an emulated one, such as a `Float` or a `Precision`.
        observed: A boolean mask shaped like `x` or like one input. False marginalises a variable.
        device: Where to compute; by default where the circuit is.
        path: "plain" for the torch walk, "fast" for the kernels, or "auto" for the kernels where there are some.
        tf32: Let a GPU use TF32 in float32 matrix products, on the plain path. The tolerance no longer holds.

    Returns:
        Float64 [batch], or [batch, heads] for a root with several outputs. An input of probability 0 gives -inf,
        and adds nothing to a gradient.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]], [[0.5, 0.5]]], [([[0, 1]], [[[1.0]]])])
        >>> pcnum.log_likelihood(circuit, [[1, 0]]).exp().item()
        0.375
        >>> pcnum.log_likelihood(circuit, [[1, 0]], observed=[True, False]).exp().item()
        0.75
    """
    evidence = Evidence(circuit, x, observed)
    return Query(circuit.on(device), evidence, scheme, dtype, path, tf32).run(x).squeeze(1)


def conditional_log_likelihood(
    circuit: Circuit,
    x: Any,
    scheme: Scheme | None = None,
    *,
    given: Any,
    observed: Any = None,
    dtype: Any = torch.float32,
    device: str | torch.device | None = None,
    path: str = "auto",
    tf32: bool = False,
) -> Tensor:
    """The log-likelihood of the observed variables, given some others.

    With no scheme, the tolerance of `log_likelihood` holds for this difference itself, however unlikely the given
    values are.

    Args:
        circuit: The circuit.
        x: Its inputs, which hold the values of both sets of variables.
        scheme: As in `log_likelihood`.
        given: A boolean mask of the variables to condition on, shaped like `x` or like one input.
        observed: A mask of the variables to ask about; by default all the others.
        dtype, device, path, tf32: As in `log_likelihood`.

    Returns:
        Float64 [batch], or [batch, heads]. Given values of probability 0 raise a ValueError.

    Example:
        >>> coins = [[[0.9, 0.1], [0.1, 0.9]]] * 2
        >>> circuit = pcnum.Circuit.from_arrays(coins, [([[0, 1]], [[[0.5, 0.5]]])])
        >>> round(pcnum.conditional_log_likelihood(circuit, [[1, 1]], given=[True, False]).exp().item(), 4)
        0.82
    """
    evidence = Evidence(circuit, x, observed)
    condition = evidence.mask(given, "given")
    above = Evidence(circuit, evidence.x, None if evidence.observed is None else evidence.observed | condition)
    below, circuit, dtype = Evidence(circuit, evidence.x, condition), circuit.on(device), as_format(dtype)
    if scheme is None and dtype == torch.float32 and not circuit.leaves.tabulated:
        # Such leaves can have steep slopes, which must cancel before they are rounded to float32.
        circuit, dtype = with_logits(circuit, [table.logits.double() for table in circuit.tables]), torch.float64
        x = x if differentiable(x) is None else x.double()
    denominator = Query(circuit, below, scheme, dtype, path, tf32).run(x)
    impossible = (denominator == -math.inf).nonzero()
    if len(impossible):
        raise ValueError(
            f"the given values of x[{int(impossible[0, 0])}] have probability 0{f' in {scheme.name}' if scheme else ''}"
            ", so there is no conditional on them"
        )
    result = Query(circuit, above, scheme, dtype, path, tf32).run(x) - denominator
    if scheme is None and not (isinstance(dtype, Precision) or is_narrow(dtype)):
        sure = Tolerance().allows(2 * rounding_error(circuit, dtype), result) & (denominator.abs() < FAR)
        rows = np.flatnonzero((~sure & (result > -math.inf)).any(1).tolist())
        if len(rows):
            exact, rough = _exact_ratios(circuit, above, below, rows), result[rows]
            slopes = (rough - rough.detach()).masked_fill(rough == -math.inf, 0)  # 0, with the right derivatives
            result = result.index_put((torch.as_tensor(rows, device=result.device),), exact + slopes)
        if is_far(denominator).any():
            result = Undifferentiable.apply(result, _NO_GRADIENT)
    return result.squeeze(1)


@torch.no_grad()
def _exact_ratios(circuit: Circuit, above: Evidence, below: Evidence, rows: np.ndarray) -> Tensor:
    evaluator, ratios = ExtendedEvaluator(circuit), []
    with strict(circuit.device):
        for block in row_blocks(rows, evaluator.block):
            ratios.append(log_ratio(evaluator.heads(above.codes(block)), evaluator.heads(below.codes(block))))
    return torch.cat(ratios).detach()


@torch.no_grad()
def weighted_heads(
    circuit: Circuit,
    evidence: Evidence,
    log_weights: Tensor,
    scheme: Scheme | None,
    dtype: torch.dtype,
    path: str = "auto",
    tf32: bool = False,
) -> Tensor:
    """log p + `log_weights` [heads], less a constant for each input: what a posterior is the softmax of.

    With no scheme, each is within 1e-4 nats, however unlikely the input is.
    """
    query = Query(circuit, evidence, scheme, dtype, path, tf32)
    query.tolerance = Tolerance(share=0)
    joint = query.run() + log_weights
    rows = np.flatnonzero(is_far(joint).tolist())
    if scheme is None and len(rows):
        evaluator = ExtendedEvaluator(circuit)
        weights = evaluator.scheme.leaf_from_log(log_weights, torch.float64)
        with strict(circuit.device):
            for block in row_blocks(rows, evaluator.block):
                weighted = evaluator.scheme.product([evaluator.heads(evidence.codes(block)), weights])
                joint[block] = relative_logs(weighted)
    return joint


def layer_values(
    circuit: Circuit,
    x: Any,
    scheme: Scheme = POWER_OF_TWO,
    *,
    dtype: Any = torch.float32,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
) -> list[Value]:
    """What a scheme stores in every layer, without gradients.

    Args:
        circuit, x: As in `log_likelihood`.
        scheme: The scheme whose values to show. Its `read` turns one into logarithms.
        dtype, observed, device, path: As in `log_likelihood`.

    Returns:
        A value for each layer, leaves first: a tensor [regions, batch, components], or a named tuple of tensors.
        An emulated format's numbers are given in float64. If it is wider than that, only `read` can use them.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]], [[0.5, 0.5]]], [([[0, 1]], [[[1.0]]])])
        >>> [value.flatten().tolist() for value in pcnum.layer_values(circuit, [[1, 0]], pcnum.Linear())]
        [[0.75, 0.5], [0.375]]
    """
    evidence = Evidence(circuit, x, observed)
    evidence.require_inputs()
    circuit, scheme, dtype = circuit.on(device), check_scheme(scheme), as_format(dtype)
    # Every layer is kept, and the one being made needs a few more tensors like its own, or one over its edges.
    sizes = [table.logits[:, 0].numel() for table in circuit.tables]
    edges = max((layer.logits if scheme.per_edge else layer.logits[..., 0]).numel() for layer in circuit.layers)
    size = len(evidence) * getattr(dtype, "itemsize", 32) * (sum(sizes) + 3 * max(edges, *sizes))
    require_memory(size, f"keeping every layer's values for {len(evidence):,} inputs", circuit.device)
    with torch.no_grad(), strict(circuit.device):
        values = list(choose_evaluator(circuit, scheme, dtype, path).values(evidence.codes()))
    if not isinstance(dtype, Precision) or dtype.is_wide:
        return values
    return [map_parts(lambda part: part.double() if part.is_floating_point() else part, value) for value in values]


def bits_per_dimension(log_p: Any, variables: int) -> float:
    """The mean of -log2 p, divided by the number of variables.

    Args:
        log_p: Log-likelihoods in nats, from `log_likelihood` or from either reference.
        variables: The number of variables in one input.

    Returns:
        The bits per dimension. Less is better.

    Example:
        >>> round(pcnum.bits_per_dimension(np.log([0.25, 0.25]), variables=2), 6)
        1.0
    """
    values = as_numpy(np.array(log_p, np.float64) if isinstance(log_p, list) else log_p, "log_p")
    if not values.size:
        raise ValueError("log_p is empty, so it has no mean")
    return -float(np.mean(values, dtype=np.float64)) / (whole_number("variables", variables) * math.log(2))


@dataclass
class Query:
    """One evaluation. Without a `scheme` it is the default's, within `tolerance`."""

    circuit: Circuit
    evidence: Evidence
    scheme: Scheme | None
    dtype: Any
    path: str = "auto"
    tf32: bool = False
    tolerance: Tolerance = Tolerance()
    answers: Sequence[Answer] = ()  # once it has run, the rows that each evaluator answered for
    far: bool = False  # whether the default met a row that is far out
    shortcut: bool = False  # and whether it took a shortcut, which has no gradient

    def __post_init__(self) -> None:
        self.dtype = as_format(self.dtype)
        if self.scheme is None and isinstance(self.dtype, Precision):
            self.scheme = ExtendedRange()  # which loses nothing to underflow
        if self.scheme is not None:
            check_scheme(self.scheme)
        if self.tf32 and self.path == "fast":
            raise ValueError("the fast path never uses TF32; leave out either tf32=True or path='fast'")
        if self.tf32 and self.path == "auto":
            self.path = "plain"

    def run(self, x: Any = None) -> Tensor:
        """Float64 [batch, heads]. If `x`, which the evidence was read from, is a tensor, it gets a gradient."""
        refuse_nested_forward_mode()
        inputs = None if self.circuit.leaves.all_discrete else differentiable(x)
        tensors = [inputs, *(table.logits for table in self.circuit.tables)]
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
            self.evidence = copy.deepcopy(self.evidence)  # the caller may change its arrays before the backward pass
        return _LogLikelihood.apply(self, *tensors)

    def values(self, logits: Sequence[Tensor]) -> Tensor:
        circuit, evidence = with_logits(self.circuit, logits), self.evidence
        if self.scheme is None:
            kernel = choose_kernel(Task.DEFAULT_QUERY, circuit, None, self.dtype, self.path, optional=True)
            if kernel:
                self.shortcut, self.path = True, "plain"
            return self._settle(circuit, kernel(circuit, evidence) if kernel else None)
        make = partial(choose_evaluator, scheme=self.scheme, dtype=self.dtype, path=self.path)
        evaluator = make(circuit)
        log_p = torch.empty(len(evidence), circuit.heads, dtype=torch.float64, device=circuit.device)
        for rows in evidence.slices(evaluator.block):
            log_p[rows] = evaluator.root(evidence.codes(rows))
        self.answers = [Answer(self.dtype, make, range(len(evidence)))]
        return log_p

    def _settle(self, circuit: Circuit, shortcut: tuple[Tensor, Tensor] | None) -> Tensor:
        first = partial(choose_evaluator, scheme=PowerOfTwo(), dtype=self.dtype, path=self.path)
        if self.path == "fast":
            first(circuit)  # which refuses if there is no kernel, even if the ladder would pass over it
        log_p, self.answers = settle(
            circuit, self.evidence.codes, len(self.evidence), self.dtype, first, self.tolerance, shortcut
        )
        self.far = bool(is_far(log_p).any())
        return log_p

    def gradients(self, upstream: Tensor, x: Tensor | None, logits: Sequence[Tensor]) -> list[Tensor | None]:
        """In `x` if it is given, then in each table's logits. Each block is evaluated again, in bounded memory."""
        circuit = with_logits(self.circuit, logits)
        if self.shortcut:
            self._settle(circuit, None)
        slopes = None if x is None else x.new_zeros(len(x), circuit.variables)
        totals: list[Tensor | None] = [None if len(upstream) else torch.zeros_like(table) for table in logits]
        for answer in self.answers:
            evaluator, rows = answer.for_gradients(circuit), np.array(answer.rows, np.int64)
            for group, unit in [(rows, 1.0)] if self.scheme else by_size(rows, upstream, answer.dtype):
                flows = evaluator.flows(self._blocks(group, evaluator.block, upstream, unit, slopes))
                for number, (table, flow) in enumerate(zip(circuit.tables, flows, strict=True)):
                    gradient, total = table.gradient(flow if unit == 1 else flow.double().mul_(unit)), totals[number]
                    totals[number] = gradient if total is None else total.add_(gradient)
        return [None if x is None or slopes is None else slopes.view(x.shape), *totals]

    def _blocks(self, rows: np.ndarray, size: int, upstream: Tensor, unit: float, slopes: Tensor | None) -> Any:
        """What `Evaluator.flows` takes. It leaves each block's gradient in the codes, which goes into `slopes`."""
        for block in row_blocks(rows, size):
            codes = self.evidence.codes(block)
            if slopes is not None:
                codes.requires_grad_()
            yield codes, upstream[block] / unit
            if slopes is not None and codes.grad is not None:
                slopes[block] = (codes.grad * unit).to(slopes)

    def traced(self, x: Tensor | None, logits: Sequence[Tensor]) -> Tensor:
        """The same values from the plain walk, all under autograd, which can differentiate them any number of times."""
        if isinstance(self.dtype, Precision):
            raise ValueError("an emulated format has first derivatives by backward() alone, and none by torch.func")
        circuit = with_logits(self.circuit, logits)
        evaluator = PlainEvaluator(circuit, self.scheme, self.dtype) if self.scheme else ExtendedEvaluator(circuit)
        weights = [table.weights() for table in circuit.tables]
        roots = [weights[0].new_zeros(0, circuit.heads)]
        for rows in self.evidence.slices(evaluator.block):
            codes = self.evidence.codes(rows).to(circuit.device)
            if x is not None:
                codes = x[rows].reshape(codes.shape).to(codes).masked_fill(codes.isnan(), math.nan)
            roots.append(evaluator.traced_root(weights, codes))
        return torch.cat(roots)

    def pullback(self, upstream: Tensor, x: Tensor | None, logits: Sequence[Tensor], tiny: bool) -> list[Tensor | None]:
        """`gradients`, which can be differentiated again. `tiny` is what `has_tiny_weights` says."""
        unit = 2.0**_HEADROOM if tiny else 1.0
        if x is None:
            _, pull = torch.func.vjp(lambda tables: self.traced(None, tables), list(logits))[:2]
            return [None, *(gradient * unit for gradient in pull(upstream / unit)[0])]
        _, pull = torch.func.vjp(self.traced, x, list(logits))[:2]
        slopes, gradients = pull(upstream / unit)
        return [gradient * unit for gradient in (slopes, *gradients)]

    def has_tiny_weights(self, logits: Sequence[Tensor]) -> bool:
        """Whether the default has a weight whose reciprocal, and so the gradient in it, could overflow float64."""
        weights = (table.weights() for table in with_logits(self.circuit, logits).tables)
        return self.scheme is None and any(((table > 0) & (table < 1e-300)).any() for table in weights)


class _LogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(query: Query, x: Tensor | None, *logits: Tensor) -> Tensor:
        with strict(query.circuit.device, tf32=query.tf32):
            return query.values(logits)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.query, x, *logits = inputs
        # The evidence has its own copy of x, so the caller may change an x that needs no gradient.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, *logits)
        ctx.save_for_forward(x, *logits)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, (x, *logits) = ctx.query, ctx.saved_tensors  # which raises if they have changed since
        with strict(query.circuit.device, tf32=query.tf32):
            if not torch.is_grad_enabled():
                return None, *query.gradients(upstream, x, logits)
            tiny = query.has_tiny_weights(logits)
            gradients = query.pullback(upstream, x, logits, tiny)
        if query.far or tiny:
            reason = _TOO_FAR if query.far else _TOO_SMALL
            gradients = [None if part is None else Undifferentiable.apply(part, reason) for part in gradients]
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        """The gradient is linear in `upstream`, so its own gradient there is the forward derivative."""
        query, (x, *logits) = ctx.query, ctx.saved_tensors

        def slope(upstream: Tensor) -> Any:
            pairs = zip(query.pullback(upstream, x, logits, query.has_tiny_weights(logits)), tangents, strict=True)
            return sum((g * t).sum().double() for g, t in pairs if g is not None and t is not None)

        with strict(query.circuit.device, tf32=query.tf32):
            zeros = logits[0].new_zeros(len(query.evidence), query.circuit.heads, dtype=torch.float64)
            return torch.func.grad(slope)(zeros)

    @staticmethod
    def vmap(*_: Any) -> NoReturn:
        raise ValueError("torch.func.vmap cannot map over a circuit's weights or inputs; pass a batch, or use jacrev")


class Undifferentiable(torch.autograd.Function):
    """A tensor whose derivative raises a ValueError with the given reason."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, reason: str) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.reason = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise ValueError(ctx.reason)

    jvp = backward


def differentiable(x: Any) -> Tensor | None:
    """`x`, if it is a tensor that a gradient can reach."""
    if isinstance(x, list | tuple) and _holds_tracked_tensor(x):
        raise ValueError("x is a list of tensors, which a gradient cannot reach; join them with torch.stack")
    if isinstance(x, Tensor) and x.is_floating_point() and not torch.masked.is_masked_tensor(x):
        return x
    return None


def _holds_tracked_tensor(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(_holds_tracked_tensor, x))
    return isinstance(x, Tensor) and (x.requires_grad or torch.autograd.forward_ad.unpack_dual(x).tangent is not None)


def by_size(rows: np.ndarray, upstream: Tensor, dtype: torch.dtype) -> Iterator[tuple[np.ndarray, float]]:
    """Groups of rows with a similar `upstream`, and a power of two to divide it by that keeps the flows in range."""
    sizes = upstream[rows].nan_to_num(0, 0, 0).abs().amax(1).cpu().numpy()
    while len(rows):
        power = math.frexp(sizes.max())[1] - 1
        # A row whose slope is below `span` of the largest would be lost beside it, so it waits for a later group. In
        # float32 a slope near 1 stays as it is, and keeps the bits of the named scheme.
        if dtype == torch.float64:
            unit, span = math.ldexp(1, min(power + _HEADROOM, 1023)), 2.0**-512
        else:
            unit, span = math.ldexp(1, power) if abs(power) > 16 else 1.0, 2.0**-32
        later = (sizes > 0) & (sizes < span * sizes.max())
        yield rows[~later], unit
        rows, sizes = rows[later], sizes[later]


def with_logits(circuit: Circuit, logits: Sequence[Tensor]) -> Circuit:
    """The circuit, or a twin that holds `logits`. They differ under torch.func, which lends a module other tensors."""
    if all(table.logits is given for table, given in zip(circuit.tables, logits, strict=True)):
        return circuit
    tables = zip(circuit.tables, logits, strict=True)
    return copy.deepcopy(circuit, {id(table): table.holding(given, table.correction) for table, given in tables})
