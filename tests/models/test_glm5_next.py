"""Pooled selection against the indexer of GLM-5.3-Flash."""

from types import SimpleNamespace

import numpy as np
import pytest

from conformance.harness import Call
from conformance.harness.caches import random_cache
from conformance.harness.cases import make_batch

TOKENS, HIDDEN, HEADS, KPOOL, SELECTED = 403, 96, 32, 4, 128
# A prompt in two chunks that split a pool, and then decode steps.
STEPS = ((0, 150), (150, 250), (400, 1), (401, 1), (402, 1))
# FP8 keeps four significant bits, which moves a score by a few hundredths of a row's deviation.
# That swaps some pools at the cut, and must swap no others.
MIN_OVERLAP, MAX_DISTANCE_FROM_CUT = 0.97, 0.25


@pytest.fixture(scope="module")
def model():
    """The indexer's inputs to scoring, its scores for each pool, and its selection."""
    torch = pytest.importorskip("torch")
    modeling = pytest.importorskip("transformers.models.glm5_next.modeling_glm5_next")
    config = SimpleNamespace(
        hidden_size=HIDDEN,
        q_lora_rank=HIDDEN,
        qk_rope_head_dim=0,
        index_n_heads=HEADS,
        index_head_dim=128,
        index_topk=SELECTED,
        index_kpool=KPOOL,
        index_kpool_always_select_tail=True,
    )
    torch.manual_seed(0)
    indexer = modeling.Glm5NextTextIndexer(config, layer_idx=0).requires_grad_(False)
    indexer.index_kpool_compress_ape.normal_()
    indexer.index_kpool_compress_gate.normal_(std=HIDDEN**-0.5)
    hidden, residual = torch.randn(2, TOKENS, HIDDEN)

    q = indexer.wq_b(residual).view(TOKENS, HEADS, 128)
    weights = indexer.weights_proj(hidden) * HEADS**-0.5 * indexer.softmax_scale
    keys, gates = indexer.k_norm(indexer.wk(hidden)), hidden @ indexer.index_kpool_compress_gate.T
    pooled = indexer.get_pooled_states(torch.cat([keys, gates, torch.ones(TOKENS, 1)], dim=1)[None])[0][0]
    tensors = {
        "q": q,
        "weights": weights,
        "keys": keys,
        "gates": gates,
        "ape": indexer.index_kpool_compress_ape,
        "scores": (weights[..., None] * (q @ pooled.T).relu()).sum(dim=1),
        "indices": indexer(hidden[None], residual[None], torch.ones(1, TOKENS, dtype=torch.bool), None)[0],
    }
    return SimpleNamespace(**{name: tensor.numpy().copy() for name, tensor in tensors.items()})


def select_step_by_step(lib, rng, model, hadamard):
    cache = random_cache(rng, "index_128", [TOKENS // KPOOL], 16)
    tail = np.zeros((1, 2, KPOOL, 128), np.float32)
    q, weights = lib.run(Call("quantize_index_queries", q=model.q, weights=model.weights, hadamard=hadamard))
    for cached, new in STEPS:
        rows, batch = slice(cached, cached + new), make_batch([(cached, new)])
        pooling = {"keys": model.keys[rows], "gates": model.gates[rows], "ape": model.ape, "hadamard": hadamard}
        cache, tail = lib.run(Call("append_pooled", cache=cache, tail=tail, batch=batch, max_drafts=0, **pooling))
        call = Call("select", q=q[rows], weights=weights[rows], cache=cache, batch=batch, k=SELECTED // KPOOL)
        yield from lib.run(call.but(kpool=KPOOL, always_select_tail=True))[0]


@pytest.mark.parametrize("hadamard", [False, True])
def test_pooled_selection(lib, rng, model, hadamard):
    overlaps = []
    for position, ours in enumerate(select_step_by_step(lib, rng, model, hadamard)):
        theirs = model.indices[position]
        assert ours.shape == theirs.shape
        ours, theirs = ours[ours >= 0], np.sort(theirs[theirs >= 0])
        pools, rest = divmod(position + 1, KPOOL)
        if pools <= SELECTED // KPOOL:
            assert ours.tolist() == theirs.tolist()
            continue
        assert len(ours) == len(theirs) == SELECTED + rest
        assert ours[SELECTED:].tolist() == theirs[SELECTED:].tolist()
        scores = model.scores[position, :pools]
        cut = scores[theirs[:SELECTED] // KPOOL].min()
        swapped = np.setxor1d(ours, theirs) // KPOOL
        assert np.abs(scores[swapped] - cut).max(initial=0) <= MAX_DISTANCE_FROM_CUT * scores.std()
        overlaps.append(np.isin(ours[:SELECTED], theirs).mean())
    assert np.mean(overlaps) >= MIN_OVERLAP
