"""The scores, the shifts, and the TDI experiments at a tiny size."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats

import pcnum
from pcnum.datasets.catalog import SAMPLE
from pcnum.experiments.sweep import RECORDED, Place, read_table, sweep
from pcnum.experiments.tdi.claims import report
from pcnum.experiments.tdi.copies import Copies
from pcnum.experiments.tdi.outliers import Outliers
from pcnum.experiments.tdi.profiles import papers_figures
from pcnum.experiments.tdi.rotation import rotated, variance_in_their_code
from pcnum.experiments.tdi.run import HELD_OUT, Classifier, load_images, statistics
from pcnum.experiments.tdi.shift import SHIFTS, shifted
from pcnum.experiments.tdi.tables import NO_DROPOUT, by_training, detection_scores
from pcnum.experiments.tdi.thresholds import detection, flagged
from pcnum.plots import detection as plots
from pcnum.publishing import gallery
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
    with pytest.raises(ValueError, match="has no held-out classes if the circuit learns 10"):
        Classifier(SAMPLE).outlier_images(HELD_OUT, "test", 30)
    sweep([job], tmp_path, Place(tmp_path, progress=False))
    table, histograms = read_table(tmp_path, "outliers").set_index("method"), read_table(tmp_path, "entropies")
    assert (histograms.groupby(["side", "method"])["count"].sum() == 30).all()
    run = Classifier(SAMPLE, 3, sums=2, max_epochs=1).train(Place(tmp_path))
    assert len(list(tmp_path.glob("*.safetensors"))) == 1
    seen = job.inlier_images("train").x.double()
    x = (job.outlier_images(HELD_OUT, "test", 30).x - seen.mean()) / seen.std()
    entropy = stats.entropy(pcnum.log_likelihood(run.circuit, x).detach().softmax(1), axis=1, base=3)
    assert table.loc["plain", "area_out"] == pytest.approx(100 * entropy.mean(), abs=0.01)


def test_rotation_takes_the_nearest_neighbour_and_fills_with_black():
    x = torch.randint(1, 256, (1, 28, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for degrees in range(0, 91, 5):
        theirs = np.asarray(Image.fromarray(x[0].numpy()).rotate(degrees, Image.Resampling.NEAREST))
        assert (rotated(x, degrees)[0].numpy() != theirs).sum() <= (28 if degrees == 45 else 0)  # ties on a diagonal
    assert torch.equal(rotated(torch.stack([x, x // 2], 3), 20)[..., 1], rotated(x // 2, 20))
    with pytest.raises(ValueError, match="degrees must be a finite number"):
        rotated(x, float("nan"))


def test_the_two_variances_against_their_formulas():
    mean, variance = torch.tensor([[0.7, 0.2, 0.05]]).double(), torch.tensor([[0.3, 0.01, 0.02]]).double()
    moments = pcnum.DropoutMoments(mean.log(), (variance / mean**2).log1p().diag_embed())
    total = mean.sum()
    for found, last in ((pcnum.taylor_posterior(moments).variance, total**2), (variance_in_their_code(moments), None)):
        terms = variance / mean**2 - 2 * variance / (mean * total) + variance.sum() / (last or mean.square().sum())
        np.testing.assert_allclose(found, (mean / total) ** 2 * terms, rtol=1e-12)


def test_flagged_shares_and_the_best_threshold_by_counting():
    chances = torch.tensor(np.random.default_rng(0).integers([0, 3], [8, 11], size=(60, 2)).T / 20)
    inside, outside = ({"plain": pcnum.Posterior(torch.stack([a, 1 - a], 1), torch.zeros(60, 2))} for a in chances)
    known, unknown = (stats.entropy([a, 1 - a], base=2) for a in chances.numpy())
    for row in flagged(inside, outside).iloc[:-1].itertuples():
        expected = [100 * (side >= row.threshold).mean() for side in (known, unknown)]
        assert [row.flagged_in, row.flagged_out] == pytest.approx(expected)
    best = detection(inside, outside, torch.ones(60, dtype=torch.int64)).iloc[0]
    peak = max(100 * ((unknown >= level).mean() - (known >= level).mean()) for level in np.linspace(0, 1, 1001))
    assert best["best_difference"] == pytest.approx(peak) == 100 - best["error_in"] - best["error_out"]


def test_a_set_that_is_sorted_by_class_gives_every_class(monkeypatch):
    test = pcnum.datasets.Split(torch.zeros(40, 28, 28), torch.arange(40) // 10)
    monkeypatch.setattr("pcnum.experiments.tdi.run.load_test_images", lambda name: (test, name))
    assert load_images("emnist-letters", "test", 4).y.tolist() == [0, 1, 2, 3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The jobs of the paper's figures, for a tiny circuit with dropout and its twin without."""
    folder = tmp_path_factory.mktemp("figures")
    models = [Classifier(SAMPLE, 3, sums=2, train_p=train_p, max_epochs=2) for train_p in (0.2, 0.0)]
    jobs = [job for model in models for job in papers_figures(model, [HELD_OUT], images=40, step=45)]
    sweep(jobs, folder, Place(folder, progress=False))
    return folder


def test_the_papers_figures_against_the_circuit_itself(folder):
    model = Classifier(SAMPLE, 3, sums=2, train_p=0.0, max_epochs=2)
    circuit, seen = model.train(Place(folder)).circuit, model.inlier_images("train").x.double()

    def nats(x, like):
        heads = pcnum.log_likelihood(circuit, (x - like.mean()) / like.std(correction=0))
        return stats.entropy(heads.detach().softmax(1), axis=1)

    unknown, turned = model.outlier_images(HELD_OUT, "test", 40).x, model.inlier_images("test").x[:40].rot90(1, (1, 2))
    areas = by_training(read_table(folder, "detection")).set_index(["curve", "standardised"])["area_out"].sort_index()
    for way, like in (("own", unknown.double()), ("training", seen)):
        assert areas[NO_DROPOUT, way] == pytest.approx(100 * nats(unknown, like).mean() / np.log(3), abs=0.01)
    points = by_training(read_table(folder, "rotation")).set_index(["curve", "degrees"])["entropy"].sort_index()
    assert points[NO_DROPOUT, 90] == pytest.approx(np.median(nats(turned, seen)), abs=1e-4)
    losses = read_table(folder, "classifier-curves").query("train_p == 0")["train_loss"]
    assert losses.tolist() == circuit.notes["history"]["train_loss"]


def test_the_figures_draw_the_rows_and_say_what_has_not_run(folder):
    table = read_table(folder, "flagged")
    tdi = table.query("train_p > 0 and method == 'TDI' and standardised == 'own'")
    drawn = [list(line.get_ydata()) for line in plots.flagged(table).axes[2].lines]
    assert drawn == [tdi["flagged_out"].tolist(), tdi["flagged_in"].tolist()]
    difference = plots.differences(table).axes[0].lines[2].get_ydata()
    np.testing.assert_array_equal(difference, tdi["flagged_out"] - tdi["flagged_in"])
    assert [text.get_text() for text in plots.flagged(tdi).axes[0].texts] == ["not run"]
    assert [len(panel.lines) for panel in plots.rotation(read_table(folder, "rotation")).axes] == [4, 3, 4]


def test_each_rate_and_recipe_has_rows_of_its_own_and_the_released_recipe_is_not_called_theirs(folder):
    table = read_table(folder, "detection")
    others = [table.query("train_p > 0").assign(p=0.5), table.assign(recipe="authors", source="A against B (part: 1)")]
    summary = detection_scores(pd.concat([table, *others], ignore_index=True))
    assert summary.groupby(["Training", "Outliers"], sort=False).size().to_dict() == {
        ("our recipe, 2 sums, 2 epochs, p = 0.2", HELD_OUT): 4,
        ("our recipe, 2 sums, 2 epochs, p = 0.2 and then 0.5", HELD_OUT): 4,
        ("our recipe at their rate, 2 sums, 2 epochs, p = 0.2", f"{HELD_OUT} (part)"): 4,
    }


def test_copying_shared_nodes_gives_the_variance_without_covariances_and_not_the_circuits_own(tmp_path):
    sweep([Copies()], tmp_path, Place(tmp_path))
    variance = read_table(tmp_path, "copies").set_index(["graph", "covariance"])["relative_variance"]
    assert variance["shared", "ignored"] == pytest.approx(variance["copied", "exact"], rel=1e-12)
    assert variance["shared", "exact"] > 1.1 * variance["shared", "ignored"]
    assert claim(tmp_path, "copying").verdict == "reproduced"


def test_a_stored_table_keeps_the_rows_of_a_method_that_is_not_offered_and_still_draws(tmp_path):
    for name, figure in (("outliers", "tdi-distance"), ("entropies", "tdi-thresholds"), ("shift", "tdi-rotation")):
        table = read_table(RECORDED, name)
        table = pd.concat([table, table.query("method == 'TDI'").assign(method="ours")], ignore_index=True)
        pcnum.write_results(table, tmp_path / f"{name}.csv")
        pd.testing.assert_frame_equal(pcnum.read_results(tmp_path / f"{name}.csv"), table)
        assert gallery.draw(figure, tmp_path).axes[0].lines


def claim(results, words):
    (found,) = [claim for claim in report(results).claims if words in claim.claim]
    return found


def invented(recipe, epochs, area, *, seed=0, accuracy=0.97):
    """Rows of `detection` in which the plain circuits have the area 20, and TDI has `area`."""
    model = Classifier("mnist", sums=20, recipe=recipe, max_epochs=epochs, seed=seed).settings
    rest = {"outliers": "kmnist", "p": 0.2, "standardised": "own", "accuracy": accuracy, "roc_auc": 0.9}
    numbers = ["area_in", "best_difference", "best_threshold", "error_in", "error_out", "deviation_in", "deviation_out"]
    rest |= dict.fromkeys(numbers, 0.5)
    return [
        model | rest | {"train_p": train_p, "method": method, "area_out": area if method == "TDI" else 20}
        for train_p in (0.2, 0.0)
        for method in ("plain", "TDI")
    ]


VERDICTS = {
    "doubled": (invented("tdi", 200, 45), "reproduced"),
    "a smaller gain": (invented("tdi", 200, 25), "partly"),
    "within the seeds' range": (invented("tdi", 200, 21), "inconclusive"),
    "a loss": (invented("tdi", 200, 15), "not reproduced"),
    "the released recipe": (invented("authors", 200, 45), "partly"),
    "cut short": (invented("tdi", 40, 45), "partly"),
    "still on the plateau": (invented("tdi", 200, 45, accuracy=0.4), "partly"),
}


@pytest.mark.parametrize(("rows", "expected"), VERDICTS.values(), ids=VERDICTS)
def test_their_recipe_decides_if_it_is_theirs_and_has_learned_and_else_ours_does(rows, expected, tmp_path):
    ours = invented("ours", 12, 30) + invented("ours", 12, 32, seed=1)
    pcnum.write_results(pd.DataFrame(ours + rows), tmp_path / "detection.csv")
    assert claim(tmp_path, "doubles the area under").verdict == expected


@pytest.mark.parametrize(
    ("peak", "threshold", "expected"), [(80, 0.6, "reproduced"), (40, 0.6, "partly"), (40, 0.01, "not reproduced")]
)
def test_both_the_height_and_the_place_of_the_peak_count(peak, threshold, expected, tmp_path):
    table = pd.DataFrame(invented("ours", 12, 30) + invented("ours", 12, 30, seed=1))
    table["best_difference"] = np.where(table["method"] == "TDI", peak, 50)
    table["best_threshold"] = np.where(table["method"] == "TDI", threshold, 0.05)
    pcnum.write_results(table, tmp_path / "detection.csv")
    assert claim(tmp_path, "at a higher threshold").verdict == expected


@pytest.mark.parametrize(
    ("plain", "tdi", "expected"), [(0.97, 0.965, "reproduced"), (0.93, 0.93, "partly"), (0.97, 0.93, "not reproduced")]
)
def test_accuracy_that_the_training_loses_is_not_held_against_tdis_pass(plain, tdi, expected, tmp_path):
    rest = {"p": 0.2, "entropy": 0.1, "deviation": 0.1, "deviation_in_their_code": 0.1}
    rows = [
        Classifier("mnist", sums=20, train_p=train_p, seed=seed).settings
        | {"method": method, "accuracy": accuracy, "degrees": degrees}
        | rest
        for train_p, method, accuracy in ((0.0, "plain", 0.97), (0.2, "plain", plain), (0.2, "TDI", tdi))
        for seed in (0, 1)
        for degrees in (0, 45, 90)
    ]
    pcnum.write_results(pd.DataFrame(rows), tmp_path / "rotation.csv")
    assert claim(tmp_path, "retains the accuracy").verdict == expected


def test_without_results_no_claim_has_a_verdict_and_each_has_its_place(tmp_path):
    found = report(tmp_path)
    assert all(claim.place and claim.verdict == "not run" for claim in found.claims)
    assert sum(claim.main for claim in found.claims) == 5 and {item.ours for item in found.experiments} == {"not run"}


@pytest.mark.parametrize(("power", "expected"), [(0.49, "inconclusive"), (1, "reproduced"), (2, "not reproduced")])
def test_only_a_power_near_1_shows_a_linear_cost(power, expected, tmp_path):
    rows = [
        {"device": "cpu", "sums": sums, "contestant": name, "value": sums ** (3 * power), "speedup": 2}
        for sums in (5, 20)
        for name in ("ignored", "exact")
    ]
    pcnum.write_results(pd.DataFrame(rows), tmp_path / "dropout-speed.csv")
    assert claim(tmp_path, "the cost is linear").verdict == expected
