"""Builds vLLM's sparse attention layer of MiniMax-M3 on a CPU, and drives the part that selects and attends.

Its kernels run in Triton's interpreter, except the two that sort a decode step's scores.
"""

import inspect
import sys
from contextlib import nullcontext
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform

from .kernels import get, put
from .key_heads_step import BLOCK, BLOCKS, HEADS, MAX_LENGTH, SCALES, WIDTH, MiniMaxStep
from .vllm_key_heads_layer import (
    among_other_layers,
    config_with,
    forward_pass,
    import_with,
    metadata_of,
    record_calls,
    run_triton_alone,
    without_reads_on_the_host,
)
from .vllm_layer import MAX_ROWS

_PACKAGE = "vllm.models.minimax_m3"
# The package's own `__init__` imports the draft model too.
sys.modules.setdefault(_PACKAGE, module_from_spec(find_spec(_PACKAGE)))
# The parts for images need torchvision.
_STAND_INS = {f"{_PACKAGE}.common.{name}": mock.Mock() for name in ("mm_preprocess", "vision_tower")}
model, indexer, index_kernels, sparse_attention = import_with(
    _STAND_INS, _PACKAGE, "nvidia.model", "common.indexer", "common.ops.index_topk", "common.sparse_attention"
)


def replace_gpu_parts(record, monkeypatch):
    run_triton_alone(monkeypatch)
    record.install("selection", indexer, "minimax_m3_index_decode", _select_for_decode)
    record_calls(record, "selection", indexer, "minimax_m3_index_topk")
    record_calls(record, "attention", sparse_attention, "minimax_m3_sparse_attn", "minimax_m3_sparse_attn_decode")
    # With one configuration there is nothing to time.
    monkeypatch.setattr(index_kernels._topk_index_kernel.fn, "configs", [triton.Config({"BLOCK_SIZE_K": 8})])
    monkeypatch.setattr(current_platform, "fp8_dtype", lambda: torch.float8_e4m3fn, raising=False)
    monkeypatch.setattr(indexer, "select_indexer_impl_cls", lambda **_: indexer.MiniMaxM3IndexerTritonImpl)


def _select_for_decode(q, data, page_table, lengths, max_length, k, *options, out):
    """vLLM's scores already mark the forced blocks."""
    scores = torch.full((q.shape[1], len(q), MAX_LENGTH // BLOCK), -torch.inf)
    index_kernels.minimax_m3_index_decode_score(q, data, page_table, lengths, max_length, *options, score_out=scores)
    best, blocks = scores.topk(k)
    out[:, : len(q)] = blocks.masked_fill(best == -torch.inf, -1)


class Layer:
    def __init__(self, rng, requests, *, drafts=0, fp8=(), **options):
        self.step = step = MiniMaxStep(rng, requests, fp8=fp8, **options)
        sizes = SimpleNamespace(
            hidden_size=16, num_attention_heads=HEADS, num_key_value_heads=step.key_heads, head_dim=WIDTH,
            max_position_embeddings=MAX_LENGTH, rope_parameters={"rope_type": "default"}, rms_norm_eps=1e-6,
            index_n_heads=step.key_heads, index_head_dim=WIDTH, index_topk_blocks=BLOCKS, index_block_size=BLOCK,
            index_local_blocks=1,
        )  # fmt: skip
        self.config = config_with(sizes, BLOCK, drafts, fp8)
        self.buffer = torch.full((MAX_ROWS, step.key_heads, BLOCKS), 7, dtype=torch.int32)  # Left by an earlier step.
        with set_current_vllm_config(self.config):
            self.layer = layer = model.MiniMaxM3SparseAttention(
                sizes, 0, prefix="model.layers.0.self_attn", cache_config=self.config.cache_config,
                topk_indices_buffer=self.buffer,
            )  # fmt: skip
        for scale, value in zip((layer._k_scale, layer._v_scale), SCALES, strict=True):
            scale.fill_(value)
        layer.bind_kv_cache(among_other_layers(put(step.data)).view(layer.kv_cache_torch_dtype))
        layer.indexer.index_cache.bind_kv_cache(among_other_layers(put(step.index_cache.data)[:, :, None]))

    def build_metadata(self):
        step, keys = self.step, self.layer.indexer.index_cache
        return {
            self.layer.layer_name: metadata_of(self.layer, self.config, step, step.cache.page_table),
            keys.prefix: metadata_of(keys, self.config, step, step.index_cache.page_table),
        }

    def run(self, metadata, may_wait=True):
        """Returns the chosen blocks and attention's result."""
        q, index_q = put(self.step.q), put(self.step.index_q)
        out = torch.full_like(q, torch.nan)
        # vLLM 0.36 added the layer's name.
        name = [self.layer.layer_name] * ("layer_name" in inspect.signature(self.layer._run_attention).parameters)
        with forward_pass(metadata), nullcontext() if may_wait else without_reads_on_the_host():
            self.layer._run_attention(q.flatten(1), index_q.flatten(1), out.flatten(1), *name)
        return get(self.buffer[: len(q)].clone()), get(out)

    def check(self, **options):
        self.step.check(*self.run(self.build_metadata()), **options)
