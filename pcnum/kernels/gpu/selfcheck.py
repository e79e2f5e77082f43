"""Whether the kernels work on a device: each against its plain twin, when a process first uses that device.

Triton compiles for whichever card and driver it finds, so no test elsewhere can vouch for the binary. A comparison
raises `Mismatch` where rounding cannot explain the difference.
"""

import copy
import math
import threading
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.plain import PlainEvaluator
from pcnum.arithmetic.precision import strict, unit_roundoff
from pcnum.arithmetic.schemes import LogSumExp, NoFlo, PowerOfTwo, Scheme
from pcnum.arithmetic.walk import Value, parts
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.structures import Tree
from pcnum.kernels.gpu.driver import GpuEvaluator, GpuStepper
from pcnum.kernels.step import BETA_1, BETA_2, EPSILON, Adam

SCHEMES = (LogSumExp(), NoFlo(), PowerOfTwo(), PowerOfTwo(compensated=False))
U = unit_roundoff(torch.float32)
_NEGLIGIBLE = 2.0**-80  # of the root's flow: the backward pass may lose less than this to underflow


_verdicts: dict[torch.device, str | None] = {}
_checking = threading.Lock()  # a process captures one graph at a time


class Mismatch(ArithmeticError):
    """A kernel and its twin disagree."""


def self_check(device: torch.device, width: int = 72, batch: int = 35) -> None:
    """Run every kernel in every scheme. The default sizes fill one tile and part of a second.

    All tables are `width` square, so that each kernel is compiled once.
    """
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), strict(device):
        generator = torch.Generator().manual_seed(0)
        logits = [2 * torch.rand(n, width, width, generator=generator, dtype=torch.float32) for n in (4, 2, 1)]
        logits[0][0, 0] = -math.inf  # a category of probability 0,
        logits[0][0, 1] -= 90 - math.log(width)  # one of subnormal probability, near e^-90,
        logits[1][0, 0] = -math.inf  # and weights of 0
        tree = Tree(4, (np.array([[0, -1, 1], [-1, 3, -1]]), np.array([[4, 2, 5]])))
        circuit = Circuit(tree, [(table.to(device), None) for table in logits])
        usual = torch.randint(2, width, (2, batch, 4), generator=generator, dtype=torch.int32)
        usual[:, -1, 1:3] = width  # marginalised
        extreme = usual[0].clone()
        extreme[:2, 0] = torch.arange(2)
        upstream = torch.rand(batch, width, generator=generator, dtype=torch.float64).to(device)
        for scheme in SCHEMES:
            compare_values(circuit, scheme, extreme)
            compare_flows(circuit, scheme, extreme, upstream)
            compare_steps(circuit, scheme, [usual[0], extreme, usual[1]])  # the last two are replays


def compare_values(circuit: Circuit, scheme: Scheme, codes: Tensor) -> None:
    """Feed the twin of each layer the kernels' own earlier values, so that only one layer's rounding can differ."""
    plain = PlainEvaluator(circuit, scheme, torch.float32)
    values = GpuEvaluator(circuit, scheme).values(codes)
    for number, ours in enumerate(values):
        theirs = plain.layer(number, values[:number]) if number else next(plain.values(codes))
        what = f"layer {number} in {scheme.name}"
        if _layout(ours) != _layout(theirs):
            raise Mismatch(f"{what} is not stored as on the plain path")
        # The products are the same, bit for bit. Each side then rounds n times in a sum, and takes an exponential
        # (2 ulp, or 4u), a division, a logarithm (4u of its size) and a sum of logarithms.
        terms = circuit.tables[number].logits.shape[1] if number else 0
        expected = scheme.read(theirs)
        allowed = 2 * U * (terms + 8 + 5 * expected.abs().nan_to_num(posinf=0))
        _require_close(what, scheme.read(ours), expected, allowed)


def compare_flows(circuit: Circuit, scheme: Scheme, codes: Tensor, upstream: Tensor) -> None:
    """The twin computes in float64. Flows are linear in `upstream`, so those of |upstream| bound the terms."""
    plain = PlainEvaluator(circuit, scheme, torch.float64)
    ours = GpuEvaluator(circuit, scheme).flows([(codes, upstream)])
    theirs, sizes = plain.flows([(codes, upstream)]), plain.flows([(codes, upstream.abs())])
    error, floor = flow_error(circuit, scheme, codes), _NEGLIGIBLE * upstream.abs().sum()
    for number, size in enumerate(sizes):
        what = f"the gradient of layer {number} in {scheme.name}"
        _require_close(what, ours[number], theirs[number], error * size + floor)


def compare_steps(circuit: Circuit, scheme: Scheme, batches: Sequence[Tensor]) -> None:
    """Step a copy of the circuit, and hold each step to the plain walk's loss and gradient from the same weights."""
    circuit = copy.deepcopy(circuit)
    adam = Adam.start(circuit, 0.05)
    stepper = GpuStepper(circuit, scheme, adam)
    stepper.reset()
    what = f"a training step in {scheme.name}"
    for codes in batches:
        before, old = copy.deepcopy(circuit), copy.deepcopy(adam)
        loss = stepper.step(codes)
        expected = -PlainEvaluator(before, scheme, torch.float32).root(codes).sum().item() / len(codes)
        error = 2 * flow_error(before, scheme, codes)  # either side has its own
        if not (loss == expected or abs(loss - expected) <= error * circuit.heads):
            raise Mismatch(f"{what} has the loss {loss}, and {expected} on the plain path")
        if not math.isfinite(loss):
            if adam.steps != old.steps or not all(map(torch.equal, _state(circuit, adam), _state(before, old))):
                raise Mismatch(f"{what} changed the weights, though its loss is {loss}")
            continue
        if adam.steps != old.steps + 1:
            raise Mismatch(f"{what} was not counted once")
        share = torch.full((len(codes), circuit.heads), 1 / len(codes), dtype=torch.float64, device=circuit.device)
        counts = PlainEvaluator(before, scheme, torch.float64).flows([(codes, share)])
        _compare_update(what, (before, old), (circuit, adam), counts, error)


def _compare_update(
    what: str, before: tuple[Circuit, Adam], after: tuple[Circuit, Adam], counts: list[Tensor], error: float
) -> None:
    """Adam's formulas in float64, from expected counts that the kernels know to the relative `error`.

    Adam divides by a gradient's size, and so turns rounding noise in a zero into a whole step. So the moments are
    compared with what the counts imply, and the logits with what the kernels' own moments imply.
    """
    (old_circuit, old), (circuit, adam) = before, after
    rate, gain = old.advance()
    for n, (table, start) in enumerate(zip(circuit.tables, old_circuit.tables, strict=True)):
        predicted = start.weights().detach() * counts[n].sum(1, keepdim=True)
        gradient, size = predicted - counts[n], predicted + counts[n]
        slack = error * size + _NEGLIGIBLE

        first = adam.first[n].double()
        target = BETA_1 * old.first[n].double() + (1 - BETA_1) * gradient
        allowed = (1 - BETA_1) * slack + 8 * U * old.first[n].abs()
        _require_close(f"{what}: the first moment of layer {n}", first, target, allowed)

        second = adam.second[n].double()
        target = BETA_2 * old.second[n].double() + (1 - BETA_2) * gradient**2
        allowed = (1 - BETA_2) * 2 * slack * (size + slack) + 8 * U * second + _NEGLIGIBLE
        _require_close(f"{what}: the second moment of layer {n}", second, target, allowed)

        move = rate * first / (gain * second.sqrt() + EPSILON)
        target = start.logits.detach() - move
        allowed = U * (8 * move.abs() + 2 * target.abs().nan_to_num(posinf=0)) + _NEGLIGIBLE
        _require_close(f"{what}: the logits of layer {n}", table.logits.detach(), target, allowed)


def flow_error(circuit: Circuit, scheme: Scheme, codes: Tensor) -> float:
    """A first-order bound on the relative error of a flow, and on the absolute error of log p, barring underflow.

    A region rounds once for each term of its softmax and of its sums up and down, and a few times for the logarithm
    that it holds. A flow is a ratio of two polynomials in those roundings, summed over the batch.
    """
    roundings = 0.0
    values = PlainEvaluator(circuit, scheme, torch.float64).values(codes)
    for table, value in zip(circuit.tables, values, strict=True):
        regions, inputs, outputs = table.logits.shape
        logarithms = scheme.read(value).abs().nan_to_num(posinf=0).amax(2).sum(0).max().item()
        roundings += regions * (2 * inputs + outputs + 16) + 6 * logarithms
    return U * (2 * roundings + len(codes))


def _layout(value: Value) -> list[object]:
    return [type(value), *((part.shape, part.dtype, part.device) for part in parts(value))]


def _state(circuit: Circuit, adam: Adam) -> list[Tensor]:
    return [*(table.logits for table in circuit.tables), *adam.first, *adam.second]


def _require_close(what: str, ours: Tensor, theirs: Tensor, allowed: Tensor) -> None:
    wrong = ~((ours == theirs) | ((ours - theirs).abs() <= allowed))
    if wrong.any():
        place = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(f"{what}: {ours[place].item()} at {list(place)}, and {theirs[place].item()} on the plain path")


def obstacle(device: torch.device) -> str | None:
    """Why the kernels must not be used on `device`, or None. The first call runs the self-check, and may warn."""
    device = resolve_device(device, device)
    if device not in _verdicts:
        with _checking:
            if device not in _verdicts:
                _verdicts[device] = reason = _try(device)
                if reason:
                    warnings.warn(f"{reason}. pcnum takes the plain path on {device}.", RuntimeWarning, stacklevel=2)
    return _verdicts[device]


def _try(device: torch.device) -> str | None:
    try:
        self_check(device)
    except Mismatch as error:
        return f"the GPU kernels failed their self-check in {error}"
    except Exception as error:  # Triton, its C compiler, ptxas and the driver share no narrower class
        return f"the GPU kernels could not be compiled or run ({type(error).__name__}: {error})"
    return None
