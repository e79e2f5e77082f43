"""The density figures draw any run, and label the ones that are not the paper's."""

from dataclasses import replace

import pandas as pd
import pytest

from pcnum import plots
from pcnum.experiments.noflo.run import Run
from pcnum.plots.density import usual_curves
from pcnum.plots.style import NothingToDraw

USUAL = Run("mnist")
ODD = Run("mine", "cross", 3, lr=0.3, max_epochs=1, seed=7, init="uniform")
OURS = replace(USUAL, recipe="em-wide", components=512, lr=0.8, smoothing=2.0, max_epochs=9)


def density(bpds):
    return pd.DataFrame([run.settings | {"test_bpd": bpd, "stopped_by": "patience"} for run, bpd in bpds.items()])


def labels(panel):
    return [label.get_text() for label in panel.get_yticklabels()]


def marks(panel):
    """The x of the filled marks and of the hollow ones, which are the paper's."""
    lines = [line for line in panel.lines if line.get_marker() not in ("None", "|", "")]
    hollow = [line for line in lines if line.get_markerfacecolor() == "none"]
    return tuple(sorted(line.get_xdata()[0] for line in part) for part in (set(lines) - set(hollow), hollow))


def test_a_run_that_is_no_cell_of_the_papers_is_drawn_without_its_numbers():
    table = density({ODD: 4.0, replace(ODD, scheme="LogSumExp"): 4.0001})
    figure = plots.density_cells(table)
    assert marks(figure.axes[0]) == ([4.0, 4.0001], []) and "paper" not in figure.get_suptitle()
    low, high = figure.axes[0].get_xlim()
    assert high - low > 0.06, "a difference in the last digits must not look like the paper's gap"
    assert plots.tree_evidence(table).axes[0].lines[0].get_ydata()[0] == pytest.approx(4.00005)


def test_seeds_are_averaged_and_the_slip_and_a_part_of_a_set_stand_apart():
    runs = {USUAL: 1.0, replace(USUAL, seed=1): 1.5, replace(USUAL, scheme="SumInThreeWay"): 0.5, OURS: 0.1}
    figure = plots.density_cells(density(runs | {Run("emnist-mnist-part"): 2.0}))
    assert [marks(panel) for panel in figure.axes] == [([0.5, 1.25], [1.18, 1.22]), ([2.0], [])]
    assert "trained with SumInThreeWay" in [text.get_text() for text in figure.legends[0].texts]


def test_the_trees_are_compared_at_one_size_and_without_the_slip():
    runs = {USUAL: 1.2, replace(USUAL, tree="halves"): 1.5, replace(USUAL, scheme="SumInThreeWay"): 0.5}
    others = {replace(USUAL, components=8): 9.0, replace(USUAL, lr=0.1): 9.0, Run("emnist-mnist-part"): 9.0}
    (panel,) = plots.tree_evidence(density(runs | others)).axes
    assert [line.get_ydata()[0] for line in panel.lines] == [1.2, 1.5] and len(panel.patches) == 2


def test_every_recipe_of_ours_is_named_with_its_size_and_what_tells_its_runs_apart():
    table = density({USUAL: 1.3, OURS: 1.05, replace(OURS, smoothing=3.0): 1.06, replace(USUAL, recipe="em"): 1.25})
    (panel,) = plots.recipes(table).axes
    drawn = dict(zip(labels(panel), (line.get_xdata()[0] for line in panel.lines), strict=True))
    assert {name: bpd for name, bpd in drawn.items() if name.startswith("ours")} == {
        "ours, recipe em-wide, C = 512, smoothing 2.0": 1.05,
        "ours, recipe em-wide, C = 512, smoothing 3.0": 1.06,
        "ours, recipe em, C = 64": 1.25,
        "ours, Adam from a normal start, C = 64": 1.3,
    }
    assert marks(plots.recipes(density({OURS: 1.05})).axes[0])[0] == [1.05]
    with pytest.raises(NothingToDraw):
        plots.recipes(density({USUAL: 1.3}))


def test_the_curves_are_the_usual_runs_or_else_whichever_there_are():
    others = [replace(USUAL, seed=1), replace(USUAL, components=8), replace(USUAL, init="uniform")]
    runs = {USUAL: 1.0, OURS: 2.0, ODD: 3.0} | dict.fromkeys(others, 9.0)
    table = density(runs).eval("validation_bpd = test_bpd").assign(train_bpd=0.5, epoch=1, kept=True)
    figure = usual_curves(table)
    solid = [sorted(line.get_ydata()[0] for line in panel.lines[::3]) for panel in figure.axes]
    assert solid == [[1.0, 2.0], [3.0]]
    assert "our recipe em-wide, C = 512" in [text.get_text() for text in figure.legends[0].texts]


def test_each_run_has_its_own_row_of_samples():
    table = pd.DataFrame([replace(ODD, pixels="1x1", seed=seed).settings | {"image": "ff"} for seed in (1, 2)])
    assert [name[-6:] for name in labels(plots.samples(table).axes[0])] == ["seed 1", "seed 2"]
