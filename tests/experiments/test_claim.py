"""The rules that give a claim its verdict."""

import math

import pytest

from pcnum.experiments.experiment import effect_verdict, overall, power_verdict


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
