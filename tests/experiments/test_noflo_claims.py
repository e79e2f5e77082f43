"""The NoFlo verdicts, on made-up tables that should give each of them."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from pcnum.experiments.claim import Cells
from pcnum.experiments.noflo import claims, findings
from pcnum.experiments.noflo.cost import fit_cost_model, price_table, work_in_a_step
from pcnum.experiments.noflo.density import Density


def found(section, **tables):
    return list(section(lambda name: tables.get(name, pd.DataFrame()).copy()))


def verdicts(section, **tables):
    return [claim.verdict for claim in found(section, **tables)]


def run(bpd, dataset="mnist", *, scores=None, **settings):
    row = {"test_bpd": bpd, "correct_bpd": bpd, "validation_bpd": bpd, "stopped_by": "patience"}
    return Density(dataset, **settings).settings | row | (scores or {})


def pairs(gap, spread, level=1.22, **settings):
    """Two seeds of each scheme, or one if the spread is None."""
    offsets = [0] if spread is None else [-spread / 2, spread / 2]
    bpd = {"LogSumExp": level, "NoFlo": level - gap}
    return [run(bpd[s] + off, scheme=s, seed=seed, **settings) for s in bpd for seed, off in enumerate(offsets)]


@pytest.mark.parametrize(
    ("gap", "spread", "size", "direction"),
    [
        (0.04, 0.002, "reproduced", "reproduced"),
        (0.01, 0.002, "partly", "reproduced"),
        (0.001, 0.002, "not reproduced", "inconclusive"),
        (0.01, 0.05, "inconclusive", "inconclusive"),
        (0.04, None, "inconclusive", "inconclusive"),
        (-0.01, 0.002, "not reproduced", "not reproduced"),
        (np.nan, 0.002, "inconclusive", "inconclusive"),
    ],
)
def test_a_gap_is_weighed_against_the_seeds_and_the_papers_gap(gap, spread, size, direction):
    assert verdicts(claims._gaps, density=pd.DataFrame(pairs(gap, spread))) == [size, direction, *["not run"] * 3]


def test_each_gap_claim_reads_its_own_cells():
    runs = (
        pairs(0.04, 0.002, components=128) + pairs(-0.04, 0.002, dataset="emnist-letters") + pairs(0.01, 0.002, lr=0.1)
    )
    assert verdicts(claims._gaps, density=pd.DataFrame(runs))[1:] == [
        "partly",
        "reproduced",
        "not reproduced",
        "partly",
    ]


@pytest.mark.parametrize(
    ("level", "settings", "expected"),
    [
        (1.224, {}, "reproduced"),
        (1.227, {}, "inconclusive"),
        (1.24, {}, "not reproduced"),
        (1.22, {"init": "uniform"}, "not run"),
        (1.22, {"scores": {"stopped_by": "max_epochs"}}, "not run"),
        (1.22, {"recipe": "em-large"}, "not run"),
        (1.22, {"dataset": "emnist-mnist-part"}, "not run"),
    ],
)
def test_a_cell_is_judged_only_on_the_papers_task(level, settings, expected):
    density = pd.DataFrame(pairs(0, 0.004, level, **settings))
    assert verdicts(claims._columns, density=density)[0] == expected
    shown = found(claims._tables, density=density)[1].table.to_string()
    assert (f"**{expected}**" in shown) if expected != "not run" else ("**" not in shown)


def test_a_column_that_matches_in_some_cells_is_partly_reproduced():
    density = pd.DataFrame(pairs(0, 0.002) + pairs(0, 0.002, 3.5, dataset="fashion-mnist"))
    logsumexp, noflo = found(claims._columns, density=density)
    assert (logsumexp.verdict, noflo.verdict) == ("partly", "not reproduced")
    assert "1 of 2 cells, and is otherwise off by +0.070; 88 cells have not run" in logsumexp.ours


@pytest.mark.parametrize(("spread", "expected"), [(0.002, "reproduced"), (0.015, "partly"), (0.1, "not reproduced")])
def test_the_variance_is_negligible_if_the_tables_would_not_show_it(spread, expected):
    assert verdicts(claims._seeds, density=pd.DataFrame(pairs(0, spread))) == [expected]


@pytest.mark.parametrize(("cross", "expected"), [(0.9, "reproduced"), (1.2, "partly"), (1.4, "not reproduced")])
def test_the_trees_are_compared_as_the_text_builds_them(cross, expected):
    assert verdicts(claims._trees, density=pd.DataFrame([*pairs(0, 0.002), run(cross, tree="cross")])) == [expected]


@pytest.mark.parametrize(
    ("gap", "error", "expected"),
    [
        (0.04, 20, ["reproduced"] * 3),
        (0.002, 1, ["partly", "partly", "reproduced"]),
        (1e-15, 1e-13, ["not reproduced"] * 3),
        (0, 20, ["not reproduced", "not reproduced", "inconclusive"]),
    ],
)
def test_the_same_weights_are_compared_up_to_rounding(gap, error, expected):
    scores = product({"NoFlo": 1.2, "LogSumExp": 1.2 + gap}.items(), ("float32", "float64"))
    rows = [run(bpd) | {"evaluated_with": name, "evaluated_in": dtype} for (name, bpd), dtype in scores]
    assert verdicts(claims._ablation, ablation=pd.DataFrame(rows).assign(certified_error=error)) == expected


@pytest.mark.parametrize(
    ("linear", "noflo", "total", "expected"),
    [
        (np.inf, 1e-4, 1, ["reproduced", "reproduced"]),
        (1e-4, 1e-4, 1.01, ["inconclusive", "not reproduced"]),
        (np.inf, np.inf, np.nan, ["not reproduced", "not reproduced"]),
    ],
)
def test_underflow_and_mass(linear, noflo, total, expected):
    precision = pd.DataFrame({"scheme": ["Linear", "NoFlo", "LogSumExp"], "max_error": [linear, noflo, 1e-4]})
    precision = precision.assign(dtype="float32", layer=9, first_failed_layer=4)
    mass = pd.DataFrame({"evaluated_with": ["NoFlo"], "evaluated_in": "float64", "total_mass": total, "states": 16})
    assert verdicts(claims._foundations, precision=precision, mass=mass) == expected


@pytest.mark.parametrize(
    ("device", "power", "offset", "memory", "expected"),
    [
        ("cuda", 1, 2, 1, ["reproduced"] * 3),
        ("cuda", 0.49, 0.1, 1, ["inconclusive", "inconclusive", "reproduced"]),
        ("cuda", 2, -2, 2, ["not reproduced"] * 3),
        ("cpu", 1, 2, 1, ["not run"] * 3),
    ],
)
def test_only_a_gpu_judges_figure_3(device, power, offset, memory, expected):
    sizes = pd.DataFrame({"components": [32, 64, 128], "path": "plain", "device": device, "baseline_mb": 0})
    base = sizes.assign(scheme="LogSumExp", step_ms=sizes["components"] ** power, peak_mb=100)
    timing = pd.concat([base, base.assign(scheme="NoFlo", step_ms=base["step_ms"] + offset, peak_mb=100 * memory)])
    timing = timing.assign(q1_ms=timing["step_ms"] - 0.5, q3_ms=timing["step_ms"] + 0.5)
    assert verdicts(claims._figure_3, timing=timing) == expected


def answers(section, runs):
    return [item.ours for item in found(section, density=pd.DataFrame(runs)) if not isinstance(item, Cells)]


def test_a_part_of_emnist_is_our_own_experiment_and_no_cell():
    runs = pairs(0.04, 0.002, 1.76, dataset="emnist-mnist-part")
    assert set(verdicts(claims._gaps, density=pd.DataFrame(runs))) == {"not run"}
    assert "1.7200 with NoFlo and 1.7600 with LogSumExp" in answers(findings._emnist_part, runs)[0]


def test_the_slip_appears_at_each_size_once_it_is_recorded():
    runs = [run(1.22, scores={"slip_bpd": 1.185}), run(1.19, components=256, scores={"slip_bpd": 1.17})]
    agreement, growth = answers(findings._slip, runs)
    assert "in 1 of 2 pairs" in agreement
    assert [part.split(" (")[0] for part in growth.split("; ")] == [
        "C = 64: 0.035",
        "C = 128: not run",
        "C = 256: 0.020",
    ]
    assert answers(findings._trained_with_slip, runs) == ["not run"]
    runs.append(run(1.17, scheme="SumInThreeWay", scores={"correct_bpd": 1.25}))
    assert "1.170 bpd by the slip and 1.250 in truth" in answers(findings._trained_with_slip, runs)[0]
    assert answers(findings._slip, runs) == [agreement, growth]


def test_our_best_recipe_is_chosen_on_the_validation_images():
    runs = [
        run(1.0),
        run(1.10, recipe="em-lucky", scores={"validation_bpd": 1.2}),
        run(1.12, recipe="em-large", components=256),
        run(3.268, "fashion-mnist", recipe="em"),
    ]
    mnist, fashion = answers(findings._recipes, runs)[0].split("; ")
    assert mnist == "on MNIST yes, 1.120 against 1.14 (`em-large` on `neighbor` at C = 256)" and "level" in fashion
    assert answers(findings._recipes, [run(1.15, recipe="em")])[0].startswith("on MNIST no, 1.150")


@pytest.mark.parametrize(("seconds_a_flop", "expected"), [(0, None), (1e-13, None), (1e-11, 100)])
def test_a_price_that_is_only_noise_is_given_no_rate(seconds_a_flop, expected):
    cost = pd.DataFrame(product([16, 48, 96, 192], [25, 100]), columns=["components", "batch"])
    work = np.array([work_in_a_step(*size) for size in cost.to_numpy().tolist()])
    for seed in range(5):
        noise = np.random.default_rng(seed).normal(1, 0.005, len(cost))
        cost = cost.assign(role="fitted", step_ms=1e3 * work @ [0.01, 1 / 40e9, seconds_a_flop, 1e-9] * noise)
        amounts = price_table(cost).set_index("term")["amounts_to"]
        assert float(amounts["bytes"].removesuffix(" GB/s")) == pytest.approx(40, rel=0.05)
        if expected is None:
            assert amounts["flops"] == "not determined by these timings"
        else:
            assert float(amounts["flops"].removesuffix(" GFLOP/s")) == pytest.approx(expected, rel=0.1)
        assert np.isfinite(fit_cost_model(cost)[0]["model_ms"]).all()
        cost = cost[["components", "batch"]]
