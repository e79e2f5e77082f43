"""Wrote the files of this folder, run in a checkout of the first release, f2471fb. They are never written again."""

import dataclasses
import importlib
import inspect
import json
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
sys.path.insert(0, str(HERE.parent))

from circuits import random_circuit, random_rat  # noqa: E402

SHOWN = {
    "pcnum": pcnum.__all__,
    "pcnum.bench": ["benchmark", "scaling", "startup", "references", "dropout_speed"],
    "pcnum.cli": ["main"],
    "pcnum.datasets": None,
    "pcnum.experiments": None,
    "pcnum.experiments.cluster": ["sweep_on_cluster"],
    "pcnum.experiments.noflo.cost": ["fit_cost_model"],
    "pcnum.experiments.noflo.operations": ["CYCLES", "cycles", "executed_operations", "paper_operations"],
    "pcnum.experiments.noflo.paper": ["density_table"],
    "pcnum.experiments.noflo.recipes": ["start_from_images"],
    "pcnum.experiments.noflo.slips": ["SLIPS", "SumInThreeWay"],
    "pcnum.experiments.tdi.shift": ["SHIFTS", "shifted"],
    "pcnum.experiments.tdi.tables": ["pair_scores", "slides_table"],
    "pcnum.gallery": ["draw"],
    "pcnum.notebook": ["Live", "Results"],
    "pcnum.plots": None,
    "pcnum.testing": ["assert_faithful"],
    "pcnum.uncertainty.scores": [
        "entropy",
        "accuracy",
        "calibration_error",
        "total_variation",
        "slides_area",
        "roc_auc",
        "false_positive_rate",
    ],
}
SAMPLING = ["root", "seed", "shared", "dtype", "observed", "device", "path"]
FORWARDED = {  # what each function's **options took
    "assert_faithful": ["dtypes", "observed", "seed"],
    "conditional_log_likelihood": ["dtype", "device", "path", "tf32"],
    "draw": ["title"],
    "dropout_posterior": ["root", "dtype", "observed", "device"],
    "dropout_samples": SAMPLING,
    "monte_carlo_posterior": SAMPLING,
    "posterior": ["scheme", "dtype", "observed", "device", "path", "tf32"],
    "probe": ["observed", "device", "path", "reference", "digits", "gradients", "source", "progress"],
}


def arguments(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    simple = bool | int | float | str | torch.dtype
    return {
        "positional": [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD],
        "keyword": [p.name for p in parameters if p.kind == p.KEYWORD_ONLY] + FORWARDED.get(function.__name__, []),
        "required": [p.name for p in parameters if p.default is p.empty],
        "defaults": {p.name: repr(p.default) for p in parameters if isinstance(p.default, simple)},
    }


def interface():
    names = {}
    for path, shown in SHOWN.items():
        module = importlib.import_module(path)
        for name in shown or module.__all__:
            thing = getattr(module, name)
            names[f"{path}:{name}"] = arguments(thing) if inspect.isfunction(thing) else None
            if not inspect.isclass(thing) or name == "LogMoments":
                continue
            if "__init__" in vars(thing) or dataclasses.is_dataclass(thing):
                names[f"{path}:{name}"] = arguments(thing)
            for member in (member for member in vars(thing) if not member.startswith("_")):
                value = getattr(thing, member)
                names[f"{path}:{name}.{member}"] = arguments(value) if inspect.isroutine(value) else None
    commands = {
        name: sorted(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))
        for name, command in typer.main.get_command(app).commands.items()
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in names.items())
    (HERE / "names.json").write_text(f"{{\n{lines}\n}}\n")
    (HERE / "commands.json").write_text(json.dumps(commands) + "\n")


def stored():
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


if __name__ == "__main__":
    interface()
    stored()
