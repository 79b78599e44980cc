"""Every mask and their combinations, on dense keys and on logical indices."""

import numpy as np
import pytest

from oracle.masks import (
    Bias,
    Causal,
    Chunked,
    Full,
    Padding,
    RelativeBias,
    SlidingWindow,
    Tree,
)

from .harness.caches import normal
from .harness.cases import (
    FLOAT_TYPES,
    INT32_MAX,
    INT32_MIN,
    attention_call,
    poison_unseen,
    random_parents,
    with_gaps,
)

REQUESTS = ((200, 1), (125, 5), (0, 6))
ROWS = 12

both_kinds = pytest.mark.parametrize("k", [None, 140], ids=["dense", "sparse"])


def masked_call(rng, k, requests=REQUESTS, heads=12, **options):
    """Sparse rows also list keys from their future and from past the request's end."""
    call = attention_call(rng, requests, heads=heads, k=k, **options)
    if k:
        for token in call["batch"].tokens():
            call["keys"].indices[token.row] = rng.permutation(max(k, token.total + 4))[:k]
    return call


def padding():
    return Padding(np.int32([130, 128, 0]))


def tree(rng):
    return Tree(random_parents(rng, REQUESTS))


def bias(rng, heads=12, columns=201):
    table = normal(rng, (ROWS, heads, columns))
    table[rng.random(table.shape) < 0.2] = -np.inf
    return Bias(table)


def relative_bias(rng, heads=12):
    return RelativeBias(normal(rng, (ROWS, heads, 70)))


MASKS = {
    "full": lambda rng: Full(),
    "causal": lambda rng: Causal(),
    "window1": lambda rng: SlidingWindow(1),
    "window3": lambda rng: SlidingWindow(3),
    "window64": lambda rng: SlidingWindow(64),
    "window128": lambda rng: SlidingWindow(128),
    "window_huge": lambda rng: SlidingWindow(INT32_MAX),
    "open_window": lambda rng: SlidingWindow(3, causal=False),
    "chunked1": lambda rng: Chunked(1),
    "chunked50": lambda rng: Chunked(50),
    "chunked64": lambda rng: Chunked(64),
    "padding": lambda rng: padding(),
    "tree": tree,
    "bias": bias,
    "bias_shared": lambda rng: bias(rng, heads=1),
    "bias_short": lambda rng: bias(rng, columns=127),
    "relative": relative_bias,
    "relative_shared": lambda rng: relative_bias(rng, heads=1),
    "causal&chunked": lambda rng: Causal() & Chunked(64),
    "window&padding": lambda rng: SlidingWindow(100) & padding(),
    "window|padding": lambda rng: SlidingWindow(20) | Padding(np.int32([4, 4, 2])),
    "window|chunked": lambda rng: SlidingWindow(4) | Chunked(64),
    "tree&window": lambda rng: tree(rng) & SlidingWindow(70),
    "tree&window2": lambda rng: tree(rng) & SlidingWindow(2),
    "tree&relative": lambda rng: tree(rng) & relative_bias(rng),
    "tree&padding": lambda rng: tree(rng) & Padding(np.int32([200, 127, 2])),
    "tree|tree": lambda rng: (tree(rng) & SlidingWindow(3)) | tree(rng),
    "tree|causal": lambda rng: tree(rng) | Causal(),
    "tree|chunked": lambda rng: tree(rng) | Chunked(2),
    "causal&bias": lambda rng: Causal() & bias(rng),
    "bias&bias&relative": lambda rng: bias(rng) & bias(rng, heads=1) & relative_bias(rng),
    "(a|b)&(c|d)": lambda rng: (SlidingWindow(9) | padding()) & (Chunked(128) | tree(rng)),
    "(a&b)|(c&d)": lambda rng: (Causal() & Chunked(3)) | (SlidingWindow(150) & padding()),
    "(a|b)&relative": lambda rng: (SlidingWindow(9) | padding()) & relative_bias(rng),
}


@both_kinds
@pytest.mark.parametrize("name", MASKS)
def test_masks(lib, rng, name, k):
    lib.check(masked_call(rng, k).but(mask=MASKS[name](rng), return_max_logits=True))


@both_kinds
@pytest.mark.parametrize("name", ["window64", "chunked50", "padding", "tree", "bias", "relative", "(a|b)&(c|d)"])
def test_cache_starts_shift_positions(lib, rng, name, k):
    call = masked_call(rng, k, include_new=True)
    call["batch"].cache_starts = np.int32([37, 3, 1_000_003])
    lib.check(call.but(mask=MASKS[name](rng)))


@both_kinds
@pytest.mark.parametrize("name", ["window3", "chunked50", "window|padding", "tree&window"])
def test_many_heads_and_splits(lib, rng, name, k):
    call = masked_call(rng, k, heads=72, layout="bf16_512")
    lib.check(call.but(mask=MASKS[name](rng), splits=3))


@both_kinds
@pytest.mark.parametrize("layout", ["deepseek_v32", "bf16_576"])
@pytest.mark.parametrize("name", ["window3", "padding", "window|padding", "bias_shared"])
def test_hidden_keys_may_hold_nan(lib, rng, name, layout, k):
    lib.check(poison_unseen(masked_call(rng, k, layout=layout).but(mask=MASKS[name](rng))))


@both_kinds
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_biases_of_other_types_and_strides(lib, rng, dtype, k):
    tables = [with_gaps(mask(rng).t.astype(FLOAT_TYPES[dtype])) for mask in (bias, relative_bias)]
    lib.check(masked_call(rng, k).but(mask=Bias(tables[0]) & RelativeBias(tables[1])))


@both_kinds
@pytest.mark.parametrize("heads", [12, 72])
def test_a_bias_may_hide_everything_from_one_head(lib, rng, heads, k):
    mask = bias(rng, heads)
    mask.t[:, 3] = mask.t[2] = mask.t[:, -1, :128] = -np.inf
    call = masked_call(rng, k, heads=heads)
    lib.check(call.but(mask=mask, sinks=normal(rng, heads), return_max_logits=True))


def test_a_parent_that_is_not_an_earlier_token_means_none(lib, rng):
    parents = np.int32([0, 1, 5, 2, INT32_MAX, INT32_MIN, 3, -2])
    lib.check(masked_call(rng, None, [(3, 8)]).but(mask=Tree(parents)))


@pytest.mark.parametrize("mask", [SlidingWindow(128), Chunked(96) & Causal()], ids=["window", "chunk"])
def test_a_window_at_the_end_of_a_million_tokens(lib, rng, mask):
    lib.check(attention_call(rng, [(2**20 - 3, 3)], pages=8).but(mask=mask))


def test_a_window_that_slides_through_a_prompt(lib, rng):
    lib.check(attention_call(rng, [(40, 200)], heads=2).but(mask=SlidingWindow(70)))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "fp16"])
@pytest.mark.parametrize("shared", [False, True], ids=["each_head", "shared"])
@pytest.mark.parametrize("heads", [12, 128])
def test_a_bias_over_dense_16_bit_keys(lib, rng, heads, shared, dtype):
    call = masked_call(rng, None, heads=heads, layout="bf16_576")
    table = normal(rng, (ROWS, 1 if shared else heads, 191), FLOAT_TYPES[dtype])
    table[rng.random(table.shape) < 0.2] = -np.inf
    table[..., 70] = -np.inf
    lib.check(poison_unseen(call.but(mask=Causal() & Bias(with_gaps(table)))))
