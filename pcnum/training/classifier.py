"""Training a classifier on cross-entropy, with dropout."""

import math
import zlib
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pcnum.arithmetic.plain import PlainEvaluator, block_size, read_root, walk_from_weights
from pcnum.arithmetic.schemes import NoFlo, Scheme
from pcnum.arithmetic.trusted import row_blocks
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import check_labels
from pcnum.circuit.limits import one_of, positive_number, share
from pcnum.io.files import StrPath
from pcnum.training.adam import Adam
from pcnum.training.diagnosis import NotFinite, find_cause
from pcnum.training.loop import train
from pcnum.training.plan import Plan
from pcnum.training.state import Optimiser
from pcnum.training.steppers import accumulate_gradients, training_weights
from pcnum.uncertainty.masks import MASKS, draw_mask

_SCHEME = NoFlo()


def fit_classifier(
    circuit: Circuit,
    x: Any,
    y: Any,
    *,
    p: float = 0.2,
    masks: str = "node",
    hide: float = 0.2,
    lr: float = 0.1,
    leaf_lr: float = 0.01,
    anneal: bool = True,
    batch_size: int = 200,
    epochs: int = 20,
    validation: float = 0.05,
    seed: int = 0,
    scheme: Scheme = _SCHEME,
    dtype: torch.dtype | None = None,
    observed: Any = None,
    device: str | torch.device | None = None,
    checkpoint: StrPath | None = None,
    progress: bool = True,
    source: str = "unspecified",
) -> pd.DataFrame:
    """Train the circuit in place with Adam, to minimise the cross-entropy of the labels `y`.

    The posterior is Bayes' rule on the heads, with equal priors. The circuit keeps the epoch with the fewest errors
    on the held-out inputs. A call that is refused changes nothing, and the warnings are those of `fit`.

    Args:
        circuit: A circuit with one head for each class, such as `rat_spn` makes.
        x: The inputs, as an array [inputs, variables], images, a data frame or a file.
        y: Each input's class, counted from 0.
        p: The share of the edges or product nodes below the root that a step drops, alike for its whole batch. A sum
            that would lose every input keeps them all.
        masks: Whether to drop each "edge" or each product "node".
        hide: The share of the inputs' values that a step marginalises.
        lr: The learning rate of the sums.
        leaf_lr: The learning rate of the leaves.
        anneal: Whether both rates fall to 0 along a cosine.
        batch_size: The number of inputs in a step.
        epochs: The number of passes over the inputs.
        validation: The share of the inputs that is held out. With 0, the circuit keeps the last epoch.
        seed: Decides which inputs are held out, the order of the rest, and what is dropped and hidden.
        scheme: The arithmetic of the walk.
        dtype: The format of the walk, by default that of the parameters.
        observed: A boolean mask, shaped like `x` or like one input. False marginalises a value.
        device: Where to train, by default where the circuit is. The circuit ends on the device where it began.
        checkpoint: A file that is written after every epoch. The same call resumes from it to the same result.
        progress: Whether to show a progress bar.
        source: A label for the data, which is copied into the history.

    Returns:
        The history, with one row for each epoch: `train_loss`, `validation_error` and `validation_loss`. `kept` marks
        the epoch whose weights the circuit has.

    Example:
        >>> circuit = pcnum.rat_spn(2, classes=2, depth=1, repetitions=1, leaves=2)
        >>> x = [[-1.0, -1.0], [1.0, 1.0]]
        >>> history = pcnum.fit_classifier(circuit, x, [0, 1], leaf_lr=0.1, validation=0, progress=False)
        >>> pcnum.posterior(circuit, x).mean.argmax(1).tolist()
        [0, 1]
    """
    plan = Plan(
        circuit,
        x,
        observed=observed,
        scheme=scheme,
        dtype=dtype,
        batch_size=batch_size,
        epochs=epochs,
        validation=validation,
        seed=seed,
        device=device,
        checkpoint=checkpoint,
        progress=progress,
        source=source,
    )
    labels = check_labels(y, len(plan.evidence), circuit.heads)
    if circuit.heads == 1:
        raise ValueError("a classifier has a head for each class, and this root has one output; see fit for a density")
    noise = _Noise(share("p", p), one_of("masks", masks, MASKS), share("hide", hide))
    lr, leaf_lr, anneal = positive_number("lr", lr), positive_number("leaf_lr", leaf_lr), bool(anneal)
    memory = 64 * sum(table.logits.numel() for table in circuit.tables)
    return train(plan, lambda: _CrossEntropy(plan, labels, noise, lr, leaf_lr, anneal), plan.epochs, memory)


@dataclass(frozen=True)
class _Noise:
    p: float
    masks: str
    hide: float

    def drop(self, weights: Tensor, rng: np.random.Generator) -> Tensor:
        kept = draw_mask(rng, self.masks, self.p, 1, weights.mT.shape)[0].mT.to(weights.device)
        emptied = ~(kept & (weights > 0)).any(1, keepdim=True)
        return weights * (kept | emptied)


class _CrossEntropy:
    """The `Objective` of a classifier."""

    path = "plain"
    criterion = "validation_error"

    def __init__(self, plan: Plan, classes: Tensor, noise: _Noise, lr: float, leaf_lr: float, anneal: bool) -> None:
        self.plan, self.classes, self.noise = plan, classes, noise
        self.lr, self.leaf_lr, self.anneal = lr, leaf_lr, anneal
        self.adam = Adam.start(plan.circuit, lr)
        self.optimiser: Optimiser = self.adam
        self.block = block_size(plan.circuit, plan.scheme)
        self.labels: dict[str, str] = {}
        schedule = f", annealed over {plan.epochs} epochs" if anneal else ""
        self.recipe: dict[str, Any] = {
            "optimiser": f"Adam on cross-entropy{schedule}",
            "lr": lr,
            "leaf_lr": leaf_lr,
            **asdict(noise),
            "labels": zlib.crc32(classes.numpy().data),
        }

    def start_epoch(self) -> None:
        pass

    def step(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        plan, adam = self.plan, self.adam
        loss, gradients = self._gradients(rows, rng)
        if not math.isfinite(loss):
            raise NotFinite("training", "under dropout, " + find_cause(plan, rows))
        fade = (1 + math.cos(math.pi * adam.steps / (plan.epochs * plan.steps_per_epoch))) / 2 if self.anneal else 1
        logits: list[Tensor] = [table.logits for table in plan.circuit.tables]
        for number, gradient in gradients.items():
            adam.update(logits, {number: gradient}, fade * (self.leaf_lr if number == 0 else self.lr))
        adam.advance()
        return loss

    def scores(self, train_loss: float, last_rows: np.ndarray) -> dict[str, float]:
        plan, rows = self.plan, self.plan.validation_rows
        error = loss = math.nan
        if len(rows):
            evaluator = PlainEvaluator(plan.circuit, plan.scheme, plan.dtype)
            blocks = [evaluator.root(plan.evidence.codes(block)) for block in row_blocks(rows, evaluator.block)]
            heads = torch.cat(blocks).cpu()
            if not heads.amax(1).isfinite().all():
                raise NotFinite("validation", find_cause(plan, rows))
            error = float((heads.argmax(1) != self.classes[rows]).double().mean())
            loss = float(cross_entropy(heads, self.classes[rows]))
        return {"train_loss": train_loss, "validation_error": error, "validation_loss": loss}

    @torch.enable_grad()
    def _gradients(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[float, dict[int, Tensor]]:
        """One batch's mean loss under fresh noise, and its gradient."""
        circuit, scheme, dtype = self.plan.circuit, self.plan.scheme, self.plan.dtype
        codes = self.plan.evidence.codes(rows)
        hidden = torch.from_numpy(rng.random(codes.shape, np.float32) < self.noise.hide)
        codes = codes.masked_fill(hidden, circuit.leaves.missing)
        classes = self.classes[rows].to(circuit.device)
        leaves, *inner, root = training_weights(circuit, scheme, dtype)
        weights = [leaves, *(self.noise.drop(table, rng) for table in inner), root]

        def block_loss(block: slice) -> Tensor:
            heads = read_root(scheme, walk_from_weights(circuit, scheme, dtype, weights, codes[block]))
            return cross_entropy(heads, classes[block], reduction="sum") / len(codes)

        blocks = [slice(start, start + self.block) for start in range(0, len(codes), self.block)]
        return accumulate_gradients(circuit, block_loss, blocks)
