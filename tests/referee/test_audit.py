"""The audit passes what is rounding, and fails what is not."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import SCHEMES, all_states, each, each_scheme, random_circuit, random_rat

import pcnum
from pcnum.experiments.noflo.slips import SLIPS


def using(circuit, scheme=pcnum.LogSumExp()):  # noqa: B008
    return lambda x, dtype, observed=None: pcnum.log_likelihood(circuit, x, scheme, dtype, observed)


def checks(report):
    return [finding.check for finding in report.findings]


@pytest.fixture(scope="module")
def patch():
    """A circuit with three-way merges, and too many states to enumerate."""
    circuit = pcnum.Circuit.random(pcnum.image_tree(5, 3), 4, 6, seed=1)
    for table in circuit.tables:
        table.logits.data *= 4
    return circuit, pcnum.sample(circuit, 40)


@pytest.mark.parametrize("seed", range(18))
def test_no_false_alarm_on_random_circuits(seed):
    rng, scheme = np.random.default_rng(seed), SCHEMES[seed % len(SCHEMES)]
    sizes = {"variables": int(rng.integers(1, 14)), "components": int(rng.integers(1, 6)), "categories": 3}
    circuit = random_circuit(seed, **sizes, zeros=rng.choice([0, 0.4]), spread=rng.choice([1, 4]), ragged=True)
    x = pcnum.sample(circuit, 6, seed=seed)
    observed = rng.random(x.shape) < 0.7 if seed % 4 == 0 else None
    report = pcnum.testing.assert_faithful(using(circuit, scheme), circuit, x, observed=observed)
    assert report.findings == [] and report.cause == "" and report.verdict.startswith("Passed")


@each_scheme
def test_no_false_alarm_on_gaussians_with_several_heads(scheme):
    circuit = random_rat(0, variables=8, depth=2, repetitions=2, leaves=3, heads=2)
    report = pcnum.audit(using(circuit, scheme), circuit, pcnum.sample(circuit, 5).numpy())
    if isinstance(scheme, pcnum.Linear):  # which gives 0 far from the means
        assert report.outcome == "inconclusive" and report.worst.value == -math.inf
    else:
        assert report.passed


def test_no_false_alarm_on_another_way_to_compute(patch):
    """Softmax in the dtype, torch's own logsumexp, and a result in the dtype."""
    circuit, x = patch

    def other(x, dtype):
        leaves, *layers = (table.logits.to(dtype).log_softmax(1) for table in circuit.tables)
        regions = [leaf[column] for leaf, column in zip(leaves, x.flatten(1).T, strict=True)]
        for layer, weights in zip(circuit.layers, layers, strict=True):
            for row, matrix in zip(layer.child_regions, weights, strict=True):
                regions.append((sum(regions[c] for c in row[::-1] if c >= 0)[..., None] + matrix).logsumexp(1))
        return regions[-1]

    assert pcnum.audit(other, circuit, x, dtypes=pcnum.DTYPES)


def test_linear_fails_for_its_range_only_on_the_users_own_inputs():
    circuit = pcnum.Circuit.from_arrays(
        np.tile([[[1 - 1e-3, 1e-3]]], (40, 1, 1)), [(np.arange(40)[None], np.ones((1, 1, 1)))]
    )
    likely = pcnum.audit(using(circuit, pcnum.Linear()), circuit, np.zeros((2, 40), int))
    assert likely.outcome == "inconclusive" and checks(likely) == ["range"] and likely.worst.value == -math.inf
    report = pcnum.audit(using(circuit, pcnum.Linear()), circuit, np.tri(40, dtype=int)[[0, 39]])
    assert checks(report) == ["range"] and "range" in report.verdict and "Underflow" in report.cause
    assert (report.worst.row, report.worst.dtype, report.worst.value) == (1, "float32", -math.inf)
    assert report.worst.truth == pytest.approx(40 * math.log(1e-3))


@each("slip", SLIPS)
def test_every_slip_fails(patch, slip):
    circuit, x = patch
    assert "reference" in checks(pcnum.audit(using(circuit, slip), circuit, x))


def test_the_mass_is_summed_and_the_suspect_passes_without_three_way_merges():
    odd, even = (pcnum.Circuit.random(pcnum.image_tree(height, 2), 3, 2) for height in (3, 4))
    report = pcnum.audit(using(odd, SLIPS[0]), odd, all_states(odd)[:3])
    total = pcnum.log_likelihood(odd, all_states(odd), SLIPS[0], torch.float64).exp().sum().item()
    assert f"all 64 states sum to {total:.6f}"[:-1] in str(report.findings[-1]) and "three or more" in report.cause
    assert pcnum.audit(using(even, SLIPS[0]), even, all_states(even)[:3])


def shifted_by_batch(right, x, dtype):
    values = right(x, dtype)
    return values + 1e-6 * (values - values.mean())


FAULTS = {
    "clamp": (lambda f, x, d: f(x, d).clamp_min(math.log(1e-16)), "floor", "log 1e-16"),
    "base 2": (lambda f, x, d: f(x, d) / math.log(2), "reference", "base 2"),
    "loss": (lambda f, x, d: -f(x, d), "reference", "sign"),
    "probabilities": (lambda f, x, d: f(x, d).exp(), "reference", "probabilities"),
    "constant": (lambda f, x, d: f(x, d) - 0.25, "reference", "off by -0.25"),
    "transposed": (lambda f, x, d: f(x.mT.reshape(x.shape), d), "reference", "order of variables"),
    "dtype ignored": (lambda f, x, d: f(x, torch.float32), "precision", "right only to about float32"),
    "bfloat16 inside": (lambda f, x, d: f(x, d if d.itemsize == 8 else torch.bfloat16), "precision", "Only float32"),
    "batch mean": (shifted_by_batch, "batch", "leak"),
    "sorted": (lambda f, x, d: f(x, d).sort().values, "batch", "leak"),
    "noise": (lambda f, x, d: f(x, d) + 1e-9 * torch.randn(len(x)), "batch", "random"),
    "no batch of one": (lambda f, x, d: f(x.squeeze(0), d), "batch", "sizes of batch"),
    "one late row": (lambda f, x, d: f(x, d) + 0.1 * (torch.arange(len(x)) == 37), "batch", "leak"),
    "NaN on black": (lambda f, x, d: f(x, d) * (x.sum((1, 2)) / x.sum((1, 2))), "NaN", "0 / 0"),
    "one category": (lambda f, x, d: f(x, d).masked_fill(x[:, 2, 1] == 5, -math.inf), None, ""),
    "in place": (lambda f, x, d: f(x.clamp_(1), d), "reference", ""),
    "crash": (lambda f, x, d: f(x + 9 * (x.sum() == 0) + 9 * (x == 5).all(2).all(1).sum(), d), "exception", ""),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_and_is_named(patch, name):
    (circuit, x), (fault, check, cause) = patch, FAULTS[name]
    before = x.clone()
    report = pcnum.audit(lambda x, dtype: fault(using(circuit), x, dtype), circuit, x)
    assert not report and torch.equal(x, before)
    assert check in (None, *checks(report)) and cause in report.cause
    with pytest.raises(AssertionError, match="Failed"):
        pcnum.testing.assert_faithful(lambda x, dtype: fault(using(circuit), x, dtype), circuit, x)


@pytest.mark.parametrize("stand_in", [-708.4, -1e30, math.nan])
def test_probability_zero_must_be_minus_infinity(stand_in):
    circuit = pcnum.Circuit.from_arrays([[[0, 1]], [[0.5, 0.5]]], [([[0, 1]], [[[1]]])])
    report = pcnum.audit(lambda x, d: using(circuit)(x, d).nan_to_num(neginf=stand_in), circuit, np.array([[1, 0]]))
    assert checks(report)[0] == ("NaN" if math.isnan(stand_in) else "floor")
    assert report.worst.row is None and report.worst.x[0] == 0 and report.worst.truth == -math.inf


def test_a_floor_is_found_where_underflow_could_excuse_each_error():
    circuit = random_circuit(3, variables=40, components=3, categories=4, spread=60)
    right = using(circuit, pcnum.EdgeLogSumExp())
    report = pcnum.audit(lambda x, dtype: right(x, dtype).clamp_min(-744.44), circuit, pcnum.sample(circuit, 6))
    assert "floor" in checks(report)


def test_an_ignored_mask_is_named_and_16_bits_alone_are_refused(patch):
    circuit, x = patch
    assert "missing variables" in pcnum.audit(lambda x, d, _: using(circuit)(x, d), circuit, x, observed=x > 0).cause
    with pytest.raises(ValueError, match="must include float32 or float64"):
        pcnum.audit(using(circuit), circuit, x, dtypes=[torch.bfloat16])


def test_a_table_is_audited_on_its_own_states_and_text_stays_text():
    frame = pd.DataFrame({"a": ["<b>", "y", "z", None] * 3, "b": ["p", "q"] * 6})
    circuit = pcnum.circuit_for(frame, 2)
    assert "all 6 states" in pcnum.audit(using(circuit), circuit, frame).scope

    def fussy(x, dtype, observed):
        if len(x) == 1:
            raise RuntimeError("<script>")
        return using(circuit)(x, dtype, observed)

    html = pcnum.audit(fussy, circuit, frame)._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (3, "must be a function"),
        (lambda x: x, r"candidate\(x, dtype\) raised TypeError"),
        (lambda x, dtype: torch.zeros(()), r"returned the shape \[\]"),
        (lambda x, dtype: None, "real numbers"),
    ],
)
def test_a_bad_adapter_is_an_error_and_no_verdict(patch, candidate, message):
    with pytest.raises(ValueError, match=message):
        pcnum.audit(candidate, *patch)


@pytest.mark.cuda
def test_a_circuit_on_cuda_is_audited():
    circuit = pcnum.Circuit.random(pcnum.image_tree(5, 3), 4, 6).cuda()
    assert pcnum.audit(using(circuit), circuit, pcnum.sample(circuit, 9))
