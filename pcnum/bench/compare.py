"""pcnum's two paths on a circuit for images: against libcirkit and the machine's limits, as it grows, and at launch."""

import math
import tempfile
import time
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from pcnum.arithmetic.schemes import LogSumExp, NoFlo, PowerOfTwo, Scheme, check_scheme
from pcnum.bench.contestants import (
    DEFAULT,
    Contestant,
    Ours,
    evaluation_memory,
    run_fresh,
    time_evaluations,
    time_steps,
    training_memory,
)
from pcnum.bench.peers import Cirkit, has_cirkit
from pcnum.bench.report import stages, stamp
from pcnum.bench.turns import Row, call_fresh
from pcnum.bench.workload import CPU, Rates, Workload, measure_rates, sample_label
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import whole_number
from pcnum.kernels import FAST_SCHEMES
from pcnum.referee.timing import timed

SCHEMES, PATHS = (NoFlo(), LogSumExp(), PowerOfTwo()), ("fast", "plain")
TURN_SECONDS, MOST_STEPS = 0.1, 10  # a turn holds as many steps as the floor allows in this time
# The tables have all their columns even where no contestant fills them.
MEASURED = "components variables parameters images batch contestant scheme status unit value q1 q3 samples".split()
RATIOS = ["vs_cirkit", "vs_best_cirkit", "vs_plain", "over_power_of_two", "floor_ms", "limit", "over_floor"]
DETAILS = ["compile_s", "first_call_s", "baseline_mb", "bpd", "error", "tolerance"]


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

    All get the same float32 circuit, on the `neighbor` tree with 256 categories, and the bundled Fashion-MNIST sample.
    Each is first held against float64 on the same weights, and a wrong likelihood raises `Disagreement`. libcirkit is
    folded and optimised, and evaluates in the batches that suit it best. It also enters as "cirkit patched", which
    takes its softmaxes once a call. Peak memory is a fresh process's, over three steps and a validation.

    Args:
        step_components, evaluation_components, memory_components: The sizes of circuit for each of the three tasks.
        batch_size: The number of images in a step.
        image_shape: (height, width). The images are cut or tiled to fit.
        noise: Whether to take uniform noise for images. The CPU kernels compute a region once for all the inputs that
            agree on its pixels, so an image's background is nearly free, and noise is their worst case.
        schemes, paths: pcnum enters with every scheme on every path. Beside PowerOfTwo, evaluation also times it
            without its compensation, and times a call that names no scheme, as the scheme "default".
        cirkit, compile_cirkit: Whether libcirkit enters, and whether also under `torch.compile`, which takes minutes.
        warmup: The number of steps before the clock starts.
        rates: The machine's limits. They are measured unless they are given.
    Returns:
        A row for each task, size and contestant, with its `value` in ms or MB. A column `vs_...` is the other's value
        over this one's, so more is better: `vs_cirkit` is against the library as released, and `vs_best_cirkit`
        against the best of its rows. `over_floor` is the time over `Rates.floor`, and `over_power_of_two` is the
        default's time over PowerOfTwo's on the same path.
    Example:
        >>> table = pcnum.bench.benchmark(
        ...     step_components=[], evaluation_components=[2], memory_components=[], image_shape=(2, 2), images=5,
        ...     schemes=[pcnum.NoFlo()], paths=["plain"], cirkit=False, rates=pcnum.bench.Rates(1e9, 1e9),
        ... )
        >>> table[["task", "status"]].values.tolist()
        [['evaluate', 'ok']]
    """
    target = resolve_device(device, CPU)
    _check_entries(schemes, paths)
    batch_size, images = whole_number("batch_size", batch_size), whole_number("images", images)
    warmup, repeats = whole_number("warmup", warmup, least=0), whole_number("repeats", repeats)
    sizes = {"step": step_components, "evaluate": evaluation_components, "memory": memory_components}
    plan = [(task, Workload(image_shape, size, target, noise)) for task in sizes for size in dict.fromkeys(sizes[task])]
    if cirkit:
        has_cirkit()  # which refuses another version before any work is done

    def contestants_for(task: str, work: Workload) -> list[Contestant]:
        contestants: list[Contestant] = [Ours(work, path, scheme) for path in paths for scheme in schemes]
        if task == "evaluate" and PowerOfTwo() in schemes:
            relatives = [scheme for scheme in (None, PowerOfTwo(compensated=False)) if scheme not in schemes]
            contestants += [Ours(work, path, scheme) for path in paths for scheme in relatives]
        if cirkit:
            contestants.append(Cirkit(work, "cirkit"))
        if cirkit and task == "evaluate":
            contestants.append(Cirkit(work, "cirkit patched", patched=True))
        if cirkit and task != "memory" and compile_cirkit:
            contestants.append(Cirkit(work, "cirkit compiled", compiled=True))
        return contestants

    for task, work in plan:
        work.require_room(1 if task == "memory" else len(contestants_for(task, work)), training=task != "evaluate")
    table: list[Row] = []
    for task, work in stages(plan, "{0[0]}, C = {0[1].components}", progress):
        entered, rates = contestants_for(task, work), rates or measure_rates(target)
        floor, limit = rates.floor(work, images if task == "evaluate" else batch_size, training=task != "evaluate")
        shared = {"floor_ms": 1e3 * floor, "limit": limit}
        if task == "step":
            steps = max(1, min(MOST_STEPS, int(TURN_SECONDS / floor)))
            rows = time_steps(entered, max(images, batch_size), batch_size, warmup=warmup, repeats=repeats, steps=steps)
        elif task == "evaluate":
            rows = time_evaluations(entered, images, repeats=repeats)
        else:
            rows = [run_fresh(training_memory, contestant, batch_size) for contestant in entered]
            shared = {"task": task, "batch": batch_size}
        shared |= {"bandwidth_gb_s": rates.bandwidth / 1e9, "gflop_s": rates.arithmetic / 1e9}
        table += _with_ratios([row | shared for row in rows])
    frame = pd.DataFrame(table, columns=["task", *MEASURED, *RATIOS, *DETAILS, "bandwidth_gb_s", "gflop_s"])
    return stamp(frame, target, "uniform noise" if noise else sample_label(image_shape))


def _with_ratios(rows: list[Row]) -> list[Row]:
    """Compare the rows of one task and size with each other."""
    measured = [row for row in rows if "value" in row]
    values = {(row["contestant"], row["scheme"]): row["value"] for row in measured}
    theirs = {name: value for (name, _), value in values.items() if name not in PATHS}
    for row in measured:
        row["vs_cirkit"] = theirs.get("cirkit", math.nan) / row["value"]
        row["vs_best_cirkit"] = min(theirs.values(), default=math.nan) / row["value"]
        row["vs_plain"] = values.get(("plain", row["scheme"]), math.nan) / row["value"]
        row["over_floor"] = row["value"] / row.get("floor_ms", math.nan)
        if row["scheme"] == DEFAULT:
            row["over_power_of_two"] = row["value"] / values[row["contestant"], PowerOfTwo().name]
    return rows


def scaling(
    *,
    components: int = 64,
    images: int = 2000,
    image_shape: tuple[int, int] = (28, 28),
    factor: int = 10,
    batch_size: int = 50,
    schemes: Sequence[Scheme] = SCHEMES[:1],
    paths: Sequence[str] = PATHS,
    repeats: int = 3,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> pd.DataFrame:
    """Measure at the usual size, with `factor` times the images, and with images `factor` times as wide.

    The other arguments are as in `benchmark`. A step keeps its `batch_size`, so it should not slow down as the data
    set grows. The task "working memory" is evaluation's, under no_grad.

    Returns:
        A row for each task, size and contestant. `grown` is "nothing", "images" or "variables". `growth` is the value
        over that at the usual size, and `expected` is what linear time and bounded memory would make it.
    """
    target, factor = resolve_device(device, CPU), whole_number("factor", factor, least=2)
    _check_entries(schemes, paths)
    batch_size, repeats = whole_number("batch_size", batch_size), whole_number("repeats", repeats)
    images = whole_number("images", images, least=batch_size)
    usual = Workload(image_shape, components, target)
    wide = Workload((image_shape[0], factor * image_shape[1]), components, target)
    wide.require_room(len(schemes) * len(paths), training=True)
    sizes = {"nothing": (usual, images), "images": (usual, factor * images), "variables": (wide, images)}
    expected = {
        "evaluate": {"nothing": 1, "images": factor, "variables": factor},
        "step": {"nothing": 1, "images": 1, "variables": factor},
        "working memory": {"nothing": 1, "images": 1},
    }
    plan, table = [(task, grown) for task in expected for grown in expected[task]], []
    for task, grown in stages(plan, "{0[0]}, with {0[1]} grown", progress):
        work, count = sizes[grown]
        entered = [Ours(work, path, scheme) for path in paths for scheme in schemes]
        if task == "evaluate":
            rows = time_evaluations(entered, count, repeats=repeats)
        elif task == "step":
            rows = time_steps(entered, count, batch_size, warmup=1, repeats=repeats, steps=3)
        else:
            rows = [run_fresh(evaluation_memory, contestant, count) for contestant in entered]
        table += [
            row | {"task": task, "grown": grown, "images": count, "expected": expected[task][grown]} for row in rows
        ]
    frame = pd.DataFrame(table, columns=["task", "grown", *MEASURED, "growth", "expected", "baseline_mb"])
    frame["growth"] = frame["value"] / frame.groupby(["task", "contestant", "scheme"])["value"].transform("first")
    return stamp(frame, target, sample_label(usual.shape, wide.shape))


def startup(
    *,
    components: int = 64,
    image_shape: tuple[int, int] = (28, 28),
    batch_size: int = 50,
    scheme: Scheme = SCHEMES[0],
    path: str = "fast",
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> pd.DataFrame:
    """Launch a process with an empty kernel cache, then another with the cache that the first one filled.

    The arguments are as in `benchmark`, for one contestant. The user's own cache is not touched.

    Returns:
        A row for each process. `import_s`, `evaluation_s` and `step_s` all count from the launch: until pcnum is
        imported, until a batch is evaluated, and until a step on it is done too.
    """
    _check_entries([scheme], [path])
    batch_size, target = whole_number("batch_size", batch_size), resolve_device(device, CPU)
    contestant = Ours(Workload(image_shape, components, target), path, scheme)
    times = dict.fromkeys(["import_s", "evaluation_s", "step_s"], math.nan)
    rows = [{"cache": cache, "batch": batch_size, **contestant.label(), **times} for cache in ("empty", "filled")]
    with tempfile.TemporaryDirectory() as folder:
        env = {"NUMBA_CACHE_DIR": f"{folder}/numba", "TRITON_CACHE_DIR": f"{folder}/triton"}
        for row in stages(rows, "{0[cache]} cache", progress):
            if row["status"] == "ok":
                row |= call_fresh(target, _first_results, contestant, batch_size, time.time(), env=env)
    return stamp(pd.DataFrame(rows), target, sample_label(image_shape))


@torch.no_grad()
def _first_results(contestant: Contestant, batch_size: int, launched: float) -> Row:
    imported = time.time()
    x = contestant.work.images(batch_size)
    contestant.build()
    contestant.evaluate(x).cpu()
    evaluated = time.time()
    timed(contestant.work.device, contestant.stepper(x), np.arange(batch_size))  # which waits for the device
    return {"import_s": imported - launched, "evaluation_s": evaluated - launched, "step_s": time.time() - launched}


def _check_entries(schemes: Sequence[Scheme], paths: Sequence[str]) -> None:
    if not schemes or any(type(check_scheme(scheme)) not in FAST_SCHEMES for scheme in schemes):
        raise ValueError(f"schemes must be one or more of NoFlo(), LogSumExp() and PowerOfTwo(), not {schemes!r}")
    if not paths or not set(paths) <= set(PATHS):
        raise ValueError(f"paths must be one or both of {PATHS}, not {paths!r}")
    if len(set(schemes)) < len(schemes) or len(set(paths)) < len(paths):
        raise ValueError("a scheme or a path is given twice")
