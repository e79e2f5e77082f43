"""A sweep never repeats or loses a finished job, however it is stopped."""

import os
import signal
import subprocess
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock

from pcnum.experiments import sweep as module
from pcnum.experiments.noflo.density import Density
from pcnum.experiments.noflo.samples import Samples
from pcnum.experiments.sweep import Job, Place, read_table, sweep, unfinished
from pcnum.training import loop


@dataclass(frozen=True)
class Draw(Job):
    table = "totals"

    seed: int
    label: str = "0012"

    def perform(self, place):
        with (place.work / "calls").open("a") as calls:
            calls.write(f"{self.seed}\n")
        if os.environ.get("KILL_AT") == str(self.seed):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.seed < 0:
            raise ValueError("no memory")
        values = np.random.default_rng(self.seed).random(50)
        return {"totals": pd.DataFrame({"total": [values.sum()]}), "values": pd.DataFrame({"value": values})}


JOBS = [Draw(seed) for seed in range(4)]


def assert_complete(results):
    expected = np.concatenate([np.random.default_rng(seed).random(50) for seed in range(4)])
    assert read_table(results, "values").sort_values("seed", kind="stable")["value"].tolist() == expected.tolist()
    totals = read_table(results, "totals")
    assert sorted(totals["seed"]) == [0, 1, 2, 3] and totals[["commit", "hardware"]].notna().all(axis=None)


def test_a_killed_sweep_goes_on_where_it_was(tmp_path):
    script = "import sys; from test_sweep import *; sweep(JOBS, sys.argv[1], Place(Path(sys.argv[1])))"
    environment = os.environ | {"KILL_AT": "2"}
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parent, env=environment)
    assert killed.returncode == -signal.SIGKILL and unfinished(JOBS, tmp_path) == JOBS[2:]
    assert sweep(JOBS * 2, tmp_path, Place(tmp_path)) == JOBS[2:]
    assert sweep(JOBS, tmp_path, Place(tmp_path)) == []
    assert (tmp_path / "calls").read_text().split() == ["0", "1", "2", "2", "3"]
    assert_complete(tmp_path)


def test_a_stop_between_two_tables_doubles_no_row(tmp_path, monkeypatch):
    write = module.write_results

    def stop_at_totals(table, path):
        if path.stem == "totals":
            raise KeyboardInterrupt
        write(table, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "write_results", stop_at_totals)
        sweep(JOBS, tmp_path, Place(tmp_path))
    assert len(read_table(tmp_path, "values")) == 50
    assert sweep(JOBS, tmp_path, Place(tmp_path)) == JOBS
    assert_complete(tmp_path)


def test_a_job_that_another_process_has_in_hand_is_passed_over(tmp_path):
    with FileLock(tmp_path / "locks" / JOBS[1].name):
        assert sweep(JOBS, tmp_path, Place(tmp_path)) == [JOBS[0], *JOBS[2:]]
    assert sweep(JOBS, tmp_path, Place(tmp_path)) == [JOBS[1]]
    assert_complete(tmp_path)


def test_a_job_that_fails_is_named_and_stops_no_other(tmp_path):
    with pytest.raises(ValueError, match="4 jobs are recorded, and 1 failed:\ntotals--1-0012: no memory"):
        sweep([Draw(-1), *JOBS], tmp_path, Place(tmp_path))
    assert_complete(tmp_path)


def test_a_kept_circuit_keeps_the_commit_that_trained_it(tmp_path, monkeypatch):
    job = Density("fashion-mnist-sample", components=2, max_epochs=1, pixels="2x2", categories=4)
    for commit in ("old", "new"):
        monkeypatch.setattr(module, "commit", commit.__str__)
        sweep([job], tmp_path / commit, Place(tmp_path, progress=False))
    assert read_table(tmp_path / "new", "density")["commit"].tolist() == ["old"]


def test_a_damaged_table_is_named_and_left_alone(tmp_path):
    (tmp_path / "totals.csv").write_text("my notes\n")
    with pytest.raises(ValueError, match="totals.csv is not a table of results"):
        sweep(JOBS, tmp_path, Place(tmp_path))
    assert (tmp_path / "totals.csv").read_text() == "my notes\n"


def test_a_run_that_is_stopped_resumes_from_its_epoch_and_is_trained_once(tmp_path, monkeypatch):
    job = Density("fashion-mnist-sample", components=2, max_epochs=3, pixels="2x2", categories=4)
    sweep([job], tmp_path / "whole", Place(tmp_path / "whole", progress=False))
    epochs, finish = [], loop.Run.finish_epoch

    def count_and_stop_once(run, row):
        epochs.append(row["epoch"])
        if len(epochs) == 2:
            raise KeyboardInterrupt
        finish(run, row)

    monkeypatch.setattr(loop.Run, "finish_epoch", count_and_stop_once)
    with pytest.raises(KeyboardInterrupt):
        sweep([job], tmp_path, Place(tmp_path, progress=False))
    sweep([job, Samples(**job.settings)], tmp_path, Place(tmp_path, progress=False))
    assert epochs == [1, 2, 2, 3]
    for name in ("density", "curves"):
        resumed, whole = (read_table(folder, name) for folder in (tmp_path, tmp_path / "whole"))
        pd.testing.assert_frame_equal(*(t.drop(columns="seconds", errors="ignore") for t in (resumed, whole)))


FAULTS = {
    "OutOfMemoryError": lambda: torch.OutOfMemoryError("CUDA out of memory"),
    "MemoryError": MemoryError,
    "RuntimeError": lambda: torch.empty(2**60),  # which the CPU's allocator raises itself
    "KeyError": lambda: KeyError("a bug"),
}
HELD = weakref.WeakSet()


@dataclass(frozen=True)
class Faulty(Job):
    table = "totals"

    fault: str

    def perform(self, place):
        assert not HELD, "an earlier job's memory is still held"
        module = torch.nn.Linear(1, 1)
        module.cycle = [module]
        HELD.add(module)
        raise FAULTS[self.fault]()


def test_any_error_of_a_job_is_named_and_its_memory_freed(tmp_path):
    with pytest.raises(module.JobsFailed, match="4 jobs are recorded, and 4 failed") as caught:
        sweep([*map(Faulty, FAULTS), *JOBS], tmp_path, Place(tmp_path))
    assert all(f"totals-{name}: {name}: " in str(caught.value) for name in FAULTS) and not HELD
    assert_complete(tmp_path)
