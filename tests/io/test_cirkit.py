"""Circuits from the real libcirkit and SPFlow. `make install-peers` installs those."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from circuits import all_states

import pcnum

pytest.importorskip("cirkit", reason="needs libcirkit: make install-cirkit")

from cirkit.pipeline import PipelineContext  # noqa: E402
from cirkit.symbolic import functional, layers  # noqa: E402
from cirkit.templates import data_modalities, region_graph, utils  # noqa: E402

PEERS = Path(sys.prefix) / "peers"
SOFTMAX = utils.parameterization_to_factory(utils.Parameterization(activation="softmax", initialization="normal"))
needs_peers = pytest.mark.skipif(not PEERS.is_dir(), reason="needs libcirkit 0.3.1 and SPFlow: make install-peers")


def compiled(symbolic, fold=True, optimize=True):
    torch.manual_seed(0)
    return PipelineContext(backend="torch", semiring="lse-sum", fold=fold, optimize=optimize).compile(symbolic)


def image(graph="quad-tree-2", layer="cp", inputs="categorical", shape=(1, 3, 4), **options):
    sizes = {"num_input_units": 3, "num_sum_units": 3} | options
    return data_modalities.image_data(shape, graph, input_layer=inputs, sum_product_layer=layer, **sizes)


def binary(graph, layer="cp"):
    def leaf(scope, units):
        return layers.CategoricalLayer(scope, units, num_categories=2 + (min(scope) == 0))

    return graph.build_circuit(
        input_factory=leaf, sum_product=layer, sum_weight_factory=SOFTMAX, num_input_units=2, num_sum_units=2
    )


def candidate(model):
    copies = {dtype: copy.deepcopy(model).to(dtype) for dtype in (torch.float32, torch.float64)}

    def call(x, dtype):
        torch.set_default_dtype(dtype)  # in which its Binomial layer takes the factorials
        try:
            return copies[dtype](x.to(dtype))
        finally:
            torch.set_default_dtype(torch.float32)

    return call


def assert_same(model, x):
    circuit = pcnum.from_cirkit(model)
    ours = pcnum.log_likelihood(circuit, x, pcnum.EdgeLogSumExp(), torch.float64)
    torch.testing.assert_close(ours, candidate(model)(x, torch.float64).view_as(ours), rtol=1e-13, atol=0)
    return circuit


def inputs_for(kind, variables=12):
    generator = torch.Generator().manual_seed(0)
    shape = (5, variables)
    return (
        torch.randn(shape, generator=generator)
        if kind == "gaussian"
        else torch.randint(256, shape, generator=generator)
    )


@pytest.mark.parametrize(("fold", "optimize"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("layer", ["cp", "cp-t", "tucker"])
@pytest.mark.parametrize("inputs", ["categorical", "gaussian"])
@pytest.mark.parametrize("graph", ["quad-tree-2", "quad-tree-4", "quad-graph", "poon-domingos"])
def test_the_converted_circuit_is_the_same_function(graph, inputs, layer, fold, optimize):
    shape = (1, 2, 3) if graph == "poon-domingos" else (1, 3, 4)
    model = compiled(image(graph, layer, inputs, shape), fold, optimize)
    assert_same(model, inputs_for(inputs, shape[1] * shape[2]))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("graph", ["quad-tree-2", "quad-graph"])
@pytest.mark.parametrize("inputs", ["binomial", "categorical"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_binomial_inputs_and_weights_that_are_not_normalised_pass_the_audit(graph, inputs, activation):
    weights = utils.Parameterization(activation=activation, initialization="normal")
    model = compiled(image(graph, inputs=inputs, shape=(1, 2, 2), sum_weight_param=weights))
    circuit, x = pcnum.from_cirkit(model), inputs_for(inputs, 4)
    assert circuit.normalised == (activation == "softmax")
    assert pcnum.testing.assert_faithful(candidate(model), circuit, x)


def test_mixed_inputs_pass_the_audit():
    free = utils.parameterization_to_factory(utils.Parameterization(initialization="normal"))
    kinds = [
        lambda scope, units: layers.GaussianLayer(scope, units),
        lambda scope, units: layers.BinomialLayer(scope, units, total_count=7),
        lambda scope, units: layers.CategoricalLayer(scope, units, num_categories=3, logits_factory=free),
        lambda scope, units: layers.CategoricalLayer(scope, units, num_categories=5),
    ]
    symbolic = region_graph.RandomBinaryTree(4, num_repetitions=2).build_circuit(
        input_factory=lambda scope, units: kinds[min(scope)](scope, units),
        sum_product="cp",
        sum_weight_factory=SOFTMAX,
        num_input_units=2,
        num_sum_units=3,
    )
    model = compiled(symbolic)
    circuit = pcnum.from_cirkit(model)
    assert circuit.leaves.sizes.tolist() == [0, 8, 3, 5] and not circuit.normalised
    assert pcnum.testing.assert_faithful(candidate(model), circuit, pcnum.sample(circuit, 5))


def test_classes_channels_and_unequal_widths():
    model = compiled(image("quad-graph", shape=(2, 2, 3), num_classes=4, num_input_units=2))
    assert assert_same(model, inputs_for("categorical")).heads == 4


@pytest.mark.parametrize(
    ("layer", "inputs", "graph"),
    [
        ("cp", "categorical", "quad-graph"),
        ("cp-t", "gaussian", "quad-tree-2"),
        ("tucker", "categorical", "quad-tree-4"),
    ],
)
def test_the_old_release_passes_the_audit(layer, inputs, graph):
    model = compiled(image(graph, layer, inputs))
    assert pcnum.testing.assert_faithful(candidate(model), pcnum.from_cirkit(model), inputs_for(inputs))


@pytest.mark.parametrize(
    "graph",
    [region_graph.QuadGraph((1, 2, 2)), region_graph.RandomBinaryTree(4, num_repetitions=3)],
    ids=["shared", "repeated"],
)
def test_everything_works_on_partitions_that_share_regions(graph, tmp_path):
    model = compiled(binary(graph))
    pcnum.from_cirkit(model).save(tmp_path / "c")
    circuit = pcnum.Circuit.load(tmp_path / "c")
    states = torch.from_numpy(all_states(circuit))
    states = states[(states[:, 1:] < 2).all(1)]
    p = candidate(model)(states, torch.float64).detach().exp().flatten()
    assert (
        not circuit.is_tree
        and "all 24 states" in pcnum.testing.assert_faithful(candidate(model), circuit, states).scope
    )
    shares = (pcnum.sample(circuit, 40_000)[:, None] == states).all(2).double().mean(0)
    assert ((shares - p).abs() < 4.5 * (p / 40_000).sqrt()).all()
    table = pcnum.probe(circuit, states[:3], dtypes=[torch.float64])
    assert (table["max_error"] <= table["bound"]).all() and table["gradient_error"].max() < 1e-13
    low, high = (pcnum.dropout_moments(circuit, states[:1], 0.05, covariance=name) for name in ("ignored", "upper"))
    heads = (pcnum.dropout_samples(circuit, states[:1], 0.05, passes=20_000) - low.log_mean).exp()
    assert low.relative_covariance < heads.var() < high.relative_covariance
    with pytest.raises(ValueError, match="only if the regions form a tree"):
        pcnum.dropout_moments(circuit, states)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: compiled(image(inputs="embedding")), "TorchEmbeddingLayer.*negative"),
        (lambda: compiled(functional.integrate(image())), "TorchConstantValueLayer.*squared"),
        (
            lambda: compiled(image(sum_weight_param=utils.Parameterization(initialization="normal"))),
            r"TorchSumLayer \(layer 1\): some of its weights are negative",
        ),
        (image, "expected a compiled cirkit circuit, not a Circuit"),
    ],
)
def test_anything_else_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        pcnum.from_cirkit(make())


def example(word):
    """An example of the manual, with the imports that its page has made by then."""
    page = (Path(__file__).parents[2] / "docs" / "audit.md").read_text(encoding="utf-8")
    return "import pcnum, torch\n" + next(
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if word in code
    )


def run_with_peers(code):
    environment = os.environ | {"PYTHONPATH": str(PEERS)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return " ".join(done.stdout.split())


def test_the_manuals_example_passes_with_the_old_release(capsys):
    names = {}
    exec(example("from_cirkit"), names)
    assert capsys.readouterr().out.startswith("Passed")
    assert (pcnum.from_cirkit(names["model"])(torch.randint(256, (4, 256))) < -1000).all()
    found = pcnum.trace(names["model"], torch.randint(256, (4, 256)))
    assert found.culprit is None and 0 < found.error < 1e-3


@needs_peers
def test_the_new_releases_clamp_is_caught_and_named():
    said = run_with_peers(example("from_cirkit"))
    assert said.startswith("Failed") and "No result is below -708.396" in said and "smallest normal number" in said
    assert re.search(r"The trace blames semiring.py, line 378, in \S+: return .*clamp_min\(LOG_CLAMP_MIN\)", said)


@pytest.mark.parametrize("inputs", ["categorical", "binomial"])
def test_a_logit_below_float64s_range_is_refused(inputs):
    logits = utils.Parameterization(activation="none", initialization="normal")
    model = compiled(image(inputs=inputs, input_params={"logits": logits}))
    next(model.parameters()).data.view(-1)[0] = -1000
    with pytest.raises(ValueError, match="is not 0, but below"):
        pcnum.from_cirkit(model)
