"""The mpmath reference and the certified one, against fractions and closed forms."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import flint
import mpmath
import numpy as np
import pytest
from circuits import all_states, exact_joint, latent_joint, random_circuit
from hypothesis import given, settings
from hypothesis import strategies as st

import pcnum
from pcnum.reference import certified
from pcnum.reference.truth import true_layers, true_log_likelihood

REFERENCES = [pcnum.reference_log_likelihood, pcnum.certified_log_likelihood, pcnum.reference_layers]


def true_logs(circuit, x, observed):
    """log p [batch][heads] at the current precision, by enumeration in fractions. A marginalised leaf is exactly 1."""
    fractions = np.frompyfunc(Fraction, 1, 1)
    leaves, layers = circuit.to_arrays()
    layers = [(children, fractions(weights)) for children, weights in layers]
    results = []
    for state, seen in zip(x, observed, strict=True):
        picked = np.where(seen[:, None], leaves[np.arange(len(state)), :, state], 1)
        heads = latent_joint(fractions(picked[..., None]), layers).ravel()
        results.append([mpmath.log(mpmath.mpf(p.numerator) / p.denominator) for p in heads])
    return results


def flat(results):
    return np.array(results, dtype=object).ravel().tolist()


def assert_narrow_around(enclosure, value, digits):
    assert value in enclosure
    if value == -math.inf:
        assert (enclosure.upper, enclosure.width, float(enclosure)) == (-math.inf, 0, -math.inf)
    else:  # the plain reference's allowance on either side, and less than one more for the ball itself
        assert 0 < enclosure.width <= 3 * max(1, abs(value)) * mpmath.mpf(10) ** -digits
        assert enclosure.midpoint in enclosure


@settings(max_examples=60)
@given(
    circuit=st.builds(
        random_circuit,
        st.integers(0, 10**6),
        variables=st.integers(1, 5),
        components=st.integers(1, 3),
        categories=st.integers(1, 3),
        zeros=st.sampled_from([0, 0.5]),
        spread=st.sampled_from([1, 200]),
        heads=st.integers(1, 3),
        ragged=st.booleans(),
    ),
    digits=st.sampled_from([1, 5, 16, 50, 300]),
    seed=st.integers(0, 99),
)
def test_both_references_agree_with_fractions(circuit, digits, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(circuit.categories, size=(4, circuit.variables))
    observed = rng.random(x.shape) < np.array([0, 0.6, 0.6, 1])[:, None]
    values = pcnum.reference_log_likelihood(circuit, x, digits, observed=observed)
    enclosures = pcnum.certified_log_likelihood(circuit, x, digits, observed=observed)
    assert np.shape(values) == np.shape(enclosures) == ((4,) if circuit.heads == 1 else (4, circuit.heads))
    with mpmath.workdps(digits + 30):
        truths = flat(true_logs(circuit, x, observed))
        for value, enclosure, truth in zip(flat(values), flat(enclosures), truths, strict=True):
            assert isinstance(value, mpmath.mpf)
            assert value == truth if truth == -math.inf else abs(value - truth) * 10**digits < max(1, abs(truth))
            assert truth in enclosure
            assert_narrow_around(enclosure, value, digits)


@pytest.mark.parametrize("digits", [10, 50, 1000])
def test_a_uniform_image_has_eight_bits_a_pixel_to_every_digit(digits):
    circuit = pcnum.Circuit.random(pcnum.image_tree(28, 28), 2).requires_grad_(False)
    for logits in circuit.parameters():
        logits.zero_()
    x = np.zeros((1, 28, 28), np.uint8)
    (value,), (enclosure,) = (reference(circuit, x, digits) for reference in REFERENCES[:2])
    with mpmath.workdps(digits + 30):
        truth = -784 * 8 * mpmath.log(2)
        assert abs(value / truth - 1) * 10**digits < 1
        assert_narrow_around(enclosure, truth, digits)
        assert truth * (1 + mpmath.mpf(10) ** (1 - digits)) not in enclosure


@pytest.mark.parametrize(("zeros", "spread"), [(0, 1), (0.9, 1), (0.5, 150)])
def test_the_enclosure_holds_on_matrices_large_enough_for_flints_block_products(zeros, spread):
    circuit = random_circuit(3, variables=4, components=64, categories=4, zeros=zeros, spread=spread, heads=64)
    x = all_states(circuit)[::4]
    enclosures = pcnum.certified_log_likelihood(circuit, x)
    for row, values in zip((0, 21, 42), pcnum.reference_log_likelihood(circuit, x[:63:21]), strict=True):
        for enclosure, value in zip(enclosures[row], values, strict=True):
            assert_narrow_around(enclosure, value, 50)


def test_every_layer_by_hand():
    leaves = [[[1 / 2, 1 / 2], [0, 1]], [[1 / 4, 3 / 4], [1 / 8, 7 / 8]], [[1, 0], [1 / 2, 1 / 2]]]
    layers = [([[1, -1, 0]], [[[1 / 2, 1 / 2], [0, 1]]]), ([[2, 3]], [[[1 / 2, 1 / 2]]])]
    circuit = pcnum.Circuit.from_arrays(leaves, layers)
    values = pcnum.reference_layers(circuit, [[0, 0, 0], [1, 0, 1]], observed=[[True] * 3, [True, False, True]])
    assert [layer.tolist() for layer in values] == [
        [[[1 / 2, 0], [1 / 2, 1]], [[1 / 4, 1 / 8], [1, 1]], [[1, 1 / 2], [0, 1 / 2]]],
        [[[1 / 16, 0], [3 / 4, 1]]],
        [[[1 / 32], [1 / 4]]],
    ]
    assert all(isinstance(p, mpmath.mpf) for layer in values for p in layer.flat)


def test_layers_keep_all_their_digits():
    circuit = random_circuit(0, variables=3, components=2, categories=2)
    root = pcnum.reference_layers(circuit, all_states(circuit), 80)[-1]
    with mpmath.workdps(110):
        for value, p in zip(root.flat, exact_joint(circuit).flat, strict=True):
            assert abs(value * p.denominator / p.numerator - 1) * 10**80 < 1


@pytest.mark.parametrize("reference", REFERENCES)
def test_global_precisions_neither_matter_nor_change(reference):
    circuit, x = random_circuit(0, variables=3, components=2, categories=2), [[0, 1, 1]]
    expected = reference(circuit, x)
    with mpmath.workprec(10), flint.ctx.workprec(12):
        result = reference(circuit, x)
        assert (mpmath.mp.prec, flint.ctx.prec) == (10, 12)
    assert np.all(result[-1] == expected[-1])


@pytest.mark.parametrize("reference", REFERENCES[:2])
def test_blocks_change_nothing(reference, monkeypatch):
    circuit = random_circuit(0, variables=3, components=2, categories=2, heads=2)
    x = all_states(circuit)
    expected = reference(circuit, x)
    monkeypatch.setattr("pcnum.reference.inputs.block_rows", lambda *_, **__: 3)
    assert reference(circuit, x) == expected
    assert reference(circuit, x[:0]) == []


@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize("digits", [0, -5, 2.5, "50", 10**9])
def test_bad_digits_are_refused(reference, digits):
    with pytest.raises(ValueError, match="digits must be a whole number from 1 to 10,000"):
        reference(random_circuit(0, variables=1, components=1, categories=2), [[0]], digits)


@pytest.mark.parametrize(
    "other",
    [
        lambda circuit, x: pcnum.certified_log_likelihood(circuit, x, 5),
        lambda circuit, x: true_log_likelihood(circuit, x, None),
        lambda circuit, x: true_layers(circuit.to_arrays(), np.array(x), "flint", 60),
    ],
)
def test_threads_keep_their_own_precision(monkeypatch, other):
    """A second thread is let loose in the middle of the first one's walk, and is given time to get in if it can."""
    circuit = random_circuit(0, variables=4, components=2, categories=2)
    x, real, before = [[0, 1, 0, 1]], certified.partitions, flint.ctx.prec
    second_inside, first_done, second = threading.Event(), threading.Event(), []

    def partitions(children):
        if threading.current_thread() is not threading.main_thread():
            second_inside.set()
            first_done.wait(60)
        elif not second:
            second.append(pool.submit(other, circuit, x))
            second_inside.wait(0.2)
        return real(children)

    monkeypatch.setattr(certified, "partitions", partitions)
    with ThreadPoolExecutor(1) as pool:
        (first,) = pcnum.certified_log_likelihood(circuit, x, 80)
        first_done.set()
        second[0].result()
    assert first.width < 1e-78 and flint.ctx.prec == before


@pytest.mark.parametrize("variance", [1e-60, 3e-7, 1.0, 1e60])
@pytest.mark.parametrize("far", [47.0, 1e8 / 3, 1e30 / 7, -1e30])
def test_far_gaussians_keep_every_digit(far, variance):
    means = np.array([[[0.1, 1e30], [0.1, 1e30]], [[-0.3, 0], [1 / 3, 0]]])
    scopes, x = np.array([[0, 1], [2, -1]]), [far, -far / 3, 0.5]
    leaves = pcnum.Gaussians(scopes, means, np.full_like(means, variance))
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[0.25, 0.75]]])])
    (_, means, variances), [(_, weights)] = circuit.to_arrays()
    with mpmath.workdps(400):

        def density(region, k):
            places = [
                (x[v], means[region, k, i], variances[region, k, i]) for i, v in enumerate(scopes[region]) if v >= 0
            ]
            return mpmath.fprod(mpmath.npdf(mpmath.mpf(v), m, mpmath.sqrt(s)) for v, m, s in places)

        p = sum(density(0, k) * density(1, k) * weights[0, 0, k] for k in range(2))
        truth = mpmath.log(p)
        for digits in (5, 50):
            allowed = abs(truth) / 10**digits
            (enclosure,) = pcnum.certified_log_likelihood(circuit, [x], digits)
            assert truth in enclosure and enclosure.width < 3 * allowed
            assert abs(pcnum.reference_log_likelihood(circuit, [x], digits)[0] - truth) < allowed
            assert abs(pcnum.reference_layers(circuit, [x], digits)[-1].item() / p - 1) < 10.0**-digits
        root = true_log_likelihood(circuit, [x], None)
        assert abs(mpmath.mpf(root.high.item()) + root.low.item() - truth) < 1e-30 * abs(truth)


def test_a_fault_in_the_walks_masks_does_not_reach_the_reference(monkeypatch):
    circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]], [[0.5, 0.5]]], [([[0, 1]], [[[1.0]]])])
    monkeypatch.setattr("pcnum.circuit.evidence.Evidence.mask", lambda self, given, name: ~np.array(given))
    x, observed = [[1, 0]], [[True, False]]
    for reference in (pcnum.reference_log_likelihood, pcnum.certified_log_likelihood):
        assert float(reference(circuit, x, observed=observed)[0]) == pytest.approx(np.log(0.75))
    found = pcnum.examine(circuit, x, [pcnum.Linear()], ["float64"], observed=observed)
    assert found.inputs["error"].item() == pytest.approx(np.log(0.5 / 0.75))
