"""A profile's jobs with other settings: another C, tree or dropout rate, say."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from pcnum.circuit.limits import MAX_COMPONENTS, MAX_SEED, one_of, positive_number, share, whole_number
from pcnum.circuit.structures import IMAGE_TREES
from pcnum.experiments.noflo.run import Run
from pcnum.experiments.profiles import dataset_name
from pcnum.experiments.sweep import Job
from pcnum.experiments.tdi.density import DensityScores
from pcnum.experiments.tdi.recipes import RECIPES
from pcnum.experiments.tdi.run import Classifier

Parameters = Mapping[str, Sequence[Any]]
"""The values of each parameter, by the name of its flag."""

_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "train-on": lambda _, value: dataset_name(value),
    "tree": lambda flag, value: one_of(flag, value, IMAGE_TREES),
    "components": lambda flag, value: whole_number(flag, value, most=MAX_COMPONENTS),
    "start": lambda flag, value: one_of(flag, value, ("normal", "uniform")),
    "lr": positive_number,
    "p": share,
    "sums": whole_number,
    "recipe": lambda flag, value: one_of(flag, value, RECIPES),
    "epochs": whole_number,
    "seed": lambda flag, value: whole_number(flag, value, 0, MAX_SEED),
}
_FIELDS = {"train-on": "dataset", "start": "init", "epochs": "max_epochs"}  # the others have their flag's name


def checked(parameters: Parameters) -> dict[str, list[Any]]:
    """The parameters that have a value, each of which is valid and spelt as in the tables."""
    given = {name: [value for value in values if value is not None] for name, values in parameters.items()}
    return {name: [_CHECKS[name](f"--{name}", value) for value in values] for name, values in given.items() if values}


def _changes(job: Job, name: str, value: Any) -> dict[str, Any]:
    """The job's settings that one parameter sets, which are none if it does not apply."""
    field, settings = _FIELDS.get(name, name), job.settings
    if name in ("start", "lr") and not (isinstance(job, Run) and job.recipe == "paper"):
        return {}  # the other recipes have their own
    if name == "recipe" and (not isinstance(job, Classifier) or isinstance(job, DensityScores)):
        return {}
    changes = {field: value} if field in settings else {}
    if name == "p" and settings.get("train_p"):  # a circuit that is trained without dropout stays so
        changes["train_p"] = value
    if name == "train-on" and settings.get("outliers") == value:
        changes["outliers"] = settings["dataset"]
    return changes


def vary(jobs: Sequence[Job], parameters: Parameters) -> list[Job]:
    """The jobs to which some parameter applies, with every combination of the values, and each once.

    A parameter that applies to none of them is a mistake.
    """
    parameters = checked(parameters)
    for name, values in parameters.items():
        if not any(_changes(job, name, values[0]) for job in jobs):
            tables = ", ".join(dict.fromkeys(job.table for job in jobs))
            raise ValueError(f"--{name} applies to none of the chosen jobs, whose tables are {tables}")
    varied = []
    for values, job in product(product(*parameters.values()), jobs):
        changes: dict[str, Any] = {}
        for name, value in zip(parameters, values, strict=True):
            changes |= _changes(job, name, value)
        if changes:
            varied.append(replace(job, **changes))
    return list(dict.fromkeys(varied))


def label(parameters: Parameters) -> str:
    """The parameters as part of a folder's name, such as "components-8-16-seed-1"."""
    return "-".join(str(word) for name, values in checked(parameters).items() for word in (name, *values))
