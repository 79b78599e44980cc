"""A window plus extra keys against each kind of DeepSeek-V4 attention layer."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import oracle
from conformance.harness import Call
from conformance.harness.caches import random_cache
from conformance.harness.cases import make_batch
from conformance.harness.compare import assert_rows_close
from oracle import BF16
from oracle.masks import SlidingWindow

TOKENS, HEADS, WINDOW = 300, 8, 128
# The first rows, those around the first compressed entry of 128 tokens, and the last.
REQUESTS = ((0, 9), (122, 9), (TOKENS - 9, 9))
LAYER_TYPES = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")
# Relative error per token. Transformers computes in f32 here, so this is all rounding of our
# inputs: bf16 keeps 8 significant bits and FP8 keeps 4, in the keys and in the values.
BOUNDS = {"bf16_512": 6e-3, "deepseek_v4": 6e-2}


@pytest.fixture(scope="module", params=LAYER_TYPES)
def layer(request):
    """What a layer gives its attention function, what it gets back, and its indexer's choice."""
    torch = pytest.importorskip("torch")
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = modeling.DeepseekV4Config(
        num_hidden_layers=1,
        layer_types=[request.param],
        hidden_size=128,
        q_lora_rank=64,
        o_lora_rank=8,
        num_attention_heads=HEADS,
        sliding_window=WINDOW,
        index_n_heads=4,
        index_topk=20,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    module = modeling.DeepseekV4Attention(config, layer_idx=0).eval().requires_grad_(False)
    for name, parameter in module.named_parameters():
        if name.endswith(("sinks", "position_bias")):
            parameter.normal_(std=2)
    seen = SimpleNamespace(sinks=module.sinks.numpy(), scale=module.scaling, indices=None)
    seen.ratio = config.compress_rates.get(request.param)
    eager = modeling.eager_attention_forward

    def record(module, q, kv, *args, **kwargs):
        out, weights = eager(module, q, kv, *args, **kwargs)
        seen.q, seen.kv, seen.out = q[0].transpose(0, 1).numpy(), kv[0, 0].numpy(), out[0].double().numpy()
        return out, weights

    def record_selection(indexer, inputs, indices):
        seen.indices = indices[0].int().numpy()

    if request.param == "compressed_sparse_attention":
        module.compressor.indexer.register_forward_hook(record_selection)
    hidden, positions = torch.randn(1, TOKENS, config.hidden_size), torch.arange(TOKENS)[None]
    rotary = modeling.DeepseekV4RotaryEmbedding(config)
    angles = {kind: rotary(hidden, position_ids=positions, layer_type=kind) for kind in ("main", "compress")}
    mask = modeling.create_sliding_window_causal_mask(config, hidden, None, None, positions)
    with mock.patch.object(modeling, "eager_attention_forward", record):
        module(hidden, angles, positions, mask)
    return seen


def cache_of(lib, rng, layout, rows, page_size):
    """A cache in which every request shares these rows."""
    cache = random_cache(rng, layout, [len(rows)], page_size)
    slots = cache.slots_of(0, np.arange(len(rows))).astype(np.int32)
    cache.page_table = np.repeat(cache.page_table, len(REQUESTS), axis=0)
    return lib.run(Call("append", cache=cache, rows=rows, slots=slots))[0]


@pytest.mark.parametrize("layout", BOUNDS)
def test_window_plus_extra_attention(lib, rng, layer, layout):
    batch = make_batch(REQUESTS)
    positions = np.int32([token.position for token in batch.tokens()])
    extra = None
    if layer.ratio:
        compressed = cache_of(lib, rng, layout, layer.kv[TOKENS:], 16)
        if layer.indices is None:
            extra = oracle.Keys(compressed, lengths=(positions + 1) // layer.ratio)
        else:
            extra = oracle.Keys(compressed, layer.indices[positions])
    window = cache_of(lib, rng, layout, layer.kv[:TOKENS], 64)
    call = Call("attention", q=layer.q[positions].astype(BF16), keys=window, batch=batch, scale=layer.scale)
    out, _ = lib.check(call.but(extra=extra, mask=SlidingWindow(WINDOW), sinks=layer.sinks))
    assert_rows_close("out", out, layer.out[positions], BOUNDS[layout], ("rows", "heads", "channels"))
