"""Random shapes and options against the oracle. `--draws N` runs more of them."""

import numpy as np
import pytest

from oracle import masks

from .harness import Call
from .harness.caches import INDEX_LAYOUTS, LATENT_LAYOUTS, LAYOUTS, normal, punch_holes
from .harness.cases import (
    FLOAT_TYPES,
    append_call,
    as_slots,
    attention_call,
    extra_keys,
    indexer_call,
    poison_unseen,
    pooled_call,
    random_parents,
    with_gaps,
)

pytestmark = pytest.mark.randomized


def pick(rng, options):
    options = list(options)
    return options[rng.integers(len(options))]


def chance(rng, probability=0.5):
    return bool(rng.random() < probability)


def size(rng, largest):
    """From 1 to `largest`, with small values as likely as large ones."""
    return int(np.exp(rng.uniform(0, np.log(largest + 1))))


def random_requests(rng, longest, most_new, shortest=0):
    return [
        (shortest + size(rng, longest) - 1, pick(rng, [0, 1, 1, 2, size(rng, most_new)])) for _ in range(size(rng, 6))
    ]


def random_paging(rng):
    return {
        "page_size": pick(rng, [1, 16, 64, 64, size(rng, 200)]),
        "page_gap": pick(rng, [0, 0, 4, 48]),
        "offset": pick(rng, [0, 0, 0, 8]),
        "head_axis": chance(rng),
    }


def random_batching(rng):
    return {"include_new": chance(rng), "spare_rows": pick(rng, [0, 0, 1, 3])}


def random_mask(rng, requests, rows, depth=2):
    if depth and chance(rng):
        a, b = (random_mask(rng, requests, rows, depth - 1) for _ in range(2))
        return a & b if chance(rng) else a | b
    lengths = rng.integers(0, 300, len(requests), dtype=np.int32)
    parents = np.resize(np.append(random_parents(rng, requests), np.int32(0)), rows)
    window = masks.SlidingWindow(size(rng, 300), causal=chance(rng, 0.7))
    chunked = masks.Chunked(size(rng, 300))
    simple = [masks.Causal(), masks.Full(), masks.Padding(lengths), masks.Tree(parents)]
    return pick(rng, [window, window, chunked, *simple])


def random_attention(rng, k):
    requests, layout = random_requests(rng, 700, 20), pick(rng, LATENT_LAYOUTS)
    heads = pick(rng, [size(rng, 32), size(rng, 128)])
    options = {"heads": heads, "k": k, "layout": layout, "deviation": rng.uniform(0.5, 3)}
    options["dtype"] = FLOAT_TYPES[pick(rng, ["bf16", "bf16", "fp16"])]
    call = attention_call(rng, requests, **options, **random_paging(rng), **random_batching(rng))
    keys, rows = call["keys"], len(call["q"])
    if chance(rng, 0.3):
        punch_holes(rng, keys.cache)
    if chance(rng, 0.3):
        keys.lengths = rng.integers(0, 300, rows, dtype=np.int32)
    if chance(rng, 0.3):
        same_width = [name for name, it in LATENT_LAYOUTS.items() if it.width == keys.cache.width]
        extra_k = pick(rng, [None, size(rng, 200)])
        extra = extra_keys(rng, call, pick(rng, same_width), k=extra_k, **random_paging(rng))
        call = call.but(extra=extra)
    if k and chance(rng, 0.3):
        call = call.but(keys=as_slots(keys, call["batch"]))
    elif chance(rng):
        mask = random_mask(rng, requests, rows)
        if chance(rng, 0.3):
            table = normal(rng, (rows, pick(rng, [1, heads]), size(rng, 700)))
            mask &= pick(rng, [masks.Bias, masks.RelativeBias])(table)
        call["batch"].cache_starts = rng.integers(0, 100, len(requests), dtype=np.int32)
        call = call.but(mask=mask)
    schedule = pick(rng, [{}, {}, {"splits": size(rng, 20)}, {"batch_invariant": True}])
    sinks = normal(rng, heads, deviation=3) if chance(rng) else None
    return poison_unseen(call.but(sinks=sinks, return_max_logits=chance(rng), **schedule))


def test_dense_attention(lib, rng):
    for _ in range(3):
        lib.check(random_attention(rng, None))


def test_sparse_attention(lib, rng):
    for _ in range(3):
        lib.check(random_attention(rng, size(rng, 600)))


def test_scores_and_selection(lib, rng):
    heads, kpool = size(rng, 128), pick(rng, [1, 1, 2, 4, 5])
    # A relative bound means nothing for a single product that happens to be near zero.
    is_narrow = heads < 16
    requests = random_requests(rng, 5000, 40, shortest=200 * kpool if is_narrow else 0)
    options = {"heads": heads, "k": size(rng, 3000), "kpool": kpool}
    options |= {"layout": pick(rng, INDEX_LAYOUTS), **random_paging(rng), **random_batching(rng)}
    call = indexer_call(rng, requests, **options)
    if not is_narrow and chance(rng):
        punch_holes(rng, call["cache"])
    if not is_narrow and chance(rng):
        starts, ends = np.sort(rng.integers(-50, 900, (2, len(call["q"])), dtype=np.int32), axis=0)
        call = call.but(starts=starts, ends=ends)
    mode = pick(rng, [{}, {"causal": False}, {"expand": False}, {"always_select_tail": True}])
    lib.check(call.but(return_scores=chance(rng), **mode))


def test_top_k(lib, rng):
    for _ in range(4):
        rows, columns = size(rng, 20), size(rng, 100_000)
        x = np.round(normal(rng, (rows, columns), deviation=30), pick(rng, [0, 1, 6]))
        x = x.astype(pick(rng, [*FLOAT_TYPES.values(), np.int32, np.int64]))
        call = Call("top_k", x=with_gaps(x, 3, pick(rng, range(4))), k=size(rng, 2 * columns))
        for name in ("row_k", "starts", "ends"):
            if chance(rng, 0.3):
                call = call.but(**{name: rng.integers(-2, columns + 2, rows, dtype=np.int32)})
        lib.check(call.but(largest=chance(rng), order=pick(rng, ["value", "index"])))


def test_sample(lib, rng):
    for _ in range(4):
        shape, dtype = (size(rng, 20), size(rng, 100_000)), pick(rng, FLOAT_TYPES.values())
        filters = {
            "top_k": size(rng, shape[1]),
            "temperature": rng.uniform(0.1, 2),
            "top_p": rng.uniform(0.1, 1),
            "min_p": 10 ** rng.uniform(-5, 0),
            "rule": pick(rng, ["min_p_first", "top_p_first", "joint"]),
        }
        given = {name: value for name, value in filters.items() if chance(rng, 0.6)}
        logits = normal(rng, shape, dtype, rng.uniform(0.1, 6))
        lib.check(Call("sample", logits=logits, seed=size(rng, 2**60), **given))


def test_append(lib, rng):
    options = {"dtype": pick(rng, FLOAT_TYPES.values()), **random_paging(rng), **random_batching(rng)}
    requests = random_requests(rng, 300, 100)
    lib.check(append_call(rng, requests, layout=pick(rng, LAYOUTS), **options))
    kpool = 1 + size(rng, 8)
    options |= {"kpool": kpool, "ring": kpool + size(rng, 8) - 1, "layout": pick(rng, INDEX_LAYOUTS)}
    lib.check(pooled_call(rng, requests, **options))
