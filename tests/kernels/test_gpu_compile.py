"""Every kernel compiles for sm_90, to instructions that keep IEEE float32. No GPU is needed."""

import re

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton
from gpu_compile import compiling, launch_everything

import pcnum
from pcnum.circuit.hardware import say_compiling
from pcnum.kernels.gpu import backward, forward, update
from pcnum.kernels.gpu.driver import GpuStepper
from pcnum.kernels.gpu.selfcheck import SCHEMES
from pcnum.kernels.step import Adam


@pytest.fixture(scope="module")
def kernels():
    """Every scheme at C = 256, and a root with sizes that fill no tile. Each is (compiled kernel, its constants)."""
    odd = pcnum.Circuit.random(pcnum.Tree(1, (np.array([[0]]),)), 7, 3)
    square = pcnum.Circuit.from_arrays(np.full((1, 256, 256), 1 / 256), [([[0]], np.full((1, 256, 256), 1 / 256))])
    with compiling() as compiled:
        for scheme in SCHEMES:
            launch_everything(square.float(), scheme)
        launch_everything(odd, pcnum.PowerOfTwo())
    return list(compiled.values())


def test_every_kernel_compiles(kernels):
    written = {name for module in (forward, backward, update) for name in vars(module) if name.endswith("_kernel")}
    assert {kernel.name for kernel, _ in kernels} == written
    for kernel, _ in kernels:
        assert kernel.asm["cubin"] and ".target sm_90" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 48 * 1024  # what every CUDA device offers


def test_no_instruction_is_approximate_flushing_or_atomic(kernels):
    for kernel, _ in kernels:
        ptx = kernel.asm["ptx"]
        instructions = re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z][\w.:]*)\s", ptx, re.MULTILINE)
        suspect = [name for name in instructions if re.search(r"ftz|approx|\.full|tf32|f16|mma|^atom|^red\.", name)]
        # libdevice's exp calls ex2 on a reduced argument, which one fma.rm splits off, and then scales the result.
        assert suspect == ["ex2.approx.ftz.f32"] * instructions.count("fma.rm.f32"), kernel.name
        # Without its rounding mode, ptxas may fuse a product and a sum.
        assert not {"add.f32", "sub.f32", "mul.f32"} & set(instructions), kernel.name
        assert any(name.startswith("st.global") for name in instructions)


def test_offsets_are_multiplied_in_64_bits(kernels):
    for kernel, _ in kernels:
        products = re.findall(r"arith\.muli .*", kernel.asm["ttir"])
        assert products and all("i64" in line for line in products), kernel.name


def test_the_compiler_keeps_the_parts_of_a_compensated_sum_apart(kernels):
    """In a narrow layer the loop is gone, and Triton would chain the three dots through their accumulators."""
    (code,) = (k.asm["ttgir"] for k, constants in kernels if constants.get("COMPENSATED") and constants["INPUTS"] == 7)
    accumulators = re.findall(r"tt\.dot \S+ \S+ (%\w+)", code)
    assert len(accumulators) == 3
    assert all(re.search(rf"{name} = arith.constant dense<0.0", code) for name in accumulators)


def test_barriers_stand_between_the_stages(kernels):
    """A stage reads what other threads stored in the one before, so no load may move above a barrier."""
    stages = {"layer_kernel": "L+S+BL+SBL+(SL*)+", "flow_kernel": "L+S+BL+S"}
    letters = {"tt.load": "L", "async_copy_global_to_local": "L", "tt.store": "S", "barrier": "B"}
    for kernel, _ in kernels:
        if kernel.name in stages:
            found = re.findall("|".join(letters), re.sub(r"loc\(.*", "", kernel.asm["ttgir"]))
            assert re.fullmatch(stages[kernel.name], "".join(map(letters.get, found)))


def test_the_captured_step_never_reads_the_device(monkeypatch):
    """Meta tensors have no values, so anything that would wait for one raises, as it would inside a capture."""
    launched = []
    for module in (forward, backward, update):
        monkeypatch.setattr(module, "launch", lambda kernel, *_, **__: launched.append(kernel.__name__))
    circuit = pcnum.Circuit.random(pcnum.Tree(1, (np.array([[0]]),)), 7, 3).to("meta")
    for scheme in SCHEMES:
        launched.clear()
        steps = GpuStepper(circuit, scheme, Adam.start(circuit, 0.05))
        steps._first_step(torch.zeros(3, 1, dtype=torch.int32), steps._state())
        order = ["softmax", "softmax", "gather", "layer", "flow", "adam", "adam"]
        assert launched == [f"{name}_kernel" for name in order]


def test_a_process_says_that_it_compiles_unless_the_cache_serves(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("PCNUM_COMPILE_QUIETLY", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for expected in ("pcnum: compiling the GPU kernels, which can take a minute.\n", ""):
        say_compiling.cache_clear()
        monkeypatch.setattr(update, "softmax_kernel", triton.jit(update.softmax_kernel.fn))  # as in a new process
        with compiling() as compiled:
            update.normalise(torch.zeros(1, 2, 2), torch.zeros(1, 2, 2), None)
        assert compiled and capsys.readouterr() == ("", expected)
