"""The layered probabilistic circuit."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.files import StrPath
from pcnum.circuit.hardware import check_device, default_device, resolve_device
from pcnum.circuit.layers import LAYERS, ElementwiseLayer, Layer, LayerList
from pcnum.circuit.leaves import CategoricalLeaves, GaussianLeaves, Leaves, leaves_from_arrays
from pcnum.circuit.limits import MAX_COMPONENTS, MAX_SEED, one_of, require_memory, whole_number
from pcnum.circuit.storage import MARK, StateMismatch, load_circuit, prepare_loading, save_circuit, structure_mark
from pcnum.circuit.structures import Tree
from pcnum.circuit.validation import check_structure
from pcnum.circuit.weights import WeightTable, is_correction, to_logits

if TYPE_CHECKING:
    from pcnum.arithmetic.schemes import Scheme

Arrays = tuple[Any, list[tuple[Any, ...]]]


class Circuit(nn.Module):
    """A probabilistic circuit: leaves (layer 0) under layers of products and weighted sums, which end in one root.

    Make one with `random`, `from_arrays`, `load`, `rat_spn`, `Graph` or `read_circuit`. It is a torch module, so it can
    be called, moved and trained as any other. `notes` holds anything that JSON can, and is saved with it. So are the
    `columns` of the table that it was made for, by which other tables are read.

    Args:
        tree: Which regions are the children of which.
        tables: The logits and the correction (or None) of the leaves, then of each layer. Finished `Leaves` may
            stand in the first place. Otherwise the leaves are categorical, or Gaussian if the tree has scopes.
            A layer with a third item, False, is not normalised.
        variance_range: The least and the largest variance of a Gaussian leaf, or None for no limits.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> round(circuit([[1]]).exp().item(), 4)
        0.75
    """

    def __init__(
        self,
        tree: Tree,
        tables: Sequence[Any],
        *,
        variance_range: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        leaves, *layers = tables
        if not isinstance(leaves, Leaves) and tree.scopes is None:
            leaves = CategoricalLeaves(*leaves)
        elif not isinstance(leaves, Leaves):
            leaves = GaussianLeaves(leaves[0], None, tree.scopes, variance_range)
        tables = [(leaves.logits, leaves.correction), *(layer[:2] for layer in layers)]
        _check_graph(leaves, [tuple(logits.mT.shape) for logits, _ in tables[1:]], tree)
        for number, (logits, factors) in enumerate(tables):
            if factors is not None and not (factors.shape == logits.shape and is_correction(factors)):
                raise ValueError(f"the correction of layer {number} must hold a factor near 1 for each logit")
        self.leaves: Leaves = leaves
        self.variables = len(leaves.sizes)
        self.image_shape = _image_shape(tree.image_shape, self.variables)
        self.notes: dict[str, Any] = {}
        self.columns: Any = None  # a pcnum.Columns
        self.starts = [0, *accumulate(len(logits) for logits, _ in tables)]  # layer n: starts[n] to starts[n + 1]
        starts = np.array(self.starts)
        self.inner = LayerList(
            LAYERS[kind](children, starts, *table)
            for children, kind, table in zip(tree.layers, tree.layer_kinds, layers, strict=True)
        )

    @classmethod
    def random(
        cls, tree: Tree, components: int = 64, categories: int = 256, seed: int = 0, *, init: str = "uniform"
    ) -> Self:
        """Make an untrained float32 circuit with random logits.

        Args:
            tree: From `image_tree` or `table_tree`.
            components: The number of distributions in each leaf, and of sums in each region.
            categories: The number of values that a variable takes.
            seed: The same seed gives the same logits on every device.
            init: "uniform" draws the logits from [0, 1), and "normal" from the standard normal distribution.
        Returns:
            The circuit, on the CPU unless torch's default device is a GPU.
        Example:
            >>> circuit = pcnum.Circuit.random(pcnum.image_tree(2, 3), components=4, categories=2)
            >>> circuit.variables, circuit.categories
            (6, 2)
        """
        if not isinstance(tree, Tree) or tree.scopes is not None or tree.kinds:
            raise ValueError(f"tree must come from image_tree or table_tree, not be a {type(tree).__name__}")
        components, categories = whole_number("components", components), whole_number("categories", categories)
        generator = torch.Generator("cpu").manual_seed(whole_number("seed", seed, 0, MAX_SEED))
        shapes = [(tree.variables, categories, components)]
        shapes += [(len(children), components, components) for children in tree.layers[:-1]] + [(1, components, 1)]
        parameters = sum(map(math.prod, shapes))
        require_memory(4 * parameters, f"a circuit of {parameters:,} parameters")
        whole_number("components", components, most=MAX_COMPONENTS)
        draw = torch.randn if one_of("init", init, ("uniform", "normal")) == "normal" else torch.rand
        tables = [draw(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]
        return cls(tree, [(table.to(default_device()), None) for table in tables])

    @classmethod
    def from_arrays(
        cls,
        leaves: Any,
        layers: Sequence[tuple[Any, ...]],
        *,
        image_shape: tuple[int, int] | None = None,
        normalised: bool = True,
    ) -> Self:
        """Make a float64 circuit from given probabilities.

        Regions are numbered leaves first, then layer by layer. Rows that sum to 1 only to float32's accuracy are
        renormalised.

        Args:
            leaves: Probabilities [variables, components, categories]; or `Gaussians`, `Binomials`, `Categoricals` or
                `Histograms`; or a list of those, whose regions are numbered in turn.
            layers: A pair (children, weights) for each layer. `children` is [regions, arity], padded with -1, and
                `weights` is [regions, outputs, inputs]. A third item may name the kind, "outer" or "mixture".
            image_shape: (height, width), if the variables are pixels.
            normalised: With False, the layers' weights stay as they are, and a row may have any sum.
        Returns:
            The circuit, on the CPU.
        Example:
            >>> coins = [[[0.9, 0.1], [0.1, 0.9]]] * 2
            >>> circuit = pcnum.Circuit.from_arrays(coins, [([[0, 1]], [[[0.5, 0.5]]])])
            >>> round(circuit([[1, 1]]).exp().item(), 4)
            0.41
        """
        if not isinstance(layers, Iterable):
            raise ValueError(f"layers must be a list of pairs (children, weights), not {layers!r}")
        leaves = leaves_from_arrays(leaves)
        weights, children, kinds = [], [], []
        for number, layer in enumerate(layers, start=1):
            if not isinstance(layer, tuple | list) or len(layer) not in (2, 3):
                raise ValueError(f"layer {number} must be a pair (children, weights), or those and a kind")
            children.append(as_numpy(layer[0], f"the array of children of layer {number}"))
            weights.append(as_numpy(layer[1], f"the array of weights of layer {number}"))
            kinds.append(layer[2] if len(layer) == 3 else ElementwiseLayer.kind)
        tree = Tree(0, tuple(children), image_shape, kinds=tuple(kinds))
        if any(table.ndim != 3 or not table.size for table in weights):  # the constructor refuses all other faults
            _check_graph(leaves, [table.shape for table in weights], tree)
        parameters = sum(table.size for table in weights)
        require_memory(40 * parameters, f"building a float64 circuit of {parameters:,} parameters")
        tables, first_region = [leaves], len(leaves.logits)
        for number, table in enumerate(weights, start=1):
            tables.append((*to_logits(table, first_region, f"layer {number}", normalised), normalised))
            first_region += len(table)
        return cls(tree, tables)

    def forward(
        self,
        x: Any,
        scheme: "Scheme | None" = None,
        dtype: Any = torch.float32,
        observed: Any = None,
        *,
        device: str | torch.device | None = None,
        path: str = "auto",
        tf32: bool = False,
    ) -> Tensor:
        """`circuit(x)` is `log_likelihood(circuit, x)`, with the same arguments."""
        from pcnum.api.functions import log_likelihood  # which imports this module

        return log_likelihood(self, x, scheme, dtype, observed, device=device, path=path, tf32=tf32)

    def to_arrays(self) -> Arrays:
        """The float64 `leaves` and `layers`, as `from_arrays` takes them. By definition, these are its weights."""
        sizes = [table.logits.numel() for table in self.tables]
        require_memory(8 * sum(sizes), "this circuit's arrays")
        require_memory(24 * max(sizes), "normalising this circuit's weights", self.device)
        self.check_parameters()
        with torch.no_grad():
            leaves = self.leaves.to_arrays(self.leaves.weights())
            weights = [layer.weights().mT.contiguous().cpu().numpy() for layer in self.layers]
        layers: list[tuple[Any, ...]] = []
        for layer, table in zip(self.layers, weights, strict=True):
            pair = (layer.child_regions.copy(), table)
            layers.append(pair if isinstance(layer, ElementwiseLayer) else (*pair, layer.kind))
        return leaves, layers

    @property
    def layers(self) -> list[Layer]:
        """Layers 1 and up."""
        return cast(list[Layer], list(self.inner))

    def layer(self, number: int) -> Layer:
        """Layer `number`, from 1 up. In a loop, use this: `layers` and `tables` make a new list each time."""
        return cast(Layer, self.inner[number - 1])

    @property
    def tables(self) -> list[WeightTable]:
        """The leaves, then the layers: `tables[n]` holds the parameters of layer n."""
        return [self.leaves, *self.layers]

    @property
    def categories(self) -> int:
        """The number of categories, if each variable has one categorical leaf, and else 0. See `leaves.sizes` too."""
        return self.leaves.categories

    @property
    def kinds(self) -> list[str]:
        """The kind of the leaves, then of each layer."""
        return [table.kind for table in self.tables]

    @property
    def is_categorical_elementwise(self) -> bool:
        """True for the NoFlo paper's kinds: categorical leaves under elementwise products, and normalised weights."""
        return set(self.kinds) == {CategoricalLeaves.kind, ElementwiseLayer.kind} and self.normalised

    @property
    def normalised(self) -> bool:
        """False if the weights stand as they were given. The probabilities of all states may then have any sum."""
        return all(layer.normalised for layer in self.layers)

    @property
    def is_sparse(self) -> bool:
        """True if every region is a single node, as in a circuit from `Graph` or `read_circuit`."""
        return all(table.logits.shape[2] == 1 for table in self.tables)

    @property
    def is_tree(self) -> bool:
        """False if the partitions of a mixture share a region."""
        return sum(len(layer.taken) for layer in self.layers) == self.starts[-1] - 1

    @property
    def heads(self) -> int:
        """The number of the root's outputs."""
        return self.layer(len(self.inner)).logits.shape[2]

    @property
    def device(self) -> torch.device:
        return self.leaves.logits.device

    def depths(self) -> np.ndarray:
        """For each layer, the most regions on a way down from it to a leaf. A graph has several layers at one depth."""
        depths = [0]
        for layer in self.layers:
            depths.append(1 + max(depths[source] for source, _ in layer.sources))
        return np.array(depths)

    def scopes(self) -> list[list[int]]:
        """Each region's sorted variables, leaves first. On a chain, their number grows with the square of the depth."""
        scopes = [sorted(set(row) - {-1}) for row in self.leaves.scopes.tolist()]
        for layer in self.layers:
            scopes += [sorted({v for child in row[row >= 0] for v in scopes[child]}) for row in layer.child_regions]
        return scopes

    def on(self, device: str | torch.device | None) -> Self:
        """This circuit if it is on the device or that is None, and else a copy there, whose gradients flow back."""
        target = resolve_device(device, self.device)
        if target == self.device:
            return self
        return copy.deepcopy(self, {id(part): part.to(target) for part in (*self.parameters(), *self.buffers())})

    def check_parameters(self, *, in_range: bool = True) -> None:
        """Refuse logits that define no distribution. If `in_range`, float64 must also hold every weight."""
        for number, table in enumerate(self.tables):
            bad = table.invalid()
            if bad.any():
                region, row = bad.nonzero()[0].tolist()
                raise ValueError(f"region {self.starts[number] + region} (layer {number}), row {row}: {table.fault}")
            if in_range and table.loses_weights():
                raise ValueError(
                    f"a logit of layer {number} stands for a weight below 1e-308, which float64 cannot hold. "
                    "If that weight is meant to be 0, set its logit to -inf"
                )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch calls this for every cast and move. One that is refused changes nothing."""
        sample = fn(self.leaves.logits.detach().new_empty(0))
        dtypes = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
        if sample.dtype not in dtypes and sample.dtype != self.leaves.logits.dtype:
            raise ValueError(
                f"this circuit's parameters can be {', '.join(map(str, dtypes))}, and not {sample.dtype}; "
                "to compute in another format, give it as a call's dtype"
            )
        if not sample.is_meta:  # where a module may wait for its numbers
            check_device(sample.device)

        def convert(tensor: Tensor) -> Tensor:
            """`type` would cast the wiring too, which is whole numbers."""
            converted = fn(tensor)
            if tensor.is_floating_point() or converted.dtype == tensor.dtype:
                return converted
            return tensor.to(sample.device)

        return super()._apply(convert, recurse)

    def get_extra_state(self) -> Tensor:
        """What a state dict holds besides the weights: a mark of the structure that they belong to."""
        return structure_mark(self.leaves, self.layers)

    def set_extra_state(self, state: Tensor) -> None:
        """The mark has been compared by now, and there is nothing to set."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As for any torch module, except that a state which is refused changes nothing."""
        if strict and isinstance(state_dict, Mapping):  # torch would look at the keys after it has copied the rest
            given, own = (
                {key for key in keys if not key.endswith((MARK, ".correction"))}
                for keys in (state_dict, self.state_dict())
            )
            if given != own:
                raise StateMismatch(
                    f"the state dict is not this circuit's, so nothing was loaded. Missing keys: "
                    f"{sorted(own - given)[:5]}. Unexpected keys: {sorted(given - own)[:5]}"
                )
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **keywords: Any) -> None:
        """torch calls this before it loads any layer, also when the circuit is part of a larger module."""
        prepare_loading(state_dict, prefix, self.leaves, self.layers)
        super()._load_from_state_dict(state_dict, prefix, *others, **keywords)

    def save(self, path: StrPath) -> None:
        """Write the circuit as one safetensors file. An interrupted write leaves any older file whole."""
        save_circuit(self, path)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read what `save` wrote, onto the CPU. Nothing in the file is executed."""
        return load_circuit(cls, path)


def check_circuit(circuit: Circuit) -> Circuit:
    if not isinstance(circuit, Circuit):
        raise ValueError(f"expected a pcnum.Circuit, not a {type(circuit).__name__}")
    return circuit


def _check_graph(leaves: Leaves, shapes: list[tuple[int, ...]], tree: Tree) -> None:
    scopes = None if leaves.tabulated else as_numpy(leaves.scopes, "scopes")
    check_structure([tuple(leaves.logits.mT.shape), *shapes], replace(tree, scopes=scopes))


def _image_shape(shape: Sequence[int] | None, variables: int) -> tuple[int, int] | None:
    if shape is None:
        return None
    if np.shape(shape) == (2,):
        height, width = whole_number("height", shape[0]), whole_number("width", shape[1])
        if height * width == variables:
            return height, width
    raise ValueError(f"image_shape must be (height, width) with {variables} pixels, not {shape}")
