"""Compile the kernels for sm_90 without a GPU, through Triton's own argument binding."""

from contextlib import contextmanager
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from pcnum.kernels.gpu.driver import GpuEvaluator, GpuStepper
from pcnum.kernels.step import Adam


class Hopper:
    """As much of a driver as compilation asks for."""

    def get_current_device(self):
        return "sm_90"

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


@contextmanager
def compiling():
    """Make each launch compile its kernel and run nothing. Yields {hash: (compiled kernel, its constants)}."""
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **constants):
        kernel = run(self, *arguments, grid=grid, warmup=True, **constants)
        compiled[kernel.hash] = kernel, constants

    with (
        mock.patch.object(triton.runtime.driver, "_active", Hopper()),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield compiled


def launch_everything(circuit, scheme, batch=3):
    codes = torch.zeros(batch, circuit.variables, dtype=torch.int32)
    GpuEvaluator(circuit, scheme).flows([(codes, torch.ones(batch, circuit.heads))])
    GpuStepper(circuit, scheme, Adam.start(circuit, 0.05)).step(codes)
