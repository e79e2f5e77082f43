"""How everything is measured: time by one loop in which cases take turns, and memory in a process of its own."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch

from pcnum.arithmetic.precision import strict
from pcnum.circuit.limits import whole_number
from pcnum.referee.timing import quartiles, race, timed

Row = dict[str, Any]


class Disagreement(ValueError):
    """A contestant computes another likelihood, so its time would mean nothing."""


@dataclass
class Case:
    """A call to time, and its row of the table. It is not run if the row has a `status` other than "ok"."""

    row: Row
    call: Callable[[], Any]
    check: Callable[[Any], object] = lambda first: None  # raises Disagreement if the first result is wrong
    columns: Callable[[Any], Row] = lambda last: {}  # what the last result adds to the row
    units: float = 1  # of work in a call, such as images. The time is given for one


def take_turns(
    device: torch.device, cases: Sequence[Case], repeats: int, *, calls: int = 1, warmup: int = 0
) -> list[Row]:
    """Check each case's first call, make `warmup` more, and then time `repeats` turns of `calls` calls each."""
    turns = [range(calls)] * whole_number("repeats", repeats)
    running = {number: case for number, case in enumerate(cases) if case.row.get("status", "ok") == "ok"}
    entries = {number: lambda _, call=case.call: call() for number, case in running.items()}
    rows = [dict(case.row) for case in cases]
    with strict(device):  # or TF32 would let a contestant compute in less than float32
        for number, case in running.items():
            rows[number]["first_call_s"], first = timed(device, case.call)
            case.check(first)
        if warmup:
            race(device, entries, [range(warmup)])
        seconds, last = race(device, entries, turns)
    for number, case in running.items():
        rows[number] |= quartiles([each / case.units for each in seconds[number]]) | case.columns(last[number])
    return rows


def call_fresh(
    device: torch.device, job: Callable[..., Any], *arguments: Any, env: Mapping[str, str] | None = None
) -> Any:
    """Call `job` in a new interpreter with as many threads. A process's peak memory remembers all its earlier work."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result"
        # Unlike pickle, it takes along a class that the new process cannot import, such as a notebook's.
        request = cloudpickle.dumps((torch.get_num_threads(), result, device, job, *arguments))
        process = subprocess.run(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            input=request,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(env or {})},
            capture_output=True,
        )
        if process.returncode:
            said = process.stderr.decode(errors="replace").strip()[-2000:] or "it may have run out of memory"
            raise ChildProcessError(f"the process for {arguments[0]} ended with status {process.returncode}: {said}")
        return pickle.loads(result.read_bytes())


def serve() -> None:
    threads, result, device, job, *arguments = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(threads)
    with strict(device):
        result.write_bytes(pickle.dumps(job(*arguments)))


def rise_in_memory(device: torch.device, call: Callable[[], Any]) -> Row:
    """How far a call takes a fresh process above the `baseline_mb` that it held before."""
    baseline = held_mb(device)
    call()
    return {"unit": "MB", "value": peak_mb(device) - baseline, "baseline_mb": baseline}


def held_mb(device: torch.device) -> float:
    """What torch has allocated on a GPU, or the resident set on a CPU."""
    return (torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss) / 1e6


def peak_mb(device: torch.device) -> float:
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    elif sys.platform == "linux":  # where getrusage would report the parent's peak, which survives fork and exec
        peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    elif sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    else:
        resource = import_module("resource")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6
