"""The scores on any devices, and what they refuse."""

import math

import numpy as np
import pytest
import torch
from circuits import each
from scipy import stats

from pcnum.uncertainty import scores

POSTERIOR = torch.tensor([[0.9, 0.1], [0.1, 0.9], [0.7, 0.3], [1.0, 0.0]], dtype=torch.float64)
LABELS = torch.tensor([0, 0, 0, 0])
INLIERS, OUTLIERS = torch.tensor([0.1, 0.4, 0.5, 0.2]), torch.tensor([0.3, 0.9])


@pytest.mark.cuda
@each("first", ["cpu", "cuda"])
@each("second", ["cpu", "cuda"])
def test_every_score_takes_its_arguments_on_any_devices(first, second):
    posterior, labels = POSTERIOR.to(first), LABELS.to(second)
    inliers, outliers = INLIERS.to(first), OUTLIERS.to(second)
    assert scores.accuracy(posterior, labels) == 0.75
    assert scores.calibration_error(posterior, labels) == pytest.approx((2 * 0.4 + 0.3) / 4)
    assert scores.total_variation(posterior, POSTERIOR.flip(1).to(second)) == pytest.approx(3 / 4)
    assert scores.roc_auc(inliers, outliers) == 6 / 8
    assert scores.false_positive_rate(inliers, outliers) == 0.5
    assert scores.slides_area(outliers) == pytest.approx(60)
    entropy = scores.entropy(posterior)
    assert entropy.device == posterior.device
    assert float(entropy[2]) == pytest.approx(-0.7 * math.log2(0.7) - 0.3 * math.log2(0.3))


def test_a_recall_flags_exactly_its_share():
    values = torch.arange(100)
    for percent in range(1, 101):  # 0.07 * 100 is above 7 in float64
        assert scores.false_positive_rate(values, values, percent / 100) == percent / 100


def test_what_cannot_be_scored_is_refused():
    calls = {
        "take a Posterior's clipped": lambda: scores.entropy(torch.tensor([[1.5, -0.5]])),
        "2 classes or more": lambda: scores.entropy(torch.ones(3, 1)),
        r"labels must have the shape \[4\]": lambda: scores.accuracy(POSTERIOR, LABELS[:, None]),
        "second has": lambda: scores.total_variation(POSTERIOR, POSTERIOR[:1]),
        "outliers holds a NaN": lambda: scores.roc_auc(INLIERS, OUTLIERS * math.nan),
        "not empty": lambda: scores.slides_area(OUTLIERS[:0]),
        "recall must be": lambda: scores.false_positive_rate(INLIERS, OUTLIERS, 0),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_detection_scores_against_their_definitions():
    rng = np.random.default_rng(0)
    inliers, outliers = torch.tensor(rng.integers(10, size=70) / 12), torch.tensor(rng.integers(3, 13, size=40) / 12)
    assert scores.roc_auc(inliers, outliers) == pytest.approx(stats.mannwhitneyu(outliers, inliers).statistic / 2800)
    enough = [level for level in outliers if (outliers >= level).sum() >= 38]
    assert scores.false_positive_rate(inliers, outliers) == float((inliers >= max(enough)).double().mean())
    levels = torch.linspace(0, 1, 10_001)
    curve = 100 * (outliers > levels[:, None]).double().mean(1)
    assert scores.slides_area(outliers) == pytest.approx(float(torch.trapezoid(curve, levels)), abs=0.02)


def test_a_uniform_guess_has_the_full_area_and_detects_nothing():
    entropy = scores.entropy(torch.full((5, 10), 0.1, dtype=torch.float64))
    assert (scores.slides_area(entropy), scores.roc_auc(entropy, entropy)) == pytest.approx((100, 0.5))


def test_calibration_and_distance_by_hand():
    posterior = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [1.0, 0.0]], dtype=torch.float64)
    labels = torch.tensor([0, 1, 1, 0])
    assert scores.calibration_error(posterior, labels) == pytest.approx((2 * 0.4 + 0.3) / 4)
    assert scores.total_variation(posterior, posterior.flip(1)) == pytest.approx((0.8 + 0.8 + 0.4 + 1) / 4)
    assert scores.accuracy(posterior, labels) == 0.75
