"""The kernels' own tests, on CPU tensors in Triton's interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_kernels_in_the_interpreter():
    here = Path(__file__).parent
    command = [sys.executable, here / "gpu_interpret.py", here / "test_gpu_kernels.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout, result.stdout
