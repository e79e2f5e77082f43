"""pcnum's two paths against libcirkit, and against the machine's limits."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from pcnum.arithmetic.schemes import PowerOfTwo, Scheme
from pcnum.bench import cirkit_model
from pcnum.bench.contestants import DEFAULT, PATHS, SCHEMES, Contestant, Ours, Theirs, check_entries, label
from pcnum.bench.fresh import run_fresh, training_memory
from pcnum.bench.machine import Rates, measure_rates
from pcnum.bench.report import MEASUREMENT, SETTING, stages, stamp
from pcnum.bench.turns import Rows, time_evaluations, time_steps
from pcnum.bench.workload import CPU, Workload
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import whole_number

RATIOS = ["vs_cirkit", "vs_best_cirkit", "vs_plain", "over_power_of_two", "floor_ms", "limit", "over_floor"]
DETAILS = ["compile_s", "first_call_s", "baseline_mb", "bpd", "error", "tolerance"]
COLUMNS = ["task", *SETTING, *MEASUREMENT, *RATIOS, *DETAILS]
_UNCOMPENSATED = PowerOfTwo(compensated=False)
TURN_SECONDS, MOST_STEPS = 0.1, 10  # a turn holds as many steps as the floor allows in this time


def benchmark(
    *,
    step_components: Sequence[int] = (64, 256),
    evaluation_components: Sequence[int] = (64,),
    memory_components: Sequence[int] = (256,),
    batch_size: int = 50,
    images: int = 2000,
    image_shape: tuple[int, int] = (28, 28),
    noise: bool = False,
    schemes: Sequence[Scheme] = SCHEMES,
    paths: Sequence[str] = PATHS,
    cirkit: bool = True,
    compile_cirkit: bool = False,
    warmup: int = 2,
    repeats: int = 5,
    device: str | torch.device = "cpu",
    rates: Rates | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Time an Adam step and the evaluation of `images` images, and measure the peak memory in training.

    There is a row for each task, size and contestant. `value` is a median in ms, with the quartiles `q1` and `q3`,
    or a peak in MB. A column `vs_...` is the other contestant's value over this one's, so more is better, and
    `over_floor` is the time over the floor of `Rates.floor`. `rates` are measured unless they are given.

    `vs_cirkit` is against the library as released. `vs_best_cirkit` is against the best of its rows, which include
    "cirkit patched", altered to normalise its weights once for a whole evaluation, and with `compile_cirkit`
    "cirkit compiled", under `torch.compile`, which takes minutes. Raises `Disagreement` if a likelihood is wrong.

    Beside PowerOfTwo, evaluation times it without its compensation, and times a call that names no scheme. That
    row's scheme is "default", and its `over_power_of_two` is its time over PowerOfTwo's on the same path.

    Args:
        step_components, evaluation_components, memory_components: The sizes of circuit for each of the three tasks.
        batch_size: The number of images in a step.
        images: The number of images to evaluate.
        image_shape: (height, width). The images are cut or tiled to fit.
        noise: Whether to take uniform noise for images, which is the CPU kernels' worst case.
        schemes, paths: pcnum enters with every scheme on every path.
        cirkit, compile_cirkit: Whether libcirkit enters, and whether it also does under `torch.compile`.
        warmup: The number of steps before the clock starts.
        repeats: The number of timed turns for each contestant.
        rates: The machine's limits, if they are known.
        device: "cpu" or "cuda".
        progress: Whether to show a progress bar.
    Returns:
        The table. `render` turns it into text.
    Example:
        >>> table = pcnum.bench.benchmark(
        ...     step_components=[], evaluation_components=[2], memory_components=[], image_shape=(2, 2), images=5,
        ...     schemes=[pcnum.NoFlo()], paths=["plain"], cirkit=False, rates=pcnum.bench.Rates(1e9, 1e9),
        ... )
        >>> table[["task", "status"]].values.tolist()
        [['evaluate', 'ok']]
    """
    target = resolve_device(device, CPU)
    check_entries(schemes, paths)
    batch_size, images = whole_number("batch_size", batch_size), whole_number("images", images)
    warmup, repeats = whole_number("warmup", warmup, least=0), whole_number("repeats", repeats)
    sizes = {"step": step_components, "evaluate": evaluation_components, "memory": memory_components}
    plan = [(task, Workload(image_shape, size, target, noise)) for task in sizes for size in dict.fromkeys(sizes[task])]
    if not plan:
        raise ValueError("there is nothing to measure: give a number of components for at least one task")
    if cirkit:
        cirkit_model.absence()  # which refuses another version before any work is done

    def contestants_for(task: str, work: Workload) -> list[Contestant]:
        contestants: list[Contestant] = [Ours(work, path, scheme) for path in paths for scheme in schemes]
        if task == "evaluate" and PowerOfTwo() in schemes:
            relatives = [scheme for scheme in (None, _UNCOMPENSATED) if scheme not in schemes]
            contestants += [Ours(work, path, scheme) for path in paths for scheme in relatives]
        if cirkit:
            contestants.append(Theirs(work, "cirkit"))
        if cirkit and task == "evaluate":
            contestants.append(Theirs(work, "cirkit patched", patched=True))
        if cirkit and task != "memory" and compile_cirkit:
            contestants.append(Theirs(work, "cirkit compiled", compiled=True))
        return contestants

    for task, work in plan:
        copies = 1 if task == "memory" else len(contestants_for(task, work))
        work.require_room(copies, training=task != "evaluate")
    rates = rates or measure_rates(target)
    table: Rows = []
    for task, work in stages(plan, lambda stage: f"{stage[0]}, C = {stage[1].components}", progress):
        entered = contestants_for(task, work)
        floor, limit = rates.floor(work, images if task == "evaluate" else batch_size, training=task != "evaluate")
        if task == "step":
            steps = max(1, min(MOST_STEPS, int(TURN_SECONDS / floor)))
            rows = time_steps(entered, max(images, batch_size), batch_size, warmup=warmup, repeats=repeats, steps=steps)
        elif task == "evaluate":
            rows = time_evaluations(entered, images, repeats=repeats)
        else:
            rows = [_memory(contestant, batch_size) for contestant in entered]
        if task != "memory":
            rows = [row | {"floor_ms": 1e3 * floor, "limit": limit} for row in rows]
        table += _with_ratios(rows)
    frame = pd.DataFrame(table, columns=COLUMNS)
    frame["over_floor"] = frame["value"] / frame["floor_ms"]
    frame = frame.assign(bandwidth_gb_s=rates.bandwidth / 1e9, gflop_s=rates.arithmetic / 1e9)
    frame = stamp(frame, target, image_shape)
    return frame.assign(source="uniform noise") if noise else frame


def _memory(contestant: Contestant, batch_size: int) -> dict[str, Any]:
    row = {"task": "memory", "batch": batch_size, **label(contestant)}
    if row["status"] == "ok":
        row |= {"unit": "MB", "samples": 1, **run_fresh(training_memory, contestant, batch_size)}
    return row


def _with_ratios(rows: Rows) -> Rows:
    """Compare the rows of one task and size with each other."""
    measured = [row for row in rows if "value" in row]
    values = {(row["contestant"], row["scheme"]): row["value"] for row in measured}
    theirs = {name: value for (name, _), value in values.items() if name not in PATHS}
    for row in measured:
        row["vs_cirkit"] = theirs.get("cirkit", math.nan) / row["value"]
        row["vs_best_cirkit"] = min(theirs.values(), default=math.nan) / row["value"]
        row["vs_plain"] = values.get(("plain", row["scheme"]), math.nan) / row["value"]
        if row["scheme"] == DEFAULT:
            row["over_power_of_two"] = row["value"] / values[row["contestant"], PowerOfTwo().name]
    return rows
