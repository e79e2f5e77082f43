"""`choose_precision` against enumeration, and `fewest_bits` against a search through every format."""

import itertools
from contextlib import suppress

import numpy as np
import pytest
import torch
from circuits import exact_joint, logs, marginals, random_circuit, random_rat
from graphs import build, random_graph
from typer.testing import CliRunner

import pcnum
from pcnum.cli import app
from pcnum.referee import choice as module
from pcnum.referee.bounds import bound_for
from pcnum.referee.ranges import extremes_of

OPTIONS = {"schemes": [pcnum.Linear(), pcnum.EdgeLogSumExp()], "repeats": 1}


@pytest.fixture(scope="module")
def case():
    circuit = random_circuit(3, variables=5, components=2, categories=3, zeros=0.2)
    rng = np.random.default_rng(0)
    return circuit, rng.integers(3, size=(30, 5)), rng.random((30, 5)) < 0.8


@pytest.mark.parametrize("cheap", [0, 10**7])
def test_the_errors_are_those_against_enumeration(case, monkeypatch, cheap):
    monkeypatch.setattr(module, "_CHEAP", cheap)
    circuit, x, observed = case
    truth = logs(marginals(exact_joint(circuit), x, observed))[:, 0]
    choice = pcnum.choose_precision(circuit, x, 1e-5, observed=observed, **OPTIONS)
    assert set(choice.table["reference"]) == {"flint" if cheap else "PowerOfTwo in float64"}
    for row in choice.table.itertuples():
        log_p = pcnum.log_likelihood(circuit, x, getattr(pcnum, row.scheme)(), row.dtype, observed).detach().numpy()
        error = np.abs(log_p[log_p != truth] - truth[log_p != truth]).max(initial=0)
        assert row.max_error == pytest.approx(error, abs=1e-14) and row.meets == (error <= 1e-5)
    best = choice.table.loc[choice.table.query("meets")["ms"].idxmin()]
    assert (choice.scheme.name, choice.dtype) == (best["scheme"], getattr(torch, best["dtype"]))
    assert "for those inputs alone" in choice.verdict


def test_the_fastest_wins_only_if_it_is_accurate(case, monkeypatch):
    def race(device, calls, turns):
        return {key: [key.dtype.itemsize] for key in calls}, {}

    monkeypatch.setattr(module, "race", race)
    monkeypatch.setattr(module, "_CONTENDER", 1e9)
    chosen = [pcnum.choose_precision(*case[:2], nats, **OPTIONS).dtype.itemsize for nats in (1, 1e-5, 1e-12)]
    assert chosen == [2, 4, 8]


def test_it_says_when_none_is_enough(case):
    choice = pcnum.choose_precision(*case[:2], 1e-30, **OPTIONS)
    assert not choice and choice.scheme is None and choice.dtype is None and len(choice.table) == 8
    assert str(choice).startswith("None is within 1e-30 nats")


@pytest.mark.parametrize("tolerance", [0, -1, float("nan"), "1"])
def test_a_bad_tolerance_is_refused(case, tolerance):
    with pytest.raises(ValueError, match="tolerance must be"):
        pcnum.choose_precision(*case[:2], tolerance)


CIRCUIT = random_circuit(0, variables=5, components=3, categories=3)
X = pcnum.sample(CIRCUIT, 24)
POWER = {"schemes": [pcnum.PowerOfTwo()]}


@torch.no_grad()
def errors(circuit, x, scheme, dtype):
    return (circuit(x, scheme, dtype) - circuit(x, dtype=torch.float64)).abs().nan_to_num(np.inf)


@pytest.mark.parametrize("tolerance", [0.3, 1e-3, 1e-11])
def test_no_narrower_float_or_posit_meets_the_tolerance_on_all_rows(tolerance):
    choice = pcnum.fewest_bits(CIRCUIT, X, tolerance, families=[pcnum.Float, pcnum.Posit], **POWER)
    assert errors(CIRCUIT, X, choice.scheme, choice.dtype).max() <= tolerance and choice.dtype.bits == choice.bits
    narrower = [pcnum.Posit(choice.bits - 1, exponent) for exponent in range(4)]
    for exponent, top in itertools.product(range(1, 7), (2, 3)):
        with suppress(ValueError):
            narrower.append(
                pcnum.Float(exponent, choice.bits - 1 - exponent, False, 2**exponent - top, specials="none")
            )
    assert min(errors(CIRCUIT, X, choice.scheme, format).max() for format in narrower) > tolerance
    (chosen,) = choice.table.query("chosen").itertuples()
    assert max(chosen.error, chosen.held_out_error) == pytest.approx(
        errors(CIRCUIT, X, choice.scheme, choice.dtype).max()
    )
    assert choice.front["bits"].is_monotonic_increasing and (choice.front["error"].diff()[1:] < 0).all()


def test_a_row_that_the_search_did_not_see_widens_the_choice():
    circuit = pcnum.Circuit.from_arrays([[[1 - 2**-20, 2**-20]]], [([[0]], [[[1.0]]])])
    options = {"schemes": [pcnum.Linear()], "families": [pcnum.Fixed]}
    found = [pcnum.fewest_bits(circuit, [[0], [1]][::way], 0.01, **options) for way in (1, -1)]
    assert [choice.dtype.fraction for choice in found] == [20, 20]
    assert sum((choice.table["held_out_error"] == np.inf).any() for choice in found) == 1


def test_an_exponent_for_each_value_counts_and_a_shared_one_does_not():
    sparse = build(random_graph(0, (2, 3, 2)), (2, 3, 2))
    for circuit, scheme, counts in [
        (CIRCUIT, pcnum.PowerOfTwo(), False),
        (CIRCUIT, pcnum.ExtendedRange(), True),
        (sparse, pcnum.PowerOfTwo(), True),
    ]:
        choice = pcnum.fewest_bits(
            circuit, pcnum.sample(circuit, 6), 0.1, schemes=[scheme], families=[pcnum.Logarithmic]
        )
        assert (choice.bits > choice.dtype.bits) == counts == (choice.table["shared_bits"] == 0).all()


def test_the_bound_asks_for_more_bits_than_the_data():
    by_data, by_bound = (
        pcnum.fewest_bits(CIRCUIT, X, 0.01, measure=name, families=[pcnum.Float], **POWER)
        for name in ("median", "bound")
    )
    assert (
        by_data.bits < by_bound.bits
        and pcnum.error_bound(CIRCUIT, X, by_bound.scheme, dtype=by_bound.dtype).max() <= 0.01
    )


@pytest.mark.parametrize("scheme", [pcnum.Linear(), pcnum.LogSumExp(), pcnum.PowerOfTwo()], ids=lambda one: one.name)
def test_no_narrower_float_is_proved_for_every_input(scheme):
    circuit = random_circuit(1, variables=3, components=2, categories=2, spread=4)
    choice, extremes = pcnum.fewest_bits(circuit, None, 0.01, schemes=[scheme]), extremes_of(circuit)
    assert choice.proved and pcnum.error_bound(circuit, None, scheme, dtype=choice.dtype) <= 0.01
    for exponent, top, signed in itertools.product(range(3, 8), range(1, 9), (False, True)):
        narrower = pcnum.Float(
            exponent, choice.bits - 1 - exponent - signed, signed, 2**exponent - top, specials="none"
        )
        assert bound_for(scheme, pcnum.Precision(narrower), circuit).everywhere(circuit, extremes) > 0.01


def test_a_choice_on_rows_says_that_it_may_lose_others_and_a_proof_does_not():
    circuit = pcnum.Circuit.from_arrays([[[0.3, 0.7, 1e-30]]], [([[0]], [[[1.0]]])])
    options = {"schemes": [pcnum.Linear()], "families": [pcnum.Float]}
    on_rows, proved = (pcnum.fewest_bits(circuit, x, 0.01, **options) for x in ([[0], [1]], None))
    assert "for those rows alone" in on_rows.verdict and not on_rows.proved
    assert circuit([[2]], on_rows.scheme, on_rows.dtype) == -np.inf
    assert "proved for every input" in proved.verdict
    assert errors(circuit, [[0], [1], [2]], proved.scheme, proved.dtype).max() <= 0.01


def test_a_proof_counts_the_bits_of_every_exponent_that_can_occur():
    graph = pcnum.Graph()
    circuit = graph.circuit(graph.product([graph.categorical(n, [1.0, 2.0**-100]) for n in range(3)]))
    choice = pcnum.fewest_bits(circuit, None, 0.1, schemes=[pcnum.ExtendedRange()])
    assert choice.bits - choice.dtype.bits == (300).bit_length()


def test_classes_and_completions_stay():
    classifier = random_rat(0, variables=4, depth=1, repetitions=2, leaves=2, heads=3)
    x, options = pcnum.sample(classifier, 40), POWER | {"families": [pcnum.Posit]}
    choice = pcnum.fewest_bits(classifier, x, 0.05, measure="classes", **options)
    assert (classifier(x, choice.scheme, choice.dtype).argmax(1) != classifier(x).argmax(1)).sum() <= 2
    observed = [True, False, True, False, False]
    choice = pcnum.fewest_bits(CIRCUIT, X, 0, measure="completions", observed=observed, **options)
    found = pcnum.most_probable(CIRCUIT, X, observed, scheme=choice.scheme, dtype=choice.dtype)
    assert torch.equal(found, pcnum.most_probable(CIRCUIT, X, observed)) and choice.bits < 16


def test_when_nothing_is_enough_it_says_so():
    choice = pcnum.fewest_bits(CIRCUIT, X, 0.1, schemes=[pcnum.Linear()], families=[pcnum.Fixed], observed=[True] * 5)
    assert choice and "Linear in Fixed(" in str(choice)
    tiny = pcnum.Circuit.from_arrays([[[1.0, 1e-40]]], [([[0]], [[[1.0]]])])
    choice = pcnum.fewest_bits(tiny, [[1]], 0.1, schemes=[pcnum.Linear()], families=[pcnum.Fixed])
    assert not choice and choice.bits is None and choice.verdict.startswith("No format") and choice.plot()._repr_png_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measure": "classes"}, "needs a classifier"),
        ({"measure": "completions"}, "needs missing values"),
        ({"families": [torch.float16]}, "families must"),
        ({"held_out": 1}, "held_out must"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        pcnum.fewest_bits(CIRCUIT, X, 0.1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measure": "median"}, "leave out `measure`"),
        ({"observed": [True] * 5}, "every mask"),
        ({"families": [pcnum.Posit]}, "a bound needs Float"),
        ({"schemes": [type("Mine", (pcnum.Linear,), {})()]}, "not for Mine"),
    ],
)
def test_what_cannot_be_proved_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pcnum.fewest_bits(CIRCUIT, None, 0.1, **options)


def test_the_command_proves_without_data(tmp_path):
    CIRCUIT.save(tmp_path / "c")
    options = ["--tolerance", 0.05, "--scheme", "Linear", "--out", tmp_path / "t.csv"]
    done = CliRunner().invoke(app, list(map(str, ["bits", tmp_path / "c", *options])))
    assert done.exit_code == 0 and "proved for every input" in done.output
    (row,) = pcnum.read_results(tmp_path / "t.csv").query("chosen").itertuples()
    assert row.error == pytest.approx(pcnum.error_bound(CIRCUIT, None, pcnum.Linear(), dtype=row.dtype))


def test_the_commands_search_and_take_what_they_find(tmp_path):
    CIRCUIT.save(tmp_path / "c")
    np.save(tmp_path / "x.npy", X.numpy())

    def run(command, *options):
        done = CliRunner().invoke(app, list(map(str, [command, tmp_path / "c", tmp_path / "x.npy", *options])))
        assert done.exit_code == 0, done.exception
        return done.output

    only = ["--scheme", "PowerOfTwo", "--family", "Posit"]
    run("bits", "--tolerance", 0.05, *only, "--out", tmp_path / "t.csv", "--figure", tmp_path / "f.png")
    (row,) = pcnum.read_results(tmp_path / "t.csv").query("chosen").itertuples()
    run("score", "--scheme", row.scheme, "--dtype", row.dtype, "--out", tmp_path / "p.csv")
    assert 0 < np.abs(pcnum.read_results(tmp_path / "p.csv")["log_p"] - CIRCUIT(X).detach().numpy()).max() <= 0.05
    assert row.dtype in run(
        "probe", "--scheme", "NoFlo", "--dtype", row.dtype, "--dtype", "e5m2", "--figures", tmp_path
    )
    assert (tmp_path / "f.png").exists() and (tmp_path / "error-map-Float-exponent-5-fraction-2.png").exists()
