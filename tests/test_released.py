"""The two promises: programs written for a release keep working, and what it stored still opens."""

import inspect
import json
import shutil
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import safetensors.torch
import torch
import typer

import pcnum
from pcnum.circuit.storage import VERSION
from pcnum.cli import app

RELEASED = Path(__file__).parent / "released"
NAMES, COMMANDS, EXPECTED = (
    json.loads((RELEASED / f"{n}.json").read_text()) for n in ("names", "commands", "expected")
)
X, REAL = np.array(EXPECTED["x"]), np.array(EXPECTED["real"])
INPUTS = {"image": X, "arrays": X, "shared": X, "gaussian": REAL, "rat": REAL, "table": RELEASED / "table.csv"}
INPUTS |= EXPECTED["inputs"]

pytestmark = pytest.mark.filterwarnings("ignore:.*missing")


def load(name):
    return pcnum.Circuit.load(RELEASED / f"{name}.safetensors")


def scores(circuit, name):
    return pcnum.log_likelihood(circuit, INPUTS[name], dtype=torch.float64).detach()


@pytest.mark.parametrize("name", NAMES)
def test_a_released_name_takes_its_released_arguments(name):
    thing, released = resolve_name(name.replace(":", ".")), NAMES[name]
    if released is None:
        return
    parameters = {name: p for name, p in inspect.signature(thing).parameters.items() if name != "self"}
    positional = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional[: len(released["positional"])] == released["positional"]
    assert set(released["keyword"]) <= set(parameters)
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    assert {p.name for p in named if p.default is p.empty} <= set(released["required"])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_released_command_takes_its_released_flags(name):
    options = typer.main.get_command(app).commands[name].params
    assert set(COMMANDS[name]) <= {flag for option in options for flag in (*option.opts, *option.secondary_opts)}


def test_the_released_schemes_and_dtypes_are_the_same():
    assert [scheme.name for scheme in pcnum.SCHEMES] == ["Linear", "LogSumExp", "EdgeLogSumExp", "NoFlo", "PowerOfTwo"]
    assert list(pcnum.DTYPES) == [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("name", INPUTS)
def test_a_released_circuit_scores_the_same_and_can_be_saved_again(name, tmp_path):
    circuit = load(name)
    assert circuit.notes == {"name": name}
    np.testing.assert_allclose(scores(circuit, name), EXPECTED[name], rtol=1e-13)
    circuit.save(tmp_path / "again")
    assert torch.equal(scores(pcnum.Circuit.load(tmp_path / "again"), name), scores(circuit, name))


def test_every_version_of_the_format_has_a_released_file():
    files = [safetensors.safe_open(RELEASED / f"{name}.safetensors", "pt") for name in INPUTS]
    assert {int(file.metadata()["format_version"]) for file in files} == set(range(1, VERSION + 1))


def test_a_released_circuit_keeps_its_shape_and_columns():
    assert load("image").image_shape == (2, 3)
    columns = load("table").columns
    assert columns.names == ("colour", "size", "flag")
    assert columns.labels == (("green", "Red"), ("-1", "300"), ("0", "1"))


@pytest.mark.parametrize("name", INPUTS)
def test_a_released_state_dict_loads(name):
    circuit = load(name)
    for logits in circuit.parameters():
        logits.data.zero_()
    circuit.load_state_dict(safetensors.torch.load_file(RELEASED / f"{name}.state.safetensors"))
    np.testing.assert_allclose(scores(circuit, name), EXPECTED[name], rtol=1e-13)


@pytest.mark.parametrize("name", ["adam", "em", "classifier"])
def test_a_released_checkpoint_resumes_to_the_same_result(name, tmp_path):
    start = "rat" if name == "classifier" else "image"
    circuit, file = load(start), shutil.copy(RELEASED / f"{name}.checkpoint", tmp_path)
    options = {"batch_size": 8, "epochs": 3, "validation": 0, "checkpoint": file, "progress": False}
    if name == "classifier":
        history = pcnum.fit_classifier(circuit, REAL, EXPECTED["labels"], **options)
    else:
        history = pcnum.fit(circuit, X, em=pcnum.EM() if name == "em" else None, path="plain", **options)
    assert history["seconds"][0] == EXPECTED[name]["first_seconds"]  # so that epoch was not run again
    np.testing.assert_allclose(scores(circuit, start), EXPECTED[name]["log_p"], atol=1e-4)


def test_released_result_tables_open_whole():
    table = pcnum.read_results(RELEASED / "results.csv")
    assert table["text"].tolist() == ["=1+1", "007", "a,b", "NA"] and table["count"].tolist() == [0, 1, 2, 3]
    np.testing.assert_array_equal(table["number"], [0.1 + 0.2, -np.inf, np.nan, 5e-324])
    probe = pcnum.read_results(RELEASED / "probe.csv")
    assert {"columns": list(probe), "max_error": probe["max_error"].tolist()} == EXPECTED["probe"]
