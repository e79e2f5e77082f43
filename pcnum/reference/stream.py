"""The probe's truth, block by block: double-double values, and arbitrary precision wherever those are in doubt."""

import math
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.compiled import together
from pcnum.circuit.limits import CACHED
from pcnum.reference import double_double as dd
from pcnum.reference.inputs import factors, input_blocks
from pcnum.reference.leaves import Categorical, twins
from pcnum.reference.truth import DOUBLE_DOUBLE, read_layers, true_layers

LEAST_LOG = -1e15  # below it, float64 does not hold an exponent exactly, so there is no true gradient
_LARGEST_ERROR = 2.0**-70  # that a layer's proof may allow: a hundred-thousandth of one rounding in float64


class _Layer(NamedTuple):
    """What `dd.forward` takes, but with the children as regions, and the weights in both orders."""

    children: np.ndarray
    picks: np.ndarray
    by_product: np.ndarray
    by_output: np.ndarray
    floors: np.ndarray
    shares_children: bool


class Reference:
    """The reference `name` on one circuit. It adds up the expected counts of all its blocks, if `counting`.

    `errors` holds each layer's largest possible relative error, and `handed_over` counts the inputs that went to
    arbitrary precision whole. Leaves that are not all categorical always go there.
    """

    def __init__(self, circuit: Circuit, name: str, bits: int, *, counting: bool = False) -> None:
        self.circuit, self.bits, self.counting, self.arrays = circuit, bits, counting, circuit.to_arrays()
        self.exact = "flint" if name == "flint" or (name == DOUBLE_DOUBLE and find_spec("flint")) else "mpmath"
        self.leaves: list[Any] = twins(self.arrays[0])
        self.layers, self.handed_over = [], 0
        self.shapes = [(len(table.logits), table.logits.shape[2]) for table in circuit.tables]
        widths = np.repeat([width for _, width in self.shapes], np.diff(circuit.starts))
        self.places = np.concatenate([[0], widths.cumsum()])  # of each region, among one input's values
        errors = np.zeros(len(widths) + 1)  # the last serves the padding
        errors[: len(self.leaves)] = rounding = 2 * dd.U2 + 2.0 ** (40 - bits)
        for first, (children, weights, *kind) in zip(circuit.starts[1:], self.arrays[1], strict=False):
            children = children.reshape(len(children), -1, children.shape[-1])
            picks = np.array(list(factors([range(widths[children.max()])] * children.shape[2], kind)))
            floors = np.log2(np.maximum(1, weights.max((1, 2)))) - dd.SURE
            shared = len(np.unique(children[children >= 0])) < (children >= 0).sum()
            self.layers.append(_Layer(children, picks, np.ascontiguousarray(weights.mT), weights, floors, shared))
            own = children.shape[2] * dd.PRODUCT_ERROR + dd.sum_error(weights.shape[2])
            errors[first : first + len(children)] = errors[children].sum(2).max(1) + own
        self.is_fast = name == DOUBLE_DOUBLE and errors.max() <= _LARGEST_ERROR
        self.errors = np.maximum.reduceat(np.where(self.is_fast, errors, rounding), circuit.starts[:-1])
        self.leaf_counts = np.zeros((2, *circuit.leaves.logits.shape)) if counting else np.zeros(0)
        shapes = (layer.by_output.shape for layer in self.layers)
        self.edge_counts = [np.zeros((regions, 2, outputs * counting, n)) for regions, outputs, n in shapes]

    def block(self, x: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        """Each layer's logarithm as a pair, its fraction and exponent, and its flow, all [regions, inputs, components].

        A flow is the derivative of the sum of the finite log p in the logarithm of a value.
        """
        values, logs, handed_over = self._values(x)
        self.handed_over += handed_over
        flows = np.zeros_like(logs)
        root = slice(self.places[-2] * len(x), None)
        flows[0, root] = logs[0, root] > LEAST_LOG
        for number in reversed(range(1, len(self.shapes))):
            self._run(number, values, len(x), flows=flows)
        if self.counting:
            self._count_leaves(x, flows)
        fields = (self._by_layer(field, len(x)) for field in (*logs, values[0], values[2], flows[0]))
        return list(zip(*fields, strict=True))

    def counts(self) -> list[np.ndarray]:
        """The flows of the edges and of the leaves' parameters, over all blocks, and shaped like the logits."""
        return [self.leaf_counts.sum(0), *(counts.sum(1).mT for counts in self.edge_counts)]

    def resolution(self, sizes: np.ndarray) -> np.ndarray:
        """For each layer, how far a scheme's logarithm less ours can be off, if they have these sizes."""
        return self.errors + 2 * (dd.LOG_ERROR + dd.LOG_SHARE * sizes)

    def check(self, x: np.ndarray) -> float:
        """The largest distance of any value from arbitrary precision. One beyond the proof raises a ValueError."""
        largest = 0.0
        for block in input_blocks(self.circuit, x, self.bits):
            ours = self._by_layer(self._values(block)[1], len(block))
            for number, true in enumerate(true_layers(self.arrays, block, self.exact, self.bits)):
                high, low = ours[number]
                distance = np.abs(true.error_of(high) + low)
                if not (distance <= self.errors[number] + dd.LOG_ERROR + 2 * dd.LOG_SHARE * np.abs(true.high)).all():
                    raise ValueError(
                        f"in layer {number}, the double-double reference is {distance.max():.3g} nats from "
                        f"{self.exact}, which its proof does not allow; name {self.exact} as the reference"
                    )
                largest = max(largest, float(distance.max()))
        return largest

    def _values(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """All the values as `dd.logs` takes them, their logarithms, and how many inputs were handed over."""
        values, doubtful = np.zeros((4, self.places[-1] * len(x))), np.full(len(x), not self.is_fast)
        layers = self._by_layer(values, len(x))
        if self.is_fast:
            if all(isinstance(leaf, Categorical) for leaf in self.leaves):
                for place, leaf in zip(self.places * len(x), self.leaves, strict=False):
                    dd.look_up(np.ascontiguousarray(leaf.probabilities), x[:, leaf.variable].copy(), values, place)
            else:
                self._hand_over(x, np.arange(len(x)), layers[:1])
                doubtful |= np.abs(np.nan_to_num(layers[0][2], neginf=0)).max(2).sum(0) > 2**50  # exponents must add up
            for number in range(1, len(layers)):
                self._run(number, values, len(x), doubtful=doubtful)
        self._hand_over(x, np.flatnonzero(doubtful), layers)
        logs = np.empty((2, values.shape[1]))
        _in_threads(lambda some: dd.logs(values, logs, some.start, some.stop), values.shape[1], 16 * values.shape[1])
        return values, logs, int(doubtful.sum())

    def _hand_over(self, x: np.ndarray, rows: np.ndarray, layers: list[np.ndarray]) -> None:
        """Fill in these rows of the first few `layers` from arbitrary precision."""
        arrays = self.arrays[0], self.arrays[1][: len(layers) - 1]
        for some in input_blocks(self.circuit, rows, self.bits):
            for layer, found in zip(layers, read_layers(arrays, x[some], self.exact, self.bits, _parts), strict=True):
                layer[:, :, some] = found

    def _run(self, number: int, values: np.ndarray, rows: int, *, doubtful: Any = None, flows: Any = None) -> None:
        """One layer forward, or backward if there are `flows`."""
        layer, starts = self.layers[number - 1], self.circuit.starts
        own = rows * self.places[starts[number] : starts[number + 1]]
        children = np.where(layer.children >= 0, rows * self.places[layer.children], -1)
        _, outputs, inputs = layer.by_output.shape

        def work(some: slice) -> None:
            wiring, scratch = (values, own[some], children[some], layer.picks), np.empty((9, inputs))
            if flows is None:
                sums = np.empty((2, outputs))
                dd.forward(*wiring, layer.by_product[some], layer.floors[some], scratch, sums, doubtful)
            else:
                counts = self.edge_counts[number - 1][some]
                dd.backward(*wiring, layer.by_output[some], layer.floors[some], scratch, flows, counts, rows)

        if flows is not None and layer.shares_children:  # two threads would add to one child's flow
            work(slice(None))
        else:
            _in_threads(work, len(own), rows * layer.by_output.size)

    def _count_leaves(self, x: np.ndarray, flows: np.ndarray) -> None:
        highs, lows = (self.circuit.leaves.rows(half) for half in torch.from_numpy(self.leaf_counts))
        flow = self._by_layer(flows, len(x))[0]
        for region, leaf in enumerate(self.leaves):
            high, low = highs[region].numpy(), lows[region].numpy()
            if isinstance(leaf, Categorical):
                dd.count(high, low, x[:, leaf.variable].copy(), flows, self.places[region] * len(x))
            else:  # a Gaussian's terms cancel, so they get what further digits the platform has
                leaf.add_counts(x, flow[:, region].sum(0, np.longdouble), high.T)

    def _by_layer(self, array: np.ndarray, rows: int) -> list[np.ndarray]:
        """Views [..., regions, inputs, components]."""
        pieces = np.split(array, rows * self.places[self.circuit.starts[1:-1]], axis=-1)
        shapes = ((*array.shape[:-1], regions, rows, width) for regions, width in self.shapes)
        return list(map(np.reshape, pieces, shapes))


def _parts(p: Any) -> tuple[float, float, float, float]:
    """A number of flint or mpmath as a pair, an exponent, and the logarithm of what float64 drops of that exponent."""
    mantissa, exponent = map(int, p.mid().man_exp() if hasattr(p, "mid") else p.man_exp)
    if not mantissa:
        return 0, 0, -math.inf, 0
    bits = mantissa.bit_length() - 1
    high, exponent = mantissa / 2**bits, exponent + bits
    low = ((mantissa << 52) - (int(high * 2**52) << bits)) / 2 ** (bits + 52)
    if high == 2:
        high, low, exponent = 1, low / 2, exponent + 1
    return high, low, float(exponent), (exponent - int(float(exponent))) * math.log(2)


def _in_threads(work: Callable[[slice], None], items: int, operations: int) -> None:
    """Share the items among torch's number of threads, if the work is worth starting them."""
    threads = max(1, min(torch.get_num_threads(), items, operations // (4 * CACHED)))
    together(lambda n: work(slice(items * n // threads, items * (n + 1) // threads)), range(threads))
