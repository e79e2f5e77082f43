"""The scores, the shifts, and the TDI experiments at a tiny size."""

import numpy as np
import pytest
import torch
from scipy import stats

import pcnum
from pcnum.datasets.catalog import SAMPLE
from pcnum.experiments.sweep import Place, read_table, sweep
from pcnum.experiments.tdi.outliers import Outliers
from pcnum.experiments.tdi.run import HELD_OUT, Classifier, statistics
from pcnum.experiments.tdi.shift import SHIFTS, shifted
from pcnum.uncertainty import scores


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


def test_shifts_grow_with_their_severity():
    x = pcnum.load_dataset(SAMPLE).test.x[:10]
    assert torch.equal(shifted(x, "rotation", 90), x.rot90(1, (1, 2)))
    for name, (_, strengths) in SHIFTS.items():
        changes = [float((shifted(x, name, strength).float() - x).abs().mean()) for strength in strengths[:5]]
        assert changes[0] > 0 and changes == sorted(set(changes))


def test_statistics_are_each_colours():
    x = torch.randint(256, (7, 4, 4, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(
        statistics(x), [x.double().mean((0, 1, 2)), x.double().std((0, 1, 2), correction=0)], rtol=1e-6
    )


def test_outliers_are_unseen_classes_and_the_histograms_hold_them_all(tmp_path):
    job = Outliers(SAMPLE, 3, sums=2, max_epochs=1, outliers=HELD_OUT, images=30, long_run=50)
    assert job.inlier_images("train").y.max() == 2 and job.outlier_images(HELD_OUT, "test", 30).y.min() == 3
    sweep([job], tmp_path, Place(tmp_path, progress=False))
    table, histograms = read_table(tmp_path, "outliers").set_index("method"), read_table(tmp_path, "entropies")
    assert (histograms.groupby(["side", "method"])["count"].sum() == 30).all()
    run = Classifier(SAMPLE, 3, sums=2, max_epochs=1).train(Place(tmp_path))
    assert len(list(tmp_path.glob("*.safetensors"))) == 1
    seen = job.inlier_images("train").x.double()
    x = (job.outlier_images(HELD_OUT, "test", 30).x - seen.mean()) / seen.std()
    entropy = stats.entropy(pcnum.log_likelihood(run.circuit, x).detach().softmax(1), axis=1, base=3)
    assert table.loc["plain", "area_out"] == pytest.approx(100 * entropy.mean(), abs=0.01)
