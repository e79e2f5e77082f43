"""Settings for the whole suite: repeatable Hypothesis runs, no display, and CUDA tests only where they can run."""

import atexit
import gc
import os

import matplotlib
import pytest
import torch
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
os.environ["PCNUM_COMPILE_QUIETLY"] = "1"  # or what a test prints would depend on the state of a cache
gc.set_threshold(20_000)  # tests make many small objects, and few cycles

settings.register_profile(
    "pcnum", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("pcnum")


def pytest_addoption(parser):
    parser.addoption("--pretend-cuda", action="store_true", help="run only the CUDA tests, on a pretend GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu(reason): a CUDA test that a pretend GPU cannot afford or show")
    if config.getoption("--pretend-cuda"):
        config.pluginmanager.import_plugin("pretend_cuda")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would search the libraries and all the tests, for half a second
    atexit.register(gc.unfreeze)  # or Triton would report its objects as leaked


def pytest_collection_modifyitems(config, items):
    if torch.cuda.is_available() or config.getoption("--pretend-cuda"):
        return
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and torch finds none"))
