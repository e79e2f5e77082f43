"""The trace changes no result under `inference_mode`, where torch hands it operators that autograd takes apart."""

import pytest
import torch
from torch.nn import functional

import pcnum

CODE = {
    "batch norm": lambda x: functional.batch_norm(x, None, None, training=True),
    "views of a parameter": lambda x: x.narrow(0, 1, 2).chunk(2, 1)[0].exp(),
    "a conjugate": lambda x: torch.linalg.vecdot(torch.complex(x, x), torch.complex(x, 2 * x)).imag,
    "a cast": lambda x: (x / 7).half().to(torch.float32) @ x.T,
}


@pytest.mark.parametrize("name", CODE)
def test_the_trace_is_the_same_under_inference_mode_and_on_its_tensors(name):
    x = torch.linspace(-3, 4, 12).view(3, 4).requires_grad_()
    with torch.no_grad():
        expected = pcnum.trace(CODE[name], x)
    with torch.inference_mode():
        inside, made_inside = pcnum.trace(CODE[name], x), x.clone()
    for found in (inside, pcnum.trace(CODE[name], made_inside)):
        assert torch.equal(found.result, CODE[name](x))
        assert found.error == expected.error and list(found.table["operation"]) == list(expected.table["operation"])
