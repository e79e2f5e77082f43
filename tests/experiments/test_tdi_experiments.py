"""The TDI study at a tiny size, its figures against its tables, and the rules of its verdicts."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats

import pcnum
from pcnum.datasets.catalog import SAMPLE
from pcnum.experiments import tdi
from pcnum.experiments.catalog import EXPERIMENTS, STUDIES
from pcnum.experiments.experiment import Results
from pcnum.experiments.sweep import RECORDED, Place, sweep
from pcnum.experiments.tdi import passes
from pcnum.experiments.tdi.classifier import Classifier, twins
from pcnum.experiments.tdi.data import HELD_OUT, Data, self_standardised
from pcnum.experiments.tdi.flagged import Thresholds
from pcnum.experiments.tdi.rates import Outliers
from pcnum.experiments.tdi.rotation import Rotation
from pcnum.experiments.tdi.shift import Shift

TINY, DATA = Classifier(SAMPLE, 3, sums=2, max_epochs=2), Data(SAMPLE, 3, {})


def test_shifts_grow_with_their_severity():
    x = DATA.inliers("test", 10).x
    for name, (_, strengths) in tdi.SHIFTS.items():
        changes = [float((tdi.shifted(x, name, strength).float() - x).abs().mean()) for strength in strengths]
        assert changes[0] > 0 and changes == sorted(set(changes))
    with pytest.raises(ValueError, match="grey images"):
        tdi.shifted(x / 255, "blur", 1)


def test_rotation_takes_the_nearest_neighbour_and_fills_with_black():
    x = torch.randint(1, 256, (1, 28, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for degrees in range(0, 91, 5):
        theirs = np.asarray(Image.fromarray(x[0].numpy()).rotate(degrees, Image.Resampling.NEAREST))
        assert (tdi.rotated(x, degrees)[0].numpy() != theirs).sum() <= (
            28 if degrees == 45 else 0
        )  # ties on a diagonal
    assert torch.equal(tdi.rotated(torch.stack([x, x // 2], 3), 20)[..., 1], tdi.rotated(x // 2, 20))
    with pytest.raises(ValueError, match="degrees must be a finite number"):
        tdi.rotated(x, float("nan"))


def test_each_colour_and_each_column_is_standardised_apart():
    rng = np.random.default_rng(0)
    photos, table = rng.integers(256, size=(7, 4, 4, 3), dtype=np.uint8), rng.normal([1.7e9, 0], [1, 1e-3], (9, 2))
    for x, axes in ((photos, (0, 1, 2)), (table, 0)):
        np.testing.assert_allclose(self_standardised(torch.tensor(x), ""), stats.zscore(x, axes), atol=1e-5)
    assert not self_standardised(torch.ones(3, 2), "").any()


def test_outliers_are_unseen_classes_and_a_sorted_set_gives_every_class(monkeypatch):
    assert DATA.inliers("train").y.max() == 2 and DATA.outliers(HELD_OUT, 30).y.min() == 3
    with pytest.raises(ValueError, match="no held-out classes"):
        Data(SAMPLE, 10, {}).outliers(HELD_OUT, 30)
    test = pcnum.datasets.Split(torch.zeros(40, 28, 28), torch.arange(40) // 10)
    monkeypatch.setattr("pcnum.experiments.tdi.data.load_test_images", lambda name: (test, name))
    assert DATA.outliers("emnist-letters", 4).y.tolist() == [0, 1, 2, 3]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The jobs of the figures, for a tiny circuit with dropout and its twin without."""
    folder = tmp_path_factory.mktemp("figures")
    jobs = [Thresholds(**model.model, outliers=HELD_OUT, images=150) for model in twins(TINY)]
    jobs += [Rotation(**model.model, images=40, step=90) for model in twins(TINY)]
    jobs += [
        Outliers(**TINY.model, outliers=HELD_OUT, images=150, long_run=50),
        Shift(**TINY.model, images=40, every=5),
    ]
    sweep(jobs, folder, Place(folder, progress=False))
    return Results(folder)


def test_the_rows_against_the_circuit_itself(results):
    assert len(list(results.folder.glob("*.safetensors"))) == 2
    circuit, seen = TINY.train(Place(results.folder)).circuit, DATA.inliers("train").x.double()

    def nats(x, like=seen):
        heads = pcnum.log_likelihood(circuit, (x - like.mean()) / like.std(correction=0))
        return stats.entropy(heads.detach().softmax(1), axis=1)

    def plain(table, column, **settings):
        return results.rows(table, method="plain", train_p=0.2, **settings)[column].item()

    unknown, known, share = DATA.outliers(HELD_OUT, 150).x, DATA.inliers("test", 40).x, 1 / np.log(3)
    assert plain("outliers", "area_out") == pytest.approx(100 * share * nats(unknown).mean(), abs=0.01)
    own = share * nats(unknown, unknown.double())
    assert plain("detection", "area_out") == pytest.approx(100 * own.mean(), abs=0.01)
    curve = results.rows("flagged", method="plain", train_p=0.2)
    counted = 100 * (own >= curve["threshold"].to_numpy()[:, None]).mean(1)
    assert len(curve) < 110 and np.abs(curve["flagged_out"] - counted).max() < 1  # rounding can move one image
    assert plain("rotation", "entropy", degrees=90) == pytest.approx(np.median(nats(known.rot90(1, (1, 2)))), abs=1e-4)
    blurred = share * nats(tdi.shifted(known, "blur", 3))
    assert plain("shift", "mean_entropy", severity=5) == pytest.approx(blurred.mean(), abs=1e-4)


def test_a_row_of_passes_has_the_mean_of_its_repeats_and_their_standard_error(results, monkeypatch):
    for name, value in {"PASSES": [3], "STRATIFIED_PASSES": [5], "REPEATS": 2}.items():
        monkeypatch.setattr(passes, name, value)
    job, place = passes.Passes(**TINY.model, outliers=HELD_OUT, images=6, long_run=40), Place(results.folder)
    threads, circuit = torch.get_num_threads(), TINY.train(place).circuit
    table = job.perform(place)["passes"]
    assert torch.get_num_threads() == threads and table["hardware"].str.endswith(" 1 thread").all()
    x = tdi.standardised(circuit, DATA.outliers(HELD_OUT, 6).x)

    def mean(count, **options):
        return pcnum.monte_carlo_posterior(circuit, x, 0.2, "node", count, root=False, **options).mean

    distances = [float((mean(5, seed=seed, stratified=True) - mean(40)).abs().sum()) / 12 for seed in (1, 2)]
    found = table.iloc[-1][["distance_out", "distance_out_error"]].tolist()
    assert found == pytest.approx([np.mean(distances), np.ptp(distances) / 2], abs=1e-4)


def test_the_finding_needs_a_match_on_both_sets_and_says_which_way_it_fell(tmp_path):
    rows = [("plain", 1, 0.1, 0.05, 0.05), ("TDI", 1, 0.2, 0.04, 0.06), ("Monte Carlo", 100, 4.0, 0.02, 0.02)]
    rows += [("Monte Carlo, stratified", n, n / 30, 0.01, far) for n, far in ((20, 0.03), (30, 0.02), (40, 0.01))]
    table = pd.DataFrame(rows, columns=["method", "passes", "ms_an_image", "distance_in", "distance_out"])
    pcnum.write_results(table.assign(**passes.Passes("mnist", outliers="kmnist").settings), tmp_path / "passes.csv")
    caption = passes.caption(Results(tmp_path))
    assert all(words in caption for words in ("20 times", "on one set only", "30 passes", "in 25% of the time"))


def test_figure_3_peaks_where_its_table_does(results):
    recorded = Results(RECORDED).rows("detection", dataset="svhn-part", outliers="cifar100", seed=0)
    for folder, rows in ((RECORDED, recorded), (results.folder, results["detection"])):
        rows = rows.query("train_p > 0 or method == 'plain'").sort_values("train_p", kind="stable")
        lines = EXPERIMENTS["tdi-figure-3"].figure(Results(folder)).axes[0].lines
        np.testing.assert_allclose([max(line.get_ydata()) for line in lines], rows["best_difference"])


def test_each_rate_has_rows_of_its_own_and_a_stored_recipe_is_not_called_theirs(results, tmp_path):
    table = results["detection"]
    others = [table.query("train_p > 0").assign(p=0.5), table.assign(recipe="authors", source="A against B (part: 1)")]
    pcnum.write_results(pd.concat([table, table.assign(standardised="training"), *others]), tmp_path / "detection.csv")
    summary = EXPERIMENTS["tdi-figure-3"].table(Results(tmp_path))
    assert summary.groupby(["Training", "Outliers"], sort=False).size().to_dict() == {
        ("our recipe, 2 sums, 2 epochs, p = 0.2", HELD_OUT): 4,
        ("our recipe, 2 sums, 2 epochs, p = 0.2 and then 0.5", HELD_OUT): 4,
        ("the recipe “authors”, 2 sums, 2 epochs, p = 0.2", f"{HELD_OUT} (part)"): 4,
    }


def test_the_first_releases_tables_still_draw_without_their_other_methods(tmp_path):
    for name, figure in (("outliers", "tdi-rates"), ("shift", "tdi-corruptions"), ("passes", "tdi-passes")):
        table = Results(RECORDED)[name].query("method != 'Monte Carlo, stratified'")
        table = pd.concat([table, table.query("method == 'TDI'").assign(method="ours")])
        pcnum.write_results(table.drop(columns=table.filter(like="_error")), tmp_path / f"{name}.csv")
        (legend,) = EXPERIMENTS[figure].figure(Results(tmp_path)).legends
        assert [text.get_text() for text in legend.texts] == ["plain", "TDI", "Monte Carlo"]


def test_a_readers_table_of_numbers_goes_through_the_study(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(300) // 150
    x = rng.normal(1.7e9 + 4 * y[:, None], 1, (300, 5))  # sorted by class, and too large for float32
    given = {"ARRAYS": (x, y), "OUTLIERS": rng.normal(1.7e9 + 2, 0.3, (30, 5)), "CLASSES": 2, "SUMS": 2, "EPOCHS": 12}
    yours = pcnum.notebook.Yours(device="cpu", kept=tmp_path, **given)
    yours.run("tdi-figure-1")
    rows = yours["detection"]
    assert (rows[["accuracy", "roc_auc"]] > 0.9).all(axis=None) and set(rows["images_in"]) == {60}
    assert "your arrays, your outliers" in yours.show("tdi-figure-3").get_suptitle()
    for changes, message in [
        ({"CLASSES": 3}, "no training input of your arrays has the label 2"),
        ({"P": 0}, "P must be above 0"),
        ({"ARRAYS": (x, y.astype(str))}, "ARRAYS: y must hold real numbers.*factorize"),
        ({"OUTLIERS": x[:, :2]}, r"an outlier has the shape \[2\]"),
        ({"OUTLIERS": "held out"}, "OUTLIERS, unless it is an array, must be one of held-out classes, .*lsun"),
        ({"ARRAYS": (x * np.nan, y)}, "x in ARRAYS holds a NaN"),
        ({"ARRAYS": x}, "a pair"),
    ]:
        with pytest.raises(ValueError, match=message):
            yours.run("tdi-figure-1", **changes)


def test_a_readers_outliers_are_matched_to_the_inliers_by_their_columns_names():
    x = pd.DataFrame(np.arange(30).reshape(10, 3), columns=list("abc"))

    def outliers(frame):
        return tdi.load_outliers(pcnum.notebook.Yours(ARRAYS=(x, [0, 1] * 5), CLASSES=2, OUTLIERS=frame).parameters)

    assert outliers(x[["c", "a", "b"]]).tolist() == x.to_numpy().tolist()
    with pytest.raises(ValueError, match="the outliers have the columns"):
        outliers(x.rename(columns={"a": "d"}))


def verdict(table, folder, words):
    pcnum.write_results(pd.DataFrame(table), folder / "detection.csv")
    (found,) = [claim for each in STUDIES["tdi"] for claim in each.claims(Results(folder)) if words in claim.claim]
    return found.verdict


def invented(recipe, epochs, area, *, seed=0, accuracy=0.97):
    """Rows of `detection` in which the plain circuits have the area 20, and TDI has `area`."""
    model = Classifier("mnist", sums=20, recipe=recipe, max_epochs=epochs, seed=seed).settings
    rest = {"outliers": "kmnist", "p": 0.2, "standardised": "own", "accuracy": accuracy, "roc_auc": 0.9}
    numbers = ["area_in", "best_difference", "best_threshold", "error_in", "error_out", "deviation_in", "deviation_out"]
    rest |= dict.fromkeys(numbers, 0.5) | {"images": 10_000}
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
    assert verdict(ours + rows, tmp_path, "doubles") == expected


def test_the_part_of_svhn_decides_by_all_its_seeds_unless_it_was_cut_short(tmp_path):
    mnist = invented("ours", 12, 10) + invented("ours", 12, 11, seed=1)
    for epochs, expected in ((2, "not reproduced"), (40, "reproduced")):
        seeds = [invented("ours", epochs, area, seed=seed, accuracy=0.6) for seed, area in enumerate([38, 42, 43])]
        part = pd.DataFrame(sum(seeds, [])).assign(dataset="svhn-part", p=0.1).replace({"train_p": {0.2: 0.1}})
        assert verdict(pd.concat([pd.DataFrame(mnist), part]).assign(source="A"), tmp_path, "doubles") == expected
    table = EXPERIMENTS["tdi-figure-1"].table(Results(tmp_path)).set_index(["Run", "Score"])
    assert table.loc[("SVHN (part), 3 seeds", "Area, KMNIST")].tolist() == ["20.0", "20.0", "38.0 to 43.0", ""]


@pytest.mark.parametrize(
    ("peak", "threshold", "expected"), [(80, 0.6, "reproduced"), (40, 0.6, "partly"), (40, 0.01, "not reproduced")]
)
def test_both_the_height_and_the_place_of_the_peak_count(peak, threshold, expected, tmp_path):
    table = pd.DataFrame(invented("ours", 12, 30) + invented("ours", 12, 30, seed=1))
    table["best_difference"] = np.where(table["method"] == "TDI", peak, 50)
    table["best_threshold"] = np.where(table["method"] == "TDI", threshold, 0.05)
    assert verdict(table, tmp_path, "at a higher threshold") == expected
