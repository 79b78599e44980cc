"""Builds vLLM's sparse attention layer of Qwen4 on a CPU, and drives the part that selects and attends.

Its kernels for the scores and for attention run in Triton's interpreter. The step's own queries and caches take the
place of the kernel that makes them.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform

from . import kernels
from .kernels import get, put
from .key_heads_step import HEADS, KPOOL, MAX_LENGTH, POOLS, SCALES, WIDTH, Qwen4Step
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

_PACKAGE = "vllm.models.qwen4_exp.nvidia"
# These import every quantisation method. Of the layer's base class, only the projections are used.
_STAND_INS = {
    f"{_PACKAGE}.model": SimpleNamespace(without_modelopt_fp4=lambda config: config),
    "vllm.model_executor.models.qwen3_next": SimpleNamespace(Qwen3NextAttention=torch.nn.Module),
    "vllm.model_executor.models.qwen3_vl": SimpleNamespace(mrope_positions_factor=lambda _: 1),
}
qsa, indexer, index_kernels, attention_kernels = import_with(
    _STAND_INS, _PACKAGE, "qsa", "qsa_indexer", "ops.qsa_indexer", "ops.qsa"
)
# vLLM 0.35 keeps tokens and their count between the layers, and 0.36 keeps pools.
KEEPS_TOKENS = hasattr(indexer.QSAIndexer, "packed_output_width")


def replace_gpu_parts(record, monkeypatch):
    run_triton_alone(monkeypatch)
    record.install("selection", index_kernels, "_topk", _top_k)
    record_calls(record, "attention", attention_kernels, "qsa_sparse_paged_attention")
    # One split, so that the interpreter runs few programs.
    monkeypatch.setattr(attention_kernels, "_select_config", lambda *_: (64, 1, 1, 1))
    monkeypatch.setattr(current_platform, "supports_fp8", lambda: True, raising=False)
    monkeypatch.setattr(current_platform, "has_device_capability", lambda least, *_: least <= 90, raising=False)
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "1")


def _top_k(scores, visible, tokens, kpool, out, *_, **__):
    out.copy_(kernels.top_k(scores, None, visible, tokens // kpool))


class Layer:
    def __init__(self, rng, requests, *, drafts=0, fp8=(), **options):
        self.step = step = Qwen4Step(rng, requests, fp8, **options)
        sizes = SimpleNamespace(
            hidden_size=16, num_attention_heads=HEADS, num_key_value_heads=step.key_heads, head_dim=WIDTH,
            max_position_embeddings=MAX_LENGTH, rope_parameters={"rope_type": "default"}, rms_norm_eps=1e-6,
            indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=WIDTH, indexer_budget=POOLS * KPOOL,
            indexer_compress_ratio=KPOOL,
        )  # fmt: skip
        self.config = config_with(sizes, step.cache.page_size, drafts, fp8)
        width = (POOLS + 1) * KPOOL if KEEPS_TOKENS else POOLS
        self.buffer = torch.full((MAX_ROWS, width), 7, dtype=torch.int32)  # Left by an earlier step.
        with set_current_vllm_config(self.config):
            self.layer = layer = qsa.Qwen4ExpQSAAttention(
                vllm_config=self.config, config=sizes, layer_id=0, topk_indices_buffer=self.buffer,
                prefix="model.layers.0.self_attn",
            )  # fmt: skip
        layer.use_fused_qsa_prepare, (layer._k_scale_float, layer._v_scale_float) = True, SCALES
        layer.bind_kv_cache(among_other_layers(put(step.data)).view(layer.kv_cache_torch_dtype))
        layer.indexer.compressed_key_cache.bind_kv_cache(among_other_layers(put(step.index_cache.data)[:, :, None]))

    def build_metadata(self):
        step, pools, ring = self.step, self.layer.indexer.compressed_key_cache, self.layer.indexer.raw_key_cache
        return {
            self.layer.layer_name: metadata_of(self.layer, self.config, step, step.cache.page_table),
            pools.prefix: metadata_of(pools, self.config, step, step.index_cache.page_table),
            ring.prefix: metadata_of(ring, self.config, step, step.cache.page_table[:, :1]),
        }

    def _prepare(self, *args, **_):
        args[7].copy_(put(self.step.index_q))
        return put(self.step.q), put(self.step.gate)

    def run(self, metadata, may_wait=True):
        """Returns the chosen pools and attention's result."""
        rows = len(self.step.q)
        out, unread = torch.full(self.step.q.shape, torch.nan, dtype=torch.bfloat16), torch.empty(rows, 5 * WIDTH)
        guard = nullcontext() if may_wait else without_reads_on_the_host()
        with forward_pass(metadata), mock.patch.object(indexer, "qsa_prepare", self._prepare), guard:
            self.layer._run_qsa(unread, torch.arange(rows), None, None, None, out, None, unread)
        pools = self.buffer[:rows]
        if KEEPS_TOKENS:
            is_whole = torch.arange(POOLS) < pools[:, -1:] // KPOOL
            pools = torch.where(is_whole, pools[:, : POOLS * KPOOL : KPOOL] // KPOOL, -1)
        return get(pools.clone()), get(out)

    def check(self, **options):
        self.step.check(*self.run(self.build_metadata()), **options)
