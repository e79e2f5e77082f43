"""The name of the hardware, for tables of measurements."""

import torch

from pcnum.circuit.circuit import resolve_device


def describe(device: str | torch.device = "cpu") -> str:
    """Name the hardware, for a table of measurements.

    Args:
        device: "cpu" or "cuda".
    Returns:
        The GPU's name, or the CPU's model with the number of threads that torch uses.
    Example:
        >>> pcnum.describe("cpu")
        '... thread...'
    """
    target = resolve_device(device, torch.device("cpu"))
    if target.type == "cuda":
        return torch.cuda.get_device_name(target)
    cpu, threads = torch.cpu.get_capabilities(), torch.get_num_threads()
    name = cpu.get("cpu_name") or cpu["architecture"]
    return f"{name}, 1 thread" if threads == 1 else f"{name}, {threads} threads"
