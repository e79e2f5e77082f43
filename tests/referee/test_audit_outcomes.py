"""No large error passes because a bound is as large, and the audit's own inputs reach what the circuit can produce."""

import math

import numpy as np
import pytest
import torch
from circuits import each, random_circuit, random_rat

import pcnum

FLOAT32 = [torch.float32]


def using(circuit, scheme=pcnum.EdgeLogSumExp()):  # noqa: B008
    return lambda x, dtype, observed=None: pcnum.log_likelihood(circuit, x, scheme, dtype, observed, path="plain")


def mixture(leaves, weights):
    """One product of all the variables, under one sum for each head."""
    return pcnum.Circuit.from_arrays(leaves, [(np.arange(len(leaves))[None], np.atleast_2d(weights)[None])])


def naive_bayes(smoothing):
    """Counted on the bundled sample's middle rows, with a pixel that is 255 in a single image, and some test images."""
    data = pcnum.load_dataset("fashion-mnist-sample")
    x, y = data.train.x[:, 12:16].flatten(1).long().numpy(), data.train.y.long().numpy()
    counts = np.zeros((x.shape[1], 10, 256))
    np.add.at(counts, (np.arange(x.shape[1]), y[:, None], x), 1)
    pixel = int(np.flatnonzero(counts[..., 255].sum(1) == 1)[0])
    counts += smoothing
    return mixture(counts / counts.sum(2, keepdims=True), np.bincount(y) / len(y)), x[x[:, pixel] < 254][:4], pixel


def test_a_rare_category_is_met_on_a_possible_input():
    circuit, x, pixel = naive_bayes(0)

    def misreads(x, dtype):
        x[:, pixel] = x[:, pixel].clip(max=254)
        return using(circuit)(x, dtype)

    report = pcnum.audit(misreads, circuit, x)
    assert report.outcome == "failed" and report.worst.x[pixel] == 255
    right = pcnum.audit(using(circuit), circuit, x)
    assert right.passed and right.unjudged >= 256
    assert f"{right.unjudged} with probability 0 on both sides" in right.scope


@pytest.mark.parametrize("nats", [0.5, 50, math.inf])
def test_a_loss_on_the_audits_own_inputs_does_not_pass_as_underflow(nats):
    circuit, x, pixel = naive_bayes(1)

    def loses(x, dtype):
        return using(circuit)(x, dtype) - torch.from_numpy(np.where(x[:, pixel] == 255, nats, 0))

    report = pcnum.audit(loses, circuit, x, dtypes=FLOAT32)
    assert report.outcome in ("failed", "inconclusive") and not report and not report.passed
    assert report.worst.x[pixel] == 255 and report.worst.truth - report.worst.value == pytest.approx(nats, abs=0.01)


@pytest.mark.parametrize("epsilon", [1e-20, 1e-37])
@pytest.mark.parametrize("given", [0, 1])
def test_an_epsilon_fails_where_the_bound_would_let_a_lost_value_rise(epsilon, given):
    """The root takes only the second component, which the first outweighs by up to 276 nats."""
    leaves = np.tile([[1 - 1e-6, 1e-6], [1e-6, 1 - 1e-6]], (20, 1, 1))
    circuit = mixture(leaves, [0.0, 1.0])

    def guarded(x, dtype):
        product = torch.tensor(leaves, dtype=dtype).log()[torch.arange(20), :, x].sum(1)
        shift = product.amax(1)
        return torch.log((product[:, 1] - shift).exp() + epsilon) + shift

    report = pcnum.audit(guarded, circuit, torch.full((1, 20), given), dtypes=FLOAT32)
    assert report.outcome == "failed" and report.worst.value > report.worst.truth + 150
    assert "underflow" not in str(report).lower()


@pytest.mark.parametrize("ones", [210, 300])
@each("scheme", [pcnum.Linear(), pcnum.NoFlo()])
def test_a_correct_scheme_that_sticks_at_a_subnormal_number_is_inconclusive(scheme, ones):
    """0.6 times the smallest number rounds back to it, so the product stops falling."""
    circuit = mixture(np.tile([[0.4, 0.6], [0.0, 1.0]], (ones, 1, 1)), [1.0, 0.0])
    report = pcnum.audit(using(circuit, scheme), circuit, np.ones((1, ones), int), dtypes=FLOAT32)
    assert report.outcome == "inconclusive" and report.worst.row == 0 and report.worst.value > report.worst.truth + 3
    assert "too high" in str(report) and "underflow" not in str(report).lower() and "float64" in report.cause


def test_a_lost_component_is_inconclusive_until_the_cure_is_followed():
    circuit = mixture(np.tile([[0.999, 0.001], [0.001, 0.999]], (40, 1, 1)), [0.0, 1.0])
    candidate, x = using(circuit, pcnum.LogSumExp()), np.ones((2, 40), int)
    report = pcnum.audit(candidate, circuit, x)
    assert report.outcome == "inconclusive" and not report and report.verdict.startswith("Inconclusive")
    assert (
        report.worst.row is None
        and report.worst.value == -math.inf
        and report.worst.description in report._repr_html_().replace("&#x27;", "'")
    )
    assert "dtypes=[torch.float64]" in report.cause and [finding.outcome for finding in report.findings] == [
        "inconclusive"
    ]
    with pytest.raises(AssertionError, match="Inconclusive"):
        pcnum.testing.assert_faithful(candidate, circuit, x)
    assert pcnum.audit(candidate, circuit, x, dtypes=[torch.float64]) and pcnum.audit(using(circuit), circuit, x)


def test_plain_probabilities_pass_only_if_no_input_is_out_of_their_range():
    def audited(variables):
        circuit = mixture(np.tile([[[0.9, 0.099, 0.001]]], (variables, 1, 1)), [1.0])
        return pcnum.audit(using(circuit, pcnum.Linear()), circuit, np.zeros((1, variables), int), dtypes=FLOAT32)

    narrow, wide = audited(12), audited(60)
    assert narrow.passed and narrow.unjudged == 0
    # The 16 rows of noise, the last category everywhere, and the rarest twice.
    assert wide.outcome == "inconclusive" and wide.unjudged == 19 and "19 with a large error" in wide.scope


def test_a_cut_off_does_not_pass_as_the_range_of_plain_probabilities():
    """No input lies between the cut-off and the end of float32."""
    circuit = mixture(np.tile([[[1 - 1e-6, 1e-6]]], (40, 1, 1)), [1.0])

    def cut(x, dtype):
        values = using(circuit)(x, dtype)
        return values.masked_fill(values < -30, -math.inf)

    report = pcnum.audit(cut, circuit, np.zeros((1, 40), int), dtypes=FLOAT32)
    assert report.outcome == "inconclusive" and report.worst.value == -math.inf and report.unjudged > 0


def test_one_shift_for_the_whole_batch_is_named():
    circuit = mixture(np.tile([[[1 - 1e-6, 1e-6]]], (40, 1, 1)), [1.0])

    def shared(x, dtype):
        values = using(circuit)(x, dtype).to(dtype)
        return (values - values.max()).exp().log() + values.max()

    report = pcnum.audit(shared, circuit, np.zeros((1, 40), int), dtypes=FLOAT32)
    assert not report.passed and report.findings[0].check == "batch" and "leak" in report.cause


@pytest.mark.parametrize("level", [-100, math.log(2.0**-149)])
def test_a_floor_among_the_subnormal_numbers_fails(level):
    leaves = pcnum.Gaussians(np.arange(16)[:, None], np.zeros((16, 1, 1)), np.ones((16, 1, 1)))
    circuit = pcnum.Circuit.from_arrays(leaves, [(np.arange(16)[None], [[[1.0]]])])

    def clamped(x, dtype):
        return using(circuit)(x, dtype).clamp_min(level)

    report = pcnum.audit(clamped, circuit, np.zeros((2, 16)), dtypes=FLOAT32)
    assert report.outcome == "failed" and report.findings[0].check == "floor"
    assert "underflow" not in str(report).lower()


@pytest.mark.parametrize("nats", [-3, 0, 3])
def test_a_wide_bound_of_rounding_excuses_no_large_error(nats):
    leaves = pcnum.Gaussians(np.arange(2)[:, None], np.full((2, 1, 1), 1e4), np.ones((2, 1, 1)))
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[1.0]]])])
    x = np.full((3, 2), 1e4)
    report = pcnum.audit(lambda x, dtype: using(circuit)(x, dtype) + nats, circuit, x, dtypes=FLOAT32)
    assert report.errors["tolerance"].min() > 3
    assert report.outcome == ("inconclusive" if nats else "passed")
    assert not nats or ("3 nats too" in report.worst.description and "float64" in report.cause)


def test_the_default_passes_far_from_the_means():
    circuit = random_rat(0, variables=4, depth=1, repetitions=2, leaves=2, heads=1)
    x = np.array([[0, 15, -40, 3], [1e4, 0, 0, 0], [1e8, 1, 1, -1e8]])
    assert pcnum.audit(lambda x, dtype: pcnum.log_likelihood(circuit, x, dtype=dtype), circuit, x)


@pytest.mark.parametrize("dtypes", [FLOAT32, [torch.float32, torch.float64]])
def test_counts_and_real_numbers_in_one_circuit(dtypes):
    p, means = np.array([[0.1, 0.7], [0.5, 0.95]]), np.array([-1.0, 2.0])
    leaves = [pcnum.Binomials([0, 1], 255, p), pcnum.Gaussians([[2]], means[None, :, None], np.ones((1, 2, 1)))]
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1, 2]], [[[0.5, 0.5]]])])

    def mine(x, dtype, most=255):
        x = x.to(dtype)[..., None]
        counts = torch.distributions.Binomial(255, torch.tensor(p, dtype=dtype)).log_prob(x[:, :2].clamp_max(most))
        real = torch.distributions.Normal(torch.tensor(means, dtype=dtype), 1).log_prob(x[:, 2])
        return (counts.sum(1) + real).logsumexp(1) + math.log(0.5)

    x = pcnum.sample(circuit, 4)
    assert pcnum.testing.assert_faithful(mine, circuit, x, dtypes=dtypes)
    assert pcnum.audit(lambda x, dtype: mine(x, dtype, 254), circuit, x, dtypes=dtypes).outcome == "failed"


def test_every_head_is_drawn_from():
    """Each head lives on its own few states, which noise does not meet."""
    circuit = mixture(np.tile([[0.999, 0.001, 0], [0, 0.001, 0.999]], (30, 1, 1)), np.eye(2))
    seen = []

    def spy(x, dtype):
        seen.append(x)
        return using(circuit)(x, dtype)

    assert pcnum.audit(spy, circuit, np.ones((1, 30), int))
    assert all((seen[2] == category).all(1).sum() > 50 for category in (0, 2))


@pytest.mark.parametrize("gaussian", [False, True])
def test_a_candidate_that_takes_masks_gets_masks_of_the_audits_own(gaussian):
    circuit = random_circuit(0, variables=6, components=2, categories=3)
    if gaussian:
        circuit = random_rat(0, variables=6, depth=1, repetitions=2, leaves=2, heads=1)
    x = pcnum.sample(circuit, 3).double().numpy()
    x[0, 0] = math.nan

    def by_nan(x, dtype, observed):
        return using(circuit)(x, dtype, ~np.isnan(x))

    def forgets_the_last(x, dtype, observed):
        observed[:, -1] = True
        return using(circuit)(np.nan_to_num(x), dtype, observed)

    assert "masked inputs" in pcnum.testing.assert_faithful(by_nan, circuit, x, observed=~np.isnan(x)).scope
    report = pcnum.audit(forgets_the_last, circuit, x, observed=~np.isnan(x))
    assert report.outcome == "failed" and "missing variables" in report.cause


def test_two_weights_that_were_both_rounded_up_are_not_taken_for_an_epsilon():
    """The draws feel the first weight's error, and the far inputs the second's, which is 40 times as large."""
    means, variances = np.zeros((1, 2, 1)), np.array([[[1.0], [4.0]]])
    weights = np.array([1 - 1e-9, 1e-9])
    circuit = pcnum.Circuit.from_arrays(pcnum.Gaussians([[0]], means, variances), [([[0]], weights[None, None])])

    def kept(x, dtype):
        leaves = torch.distributions.Normal(0, torch.tensor([1, 2], dtype=dtype)).log_prob(x.to(dtype))
        return (leaves + torch.tensor(np.log(weights) + [2e-8, 8e-7], dtype=dtype)).logsumexp(1)

    assert pcnum.audit(kept, circuit, torch.tensor([[0.0], [30.0]])).outcome == "inconclusive"


@pytest.mark.parametrize("seed", range(6))
def test_float32_weights_from_which_the_circuit_was_made_are_inconclusive_until_normalised(seed):
    generator, components = torch.Generator().manual_seed(seed), 1 + seed % 3
    leaves = ((1 + seed) * torch.randn(7, components, 3, generator=generator)).softmax(2)
    weights = torch.randn(components, generator=generator).softmax(0)
    circuit = mixture(leaves.numpy(), weights.numpy())

    def kept(x, dtype, normalise=False):
        tables = [table.to(dtype) for table in (leaves, weights)]
        if normalise:
            tables = [table / table.sum(-1, keepdim=True) for table in tables]
        return (tables[0].log()[torch.arange(7), :, x].sum(1) + tables[1].log()).logsumexp(1)

    x = pcnum.sample(circuit, 5)
    report = pcnum.audit(kept, circuit, x)
    assert report.outcome == "inconclusive" and "normalise them" in report.cause
    assert pcnum.audit(lambda x, dtype: kept(x, dtype, normalise=True), circuit, x)
