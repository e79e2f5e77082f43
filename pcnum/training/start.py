"""The weights that training starts from: the circuit's own, normalised, or some that are taken from the inputs."""

import math

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.schemes import EdgeLogSumExp
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import require_memory, warn
from pcnum.training.sharing import Smoothing, alike_regions

STARTS = ("given", "data")
STARTING_INPUTS = 1024
_BACKGROUND = 0.03  # the share of each row of weights that is spread over everything
_TEMPERATURE = 0.3  # softens an example's posterior, times the root of the number of its variables
_BATCH, _MOST_STEPS = 2000, 100  # of the EM that refines alike regions
_FIRST_STEP, _LAST_STEP, _PSEUDO_COUNT = 0.5, 0.1, 0.1
_LEAST = 1e-12  # is added to a posterior, since arithmetic on subnormal numbers is slow


class _LeafPlace:
    """The leaves that are in one place under alike regions. An *example* is one input in one of those regions."""

    def __init__(self, codes: Tensor, categories: int, smoothing: Smoothing | None) -> None:
        self.codes, self.categories, self.variables = codes.flatten().long(), categories, 1
        self.patterns = self.codes.numpy()
        counts = self.codes.bincount(minlength=categories + 1)[:-1].double() + 1
        self.background = (counts / counts.sum()).float()[:, None]
        self.spread = smoothing.matrix(counts / counts.sum()).float() if smoothing else None

    def near(self, examples: Tensor) -> Tensor:
        """For each example, weights [categories, examples] that favour it. A missing value favours nothing."""
        seen = self.counts(examples, None, torch.eye(len(examples), dtype=torch.float32, device="cpu"))
        return seen + self.background * (self.codes[examples] == self.categories)

    def values(self, examples: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([weights, torch.ones_like(weights[:1])])[self.codes[examples]]

    def counts(self, examples: Tensor, weights: Tensor | None, flows: Tensor) -> Tensor:
        counts = flows.new_zeros(self.categories + 1, flows.shape[1]).index_add_(0, self.codes[examples], flows)[:-1]
        return counts if self.spread is None else self.spread @ counts


class _SumPlace:
    """The same for inner regions, given the logarithms of their products [examples, components]."""

    def __init__(self, products: Tensor, patterns: np.ndarray, variables: int) -> None:
        self.products, self.patterns, self.variables = products, patterns, variables
        self.background = torch.full_like(products[:1].T, 1 / products.shape[1])

    def _posterior(self, examples: Tensor, temperature: float = 1) -> Tensor:
        """It is even for an example that the circuit's zeros rule out."""
        return (self.products[examples] / temperature).softmax(1).nan_to_num_(1 / len(self.background)).add_(_LEAST)

    def near(self, examples: Tensor) -> Tensor:
        return self._posterior(examples, _TEMPERATURE * math.sqrt(self.variables)).T

    def values(self, examples: Tensor, weights: Tensor) -> Tensor:
        """Each example's values are right up to a factor, which no posterior depends on."""
        return self._posterior(examples) @ weights

    def counts(self, examples: Tensor, weights: Tensor, flows: Tensor) -> Tensor:
        posterior = self._posterior(examples)
        return weights * (posterior.T @ (flows / (posterior @ weights)))


def start_from_data(circuit: Circuit, codes: Tensor, smoothing: Smoothing | None, seed: int) -> None:
    """Make each product of each region favour one example of the region's variables, as `codes` holds them.

    A product's children are set by their posteriors given that example, so the regions are started from the leaves up.
    Alike regions pool their examples and start equal. Frozen tables and weights of exactly 0 stay as they are.
    """
    inputs, rng = len(codes), np.random.default_rng([seed, 0, 1])
    require_memory(4 * inputs * sum(layer.logits[..., 0].numel() for layer in circuit.layers), "a start from the data")
    logits = [row for table in circuit.tables for row in table.logits.detach()]
    frozen = np.repeat([not table.logits.requires_grad for table in circuit.tables], np.diff(circuit.starts))
    below: dict[int, _SumPlace] = {}  # the regions whose parents have not been started yet

    def gather(regions: np.ndarray) -> _LeafPlace | _SumPlace:
        if regions[0] < circuit.variables:
            return _LeafPlace(codes[:, regions.tolist()].T, circuit.categories, smoothing)
        parts = [below.pop(region) for region in regions]
        patterns = np.concatenate([part.patterns for part in parts])
        return _SumPlace(torch.cat([part.products for part in parts]), patterns, parts[0].variables)

    def replace(region: int, weights: Tensor) -> Tensor:
        """Give a region these weights as far as it takes them, and return those that it then has."""
        if not frozen[region]:
            logits[region].copy_(weights.log().to(logits[region]).masked_fill(logits[region] == -math.inf, -math.inf))
        return logits[region].softmax(0).float().cpu()

    for regions, children in alike_regions(circuit):
        places = [gather(column) for column in children.T]
        patterns = _patterns(places)
        examples = _distinct_examples(patterns, logits[regions[0]].shape[0], rng)
        starts = [_blur(place.near(examples), place.background, rng) for place in places]
        starts = _refine(places, starts, min(_MOST_STEPS, len(patterns) // _BATCH), rng)
        variables = sum(place.variables for place in places)
        for number, (region, row) in enumerate(zip(regions, children, strict=True)):
            own = torch.arange(number * inputs, (number + 1) * inputs, device="cpu")
            factors = zip(places, map(replace, row, starts), strict=True)
            products = torch.stack([place.values(own, weights).log() for place, weights in factors]).sum(0)
            below[region] = _SumPlace(products, patterns[own.numpy()], variables)
    replace(len(logits) - 1, torch.ones_like(logits[-1]))


def _patterns(places: list[_LeafPlace | _SumPlace]) -> np.ndarray:
    """A number for each example, which is the same for two examples if all their values are."""
    patterns = np.zeros_like(places[0].patterns)
    for place in places:
        patterns = np.unique(patterns * (place.patterns.max() + 1) + place.patterns, return_inverse=True)[1]
    return patterns


def _distinct_examples(patterns: np.ndarray, count: int, rng: np.random.Generator) -> Tensor:
    """Random examples. A pattern comes twice only if there are too few, so a black background takes one product."""
    order = rng.permutation(len(patterns))
    firsts = np.sort(np.unique(patterns[order], return_index=True)[1])
    return torch.from_numpy(order[np.resize(firsts, count)])


def _blur(weights: Tensor, background: Tensor, rng: np.random.Generator) -> Tensor:
    """Leave room for what the examples lack. The noise tells apart two products that have the same example."""
    noise = torch.from_numpy(0.5 + rng.random(weights.shape, np.float32))
    weights = ((1 - _BACKGROUND) * weights + _BACKGROUND * background) * noise
    return weights / weights.sum(0)


def _refine(
    places: list[_LeafPlace | _SumPlace], starts: list[Tensor], steps: int, rng: np.random.Generator
) -> list[Tensor]:
    """Fit one mixture of the products to the pooled examples, by mini-batch EM."""
    if not steps:
        return starts
    weights, components = list(starts), starts[0].shape[1]
    means = [start * (_BATCH / components) for start in starts]
    sizes = torch.full_like(starts[0][0], _BATCH / components)
    for step in np.geomspace(_FIRST_STEP, _LAST_STEP, steps).tolist():
        batch = torch.from_numpy(rng.integers(len(places[0].patterns), size=_BATCH))
        joint = (sizes + 1).log()
        for place, table in zip(places, weights, strict=True):
            joint = joint + place.values(batch, table).log()
        flows = joint.softmax(1).add_(_LEAST)
        sizes.lerp_(flows.sum(0), step)
        for number, (place, mean) in enumerate(zip(places, means, strict=True)):
            counts = mean.lerp_(place.counts(batch, weights[number], flows), step) + _PSEUDO_COUNT * place.background
            weights[number] = counts / counts.sum(0)
    return [_blur(table, place.background, rng) for place, table in zip(places, weights, strict=True)]


class _Masses(EdgeLogSumExp):
    """Walks the logarithms of the masses, and moves each input's mass into the weights that it is given."""

    def layer_sums(self, stored: Tensor, products: Tensor) -> Tensor:
        masses = stored.add_(products.mT).logsumexp(1, keepdim=True)
        stored.sub_(masses).masked_fill_(masses == -math.inf, -math.log(stored.shape[1]))  # its parents give it 0
        return masses


@torch.no_grad()
def normalise(circuit: Circuit) -> None:
    """Make every row of weights sum to 1, which divides each head by its mass (Peharz et al., AISTATS 2015)."""
    if circuit.normalised:
        return
    logs = [layer.weights().log() for layer in circuit.layers]
    *_, root = walk(circuit, _Masses(), torch.zeros_like(circuit.leaves.logits[:, :1], dtype=torch.float64), logs)
    if root.min() == -math.inf:
        raise ValueError("the circuit gives every state the probability 0, so there is nothing to train")
    for number, (layer, new) in enumerate(zip(circuit.layers, logs, strict=True), start=1):
        if layer.logits.requires_grad:
            layer.logits.copy_(new)
        elif not torch.allclose(new.exp(), layer.weights(), rtol=1e-6, atol=0):
            raise ValueError(f"layer {number} is frozen, but its weights must be normalised before training")
    if root.abs().max() > 1e-6:
        masses = np.array2string(root.flatten().cpu().numpy(), precision=6).strip("[]")
        warn(f"the logarithm of the circuit's mass is {masses}, and not 0. Training first divides the circuit by it")
