"""Every kind of tensor reaches every operation, and comes back as the same kind."""

import ml_dtypes
import numpy as np
import pytest

import sparsemla
from conformance.harness import assert_same_bits
from conformance.harness.call import tensors_of
from conformance.harness.examples import EXAMPLES, RETURNING
from sparsemla import _device

from .kinds import DeviceArrays, NumpyArrays, TorchTensors

ROW = np.float32([1, 3, 2, 3, 0])


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("exchange_table", [True, False])
def test_pytorch_gives_the_bits_that_numpy_gives(rng, name, exchange_table):
    call = EXAMPLES[name](rng)
    assert_same_bits(TorchTensors("cpu", exchange_table).run(call), NumpyArrays().run(call))


@pytest.mark.parametrize("name", EXAMPLES)
def test_device_arrays_give_the_bits_that_cuda_tensors_give(cuda, rng, name):
    call = EXAMPLES[name](rng)
    assert_same_bits(DeviceArrays().run(call), cuda.run(call))


@pytest.mark.parametrize("name", RETURNING)
def test_out_is_written_and_returned(kind, rng, name):
    call = EXAMPLES[name](rng)
    operation, arguments, out = getattr(sparsemla, call.op), kind.place(call), kind.outputs(call)
    workspace = kind.put(np.zeros(sparsemla.workspace_size(operation, **arguments), np.uint8))
    results = operation(**arguments, out=out, workspace=workspace)
    pairs = zip(tensors_of(results), out, strict=True) if isinstance(out, tuple) else [(results, out)]
    assert all(result is given for result, given in pairs)
    assert_same_bits(kind.fetch(results), kind.run(call))


def test_updates_return_their_arguments(kind, rng):
    arguments = kind.place(EXAMPLES["append"](rng))
    assert sparsemla.append(**arguments) is arguments["cache"]
    arguments = kind.place(EXAMPLES["append_pooled"](rng))
    cache, tail = sparsemla.append_pooled(**arguments)
    assert cache is arguments["cache"] and tail is arguments["tail"]


@pytest.mark.parametrize("return_scores", [False, True])
def test_a_selection_serves_as_out(kind, rng, return_scores):
    arguments = kind.place(EXAMPLES["select"](rng).but(return_scores=return_scores))
    first = sparsemla.select(**arguments)
    second = sparsemla.select(**arguments, out=first)
    assert isinstance(second, sparsemla.Selection)
    assert second.indices is first.indices and second.scores is first.scores
    assert (second.scores is not None) == return_scores


def test_structures_are_read_at_every_call(strided):
    lengths = strided.put(np.int64([9]))
    batch = sparsemla.Batch(strided.put(np.int32([0, 1])), lengths)

    def tail():
        no_pools = strided.put(np.int32([[-1]]))
        return strided.get(sparsemla.expand_pools(no_pools, batch, 4, always_select_tail=True))[0, 4:].tolist()

    assert tail() == [8, 9, -1]
    lengths[0] = 4
    assert tail() == [4, -1, -1]
    batch.cache_lengths = strided.put(np.int32([2]))
    assert tail() == [0, 1, 2]


def test_tensors_that_require_grad(torch):
    x = torch.nn.Parameter(torch.tensor([[1.0, 3.0], [2.0, 0.0]]))
    for source, expected in [(x, [[3], [2]]), (x.T, [[2], [3]])]:
        values, _ = sparsemla.top_k(source, 1)
        assert values.tolist() == expected
        assert type(values) is torch.Tensor


def test_inference_mode(torch):
    with torch.inference_mode():
        out = (torch.zeros(4)[::2], torch.zeros(2, dtype=torch.int64))
        sparsemla.top_k(torch.from_numpy(ROW), 2, out=out)
    assert [tensor.tolist() for tensor in out] == [[3, 3], [1, 3]]


def test_a_read_only_array_is_a_valid_input():
    assert sparsemla.top_k(np.broadcast_to(ROW, (2, 5)), 1)[1].tolist() == [[1], [1]]


def test_an_unseeded_draw_follows_the_frameworks_generator(kind):
    reseed = kind.torch.manual_seed if isinstance(kind, TorchTensors) else np.random.seed
    logits = kind.put(np.zeros((16, 1000), np.float32))

    def draw():
        return kind.get(sparsemla.sample(logits)[0]).tolist()

    reseed(1)
    first, second = draw(), draw()
    reseed(1)
    sparsemla.workspace_size(sparsemla.sample, logits)
    assert [draw(), draw()] == [first, second]
    assert first != second and len(set(first)) > 8


def test_a_device_array_is_shared_through_dlpack(cuda):
    array = _device.to_device(ROW.astype(ml_dtypes.bfloat16))
    tensor = cuda.torch.from_dlpack(array)
    assert (tensor.data_ptr(), tensor.dtype) == (array.address, cuda.torch.bfloat16)
    del array
    _device.to_device(np.zeros(5, ml_dtypes.bfloat16))
    assert tensor.tolist() == ROW.tolist()


def test_device_memory_says_why_there_is_none():
    if "sm80" in sparsemla.backends():
        with pytest.raises(MemoryError, match="no room"):
            _device.empty((2**50,), np.uint8)
    else:
        with pytest.raises(RuntimeError, match=r"CUDA|GPU"):
            _device.empty((1,), np.uint8)
