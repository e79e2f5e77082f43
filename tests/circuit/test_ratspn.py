"""Gaussian leaves, outer products and mixtures, in every part of the package."""

import math

import numpy as np
import pytest
import torch
from circuits import each, each_scheme, random_rat
from scipy import stats

import pcnum


def small(seed=0, **sizes):
    return random_rat(seed, **{"variables": 9, "depth": 2, "repetitions": 2, "leaves": 3, "heads": 2} | sizes)


def inputs(count=4, variables=9):
    return np.random.default_rng(0).normal(size=(count, variables))


def by_hand(circuit, x, observed):
    """SciPy's normal density and NumPy's Kronecker product, for one input."""
    (scopes, means, variances), layers = circuit.to_arrays()
    logs = stats.norm.logpdf(x[scopes][:, None], means, np.sqrt(variances))
    values = list(np.exp((logs * ((scopes >= 0) & observed[scopes])[:, None]).sum(2)))
    for children, weights, _ in layers:
        for row, matrix in zip(children, weights, strict=True):
            nodes = []
            for group in np.atleast_2d(row):
                product = np.ones(1)
                for child in group:
                    product = np.kron(product, values[child])
                nodes.append(product)
            values.append(matrix @ np.concatenate(nodes))
    return np.log(values[-1])


@each("arity", [2, 3])
def test_every_scheme_and_both_references_agree_with_the_definition(arity):
    circuit, x = small(arity=arity, variables=11), inputs(variables=11)
    observed = np.random.default_rng(1).random(x.shape) < 0.8
    truth = np.array([by_hand(circuit, row, seen) for row, seen in zip(x, observed, strict=True)])
    x[~observed] = np.nan
    for scheme in pcnum.SCHEMES:
        for dtype in (torch.float64, torch.float32):
            found = pcnum.log_likelihood(circuit, x, scheme, dtype, observed).detach()
            np.testing.assert_allclose(found, truth, atol=1000 * torch.finfo(dtype).eps, rtol=0)
    exact = pcnum.reference_log_likelihood(circuit, x, observed=observed)
    np.testing.assert_allclose(np.array(exact, float), truth, atol=1e-13, rtol=0)
    for enclosures, values in zip(pcnum.certified_log_likelihood(circuit, x, observed=observed), exact, strict=True):
        assert all(value in enclosure for enclosure, value in zip(enclosures, values, strict=True))


def test_each_head_is_a_density():
    circuit, grid = small(variables=2, depth=1), np.linspace(-12, 12, 97)
    x = np.stack(np.meshgrid(grid, grid), 2).reshape(-1, 2)
    mass = pcnum.log_likelihood(circuit, x, dtype=torch.float64).detach().exp().sum(0) * (grid[1] - grid[0]) ** 2
    np.testing.assert_allclose(mass, 1, atol=1e-9)


@each_scheme
def test_gradients_match_finite_differences(scheme):
    for circuit in (small(), pcnum.rat_spn(9, 2, depth=2, repetitions=2, sums=2, leaves=2).double()):
        x, observed = inputs(), np.arange(9) != 4

        def total(circuit=circuit, x=x, observed=observed):
            return pcnum.log_likelihood(circuit, x, scheme, torch.float64, observed)[:, 0].sum()

        total().backward()
        for table in circuit.tables:
            direction = 1e-5 * torch.randn(
                table.logits.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
            )
            with torch.no_grad():
                table.logits += direction
                above = total()
                table.logits -= 2 * direction
                below = total()
                table.logits += direction
            assert float((table.logits.grad * direction).sum()) == pytest.approx(float(above - below) / 2, rel=1e-5)


@each("reference", ["flint", "mpmath"])
def test_the_probe_stays_within_its_bound(reference):
    table = pcnum.probe(small(), inputs(), reference=reference, observed=np.arange(9) != 4)
    assert (table["max_error"] <= table["bound"]).all()
    sound = table.query("scheme != 'Linear' and dtype in ['float32', 'float64']")
    assert (sound["bound"] < 1e-2).all() and (sound["gradient_error"] < 1e-3).all()
    assert sound.query("dtype == 'float32'")["max_error"].min() > 0


def test_linear_underflows_on_784_variables_and_the_others_do_not():
    circuit = pcnum.rat_spn((28, 28), 2, repetitions=1, sums=2, leaves=2)
    root = pcnum.examine(circuit, inputs(1, 784), dtypes=[torch.float32], gradients=False).root.set_index("scheme")
    assert root.loc["Linear", "max_error"] == math.inf
    assert (root.drop("Linear")["max_error"] <= root.drop("Linear")["bound"].clip(upper=1e-2)).all()


def test_saving_and_arrays_keep_the_circuit(tmp_path):
    for circuit in (small(), pcnum.rat_spn((3, 3), 2, depth=2, sums=2, leaves=3, variance_range=(0.2, 3))):
        circuit.save(tmp_path / "rat.safetensors")
        loaded, rebuilt = (
            pcnum.Circuit.load(tmp_path / "rat.safetensors"),
            pcnum.Circuit.from_arrays(*circuit.to_arrays()),
        )
        original, *copies = (
            pcnum.log_likelihood(c, inputs(), dtype=torch.float64).detach() for c in (circuit, loaded, rebuilt)
        )
        assert torch.equal(copies[0], original) and loaded.kinds == ["gaussian", "outer", "mixture"]
        np.testing.assert_allclose(copies[1], original, atol=1e-12)


def test_samples_follow_the_marginals():
    circuit, grid = small(heads=1, spread=2), np.linspace(-10, 10, 4001)
    samples = pcnum.sample(circuit, 4000, seed=0).numpy()
    for variable in (0, 8):
        log_p = pcnum.log_likelihood(circuit, np.repeat(grid[:, None], 9, 1), observed=np.arange(9) == variable)
        cumulative = log_p.detach().exp().cumsum(0).numpy() * (grid[1] - grid[0])
        assert stats.kstest(np.interp(samples[:, variable], grid, cumulative), "uniform").pvalue > 1e-3


def test_the_authors_size_has_their_number_of_parameters():
    circuit = pcnum.rat_spn((28, 28))
    assert sum(parameter.numel() for parameter in circuit.parameters()) == 1_376_800 + 2 * 20 * 5 * (32 * 25 - 784)
    assert circuit.scopes()[-1] == list(range(784))


def test_a_wrong_structure_is_named():
    (scopes, means, variances), layers = small().to_arrays()
    twice = scopes.copy()
    twice[1, 0] = twice[0, 0]
    cases = {
        "variable": (pcnum.Gaussians(twice, means, variances), layers),
        "variance": (pcnum.Gaussians(scopes, means, -variances), layers),
        "kind": (pcnum.Gaussians(scopes, means, variances), [(*layers[0][:2], "inner"), layers[1]]),
        "inputs": (pcnum.Gaussians(scopes, means, variances), [layers[0][:2], layers[1]]),
    }
    for cause, arrays in cases.items():
        with pytest.raises(ValueError, match=cause):
            pcnum.Circuit.from_arrays(*arrays)
    with pytest.raises(ValueError, match="depth"):
        pcnum.rat_spn(8, depth=4)
    with pytest.raises(ValueError, match="marginalise"):
        pcnum.log_likelihood(small(), np.full((1, 9), np.nan))


def blobs():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=600)
    return 1.5 * rng.normal(size=(3, 8))[y] + rng.normal(size=(600, 8)), y


def classifier():
    return pcnum.rat_spn(8, 3, depth=2, repetitions=2, sums=3, leaves=3)


@each("masks", ["edge", "node"])
def test_a_classifier_nears_the_bayes_rate(masks):
    (x, y), circuit = blobs(), classifier()
    options = {"leaf_lr": 0.1, "batch_size": 50, "validation": 0.3, "progress": False}  # enough to tell epochs apart
    history = pcnum.fit_classifier(circuit, x, y, masks=masks, **options)
    centres = np.array([x[y == label].mean(0) for label in range(3)])
    best = (np.square(x[:, None] - centres).sum(2).argmin(1) == y).mean()
    assert (pcnum.posterior(circuit, x).mean.argmax(1).numpy() == y).mean() > best - 0.03
    assert history["validation_error"][history["kept"]].item() == history["validation_error"].min()


def test_an_interrupted_classifier_resumes_to_the_same_result(tmp_path, monkeypatch):
    (x, y), whole, resumed = blobs(), classifier(), classifier()
    options = {"epochs": 3, "validation": 0, "progress": False}
    pcnum.fit_classifier(whole, x, y, **options)
    finish = pcnum.training.loop.Run.finish_epoch

    def interrupt(run, row):
        if row["epoch"] == 2:
            raise KeyboardInterrupt
        finish(run, row)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pcnum.training.loop.Run, "finish_epoch", interrupt)
        pcnum.fit_classifier(classifier(), x, y, checkpoint=tmp_path / "run", **options)
    with pytest.raises(ValueError, match="its labels is"):
        pcnum.fit_classifier(classifier(), x, 2 - y, checkpoint=tmp_path / "run", **options)
    pcnum.fit_classifier(resumed, x, y, checkpoint=tmp_path / "run", **options)
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


@pytest.mark.filterwarnings("ignore:with the starting weights, Linear")
def test_training_names_what_is_wrong_and_keeps_the_weights():
    (x, y), circuit = blobs(), classifier()
    for labels, cause in ((y[1:], "one label for each"), (y + 1, "from 0 to 2"), (y / 2, "whole number")):
        with pytest.raises(ValueError, match=cause):
            pcnum.fit_classifier(circuit, x, labels)
    with pytest.raises(pcnum.NonFiniteLoss, match="Linear in float32 underflows to 0 in layer"):
        pcnum.fit_classifier(circuit, 20 * x, y, scheme=pcnum.Linear(), progress=False)
    assert all(map(torch.equal, circuit.parameters(), classifier().parameters()))
    with pytest.raises(ValueError, match="fit_classifier"):
        pcnum.fit(circuit, x)


def test_fit_trains_a_gaussian_density():
    x, circuit = blobs()[0], pcnum.rat_spn(8, 1, depth=2, repetitions=1, sums=3, leaves=3)
    history = pcnum.fit(circuit, x, epochs=8, progress=False)
    independent = stats.norm.entropy(scale=x.std(0)).mean() / math.log(2)
    assert history["train_bpd"].iloc[-1] < independent
    assert pcnum.fit(circuit, x, em=pcnum.EM(), epochs=3, progress=False)["train_bpd"].iloc[-1] < independent


@pytest.mark.cuda
def test_a_classifier_trains_on_cuda_as_on_the_cpu():
    (x, y), options = blobs(), {"epochs": 2, "progress": False}
    found = [pcnum.fit_classifier(classifier().double(), x, y, device=device, **options) for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*(history["train_loss"] for history in found), rtol=1e-8)
