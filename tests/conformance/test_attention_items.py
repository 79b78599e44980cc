"""Rows that two CTAs finish together, CTAs that take one row after another, and the last rows of a wave."""

import numpy as np
import pytest

from oracle.masks import SlidingWindow

from .harness import assert_same_bits
from .harness.caches import LATENT_LAYOUTS, MAIN_LAYOUTS, normal
from .harness.cases import FLOAT_TYPES, attention_call, extra_keys, poison_unseen, with_gaps, with_requests
from .harness.compare import assert_attention_close

pytestmark = pytest.mark.gpu

# No keys before, less than a tile, and one to six tiles.
UNEVEN = ((0, 1), (20, 2), (63, 1), (100, 1), (0, 0), (190, 1), (250, 2), (380, 1))


@pytest.mark.parametrize("heads", [5, 16, 24, 64])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("layout", LATENT_LAYOUTS)
def test_rows_cut_in_two(lib, rng, layout, dtype, heads):
    call = attention_call(rng, UNEVEN, heads=heads, k=330, layout=layout, dtype=FLOAT_TYPES[dtype], spare_rows=1)
    call = poison_unseen(call.but(splits=2, sinks=normal(rng, heads), return_max_logits=True))
    assert_same_bits(lib.run(call), lib.check(call))


# Around half of the 114 or 132 SMs of a Hopper card.
@pytest.mark.parametrize("rows", [56, 57, 58, 64, 65, 66, 67])
@pytest.mark.parametrize("heads", [8, 32, 64])
def test_as_many_halves_as_sms(lib, rng, heads, rows):
    call = attention_call(rng, [(700, 1)], heads=heads, k=600, deviation=3).but(splits=2)
    large, sources = with_requests(call, [0] * rows)
    assert_attention_close(lib.run(large), [result[sources] for result in call.expected()])


@pytest.mark.parametrize("heads", [16, 32, 64])
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
@pytest.mark.parametrize("empty", [slice(0, 128), slice(128, 256)], ids=["first", "second"])
def test_either_half_may_see_nothing(lib, rng, empty, layout, heads):
    call = attention_call(rng, [(300, 60)], heads=heads, k=256, layout=layout)
    call["keys"].indices[::2, empty] = -1
    call["keys"].indices[5] = -1
    out, lse = call.empty_outputs()
    lib.check(call.but(splits=2, sinks=normal(rng, heads)), out=[with_gaps(out, 24, 8), with_gaps(lse)])


@pytest.mark.parametrize("kind", ["dense", "window", "sparse", "extra"])
@pytest.mark.parametrize("heads", [12, 32, 64])
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_a_block_takes_rows_of_any_length_in_turn(lib, rng, layout, heads, kind):
    requests = UNEVEN * 40
    order = rng.permutation(len(requests))
    k = None if kind in ("dense", "window") else 200
    call = attention_call(rng, [requests[i] for i in order], heads=heads, k=k, layout=layout, spare_rows=3)
    if k is not None:
        call["keys"].lengths = rng.integers(0, k + 1, len(call["q"]), np.int32)
    if kind == "window":
        call = call.but(mask=SlidingWindow(130))
    if kind == "extra":
        call = call.but(extra=extra_keys(rng, call, layout, k=70))
    lib.check(call.but(splits=1))


# Just past whole waves of 114 or 132 CTAs, where the last rows get a launch of their own.
@pytest.mark.parametrize(
    ("heads", "rows"), [(16, 115), (16, 133), (16, 268), (64, 67), (64, 140), (128, 67), (128, 96)]
)
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_a_few_rows_past_whole_waves(lib, rng, layout, heads, rows):
    call = attention_call(rng, [(2500, 1), (900, 1), (2100, 1)], heads=heads, k=2048, layout=layout)
    call = call.but(sinks=normal(rng, heads), return_max_logits=True)
    large, sources = with_requests(call, rng.integers(0, 3, rows).tolist())
    assert_attention_close(lib.run(large), [result[sources] for result in call.expected()])


@pytest.mark.parametrize("heads", [1, 8, 20])
@pytest.mark.parametrize(("layout", "dtype"), [("bf16_576", "bf16"), ("bf16_576", "fp16"), ("fp16_576", "fp16")])
def test_sparse_prefill_of_few_heads_over_16_bit_keys(lib, rng, layout, dtype, heads):
    call = attention_call(rng, [(1900, 270)], heads=heads, k=2048, layout=layout, dtype=FLOAT_TYPES[dtype])
    lib.check(poison_unseen(call))
