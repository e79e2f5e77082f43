"""Who is timed, behind one interface, and the check that they all compute the same thing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.precision import unit_roundoff
from pcnum.arithmetic.queries import log_likelihood
from pcnum.arithmetic.schemes import LogSumExp, NoFlo, PowerOfTwo, Scheme, check_scheme
from pcnum.bench import cirkit_model
from pcnum.bench.workload import CATEGORIES, LEARNING_RATE, Workload
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.kernels import FAST_SCHEMES
from pcnum.referee.timing import timed
from pcnum.training.adam import Adam
from pcnum.training.fit import fit
from pcnum.training.steppers import choose_stepper

SCHEMES = (NoFlo(), LogSumExp(), PowerOfTwo())
PATHS = ("fast", "plain")
DEFAULT = "default"  # in the column of schemes, for a call that names none
Step = Callable[[np.ndarray], float]


class Disagreement(ValueError):
    """A contestant computes another likelihood, so its time would mean nothing.

    Example:
        >>> issubclass(pcnum.bench.Disagreement, ValueError)
        True
    """


@dataclass(eq=False)
class Contestant(ABC):
    """One way to train and evaluate a workload. It holds no weights until it is built.

    The scheme None is pcnum's default arithmetic, which only evaluates.
    """

    work: Workload
    name: str
    scheme: Scheme | None = field(default_factory=LogSumExp)

    def __str__(self) -> str:
        return f"{self.name} ({self.scheme_name}, C = {self.work.components})"

    @property
    def scheme_name(self) -> str:
        return DEFAULT if self.scheme is None else self.scheme.name

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why it cannot run here, if it cannot."""

    @abstractmethod
    def build(self) -> int:
        """Allocate the model, and return its number of parameters."""

    @abstractmethod
    def load(self, circuit: Circuit) -> None:
        """Copy the weights of `circuit`."""

    @abstractmethod
    def evaluate(self, x: np.ndarray) -> Tensor:
        """log p, from the raw images and the logits."""

    @abstractmethod
    def stepper(self, x: np.ndarray) -> Step:
        """A function that takes an Adam step on the given rows of `x` and returns the loss."""

    @abstractmethod
    def train(self, x: np.ndarray, batch_size: int) -> None:
        """What a user would run: an epoch on half of `x`, and validation on the rest."""


@dataclass(eq=False)
class Ours(Contestant):
    """pcnum, on the path `name`."""

    def obstacle(self) -> str | None:
        tiny = Workload((1, 2), self.work.components, self.work.device).circuit()
        try:
            choose_evaluator(tiny, self.scheme or PowerOfTwo(), torch.float32, self.name)
        except ValueError as error:
            return str(error)
        return None

    def build(self) -> int:
        self.circuit = self.work.circuit()
        return sum(tensor.numel() for tensor in self.circuit.parameters())

    def load(self, circuit: Circuit) -> None:
        self.circuit.load_state_dict(circuit.state_dict())

    @torch.no_grad()
    def evaluate(self, x: np.ndarray) -> Tensor:
        return log_likelihood(self.circuit, x, self.scheme, path=self.name)

    def stepper(self, x: np.ndarray) -> Step:
        assert self.scheme is not None
        evidence, adam = Evidence(self.circuit, x), Adam.start(self.circuit, LEARNING_RATE)
        stepper = choose_stepper(self.circuit, self.scheme, torch.float32, adam, self.name)
        stepper.reset()
        return lambda rows: stepper.step(evidence.codes(rows))

    def train(self, x: np.ndarray, batch_size: int) -> None:
        assert self.scheme is not None
        fit(self.circuit, x, self.scheme, LEARNING_RATE, batch_size, 1, validation=0.5, path=self.name, progress=False)


@dataclass(eq=False)
class Theirs(Contestant):
    """cirkit, which evaluates `block` images at once. Its log-sum-exp semiring is the scheme LogSumExp."""

    compiled: bool = False
    patched: bool = False
    block: int = 50

    def obstacle(self) -> str | None:
        return cirkit_model.absence()

    def build(self) -> int:
        self.model = cirkit_model.Cirkit(self.work, compiled=self.compiled)
        return self.model.parameters

    def load(self, circuit: Circuit) -> None:
        self.model.load(circuit)

    def evaluate(self, x: np.ndarray) -> Tensor:
        with self.model.normalised_once() if self.patched else nullcontext():
            return self.model.evaluate(x, self.block)

    def stepper(self, x: np.ndarray) -> Step:
        return lambda rows: self.model.step(x[rows])

    def train(self, x: np.ndarray, batch_size: int) -> None:
        half = len(x) // 2
        for start in range(0, half, batch_size):
            self.model.step(x[start : start + batch_size])
        self.model.evaluate(x[half:], batch_size)


def check_entries(schemes: Sequence[Scheme], paths: Sequence[str]) -> None:
    if not schemes or any(type(check_scheme(scheme)) not in FAST_SCHEMES for scheme in schemes):
        raise ValueError(f"schemes must be one or more of NoFlo(), LogSumExp() and PowerOfTwo(), not {schemes!r}")
    if not paths or not set(paths) <= set(PATHS):
        raise ValueError(f"paths must be one or both of {PATHS}, not {paths!r}")
    if len(set(schemes)) < len(schemes) or len(set(paths)) < len(paths):
        raise ValueError("a scheme or a path is given twice")


def label(contestant: Contestant) -> dict[str, Any]:
    """The columns that say who ran on what, or why not."""
    work, obstacle = contestant.work, contestant.obstacle()
    return {
        "contestant": contestant.name,
        "scheme": contestant.scheme_name,
        "components": work.components,
        "variables": work.tree.variables,
        "parameters": work.parameters,
        "status": f"not run: {obstacle}" if obstacle else "ok",
    }


def admit(contestants: Sequence[Contestant], x: np.ndarray) -> dict[Contestant, dict[str, Any]]:
    """Build those that can run, check them against float64 on `x`, and leave them all with the same weights.

    Returns their columns. `compile_s` covers building the model and its first evaluation.
    """
    work = contestants[0].work
    start, sharp = work.circuit(), _sharpen(work.circuit())
    truth = exact_log_p(sharp, x)
    admitted = {}
    for contestant in contestants:
        seconds, obstacle = timed(work.device, contestant.obstacle)  # which imports the kernels
        if obstacle:
            continue
        building, parameters = timed(work.device, contestant.build)
        if parameters != work.parameters:
            raise Disagreement(f"{contestant} has {parameters:,} parameters, not {work.parameters:,}")
        contestant.load(sharp)
        evaluating, log_p = timed(work.device, contestant.evaluate, x)
        admitted[contestant] = {"compile_s": seconds + building + evaluating, **agree(contestant, log_p, truth)}
        contestant.load(start)
    return admitted


@torch.no_grad()
def exact_log_p(circuit: Circuit, x: np.ndarray) -> Tensor:
    return log_likelihood(circuit, x, LogSumExp(), torch.float64, path="plain").cpu()


def agree(contestant: Contestant, log_p: Tensor, truth: Tensor) -> dict[str, float]:
    """The largest error in nats and its tolerance, or `Disagreement`.

    To first order, a leaf's softmax adds (categories + 8) u to the error of log p, and a region's softmax and dot
    product add (2 C + 8) u. The logarithms in one layer add up to about log p, and each is rounded up to four times.
    """
    work, tree = contestant.work, contestant.work.tree
    roundings = tree.variables * (CATEGORIES + 8) + sum(map(len, tree.layers)) * (2 * work.components + 8)
    tolerance = unit_roundoff(torch.float32) * (roundings + 4 * (len(tree.layers) + 1) * float(truth.abs().max()))
    error = float((log_p.cpu().double() - truth).abs().max())
    if not error <= tolerance:
        raise Disagreement(
            f"{contestant} does not give the same likelihood on the same weights: it is {error:.3g} nats from "
            f"float64, and float32's rounding explains at most {tolerance:.3g}"
        )
    return {"error": error, "tolerance": tolerance}


@torch.no_grad()
def _sharpen(circuit: Circuit) -> Circuit:
    """Give one input most of each sum's weight. Nearly even weights would average away a fault in the wiring."""
    for layer in circuit.layers:
        logits = layer.logits
        logits.add_((math.log(logits.shape[1]) + 3) * (logits == logits.amax(1, keepdim=True)))
    return circuit
