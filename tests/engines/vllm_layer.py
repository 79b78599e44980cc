"""Drives the part of vLLM's DeepSeek-V3.2 and GLM-5 layer that selects and attends, on a CPU.

The metadata builders, the back ends and the layer's method are vLLM's. Its Triton kernels run in Triton's interpreter.
"""

import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm import _custom_ops, forward_context, plugins
from vllm.config import CUDAGraphMode, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.layers.attention import sparse_mla_attention
from vllm.models.deepseek_v32 import attention as model
from vllm.utils import torch_utils
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import registry
from vllm.v1.attention.backends.mla import flashmla_sparse, index_group, indexer
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker import worker_base, workspace

import oracle
from conformance.harness.cases import SOFTMAX_SCALE

from . import kernels
from .kernels import get, put
from .step import INDEX_HEADS, MAX_LENGTH, PAGE, K

CPU = torch.device("cpu")
MAX_ROWS = 64
# vLLM 0.36 added the layer's name.
_NAME_ARGUMENT = {"layer_name": "attention"}
if "layer_name" not in inspect.signature(model.DeepseekV32Attention._sparse_indexer_and_attn).parameters:
    _NAME_ARGUMENT = {}


def replace_gpu_parts(monkeypatch):
    """Returns the record of which of vLLM's kernels ran."""
    record = kernels.Kernels(monkeypatch)
    replace_scores(record, sparse_attn_indexer)
    record.install("scores", _custom_ops, "cp_gather_indexer_k_quant_cache", _gather_index_keys)
    record.install("top_k", _custom_ops, "top_k_per_row_prefill", _prefill_top_k)
    record.install("top_k", _custom_ops, "top_k_per_row_decode", _decode_top_k)
    record.install("attention", _custom_ops, "concat_mla_q", _concatenate_query)
    record.install("attention", flashmla_sparse, "flash_mla_with_kvcache", kernels.flash_mla_with_kvcache)
    record.install("attention", flashmla_sparse, "flash_mla_sparse_fwd", kernels.flash_mla_sparse_fwd)
    monkeypatch.setattr(flashmla_sparse, "get_mla_metadata", lambda: (None, None))

    # FlashAttention's package refuses to load without a driver.
    for package in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
        monkeypatch.setitem(sys.modules, package, mock.Mock())
    for module in (sparse_mla_attention, torch_utils):
        monkeypatch.setattr(module, "PIN_MEMORY", False)
    for module in (flashmla_sparse, indexer):
        monkeypatch.setattr(module, "num_compute_units", lambda *_: 132)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(index_group, "current_stream", mock.MagicMock)
    monkeypatch.setattr(torch, "Stream", mock.MagicMock)
    monkeypatch.setattr(torch, "Event", mock.MagicMock)
    monkeypatch.setattr(sparse_mla_attention, "get_tensor_model_parallel_world_size", lambda: 1)
    monkeypatch.setattr(workspace, "_manager", workspace.WorkspaceManager(CPU))
    return record


def replace_scores(record, module):
    record.install("scores", module, "fp8_fp4_paged_mqa_logits", _paged_scores)
    record.install("scores", module, "fp8_fp4_mqa_logits", _compressed_scores)


def _paged_scores(q, data, weights, lengths, page_table, schedule, **_):
    return kernels.paged_scores(q[0], data, weights, lengths, page_table)


def _compressed_scores(q, keys, weights, starts, ends, columns, **_):
    scores = kernels.ragged_scores(q[0], keys, weights, starts, ends)
    return torch.stack([row.roll(-int(start))[:columns] for row, start in zip(scores, starts, strict=True)])


def _gather_index_keys(data, keys, scales, page_table, offsets):
    cache = oracle.PagedCache(get(data), "index_fp8", get(page_table))
    slots = [cache.slots_of(request, np.arange(count)) for request, count in enumerate(np.diff(get(offsets)))]
    parts = cache.read_parts(np.concatenate(slots))
    keys.view(torch.uint8).copy_(put(parts["codes"]))
    scales.copy_(put(parts["scales"]))


def _prefill_top_k(scores, starts, ends, out, *_):
    out.copy_(kernels.top_k(scores, starts, ends, out.shape[1]))


def _decode_top_k(scores, next_n, lengths, out, *_):
    out.copy_(kernels.top_k(scores, None, lengths.flatten(), out.shape[1]))


def _concatenate_query(latent, rope, out):
    out[:, : latent.shape[1]] = torch.cat([latent, rope], dim=-1)


def start_vllm(opt_in, monkeypatch, stages, shadow=""):
    """Has vLLM load its plugins, and returns the record of which of vLLM's own kernels then run."""
    opt_in(stages)
    monkeypatch.setenv("SPARSEMLA_SHADOW", shadow)
    monkeypatch.setattr(plugins, "plugins_loaded", False)
    monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {})
    plugins.load_general_plugins()
    return replace_gpu_parts(monkeypatch)


def start_fixture(replace_model_s_parts):
    """For the tests of one model, whose own kernels `replace_model_s_parts` replaces."""

    @pytest.fixture
    def start(opt_in, monkeypatch):
        """Has vLLM load its plugins, and returns the set of stages for which vLLM's own kernels then run."""

        def start(stages, shadow=""):
            record = start_vllm(opt_in, monkeypatch, stages, shadow)
            replace_model_s_parts(record, monkeypatch)
            return record.stages_run

        return start

    return start


def as_scheduled_step(run):
    """Returns what `run` does when vLLM's scheduler has asked for it."""
    wrapper = worker_base.WorkerWrapperBase()
    wrapper.worker, wrapper.mm_receiver_cache = SimpleNamespace(execute_model=lambda _: run()), None
    return wrapper.execute_model(None)


def split_over_two_ranks(monkeypatch, rank):
    """Acts as one of two tensor-parallel ranks that share a prefill's tokens. The other's rows come back as zeros."""
    group = SimpleNamespace(world_size=2, rank_in_group=rank)
    monkeypatch.setattr(parallel_state, "_TP", group)
    monkeypatch.setattr(Layer, "use_shardq", True)

    def shard_q(q, share):
        q = torch.cat(q, dim=-1)
        return q[: share.num_decode_tokens], q[share.num_decode_tokens + share.local_token_ids]

    def unshard_out(out, share, decode_out):
        whole = out.new_zeros((len(share.token_ids), *out.shape[1:])).index_copy(0, share.local_token_ids.long(), out)
        return whole if decode_out is None else torch.cat([decode_out, whole])

    monkeypatch.setattr(model, "shard_q", shard_q)
    monkeypatch.setattr(model, "unshard_out", unshard_out)


def _config(step, drafts):
    _, heads, width = step.q.shape
    sizes = SimpleNamespace(
        index_topk=K, index_n_heads=INDEX_HEADS, index_head_dim=128, kv_lora_rank=512, qk_nope_head_dim=128,
        qk_rope_head_dim=width - 512, v_head_dim=512,
    )  # fmt: skip
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = SimpleNamespace(
        hf_text_config=sizes,
        dtype=torch.bfloat16,
        max_model_len=MAX_LENGTH,
        model_arch_config=SimpleNamespace(total_num_attention_heads=heads),
        get_num_attention_heads=lambda _: heads,
    )
    config.scheduler_config.max_num_batched_tokens, config.scheduler_config.max_num_seqs = MAX_ROWS, 8
    config.cache_config.cache_dtype = "auto" if step.cache.format == "bf16" else "fp8_ds_mla"
    config.attention_config.sparse_mla_prefill_workspace_factor = 8
    config.attention_config.sparse_mla_shard_q_min_tokens = 1
    if drafts:
        config.speculative_config = SimpleNamespace(
            num_speculative_tokens=drafts, enable_adaptive_verification=False, max_num_new_slots_for_drafting=0
        )
    return config


class Layer:
    """Has the attributes that `DeepseekV32Attention._sparse_indexer_and_attn` reads."""

    layer_name = _dense_mha_metadata_layer_name = "attention"
    skip_topk = use_pcp = pcp_shard_decode_requests = _fp8_kv_needs_view = _fp8_query = use_shardq = False
    dcp_manager = prefill_backend = None
    kv_lora_rank = v_head_dim = 512
    buffer_width = K
    _use_sparse_mha = model.DeepseekV32Attention._use_sparse_mha
    _forward_sparse_mqa = getattr(model.DeepseekV32Attention, "_forward_sparse_mqa", None)

    def __init__(self, step, backend="FLASHMLA_SPARSE", drafts=0):
        self.step, self._vllm_config = step, _config(step, drafts)
        _, self.num_local_heads, width = step.q.shape
        # With this the layer's last product leaves attention's result as it is.
        self.W_UV = torch.eye(512, dtype=torch.bfloat16).expand(self.num_local_heads, -1, -1)
        self.topk_indices_buffer = torch.full((MAX_ROWS, self.buffer_width), -1, dtype=torch.int32)
        self.kv_cache = put(step.cache.data)
        self.indexer = SimpleNamespace(
            k_cache=SimpleNamespace(prefix="indexer", kv_cache=put(step.index_cache.data)),
            indexer_op=SimpleNamespace(topk_backend="auto", logits_dtype=torch.float32),
            quant_block_size=128, scale_fmt="ue8m0", topk_tokens=K, head_dim=128, max_model_len=MAX_LENGTH,
            max_total_seq_len=8 * MAX_LENGTH,
        )  # fmt: skip
        # As vLLM's platform and selector do it.
        self.backend = resolve_obj_by_qualname(".".join(AttentionBackendEnum[backend].get_class().full_cls_name()))
        self._vllm_config.compilation_config.static_forward_context.update(attention=self, indexer=self)
        with set_current_vllm_config(self._vllm_config):
            self.impl = self.backend.get_impl_cls()(
                self.num_local_heads, width, SOFTMAX_SCALE, 1, None, None, self._vllm_config.cache_config.cache_dtype,
                None, "decoder", None, topk_indices_buffer=self.topk_indices_buffer, q_lora_rank=None,
                kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=width - 512, qk_head_dim=width - 384,
                v_head_dim=512, kv_b_proj=None,
            )  # fmt: skip

    def get_attn_backend(self):
        return self.backend

    def build_metadata(self):
        step, offsets = self.step, put(self.step.batch.row_offsets)
        common = CommonAttentionMetadata(
            query_start_loc=offsets, query_start_loc_cpu=offsets, seq_lens=put(step.lengths),
            seq_lens_cpu_upper_bound=put(step.lengths), num_reqs=len(step.requests), num_actual_tokens=len(step.q),
            max_query_len=int(offsets.diff().max()), max_seq_len=int(step.lengths.max()),
            block_table_tensor=put(step.page_table), slot_mapping=put(step.slots()),
        )  # fmt: skip
        spec = MLAAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=step.q.shape[-1], dtype=torch.bfloat16)
        with set_current_vllm_config(self._vllm_config):
            attention = self._attention_builder()(spec, ["attention"], self._vllm_config, CPU).build(0, common)
            return {"attention": attention, "indexer": self._indexer_metadata(spec, common)}

    def _indexer_metadata(self, spec, common):
        width = common.block_table_tensor.shape[1]
        builder = indexer.DeepseekV32IndexerMetadataBuilder(
            spec, ["indexer"], self._vllm_config, CPU, block_table_width=width
        )
        return builder.build(0, common)

    def _attention_builder(self):
        # FlashInfer's builder plans on the GPU, and adds only that plan to what FlashMLA's builder makes.
        if not self.backend.get_name().startswith("FLASHINFER"):
            return self.backend.get_builder_cls()
        self.impl.fp8_use_mixed_batch = False
        return flashmla_sparse.FlashMLASparseMetadataBuilder

    def forward_context(self, metadata):
        context = forward_context.ForwardContext(
            no_compile_layers={"attention": self}, attn_metadata=metadata, slot_mapping={},
            cudagraph_runtime_mode=CUDAGraphMode.NONE,
        )  # fmt: skip
        return forward_context.override_forward_context(context)

    def run(self, metadata):
        """Returns the chosen positions and attention's result."""
        step = self.step
        q = put(step.q)
        out = q.new_full((len(q), self.num_local_heads * 512), torch.nan)
        # vLLM's product of the queries has the heads outermost.
        latent, rope = q[..., :512].transpose(0, 1).contiguous().transpose(0, 1), q[..., 512:].contiguous()
        with self.forward_context(metadata):
            model.DeepseekV32Attention._sparse_indexer_and_attn(
                self, None, q, None, None, put(step.index_q), None, put(step.weights), None, None, latent, rope, out,
                **_NAME_ARGUMENT,
            )  # fmt: skip
        return get(self.topk_indices_buffer[: len(q)]), get(out).reshape(len(q), -1, 512)
