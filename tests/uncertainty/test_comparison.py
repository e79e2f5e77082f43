"""`tdi_posterior`, `compare_dropout` and their figures, on a table of numbers, against formulas and counting."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pcnum

RNG = np.random.default_rng(0)
LEAVES, LOWER, ROOT = (RNG.dirichlet(np.ones(n), size) for n, size in ((4, 3), (3, 2), (2, 3)))
SMALL = pcnum.Circuit.from_arrays([LEAVES], [([[0]], [LOWER]), ([[1]], [ROOT])])
VALUES = np.arange(4)[:, None]


def taylor_by_hand(leaves, p):
    """The paper's equations, for values [inputs, 3] under two sums that drop and a root that does not."""
    mean, variance = (1 - p) * leaves @ LOWER.T, p * (1 - p) * leaves**2 @ LOWER.T**2
    mean, variance = mean @ ROOT.T, variance @ ROOT.T**2
    total, spread = mean.sum(1, keepdims=True), variance.sum(1, keepdims=True)
    terms = variance / mean**2 - 2 * variance / (mean * total) + spread / total**2
    return mean / total - variance / total**2 + spread * mean / total**3, (mean / total) ** 2 * terms


@pytest.mark.parametrize("p", [0.0, 0.2, 0.999])
def test_tdi_is_the_papers_expansion_with_its_negative_entries_removed(p):
    mean, variance = taylor_by_hand(LEAVES.T, p)
    assert (mean < 0).any() == (p > 0.9)
    found = pcnum.tdi_posterior(SMALL, VALUES, p)
    np.testing.assert_allclose(found.mean, mean.clip(0) / mean.clip(0).sum(1, keepdims=True), atol=1e-4)
    np.testing.assert_allclose(found.variance, variance, rtol=1e-4, atol=1e-7)
    row = pcnum.compare_dropout(SMALL, VALUES, None, p, passes=[]).set_index("method").loc["TDI"]
    assert row["left_simplex_in"] == (mean < 0).any(1).sum()


def test_monte_carlo_and_the_distances_against_every_mask():
    masks = np.array(list(itertools.product([0, 1], repeat=3)))[1:]  # a pass that drops all is left out
    chances = np.where(masks, 0.7, 0.3).prod(1)
    heads = (masks[:, None] * LEAVES.T) @ LOWER.T @ ROOT.T
    limit = np.average(heads / heads.sum(2, keepdims=True), 0, chances)
    plain = heads[-1] / heads[-1].sum(1, keepdims=True)
    table = pcnum.compare_dropout(SMALL, VALUES[:2], VALUES[2:], 0.3, passes=9000, stratified=9000, long_run=9000)
    for row in table[2:].itertuples():
        np.testing.assert_allclose(
            row.entropies_in + row.entropies_out, stats.entropy(limit, axis=1, base=3), atol=3e-3
        )
        assert 0 < row.distance_out < 3e-3  # the long run has other masks
    assert table["distance_out"][0] == pytest.approx(np.abs(plain - limit)[2:].sum(1).mean() / 2, abs=2e-3)


@pytest.fixture(scope="module")
def measurements():
    """A classifier of two classes of six named columns, its test rows with their labels, and outliers."""
    rng, names = np.random.default_rng(1), list("abcdef")
    y = np.arange(360) % 2
    x = pd.DataFrame(rng.normal(y[:, None] - 0.5, 0.7, (360, 6)), columns=names)
    circuit = pcnum.rat_spn(6, 2, depth=2, repetitions=2, sums=3, leaves=3)
    pcnum.fit_classifier(circuit, x[:300], y[:300], epochs=5, batch_size=30, leaf_lr=0.05, progress=False)
    return circuit, x[300:], y[300:], pd.DataFrame(rng.normal(0, 0.3, (40, 6)), columns=names)


@pytest.fixture(scope="module")
def table(measurements):
    circuit, inliers, labels, outliers = measurements
    return pcnum.compare_dropout(circuit, inliers, outliers, labels=labels)


def test_the_scores_against_counting(measurements, table):
    circuit, inliers, labels, outliers = measurements
    assert table["method"].tolist() == ["plain", "TDI", "Monte Carlo"] and (table["ms_an_input"] > 0).all()
    plain = [pcnum.log_likelihood(circuit, x).detach().softmax(1) for x in (inliers, outliers)]
    tdi = [pcnum.tdi_posterior(circuit, x).mean for x in (inliers, outliers)]
    for row, means in zip(table[:2].itertuples(), (plain, tdi), strict=True):
        known, unknown = (stats.entropy(mean, axis=1, base=2) for mean in means)
        assert 0.8 < row.accuracy == (means[0].argmax(1).numpy() == labels).mean()
        assert [row.area_in, row.area_out] == pytest.approx([100 * known.mean(), 100 * unknown.mean()], abs=1e-3)
        assert 0.7 < row.roc_auc == pytest.approx(stats.mannwhitneyu(unknown, known).statistic / (60 * 40))
        assert row.best_difference == pytest.approx(100 * stats.ks_2samp(known, unknown, "greater").statistic)
        assert row.error_in == pytest.approx(100 * (known >= row.best_threshold - 1e-5).mean())
        assert row.best_difference == pytest.approx(100 - row.error_in - row.error_out)


def test_a_frames_gaps_are_marginalised(measurements):
    circuit, inliers, _, outliers = measurements
    with pytest.warns(pcnum.DataWarning, match="40 cells read as missing"):
        found = pcnum.compare_dropout(circuit, inliers, outliers.assign(a=np.nan), passes=[])["entropies_out"][0]
    mean = pcnum.posterior(circuit, outliers.to_numpy(), observed=np.arange(6) > 0).mean
    np.testing.assert_allclose(found, stats.entropy(mean, axis=1, base=2), atol=1e-6)


def test_the_curves_come_from_the_scores_also_after_a_file(table, tmp_path):
    pcnum.write_results(table, tmp_path / "table.csv")
    stored = pcnum.read_results(tmp_path / "table.csv").assign(outliers="$5 or $6")
    difference = pcnum.plots.flagged_difference(stored)
    for row, line, panel in zip(
        table.itertuples(), difference.axes[0].lines, pcnum.plots.flagged(stored).axes, strict=True
    ):
        assert tuple(line.get_xydata()[line.get_markevery()][0]) == (row.best_threshold, row.best_difference)
        for curve, area in zip(panel.lines, (row.area_out, row.area_in), strict=True):
            thresholds, shares = curve.get_data()
            assert np.diff(thresholds) @ np.asarray(shares)[1:] == pytest.approx(area)
    assert difference.axes[0].get_title() == r"\$5 or \$6"


def test_repeats_are_averaged_and_numbers_of_passes_are_kept_apart():
    table = pcnum.compare_dropout(SMALL, VALUES, None, passes=[20, 40], long_run=99, repeats=2)
    means = table.query("method == 'Monte Carlo'").groupby("passes")[["distance_in", "area_in"]].mean()
    (panel,) = pcnum.plots.distance_by_time(table).axes
    np.testing.assert_allclose(panel.containers[2].lines[0].get_ydata().astype(float), means["distance_in"])
    lines = pcnum.plots.scores_by(table, "p", ["area_in"]).axes[0].lines
    np.testing.assert_allclose([line.get_ydata()[0] for line in lines[2:]], means["area_in"])
    assert len(pcnum.plots.scores_by(table, "p").axes) == 2  # without labels there is no accuracy
    with pytest.raises(ValueError, match=r"must be one of .*area_in.*, not 'area'"):
        pcnum.plots.scores_by(table, "p", "area")
    with pytest.raises(ValueError, match="give compare_dropout some `outliers`"):
        pcnum.plots.flagged(table)
    with pytest.raises(ValueError, match="several rates p"):
        pcnum.plots.distance_by_time(pd.concat([table, table.assign(p=0.5)]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outliers": [[7]]}, "with x as the outliers"),
        ({"inliers": np.zeros((0, 1), int)}, "with x as the inliers: x holds no inputs"),
        ({"labels": [0, 1]}, "one label for each of the 4 inputs"),
        ({"p": 1}, "p must be a share"),
        ({"passes": [10, 0]}, "passes must be a whole number"),
        ({"priors": [1]}, "^priors must be"),
        ({"long_run": -1}, "long_run must be a whole number"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        pcnum.compare_dropout(SMALL, **{"inliers": VALUES, "outliers": VALUES} | changes)
