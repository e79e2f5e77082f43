"""Choosing a precision: the errors are true, and the choice follows from the table."""

import numpy as np
import pytest
import torch
from circuits import exact_joint, logs, marginals, random_circuit

import pcnum
from pcnum.referee import choice as module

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


def test_the_fastest_wins_only_if_it_is_accurate(case, monkeypatch):
    def race(device, calls, turns):
        return {key: [call.keywords["dtype"].itemsize] for key, call in calls.items()}, {}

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
