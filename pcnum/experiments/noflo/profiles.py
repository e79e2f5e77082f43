"""The three sizes of the reproduction, and how long they take."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from pcnum.datasets import load_dataset
from pcnum.datasets.catalog import EMNIST_PART, SAMPLE, TRAINING_IMAGES
from pcnum.experiments.noflo.ablation import Ablation, Forensics, Mass
from pcnum.experiments.noflo.cost import Cost, Timing
from pcnum.experiments.noflo.density import Density, Samples
from pcnum.experiments.noflo.paper import SCHEMES, SETS, paper_tables
from pcnum.experiments.noflo.recipes import BATCH_SIZES, VALIDATION
from pcnum.experiments.noflo.run import Run
from pcnum.experiments.noflo.slips import SUSPECT
from pcnum.experiments.sweep import Job
from pcnum.training.fit import fit

WIDTHS = {"mnist": 4.0, "fashion-mnist": 1.5}  # of the smoothing, chosen on validation images
TRAINED_WITH = (*SCHEMES, SUSPECT.name)
PATCHES = ("3x5", "4x4")
USUAL_EPOCHS = {0.005: 19, 0.01: 14, 0.05: 9, 0.1: 8}  # by learning rate, patience included
_TIMED_IMAGES = 1000


def jobs(profile: str, device: str = "cpu") -> list[Job]:
    if profile == "paper":
        return _paper()
    return _quick(device) if profile == "quick" else _full(device)


def _quick(device: str) -> list[Job]:
    small = Density(SAMPLE, components=16, max_epochs=3)
    better = replace(small, recipe="em", lr=0.8, smoothing=6.0, max_epochs=12)
    return [
        Cost("16 48 80", "32 64 96", device),
        *(Timing(components, " ".join(SCHEMES), device) for components in (16, 32)),
        small,
        replace(small, scheme="LogSumExp"),
        replace(small, tree="cross"),
        replace(small, tree="halves"),
        better,
        Samples(**small.settings),
        Samples(**better.settings),
        *(Ablation(SAMPLE, components=4, scheme=name, max_epochs=1) for name in TRAINED_WITH),
        *(Forensics(SAMPLE, components=4, max_epochs=1, pixels=pixels) for pixels in ("28x28", "32x32")),
        *(Mass(SAMPLE, components=4, max_epochs=1, pixels=patch, categories=2) for patch in PATCHES),
    ]


def _full(device: str) -> list[Job]:
    return [*_tables(), *_shared_counts(), *_uniform_runs(), *_timings(device)]


def _tables() -> list[Job]:
    """The paper's tables from the normal start. The runs that the findings rest on come first."""
    jobs: list[Job] = []
    for scheme, tree, name in product(("LogSumExp", "NoFlo"), ("neighbor", "halves"), SETS):
        jobs.append(Density(name, tree, scheme=scheme))
        if scheme == "LogSumExp":
            jobs.append(Forensics(name, tree, scheme=scheme))
    jobs += [Density(name, scheme=scheme, seed=seed) for seed, name, scheme in product((1, 2), SETS, SCHEMES)]
    jobs.append(Density("mnist", scheme=SUSPECT.name))
    jobs += [Density("mnist", scheme=scheme, lr=lr) for lr, scheme in product((0.1, 0.01, 0.005), SCHEMES)]
    jobs += [Density("mnist", components=128, scheme=scheme) for scheme in SCHEMES]
    jobs.append(Forensics("mnist", components=128, scheme="LogSumExp"))
    jobs += [Density(EMNIST_PART, scheme=scheme) for scheme in SCHEMES]
    jobs += [Density(name, "cross") for name in SETS]
    jobs += [kind("mnist", components=256, scheme="LogSumExp") for kind in (Density, Forensics)]
    return jobs


def _shared_counts() -> list[Job]:
    """Our best recipe, whose settings were chosen on validation images."""
    best = Density("mnist", components=128, recipe="em-shared", lr=0.8, smoothing=2.0, max_epochs=12)
    return [best, replace(best, dataset="fashion-mnist", smoothing=1.2)]


def _uniform_runs() -> list[Job]:
    """Runs from the uniform start: the checks of the arithmetic, our own recipe, and what the start does."""
    examined = [Density(name, seed=1) for name in SETS]
    halves = [Density(name, "halves") for name in SETS]
    better = [Density(name, recipe="em", lr=0.8, smoothing=width, max_epochs=12) for name, width in WIDTHS.items()]
    small = [Density("mnist", components=c, scheme=name, max_epochs=2) for c, name in product((4, 8, 16), TRAINED_WITH)]
    small_noflo = [run for run in small if run.scheme == "NoFlo"]
    runs: list[Run] = [
        *examined,
        *(replace(run, scheme="LogSumExp") for run in examined),
        *better,
        *halves,
        *(Density(name, "cross") for name in SETS),
        *(Samples(**run.settings) for run in (*examined, *better)),
        *(Forensics(**run.settings) for run in (*examined, *halves, *small_noflo)),
        Forensics("mnist", components=8, max_epochs=2, pixels="32x32"),
        *(
            Mass("mnist", components=8, scheme=name, max_epochs=2, pixels=patch, categories=2)
            for patch, name in product(PATCHES, ("Linear", *TRAINED_WITH))
        ),
        *(Ablation(**run.settings) for run in small),
        *(Ablation("mnist", scheme=name, seed=1) for name in SCHEMES),
        *(Ablation(**replace(run, dtype="float64", max_epochs=1).settings) for run in small if run.scheme in SCHEMES),
        *(Density(name, scheme=scheme, seed=seed) for seed, name, scheme in product((0, 2), SETS, SCHEMES)),
        *(Density("mnist", lr=lr) for lr in (0.1, 0.01, 0.005)),
        Density("mnist", components=128),
        Density("mnist", components=256, max_epochs=5),
    ]
    return [replace(run, init="uniform") for run in runs]


def _timings(device: str) -> list[Job]:
    return [
        Cost("16 48 96 192", "32 64 128 256", device),
        *(Timing(components, device=device) for components in (16, 32, 64, 128, 256)),
        *(Timing(components, "EdgeLogSumExp", device) for components in (16, 32, 64)),
    ]


def _paper() -> list[Job]:
    cells = paper_tables().sort_values("components", kind="stable").to_dict("records")
    return [
        Density(cell["dataset"], cell["tree"], cell["components"], cell["scheme"], lr=cell["lr"], seed=seed)
        for seed, cell in product(range(5), cells)
    ]


def training_hours(todo: Sequence[Job], device: str) -> Iterator[tuple[str, int, float, float]]:
    """For each circuit: its data set, C, its hours if patience stops it after `USUAL_EPOCHS`, and if nothing does."""
    images = load_dataset(SAMPLE).train.x

    @cache
    def seconds_an_image(run: Run) -> float:
        """From the difference between two short epochs, which leaves out the work at an epoch's ends."""
        x, batch = run.cut(images), BATCH_SIZES[run.recipe]
        circuit, options = run.start(x)
        options.update(epochs=2, validation=0, device=device, progress=False)
        short = fit(circuit, x[:batch], **options)["seconds"].min()
        long = fit(circuit, x[: batch + _TIMED_IMAGES], **options)["seconds"].min()
        if long <= short:  # the timings are too noisy to subtract
            return long / _TIMED_IMAGES
        return (long - short) / _TIMED_IMAGES

    for run in dict.fromkeys(Density(**job.settings) for job in todo if isinstance(job, Run)):
        kind = Density(SAMPLE, "neighbor", run.components, run.scheme, run.recipe, smoothing=run.smoothing)
        kind = replace(kind, dtype=run.dtype, pixels=run.pixels, categories=run.categories)
        epoch = seconds_an_image(kind) * math.ceil(TRAINING_IMAGES[run.dataset] * (1 - VALIDATION)) / 3600
        likely = min(run.max_epochs, USUAL_EPOCHS.get(run.lr, run.max_epochs))
        yield run.dataset, run.components, epoch * likely, epoch * run.max_epochs
