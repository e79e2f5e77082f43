"""The jobs of both reproductions, and of our own studies of others' circuits, at three sizes."""

from collections.abc import Sequence

import pandas as pd

from pcnum.circuit.limits import one_of
from pcnum.datasets.catalog import canonical_name
from pcnum.datasets.circuits import BINARY_SETS
from pcnum.datasets.photos import PHOTOS
from pcnum.experiments.bits import jobs as bits
from pcnum.experiments.noflo import profiles as noflo
from pcnum.experiments.sweep import Job
from pcnum.experiments.tdi import profiles as tdi
from pcnum.experiments.wild import profiles as wild

PROFILES = ("quick", "full", "paper")
STUDIES = {"noflo": noflo.jobs, "tdi": tdi.jobs, "wild": wild.jobs, "bits": bits.jobs}


def jobs(profile: str, device: str = "cpu", study: str | None = None) -> list[Job]:
    """`quick` needs only the bundled sample, `full` is what is recorded, and `paper` is the papers' own size."""
    if profile not in PROFILES:
        raise ValueError(f"unknown profile {profile!r}; choose from {', '.join(PROFILES)}")
    names = [one_of("the study", study.lower(), STUDIES)] if study else STUDIES
    device_type = device.partition(":")[0]
    return list(dict.fromkeys(job for name in names for job in STUDIES[name](profile, device_type)))


def dataset_name(name: str) -> str:
    """A data set's name as the jobs spell it."""
    return name.lower() if name.lower() in (*PHOTOS, *BINARY_SETS) else canonical_name(name)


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
    rows = [*noflo.training_hours(todo, device), *tdi.training_hours(todo, device)]
    table = pd.DataFrame(rows, columns=["dataset", "components", "hours", "hours_at_most"]).assign(runs=1)
    groups = table.groupby(["dataset", "components"], as_index=False, sort=False)
    return groups[["runs", "hours", "hours_at_most"]].sum()
