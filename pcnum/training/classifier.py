"""Training a classifier on cross-entropy, with dropout."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pcnum.arithmetic.extended import ExtendedRange, far_leaves, relative_logs
from pcnum.arithmetic.paths import Task, check_path, choose_kernel
from pcnum.arithmetic.plain import block_size, leaf_values, read_root
from pcnum.arithmetic.precision import as_dtype
from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.trusted import UNCOMPENSATED, Rung, climb, watched_root
from pcnum.arithmetic.walk import Value, walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import check_labels
from pcnum.circuit.files import StrPath
from pcnum.circuit.hardware import torch_threads
from pcnum.circuit.limits import block_rows, one_of, positive_number, share
from pcnum.kernels.step import Adam, KeyedMask, StepMasks
from pcnum.training.diagnosis import NotFinite, find_cause
from pcnum.training.loop import Optimiser, train
from pcnum.training.plan import Plan
from pcnum.training.steppers import Gradients, keep_normalised, training_weights
from pcnum.uncertainty.masks import MASKS, draw_mask

_REDRAWS = 100  # after which a region that has lost every product keeps them all
_MULTIPLIER = 1_664_525  # of the linear congruential generator that gives an input its next odd key


def fit_classifier(
    circuit: Circuit,
    x: Any,
    y: Any,
    *,
    p: float = 0.2,
    masks: str = "node",
    shared: bool = True,
    hide: float = 0.2,
    leaf_dropout: float = 0.0,
    lr: float = 0.1,
    leaf_lr: float = 0.01,
    anneal: bool = True,
    batch_size: int = 200,
    epochs: int = 20,
    validation: float = 0.05,
    seed: int = 0,
    scheme: Scheme | None = None,
    dtype: torch.dtype | None = None,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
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
        p: The share of the edges or product nodes below the root that a step drops.
        masks: Whether to drop each "edge" or each product "node".
        shared: Whether the whole batch gets one mask, under which a sum that would lose every input keeps them all.
            With False, each input gets its own mask on the nodes, which is drawn again if a region loses them all.
        hide: The share of the inputs' values that a step marginalises.
        leaf_dropout: The chance that a step marginalises one variable in one leaf component, for one input.
        lr: The learning rate of the sums.
        leaf_lr: The learning rate of the leaves.
        anneal: Whether both rates fall to 0 along a cosine.
        batch_size: The number of inputs in a step.
        epochs: The number of passes over the inputs.
        validation: The share of the inputs that is held out. With 0, the circuit keeps the last epoch.
        seed: Decides which inputs are held out, the order of the rest, and what is dropped and hidden.
        scheme: As in `fit`.
        dtype: The format of the walk, by default that of the parameters.
        observed: A boolean mask, shaped like `x` or like one input. False marginalises a value.
        device: Where to train, by default where the circuit is. The circuit ends on the device where it began.
        path: "plain", "fast", or "auto" for the kernels where they exist. They serve a RAT-SPN in float32 on the CPU,
            by default and under `NoFlo` or `ExtendedRange`. They leave to the plain path any input that underflow
            could change.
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
    as_dtype(plan.dtype)  # its masked walk takes no emulated format
    labels = check_labels(y, len(plan.evidence), circuit.heads)
    if circuit.heads == 1:
        raise ValueError("a classifier has a head for each class, and this root has one output; see fit for a density")
    noise = Noise(p, masks, hide, shared, leaf_dropout)
    lr, leaf_lr, anneal = positive_number("lr", lr), positive_number("leaf_lr", leaf_lr), bool(anneal)
    check_path(path)
    memory = 64 * sum(table.logits.numel() for table in circuit.tables)
    return train(plan, lambda: CrossEntropy(plan, labels, noise, lr, leaf_lr, anneal, path), plan.epochs, memory)


class CrossEntropy:
    """The `Objective` of a classifier."""

    criterion = "validation_error"

    def __init__(
        self, plan: Plan, classes: Tensor, noise: "Noise", lr: float, leaf_lr: float, anneal: bool, path: str
    ) -> None:
        self.plan, self.classes, self.noise = plan, classes, noise
        self.lr, self.leaf_lr, self.anneal = lr, leaf_lr, anneal
        self.adam = Adam.start(plan.circuit, lr)
        self.optimiser: Optimiser = self.adam
        self.block = block_size(plan.circuit, plan.scheme or UNCOMPENSATED)
        if noise.leaf_dropout:  # whose factors are kept apart
            leaves = plan.circuit.leaves
            self.block = min(self.block, block_rows(leaves.scopes.numel() * leaves.logits.shape[2], plan.device))
        kernel = choose_kernel(Task.CLASSIFIER_STEP, plan.circuit, plan.scheme, plan.dtype, path)
        self.kernel: Any = kernel(plan.circuit, min(plan.batch_size, len(plan.train_rows))) if kernel else None
        self.labels = {"path": "plain" if self.kernel is None else "fast"}
        schedule = f", annealed over {plan.epochs} epochs" if anneal else ""
        self.recipe: dict[str, Any] = {
            "optimiser": f"Adam on cross-entropy{schedule}",
            "lr": lr,
            "leaf_lr": leaf_lr,
            **vars(noise),
            "labels": zlib.crc32(classes.numpy().data),
        }

    def start_epoch(self) -> None:
        pass

    def step(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        with torch.no_grad(), torch_threads(torch.get_num_threads() if self.kernel is None else 1):
            return self._step(rows, rng)

    def _step(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        plan, adam = self.plan, self.adam
        codes, masks = self.noise.draw(plan.circuit, plan.evidence.codes(rows), rng)
        loss, gradients = self.gradients(codes, self.classes[rows], masks)
        if not math.isfinite(loss):
            raise NotFinite("training", "under dropout, " + find_cause(plan, rows))
        fade = (1 + math.cos(math.pi * adam.steps / (plan.epochs * plan.steps_per_epoch))) / 2 if self.anneal else 1
        logits: list[Tensor] = [table.logits for table in plan.circuit.tables]
        for number, gradient in gradients.items():
            lr = fade * (self.leaf_lr if number == 0 else self.lr)
            if self.kernel is None:
                adam.update(logits, {number: gradient}, lr)
            else:
                self.kernel.update(adam, number, gradient, lr)
        adam.advance()
        keep_normalised(plan.circuit)
        return loss

    def scores(self, train_loss: float, last_rows: np.ndarray) -> dict[str, float]:
        plan, rows = self.plan, self.plan.validation_rows
        error = loss = math.nan
        if len(rows):
            heads = plan.log_p(rows, "plain")  # only a step has kernels
            if not heads.amax(1).isfinite().all():
                raise NotFinite("validation", find_cause(plan, rows))
            error = float((heads.argmax(1) != self.classes[rows]).double().mean())
            loss = float(cross_entropy(heads, self.classes[rows]))
        return {"train_loss": train_loss, "validation_error": error, "validation_loss": loss}

    def gradients(self, codes: Tensor, classes: Tensor, masks: StepMasks) -> tuple[float, dict[int, Tensor]]:
        """One batch's mean loss, and its gradient in each table that is not frozen."""
        circuit, scheme, total = self.plan.circuit, self.plan.scheme, Gradients(self.plan.circuit)

        def by_kernel(rows: np.ndarray) -> np.ndarray:
            total.loss, found, in_doubt = self.kernel.gradients(codes, classes, masks)
            total.tables = {number: found[number] for number in total.trained}
            return ~np.isin(rows, in_doubt)

        @torch.enable_grad()
        def plain(scheme: Scheme, dtype: torch.dtype, *, watch: bool = False) -> Rung:
            masked = MaskedWalk(circuit, scheme, dtype, masks, watch=watch)

            @torch.enable_grad()
            def answer(rows: np.ndarray) -> np.ndarray:
                with torch_threads(self.kernel.threads if self.kernel else torch.get_num_threads()):
                    places = torch.from_numpy(rows)
                    heads = masked.heads(codes, places).cpu()
                    ruled_out = ~heads.gather(1, classes[rows, None])[:, 0].isfinite()
                    if self.plan.scheme is None and not watch and ruled_out.any():
                        # Among true zeros, a mask can drop an input's only way to its class. That input drops nothing.
                        whole = MaskedWalk(circuit, scheme, dtype, StepMasks({}, {}, None))
                        heads = heads.index_put((ruled_out,), whole.heads(codes, places[ruled_out]).cpu())
                    sure = ~heads.isnan().any(1) | (not watch)
                    if sure.any():
                        total.add(cross_entropy(heads[sure], classes[rows][sure], reduction="sum") / len(codes))
                return sure.numpy()

            return Rung(self.block, answer)

        def scaled(dtype: torch.dtype) -> Rung:
            return plain(scheme, dtype) if scheme else plain(UNCOMPENSATED, dtype, watch=True)

        kernel = Rung(len(codes), by_kernel) if self.kernel else None
        climb(len(codes), self.plan.dtype, scaled, partial(plain, ExtendedRange()), kernel)
        return total.loss, total.tables


class Noise:
    """The options of `fit_classifier` that have these names."""

    def __init__(self, p: float, masks: str, hide: float, shared: bool, leaf_dropout: float) -> None:
        self.p, self.masks, self.hide = share("p", p), one_of("masks", masks, MASKS), share("hide", hide)
        self.shared, self.leaf_dropout = bool(shared), share("leaf_dropout", leaf_dropout)
        if not self.shared and masks == "edge":
            raise ValueError("a mask for each input (shared=False) drops products, so it needs masks='node'")

    def draw(self, circuit: Circuit, codes: Tensor, rng: np.random.Generator) -> tuple[Tensor, StepMasks]:
        """The codes with some values hidden, and fresh masks."""

        def keys(*shape: int) -> Tensor:
            return torch.from_numpy(rng.integers(-(2**31), 2**31, shape, np.int32) | 1)

        hidden = rng.random(codes.shape, np.float32) < self.hide
        if self.hide:
            codes = codes.masked_fill(torch.from_numpy(hidden), circuit.leaves.missing)
        weights, products, leaves = {}, {}, None
        for index, layer in enumerate(circuit.layers[:-1] if self.p else []):
            if self.shared:
                weights[index] = draw_mask(rng, self.masks, self.p, 1, layer.logits.mT.shape)[0]
            else:
                products[index] = KeyedMask(keys(*layer.logits.shape[:2]), keys(len(codes)), self.p)
        if self.leaf_dropout:
            nodes = keys(*circuit.leaves.scopes.shape, circuit.leaves.logits.shape[2])
            leaves = KeyedMask(nodes, keys(len(codes)), self.leaf_dropout)
        return codes, StepMasks(weights, products, leaves)


class MaskedWalk:
    """One step's log heads in any scheme, which autograd follows to the logits.

    With `watch`, a row in doubt is NaN.
    """

    def __init__(
        self, circuit: Circuit, scheme: Scheme, dtype: torch.dtype, masks: StepMasks, *, watch: bool = False
    ) -> None:
        self.circuit, self.scheme, self.dtype, self.masks, self.watch = circuit, scheme, dtype, masks, watch
        self.leaves, *self.weights = training_weights(circuit, scheme, dtype, watch=watch)
        for index, mask in masks.weights.items():
            kept = mask.mT.to(circuit.device)
            emptied = ~(kept & (circuit.layer(index + 1).logits > -math.inf)).any(1, keepdim=True)
            self.weights[index] = self.weights[index] * (kept | emptied)

    def heads(self, codes: Tensor, rows: Tensor) -> Tensor:
        """Of some rows of the step's codes. In `ExtendedRange`, they are less a constant for each row."""
        values = self._values(codes, rows)
        if self.watch:
            return watched_root(self.circuit, values, len(rows))
        if type(self.scheme) is ExtendedRange:  # the heads may be too far out for float64 to resolve their differences
            *_, root = values
            return relative_logs(root)[0]
        return read_root(self.scheme, values)

    def _values(self, codes: Tensor, rows: Tensor) -> Iterator[Value]:
        circuit, scheme, dtype, masks = self.circuit, self.scheme, self.dtype, self.masks
        if masks.leaves is None and type(scheme) is ExtendedRange:
            leaves = far_leaves(circuit.leaves, self.leaves, codes[rows], dtype)
        elif masks.leaves is None:
            leaves = leaf_values(circuit, scheme, dtype, self.leaves, codes[rows])
        else:
            factors = circuit.leaves.log_factors(self.leaves, codes[rows].to(circuit.device), dtype)
            stays = masks.leaves.of(rows, circuit.device).stays()
            leaves = scheme.leaf_from_log(torch.where(stays, factors, 0).sum(2), dtype)

        def layer(index: int, weights: Tensor) -> tuple[Value, Value | None]:
            if index not in masks.products:
                return scheme.store(weights, dtype), None
            stays = _never_empty(masks.products[index].of(rows, circuit.device))
            return scheme.store(weights, dtype), scheme.leaf(scheme.store(stays.to(weights), dtype))

        layers = [layer(index, weights) for index, weights in enumerate(self.weights)]
        yield from walk(circuit, _MaskedProducts(scheme), leaves, layers)


@dataclass(frozen=True)
class _MaskedProducts:
    """A scheme whose products are multiplied by a value of zeros and ones before they are summed."""

    scheme: Scheme

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scheme, name)

    def layer_sums(self, stored: tuple[Value, Value | None], products: Value) -> Value:
        weights, mask = stored
        return self.scheme.layer_sums(weights, products if mask is None else self.scheme.product([products, mask]))


def _never_empty(mask: KeyedMask) -> Tensor:
    """[regions, inputs, products], drawn again for each region and input that would lose every product."""
    stays = mask.stays()
    for _ in range(_REDRAWS):
        emptied = ~stays.any(2, keepdim=True)
        if not emptied.any():
            break
        mask = mask._replace(inputs=mask.inputs * _MULTIPLIER + 2)
        stays = torch.where(emptied, mask.stays(), stays)
    return stays | ~stays.any(2, keepdim=True)
