"""What the user sees: progress, where a table comes from, and the table as text."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from typing import Any, TypeVar

import pandas as pd
import torch
from tqdm import tqdm

from pcnum.bench.workload import DATASET, SIDE
from pcnum.datasets import load_dataset
from pcnum.referee.timing import conditions

Stage = TypeVar("Stage")
LIBRARIES = ("pcnum", "torch", "numpy", "numba", "triton", "libcirkit", "mpmath", "python-flint", "klaycircuits")
SETTING = ["components", "variables", "parameters", "images", "batch", "contestant", "scheme", "status"]
MEASUREMENT = ["unit", "value", "q1", "q3", "samples"]
HEADINGS = {  # the columns that `render` shows, in their order
    "operation": "operation",
    "cache": "cache",
    "grown": "grown",
    "variables": "variables",
    "images": "images",
    "contestant": "contestant",
    "scheme": "scheme",
    "value": "value",
    "spread": "quartiles",
    "growth": "growth",
    "expected": "expected",
    "vs_cirkit": "vs cirkit",
    "vs_best_cirkit": "vs its best",
    "vs_plain": "vs plain",
    "over_power_of_two": "/ PowerOfTwo",
    "over_noflo": "/ NoFlo",
    "worst_over_noflo": "at worst",
    "over_call": "/ plain call",
    "over_floor": "/ floor",
    "compile_s": "compile s",
    "first_call_s": "1st call s",
    "baseline_mb": "baseline MB",
    "import_s": "import s",
    "evaluation_s": "evaluated s",
    "step_s": "stepped s",
    "mpmath_s": "mpmath s",
    "flint_s": "flint s",
    "speedup": "speedup",
    "memory_mb": "MB",
    "max_error": "error, nats",
}


def stages(plan: Sequence[Stage], name: Callable[[Stage], str], progress: bool) -> Iterator[Stage]:
    """Go through `plan` under a progress bar that names the stage in hand."""
    with tqdm(total=len(plan), disable=not progress, bar_format="{desc}{bar} {n}/{total} [{elapsed}]") as bar:
        for stage in plan:
            bar.set_description(name(stage))
            yield stage
            bar.update()


def stamp(table: pd.DataFrame, device: torch.device, *shapes: tuple[int, int]) -> pd.DataFrame:
    """Add the columns that say where, when and on what data `table` was measured."""
    versions = [f"python {platform.python_version()}"]
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    others = " and ".join(f"{height}x{width}" for height, width in shapes if (height, width) != (SIDE, SIDE))
    return table.astype({name: "Int64" for name in ("images", "batch", "samples") if name in table}).assign(
        hardware=conditions(device),
        device=device.type,
        threads=torch.get_num_threads(),
        versions=", ".join(versions),
        date=datetime.now(UTC).date().isoformat(),
        source=load_dataset(DATASET).label + (f", cut or tiled for {others}" if others else ""),
    )


def render(table: pd.DataFrame) -> str:
    """Turn a benchmark's table into short text for a terminal.

    Args:
        table: What any function of `pcnum.bench` returns, or its CSV file as `read_results` reads it.
    Returns:
        The hardware and the versions, and then a block for each task and size.
    Example:
        >>> table = pcnum.bench.references(components=2, image_shape=(2, 2), images=[1], progress=False)
        >>> "References, C = 2, 4 variables" in pcnum.bench.render(table)
        True
    """
    first = table.iloc[0]
    lines = [f"{first['hardware']}; {first['date']}; {first['source']}", first["versions"]]
    if "gflop_s" in table:
        lines.append(f"Limits: {_number(first['bandwidth_gb_s'])} GB/s, {_number(first['gflop_s'])} GFLOP/s in float32")
    blocks = [name for name in ("task", "components", "sums", "circuit") if name in table]
    for _, part in table.groupby(blocks, sort=False):
        lines += ["", _title(part)]
        status = part.get("status", pd.Series("ok", part.index))
        if (status == "ok").any():
            lines.append(_body(part[status == "ok"]))
        if (status != "ok").any():
            absent = part[status != "ok"]
            lines += (absent["contestant"] + ": " + absent["status"]).unique().tolist()
    return "\n".join(lines)


def _title(part: pd.DataFrame) -> str:
    first = part.iloc[0]
    if "circuit" in part:
        return f"Time for 1,000 inputs of {first['circuit']}"
    if "sums" in part:
        task = f"Training step of batch {first['batch']:.0f}" if pd.notna(first.get("batch")) else "Time an image"
        return f"{task}, a RAT-SPN with {first['sums']} sums"
    task = first.get("task", "Seconds from launch" if "cache" in part else "References")
    names = {
        "step": "Adam step of batch {:.0f}",
        "evaluate": "Evaluation",
        "memory": "Peak memory in training, batch {:.0f}",
    }
    words = [names.get(task, task.capitalize()).format(first.get("batch")), f"C = {first['components']}"]
    shared = ["variables"] if task == "step" else ["variables", "images"]
    words += [f"{int(first[name]):,} {name}" for name in shared if name in part and part[name].nunique() == 1]
    title = ", ".join(words)
    if pd.notna(first.get("floor_ms")):
        title += f"; floor {_number(first['floor_ms'])} ms ({first['limit']})"
    return title


def _body(part: pd.DataFrame) -> str:
    part = part.dropna(axis="columns", how="all")
    hidden = [name for name in ("variables", "images") if name in part and part[name].nunique() == 1]
    if "vs_cirkit" in part and part["vs_cirkit"].equals(part["vs_best_cirkit"]):
        hidden.append("vs_best_cirkit")
    if "operation" in part:  # its rows differ in their units
        part = part.assign(operation=part["operation"] + " (" + part["unit"] + ")", unit="value")
    if "q1" in part:
        part = part.assign(spread=part["q1"].map(_number) + "-" + part["q3"].map(_number))
    shown = part[[name for name in HEADINGS if name in part and name not in hidden]].astype(object).map(_number)
    if "unit" in part:
        shown = shown.rename(columns={"value": part["unit"].iloc[0]})
    return shown.rename(columns=HEADINGS).to_string(index=False)


def _number(value: Any) -> str:
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"
