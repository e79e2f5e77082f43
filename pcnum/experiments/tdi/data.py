"""What a classifier is shown: a data set's images or a reader's own arrays, and how they are standardised."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import pcnum
from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import check_labels
from pcnum.circuit.limits import one_of, require_memory
from pcnum.datasets import DATASETS, load_test_images
from pcnum.datasets.download import search_folders
from pcnum.datasets.photos import PARTS, PHOTOS, SIDE
from pcnum.experiments.checks import dataset_name
from pcnum.experiments.experiment import Parameters

HELD_OUT = "held-out classes"  # as outliers: the test inputs of the classes that were not trained on
YOUR_ARRAYS, YOUR_OUTLIERS = "your arrays", "your outliers"  # the jobs' names for ARRAYS, and an array in OUTLIERS
_TEST_SHARE = 5  # one in so many of a reader's inputs
_LSUN_IN_THEIR_CODE = [[0.5071, 0.4699, 0.4325], [0.0355, 0.0356, 0.0382]]  # means and deviations, as shares of white


class Inputs(NamedTuple):
    """Rows of a table, or images [count, height, width] that may have a last axis of colours."""

    x: Tensor
    y: Tensor
    source: str
    columns: tuple[str, ...] = ()  # a data frame's

    def take(self, rows: Any) -> "Inputs":
        return self._replace(x=self.x[rows], y=self.y[rows])


def _unlabelled(x: Tensor, source: str) -> Inputs:
    return Inputs(x, torch.full((len(x),), -1, device=x.device), source)


@dataclass(frozen=True)
class Data:
    """The first `classes` classes of a data set. `given` holds a reader's arrays."""

    name: str
    classes: int
    given: Parameters

    def inliers(self, split: str = "test", count: int | None = None) -> Inputs:
        inputs = self._split(split)
        if split == "train" and (missing := set(range(self.classes)) - set(inputs.y.tolist())):
            raise ValueError(
                f"the circuit is to learn {self.classes} classes, counted from 0, but no training input of "
                f"{self.name} has the label {min(missing)}"
            )
        known = inputs.y < self.classes
        return (inputs if known.all() else inputs.take(known)).take(slice(count))

    def outliers(self, name: str, count: int | None) -> Inputs:
        """For a circuit on grey images, photos are made grey and scaled down."""
        test = self._split("test")
        if name == HELD_OUT:
            if (test.y < self.classes).all():
                raise ValueError(
                    f"there are no {HELD_OUT} in {self.name} if the circuit learns {self.classes} classes; "
                    "let it learn fewer, or take other outliers"
                )
            return test.take(test.y >= self.classes).take(slice(count))
        found = self.given["OUTLIERS"].take(slice(count)) if name == YOUR_OUTLIERS else _load(name, "test", count)
        if found.columns and test.columns and found.columns != test.columns:
            if sorted(found.columns) != sorted(test.columns) or len(set(test.columns)) < len(test.columns):
                raise ValueError(f"the outliers have the columns {found.columns}, and the inliers {test.columns}")
            found = found._replace(x=found.x[:, [found.columns.index(column) for column in test.columns]])
        if found.x.ndim == 4 and test.x.ndim == 3 and name != YOUR_OUTLIERS:
            size = (test.x.shape[2], test.x.shape[1])
            grey = [Image.fromarray(x).convert("L").resize(size, Image.Resampling.BILINEAR) for x in found.x.numpy()]
            found = found._replace(x=torch.from_numpy(np.array(grey)))
        if found.x.shape[1:] != test.x.shape[1:]:
            raise ValueError(f"an outlier has the shape {list(found.x.shape[1:])}, an inlier {list(test.x.shape[1:])}")
        return found

    def training_set(self, extra: bool) -> tuple[Inputs, list[list[float]]]:
        """The standardised inputs, with SVHN's split `extra` or without, and the statistics of the split `train`."""
        parts = [self.inliers(split) for split in (("train", "extra") if extra else ("train",))]
        y, shape = torch.cat([part.y for part in parts]), parts[0].x.shape[1:]
        mean, deviation = _statistics(parts[0].x)
        require_memory(mean.itemsize * len(y) * shape.numel(), f"standardising {len(y):,} training inputs")
        x = mean.new_empty(len(y), *shape)  # the only copy: 7.4 GB for SVHN
        for rows, part in zip(x.split([len(part.x) for part in parts]), parts, strict=True):
            rows.copy_(part.x)
        source = " and ".join(dict.fromkeys(part.source for part in parts))
        return Inputs(x.sub_(mean).div_(deviation), y, source), [mean.tolist(), deviation.tolist()]

    def _split(self, split: str) -> Inputs:
        if self.name != YOUR_ARRAYS:
            return _load(self.name, split)
        inputs = self.given["ARRAYS"]
        order = np.random.default_rng(0).permutation(len(inputs.x))  # they may come sorted
        tested = len(order) // _TEST_SHARE
        return inputs.take(order[:tested] if split == "test" else order[tested:])


def _load(name: str, split: str, count: int | None = None) -> Inputs:
    """The first `count` images of a split, or evenly spaced ones if it may be sorted by class."""
    if name in PARTS:
        return _spaced(_part(PARTS[name], split), count)
    if name in PHOTOS:
        photos = pcnum.load_photos(name, split, limit=count)
        return _unlabelled(photos.x, photos.label) if photos.y is None else Inputs(photos.x, photos.y, photos.label)
    if split == "train":
        data = pcnum.load_dataset(name)
        return Inputs(data.train.x, data.train.y, data.label)
    test, label = load_test_images(name)
    inputs = Inputs(test.x, test.y, label)
    return _spaced(inputs, count) if (test.y.diff() >= 0).all() else inputs.take(slice(count))


def _spaced(inputs: Inputs, count: int | None) -> Inputs:
    total = len(inputs.x)
    return inputs.take(np.arange(count) * total // count) if count and count < total else inputs


def _part(name: str, split: str) -> Inputs:
    """A user's file of a set's photos. Of SVHN its last fifth is the test set, and of outliers all of it."""
    title, folders = PHOTOS[name][0], search_folders(name, None)[0]
    file = next((file for folder in folders for file in sorted(folder.glob("*part.npz"))), None)
    if file is None:
        raise FileNotFoundError(f"No part of {title} was found. Save it as part.npz in {folders[0]}")
    x = pcnum.read_data(file, array="images").x
    if x.dtype != torch.uint8 or x.shape[1:] != (SIDE * SIDE * 3,):
        raise ValueError(f"the images in {file} must be uint8 [N, {SIDE}, {SIDE}, 3]")
    x = x.unflatten(1, (SIDE, SIDE, 3))
    source = f"{title} (part: {len(x):,} images)"
    if name != "svhn":
        return _unlabelled(x, source)
    with np.load(file) as arrays:
        if "labels" not in arrays:
            raise ValueError(f"{file} has no array `labels`, with each image's digit")
        inputs = Inputs(x, check_labels(arrays["labels"], len(x), 10), source)
    cut = len(x) - len(x) // _TEST_SHARE  # in one place, since neighbouring digits often come from one photograph
    return inputs.take(slice(cut, None) if split == "test" else slice(cut))


def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each column of a table, or of each colour of images."""
    columns = x.reshape(-1, 1 if x.ndim == 3 else x.shape[-1])
    if x.dtype == torch.uint8:  # from the counts of the levels, since a float64 copy takes eight times the memory
        shares = torch.stack([column.bincount(minlength=256) for column in columns.T]).double() / len(columns)
        levels = torch.arange(256, dtype=torch.float64, device=x.device)
        mean = shares @ levels
        mean, deviation = mean.float(), (shares @ levels**2 - mean**2).sqrt().float()
    else:  # a column of timestamps, say, would lose its digits in float32
        deviation, mean = torch.std_mean(columns.double(), 0, correction=0)
    return mean, deviation.masked_fill(deviation == 0, 1)  # a constant has no scale to remove


def standardised(circuit: Circuit, x: Tensor) -> Tensor:
    """Standardise inputs as the training set of one of the study's classifiers was.

    Args:
        circuit: A classifier from `Yours.circuit`, whose notes hold that set's means and deviations.
        x: Inputs, as `load_inliers` gives them.
    Returns:
        A new tensor of floats.
    Example:
        >>> circuit = pcnum.rat_spn(2, depth=1)
        >>> circuit.notes["standard"] = [[10.0, 0.0], [2.0, 1.0]]
        >>> pcnum.experiments.tdi.standardised(circuit, torch.tensor([[14.0, 3.0]])).tolist()
        [[2.0, 3.0]]
    """
    dtype = torch.float32 if x.dtype == torch.uint8 else torch.float64
    mean, deviation = torch.tensor(circuit.notes["standard"], dtype=dtype, device=x.device)
    return x.to(dtype, copy=True).sub_(mean).div_(deviation)


def self_standardised(x: Tensor, name: str) -> Tensor:
    """Outliers by their own statistics, as in the authors' code, which has constants in place of LSUN's."""
    if name == "lsun" and x.ndim == 4:
        mean, deviation = 255 * torch.tensor(_LSUN_IN_THEIR_CODE, dtype=torch.float32, device=x.device)
    else:
        mean, deviation = _statistics(x)
    return x.to(mean.dtype, copy=True).sub_(mean).div_(deviation)


def check_arrays(name: str, value: Any) -> Inputs | None:
    if value is None:
        return None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be None, or a pair (x, y) of inputs and their classes, counted from 0")
    inputs = _numbers(f"x in {name}", value[0], YOUR_ARRAYS, _TEST_SHARE)
    try:
        return inputs._replace(y=check_labels(value[1], len(inputs.x), len(inputs.x)))
    except ValueError as error:
        raise ValueError(f"{name}: {error}. pd.factorize(y)[0] numbers any labels") from None


def check_outliers(name: str, value: Any) -> Inputs | str:
    if value is not None and not isinstance(value, str):
        return _numbers(name, value, YOUR_OUTLIERS, 1)
    with suppress(ValueError):
        value = dataset_name(str(value))
    return one_of(f"{name}, unless it is an array,", str(value), (HELD_OUT, *DATASETS, *PHOTOS, *PARTS))


def _numbers(name: str, value: Any, source: str, fewest: int) -> Inputs:
    x = as_numpy(value, name)
    if not 2 <= x.ndim <= 4 or len(x) < fewest:
        raise ValueError(f"{name} must hold {fewest} or more rows or images, but has the shape {list(x.shape)}")
    if not np.isfinite(x).all():
        raise ValueError(f"{name} holds a NaN or an infinity, so it cannot be standardised")
    copy = torch.from_numpy(x.astype(np.uint8 if x.dtype == np.uint8 else np.float64, order="C"))
    return _unlabelled(copy, source)._replace(columns=tuple(map(str, getattr(value, "columns", ()))))
