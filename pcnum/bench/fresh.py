"""Measurements that need a process of their own."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import psutil
import torch

from pcnum.arithmetic.precision import strict
from pcnum.bench.contestants import Contestant, Theirs


def run_fresh(
    job: Callable[..., dict[str, float]], contestant: Contestant, *arguments: Any, env: Mapping[str, str] | None = None
) -> dict[str, float]:
    """Call one of the jobs below in a new interpreter, with as many threads, on an unbuilt copy of `contestant`."""
    return call_fresh(contestant.work.device, job, replace(contestant), *arguments, env=env)


def call_fresh(
    device: torch.device, job: Callable[..., Any], *arguments: Any, env: Mapping[str, str] | None = None
) -> Any:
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


def training_memory(contestant: Contestant, batch_size: int) -> dict[str, float]:
    """The process's peak over three steps and a validation, and what it held after its imports."""
    device, x = contestant.work.device, contestant.work.images(6 * batch_size)
    if isinstance(contestant, Theirs):
        import_module("cirkit.pipeline")
    contestant.obstacle()  # which imports the kernels
    baseline = _held(device)
    contestant.build()
    contestant.train(x, batch_size)
    return {"value": _peak(device) / 1e6, "baseline_mb": baseline / 1e6}


def evaluation_memory(contestant: Contestant, images: int) -> dict[str, float]:
    """How far evaluation takes the process above what it held with the kernels, the circuit and the images loaded."""
    work = contestant.work
    x, tiny = work.images(images), replace(contestant, work=replace(work, shape=(1, 2)))
    tiny.build()
    tiny.evaluate(x[:1].reshape(1, -1)[:, :2])
    contestant.build()
    return rise_in_memory(work.device, lambda: contestant.evaluate(x))


def rise_in_memory(device: torch.device, call: Callable[[], Any]) -> dict[str, float]:
    baseline = _held(device)
    call()
    return {"value": (_peak(device) - baseline) / 1e6, "baseline_mb": baseline / 1e6}


def first_results(contestant: Contestant, batch_size: int, launched: float) -> dict[str, float]:
    """Seconds from the launch until the imports, then the first evaluation, then the first step are done."""
    imported = time.time()
    x = contestant.work.images(batch_size)
    contestant.build()
    contestant.evaluate(x).cpu()
    evaluated = time.time()
    with torch.no_grad():
        contestant.stepper(x)(np.arange(batch_size))
    if contestant.work.device.type == "cuda":
        torch.cuda.synchronize(contestant.work.device)
    return {"import_s": imported - launched, "evaluation_s": evaluated - launched, "step_s": time.time() - launched}


def _held(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # where getrusage would report the parent's peak, which survives fork and exec
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    resource = import_module("resource")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
