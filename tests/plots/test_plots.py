"""Figures show the numbers of their tables, and experiments make the tables that they promise."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.colors import to_hex

import pcnum
from pcnum import experiments, plots
from pcnum.plots.style import lines, picture, style


class Odd(pcnum.NoFlo):
    name = r"_cost $\frac{$"


@pytest.fixture(scope="module")
def found():
    circuit, x = pcnum.Circuit.random(pcnum.image_tree(3, 4), 2, 50), np.arange(24).reshape(2, 3, 4)
    return pcnum.examine(circuit, x, [pcnum.Linear(), pcnum.NoFlo(), Odd()], ["float32", "float16"], source=r"$\bad$")


def test_error_and_bound_are_drawn_and_lost_values_marked(found):
    single, half = plots.error_by_layer(found.layers).axes
    rows = found.layers.query("scheme == 'NoFlo' and dtype == 'float32'")
    error, median, bound, lost = single.lines[4:8]
    drawn = [line.get_ydata() for line in (error, median, bound)]
    np.testing.assert_array_equal(drawn, rows[["max_error", "median_error", "bound"]].T)
    assert error.get_color() == bound.get_color() == half.lines[4].get_color() != single.lines[0].get_color()
    assert not len(lost.get_xdata())
    failed = found.layers.query("scheme == 'Linear' and dtype == 'float16' and underflowed > 0")["layer"].tolist()
    assert failed and list(half.lines[3].get_xdata()) == failed
    local = plots.error_by_layer(found.layers, local=True).axes[0].lines[3]
    np.testing.assert_array_equal(local.get_ydata(), rows["max_local_error"])
    gradient = plots.error_by_layer(found.layers, column="gradient_error").axes[0].lines[2]
    np.testing.assert_array_equal(gradient.get_ydata(), rows["gradient_error"])
    for options, message in [({"column": "failure"}, "needs numbers"), ({"column": "bias", "local": True}, "only one")]:
        with pytest.raises(ValueError, match=message):
            plots.error_by_layer(found.layers, **options)


def test_the_map_is_the_image_upright(found):
    picture = plots.error_map(found.variables).axes[1].images[0].get_array()
    expected = found.variables.query("scheme == 'NoFlo' and dtype == 'float32'")["contribution"]
    np.testing.assert_array_equal(picture, expected.to_numpy().reshape(3, 4))


def test_users_text_stays_text_and_a_stored_table_draws_again(found, tmp_path):
    pcnum.write_results(found.layers, tmp_path / "probe.csv")
    figure = plots.error_by_layer(pcnum.read_results(tmp_path / "probe.csv"), title="$x^$")
    plots.save(figure, tmp_path / "new" / "figure.pdf")
    plots.save(plots.error_map(found.variables), tmp_path / "new" / "map.png")
    assert sorted(file.read_bytes()[:4] for file in (tmp_path / "new").iterdir()) == [b"%PDF", b"\x89PNG"]
    assert Odd.name in [text.get_text().replace(r"\$", "$") for text in figure.legends[0].texts]


def test_a_caption_names_the_data_and_only_a_users_title_is_drawn(found):
    plain, titled = (plots.error_by_layer(found.layers, title=title) for title in (None, "Mine"))
    assert r"($\bad$; inputs: 2; against double-double" in plain.get_suptitle() and titled.get_suptitle() == "Mine"
    assert [[text.get_visible() for text in figure.texts] for figure in (plain, titled)] == [[False], [True]]


@pytest.mark.parametrize("lost", [math.nan, math.inf])
def test_lines_show_every_row_exactly_and_do_not_bridge_a_lost_one(lost):
    table = pd.DataFrame({"x": [0, 0, 1, 2, 0], "y": [0, 1, lost, 3, 4], "by": ["NoFlo"] * 4 + ["Linear"]})
    panel = picture().subplots()
    lines(panel, table, "x", "y", "by")
    drawn = [(to_hex(line.get_color()), list(line.get_ydata())) for line in panel.lines]
    assert drawn == [("#d55e00", [0, 1]), ("#d55e00", [3]), ("#999999", [4])]


def test_users_schemes_get_and_keep_colours_of_their_own(monkeypatch):
    monkeypatch.setattr("pcnum.plots.style._STYLES", {"NoFlo": ("#D55E00", "^")})
    names = ["NoFlo", *"abcdefg"]
    colours = [style(name)["color"] for name in names]
    assert len(set(colours)) == len(names) and colours[::-1] == [style(name)["color"] for name in names[::-1]]


def test_a_table_that_cannot_be_drawn_is_refused(found):
    with pytest.raises(ValueError, match="columns row, column"):
        plots.error_map(found.layers)
    with pytest.raises(ValueError, match="no rows for float64"):
        plots.error_map(found.variables, torch.float64)
    with pytest.raises(ValueError, match="several rows"):
        plots.error_by_layer(found.layers.iloc[[0, 0]])


def test_magnitudes_of_uniform_leaves_have_a_closed_form():
    circuit = pcnum.Circuit.from_arrays(
        np.full((4, 1, 8), 1 / 8), [([[0, 1], [2, 3]], np.ones((2, 1, 1))), ([[4, 5]], [[[1]]])]
    )
    table = experiments.magnitudes(circuit, [[0, 1, 2, 3]])
    np.testing.assert_allclose(plots.magnitudes(table).axes[0].lines[0].get_ydata(), -math.log(8) * np.array([1, 2, 4]))


def test_growth_experiments_name_their_sizes_and_data():
    data, options = pcnum.load_dataset("fashion-mnist-sample"), {"images": 2, "epochs": 1, "schemes": [pcnum.NoFlo()]}
    depth = experiments.error_by_depth(data, sides=[2, 4], components=2, dtypes=[torch.float32], **options)
    assert depth[["depth", "source"]].values.tolist() == [[2, data.label], [4, data.label]]
    np.testing.assert_array_equal(plots.error_growth(depth, "depth").axes[0].lines[0].get_ydata(), depth["max_error"])
    assert experiments.error_by_components(data, components=[1, 3], side=2, **options)["components"].tolist() == [
        1,
        1,
        3,
        3,
    ]
