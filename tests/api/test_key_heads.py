"""Caches with several key heads in each framework, and the errors about them."""

import re
from dataclasses import replace

import numpy as np
import pytest

import oracle
import sparsemla
from conformance.harness import assert_same_bits
from conformance.harness.caches import normal
from conformance.harness.key_heads import grouped_append_call, grouped_call, grouped_copy_call, grouped_gather_call
from sparsemla import Batch, Keys, PagedCache

from .kinds import NumpyArrays, TorchTensors


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


TABLE, BATCH, SLOTS = np.int32([[0]]), Batch(np.int32([0, 1]), np.int32([0])), np.int32([0])
CACHE = PagedCache(zeros(1, 4, 2, 64), "fp16", TABLE, values=zeros(1, 4, 2, 64))
FP8 = replace(CACHE, data=zeros(1, 4, 2, 64, dtype=np.uint8), values=zeros(1, 4, 2, 64, dtype=np.uint8), format="fp8")
LATENT = PagedCache(zeros(1, 4, 512), "fp16", TABLE)
Q, ROWS = zeros(1, 6, 64), zeros(1, 2, 64)


def attend(q=Q, keys=CACHE, **options):
    return sparsemla.attention(q, keys, BATCH, scale=1.0, **options)


def gather(cache=CACHE, **changes):
    return sparsemla.gather(replace(cache, **changes), SLOTS)


def append(rows=(ROWS, ROWS), cache=CACHE, **options):
    return sparsemla.append(cache, rows, BATCH, **options)


def integers(*shape):
    return zeros(*shape, dtype=np.int32)


ERRORS = {
    "q has 7 heads, but needs a multiple of the 2 key heads of keys.cache": lambda: attend(zeros(1, 7, 64)),
    "q has 258 heads, but the limit is 256": lambda: attend(zeros(1, 258, 64)),
    "q has width 128, but an fp16 cache has width 64": lambda: attend(zeros(1, 6, 128)),
    "keys.indices has 3 key heads, but the cache has 2 key heads": lambda: attend(keys=Keys(CACHE, integers(1, 3, 4))),
    "keys.lengths has 1 key head, but the cache has 2": lambda: attend(keys=Keys(CACHE, lengths=integers(1, 1))),
    "keys has blocks of 4, but no indices": lambda: attend(keys=Keys(CACHE, block=4)),
    "keys.block is 0": lambda: attend(keys=Keys(CACHE, integers(1, 4), block=0)),
    "keys.indices lists 33554432 keys in blocks of": lambda: attend(keys=Keys(CACHE, integers(1, 4), block=2**23)),
    "cache.values is given, but pools have no values": lambda: sparsemla.append_pooled(
        CACHE, ROWS[:, 0], None, None, zeros(1, 1, 2, 64), BATCH, kpool=2, max_drafts=0
    ),
    "softcap is 0, but must be positive and finite": lambda: attend(softcap=0),
    "softcap is inf": lambda: attend(softcap=np.inf),
    "gate has 2 heads, but q has 6 heads": lambda: attend(gate=ROWS),
    "extra.cache has no values, but keys.cache has them": lambda: attend(extra=Keys(LATENT, integers(1, 4))),
    "extra.cache has 1 key head, but keys.cache has 2": lambda: attend(
        extra=Keys(replace(CACHE, data=CACHE.data[:, :, :1], values=CACHE.values[:, :, :1]), integers(1, 4))
    ),
    "cache.values has 3 key heads, but cache.data has 2 key heads": lambda: gather(values=zeros(1, 4, 3, 64)),
    "cache.values has page size 8, but cache.data has page size 4": lambda: gather(values=zeros(1, 8, 2, 64)),
    "cache.data has shape [1, 4, 512], but must have shape [pages, page size, key heads, width]": lambda: gather(
        data=LATENT.data
    ),
    "cache has keys of width 64 and values of width 128, but the two must be 64/64, 96/96, 128/128, 192/128": lambda: (
        gather(values=zeros(1, 4, 2, 128))
    ),
    "cache.values has type uint8, but must be float16": lambda: gather(values=FP8.values),
    "cache.format is deepseek_v32, but a cache with values must be": lambda: gather(FP8, format="deepseek_v32"),
    "cache.value_scale is given, but only an fp8 cache takes one": lambda: gather(value_scale=np.float32(2)),
    "cache.value_scale is given, but the cache has no values": lambda: gather(LATENT, value_scale=1.0),
    "cache.value_scale is -1, but must be positive": lambda: gather(FP8, value_scale=-1),
    "cache.scale has 3 key heads, but cache.data has 2": lambda: gather(FP8, scale=np.ones(3, np.float32)),
    "cache.scale is of type ndarray, but must be a number": lambda: gather(LATENT, scale=np.ones(1, np.float32)),
    "cache.value_scale is required to write to an fp8 cache": lambda: append(cache=replace(FP8, scale=1.0)),
    "cache has values, so rows must be a pair of keys and values": lambda: append(ROWS),
    "rows.values has 6 key heads, but cache has 2 key heads": lambda: append((ROWS, Q)),
    "rows.keys has width 32, but cache.data has width 64": lambda: append((ROWS[..., :32], ROWS)),
    "hadamard is for the indexer's cache only": lambda: append(hadamard=True),
    "cache.data overlaps cache.values": lambda: append(cache=replace(CACHE, values=CACHE.data)),
    "outs has width 80, but a result of attention has width 64, 96, 128, 192, 256 or 512": lambda: (
        sparsemla.merge_attention(zeros(2, 1, 2, 80), zeros(2, 1, 2, dtype=np.float32))
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_an_error_names_the_wrong_shape(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        ERRORS[message]()


def attention_with_every_option(rng):
    call = grouped_call(rng, [(150, 2), (70, 3)], k=9, block=4, format="fp8", widths=(192, 128))
    cache = call["keys"].cache
    cache.value_scale = 0.25
    extra = oracle.Keys(cache, call["keys"].indices[:, 0].copy(), rng.integers(0, 9, (5, 2), dtype=np.int32), block=2)
    return call.but(extra=extra, softcap=2.0, gate=normal(rng, (5, 8, 128)))


CALLS = {
    "attention": attention_with_every_option,
    "append": lambda rng: grouped_append_call(rng, format="fp8"),
    "gather": lambda rng: grouped_gather_call(rng, widths=(192, 128), format="fp8", per_head=False),
    "copy_entries": grouped_copy_call,
}


@pytest.mark.parametrize("name", CALLS)
def test_pytorch_gives_the_same_bits_eagerly_and_compiled(torch, rng, name):
    from .test_torch_compile import Recorder, compiled

    torch.compiler.reset()
    call, tensors, recorder = CALLS[name](rng), TorchTensors("cpu"), Recorder()
    expected = NumpyArrays().run(call)
    assert_same_bits(tensors.run(call), expected)
    assert_same_bits(tensors.fetch(compiled(getattr(sparsemla, call.op), recorder)(**tensors.place(call))), expected)
    ((operator, arguments),) = recorder.calls
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CALLS)
def test_jax_gives_the_same_bits(rng, name):
    from .test_jax import JaxArrays, as_function, jax

    call, arrays = CALLS[name](rng), JaxArrays("cpu")
    function, given = as_function(arrays, call)
    assert_same_bits(arrays.fetch(jax.jit(function)(given)), NumpyArrays().run(call))


def test_a_traced_call_refuses_a_result_that_overlaps_the_values(torch):
    keys, values = torch.zeros(2, 1, 4, 2, 64).half()
    slots = Keys(PagedCache(keys, "fp16", values=values), torch.zeros(4, 1).int(), physical=True)

    def attend_into(out):
        return sparsemla.attention(keys[0], slots, scale=1.0, out=(out, torch.empty(4, 2)))

    torch.compiler.reset()
    torch.compile(attend_into, backend="eager", fullgraph=True)(torch.empty_like(keys[0]))
    with torch.overrides.BaseTorchFunctionMode(), pytest.raises(ValueError, match=r"overlaps keys\.cache\.values"):
        attend_into(values[0])


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_direct_call_of_an_operator_may_leave_out_the_defaults(torch, backend):
    import sparsemla.torch_ops  # noqa: F401

    def copy_and_read(data, slots):
        torch.ops.sparsemla.copy_entries(data, "fp16", None, None, None, slots[:1], slots[1:], False, "auto")
        return torch.ops.sparsemla.gather(data, "fp16", None, None, None, slots, backend="auto")[0]

    torch.compiler.reset()
    function = torch.compile(copy_and_read, backend=backend, fullgraph=True) if backend else copy_and_read
    data = torch.arange(4.0).half().repeat_interleave(512).view(1, 4, 512)
    assert function(data, torch.tensor([3, 1], dtype=torch.int32))[:, 0].tolist() == [3, 3]
    assert data[0, :, 0].tolist() == [0, 3, 2, 3]
