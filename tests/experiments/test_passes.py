"""The comparison of posteriors at equal cost, and its figure."""

import numpy as np
import pandas as pd
import pytest
import torch

import pcnum
from pcnum.datasets.catalog import SAMPLE
from pcnum.experiments.sweep import Place
from pcnum.experiments.tdi import workings
from pcnum.experiments.tdi.run import HELD_OUT, MONTE_CARLO, Trained
from pcnum.experiments.tdi.workings import STRATIFIED, Passes, cheapest_matches
from pcnum.plots import moments


def test_a_row_has_the_mean_of_its_seeds_and_their_standard_error(tmp_path, monkeypatch):
    monkeypatch.setattr(workings, "PASS_COUNTS", {MONTE_CARLO: (3,), STRATIFIED: (5,)})
    monkeypatch.setattr(workings, "SEEDS", (1, 2))
    job, threads = Passes(SAMPLE, 3, outliers=HELD_OUT, images=6, long_run=40), torch.get_num_threads()
    circuit = pcnum.rat_spn((28, 28), 3, depth=2, sums=3, leaves=3)
    circuit.notes["standard"] = [[73.0], [90.0]]
    table = job.perform(Place(tmp_path, circuit=circuit))["passes"].set_index("method")
    assert torch.get_num_threads() == threads and table["hardware"].str.endswith(" 1 thread").all()
    x = Trained(circuit).standardise(job.test_sets().outliers.x)

    def mean(passes, **options):
        return pcnum.monte_carlo_posterior(circuit, x, 0.2, "node", passes, root=False, **options).mean

    distances = [float((mean(5, seed=seed, stratified=True) - mean(40)).abs().sum()) / 12 for seed in (1, 2)]
    found = table.loc[STRATIFIED, ["distance_out", "distance_out_error"]].tolist()
    assert found == pytest.approx([np.mean(distances), np.ptp(distances) / 2], abs=1e-5)


def test_a_match_must_hold_on_both_sets_and_reaches_the_title():
    rows = [
        (MONTE_CARLO, 30, 1.5, 0.04, 0.04),
        (MONTE_CARLO, 100, 4.0, 0.02, 0.02),
        (STRATIFIED, 20, 0.5, 0.01, 0.03),
        (STRATIFIED, 30, 1.0, 0.01, 0.02),
        (STRATIFIED, 40, 2.0, 0.01, 0.01),
    ]
    table = pd.DataFrame(rows, columns=["method", "passes", "ms_an_image", "distance_in", "distance_out"])
    table = table.assign(**Passes("mnist").settings)
    assert cheapest_matches(table)[["passes", "share_of_time"]].values.tolist() == [[30, 0.25]]
    assert "in 25% of the time" in moments.passes(table).get_suptitle()
    for without in (table[:3], table[:2]):  # no match, and a table of the first release
        assert moments.passes(without).get_suptitle().startswith("Distance from")
