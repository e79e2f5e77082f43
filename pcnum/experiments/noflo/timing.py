"""Figure 3: an epoch's time and the peak memory against C, on the plain path as in the paper, and on the tuned one."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from pcnum.arithmetic.precision import strict
from pcnum.bench.contestants import Ours, run_fresh, time_steps, training_memory
from pcnum.bench.turns import Row
from pcnum.bench.workload import DATASET, Workload
from pcnum.circuit.hardware import resolve_device
from pcnum.datasets import load_dataset
from pcnum.experiments.checks import choice, is_ours, list_of
from pcnum.experiments.experiment import (
    INCONCLUSIVE,
    NOT_REPRODUCED,
    NOT_RUN,
    REPRODUCED,
    Claim,
    Experiment,
    Parameters,
    Results,
    effect_verdict,
    overall,
    power_verdict,
    span,
)
from pcnum.experiments.noflo.paper import SCHEMES, numbers
from pcnum.experiments.noflo.recipes import BATCH_SIZES
from pcnum.experiments.noflo.run import KNOWN
from pcnum.experiments.sweep import Job, Place, Tables
from pcnum.plots.style import PAGE, legend, lines, picture, require, style
from pcnum.referee.timing import race

BATCH = BATCH_SIZES["paper"]
_STEPS_IN_AN_EPOCH = math.ceil(57_000 / BATCH)  # MNIST, less its validation images
_PATHS = {"tuned": "auto", "plain": "plain"}  # as `fit` names them
_LONG = {"tuned": (10, _STEPS_IN_AN_EPOCH // 10), "plain": (10, 10)}  # turns, and steps in each
_SAME_MEMORY = 0.15  # our reading of "no significant difference"


def workload(components: int, device: str) -> Workload:
    return Workload((28, 28), components, resolve_device(device, torch.device("cpu")))


def step_times(entries: Sequence[tuple[Ours, int]], turns: int, steps: int) -> list[np.ndarray]:
    """The milliseconds of Adam's steps for each entry and batch size, in `turns` turns after two steps to warm up."""
    work, count = entries[0][0].work, 2 + turns * steps
    x = work.images(count * max(batch for _, batch in entries))

    def step_on_batch(step: Callable[[np.ndarray], float], batch: int, number: int) -> float:
        return step(batch * number + np.arange(batch))

    for entry, _ in entries:
        entry.build()
    with torch.no_grad(), strict(work.device):
        calls = {entry: partial(step_on_batch, entry.stepper(x), batch) for entry, batch in entries}
        race(work.device, calls, [[0, 1]])
        seconds, losses = race(work.device, calls, [range(n, n + steps) for n in range(2, count, steps)])
    for entry, loss in losses.items():
        if not math.isfinite(loss):  # such a step skips its update, and would look fast
            raise ValueError(f"the loss of {entry} became {loss} while it was timed")
    return [1e3 * np.array(times) for times in seconds.values()]


@dataclass(frozen=True)
class Timing(Job):
    """Time each scheme's step in turns, and find its peak memory in a fresh process.

    With the `length` "long", the tuned path takes a whole epoch, and `epoch_s` is its time. Otherwise that is
    extrapolated from the median of `steps` steps. On a GPU the memory is `max_memory_allocated`; on a CPU it is the
    resident set, and `baseline_mb` is what the imports take.
    """

    table: ClassVar[str] = "timing"

    components: int
    schemes: str = shlex.join(SCHEMES)
    device: str = "cpu"
    length: str = "short"

    def perform(self, place: Place) -> Tables:
        rows = [row for path in place.given.get("PATHS", _PATHS) for row in self._rows(path, place)]
        return {self.table: pd.DataFrame(rows).assign(source=load_dataset(DATASET).label)}

    def _rows(self, path: str, place: Place) -> Iterator[Row]:
        work = workload(self.components, place.device)
        entries = [Ours(work, _PATHS[path], place.scheme(name, KNOWN)) for name in shlex.split(self.schemes)]
        work.require_room(len(entries), training=True)
        # The benchmark refuses a step that disagrees with float64. A reader's scheme may approximate on purpose.
        if exact := [entry for entry in entries if is_ours(type(entry.scheme))]:
            time_steps(exact, BATCH, BATCH, warmup=0, repeats=1, steps=1)
        turns = _LONG[path] if self.length == "long" else (3, 1 + 64 // self.components)
        for entry, steps in zip(entries, step_times([(entry, BATCH) for entry in entries], *turns), strict=True):
            q1, median, q3 = np.quantile(steps, [0.25, 0.5, 0.75])
            epoch = steps.sum() if len(steps) == _STEPS_IN_AN_EPOCH else median * _STEPS_IN_AN_EPOCH
            memory = run_fresh(training_memory, entry, BATCH)
            row = {"scheme": memory["scheme"], "path": path, "step_ms": median, "q1_ms": q1, "q3_ms": q3}
            row |= {"steps": len(steps), "epoch_s": epoch / 1e3}
            yield row | {"peak_mb": memory["value"], "baseline_mb": memory["baseline_mb"]}


def jobs(profile: str, device: str) -> list[Timing]:
    if profile == "quick":
        return [Timing(components, device=device) for components in (16, 32)]
    sizes = (16, 32, 64, 128, 256) if profile == "full" else ()
    return [Timing(components, device=device, length="long") for components in sizes]


def own_jobs(given: Parameters) -> list[Timing]:
    names = shlex.join(scheme.name for scheme in given["SCHEMES"])
    return [Timing(components, names, given["DEVICE"]) for components in given["SIZES"]]


def on_one_device(rows: pd.DataFrame) -> pd.DataFrame:
    """A GPU's rows if there are any, since the paper measured on one."""
    on_gpu = rows["device"] != "cpu"
    return rows[on_gpu] if on_gpu.any() else rows


def _latest(results: Results, **settings: str) -> pd.DataFrame:
    rows = on_one_device(results.rows("timing", **settings))
    rows = rows.drop_duplicates(["components", "scheme", "path"], keep="last")
    return rows.assign(added_mb=rows["peak_mb"] - rows["baseline_mb"])


def against_components(panel: Axes, sizes: pd.Series) -> None:
    panel.set(xscale="log", yscale="log", xlabel="components, C")
    panel.set_xticks(np.unique(sizes), map(str, np.unique(sizes)))
    panel.set_xticks([], minor=True)
    low, high = panel.get_ylim()
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high / low > 5 else MaxNLocator(5))
    panel.yaxis.set_major_formatter("{x:,g}")
    panel.yaxis.set_minor_formatter("")
    panel.grid(alpha=0.3)


def draw(results: Results, path: str) -> Figure:
    rows, figure = _latest(results, path=path), picture(PAGE, 2.0)
    time, memory = figure.subplots(1, 2)
    low, high = (rows[name] * rows["epoch_s"] / rows["step_ms"] for name in ("q1_ms", "q3_ms"))
    time.vlines(rows["components"], low, high, [style(name)["color"] for name in rows["scheme"]], linewidth=0.6)
    for panel, column, label in ((time, "epoch_s", "seconds an epoch"), (memory, "added_mb", "peak memory, MB")):
        lines(panel, rows, "components", column, "scheme")
        against_components(panel, rows["components"])
        panel.set_ylabel(label)
    legend(figure, rows["scheme"].unique())
    return figure


def _ratios(rows: pd.DataFrame) -> pd.DataFrame:
    """NoFlo's time and memory over LogSumExp's, at each C that has both."""
    noflo, logsumexp = (rows[rows["scheme"] == name].set_index("components") for name in SCHEMES)
    return (noflo[["step_ms", "added_mb"]] / logsumexp[["step_ms", "added_mb"]]).dropna()


def _in_words(ratios: pd.DataFrame) -> str:
    time, memory = (span(ratios[column], ".2f") for column in ("step_ms", "added_mb"))
    return f"NoFlo takes {time} times LogSumExp's time, and {memory} times its memory"


def caption(results: Results, path: str) -> str:
    rows = _latest(results, path=path)
    what = "The NoFlo paper's Figure 3, in plain torch" if path == "plain" else "Figure 3 with pcnum's kernels"
    measure = "the resident set, less the imports" if (rows["device"] == "cpu").all() else "max_memory_allocated"
    epoch = f"extrapolated from the median of {span(rows['steps'], 'd')} steps"
    if (rows["steps"] == _STEPS_IN_AN_EPOCH).all():
        epoch = "timed whole"
    return (
        f"{what}{': ' + _in_words(_ratios(rows)) if len(_ratios(rows)) else ''}. An epoch of 57,000 images is "
        f"{epoch}, and a bar spans the steps' quartiles. Memory is {measure}. "
        f"{' / '.join(rows['hardware'].unique())}."
    )


def table(results: Results) -> pd.DataFrame:
    seconds = _latest(results).pivot(index=["path", "scheme"], columns="components", values="epoch_s")
    text = seconds.apply(numbers, form=",.1f").rename(columns="C = {}".format)
    return text.rename_axis(index=["Path", "Seconds an epoch with"], columns=None).reset_index()


def _as_on_a_gpu(results: Results) -> tuple[str, str]:
    """Only a GPU's rows give a verdict. Until there are some, a CPU's are shown."""
    rows = _latest(results, path="plain")
    ratios = _ratios(rows)
    require(ratios)
    rows = rows[rows["scheme"].isin(SCHEMES) & rows["components"].isin(ratios.index)]
    rows = rows.assign(scatter=rows["q3_ms"] - rows["q1_ms"])
    step, scatter = (rows.pivot_table(column, "components", "scheme") for column in ("step_ms", "scatter"))
    ours, verdicts = _in_words(ratios), [INCONCLUSIVE]  # one size cannot show a growth
    if len(step) > 1:
        powers = pd.Series(np.polyfit(np.log(step.index), np.log(step), 1)[0])
        ours, verdicts = f"time grows with the power {span(powers, '.1f')}; {ours}", list(map(power_verdict, powers))
    if (rows["device"] == "cpu").all():
        return f"on a CPU, {ours}", NOT_RUN
    verdicts += map(effect_verdict, step["NoFlo"] - step["LogSumExp"], scatter.max(axis=1))
    verdicts += [REPRODUCED if abs(ratio - 1) < _SAME_MEMORY else NOT_REPRODUCED for ratio in ratios["added_mb"]]
    return f"{ours} (we take {_SAME_MEMORY:.0%} as the same)", overall(verdicts)


_TEXT = "On a GPU, time is almost linear in C, NoFlo is a little slower, and memory is the same"
_CLAIM = Claim("NoFlo, Figure 3", _TEXT, "a plot")
EXPERIMENT = Experiment(
    name="figure-3-time-and-memory",
    notebook="04-structures-time-and-memory",
    jobs=jobs,
    own_jobs=own_jobs,
    checks={"PATHS": list_of(choice(*_PATHS))},
    draw=partial(draw, path="plain"),
    caption=partial(caption, path="plain"),
    table=table,
    claims=lambda results: [_CLAIM.tested(_as_on_a_gpu, results)],
    finding="Time and memory",
)
TUNED = Experiment(
    name="figure-3-tuned",
    notebook=EXPERIMENT.notebook,
    jobs=jobs,
    own_jobs=own_jobs,
    draw=partial(draw, path="tuned"),
    caption=partial(caption, path="tuned"),
)
