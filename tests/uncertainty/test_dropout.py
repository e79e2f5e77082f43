"""Dropout moments and Monte Carlo dropout, against the enumeration of every mask."""

import itertools
import math

import numpy as np
import pytest
import torch
from circuits import assert_within, each, random_circuit, random_rat

import pcnum
from pcnum.uncertainty import samplers
from pcnum.uncertainty.treatments import Treatment

each_mask = each("masks", ["edge", "node"])
U32 = 2.0**-24


def leaf_values(leaves, x, observed):
    if not isinstance(leaves, pcnum.Gaussians):
        return [leaves[v, :, x[v]] if observed[v] else np.ones(leaves.shape[1]) for v in range(len(x))]
    picked, counted = x[leaves.scopes][:, None], (observed[leaves.scopes] & (leaves.scopes >= 0))[:, None]
    densities = np.exp(-((picked - leaves.means) ** 2) / (2 * leaves.variances)) / np.sqrt(2 * np.pi * leaves.variances)
    return list(np.where(counted, densities, 1).prod(2))


def every_mask(circuit, x, p, masks, root=True, observed=None, relative=0.0):
    """The heads [masks, heads] of one input under every mask, and each mask's probability.

    A prior variance makes each leaf (1 ± √relative) times its value, with equal chances.
    """
    leaves, layers = circuit.to_arrays()
    values = leaf_values(leaves, np.asarray(x), np.ones(len(x), bool) if observed is None else observed)
    regions = [(row, w, kind) for children, weights, *kind in layers for row, w in zip(children, weights, strict=True)]
    shapes = [w.shape if masks == "edge" else (1, w.shape[1]) for _, w, _ in regions[: None if root else -1]]
    dropped, noisy = sum(map(math.prod, shapes)), np.size(values) if relative else 0
    assert dropped + noisy <= 20
    bits = np.arange(2 ** (dropped + noisy))[:, None] >> np.arange(dropped + noisy) & 1
    chance = np.where(bits[:, :dropped], 1 - p, p).prod(1) / 2**noisy
    signs = (
        2 * bits[:, dropped:].reshape(len(bits), len(values), -1) - 1
        if relative
        else np.zeros((len(bits), len(values), 1))
    )
    values, used = [value * (1 + math.sqrt(relative) * signs[:, n]) for n, value in enumerate(values)], 0
    for (row, weights, kind), shape in itertools.zip_longest(regions, shapes):
        nodes = []
        for group in np.atleast_2d(row):
            children = [values[child].T for child in group if child >= 0]
            nodes += [
                math.prod(pick) for pick in (itertools.product(*children) if kind else zip(*children, strict=True))
            ]
        if shape:
            weights = weights * bits[:, used : used + math.prod(shape)].reshape(-1, *shape)
            used += math.prod(shape)
        values.append((weights * np.array(nodes).T[:, None]).sum(2))
    return values[-1], chance


def enumerated(*arguments, **options):
    heads, chance = every_mask(*arguments, **options)
    mean = chance @ heads
    covariance = (heads - mean).T * chance @ (heads - mean)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(mean), np.nan_to_num(covariance / np.outer(mean, mean))


def enumerated_posterior(*arguments, priors=1, **options):
    """Its mean and variance over the masks that leave some head, and the chance of those that leave none."""
    heads, chance = every_mask(*arguments, **options)
    alive = heads.sum(1) > 0
    joint, weights = heads[alive] * priors, chance[alive] / chance[alive].sum()
    shares = joint / joint.sum(1, keepdims=True)
    return weights @ shares, weights @ (shares - weights @ shares) ** 2, chance[~alive].sum()


def pairs(seed, zeros=0.0):
    """Four variables, two components and two heads, in elementwise layers: 12 edges."""
    rng = np.random.default_rng(seed)

    def rows(*shape):
        weights = rng.random(shape) ** 3 * (rng.random(shape) >= zeros)
        weights[..., 0] += weights.sum(-1) == 0
        return weights / weights.sum(-1, keepdims=True)

    layers = [(np.array([[0, 1], [2, 3]]), rows(2, 2, 2)), (np.array([[4, 5]]), rows(1, 2, 2))]
    return pcnum.Circuit.from_arrays(rows(4, 2, 3), layers)


def small_cases(masks):
    rng = np.random.default_rng(0)
    for seed in range(6):
        yield pairs(seed, zeros=0.4 * (seed % 2)), rng.integers(3, size=4), True
    yield (
        random_rat(0, variables=5, depth=2, repetitions=1, sums=2, leaves=2, heads=2),
        rng.normal(size=5),
        masks == "node",
    )
    yield random_rat(1, variables=3, depth=1, repetitions=2, leaves=2, heads=2), rng.normal(size=3), True
    yield (
        random_rat(2, variables=4, depth=2, repetitions=2, sums=2, leaves=1, heads=2),
        rng.normal(size=4),
        masks == "node",
    )
    yield random_rat(3, variables=4, depth=1, repetitions=1, leaves=2, heads=2, arity=3), rng.normal(size=4), True
    if masks == "node":
        yield (
            random_rat(4, variables=9, depth=2, repetitions=1, sums=2, leaves=1, heads=3, arity=3),
            rng.normal(size=9),
            True,
        )
        for seed in range(6):
            yield random_circuit(seed, variables=6, components=2, categories=2, heads=2), rng.integers(2, size=6), True


@each_mask
@each("p", [0.01, 0.2, 0.9])
def test_exact_moments_equal_the_enumeration_and_the_bounds_enclose_them(masks, p):
    for circuit, x, root in small_cases(masks):
        observed = np.arange(len(x)) != 1 if p == 0.9 else None
        log_mean, relative = enumerated(circuit, x, p, masks, root, observed)
        found = {
            name: pcnum.dropout_moments(circuit, x[None], p, masks, name, root=root, observed=observed)
            for name in ("exact", "lower", "ignored", "upper")
        }
        for moments in found.values():
            np.testing.assert_allclose(moments.log_mean[0], log_mean, atol=1e-10, rtol=0)
        exact, lower, ignored, upper = (moments.relative_covariance[0].numpy() for moments in found.values())
        np.testing.assert_allclose(exact, relative, atol=1e-12, rtol=1e-10)
        slack = 1e-10 * (1 + relative)
        assert (lower <= ignored + slack).all() and (ignored <= relative + slack).all()
        assert (relative <= upper + slack).all()


def test_the_treatments_differ_where_inputs_covary():
    circuit, x = random_rat(0, variables=8, depth=3, repetitions=2, sums=3, leaves=2, heads=2), np.ones((1, 8))
    names = ("lower", "ignored", "exact", "upper")
    variances = [pcnum.dropout_moments(circuit, x, 0.2, "node", name).relative_covariance[0, 0, 0] for name in names]
    assert all(0 < 1.05 * less < more for less, more in itertools.pairwise(variances))


def test_the_lower_bound_is_the_slides_formula():
    circuit, x, p = pairs(0), np.array([0, 1, 2, 0]), 0.3
    leaves, ((_, inner), (_, top)) = circuit.to_arrays()
    nodes = np.array(leaf_values(leaves, x, np.ones(4, bool))).reshape(2, 2, 2).prod(1)[:, None] * inner
    mean, variance = (1 - p) * nodes.sum(2), p * (1 - p) * (nodes**2).sum(2)
    mean, variance = mean.prod(0), (variance + mean**2).prod(0) - mean.prod(0) ** 2
    inherited = top[0] ** 2 @ variance - 2 * top[0].prod(1) * np.sqrt(variance.prod())
    lowest = (1 - p) ** 2 * inherited + p * (1 - p) * top[0] ** 2 @ (variance + mean**2)
    found = pcnum.dropout_moments(circuit, x[None], p, "edge", "lower").relative_covariance[0].diagonal()
    np.testing.assert_allclose(found, lowest / ((1 - p) * top[0] @ mean) ** 2, rtol=1e-10)


@each_mask
def test_a_prior_variance_on_the_leaves_equals_the_enumeration_of_noisy_leaves(masks):
    for circuit, x in (
        (pairs(2), [0, 1, 2, 1]),
        (random_rat(1, variables=3, depth=1, repetitions=2, leaves=2, heads=1), [0.5, 1, -1]),
    ):
        found = pcnum.dropout_moments(circuit, [x], 0.3, masks, relative_leaf_variance=0.25)
        np.testing.assert_allclose(
            found.relative_covariance[0], enumerated(circuit, x, 0.3, masks, relative=0.25)[1], rtol=1e-10
        )
        nothing = np.zeros(len(x), bool)
        hidden = pcnum.dropout_moments(circuit, [x], 0, masks, relative_leaf_variance=0.25, observed=nothing)
        assert not hidden.relative_covariance.any()


@each("covariance", ["exact", "lower", "upper", "ignored"])
def test_no_dropout_is_the_plain_circuit(covariance):
    circuit, x = random_rat(0, variables=9, depth=2, repetitions=2, sums=3, leaves=2, heads=3), np.eye(9)
    plain = pcnum.log_likelihood(circuit, x, dtype=torch.float64).detach()
    moments = pcnum.dropout_moments(circuit, x, 0, "node", covariance)
    np.testing.assert_allclose(moments.log_mean, plain, atol=1e-12, rtol=0)
    assert not moments.relative_covariance.any()
    np.testing.assert_allclose(
        pcnum.dropout_samples(circuit, x, 0, passes=3), plain.expand(3, -1, -1), atol=1e-12, rtol=0
    )
    for found in (
        pcnum.taylor_posterior(moments),
        pcnum.lognormal_posterior(moments),
        pcnum.dropout_posterior(circuit, x, 0, dtype=torch.float64),
    ):
        np.testing.assert_allclose(found.mean, plain.softmax(1), atol=1e-12)


@each("covariance", ["exact", "lower", "upper", "ignored"])
@each("p", [1e-6, 0.25, 0.99])
def test_float32_holds_on_784_variables_where_one_path_gives_a_closed_form(covariance, p):
    circuit = pcnum.Circuit.random(pcnum.image_tree(28, 28), 1, 2)
    sums = sum(len(layer.logits) for layer in circuit.layers)
    found = pcnum.dropout_moments(circuit, np.zeros((1, 784), int), p, "edge", covariance, torch.float32)
    assert float(found.log1p_relative_covariance) == pytest.approx(-sums * math.log1p(-p), rel=1e-4)


@each_mask
@each("p", [0.25, 0.99])
def test_float32_agrees_with_float64_on_784_variables(masks, p):
    circuit = pcnum.Circuit.random(pcnum.image_tree(28, 28), 3, 4)
    circuit.inner[-1].logits = torch.nn.Parameter(torch.rand(1, 3, 2, generator=torch.Generator().manual_seed(0)))
    with torch.no_grad():
        for table in circuit.tables:
            table.logits *= 12
    x = np.random.default_rng(0).integers(4, size=(2, 784))
    for covariance in ("exact", "upper", "ignored"):
        single, double = (
            pcnum.dropout_moments(circuit, x, p, masks, covariance, d) for d in (torch.float32, torch.float64)
        )
        allowed = 40 * U32 * float(double.log_mean.abs().max() + double.log1p_relative_covariance.max())
        assert double.log1p_relative_covariance.max() > math.log(torch.finfo(torch.float32).max)
        np.testing.assert_allclose(single.log_mean, double.log_mean, atol=allowed, rtol=0)
        np.testing.assert_allclose(
            single.log1p_relative_covariance, double.log1p_relative_covariance, atol=allowed, rtol=0
        )


def test_a_small_covariance_survives_beside_variances_past_the_range():
    """Each head takes its own component. They share the nodes' masks in the lowest layer alone."""
    height, p = 300, 0.5
    layers = [(np.array([[0, 1]]), np.full((1, 2, 2), 0.5))]
    layers += [(np.array([[2 + level]]), np.eye(2)[None]) for level in range(height)]
    circuit = pcnum.Circuit.from_arrays(np.full((2, 2, 2), 0.5), layers)
    found = pcnum.dropout_moments(circuit, [[0, 0]], p, "node", dtype=torch.float32).log1p_relative_covariance[0]
    assert float(found[0, 0]) == pytest.approx(math.log(1.5) + height * math.log(2), rel=1e-4)
    assert float(found[0, 1]) == pytest.approx(math.log(1.5), rel=1e-2)


@each("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("p", "spread", "prior"), [(0.2, 1, 0), (1e-9, 1, 0), (0.999, 1, 0), (0.2, 30, 0), (0.2, 8, 0.5), (0.2, 1, 1e30)]
)
def test_the_fast_path_equals_the_plain_one_even_past_its_range(dtype, p, spread, prior, monkeypatch):
    monkeypatch.setattr(samplers, "MEDIUM", 2**12)
    monkeypatch.setattr(samplers, "CACHED", 2**10)
    circuit = random_rat(0, variables=40, depth=4, repetitions=3, sums=3, leaves=2, heads=4, spread=spread)
    x = np.random.default_rng(0).normal(size=(37, 40)) * np.geomspace(0.1, 30, 37)[:, None]
    for root in (True, False):
        options = {"root": root, "relative_leaf_variance": prior, "observed": x < 20}
        fast = pcnum.dropout_moments(circuit, x, p, "node", "ignored", dtype, path="fast", **options)
        plain = pcnum.dropout_moments(circuit, x, p, "node", "ignored", path="plain", **options)
        allowed = 64 * torch.finfo(dtype).eps * (plain.log_mean.abs().amax(1, keepdim=True) + 100)
        assert ((fast.log_mean - plain.log_mean).abs() <= allowed).all()
        ours, theirs = (found.log1p_relative_covariance.diagonal(0, 1, 2) for found in (fast, plain))
        assert ((ours - theirs).abs() <= allowed * theirs).all()


@each("dtype", [torch.float32, torch.float64])
def test_the_fast_paths_are_sure_of_ordinary_inputs(dtype, monkeypatch):
    circuit, x = pcnum.rat_spn(784, sums=3, leaves=3), 3 * np.random.default_rng(0).normal(size=(9, 784))
    monkeypatch.delattr(Treatment, "store")  # so that the plain path cannot help
    for prior in (0, 0.1):
        found = pcnum.dropout_moments(circuit, x, 0.2, "node", "ignored", dtype, relative_leaf_variance=prior)
        assert found.log_mean.isfinite().all()


@each_mask
def test_monte_carlo_converges_at_the_root_of_the_passes(masks):
    """The mean of n passes has the variance R / n, if the passes are independent and drawn as the moments assume."""
    for circuit, x, root in [next(small_cases(masks)), *itertools.islice(small_cases(masks), 6, None)]:
        moments = pcnum.dropout_moments(circuit, x[None], 0.2, masks, root=root)
        relative = moments.relative_covariance[0]
        ratios = (pcnum.dropout_samples(circuit, x[None], 0.2, masks, 40_000, root=root)[:, 0] - moments.log_mean).exp()
        for passes in (1, 10, 100):
            errors = ratios.unflatten(0, (-1, passes)).mean(1) - 1
            products = passes * errors[:, :, None] * errors[:, None]
            assert ((products.mean(0) - relative).abs() <= 5 * products.std(0) / math.sqrt(len(errors))).all()


@each_mask
def test_masks_depend_on_the_seed_and_not_on_the_blocks(masks, monkeypatch):
    circuit = random_rat(0, variables=8, depth=3, repetitions=2, sums=3, leaves=2, heads=2)
    x = np.random.default_rng(0).normal(size=(40, 8))
    whole = pcnum.dropout_samples(circuit, x, 0.2, masks, 30, seed=5)
    assert not torch.equal(whole, pcnum.dropout_samples(circuit, x, 0.2, masks, 30, seed=6))
    single = pcnum.dropout_samples(circuit, x, 0.2, masks, 30, seed=5, dtype=torch.float32)
    np.testing.assert_allclose(single, whole, atol=1e-4)
    monkeypatch.setattr(samplers, "MEDIUM", 2**9)
    monkeypatch.setattr("pcnum.uncertainty.masks.LARGE", 2**9)
    monkeypatch.setattr(samplers, "CACHED", 2**7)
    np.testing.assert_allclose(
        pcnum.dropout_samples(circuit, x[3:], 0.2, masks, 11, seed=5), whole[:11, 3:], rtol=1e-12
    )
    twice = pcnum.dropout_samples(circuit, x[[0, 0]], 0.2, masks, 30, shared=False)
    assert not torch.equal(twice[:, 0], twice[:, 1])


@each_mask
@each("stratified", [False, True])
def test_the_monte_carlo_posterior_is_the_enumerated_one_without_the_passes_that_drop_everything(masks, stratified):
    circuit, x, priors, passes = pairs(0), np.array([0, 1, 2, 0]), np.array([0.3, 0.7]), 50_000
    mean, variance, undefined = enumerated_posterior(circuit, x, 0.4, masks, priors=priors)
    found, noise = (
        pcnum.monte_carlo_posterior(circuit, x[None], 0.4, masks, passes, priors=priors, stratified=stratified),
        3 / math.sqrt(passes),
    )
    np.testing.assert_allclose(found.mean[0], mean, atol=noise)
    np.testing.assert_allclose(found.variance[0], variance, atol=noise)
    assert int(found.undefined) / passes == pytest.approx(undefined, abs=noise)


@pytest.mark.parametrize(
    ("chances", "weights", "expected"),
    [
        ([0.1, 0.5, 0.001], [[0.499, 0.5, 0.001], [0.001, 0.998, 0.001]], 0.439),
        ([0.001, 0.001, 0.01], [[0.001, 0.001, 0.998], [0.01, 0.49, 0.5]], 0.572),
    ],
)
def test_the_recommended_posterior_names_the_class_of_all_64_masks(chances, weights, expected):
    """A drop of one heavy edge decides these posteriors, so their log heads are far from normal."""
    circuit = pcnum.Circuit.from_arrays([[[chance, 1 - chance] for chance in chances]], [([[0]], [weights])])
    mean, variance, _ = enumerated_posterior(circuit, [0], 0.2, "edge")
    assert mean[0] == pytest.approx(expected, abs=5e-4)
    assert pcnum.dropout_posterior(circuit, [[0]]).mean.argmax() == mean.argmax()
    draws = np.array([float(pcnum.dropout_posterior(circuit, [[0]], seed=seed).mean[0, 0]) for seed in range(100)])
    assert np.abs(draws - mean[0]).max() < 3 * math.sqrt(variance[0] / 60)
    assert abs(draws.mean() - mean[0]) < 3 * draws.std() / math.sqrt(len(draws))
    assert draws.std() < math.sqrt(variance[0] / 60) / 1.5  # which 60 independent passes would have


@each_mask
def test_the_recommended_posterior_is_the_enumerated_one_within_its_standard_errors(masks):
    rng, passes = np.random.default_rng(0), 4000
    for circuit, x, root in itertools.islice(small_cases(masks), 6, 13):
        options = {"root": root, "observed": np.arange(len(x)) != 1, "priors": rng.uniform(1, 3, circuit.heads)}
        mean, variance, undefined = enumerated_posterior(circuit, x, 0.2, masks, **options)
        found = pcnum.dropout_posterior(circuit, x[None], 0.2, masks, passes=passes, **options)
        assert_within(found.mean[0], mean, 4 * np.sqrt(variance / (passes * (1 - undefined))) + 1e-6)


def test_the_taylor_posterior_is_the_slides_formula_and_leaves_the_simplex():
    mean, priors = np.array([0.5, 0.2, 0.1]), np.array([0.2, 0.3, 0.5])
    covariance = np.array([[0.04, 0.01, 0], [0.01, 0.02, 0.003], [0, 0.003, 0.01]])
    moments = pcnum.DropoutMoments(
        torch.tensor(np.log(mean))[None], torch.tensor(np.log1p(covariance / np.outer(mean, mean)))[None]
    )
    a, b, var_a, var_b = mean * priors, mean @ priors, np.diag(covariance) * priors**2, priors @ covariance @ priors
    together, found = priors * (covariance @ priors), pcnum.taylor_posterior(moments, priors=priors)
    np.testing.assert_allclose(found.mean[0], a / b - together / b**2 + var_b * a / b**3)
    np.testing.assert_allclose(found.variance[0], a**2 / b**2 * (var_a / a**2 - 2 * together / (a * b) + var_b / b**2))
    assert not found.outside.any()
    wild = pcnum.taylor_posterior(
        pcnum.DropoutMoments(torch.tensor([[0.9, 0.1]]).log(), (22.6 * torch.eye(2)).log1p()[None])
    )
    np.testing.assert_allclose(wild.mean[0], [0.9 * (1 - 0.08 * 22.6), 0.1 * (1 + 0.72 * 22.6)], rtol=1e-5)
    assert wild.outside.all() and wild.clipped().tolist() == [[0, 1]]


def test_the_lognormal_posterior_matches_quadrature():
    covariance = torch.tensor([[[3.0, 1.0], [1.0, 2.0]]], dtype=torch.float64)
    found = pcnum.lognormal_posterior(pcnum.DropoutMoments(torch.tensor([[1.5, 0.0]]).double(), covariance))
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    first = 1 / (1 + np.exp(-(1.0 + math.sqrt(3) * z)))
    assert float(found.mean[0, 0]) == pytest.approx(np.average(first, weights=weights), abs=5e-3)


@each_mask
@each("root", [True, False])
def test_the_recommended_posterior_is_nearer_to_a_long_run_than_the_plain_one(masks, root):
    circuit = random_rat(0, variables=32, depth=3, repetitions=2, sums=5, leaves=5, heads=4, spread=3)
    x = 0.3 * np.random.default_rng(0).normal(size=(20, 32))
    truth = pcnum.monte_carlo_posterior(circuit, x, 0.2, masks, 4000, root=root, seed=1).mean
    ours, plain = pcnum.dropout_posterior(circuit, x, 0.2, masks, root=root).mean, pcnum.posterior(circuit, x).mean
    assert (ours - truth).abs().sum() < (plain - truth).abs().sum()


@each("covariance", ["exact", "upper", "ignored"])
@each_mask
def test_the_probe_finds_rounding_and_no_more(covariance, masks):
    rat = random_rat(0, variables=9, depth=3, repetitions=2, sums=2, leaves=2, heads=2)
    for circuit, x in ((rat, np.eye(9)[:2]), (pairs(1, zeros=0.4), [[0, 1, 2, 0], [1, 1, 1, 1]])):
        table = pcnum.probe_moments(circuit, x, 0.2, masks, covariance).query("formula == 'relative'")
        worst = table.groupby("dtype")[["log_mean_error", "sum_max_error", "product_max_error"]].max().max(axis=1)
        assert worst["float64"] < 1e-12 < worst["float32"] < 1e-4


def test_the_printed_product_variance_cancels_in_float32():
    circuit, x = pcnum.rat_spn(784, 2, depth=3, repetitions=1, sums=4, leaves=4), np.ones((1, 784))
    errors = pcnum.probe_moments(circuit, x, 1e-3).groupby(["formula", "dtype"])["product_max_error"].max()
    assert errors["printed", "float32"] > 0.01 > 1e-4 > errors["relative", "float32"]
    assert errors["printed", "float64"] < 1e-8


@pytest.mark.parametrize(
    "function",
    [
        pcnum.dropout_moments,
        pcnum.dropout_samples,
        pcnum.monte_carlo_posterior,
        pcnum.dropout_posterior,
        pcnum.probe_moments,
    ],
)
def test_bad_settings_are_named(function):
    for p in (-0.1, 1, 1.5, math.nan, "0.2", None):
        with pytest.raises(ValueError, match=r"p must be a share in \[0, 1\)"):
            function(pairs(0), [[0, 0, 0, 0]], p)
    with pytest.raises(ValueError, match="masks must be one of edge, node"):
        function(pairs(0), [[0, 0, 0, 0]], 0.2, "nodes")


def test_other_refusals():
    circuit, x = pairs(0), [[0, 0, 0, 0]]
    calls = {
        "covariance must be": lambda: pcnum.dropout_moments(circuit, x, covariance="copy"),
        "float32 or float64": lambda: pcnum.dropout_moments(circuit, x, dtype=torch.float16),
        "not negative": lambda: pcnum.dropout_moments(circuit, x, relative_leaf_variance=-1),
        r"shape \[4, 2\]": lambda: pcnum.dropout_moments(circuit, x, relative_leaf_variance=[1, 2]),
        "fast path is for": lambda: pcnum.dropout_moments(circuit, x, path="fast"),
        "passes must be": lambda: pcnum.dropout_samples(circuit, x, passes=0),
        "GB of memory": lambda: pcnum.dropout_samples(circuit, np.zeros((10**5, 4), int), passes=10**7),
        "priors must be": lambda: pcnum.posterior(circuit, x, priors=[1, -1]),
        "one output": lambda: pcnum.posterior(random_circuit(0, variables=4, components=2, categories=2), x),
        "in all 2 passes": lambda: pcnum.monte_carlo_posterior(circuit, x, 0.99, passes=2),
        "in all 60 passes": lambda: pcnum.dropout_posterior(circuit, x, 0.99),
        "the limit is": lambda: pcnum.probe_moments(pcnum.rat_spn(784), np.zeros((1, 784)), covariance="exact"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_no_inputs_give_empty_results():
    circuit, x = pcnum.rat_spn(8, 3, depth=2, sums=2, leaves=2), np.zeros((0, 8))
    assert pcnum.dropout_moments(circuit, x).relative_covariance.shape == (0, 3, 3)
    for function in (pcnum.posterior, pcnum.dropout_posterior, pcnum.monte_carlo_posterior):
        assert function(circuit, x).mean.shape == (0, 3)


@each_mask
@each("threads", [1, 3])
def test_the_monte_carlo_kernel_equals_its_twin(masks, threads, monkeypatch):
    """At awkward widths, with missing values, several blocks, and sums that lose every input."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr("pcnum.kernels.cpu.dropout.MEDIUM", 3000)
    monkeypatch.setattr("pcnum.uncertainty.masks.LARGE", 1500)
    x = np.random.default_rng(0).normal(size=(333, 19))
    for sums, leaves, p in ((1, 1, 0.2), (7, 3, 0.2), (2, 9, 0.6)):
        circuit = random_rat(0, variables=19, depth=3, repetitions=3, sums=sums, leaves=leaves, heads=5)
        options = {"observed": np.abs(x) < 2 if sums > 1 else None, "seed": 3}
        fast = pcnum.dropout_samples(circuit, x, p, masks, 9, dtype=torch.float32, path="fast", **options)
        np.testing.assert_allclose(fast, pcnum.dropout_samples(circuit, x, p, masks, 9, **options), rtol=64 * U32)


@pytest.mark.cuda
@each_mask
def test_cuda_gives_what_the_cpu_gives(masks):
    circuit = random_rat(0, variables=19, depth=3, repetitions=3, sums=4, leaves=3, heads=5)
    x = np.random.default_rng(0).normal(size=(33, 19))
    calls = [
        lambda **on: pcnum.log_likelihood(circuit, x, **on).detach(),
        lambda **on: pcnum.dropout_samples(circuit, x, 0.2, masks, 9, **on),
        lambda **on: pcnum.dropout_posterior(circuit, x, 0.2, masks, **on).mean,
        lambda **on: pcnum.monte_carlo_posterior(circuit, x, 0.2, masks, **on).mean,
        *(
            lambda name=name, **on: pcnum.dropout_moments(circuit, x, 0.2, masks, name, **on).relative_covariance
            for name in ("exact", "ignored", "lower", "upper")
        ),
    ]
    for call in calls:
        for dtype, allowed in ((torch.float64, 1e-9), (torch.float32, 1e-3)):
            found = call(device="cuda", dtype=dtype)
            assert found.is_cuda
            np.testing.assert_allclose(found.cpu(), call(dtype=torch.float64), rtol=allowed, atol=allowed)
