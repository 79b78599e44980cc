"""The FlashMLA stand-ins against the oracle."""

import numpy as np
import pytest

import oracle
from conformance.harness.caches import normal, random_cache
from conformance.harness.cases import INT32_MAX, INT32_MIN
from conformance.harness.compare import assert_attention_close
from oracle import BF16

pytest.importorskip("torch")
flash_mla = pytest.importorskip("sparsemla.compat.flash_mla")

SINKS = np.float32([0.5, 3, -np.inf, np.inf, -1, 2])
HEADS = len(SINKS)


def decode(kind, q, k_cache, block_table=None, cache_seqlens=None, head_dim_v=512, **options):
    """Results as the oracle gives them: by row, and with -inf for an empty one."""

    def put(value):
        return kind.put(value) if isinstance(value, np.ndarray) else value

    arguments = map(put, (q, k_cache, block_table, cache_seqlens, head_dim_v))
    options = {name: put(value) for name, value in options.items()}
    out, lse = map(kind.get, flash_mla.flash_mla_with_kvcache(*arguments, *flash_mla.get_mla_metadata(), **options))
    requests, tokens, heads, _ = q.shape
    assert (out.shape, out.dtype, lse.shape) == ((requests, tokens, heads, 512), q.dtype, (requests, heads, tokens))
    return by_row(out), with_empty_rows_negative(by_row(lse.transpose(0, 2, 1)))


def by_row(array):
    return array.reshape(-1, *array.shape[2:])


def with_empty_rows_negative(lse):
    assert not np.isneginf(lse).any()
    return np.where(np.isposinf(lse), -np.inf, lse)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("tokens", "key_heads", "dtype"), [(1, 1, "bf16"), (3, 1, "fp16"), (3, 2, "bf16")])
def test_dense_decode(kind, rng, causal, tokens, key_heads, dtype):
    lengths = np.int32([150, 0, 2, 64])
    caches = [random_cache(rng, f"{dtype}_576", lengths.tolist()) for _ in range(key_heads)]
    data, table = np.stack([cache.data for cache in caches], axis=2), caches[0].page_table
    q = normal(rng, (len(lengths), tokens, HEADS, 576), data.dtype)
    got = decode(kind, q, data, table, lengths, causal=causal)

    seen = lengths[:, None] - np.arange(tokens)[::-1] * causal
    positions = np.arange(lengths.max())
    slots = np.stack([caches[0].slots_of(request, positions) for request in range(len(lengths))])
    slots = slots.repeat(tokens, axis=0)
    parts = [
        oracle.attention(group, oracle.Keys(cache, slots, seen.ravel(), physical=True), scale=576**-0.5)
        for group, cache in zip(np.split(by_row(q), key_heads, axis=1), caches, strict=True)
    ]
    assert_attention_close(got, [np.concatenate(results, axis=1) for results in zip(*parts, strict=True)])


@pytest.mark.parametrize("layout", ["deepseek_v32", "deepseek_v4"])
@pytest.mark.parametrize("tokens", [1, 2])
def test_sparse_decode_with_extra_keys(kind, rng, layout, tokens):
    def sparse_keys(page_size, lengths):
        cache = random_cache(rng, layout, [200], page_size, head_axis=True)
        slots = rng.integers(-20, cache.slot_count, (3, tokens, 40), dtype=np.int32).clip(-1)
        return (cache.data, slots, np.int32(lengths)), oracle.Keys(
            cache, by_row(slots), np.repeat(lengths, tokens), True
        )

    (data, slots, lengths), keys = sparse_keys(64, [40, 0, 7])
    (extra_data, extra_slots, extra_lengths), extra = sparse_keys(2, [13, 0, 40])
    q = normal(rng, (3, tokens, HEADS, keys.cache.width), BF16)
    options = {"indices": slots, "softmax_scale": 0.05, "is_fp8_kvcache": True}
    got = decode(
        kind, q, data, **options, attn_sink=SINKS, topk_length=lengths, extra_k_cache=extra_data,
        extra_indices_in_kvcache=extra_slots, extra_topk_length=extra_lengths,
    )  # fmt: skip
    assert_attention_close(got, oracle.attention(by_row(q), keys, scale=0.05, extra=extra, sinks=SINKS))
    keys.lengths = None
    assert_attention_close(decode(kind, q, data, **options), oracle.attention(by_row(q), keys, scale=0.05))


@pytest.mark.parametrize("width", [576, 512])
def test_sparse_prefill(kind, rng, width):
    q, kv = normal(rng, (4, HEADS, width), BF16), normal(rng, (95, 1, width), BF16)
    indices, lengths = rng.integers(0, 95, (4, 1, 70), dtype=np.int32), np.int32([70, 0, 33, 4])
    indices[:, 0, :4] = [-1, 95, INT32_MAX, INT32_MIN]
    given = {"attn_sink": kind.put(SINKS), "topk_length": kind.put(lengths)}
    out, largest, lse = map(kind.get, flash_mla.flash_mla_sparse_fwd(*map(kind.put, (q, kv, indices)), 0.05, **given))
    keys = oracle.Keys(oracle.PagedCache(kv, "bf16"), indices[:, 0], lengths, physical=True)
    want = oracle.attention(q, keys, scale=0.05, sinks=SINKS)
    assert_attention_close((out, with_empty_rows_negative(lse), largest), want)


SLOTS = np.zeros((2, 1, 8), np.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"head_dim_v": 576}, ValueError, "head_dim_v is 576, but must be 512"),
        ({"q": np.zeros((2, 4, 576), BF16)}, ValueError, r"q has shape \[2, 4, 576\], but must be \[requests, tokens,"),
        ({"block_table": None}, TypeError, "block_table is of type NoneType"),
        ({"k_cache": np.zeros((1, 4, 3, 576), BF16)}, ValueError, "3 heads, which must divide the 4"),
        ({"k_cache": np.zeros((1, 4, 1, 656), np.uint8)}, TypeError, "unless is_fp8_kvcache is set"),
        ({"is_fp8_kvcache": True}, ValueError, "k_cache has rows of 576"),
        ({"topk_length": np.int32([1, 1])}, ValueError, "topk_length is given, but needs indices"),
        ({"indices": SLOTS, "causal": True}, ValueError, "causal is True"),
        ({"indices": SLOTS[:1]}, ValueError, r"indices has shape \[1, 1, 8\], but must be \[2, 1, k\]"),
        ({"indices": SLOTS, "extra_indices_in_kvcache": SLOTS}, ValueError, "needs extra_k_cache"),
    ],
)
def test_decode_names_what_it_cannot_honour(kind, changes, error, message):
    arguments = {
        "q": np.zeros((2, 1, 4, 576), BF16),
        "k_cache": np.zeros((1, 4, 1, 576), BF16),
        "block_table": np.zeros((2, 1), np.int32),
        "cache_seqlens": np.int32([1, 1]),
    }
    with pytest.raises(error, match=message):
        decode(kind, **arguments | changes)
