"""Scores of posteriors [batch, classes], and of what tells outliers from inliers."""

import math

import numpy as np
import torch
from torch import Tensor

CALIBRATION_BINS = 15


def entropy(posterior: Tensor) -> Tensor:
    """As a share of the uniform distribution's, so from 0 to 1."""
    return torch.special.entr(posterior).sum(1) / math.log(posterior.shape[1])


def accuracy(posterior: Tensor, labels: Tensor) -> float:
    return float((posterior.argmax(1) == labels).double().mean())


def calibration_error(posterior: Tensor, labels: Tensor) -> float:
    """The mean distance of confidence from accuracy, in bins of confidence of equal width."""
    confidence, guess = posterior.max(1)
    bins = torch.bucketize(confidence, torch.arange(1, CALIBRATION_BINS, dtype=confidence.dtype) / CALIBRATION_BINS)
    return float(bins.bincount(confidence - (guess == labels).to(confidence.dtype)).abs().sum() / len(labels))


def total_variation(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().sum(1).mean() / 2)


def slides_area(scores: Tensor) -> float:
    """The area under the percentage of inputs flagged, against a threshold from 0 to 1. It ignores the inliers."""
    return 100 * float(scores.mean())


def roc_auc(inliers: Tensor, outliers: Tensor) -> float:
    """The chance that an outlier scores above an inlier. A tie counts half."""
    ordered = inliers.sort().values
    below = sum(torch.searchsorted(ordered, outliers.contiguous(), side=side).sum() for side in ("left", "right"))
    return float(below) / (2 * len(inliers) * len(outliers))


def false_positive_rate(inliers: Tensor, outliers: Tensor, recall: float = 0.95) -> float:
    """The share of inliers flagged by the highest threshold that flags the share `recall` of the outliers."""
    threshold = np.sort(outliers.numpy())[-math.ceil(recall * len(outliers))]
    return float((inliers >= threshold).double().mean())
