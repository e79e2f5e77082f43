"""The audit passes what is rounding and fails what is not, and no large error passes because a bound is as large."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import SCHEMES, all_states, each, each_scheme, random_circuit, random_rat

import pcnum
from pcnum.experiments.noflo.slips import SLIPS

FLOAT32 = [torch.float32]


def using(circuit, scheme=pcnum.LogSumExp(), path="auto"):  # noqa: B008
    return lambda x, dtype, observed=None: pcnum.log_likelihood(circuit, x, scheme, dtype, observed, path=path)


def edgewise(circuit):
    """It loses no value to underflow."""
    return using(circuit, pcnum.EdgeLogSumExp(), "plain")


def mixture(leaves, weights):
    """One product of all the variables, under one sum for each head."""
    return pcnum.Circuit.from_arrays(leaves, [(np.arange(len(leaves))[None], np.atleast_2d(weights)[None])])


def checks(report):
    return [finding.check for finding in report.findings]


@pytest.fixture(scope="module")
def patch():
    """A circuit with three-way merges, and too many states to enumerate."""
    circuit = pcnum.Circuit.random(pcnum.image_tree(5, 3), 4, 6, seed=1)
    for table in circuit.tables:
        table.logits.data *= 4
    return circuit, pcnum.sample(circuit, 40)


@pytest.mark.parametrize("seed", range(12))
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
    circuit = mixture(np.tile([[[1 - 1e-3, 1e-3]]], (40, 1, 1)), [1.0])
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
    "bfloat16 inside": (lambda f, x, d: f(x, d if d.itemsize == 8 else torch.bfloat16), "precision", "fewer bits"),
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
    assert report.outcome == "failed"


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
        return edgewise(circuit)(x, dtype)

    report = pcnum.audit(misreads, circuit, x)
    assert report.outcome == "failed" and report.worst.x[pixel] == 255
    right = pcnum.audit(edgewise(circuit), circuit, x)
    assert right.passed and right.unjudged >= 256
    assert f"{right.unjudged} with probability 0 on both sides" in right.scope


@pytest.mark.parametrize("nats", [0.5, math.inf])
def test_a_loss_on_the_audits_own_inputs_does_not_pass_as_underflow(nats):
    circuit, x, pixel = naive_bayes(1)

    def loses(x, dtype):
        return edgewise(circuit)(x, dtype) - torch.from_numpy(np.where(x[:, pixel] == 255, nats, 0))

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
    report = pcnum.audit(using(circuit, scheme, "plain"), circuit, np.ones((1, ones), int), dtypes=FLOAT32)
    assert report.outcome == "inconclusive" and report.worst.row == 0 and report.worst.value > report.worst.truth + 3
    assert "too high" in str(report) and "underflow" not in str(report).lower() and "float64" in report.cause


def test_a_lost_component_is_inconclusive_until_the_cure_is_followed():
    circuit = mixture(np.tile([[0.999, 0.001], [0.001, 0.999]], (40, 1, 1)), [0.0, 1.0])
    candidate, x = using(circuit, pcnum.LogSumExp(), "plain"), np.ones((2, 40), int)
    report = pcnum.audit(candidate, circuit, x)
    assert report.outcome == "inconclusive" and not report and report.verdict.startswith("Inconclusive")
    assert report.worst.row is None and report.worst.value == -math.inf
    assert report.worst.description in report._repr_html_().replace("&#x27;", "'")
    assert "dtypes=[torch.float64]" in report.cause and [found.outcome for found in report.findings] == ["inconclusive"]
    with pytest.raises(AssertionError, match="Inconclusive"):
        pcnum.testing.assert_faithful(candidate, circuit, x)
    assert pcnum.audit(candidate, circuit, x, dtypes=[torch.float64]) and pcnum.audit(edgewise(circuit), circuit, x)


def test_plain_probabilities_pass_only_if_no_input_is_out_of_their_range():
    def audited(variables):
        circuit = mixture(np.tile([[[0.9, 0.099, 0.001]]], (variables, 1, 1)), [1.0])
        return pcnum.audit(
            using(circuit, pcnum.Linear(), "plain"), circuit, np.zeros((1, variables), int), dtypes=FLOAT32
        )

    narrow, wide = audited(12), audited(60)
    assert narrow.passed and narrow.unjudged == 0
    # The 16 rows of noise, the last category everywhere, and the rarest twice.
    assert wide.outcome == "inconclusive" and wide.unjudged == 19 and "19 with a large error" in wide.scope


def test_a_cut_off_does_not_pass_as_the_range_of_plain_probabilities():
    """No input lies between the cut-off and the end of float32."""
    circuit = mixture(np.tile([[[1 - 1e-6, 1e-6]]], (40, 1, 1)), [1.0])

    def cut(x, dtype):
        values = edgewise(circuit)(x, dtype)
        return values.masked_fill(values < -30, -math.inf)

    report = pcnum.audit(cut, circuit, np.zeros((1, 40), int), dtypes=FLOAT32)
    assert report.outcome == "inconclusive" and report.worst.value == -math.inf and report.unjudged > 0


def test_one_shift_for_the_whole_batch_is_named():
    circuit = mixture(np.tile([[[1 - 1e-6, 1e-6]]], (40, 1, 1)), [1.0])

    def shared(x, dtype):
        values = edgewise(circuit)(x, dtype).to(dtype)
        return (values - values.max()).exp().log() + values.max()

    report = pcnum.audit(shared, circuit, np.zeros((1, 40), int), dtypes=FLOAT32)
    assert not report.passed and report.findings[0].check == "batch" and "leak" in report.cause


@pytest.mark.parametrize("level", [-100, math.log(2.0**-149)])
def test_a_floor_among_the_subnormal_numbers_fails(level):
    leaves = pcnum.Gaussians(np.arange(16)[:, None], np.zeros((16, 1, 1)), np.ones((16, 1, 1)))
    circuit = pcnum.Circuit.from_arrays(leaves, [(np.arange(16)[None], [[[1.0]]])])

    def clamped(x, dtype):
        return edgewise(circuit)(x, dtype).clamp_min(level)

    report = pcnum.audit(clamped, circuit, np.zeros((2, 16)), dtypes=FLOAT32)
    assert report.outcome == "failed" and report.findings[0].check == "floor"
    assert "underflow" not in str(report).lower()


@pytest.mark.parametrize("nats", [-3, 0, 3])
def test_a_wide_bound_of_rounding_excuses_no_large_error(nats):
    leaves = pcnum.Gaussians(np.arange(2)[:, None], np.full((2, 1, 1), 1e4), np.ones((2, 1, 1)))
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[1.0]]])])
    x = np.full((3, 2), 1e4)
    report = pcnum.audit(lambda x, dtype: edgewise(circuit)(x, dtype) + nats, circuit, x, dtypes=FLOAT32)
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
        return edgewise(circuit)(x, dtype)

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
        return edgewise(circuit)(x, dtype, ~np.isnan(x))

    def forgets_the_last(x, dtype, observed):
        observed[:, -1] = True
        return edgewise(circuit)(np.nan_to_num(x), dtype, observed)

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


@pytest.mark.parametrize("seed", range(4))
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


def test_an_epsilon_in_a_logarithm_is_reported_in_words():
    leaves = np.tile([[0.99, 0.01], [0.2, 0.8]], (4, 1, 1))
    circuit, x = mixture(leaves, [0.5, 0.5]), torch.tensor([[0, 0, 0, 0], [1, 0, 1, 1]])

    def mine(x, dtype, guard=1e-6):
        return torch.log(torch.tensor(leaves, dtype=dtype)[torch.arange(4), :, x].prod(1).mean(1) + guard)

    report = pcnum.audit(mine, circuit, x)
    assert str(report).startswith("Failed: this is not rounding.\nLikely cause: It is only ever too high")
    assert pcnum.audit(lambda x, dtype: mine(x, dtype, guard=0), circuit, x).passed
    with pytest.raises(AssertionError, match="Failed"):
        pcnum.testing.assert_faithful(mine, circuit, x)
