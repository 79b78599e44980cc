"""Offsets past 32 bits, and workspaces for huge calls. On a CPU the memory is never touched."""

from dataclasses import replace

import numpy as np
import pytest

import oracle
import sparsemla

from .harness import Call, assert_same_bits
from .harness.caches import normal
from .harness.cases import append_call, attention_call, indexer_call, make_batch
from .harness.staging import to_library

PAGE_STRIDE, FAR_PAGE = 1_002_240, 5000
MAX_WORKSPACE = 256 << 20


@pytest.fixture(autouse=True)
def release_memory(lib):
    """PyTorch would keep these gigabytes, in each of the workers that share a GPU."""
    yield
    lib.memory.release()


def spread(lib, array, stride, first=0):
    """A tensor whose entry `first + i` holds `array[i]`, with `stride` bytes between entries."""
    raw = lib.memory.huge((first + len(array)) * stride)
    for i, entry in enumerate(array, first):
        lib.memory.write(raw[i * stride :][: entry.nbytes], entry.reshape(-1).view(np.uint8))
    shape = (first + len(array), *array.shape[1:])
    return lib.memory.view(raw, array.dtype, shape, (stride, *array.strides[1:]))


def untouched(lib, shape, dtype):
    strides = np.cumprod([np.dtype(dtype).itemsize, *shape[::-1]])[::-1].tolist()
    return lib.memory.view(lib.memory.huge(strides[0]), dtype, shape, strides[1:])


def far_cache(lib, cache):
    """The same pages from page 5,000 on, and the tensor that holds them."""
    data = spread(lib, cache.data, PAGE_STRIDE, FAR_PAGE)
    table = lib.place(cache.page_table + FAR_PAGE)
    return to_library(replace(cache, data=data, page_table=table)), data


def run_with(lib, call, **native):
    """Runs the call with some arguments replaced by tensors that are already in place."""
    staged = lib.stage(call)
    results = staged.op(**(staged.arguments | native))
    results = results if isinstance(results, tuple) else [results]
    return [lib.memory.read(result) for result in results if result is not None]


@pytest.mark.parametrize("k", [None, 100], ids=["dense", "sparse"])
@pytest.mark.parametrize(("layout", "heads"), [("deepseek_v32", 16), ("deepseek_v4", 64), ("bf16_576", 16)])
def test_attention_on_far_pages(lib, rng, layout, heads, k):
    call = attention_call(rng, [(200, 2)], heads=heads, k=k, layout=layout)
    cache, _ = far_cache(lib, call["keys"].cache)
    keys = sparsemla.Keys(cache, k and lib.place(call["keys"].indices))
    lib.compare(call, run_with(lib, call, keys=keys))


@pytest.mark.parametrize("k", [None, 100], ids=["index_scores", "select"])
def test_the_indexer_on_far_pages(lib, rng, k):
    call = indexer_call(rng, [(300, 2)], k=k)
    lib.compare(call, run_with(lib, call, cache=far_cache(lib, call["cache"])[0]))


@pytest.mark.parametrize("layout", ["deepseek_v32", "index_128"])
def test_append_and_gather_on_far_pages(lib, rng, layout):
    call = append_call(rng, [(60, 9)], layout=layout)
    cache, data = far_cache(lib, call["cache"])
    sparsemla.append(**(lib.stage(call).arguments | {"cache": cache}))
    written = replace(call["cache"], data=lib.memory.read(data[FAR_PAGE:]))
    lib.compare(call, [written])

    gather = Call("gather", cache=written, slots=np.arange(written.slot_count, dtype=np.int32))
    slots = lib.place(gather["slots"] + FAR_PAGE * written.page_size)
    lib.compare(gather, run_with(lib, gather, cache=cache, slots=slots))


def test_rows_more_than_2_to_the_31_elements_apart(lib, rng):
    x = normal(rng, (3, 20_000), oracle.BF16, 3)
    far = spread(lib, x, 2**31 + 2**20)
    top_k, sample = Call("top_k", x=x, k=50), Call("sample", logits=x, seed=1, top_p=0.9)
    lib.compare(top_k, run_with(lib, top_k, x=far))
    lib.compare(sample, run_with(lib, sample, logits=far))


@pytest.mark.gpu
def test_more_than_2_to_the_31_scores(lib, rng):
    call = indexer_call(rng, [(200, 2060)], heads=16, capacity=2**20, pages=50)
    scores = untouched(lib, (2060, 2**20), np.float32)
    sparsemla.index_scores(**lib.stage(call, out=[]).arguments, out=scores)
    _, indices = sparsemla.top_k(scores, 64, order="index", backend=lib.backend)

    last = call.but(q=call["q"][-2:], weights=call["weights"][-2:], batch=make_batch([(2258, 2)]))
    lib.compare(last, [lib.memory.read(scores[-2:])])
    selected, _ = lib.run(Call("select", **call.arguments, k=64))
    assert_same_bits(selected, lib.memory.read(indices))


@pytest.mark.parametrize(("rows", "context"), [(32_768, 131_072), (4096, 800_000), (1, 2**20)])
def test_the_workspace_stays_within_256_mib(lib, rng, rows, context):
    requests = [(context - rows, rows)]
    batch = lib.place(make_batch(requests))
    options = {"batch": batch, "backend": lib.backend}

    cache = lib.place(indexer_call(rng, [(context, 0)], pages=2)["cache"])
    q, weights = untouched(lib, (rows, 64, 128), oracle.E4M3), untouched(lib, (rows, 64), np.float32)
    size = sparsemla.workspace_size(sparsemla.select, q, weights, cache, k=2048, **options)
    assert size <= MAX_WORKSPACE

    cache = lib.place(attention_call(rng, [(context, 0)], pages=2)["keys"].cache)
    sparse = sparsemla.Keys(cache, untouched(lib, (rows, 2048), np.int32))
    for heads in (16, 128):
        q = untouched(lib, (rows, heads, 576), oracle.BF16)
        for keys, invariant in ((cache, False), (cache, True), (sparse, False), (sparse, True)):
            arguments = options | {"scale": 1.0, "batch_invariant": invariant}
            assert sparsemla.workspace_size(sparsemla.attention, q, keys, **arguments) <= MAX_WORKSPACE


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "context"), [(32_768, 32_768), (4096, 800_000)])
def test_select_with_a_score_matrix_far_larger_than_its_workspace(lib, rng, rows, context):
    call = indexer_call(rng, [(context - rows, rows)], heads=16, k=256, pages=1500)
    lib.check(call, rows=[0, rows - 1] if context > rows else [0, 300, 20_001, rows - 1])
