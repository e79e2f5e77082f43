"""The experiments' jobs at three sizes: which of them a sweep takes, with which settings, and for how long."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import pandas as pd

from pcnum.circuit.limits import one_of, positive_number, whole_number
from pcnum.experiments.catalog import STUDIES
from pcnum.experiments.checks import CHECKS, Check, choice, dataset_name
from pcnum.experiments.sweep import Job
from pcnum.experiments.tdi.classifier import RECIPES

PROFILES = ("quick", "full", "paper")
Changes = Mapping[str, Sequence[Any]]
"""The values of each of the sweep's options, by its name."""
_OPTIONS: dict[str, tuple[str, Check]] = {  # the setting that each changes, and its check
    "train-on": ("dataset", CHECKS["DATASET"]),
    "tree": ("tree", CHECKS["TREE"]),
    "components": ("components", CHECKS["C"]),
    "start": ("init", CHECKS["START"]),
    "lr": ("lr", positive_number),
    "p": ("p", CHECKS["P"]),
    "sums": ("sums", whole_number),
    "recipe": ("recipe", choice(*RECIPES)),
    "epochs": ("max_epochs", CHECKS["EPOCHS"]),
    "seed": ("seed", CHECKS["SEED"]),
}


def jobs(profile: str, device: str = "cpu", study: str | None = None) -> list[Job]:
    """`quick` needs only the bundled sample, `full` is what is recorded, and `paper` is the papers' own size."""
    if profile not in PROFILES:
        raise ValueError(f"unknown profile {profile!r}; choose from {', '.join(PROFILES)}")
    names = [one_of("the study", study.lower(), STUDIES)] if study else STUDIES
    experiments = [experiment for name in names for experiment in STUDIES[name]]
    device_type = device.partition(":")[0]
    return list(dict.fromkeys(job for experiment in experiments for job in experiment.jobs(profile, device_type)))


def select(
    profile: str,
    device: str = "cpu",
    *,
    study: str | None = None,
    tables: Sequence[str] = (),
    datasets: Sequence[str] = (),
) -> list[Job]:
    """A profile's jobs, or those that add to one of `tables`, or train on one of `datasets`."""
    chosen = jobs(profile, device, study)
    names = [dataset_name(name) for name in datasets]
    for field, wanted in {"table": list(tables), "dataset": names}.items():
        known = dict.fromkeys(getattr(job, field) for job in chosen if hasattr(job, field))
        if unknown := [name for name in wanted if name not in known]:
            advice = ". --dataset only chooses among jobs, and --train-on changes them" if field == "dataset" else ""
            raise ValueError(
                f"the profile {profile} has no job with the {field} {unknown[0]}; it has {', '.join(known)}{advice}"
            )
        chosen = [job for job in chosen if not wanted or getattr(job, field, None) in wanted]
    return chosen


def checked(changes: Changes) -> dict[str, list[Any]]:
    """The options that have a value, each of which is valid and spelt as in the tables."""
    given = {name: [value for value in values if value is not None] for name, values in changes.items()}
    return {name: [_OPTIONS[name][1](f"--{name}", each) for each in values] for name, values in given.items() if values}


def vary(chosen: Sequence[Job], changes: Changes) -> list[Job]:
    """The jobs to which some option applies, with every combination of the values, and each once.

    An option that applies to none of them is a mistake.
    """
    changes = checked(changes)
    for name, values in changes.items():
        if not any(_new_settings(job, name, values[0]) for job in chosen):
            tables = ", ".join(dict.fromkeys(job.table for job in chosen))
            raise ValueError(f"--{name} applies to none of the chosen jobs, whose tables are {tables}")
    varied = []
    for values, job in product(product(*changes.values()), chosen):
        settings: dict[str, Any] = {}
        for name, value in zip(changes, values, strict=True):
            settings |= _new_settings(job, name, value)
        if settings:
            varied.append(replace(job, **settings))
    return list(dict.fromkeys(varied))


def _new_settings(job: Job, name: str, value: Any) -> dict[str, Any]:
    """The job's settings that one option sets, which are none if it does not apply."""
    field, settings = _OPTIONS[name][0], job.settings
    if name in ("start", "lr") and ("init" not in settings or settings.get("recipe", "paper") != "paper"):
        return {}  # the other recipes have their own
    if name == "recipe" and "train_p" not in settings:
        return {}  # it names a classifier's recipes
    new = {field: value} if field in settings else {}
    if name == "p" and settings.get("train_p"):  # a circuit that is trained without dropout stays so
        new["train_p"] = value
    if name == "train-on" and settings.get("outliers") == value:
        new["outliers"] = settings["dataset"]
    return new


def with_data(todo: Sequence[Job]) -> tuple[list[Job], list[str]]:
    """The jobs whose data can be loaded, and the reasons for the others."""
    reasons: dict[tuple[str, ...], str] = {}

    def needs(job: Job) -> tuple[str, ...]:
        return tuple(getattr(job, field, "") for field in ("dataset", "outliers", "circuit"))

    for key, job in {needs(job): job for job in todo}.items():
        try:
            job.check_data()
        except FileNotFoundError as error:
            reasons[key] = str(error)
    return [job for job in todo if needs(job) not in reasons], list(dict.fromkeys(reasons.values()))


def estimate(todo: Sequence[Job], device: str = "cpu") -> pd.DataFrame:
    """Hours of training for each data set and width, from a few steps of each kind of run on this machine.

    `hours_at_most` assumes that no run stops early. Jobs that share a circuit count once. Scoring is left out.
    """
    circuits = {key: row for key, *row in (job.hours(device) for job in todo if hasattr(job, "hours"))}
    rows = list(circuits.values())
    table = pd.DataFrame(rows, columns=["dataset", "components", "hours", "hours_at_most"]).assign(runs=1)
    groups = table.groupby(["dataset", "components"], as_index=False, sort=False)
    return groups[["runs", "hours", "hours_at_most"]].sum()
