"""The collectives on NCCL and inside a CUDA graph. NCCL gives a card to one rank, so the group has no other."""

import numpy as np
import pytest

from api.kinds import TorchTensors
from conformance.harness.cases import MIXED, attention_call, indexer_call
from conformance.harness.compare import assert_attention_close

torch = pytest.importorskip("torch")
distributed = pytest.importorskip("sparsemla.distributed")


@pytest.fixture(scope="module")
def kind():
    kind = TorchTensors("cuda")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        yield kind
        torch.distributed.destroy_process_group()


def replayed(kind, op, call, **options):
    """The results of a graph that was captured while the queries were zeros."""
    arguments = kind.place(call)
    q = arguments["q"].view(torch.uint8)
    queries = q.clone()
    q.zero_()
    op(**arguments, **options)  # NCCL connects in its first collective, which cannot be captured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = op(**arguments, **options)
    q.copy_(queries)
    graph.replay()
    return kind.fetch(results)


@pytest.mark.parametrize("op", ["select", "select_by_rows"])
def test_selection(kind, rng, op):
    call = indexer_call(rng, MIXED, k=24, kpool=4).but(always_select_tail=True)
    for got, want in zip(replayed(kind, getattr(distributed, op), call), kind.run(call), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("scatter_heads", [False, True])
def test_attention(kind, rng, scatter_heads):
    call = attention_call(rng, heads=12, k=48)
    assert_attention_close(replayed(kind, distributed.attention, call, scatter_heads=scatter_heads), call.expected())
