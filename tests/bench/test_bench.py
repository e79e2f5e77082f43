"""The benchmarks at tiny sizes: their structure and their checks, never their speed."""

import gc
import inspect
import io
import math
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import pcnum
from pcnum import bench, cli
from pcnum.bench import compare, contestants, features, turns
from pcnum.bench.peers import Cirkit
from pcnum.bench.workload import CPU, Workload
from pcnum.circuit import hardware

RECORDED = Path(__file__).parents[2] / "data" / "results"
needs_cirkit = pytest.mark.skipif(not list(metadata.distributions(name="libcirkit")), reason="libcirkit is absent")
RATES = bench.Rates(bandwidth=1e6, arithmetic=1e9)
TINY = {
    "image_shape": (3, 5),
    "step_components": [3],
    "evaluation_components": [4],
    "memory_components": [],
    "batch_size": 5,
    "images": 120,
    "repeats": 2,
    "warmup": 1,
    "rates": RATES,
    "progress": False,
}
PLAIN = TINY | {"paths": ["plain"], "schemes": [pcnum.NoFlo()]}


def assert_stamped(table):
    assert (table["hardware"] == hardware.describe("cpu")).all()
    assert (table["threads"] == torch.get_num_threads()).all()
    assert table["versions"].str.contains(f"torch {metadata.version('torch')}", regex=False).all()
    assert table["source"].str.contains("sample").all()
    assert pd.to_datetime(table["date"]).notna().all()
    text = bench.render(table)
    assert hardware.describe("cpu") in text and "nan" not in text.lower()
    assert bench.render(pd.read_csv(io.StringIO(table.to_csv(index=False)))) == text


def call_here(device, job, *arguments):
    """In place of a new process, which takes seconds. The tests of peak memory and of the startup make real ones."""
    return job(*arguments)


def pretend_cirkit(monkeypatch, found):
    real = metadata.version

    def version(name):
        if name == "libcirkit" and found is None:
            raise metadata.PackageNotFoundError(name)
        return found if name == "libcirkit" else real(name)

    monkeypatch.setattr(metadata, "version", version)


@needs_cirkit
@pytest.mark.parametrize(
    ("device", "shape", "repeats"), [("cpu", (3, 5), 2), pytest.param("cuda", (1, 3), 1, marks=pytest.mark.cuda)]
)
def test_all_contestants_run_the_same_model(device, shape, repeats):
    random_state = torch.get_rng_state()
    table = bench.benchmark(**TINY | {"image_shape": shape, "repeats": repeats}, device=device)
    assert torch.equal(random_state, torch.get_rng_state()) and gc.isenabled()
    assert table["task"].value_counts().to_dict() == {"step": 7, "evaluate": 12}
    assert (table["status"] == "ok").all()
    assert (table["error"] <= table["tolerance"]).all()
    assert ((table["q1"] > 0) & (table["q1"] <= table["value"]) & (table["value"] <= table["q3"])).all()
    assert table[["compile_s", "first_call_s"]].gt(0).all(axis=None)
    np.testing.assert_allclose(table["over_floor"], table["value"] / table["floor_ms"])
    for _, part in table.groupby("task"):
        by_name = part.set_index(["contestant", "scheme"])
        np.testing.assert_allclose(part["vs_cirkit"] * part["value"], by_name.loc[("cirkit", "LogSumExp"), "value"])
        plain, fast = by_name.xs("plain"), by_name.xs("fast")
        np.testing.assert_allclose(fast["vs_plain"], plain["value"] / fast["value"])
        assert (part["vs_best_cirkit"] <= part["vs_cirkit"]).all()
        nats = part["bpd"] * math.prod(shape) * math.log(2)
        assert np.ptp(nats) <= 2 * part["tolerance"].min()  # the same after training, too
    assert set(table.query("task == 'evaluate'")["batch"].dropna()) <= {60, 120}
    if device == "cpu":
        assert_stamped(table)


@needs_cirkit
@pytest.mark.parametrize("layer", range(7))
def test_a_fault_in_any_layer_of_cirkit_is_caught(monkeypatch, layer):
    real = Cirkit.load

    def load(self, circuit):
        wrong = Workload((8, 8), 32).circuit()
        wrong.load_state_dict(circuit.state_dict())
        wrong.tables[layer].logits.data = wrong.tables[layer].logits.data.roll(1, 1)
        real(self, wrong)

    monkeypatch.setattr(Cirkit, "load", load)
    with pytest.raises(bench.Disagreement, match="cirkit .* does not give the same likelihood"):
        bench.benchmark(**PLAIN | {"image_shape": (8, 8), "step_components": [], "evaluation_components": [32]})


@needs_cirkit
def test_the_patch_leaves_no_stale_weights_in_cirkit():
    work = Workload((2, 3), 2)
    model, x = Cirkit(work, "cirkit", patched=True, block=3), work.images(4)
    model.build()
    before, model.patched = model.evaluate(x), False
    assert torch.equal(before, model.evaluate(x))
    model.stepper(x)(np.arange(4))
    assert model.evaluate(x).sum() > before.sum()


@pytest.mark.parametrize("offset", [0.01, math.nan])
def test_a_wrong_likelihood_is_caught(monkeypatch, offset):
    real = contestants.Ours.evaluate
    monkeypatch.setattr(contestants.Ours, "evaluate", lambda self, x: real(self, x) + offset)
    with pytest.raises(bench.Disagreement, match=r"plain \(NoFlo, C = 3\)"):
        bench.benchmark(**PLAIN, cirkit=False)


def test_the_default_is_timed_beside_power_of_two(monkeypatch):
    named, real = set(), contestants.log_likelihood

    def log_likelihood(circuit, x, scheme, *others, **options):
        named.add(scheme)
        return real(circuit, x, scheme, *others, **options)

    monkeypatch.setattr(contestants, "log_likelihood", log_likelihood)
    table = bench.benchmark(**PLAIN | {"schemes": [pcnum.PowerOfTwo()], "step_components": []}, cirkit=False)
    rows = table.set_index("scheme")
    ratio = rows.loc["default", "value"] / rows.loc["PowerOfTwo", "value"]
    assert None in named and rows["over_power_of_two"].dropna().to_dict() == {"default": ratio}
    (line,) = (line for line in bench.render(table).splitlines() if " default " in line)
    assert f" {ratio:.3g} " in line and "/ PowerOfTwo" in bench.render(table)


def test_a_wrong_loss_is_caught(monkeypatch):
    monkeypatch.setattr(contestants.Ours, "stepper", lambda self, x: lambda rows: 1.0)
    with pytest.raises(bench.Disagreement, match="same likelihood"):
        bench.benchmark(**PLAIN, cirkit=False)


def test_without_cirkit_its_rows_say_so(monkeypatch):
    pretend_cirkit(monkeypatch, None)
    table = bench.benchmark(**PLAIN)
    theirs = table["contestant"].str.startswith("cirkit")
    assert table[theirs]["status"].str.startswith("not run").all() and table[theirs]["value"].isna().all()
    assert table[~theirs]["value"].notna().all() and table["vs_cirkit"].isna().all()
    assert "cirkit: not run" in bench.render(table)


def test_another_cirkit_is_refused_by_name(monkeypatch):
    pretend_cirkit(monkeypatch, "0.3.1")
    with pytest.raises(ValueError, match=r"libcirkit 0\.3\.1 is installed"):
        bench.benchmark(**PLAIN)


@needs_cirkit
def test_peak_memory_is_the_childs_own():
    ballast = np.ones(2**30, np.uint8)
    table = bench.benchmark(**PLAIN | {"step_components": [], "evaluation_components": [], "memory_components": [2]})
    assert list(table["contestant"]) == ["plain", "cirkit"] and (table["unit"] == "MB").all()
    assert ((table["baseline_mb"] > 0) & (table["baseline_mb"] <= table["value"])).all()
    assert (table["value"] < turns.held_mb(CPU) - ballast.nbytes / 2e6).all()
    assert_stamped(table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeats": 0}, "repeats"),
        ({"step_components": [0]}, "components"),
        ({"step_components": [], "evaluation_components": []}, "nothing to measure"),
        ({"image_shape": (1, 1)}, "pixels"),
        ({"image_shape": 28}, "height, width"),
        ({"schemes": [pcnum.Linear()]}, "schemes must be"),
        ({"paths": ["auto"]}, "paths must be"),
        ({"paths": ["plain", "plain"]}, "twice"),
        ({"device": "abacus"}, "device"),
        ({"step_components": [3, 10**6]}, "GB of memory"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bench.benchmark(**PLAIN | options)


def test_floors_count_the_circuits_real_size():
    work = Workload((7, 5), 6)
    sizes = [table.logits.numel() for table in work.circuit().tables]
    assert bench.Rates(1, math.inf).floor(work, 50, training=True) == (24 * sum(sizes), "memory")
    assert bench.Rates(math.inf, 1).floor(work, 50, training=True) == (6 * 50 * sum(sizes[1:]), "arithmetic")
    assert bench.Rates(math.inf, 1).floor(work, 50, training=False) == (2 * 50 * sum(sizes[1:]), "arithmetic")
    rates = bench.measure_rates(megabytes=1, side=32)
    assert 0 < rates.bandwidth < math.inf and 0 < rates.arithmetic < math.inf


def test_images_are_real_ones_cut_or_tiled():
    sample = pcnum.load_dataset("fashion-mnist-sample").train.x.numpy()
    np.testing.assert_array_equal(Workload((28, 28), 1).images(len(sample) + 2), [*sample, *sample[:2]])
    np.testing.assert_array_equal(Workload((2, 4), 1).images(3), sample[:3, 13:15, 12:16])
    np.testing.assert_array_equal(Workload((28, 84), 1).images(2)[1], np.hstack(sample[1:4]))


def test_cases_are_checked_and_warmed_up_and_then_take_turns_in_a_rotating_order():
    seen = []

    def case(name, **row):
        def call():
            seen.append(name)
            return len(seen)

        return turns.Case(row, call, lambda first: seen.append("?"), lambda last: {"last": last})

    rows = turns.take_turns(CPU, [case("a"), case("x", status="not run"), case("b")], 2, calls=2, warmup=1)
    assert "".join(seen) == "a?b?" + "ab" + "aabb" + "bbaa" and rows[1] == {"status": "not run"}
    assert [(row["samples"], row["last"]) for row in rows[::2]] == [(4, 14), (4, 12)]


def test_a_time_is_for_one_unit_of_work(monkeypatch):
    monkeypatch.setattr(turns, "race", lambda *_: ({0: [1, 2, 3, 4, 100]}, {0: None}))
    (row,) = turns.take_turns(CPU, [turns.Case({}, list, units=4)], 5)
    assert (row["q1"], row["value"], row["q3"], row["unit"]) == (500, 750, 1000, "ms")


def test_scaling(monkeypatch):
    monkeypatch.setattr(contestants, "call_fresh", call_here)
    table = bench.scaling(
        components=2, images=6, image_shape=(2, 2), factor=3, batch_size=3, repeats=1, paths=["plain"], progress=False
    )
    sizes = [[4, 6], [4, 18], [12, 6]]
    assert table[["variables", "images"]].to_numpy().tolist() == sizes + sizes + sizes[:2]
    assert list(table["unit"]) == ["ms"] * 6 + ["MB"] * 2 and table["value"].notna().all()
    np.testing.assert_allclose(table["growth"][3:6], table["value"][3:6] / table["value"][3])
    assert_stamped(table)


def test_startup_shares_one_new_cache_between_two_processes(monkeypatch):
    caches = []

    def call_fresh(*arguments, env):
        caches.append(env)
        return turns.call_fresh(*arguments, env=env) if len(caches) == 1 else call_here(*arguments)

    monkeypatch.setattr(compare, "call_fresh", call_fresh)
    table = bench.startup(components=2, image_shape=(2, 2), batch_size=2, path="plain", progress=False)
    assert list(table["cache"]) == ["empty", "filled"]
    assert caches[0] == caches[1] and set(caches[0]) == {"NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"}
    assert (np.diff(table[["import_s", "evaluation_s", "step_s"]], prepend=0) > 0).all()
    assert_stamped(table)


def test_references(monkeypatch):
    options = {"components": 2, "image_shape": (3, 3), "images": [1, 3], "digits": 30, "progress": False}
    table = bench.references(**options, streamed=[5])
    assert list(table["images"]) == [1, 3, 5] and (table["width"] < 1e-25).all()
    assert table["mpmath_s"].isna().tolist() == [False, False, True]
    assert (table[["flint_s", "double_double_s", "probe_s"]] > 0).all(axis=None)
    assert_stamped(table)

    def shifted(*arguments, real=pcnum.certified_log_likelihood):
        return [replace(found, lower=found.upper) for found in real(*arguments)]

    monkeypatch.setattr(pcnum, "certified_log_likelihood", shifted)
    with pytest.raises(bench.Disagreement, match="outside"):
        bench.references(**options)


def test_noise_is_labelled_and_costs_eight_bits_a_pixel():
    table = bench.benchmark(**PLAIN | {"memory_components": [], "step_components": []}, noise=True, cirkit=False)
    assert set(table["source"]) == {"uniform noise"}
    assert table["bpd"].between(8 - 1 / np.log(2), 8 + 1 / np.log(2)).all()  # logits start within 1 of each other


def test_depth_compares_each_operation_with_itself(monkeypatch):
    monkeypatch.setattr(features, "call_fresh", call_here)
    monkeypatch.setattr(features, "LEAVES", ("gaussian",))
    table = bench.depth_scaling([2, 6], progress=False)
    short, long = (table[table["variables"] == steps].set_index("operation") for steps in (2, 6))
    pd.testing.assert_series_equal(long["growth"], long["value"] / short["value"], check_names=False)
    assert set(long["expected"]) == {3} and "peak memory (MB)" in bench.render(table)


def test_a_classifiers_paths_must_agree_on_the_loss(monkeypatch):
    steps = bench.classifier_step([2], repeats=1, progress=False).set_index("contestant", drop=False)
    times = steps["value"]
    assert steps["vs_plain"]["TDI's recipe, fast"] == times["TDI's recipe, plain"] / times["TDI's recipe, fast"]
    assert "step of batch 200, a RAT-SPN with 2 sums" in bench.render(steps)
    losses = iter([1.0, 1.01])
    monkeypatch.setattr(features.CrossEntropy, "step", lambda *_: next(losses))
    with pytest.raises(bench.Disagreement, match="the fast 1.01"):
        bench.classifier_step([2], progress=False)


@pytest.mark.parametrize(
    ("measure", "first", "ratio"),
    [
        (lambda: bench.dropout_speed([2], images=16, repeats=1, memory=False), "Monte Carlo", "speedup"),
        (lambda: bench.epoch_cost(2, repeats=1), "NoFlo", "over_noflo"),
        (lambda: bench.trace_cost(2, repeats=1), "a layer at a time", "over_call"),
    ],
)
def test_a_feature_is_timed_beside_its_baseline(monkeypatch, measure, first, ratio):
    monkeypatch.setattr(features, "Workload", lambda shape, components: Workload((3, 3), components))  # for the trace
    table = measure()
    assert table["contestant"][0] == first and table[["value", ratio]].gt(0).all(axis=None)
    assert_stamped(table)


@pytest.mark.parametrize("file", sorted(RECORDED.glob("bench-*.csv")), ids=lambda file: file.stem)
def test_a_recorded_table_renders_every_row(file):
    table = pcnum.read_results(file)
    _, *blocks = bench.render(table).split("\n\n")
    assert sum(len(block.splitlines()) - 2 for block in blocks) == len(table)  # less a title and the headings


@pytest.mark.parametrize(
    ("suite", "function", "argument", "size"),
    [
        ("compare", "benchmark", "memory_components", [3]),
        ("scaling", "scaling", "components", 3),
        ("startup", "startup", "components", 3),
        ("depth", "depth_scaling", "states", 3),
        ("epoch", "epoch_cost", "components", 3),
        ("trace", "trace_cost", "components", 3),
    ],
)
def test_the_command_hands_a_suite_its_size(monkeypatch, tmp_path, suite, function, argument, size):
    signature, given = inspect.signature(getattr(bench, function)), {}

    def measure(*arguments, **options):
        given.update(signature.bind(*arguments, **options).arguments)
        return pcnum.read_results(RECORDED / "bench-trace.csv")

    monkeypatch.setattr(bench, function, measure)
    result = CliRunner().invoke(cli.app, ["bench", suite, "--components", "3", "--out", str(tmp_path / "out.csv")])
    assert result.exit_code == 0 and given[argument] == size
