"""A pytest plugin that gives torch two pretend CUDA devices. `pytest --pretend-cuda` runs the CUDA tests on them.

Every tensor stays in the CPU's memory, and a tag on its storage says on which device it is meant to be. Two of torch's
modes keep the tags. `Functions` sees calls from Python, such as `.to("cuda")`, and `Operators` sees every operator,
those of the backward pass included. Together they do what CUDA does in these respects:

- An operator on mixed devices, `.numpy()`, a generator of another device and a CPU tensor given to Triton all raise.
- An atomic sum adds its terms in another order each time.
- Memory is counted, and runs out.
- A graph records its work without doing it, refuses to wait for the device, and is replayed on the same tensors.

Triton's kernels run in its interpreter. All arithmetic is the CPU's: see docs/limits.md for what that cannot show.
"""

import os
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from kernels.gpu_interpret import speed_up
from torch import Tensor
from torch._ops import HigherOrderOperator, _compute_keyset
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
CPU = torch.device("cpu")
UNKNOWN = None  # the device of a tensor that a backward formula makes in C++, out of sight. It goes with any other.
CAPACITY = 8 * 10**9  # bytes on each device


@dataclass
class State:
    current: int = 0  # the index that "cuda" stands for
    new_tensors: torch.device | None = CPU  # the device of a result that is made from no tensor
    requested: torch.device | None = None  # the device that the running call has asked for, which overrides all
    graph: "Graph | None" = None  # the graph that is being captured


state = State()
allocated, peak = Counter(), Counter()  # bytes, by device
shuffler = np.random.default_rng(0)


@contextmanager
def changed_state(**values):
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


# Where a tensor is


class Tag:
    """A storage's device. It lives as long as the storage, and counts its memory for that time."""

    def __init__(self, device, size):
        self.device, self.size = device, size
        allocated[device] += size
        if on_gpu(device) and allocated[device] > CAPACITY:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes")
        peak[device] = max(peak[device], allocated[device])

    def __del__(self):
        allocated[self.device] -= self.size


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def device_of(tensor):
    tag = getattr(storage_of(tensor), "tag", None)
    return CPU if tag is None else tag.device


def put_on(device, tensor):
    storage = storage_of(tensor)
    if device_of(tensor) != device:
        storage.tag = Tag(device, storage.nbytes())
    return tensor


def on_gpu(device):
    return device is not UNKNOWN and device.type == "cuda"


def resolve(device="cuda"):
    """The device that a name, an index or None stands for."""
    if device is None:
        device = "cuda"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", state.current) if device == torch.device("cuda") else device


def tensors_in(*items):
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list)):
            found += tensors_in(*item)
    return found


def copy_to(device, tensor):
    if state.graph:
        raise RuntimeError("a copy between devices during graph capture")
    with changed_state(requested=device):
        return put_on(device, tensor.clone())


class Transfer(torch.autograd.Function):
    """A copy to another device, whose gradient comes back."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor, device):
        return copy_to(device, tensor)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.source = device_of(inputs[0])

    @staticmethod
    def backward(ctx, gradient):
        return Transfer.apply(gradient, ctx.source), None


def move(tensor, device):
    if device is UNKNOWN or device_of(tensor) in (device, UNKNOWN):
        return tensor
    return Transfer.apply(tensor, device) if tensor.requires_grad else copy_to(device, tensor)


# Operators

UNTAGGED = {aten.set_, aten.lift_fresh, aten._has_compatible_shallow_copy_type}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.is_nonzero, aten.masked_select}
INDEX_SUMS = {aten.index_add, aten.index_add_}
SCATTER_SUMS = {aten.scatter_add, aten.scatter_add_, aten.scatter_reduce, aten.scatter_reduce_}


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which saves importing it

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return run_operator(operator, args, kwargs or {})


def run_operator(operator, args, kwargs):
    family = operator.overloadpacket
    if family in UNTAGGED:
        return operator(*args, **kwargs)
    tensors = tensors_in(*args, *kwargs.values())
    device = device_of_result(operator, args, tensors)
    capturing = state.graph is not None and device != CPU
    if on_gpu(device):
        args = shuffle_atomic_sum(family, args)
        if family is aten._fused_adam_:
            check_fused_layouts(*args[:4])
        if capturing and family in WAITING:
            raise RuntimeError(f"{operator} waits for the device during graph capture")
    if capturing and operator._schema.is_mutable:
        state.graph.steps.append(lambda: operator(*args, **kwargs))
        return kwargs.get("out", args[0])

    result = operator(*args, **kwargs)
    given = {storage_of(tensor)._cdata for tensor in tensors}
    new = []
    for tensor in tensors_in(result):
        if storage_of(tensor)._cdata not in given:
            new.append(put_on(device, tensor))
        elif device_of(tensor) is UNKNOWN:
            put_on(device, tensor)
    if capturing and new:
        state.graph.steps.append(lambda: torch._foreach_copy_(new, tensors_in(operator(*args, **kwargs))))
    return result


def device_of_result(operator, args, tensors):
    """The one device of an operator's tensors, with the exceptions that CUDA makes."""
    if operator.overloadpacket is aten.copy_:  # it may read from anywhere
        tensors = tensors[:1]
    elif operator.overloadpacket in INDEXING:  # CPU indices may index a CUDA tensor, but not the reverse
        indices = {id(index) for index in args[1]}
        tensors = [tensor for tensor in tensors if id(tensor) not in indices or device_of(tensor) != CPU]
    devices = {device_of(tensor) for tensor in tensors} - {UNKNOWN}
    if len(devices) > 1 and all(tensor.ndim == 0 for tensor in tensors if device_of(tensor) == CPU):
        if operator._schema.is_mutable and device_of(tensors[0]) == CPU:
            raise RuntimeError(f"{operator} writes a CUDA result into a CPU tensor")
        devices.discard(CPU)  # a single number may come from the CPU
    if len(devices) > 1:
        found = sorted(map(str, devices))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found {found}")
    if state.requested:
        return state.requested
    if devices:
        return devices.pop()
    return UNKNOWN if tensors else state.new_tensors


def shuffle_atomic_sum(family, args):
    """The same arguments, with the terms in a random order if CUDA adds them atomically."""
    if family not in INDEX_SUMS | SCATTER_SUMS or torch.are_deterministic_algorithms_enabled():
        return args
    total, dim, index, terms, *rest = args
    if index.ndim == 0:
        return args
    index_dim = 0 if family in INDEX_SUMS else dim
    order = torch.from_numpy(shuffler.permutation(index.shape[index_dim]))
    return total, dim, index.index_select(index_dim, order), terms.index_select(dim, order), *rest


def check_fused_layouts(*lists):
    """CUDA's fused Adam checks this, and the CPU's does not."""
    for tensors in zip(*lists, strict=True):
        strides = {tuple(step for step, size in zip(t.stride(), t.shape, strict=True) if size > 1) for t in tensors}
        if len(strides) > 1 or len({tensor.dtype for tensor in tensors}) > 1:
            raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")


# Functions


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if isinstance(function, HigherOrderOperator):  # by which torch.func calls an autograd.Function
            keys = _compute_keyset(args, kwargs, function.non_fallthrough_keys)
            with self:  # torch has switched this mode off, and the Python code below needs it
                return function.dispatch(keys.highestPriorityTypeId(), *args, **kwargs)
        if name == "__get__":
            return read_attribute(function, *args)
        if name in ("__set__", "_parse_to", "device"):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and on_gpu(device_of(args[0])) and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name == "__deepcopy__":
            with _disable_current_modes():
                return put_on(device_of(args[0]), function(*args, **kwargs))
        if name == "cpu":
            return move(args[0], CPU)
        if name == "cuda":
            return move(args[0], resolve(args[1] if len(args) > 1 else kwargs.get("device")))
        if name == "to":
            return convert(function, *args, **kwargs)
        return call(function, name, args, kwargs)


def read_attribute(getter, tensor):
    attribute = getattr(getter.__self__, "__name__", "")
    if attribute not in ("device", "is_cuda", "is_cpu") or not on_gpu(device_of(tensor)):
        return getter(tensor)
    return {"device": device_of(tensor), "is_cuda": True, "is_cpu": False}[attribute]


def convert(to, tensor, *args, device=None, **kwargs):
    """`Tensor.to`, whose first argument may be a tensor, a device or a dtype."""
    if args and isinstance(args[0], Tensor):
        device, args = device_of(args[0]), (args[0].dtype, *args[1:])
    elif args and not isinstance(args[0], torch.dtype):
        device, args = args[0], (CPU, *args[1:])
    if device is not None:
        tensor = move(tensor, resolve(device))
    return to(tensor, *args, **kwargs) if args or kwargs else tensor


def call(function, name, args, kwargs):
    """Run any other function on the CPU, and tell the operators below it where its results belong."""
    requested = kwargs.get("device")
    if requested is None and function in _device_constructors():
        requested = default_device()
    if requested is None:
        device = next(filter(on_gpu, map(device_of, tensors_in(*args, *kwargs.values()))), CPU)
    else:
        device = requested = resolve(requested)
        kwargs["device"] = CPU
    generator = kwargs.get("generator")
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(f"Expected a '{device.type}' device type for generator but found '{generator.device}'")
    if name in ("tensor", "as_tensor", "new_tensor", "asarray"):  # these may share the memory of an array
        requires_grad = kwargs.pop("requires_grad", False)
        result = move(function(*args, **kwargs), device)
        return result.requires_grad_() if requires_grad else result
    with changed_state(new_tensors=device, requested=requested):
        return function(*args, **kwargs)


def default_device():
    """What `torch.set_default_device` or `with torch.device(...)` has chosen, or None."""
    contexts = [mode for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
    return contexts[-1].device if contexts else None


# The rest of torch.cuda, and Triton


class Generator(torch.Generator):
    device = CPU

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = resolve(device)


class Graph:
    def __init__(self):
        self.steps = []

    def replay(self):
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
            for step in self.steps:
                step()


def reset_peak(device=None):
    peak[resolve(device)] = allocated[resolve(device)]


CUDA_MODULE = {
    "is_available": lambda: True,
    "device_count": lambda: 2,
    "current_device": lambda: state.current,
    "device": lambda device: changed_state(current=resolve(device).index),
    "get_device_name": lambda device=None: "Pretend GPU",
    "is_bf16_supported": lambda including_emulation=True: True,
    "get_rng_state_all": lambda: [],
    "mem_get_info": lambda device=None: (CAPACITY - allocated[resolve(device)], CAPACITY),
    "memory_allocated": lambda device=None: allocated[resolve(device)],
    "memory_reserved": lambda device=None: allocated[resolve(device)],
    "max_memory_allocated": lambda device=None: peak[resolve(device)],
    "reset_peak_memory_stats": reset_peak,
    "empty_cache": lambda: None,
    "synchronize": lambda device=None: None,
    "_lazy_init": lambda: None,
    "Stream": lambda: None,
    "CUDAGraph": Graph,
    "graph": lambda graph, **options: changed_state(graph=graph),
    "is_current_stream_capturing": lambda: state.graph is not None,
}


def patch_torch(patch):
    for name, replacement in CUDA_MODULE.items():
        patch.setattr(torch.cuda, name, replacement)
    patch.setattr(torch, "Generator", Generator)
    real_backward = torch.autograd._engine_run_backward

    def run_backward(*args, **kwargs):
        # This is called from within `Functions`, where torch has switched that mode off.
        with Functions(), changed_state(new_tensors=UNKNOWN), torch.autograd.set_multithreading_enabled(False):
            return real_backward(*args, **kwargs)

    patch.setattr(torch.autograd, "_engine_run_backward", run_backward)


def patch_triton(patch):
    from triton.runtime import interpreter

    from pcnum.kernels.gpu import selfcheck

    speed_up(interpreter)
    real_launch = interpreter.GridExecutor.__call__

    def interpret(executor, args, kwargs):
        # log 0 is meant, and so is whatever happens in a tile's padding.
        with torch._C.DisableTorchFunction(), _disable_current_modes(), np.errstate(all="ignore"):
            real_launch(executor, *args, **kwargs)

    def launch(executor, *args, **kwargs):
        if {device_of(tensor) for tensor in tensors_in(args)} != {resolve("cuda")}:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        if state.graph:
            state.graph.steps.append(lambda: interpret(executor, args, kwargs))
        else:
            interpret(executor, args, kwargs)

    patch.setattr(interpreter.GridExecutor, "__call__", launch)
    # The whole self-check takes the interpreter most of a minute, so only its own tests run it.
    patch.setattr(selfcheck, "_verdicts", {torch.device("cuda", index): None for index in range(2)})


# pytest's hooks


def pytest_configure():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported


def pytest_collection_modifyitems(config, items):
    """Keep the CUDA tests that a pretend GPU can run."""
    kept = [item for item in items if item.get_closest_marker("cuda") and not item.get_closest_marker("real_gpu")]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.fixture(scope="session", autouse=True)
def pretend_devices():
    with pytest.MonkeyPatch.context() as patch:
        patch_torch(patch)
        patch_triton(patch)
        with Operators(), Functions():
            yield
