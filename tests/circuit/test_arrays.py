"""Users' arrays become NumPy's, and nothing is read through a mask."""

import numpy as np
import pytest
import torch
from circuits import MASKED

from pcnum.circuit.arrays import as_numpy, values_and_mask

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
VALUES, PRESENT = np.array([[1, 0, 1], [0, 1, 1]]), np.array([[True, False, True], [True, True, False]])


@pytest.mark.parametrize("kind", MASKED)
@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32])
def test_a_mask_is_kept_or_refused(kind, dtype):
    masked = MASKED[kind](VALUES.astype(dtype), PRESENT)
    values, present = values_and_mask(masked, "x")
    assert (values.dtype, values.tolist(), present.tolist()) == (dtype, (VALUES * PRESENT).tolist(), PRESENT.tolist())
    with pytest.raises(ValueError, match="y is a masked array with 2 of its 6 entries masked"):
        as_numpy(masked, "y")
    whole = as_numpy(MASKED[kind](VALUES, np.ones_like(PRESENT)), "y")
    assert type(whole) is np.ndarray and whole.tolist() == VALUES.tolist()


@pytest.mark.parametrize("transform", ["grad", "jacrev", "jacfwd", "hessian"])
def test_values_can_be_read_under_torch_func(transform):
    seen, outside = [], torch.tensor([3, 4])

    def function(x):
        seen.extend([as_numpy(2 * x, "x").tolist(), as_numpy(outside, "y").tolist()])
        return (x**3).sum()

    getattr(torch.func, transform)(function)(torch.tensor([1.0, 2.5]))
    assert seen == [[2, 5], [3, 4]]


def test_vmap_over_the_values_is_refused():
    def function(x):
        return x.sum() * as_numpy(x, "x").size

    for mapped in (function, torch.func.grad(function)):
        with pytest.raises(ValueError, match="vmap cannot map over x"):
            torch.func.vmap(mapped)(torch.ones(3, 2))
