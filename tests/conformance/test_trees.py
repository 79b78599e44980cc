"""Trees of drafts: any size, positions by depth, and selection that keeps to a draft's own branch."""

import numpy as np
import pytest

import oracle
from oracle import BF16
from oracle.masks import Causal, Chunked, RelativeBias, SlidingWindow, Tree

from .harness import Call, assert_same_bits
from .harness.caches import normal, punch_holes
from .harness.cases import attention_call, indexer_call, make_batch, random_parents, select_call_with_scores

SHAPES = {
    "random": lambda rng, new: random_parents(rng, [(0, new)]),
    "star": lambda rng, new: np.minimum(np.arange(new) - 1, 0),
    "chain": lambda rng, new: np.arange(new) - 1,
    "two chains": lambda rng, new: np.arange(new) - 2,
    "deep": lambda rng, new: np.arange(new) - rng.choice([1, 1, 1, 2, 40], new),
}


def tree_of(rng, shape, requests):
    return Tree(np.concatenate([SHAPES[shape](rng, new) for _, new in requests]).astype(np.int32))


def last_draft_of_uniform_attention(lib, parents, mask):
    """Queries are 0 and only the last value is 1, so this is 1 over the number of keys that the last draft sees."""
    rows = np.zeros((1, len(parents), 512), BF16)
    rows[0, -1] = 1
    cache = oracle.PagedCache(rows, "bf16", np.int32([[0]]))
    q, batch = np.zeros((len(parents), 1, 512), BF16), make_batch([(0, len(parents))])
    out, _ = lib.check(Call("attention", q=q, keys=cache, batch=batch, scale=1.0, mask=mask))
    return out[-1, 0, 0]


def test_the_last_of_64_children_sees_the_root_and_itself(lib):
    parents = np.int32([-1] + [0] * 64)
    assert last_draft_of_uniform_attention(lib, parents, Tree(parents)) == 0.5


def test_a_window_counts_depths(lib):
    parents = np.int32([-1, 0, 0])
    assert last_draft_of_uniform_attention(lib, parents, Tree(parents) & SlidingWindow(2)) == 0.5


@pytest.mark.parametrize("k", [None, 90], ids=["dense", "sparse"])
@pytest.mark.parametrize("shape", SHAPES)
def test_large_trees(lib, rng, shape, k):
    requests = [(30, 200), (10, 3), (0, 65)]
    lib.check(attention_call(rng, requests, heads=2, k=k).but(mask=tree_of(rng, shape, requests)))


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}], ids=["fastest", "invariant"])
@pytest.mark.parametrize(("layout", "heads"), [("deepseek_v32", 3), ("bf16_576", 40)])
@pytest.mark.parametrize("other", ["window", "chunked", "relative"])
def test_other_masks_see_depths(lib, rng, other, layout, heads, options):
    requests = [(70, 75), (3, 4)]
    masks = {"window": SlidingWindow(9), "chunked": Chunked(16), "relative": RelativeBias(normal(rng, (79, 1, 40)))}
    call = attention_call(rng, requests, heads=heads, layout=layout)
    lib.check(call.but(mask=masks[other] & tree_of(rng, "deep", requests), **options))


def test_a_padding_row_is_no_parent(lib, rng):
    call = attention_call(rng, [(0, 9)], heads=2, include_new=True)
    call["batch"].cache_lengths[:] = 6
    lib.check(call.but(mask=Tree(np.int32([-1, 0, 1, 2, 0, 3, 3, 5, 4])) & SlidingWindow(2)))


def test_siblings_do_not_select_each_other(lib, rng):
    call = select_call_with_scores(rng, np.float32([[9, 1]]), k=1, heads=1, new=2)
    indices, _, _ = lib.check(call.but(mask=Tree(np.int32([-1, -1]))))
    assert indices.tolist() == [[0], [1]]


@pytest.mark.parametrize("k", [8, 300])
@pytest.mark.parametrize("shape", SHAPES)
def test_select(lib, rng, shape, k):
    requests = [(37, 150), (500, 3), (0, 5)]
    call = indexer_call(rng, requests, heads=16, k=k, page_size=16)
    punch_holes(rng, call["cache"], share=0.1)
    lib.check(call.but(mask=tree_of(rng, shape, requests) & Causal(), return_scores=True))


@pytest.mark.parametrize("columns", [20_000, 300_000])
def test_the_best_scores_of_a_long_row_lie_on_other_branches(lib, rng, columns):
    scores = normal(rng, (1, columns))
    scores[0, -20:] += 100
    call = select_call_with_scores(rng, scores, k=3, heads=1, new=20)
    call = call.but(mask=Tree(np.full(20, -1, np.int32)))
    assert_same_bits(lib.run(call)[:2], call.expected()[:2])


def test_drafts_with_nan_scores_keep_to_their_branches(lib, rng):
    call = indexer_call(rng, [(5, 40)], heads=16, k=20)
    call["weights"][::2, 3] = np.nan
    lib.check(call.but(mask=tree_of(rng, "deep", [(5, 40)]), return_scores=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kpool": 4}, "mask is a Tree, but kpool is 4"),
        ({"causal": False}, "mask is given, but causal is false"),
        ({"mask": SlidingWindow(3)}, "mask must be a Tree or Causal"),
    ],
)
def test_what_select_refuses(lib, rng, options, message):
    call = indexer_call(rng, [(50, 2)], k=4).but(mask=Tree(np.int32([-1, -1])))
    with pytest.raises(ValueError, match=message):
        lib.run(call.but(**options))
