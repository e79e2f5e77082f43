"""Who trains and evaluates a workload, the check that all compute the same thing, and what is measured of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

import pcnum
from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.precision import strict, unit_roundoff
from pcnum.arithmetic.queries import log_likelihood
from pcnum.bench.turns import Case, Disagreement, Row, call_fresh, held_mb, peak_mb, rise_in_memory, take_turns
from pcnum.bench.workload import CATEGORIES, LEARNING_RATE, Workload
from pcnum.circuit.evidence import Evidence
from pcnum.kernels.step import Adam
from pcnum.referee.timing import timed
from pcnum.training.fit import fit
from pcnum.training.steppers import choose_stepper

DEFAULT = "default"  # in the column of schemes, for a call that names none
CHECKED_IMAGES = 50
Step = Callable[[np.ndarray], float]


@dataclass(eq=False)
class Contestant(ABC):
    """One way to train and evaluate a workload. It holds no weights until it is built.

    The scheme None is pcnum's default arithmetic, which only evaluates.
    """

    work: Workload
    name: str
    scheme: pcnum.Scheme | None = field(default_factory=pcnum.LogSumExp)

    def __str__(self) -> str:
        return "{contestant} ({scheme}, C = {components})".format_map(self.label())

    def label(self) -> Row:
        """The columns that say who ran on what, or why not."""
        obstacle = self.obstacle()
        return {
            "contestant": self.name,
            "scheme": DEFAULT if self.scheme is None else self.scheme.name,
            "components": self.work.components,
            "variables": self.work.tree.variables,
            "parameters": self.work.parameters,
            "status": f"not run: {obstacle}" if obstacle else "ok",
        }

    def tune(self, x: np.ndarray) -> Row:
        """Choose the settings that evaluate `x` fastest, if there are any, and return their columns."""
        return {}

    @abstractmethod
    def obstacle(self) -> str | None:
        """Import what it needs, and say why it cannot run here, if it cannot."""

    @abstractmethod
    def build(self) -> int:
        """Allocate the model, and return its number of parameters."""

    @abstractmethod
    def load(self, circuit: pcnum.Circuit) -> None:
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


class Ours(Contestant):
    """pcnum, on the path `name`."""

    def obstacle(self) -> str | None:
        tiny = Workload((1, 2), self.work.components, self.work.device).circuit()
        try:
            choose_evaluator(tiny, self.scheme or pcnum.PowerOfTwo(), torch.float32, self.name)
        except ValueError as error:
            return str(error)
        return None

    def build(self) -> int:
        self.circuit = self.work.circuit()
        return sum(tensor.numel() for tensor in self.circuit.parameters())

    def load(self, circuit: pcnum.Circuit) -> None:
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


@torch.no_grad()
def time_steps(
    contestants: Sequence[Contestant], images: int, batch_size: int, *, warmup: int, repeats: int, steps: int
) -> list[Row]:
    """Time `repeats` turns of `steps` Adam steps, after a first call and `warmup` more steps.

    All start from the same weights and draw the same batches from `images` images, so they meet the same subnormals.
    `bpd` is the loss on the last batch, and shows that they have learnt the same.
    """
    work, generator = contestants[0].work, np.random.default_rng(0)
    x = work.images(images)
    batches = [generator.choice(images, batch_size, replace=False) for _ in range(1 + warmup + repeats * steps)]
    truth = _truth(work.circuit(), x[batches[0]]).mean()

    def losses(contestant: Contestant) -> Iterator[float]:
        yield from map(contestant.stepper(x), batches)  # a generator, so that the first call includes the preparation

    def check(contestant: Contestant, loss: float) -> None:
        _agree(contestant, truth.new_tensor(-loss), truth)

    def learnt(contestant: Contestant, loss: float) -> Row:
        if not math.isfinite(loss):  # such a step skips its update, and would look fast
            raise Disagreement(f"the loss of {contestant} became {loss} while it was timed")
        return {"bpd": pcnum.bits_per_dimension(-loss, work.tree.variables)}

    cases = []
    for contestant, row in _admit(contestants, x[batches[0]]):
        row |= {"task": "step", "images": images, "batch": batch_size}
        cases.append(Case(row, losses(contestant).__next__, partial(check, contestant), partial(learnt, contestant)))
    return take_turns(work.device, cases, repeats, calls=steps, warmup=warmup)


def time_evaluations(contestants: Sequence[Contestant], images: int, *, repeats: int) -> list[Row]:
    """Time `repeats` evaluations of `images` images, each from the logits and the raw images, after a first call."""
    work = contestants[0].work
    x = work.images(images)
    truth = _truth(work.circuit(), x[-CHECKED_IMAGES:])

    def check(contestant: Contestant, log_p: Tensor) -> None:
        _agree(contestant, log_p[-CHECKED_IMAGES:], truth)

    def score(log_p: Tensor) -> Row:
        return {"bpd": pcnum.bits_per_dimension(log_p, work.tree.variables)}

    cases = []
    for contestant, row in _admit(contestants, x[:CHECKED_IMAGES]):
        row |= {"task": "evaluate", "images": images}
        if row["status"] == "ok":
            row |= contestant.tune(x)
        cases.append(Case(row, partial(contestant.evaluate, x), partial(check, contestant), score))
    return take_turns(work.device, cases, repeats)


def run_fresh(job: Callable[..., Row], contestant: Contestant, size: int) -> Row:
    """The contestant's row for one of the two jobs below, which a new process runs on an unbuilt copy of it."""
    row = contestant.label()
    if row["status"] == "ok":
        row |= {"samples": 1, **call_fresh(contestant.work.device, job, replace(contestant), size)}
    return row


def training_memory(contestant: Contestant, batch_size: int) -> Row:
    """The process's peak over three steps and a validation, and what it held after its imports."""
    device, x = contestant.work.device, contestant.work.images(6 * batch_size)
    contestant.obstacle()
    baseline = held_mb(device)
    contestant.build()
    contestant.train(x, batch_size)
    return {"unit": "MB", "value": peak_mb(device), "baseline_mb": baseline}


def evaluation_memory(contestant: Contestant, images: int) -> Row:
    """How far evaluation takes the process above what it held with the kernels, the circuit and the images loaded."""
    work = contestant.work
    x, tiny = work.images(images), replace(contestant, work=replace(work, shape=(1, 2)))
    tiny.build()
    tiny.evaluate(x[:1].reshape(1, -1)[:, :2])
    contestant.build()
    return rise_in_memory(work.device, lambda: contestant.evaluate(x))


def _admit(contestants: Sequence[Contestant], x: np.ndarray) -> list[tuple[Contestant, Row]]:
    """Build those that can run, check them against float64 on `x`, and leave them all with the same weights.

    Each comes back with its row, whose `compile_s` covers the imports, building the model and its first evaluation.
    """
    work, admitted = contestants[0].work, []
    start, sharp = work.circuit(), work.circuit()
    for layer in sharp.layers:  # One input gets most of each sum's weight. Even weights would hide a wrong wiring.
        logits = layer.logits.detach()
        logits += (math.log(logits.shape[1]) + 3) * (logits == logits.amax(1, keepdim=True))
    truth = _truth(sharp, x)
    for contestant in contestants:
        importing, row = timed(work.device, contestant.label)
        if row["status"] == "ok":
            building, parameters = timed(work.device, contestant.build)
            if parameters != work.parameters:
                raise Disagreement(f"{contestant} has {parameters:,} parameters, not {work.parameters:,}")
            contestant.load(sharp)
            with strict(work.device):
                evaluating, log_p = timed(work.device, contestant.evaluate, x)
            row |= {"compile_s": importing + building + evaluating, **_agree(contestant, log_p, truth)}
            contestant.load(start)
        admitted.append((contestant, row))
    return admitted


@torch.no_grad()
def _truth(circuit: pcnum.Circuit, x: np.ndarray) -> Tensor:
    return log_likelihood(circuit, x, pcnum.LogSumExp(), torch.float64, path="plain").cpu()


def _agree(contestant: Contestant, log_p: Tensor, truth: Tensor) -> Row:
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
