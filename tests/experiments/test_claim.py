"""The rules that give a claim its verdict."""

import math

import numpy as np
import pandas as pd
import pytest

from pcnum.experiments.claim import (
    VERDICTS,
    Cells,
    Claim,
    Experiment,
    effect_verdict,
    gather,
    judge,
    overall,
    power_verdict,
)


@pytest.mark.parametrize("verdict", VERDICTS)
def test_a_claim_takes_any_verdict_over_any_other(verdict):
    for before in VERDICTS:
        claim = Claim("a", "b", "c").found("first", before).found("second", verdict)
        assert (claim.ours, claim.verdict) == ("second", verdict)
        assert claim.holds == {"reproduced": True, "not reproduced": False}.get(verdict)


def test_a_claim_of_the_first_release_still_works():
    assert Claim("a", "b", "c").verdict == "not run" and Claim("a", "b", "c", "d", False).verdict == "not reproduced"
    assert Claim("a", "b", "c").found("d", holds=np.True_).verdict == "reproduced"
    with pytest.raises(ValueError, match="no verdict 'maybe'"):
        Claim("a", "b", "c").found("d", "maybe")


@pytest.mark.parametrize(
    ("effect", "spread", "options", "expected"),
    [
        (12, 1, {"enough": 10}, "reproduced"),
        (2, 1, {"enough": 10}, "partly"),
        (2, 1, {"published": 10}, "partly"),
        (0.5, 1, {"enough": 10}, "inconclusive"),
        (-0.5, 1, {}, "inconclusive"),
        (0.5, 1, {"published": 1.2}, "inconclusive"),
        (0.5, 1, {"published": 10}, "not reproduced"),
        (-2, 1, {}, "not reproduced"),
        (math.nan, 1, {}, "inconclusive"),
        (2, math.nan, {}, "inconclusive"),
    ],
)
def test_an_effect_is_weighed_against_the_spread(effect, spread, options, expected):
    assert effect_verdict(effect, spread, **options) == expected


def test_no_threshold_of_ours_refutes_an_effect_in_the_claimed_direction():
    sizes = [1e-9, 0.01, 1, 100]
    found = {effect_verdict(effect, spread, enough=bar) for effect in sizes for spread in [0, *sizes] for bar in sizes}
    assert found == {"reproduced", "partly", "inconclusive"}


def test_a_low_power_does_not_show_linear_cost():
    found = [power_verdict(power) for power in (0.49, 0.9, 1.6, math.nan)]
    assert found == ["inconclusive", "reproduced", "not reproduced", "inconclusive"]


@pytest.mark.parametrize(
    ("cases", "expected"),
    [
        ([], "not run"),
        (["reproduced", "not run"], "reproduced"),
        (["reproduced", "not reproduced"], "partly"),
        (["reproduced", "inconclusive"], "partly"),
        (["inconclusive", "not reproduced"], "not reproduced"),
    ],
)
def test_cases_add_up(cases, expected):
    assert overall(cases) == expected


def test_our_own_experiments_are_no_claims(tmp_path):
    def section(read):
        yield Claim("It is so", "3", "01", place="§2").found("2", "partly")
        yield Experiment("Is it?", "02").found("yes")
        yield Cells("Table 1", "", pd.DataFrame())

    report = gather(tmp_path, [section])
    assert (len(report.claims), report.experiments[0].ours, report.tables[0].title) == (1, "yes", "Table 1")
    row = {"claim": "§2: It is so", "the paper's": "3", "ours": "2", "verdict": "partly", "notebook": "01"}
    assert judge(tmp_path, [section]).to_dict("records") == [row]
