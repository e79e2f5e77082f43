"""Benchmarks. Each returns a tidy table that names the hardware, the versions, the date and the data."""

from pcnum.bench.classifier import classifier_step
from pcnum.bench.compare import benchmark
from pcnum.bench.contestants import Disagreement
from pcnum.bench.depth import depth_scaling
from pcnum.bench.dropout import dropout_speed
from pcnum.bench.epochs import epoch_cost
from pcnum.bench.first_calls import references, startup
from pcnum.bench.growth import scaling
from pcnum.bench.machine import Rates, measure_rates
from pcnum.bench.report import render
from pcnum.bench.sparse import sparse_speed
from pcnum.bench.tracing import trace_cost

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
