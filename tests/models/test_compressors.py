"""`append_pooled` against DeepSeek-V4's compressors."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import oracle
from conformance.harness import Call
from conformance.harness.caches import random_cache
from conformance.harness.cases import make_batch
from conformance.harness.compare import assert_rows_close

TOKENS, HIDDEN = 386, 64
# A prompt in chunks that split a pool, and then decode steps, one of which completes a pool of every size.
STEPS = ((0, 3), (3, 147), (150, 232), (382, 1), (383, 1), (384, 1), (385, 1))
# Relative error of an entry. Transformers computes in f32 here, so this is the format's rounding.
BOUNDS = {"fp16": 4e-4, "bf16": 3e-3, "deepseek_v4": 4e-2, "index_fp8": 4e-2}
LAYOUTS = {512: ("fp16_512", "deepseek_v4"), 128: ("bf16_128", "index_128")}


@pytest.fixture(scope="module", params=["DeepseekV4CSACompressor", "DeepseekV4HCACompressor", "DeepseekV4Indexer"])
def compressor(request):
    """A compressor's projections and parameters, and the entries that it makes of them."""
    torch = pytest.importorskip("torch")
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = modeling.DeepseekV4Config(num_hidden_layers=1, hidden_size=HIDDEN, q_lora_rank=HIDDEN, index_n_heads=2)
    torch.manual_seed(0)
    module = getattr(modeling, request.param)(config).requires_grad_(False)
    for name, parameter in module.named_parameters():
        if name.endswith(("position_bias", "kv_norm.weight")):
            parameter.normal_()
    hidden, positions = 2 * torch.randn(1, TOKENS, HIDDEN), torch.arange(TOKENS)[None]
    if hasattr(module, "scorer"):  # The indexer gives its entries to that alone.
        with mock.patch.object(module.scorer, "forward", wraps=module.scorer.forward) as scorer:
            module(hidden, hidden, positions, None, 0)
        entries = scorer.call_args.args[1][0]
    else:
        entries = module(hidden, hidden, positions, None, 0)[0][0, 0]
    tensors = {
        "keys": module.kv_proj(hidden)[0],
        "gates": module.gate_proj(hidden)[0],
        "ape": module.position_bias,
        "gain": module.kv_norm.weight,
        "table": torch.cat(module.rotary_emb(hidden, position_ids=positions, layer_type="compress"), dim=-1)[0],
        "entries": entries,
    }
    return SimpleNamespace(eps=config.rms_norm_eps, **{name: value.numpy().copy() for name, value in tensors.items()})


@pytest.mark.parametrize("quantised", [False, True])
def test_compressed_entries(lib, rng, compressor, quantised):
    (count, width), (kpool, token_width) = compressor.entries.shape, compressor.ape.shape
    overlap = token_width > width
    cache = random_cache(rng, LAYOUTS[width][quantised], [count], 16)
    tail = np.full((1, 2, 2 * kpool if overlap else kpool, token_width), np.nan, np.float32)
    norm = oracle.Norm("rms", compressor.gain, eps=compressor.eps)
    rotation = oracle.Rotation(compressor.table, interleaved=True)
    call = Call("append_pooled", ape=compressor.ape, max_drafts=0, overlap=overlap, norm=norm, rotation=rotation)
    for cached, new in STEPS:
        tokens = {name: getattr(compressor, name)[cached : cached + new] for name in ("keys", "gates")}
        cache, tail = lib.run(call.but(cache=cache, tail=tail, batch=make_batch([(cached, new)]), **tokens))
    entries = cache.read(cache.slots_of(0, np.arange(count)))
    assert_rows_close("entries", entries, compressor.entries, BOUNDS[cache.format], ("entries", "channels"))
