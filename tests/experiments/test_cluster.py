"""A sweep on a local Dask cluster gives the serial run's tables, though a worker is killed."""

import os
import signal
import time
from dataclasses import dataclass
from unittest import mock

import pandas as pd
import pytest
from test_sweep import Draw

from pcnum.experiments.cluster import sweep_on_cluster
from pcnum.experiments.noflo.density import Density
from pcnum.experiments.sweep import JobsFailed, Place, read_table, sweep
from pcnum.training import loop

distributed = pytest.importorskip("distributed")


@dataclass(frozen=True)
class Doomed(Density):
    """Kills its process once, after its first epoch is saved, if the work folder holds the file `kill`."""

    def perform(self, place):
        finish = loop.Run.finish_epoch

        def finish_or_die(run, row):
            with (place.work / "epochs").open("a") as log:
                log.write(f"{row['epoch']} ")
            if row["epoch"] == 2 and (place.work / "kill").exists():
                (place.work / "kill").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            finish(run, row)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loop.Run, "finish_epoch", finish_or_die)
            return super().perform(place)


@dataclass(frozen=True)
class Alone(Draw):
    def perform(self, place):
        (busy := place.work / f"busy-{os.getpid()}").touch(exist_ok=False)
        time.sleep(0.2 if self.seed == 0 else 0.02)  # so that later jobs overtake the first
        busy.unlink()
        return super().perform(place)


@mock.patch.dict(os.environ)  # Dask leaves its workers' settings in this process too
def test_a_killed_worker_loses_and_doubles_nothing(tmp_path):
    doomed = Doomed("fashion-mnist-sample", components=2, max_epochs=3, pixels="2x2", categories=4)
    jobs, serial, spread = [doomed, *map(Alone, range(8))], tmp_path / "serial", tmp_path / "spread"
    for folder in (serial, spread):
        folder.mkdir()
    (spread / "kill").touch()
    sweep(jobs, serial, Place(serial, progress=False))
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster:
        arguments = spread, Place(spread, progress=False), cluster.scheduler_address
        with pytest.raises(JobsFailed, match="9 jobs are recorded, and 1 failed:\n.*no memory"):
            sweep_on_cluster([*jobs, Draw(-1)], *arguments)
        assert sweep_on_cluster(jobs, *arguments) == []
    assert (spread / "epochs").read_text().split() == ["1", "2", "2", "3"]
    for name in ("density", "curves", "totals", "values"):
        here, there = (read_table(folder, name).drop(columns="seconds", errors="ignore") for folder in (serial, spread))
        assert there.pop("hardware").str.contains(r" 1 thread,.* MALLOC_TRIM_THRESHOLD_=\d").all()
        pd.testing.assert_frame_equal(here.drop(columns="hardware"), there, check_exact=True)
