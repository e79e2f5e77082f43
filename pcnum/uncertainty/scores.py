"""Scores of posteriors [batch, classes], and of measures [batch] that should be higher for outliers than for inliers.

The arguments may be arrays, lists, or tensors on any devices.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.limits import positive_number

CALIBRATION_BINS = 15


def entropy(posterior: Tensor) -> Tensor:
    """Each input's entropy, as a share of the uniform distribution's.

    Args:
        posterior: Probabilities [batch, classes]. Take a Taylor posterior's `clipped()`.

    Returns:
        [batch], from 0 to 1, on the device of `posterior`.

    Example:
        >>> from pcnum.uncertainty import scores
        >>> scores.entropy(torch.tensor([[0.5, 0.5], [1.0, 0.0]])).tolist()
        [1.0, 0.0]
    """
    posterior = posterior if isinstance(posterior, Tensor) else _checked("posterior", posterior, axes=2)
    if posterior.ndim != 2 or posterior.shape[1] < 2:
        raise ValueError(f"posterior must be [batch, classes] with 2 classes or more, not {list(posterior.shape)}")
    if not (posterior >= 0).all():
        raise ValueError("posterior has a negative or NaN entry, so it has no entropy; take a Posterior's clipped()")
    return torch.special.entr(posterior).sum(1) / math.log(posterior.shape[1])


def accuracy(posterior: Tensor, labels: Tensor) -> float:
    """The share of inputs whose most probable class is their label.

    Args:
        posterior: Probabilities [batch, classes].
        labels: Each input's class, counted from 0.

    Returns:
        A share from 0 to 1.

    Example:
        >>> from pcnum.uncertainty import scores
        >>> scores.accuracy(torch.tensor([[0.9, 0.1], [0.6, 0.4]]), torch.tensor([0, 1]))
        0.5
    """
    _, right = _confidence_and_right(posterior, labels)
    return float(right.mean())


def calibration_error(posterior: Tensor, labels: Tensor) -> float:
    """The mean distance of confidence from accuracy, in 15 bins of confidence of equal width.

    Args:
        posterior, labels: As in `accuracy`.

    Returns:
        The expected calibration error, from 0 to 1.

    Example:
        >>> from pcnum.uncertainty import scores
        >>> scores.calibration_error(torch.tensor([[0.75, 0.25], [0.75, 0.25]]), torch.tensor([0, 1]))
        0.25
    """
    confidence, right = _confidence_and_right(posterior, labels)
    edges = torch.arange(1, CALIBRATION_BINS, dtype=torch.float64, device="cpu") / CALIBRATION_BINS
    return float(torch.bucketize(confidence, edges).bincount(confidence - right).abs().sum() / len(right))


def total_variation(first: Tensor, second: Tensor) -> float:
    """Half the sum of the absolute differences between two posteriors, averaged over the inputs.

    Args:
        first, second: Probabilities [batch, classes] for the same inputs.

    Returns:
        A distance from 0 to 1.

    Example:
        >>> from pcnum.uncertainty import scores
        >>> scores.total_variation(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.75, 0.25]]))
        0.25
    """
    first, second = _checked("first", first, axes=2), _checked("second", second, axes=2)
    if first.shape != second.shape:
        raise ValueError(f"first has the shape {list(first.shape)}, and second has {list(second.shape)}")
    return float((first - second).abs().sum(1).mean() / 2)


def slides_area(scores: Tensor) -> float:
    """The TDI paper's score: the area under the percentage of inputs flagged, against a threshold from 0 to 1.

    It equals 100 times the mean score, and so it says nothing of how many inliers are flagged too.

    Args:
        scores: The outliers' `entropy`, [batch].

    Returns:
        An area from 0 to 100.

    Example:
        >>> from pcnum.uncertainty import scores
        >>> scores.slides_area(torch.tensor([0.25, 0.75]))
        50.0
    """
    return 100 * float(_checked("scores", scores).mean())


def roc_auc(inliers: Tensor, outliers: Tensor) -> float:
    """The chance that an outlier scores above an inlier. A tie counts half.

    Args:
        inliers, outliers: A score [batch] for each input of the two kinds.

    Returns:
        The area under the ROC curve: 0.5 for guessing, and 1 if a threshold separates the two.

    Example:
        >>> from pcnum.uncertainty import scores
        >>> scores.roc_auc(torch.tensor([0.1, 0.4]), torch.tensor([0.3, 0.9]))
        0.75
    """
    ordered, outliers = _checked("inliers", inliers).sort().values, _checked("outliers", outliers)
    below = sum(torch.searchsorted(ordered, outliers, side=side).sum() for side in ("left", "right"))
    return float(below) / (2 * len(ordered) * len(outliers))


def false_positive_rate(inliers: Tensor, outliers: Tensor, recall: float = 0.95) -> float:
    """The share of inliers flagged by the highest threshold that flags enough of the outliers.

    Args:
        inliers, outliers: As in `roc_auc`.
        recall: The share of the outliers to flag, above 0 and at most 1.

    Returns:
        A share from 0 to 1.

    Example:
        >>> from pcnum.uncertainty import scores
        >>> scores.false_positive_rate(torch.tensor([0.1, 0.4]), torch.tensor([0.3, 0.9]))
        0.5
    """
    ordered = _checked("outliers", outliers).sort(descending=True).values
    flagged = torch.arange(1, len(ordered) + 1, dtype=torch.float64, device="cpu") / len(ordered)
    threshold = ordered[flagged >= positive_number("recall", recall, most=1)][0]
    return float((_checked("inliers", inliers) >= threshold).double().mean())


def _checked(name: str, given: Any, axes: int = 1) -> Tensor:
    """The values in float64 on the CPU."""
    values = torch.from_numpy(as_numpy(given, name).astype(float, order="C"))
    if values.ndim != axes or not values.numel():
        shape = "[batch]" if axes == 1 else "[batch, classes]"
        raise ValueError(f"{name} must be {shape} and not empty, but has the shape {list(values.shape)}")
    if values.isnan().any():
        raise ValueError(f"{name} holds a NaN")
    return values


def _confidence_and_right(posterior: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each input's largest probability, and 1 if that is its label's or else 0."""
    confidence, guess = _checked("posterior", posterior, axes=2).max(1)
    labels = torch.from_numpy(as_numpy(labels, "labels").copy())
    if labels.shape != guess.shape:
        raise ValueError(f"labels must have the shape {list(guess.shape)}, not {list(labels.shape)}")
    return confidence, (guess == labels).double()
