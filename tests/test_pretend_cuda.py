"""The pretend GPU keeps CUDA's rules. A real GPU runs these too, which checks that they are its rules."""

import pytest
import torch

pytestmark = pytest.mark.cuda


def test_devices_do_not_mix_except_for_numbers_and_indices():
    here, there = torch.ones(3), torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        here + there
    with pytest.raises(RuntimeError, match="device"):
        here[there.long()]
    with pytest.raises(TypeError, match="numpy"):
        there.exp().numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device="cuda", generator=torch.Generator())
    assert (there * here.sum()).is_cuda and there[here.long()].is_cuda and there.cpu().is_cpu


def test_a_gradient_returns_to_its_own_device():
    here = torch.ones(3, requires_grad=True)
    (here.cuda() * torch.arange(3, device="cuda")).sum().backward()
    assert here.grad.is_cpu and here.grad.tolist() == [0, 1, 2]


def test_the_default_device_reaches_constructors():
    with torch.device("cuda"):
        assert torch.zeros(1).is_cuda and torch.tensor([1]).is_cuda and torch.zeros(1, device="cpu").is_cpu
    assert torch.zeros(1).is_cpu


@pytest.mark.parametrize("pick", [torch.index_select, torch.gather])
def test_the_gradient_of_a_gather_is_an_atomic_sum_and_does_not_repeat(pick):
    table = torch.zeros(1, device="cuda", requires_grad=True)
    index = torch.zeros(100_000, dtype=torch.int64, device="cuda")
    upstream = torch.randn(100_000, generator=torch.Generator().manual_seed(0)).cuda()
    sums = {torch.autograd.grad(pick(table, 0, index), table, upstream)[0].item() for _ in range(10)}
    assert len(sums) > 1 and list(sums) == pytest.approx([upstream.sum().item()] * len(sums), abs=0.1)


def test_memory_is_counted_and_given_back():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    view = torch.zeros(2**18, device="cuda")[:1]
    assert torch.cuda.memory_allocated() == before + 2**20
    del view
    assert torch.cuda.memory_allocated() == before and torch.cuda.max_memory_allocated() == before + 2**20


def test_a_graph_works_only_when_it_is_replayed():
    total, term, graph = torch.zeros(1, device="cuda"), torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(2 * term)
    assert total.item() == 0
    graph.replay()
    term.fill_(10)
    graph.replay()
    assert total.item() == 22
