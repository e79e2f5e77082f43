"""What the user sees: progress, where a table comes from, and the table as text."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from typing import Any, TypeVar

import pandas as pd
import torch
from tqdm import tqdm

from pcnum.referee.timing import conditions

Stage = TypeVar("Stage")
LIBRARIES = ("pcnum", "torch", "numpy", "numba", "triton", "libcirkit", "mpmath", "python-flint", "klaycircuits")
SHOWN = """operation cache grown variables images contestant scheme value quartiles growth expected vs_cirkit
    vs_best_cirkit vs_plain over_power_of_two over_noflo worst_over_noflo over_call over_floor compile_s first_call_s
    baseline_mb import_s evaluation_s step_s mpmath_s flint_s speedup double_double_s probe_s memory_mb
    max_error""".split()
HEADINGS = {"over_power_of_two": "/ PowerOfTwo", "over_noflo": "/ NoFlo", "over_floor": "/ floor"}
TITLES = {
    "step": "Adam step of batch {batch:.0f}",
    "evaluate": "Evaluation",
    "memory": "Peak memory in training, batch {batch:.0f}",
    "posterior": "Time an image",
    "sparse": "Time for 1,000 inputs of {circuit}",
    "startup": "Seconds from launch",
}
# A table without the column `task` holds one task, which the first of these columns that it has gives away.
TASKS = {"circuit": "sparse", "cache": "startup", "digits": "references", "batch": "step", "sums": "posterior"}


def stages(plan: Sequence[Stage], name: str, progress: bool) -> Iterator[Stage]:
    """Go through `plan` under a progress bar. `name` is a format for the stage in hand."""
    if not plan:
        raise ValueError("there is nothing to measure: give at least one size")
    with tqdm(plan, disable=not progress, bar_format="{desc}{bar} {n}/{total} [{elapsed}]") as bar:
        for stage in bar:
            bar.set_description(name.format(stage))
            yield stage


def stamp(table: pd.DataFrame, device: torch.device, source: str) -> pd.DataFrame:
    """Add the columns that say where, when and on what data `table` was measured."""
    versions = [f"python {platform.python_version()}"]
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return table.astype({name: "Int64" for name in ("images", "batch", "samples") if name in table}).assign(
        hardware=conditions(device),
        device=device.type,
        threads=torch.get_num_threads(),
        versions=", ".join(versions),
        date=datetime.now(UTC).date().isoformat(),
        source=source,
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
    if "task" not in table:
        table = table.assign(task=next(task for column, task in TASKS.items() if column in table))
    for _, part in table.groupby(list(table.filter(["task", "components", "sums", "circuit"])), sort=False):
        ran = part.get("status", pd.Series("ok", part.index)) == "ok"
        shared = [name for name in ("variables", "images") if name in part and part[name].nunique() == 1]
        lines += ["", _title(part.iloc[0].dropna(), shared)]
        if ran.any():
            lines.append(_body(part[ran].drop(columns=shared).dropna(axis="columns", how="all")))
        lines += dict.fromkeys(f"{row.contestant}: {row.status}" for row in part[~ran].itertuples())
    return "\n".join(lines)


def _title(row: pd.Series, shared: list[str]) -> str:
    words = [TITLES.get(row["task"], row["task"].capitalize()).format_map(row)]
    if "components" in row:
        words.append(f"C = {row['components']}")
    if "sums" in row:
        words.append(f"a RAT-SPN with {row['sums']} sums")
    words += [f"{row[name]:,.0f} {name}" for name in shared if name in row]
    floor = f"; floor {_number(row['floor_ms'])} ms ({row['limit']})" if "floor_ms" in row else ""
    return ", ".join(words) + floor


def _body(part: pd.DataFrame) -> str:
    if "vs_cirkit" in part and part["vs_cirkit"].equals(part["vs_best_cirkit"]):
        part = part.drop(columns="vs_best_cirkit")
    if "operation" in part:  # its rows differ in their units
        part = part.assign(operation=part["operation"] + " (" + part["unit"] + ")", unit="value")
    if "q1" in part:
        part = part.assign(quartiles=part["q1"].map(_number) + "-" + part["q3"].map(_number))
    headings = HEADINGS | {"value": part["unit"].iloc[0]} if "unit" in part else HEADINGS
    return part.filter(SHOWN).astype(object).map(_number).rename(columns=headings).to_string(index=False)


def _number(value: Any) -> str:
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"
