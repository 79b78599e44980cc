"""What holds for every operation: outputs, workspace, repeatability, threads and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsemla

from .harness import Call, assert_same_bits
from .harness.caches import normal
from .harness.call import tensors_of
from .harness.cases import append_call, attention_call, indexer_call, make_batch, pooled_call
from .harness.examples import BATCH_EXAMPLES, EXAMPLES, RETURNING

every_example = pytest.mark.parametrize("name", EXAMPLES)


@every_example
def test_the_workspace_may_hold_anything(lib, rng, name):
    call, other = EXAMPLES[name](rng), EXAMPLES[name](rng)
    expected = lib.check(call)
    staged = lib.stage(other)
    staged.launch()
    for byte in (None, 0x00, 0x01, 0x7F):  # the first keeps what the other call left
        staged.load(call)
        if byte is not None:
            staged.fill_workspace(byte)
        staged.launch()
        assert_same_bits(staged.results(), expected)


@pytest.mark.parametrize("name", RETURNING)
def test_results_are_the_same_without_out_and_workspace(lib, rng, name):
    call = EXAMPLES[name](rng)
    staged = lib.stage(call)
    returned = staged.op(**staged.arguments)
    assert_same_bits([lib.memory.read(r) for r in tensors_of(returned)], lib.run(call))


@pytest.mark.parametrize("lengths", [[0, -1, 0, -1], [0, 0, 0, 0]], ids=["0_and_-1", "all_0"])
@pytest.mark.parametrize("name", BATCH_EXAMPLES)
def test_a_batch_of_nothing_but_padding(lib, rng, name, lengths):
    call = BATCH_EXAMPLES[name](rng)
    call["batch"].lengths_include_new = True
    call["batch"].cache_lengths[:] = lengths
    lib.check(call)


@pytest.mark.parametrize("name", BATCH_EXAMPLES)
def test_rows_that_no_request_owns(lib, rng, name):
    call = BATCH_EXAMPLES[name](rng)
    call["batch"].row_offsets[:] = 0
    lib.check(call)


@pytest.mark.parametrize("spare_rows", [0, 2])
@pytest.mark.parametrize("requests", [[], [(5, 0)]], ids=["no_requests", "idle_request"])
def test_no_rows_at_all(lib, rng, requests, spare_rows):
    for k in (None, 8):
        lib.check(attention_call(rng, requests, k=k, spare_rows=spare_rows))
        lib.check(indexer_call(rng, requests, k=k, spare_rows=spare_rows))
    lib.check(append_call(rng, requests, spare_rows=spare_rows))
    lib.check(pooled_call(rng, requests, spare_rows=spare_rows))
    ids = np.zeros((spare_rows, 3), np.int32)
    lib.check(Call("expand_pools", pool_ids=ids, batch=make_batch(requests), kpool=4))
    lib.check(Call("sample", logits=normal(rng, (0, 100)), seed=0))


def test_calls_from_several_threads_and_streams(lib, rng):
    calls = [example(rng) for example in EXAMPLES.values()]
    expected = [lib.run(call) for call in calls]

    def run_on_own_stream(call):
        with lib.memory.own_stream():
            return lib.run(call)

    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(run_on_own_stream, calls * 2)), expected * 2)


def captured(lib, *launches):
    graph = lib.memory.torch.cuda.CUDAGraph()
    with lib.memory.own_stream():
        graph.capture_begin()
        try:
            for launch in launches:
                launch()
        finally:
            graph.capture_end()
    return graph


@pytest.mark.gpu
@every_example
def test_graph_replay_with_other_lengths_tables_and_data(lib, rng, name):
    staged = lib.stage(EXAMPLES[name](rng))
    graph = captured(lib, staged.launch)
    for _ in range(3):
        call = EXAMPLES[name](rng)
        staged.load(call)
        graph.replay()
        lib.compare(call, staged.results())


def launch_after_a_late_write(lib, staged, vector):
    """Kernels read some vectors early, to plan or prefetch. top_k lets them start long before it stores this one."""
    torch, vector = lib.memory.torch, vector[:, None]
    haystack = torch.full((len(vector), 200_000), -9, dtype=torch.int32, device="cuda")
    haystack[:, :1] = vector
    columns = torch.empty_like(vector)
    graph = captured(lib, lambda: sparsemla.top_k(haystack, 1, out=(vector, columns)), staged.launch)
    vector.fill_(1)
    graph.replay()
    lib.memory.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("name", BATCH_EXAMPLES)
def test_lengths_that_the_kernel_just_before_writes(lib, rng, name):
    call = BATCH_EXAMPLES[name](rng)
    staged = lib.stage(call)
    launch_after_a_late_write(lib, staged, staged.arguments["batch"].cache_lengths)
    lib.compare(call, staged.results())


@pytest.mark.gpu
@every_example
def test_the_same_bits_50_times_while_another_stream_is_busy(lib, rng, name):
    torch = lib.memory.torch
    call = EXAMPLES[name](rng)
    expected, staged = lib.run(call), lib.stage(call)
    noise, busy = torch.ones(2**24, device="cuda"), torch.cuda.Stream()
    busy.wait_stream(torch.cuda.current_stream())
    snapshots = []
    for _ in range(50):
        with torch.cuda.stream(busy):
            noise.sin_().cos_()
        if call.written():
            staged.load(call)
        staged.launch()
        snapshots.append([output.inside.clone() for output in staged.outputs])
    torch.cuda.synchronize()
    assert_same_bits(staged.results(), expected)
    for snapshot in snapshots:
        assert all(map(torch.equal, snapshot, snapshots[-1]))


@pytest.mark.gpu
@every_example
def test_a_call_with_out_and_workspace_neither_allocates_nor_waits(lib, rng, name):
    torch = lib.memory.torch
    staged = lib.stage(EXAMPLES[name](rng))
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        staged.launch()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
