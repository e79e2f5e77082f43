"""The three sizes of the reproduction, and how long they take."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product

import pandas as pd

from pcnum.datasets import load_dataset
from pcnum.datasets.catalog import SAMPLE, canonical_name
from pcnum.experiments.noflo.ablation import Ablation, Forensics, Mass
from pcnum.experiments.noflo.cost import Cost, Timing
from pcnum.experiments.noflo.density import Density, Samples
from pcnum.experiments.noflo.paper import SCHEMES, paper_tables
from pcnum.experiments.noflo.recipes import BATCH_SIZES, VALIDATION
from pcnum.experiments.noflo.run import PAPER_EPOCHS, Run
from pcnum.experiments.noflo.slips import SUSPECT
from pcnum.experiments.sweep import Job
from pcnum.training.fit import fit

PROFILES = ("quick", "full", "paper")
SETS = ("mnist", "fashion-mnist")
WIDTHS = {"mnist": 4.0, "fashion-mnist": 1.5}  # of the smoothing, chosen on validation images
TRAINED_WITH = (*SCHEMES, SUSPECT.name)
PATCHES = ("3x5", "4x4")
TRAINING_IMAGES = {
    "mnist": 60_000, "fashion-mnist": 60_000, "emnist-mnist": 60_000, "emnist-letters": 124_800,
    "emnist-balanced": 112_800, "emnist-byclass": 697_932, SAMPLE: 6_000,
}  # fmt: skip
USUAL_EPOCHS = {0.005: 24, 0.01: 15, 0.05: 9, 0.1: 8}  # by learning rate, patience included
_TIMED_IMAGES = 1000


def jobs(profile: str, device: str = "cpu") -> list[Job]:
    """`quick` needs only the bundled sample, `full` is what is recorded, and `paper` is all of Tables 2 to 6."""
    if profile not in PROFILES:
        raise ValueError(f"unknown profile {profile!r}; choose from {', '.join(PROFILES)}")
    return _paper() if profile == "paper" else (_quick if profile == "quick" else _full)(device.partition(":")[0])


def select(profile: str, device: str = "cpu", *, tables: Sequence[str] = (), datasets: Sequence[str] = ()) -> list[Job]:
    """A profile's jobs, or those that add to one of `tables`, or train on one of `datasets`."""
    chosen = jobs(profile, device)
    filters = {"table": list(tables), "dataset": [canonical_name(name, sample=False) for name in datasets]}
    for field, wanted in filters.items():
        known = dict.fromkeys(getattr(job, field) for job in chosen if hasattr(job, field))
        if unknown := [name for name in wanted if name not in known]:
            raise ValueError(
                f"the profile {profile} has no job with the {field} {unknown[0]}; it has {', '.join(known)}"
            )
        chosen = [job for job in chosen if not wanted or getattr(job, field, None) in wanted]
    return chosen


def with_data(todo: Sequence[Job]) -> tuple[list[Job], list[str]]:
    """The jobs whose data set can be loaded, and for each other data set the reason."""
    missing = {}
    for name in dict.fromkeys(job.dataset for job in todo if isinstance(job, Run)):
        try:
            load_dataset(name)
        except FileNotFoundError as error:
            missing[name] = str(error)
    return [job for job in todo if not (isinstance(job, Run) and job.dataset in missing)], list(missing.values())


def _quick(device: str) -> list[Job]:
    small = Density(SAMPLE, components=16, max_epochs=3)
    better = replace(small, recipe="em", lr=0.8, smoothing=6.0, max_epochs=12)
    return [
        Cost("16 48 80", "32 64 96", device),
        *(Timing(components, " ".join(SCHEMES), device) for components in (16, 32)),
        small, replace(small, scheme="LogSumExp"), replace(small, tree="cross"), replace(small, tree="halves"), better,
        Samples(**small.settings), Samples(**better.settings),
        *(Ablation(SAMPLE, components=4, scheme=name, max_epochs=1) for name in TRAINED_WITH),
        *(Forensics(SAMPLE, components=4, max_epochs=1, pixels=pixels) for pixels in ("28x28", "32x32")),
        *(Mass(SAMPLE, components=4, max_epochs=1, pixels=patch, categories=2) for patch in PATCHES),
    ]  # fmt: skip


def _full(device: str) -> list[Job]:
    """The runs that the findings rest on come first, and those that repeat or extend them last."""
    examined = [Density(name, seed=1) for name in SETS]
    halves, cross = ([Density(name, tree) for name in SETS] for tree in ("halves", "cross"))
    better = [Density(name, recipe="em", lr=0.8, smoothing=width, max_epochs=12) for name, width in WIDTHS.items()]
    small = [Density("mnist", components=c, scheme=name, max_epochs=2) for c, name in product((4, 8, 16), TRAINED_WITH)]
    wider = [
        Density("mnist", components=128),
        Density("mnist", components=256, max_epochs=5 if device == "cpu" else PAPER_EPOCHS),
    ]
    return [
        *examined, *(replace(run, scheme="LogSumExp") for run in examined), *better, *halves, *cross,
        *(Samples(**run.settings) for run in (*examined, *better)),
        *(Forensics(**run.settings) for run in (*examined, *halves, *small[::3])),
        Forensics("mnist", components=8, max_epochs=2, pixels="32x32"),
        *(Mass("mnist", components=8, scheme=name, max_epochs=2, pixels=patch, categories=2)
          for patch, name in product(PATCHES, ("Linear", *TRAINED_WITH))),
        *(Ablation(**run.settings) for run in small), *(Ablation("mnist", scheme=name, seed=1) for name in SCHEMES),
        *(Ablation(**replace(run, dtype="float64", max_epochs=1).settings) for run in small if run.scheme in SCHEMES),
        Cost("16 48 96 192", "32 64 128 256", device),
        *(Timing(components, device=device) for components in (16, 32, 64, 128, 256)),
        *(Timing(components, "EdgeLogSumExp", device) for components in (16, 32, 64)),
        *(Density(name, scheme=scheme, seed=seed) for seed, name, scheme in product((0, 2), SETS, SCHEMES)),
        *(Density("mnist", lr=lr) for lr in (0.1, 0.01, 0.005)), *wider,
    ]  # fmt: skip


def _paper() -> list[Job]:
    cells = paper_tables().sort_values("components", kind="stable").to_dict("records")
    return [
        Density(cell["dataset"], cell["tree"], cell["components"], cell["scheme"], lr=cell["lr"], seed=seed)
        for seed, cell in product(range(5), cells)
    ]


def estimate(todo: Sequence[Job], device: str = "cpu") -> pd.DataFrame:
    """Hours of training for each data set and C, from a few steps of each kind of run on this machine.

    `hours` assumes `USUAL_EPOCHS` for a run that patience can stop, and `hours_at_most` that none stops early. Jobs
    that share a circuit count once. Scoring and the timing jobs are left out.
    """
    images = load_dataset(SAMPLE).train.x

    @cache
    def seconds_an_image(run: Run) -> float:
        """From the difference between two short epochs, which leaves out the work at an epoch's ends."""
        x, batch = run.cut(images), BATCH_SIZES[run.recipe]
        circuit, options = run.start(x)
        options.update(epochs=2, validation=0, device=device, progress=False)
        short, long = (fit(circuit, x[: batch + more], **options)["seconds"].min() for more in (0, _TIMED_IMAGES))
        return (long - short if long > short else long) / _TIMED_IMAGES

    rows = []
    for run in dict.fromkeys(Density(**job.settings) for job in todo if isinstance(job, Run)):
        kind = Density(SAMPLE, "neighbor", run.components, run.scheme, run.recipe, smoothing=run.smoothing)
        kind = replace(kind, dtype=run.dtype, pixels=run.pixels, categories=run.categories)
        epoch = seconds_an_image(kind) * math.ceil(TRAINING_IMAGES[run.dataset] * (1 - VALIDATION)) / 3600
        likely = min(run.max_epochs, USUAL_EPOCHS.get(run.lr, run.max_epochs))
        rows.append((run.dataset, run.components, 1, epoch * likely, epoch * run.max_epochs))
    table = pd.DataFrame(rows, columns=["dataset", "components", "runs", "hours", "hours_at_most"])
    return table.groupby(["dataset", "components"], as_index=False, sort=False).sum()
