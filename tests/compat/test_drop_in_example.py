"""examples/drop_in.py, which chains the three modules."""

import runpy
from pathlib import Path

import pytest

from api.kinds import TorchTensors

torch = pytest.importorskip("torch")


@pytest.fixture
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "drop_in.py"))


def test_the_example_runs(example, capsys):
    example["main"]()
    assert capsys.readouterr().out == "out [2, 1, 16, 512] from [128, 90] keys\n"


def test_a_cuda_graph_of_the_step_replays_with_other_inputs(example):
    device = TorchTensors("cuda").device
    inputs = [tensor.to(device) for tensor in example["random_inputs"]()]
    example["decode_step"](*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = example["decode_step"](*inputs)
    for tensor, other in zip(inputs, example["random_inputs"](), strict=True):
        tensor.copy_(other)
    inputs[-1].sub_(40)
    graph.replay()
    torch.testing.assert_close(replayed, example["decode_step"](*inputs), rtol=0, atol=0)
