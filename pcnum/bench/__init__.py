"""Benchmarks. Each returns a table that names the hardware, the versions, the date and the data. `render` prints it.

Contestants that can be checked are first held against the truth, since a wrong answer's time means nothing. After a
warm-up they take turns. A time is a median in `value`, with the quartiles `q1` and `q3`, and the first call, which
may compile, is kept apart in `first_call_s`. Memory is measured in a fresh process. Run them on an idle machine, and
compare only the figures of one run: a shared machine's speed drifts by up to half between runs.

Throughout, `repeats` is the number of timed turns for each contestant, `device` is "cpu" or "cuda", and `progress`
says whether to show a progress bar.
"""

from pcnum.bench.compare import benchmark, scaling, startup
from pcnum.bench.features import (
    classifier_step,
    depth_scaling,
    dropout_speed,
    epoch_cost,
    references,
    sparse_speed,
    trace_cost,
)
from pcnum.bench.report import render
from pcnum.bench.turns import Disagreement
from pcnum.bench.workload import Rates, measure_rates

__all__ = [
    "Disagreement",
    "Rates",
    "benchmark",
    "classifier_step",
    "depth_scaling",
    "dropout_speed",
    "epoch_cost",
    "measure_rates",
    "references",
    "render",
    "scaling",
    "sparse_speed",
    "startup",
    "trace_cost",
]
