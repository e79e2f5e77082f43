"""Writes the files of this folder: `python make.py FUNCTION`, with the release that the function names on the path.

A stored file is never written again.
"""

import importlib
import inspect
import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import torch
import typer

import pcnum
from pcnum.cli import app

HERE = Path(__file__).parent

SHOWN = {  # besides `pcnum` itself, and without what the changelog has since taken away
    "pcnum.bench": "benchmark scaling depth_scaling startup references dropout_speed classifier_step sparse_speed "
    "trace_cost",
    "pcnum.datasets": "DATASETS load_test_images",
    "pcnum.experiments": "magnitudes error_by_depth error_by_components",
    "pcnum.experiments.cluster": "sweep_on_cluster",
    "pcnum.experiments.noflo.cost": "price_table",
    "pcnum.experiments.noflo.recipes": "start_from_images",
    "pcnum.experiments.sweep": "Job Place sweep",
    "pcnum.gallery": "draw",
    "pcnum.notebook": "Results Yours",
    "pcnum.plots": "magnitudes error_by_layer error_growth error_map graph_shape front save",
    "pcnum.publishing.gallery": "draw",
    "pcnum.testing": "assert_faithful",
    "pcnum.uncertainty.scores": "entropy accuracy calibration_error total_variation slides_area roc_auc "
    "false_positive_rate",
}
TAKEN_AWAY = {"damping"}


def arguments(function, words):
    """A keyword that the manual does not name may change, and so may anything after the last positional one it does."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", *TAKEN_AWAY)]
    positional = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    while positional and positional[-1].default is not inspect.Parameter.empty and positional[-1].name not in words:
        positional.pop()
    return {
        "positional": [p.name for p in positional],
        "keyword": [p.name for p in parameters if p.kind == p.KEYWORD_ONLY and p.name in words],
        "required": [
            p.name
            for p in parameters
            if p.default is p.empty and p.kind != p.VAR_KEYWORD and p.kind != p.VAR_POSITIONAL
        ],
    }


def interface():
    """What the README and the manual of f78220d show. It matches words, so `Place.circuit` is removed by hand."""
    root = Path(pcnum.__file__).parents[1]
    manual = "\n".join(file.read_text() for file in [root / "README.md", *root.glob("docs/*.md")])
    code = "\n".join(re.findall(r"```.*?```|`[^`\n]+`", manual, re.DOTALL))
    words, members = set(re.findall(r"\w+", code)), set(re.findall(r"[.`](\w+)", code))
    names = {}
    for path, shown in ({"pcnum": " ".join(pcnum.__all__)} | SHOWN).items():
        for name in shown.split():
            thing = getattr(importlib.import_module(path), name)
            is_called = inspect.isfunction(thing) or (inspect.isclass(thing) and f"{name}(" in code)
            if name in words:
                names[f"{path}:{name}"] = arguments(thing, words) if is_called else None
            for member in sorted(members & set(vars(thing))) if inspect.isclass(thing) else []:
                value = getattr(thing, member)
                if not member.startswith("_"):
                    names[f"{path}:{name}.{member}"] = arguments(value, words) if inspect.isroutine(value) else None
    commands = {
        name: sorted(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))
        for name, command in typer.main.get_command(app).commands.items()
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in names.items())
    (HERE / "names.json").write_text(f"{{\n{lines}\n}}\n")
    (HERE / "commands.json").write_text(json.dumps(commands) + "\n")


def version_1():
    """With f2471fb, and its tests on the path too."""
    from circuits import random_circuit, random_rat

    rng, quiet = np.random.default_rng(0), {"batch_size": 8, "progress": False}
    x, real, labels = rng.integers(3, size=(24, 6)), rng.normal(size=(24, 6)).round(2), rng.integers(2, size=24)
    frame = pd.DataFrame({"colour": ["Red", "green", "NA"] * 2, "size": [300, -1, -1] * 2, "flag": [0, 1] * 3})
    frame.to_csv(HERE / "table.csv", index=False)
    leaves, weights = rng.dirichlet(np.ones(3), (6, 2)), lambda *shape: rng.dirichlet(np.ones(shape[-1]), shape[:-1])
    shared = [
        ([[0, 1], [2, 3], [4, 5]], weights(3, 2, 4), "outer"),
        ([[6, 7], [7, 8]], weights(2, 2, 2)),
        ([[[9, 8], [6, 10]]], weights(1, 1, 8), "mixture"),
    ]
    circuits = {
        "image": (pcnum.Circuit.random(pcnum.image_tree(2, 3), 2, 3), x),
        "arrays": (random_circuit(1, variables=6, components=3, categories=3, zeros=0.1, spread=9, ragged=True), x),
        "shared": (pcnum.Circuit.from_arrays(leaves, shared), x),
        "gaussian": (random_rat(0, variables=6, depth=2, repetitions=2, leaves=2, heads=2), real),
        "rat": (pcnum.rat_spn(6, 2, depth=2, repetitions=2, sums=2, leaves=2), real),
        "table": (pcnum.circuit_for(HERE / "table.csv", 2), HERE / "table.csv"),
    }
    expected = {"x": x.tolist(), "real": real.tolist(), "labels": labels.tolist()}
    for name, (circuit, inputs) in circuits.items():
        circuit.notes["name"] = name
        circuit.save(HERE / f"{name}.safetensors")
        safetensors.torch.save_file(circuit.state_dict(), HERE / f"{name}.state.safetensors")
        expected[name] = np.array(pcnum.reference_log_likelihood(circuit, inputs), float).tolist()
    runs = {
        "adam": ("image", lambda c, **more: pcnum.fit(c, x, path="plain", **quiet, **more)),
        "em": ("image", lambda c, **more: pcnum.fit(c, x, em=pcnum.EM(), path="plain", **quiet, **more)),
        "classifier": ("rat", lambda c, **more: pcnum.fit_classifier(c, real, labels, **quiet, **more)),
    }
    for name, (start, train) in runs.items():
        file, save = HERE / f"{name}.checkpoint", pcnum.training.state.Run.save

        def first_epoch_only(run, path, save=save):
            if len(run.history) < 2:
                save(run, path)

        pcnum.training.state.Run.save = first_epoch_only  # as if it were killed in its second epoch
        circuit = pcnum.Circuit.load(HERE / f"{start}.safetensors")
        history = train(circuit, epochs=3, validation=0, checkpoint=file)
        pcnum.training.state.Run.save = save
        log_p = np.array(pcnum.reference_log_likelihood(circuit, circuits[start][1]), float)
        expected[name] = {"log_p": log_p.tolist(), "first_seconds": history["seconds"][0]}
    texts = {"text": ["=1+1", "007", "a,b", "NA"], "number": [0.1 + 0.2, -np.inf, np.nan, 5e-324], "count": range(4)}
    pcnum.write_results(pd.DataFrame(texts), HERE / "results.csv")
    table = pcnum.probe(circuits["image"][0], x[:2], [pcnum.NoFlo()], [torch.float32], path="plain")
    pcnum.write_results(table, HERE / "probe.csv")
    expected["probe"] = {"columns": list(table), "max_error": table["max_error"].tolist()}
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")


def version_2():
    """With f78220d: weights that are not normalised, every kind of leaf, and a table with a real column."""
    graph = pcnum.Graph()
    parts = [
        [
            graph.indicator(0, k),
            graph.binomial(1, 2, p),
            graph.gaussian(2, p, 2.0),
            graph.histogram(3, [0, 1, 3], [p, 0.2]),
        ]
        for k, p in enumerate([0.3, 0.8])
    ]
    root = graph.sum([graph.product(factors) for factors in parts], [2.0, 1e-200])
    keep("graph", graph.circuit(root), [[0, 1, 0.5, 0.5], [1, 2, -1.0, 2.0]])
    frame = pd.DataFrame({"pet": ["dog", "cat", "dog"], "kg": [20.5, 3.25, 8.75]})
    keep("measurements", pcnum.circuit_for(frame, 2), [[0, 4.5], [1, 30.0]])


def version_3():
    """With the release after f78220d: leaves whose table is packed."""
    rng = np.random.default_rng(0)
    leaves = [
        pcnum.Categoricals([0], rng.dirichlet(np.ones(1024), (1, 1))),
        pcnum.Gaussians(np.arange(1, 71)[:, None], rng.normal(size=(70, 1, 1)), np.ones((70, 1, 1))),
    ]
    circuit = pcnum.Circuit.from_arrays(leaves, [([range(71)], [[[1.0]]])]).float()
    keep("packed", circuit, [[1000] + [0.5] * 70, [3] + [-1.0] * 70])


def keep(name, circuit, x):
    circuit.notes = {"name": name}
    circuit.save(HERE / f"{name}.safetensors")
    safetensors.torch.save_file(circuit.state_dict(), HERE / f"{name}.state.safetensors")
    expected = json.loads((HERE / "expected.json").read_text())
    expected[name] = np.array(pcnum.reference_log_likelihood(circuit, x), float).tolist()
    expected.setdefault("inputs", {})[name] = x
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
