"""How time and memory grow with the number of images and of variables."""

from collections.abc import Sequence

import pandas as pd
import torch

from pcnum.arithmetic.schemes import Scheme
from pcnum.bench.contestants import PATHS, SCHEMES, Ours, check_entries, label
from pcnum.bench.fresh import evaluation_memory, run_fresh
from pcnum.bench.report import MEASUREMENT, SETTING, stages, stamp
from pcnum.bench.turns import Rows, time_evaluations, time_steps
from pcnum.bench.workload import CPU, Workload
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import whole_number

COLUMNS = ["task", "grown", *SETTING, *MEASUREMENT, "growth", "expected", "baseline_mb"]
STEPS_IN_A_TURN = 3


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

    `grown` says which: "nothing", "images" or "variables". `growth` is the value over that at the usual size, and
    `expected` is what linear time and bounded memory would make it. A step keeps its `batch_size`, so it should not
    slow down as the data set grows. The task "working memory" is evaluation's, under no_grad, in a fresh process.

    Args:
        components, images, image_shape: The usual size.
        factor: How many times larger the other sizes are.
        batch_size, schemes, paths, repeats: As in `benchmark`.
        device: "cpu" or "cuda".
        progress: Whether to show a progress bar.
    Returns:
        A row for each task, size and contestant.
    Example:
        >>> table = pcnum.bench.scaling(components=2, images=50, image_shape=(2, 2), paths=["plain"], repeats=1)
        >>> table.query("task == 'evaluate'")[["grown", "expected"]].values.tolist()
        [['nothing', 1], ['images', 10], ['variables', 10]]
    """
    target, factor = resolve_device(device, CPU), whole_number("factor", factor, least=2)
    check_entries(schemes, paths)
    batch_size, repeats = whole_number("batch_size", batch_size), whole_number("repeats", repeats)
    images = whole_number("images", images, least=batch_size)
    usual = Workload(image_shape, components, target)
    wide = Workload((image_shape[0], factor * image_shape[1]), components, target)
    wide.require_room(len(schemes) * len(paths), training=True)
    sizes = {"nothing": (usual, images), "images": (usual, factor * images), "variables": (wide, images)}
    expected = {
        ("evaluate", "nothing"): 1,
        ("evaluate", "images"): factor,
        ("evaluate", "variables"): factor,
        ("step", "nothing"): 1,
        ("step", "images"): 1,
        ("step", "variables"): factor,
        ("working memory", "nothing"): 1,
        ("working memory", "images"): 1,
    }
    table: Rows = []
    for task, grown in stages(list(expected), lambda stage: "{}, with {} grown".format(*stage), progress):
        work, count = sizes[grown]
        contestants = [Ours(work, path, scheme) for path in paths for scheme in schemes]
        if task == "evaluate":
            rows = time_evaluations(contestants, count, repeats=repeats)
        elif task == "step":
            rows = time_steps(contestants, count, batch_size, warmup=1, repeats=repeats, steps=STEPS_IN_A_TURN)
        else:
            rows = [{"task": task, "images": count, **label(contestant)} for contestant in contestants]
            for row, contestant in zip(rows, contestants, strict=True):
                if row["status"] == "ok":
                    row |= {"unit": "MB", "samples": 1, **run_fresh(evaluation_memory, contestant, count)}
        table += [row | {"grown": grown, "expected": expected[task, grown]} for row in rows]
    frame = pd.DataFrame(table, columns=COLUMNS)
    frame["growth"] = frame["value"] / frame.groupby(["task", "contestant", "scheme"])["value"].transform("first")
    return stamp(frame, target, usual.shape, wide.shape)
