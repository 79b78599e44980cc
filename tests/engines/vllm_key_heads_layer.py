"""What the tests of vLLM's Qwen4 and MiniMax-M3 share: a configuration, and metadata from vLLM's own builders."""

import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import forward_context
from vllm.config import CUDAGraphMode, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.v1.attention.backend import CommonAttentionMetadata

from . import interpreter
from .kernels import put
from .key_heads_step import HEADS, MAX_LENGTH
from .vllm_layer import CPU, MAX_ROWS


def import_with(stand_ins, package, *names):
    """Modules of `package`, which get `stand_ins` in place of the modules so named. Later imports do not."""
    missing = stand_ins.keys() - sys.modules.keys()
    sys.modules.update({name: stand_ins[name] for name in missing})
    modules = [import_module(f"{package}.{name}") for name in names]
    for name in missing:
        del sys.modules[name]
    return modules


def run_triton_alone(monkeypatch):
    interpreter.round_to_nearest(monkeypatch)
    interpreter.multiply_bf16(monkeypatch)
    interpreter.take_integer_masks(monkeypatch)
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0))


def record_calls(record, stage, owner, *names):
    for name in names:
        record.install(stage, owner, name, getattr(owner, name))


def config_with(model_config, page, drafts, fp8):
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = SimpleNamespace(
        hf_config=model_config, hf_text_config=model_config, dtype=torch.bfloat16, max_model_len=MAX_LENGTH,
        uses_mrope=False, get_num_attention_heads=lambda _: HEADS,
    )  # fmt: skip
    config.scheduler_config.max_num_batched_tokens, config.scheduler_config.max_num_seqs = MAX_ROWS, 8
    config.cache_config.block_size, config.cache_config.cache_dtype = page, "fp8" if "cache" in fp8 else "auto"
    config.attention_config.indexer_kv_dtype = "fp8" if "index" in fp8 else "bf16"
    if drafts:
        config.speculative_config = SimpleNamespace(
            num_speculative_tokens=drafts, enable_adaptive_verification=False, parallel_drafting=False,
            max_num_new_slots_for_drafting=0, use_dspark=lambda: False,
        )  # fmt: skip
    return config


def among_other_layers(data):
    """`[pages, heads, page_size, row]`. As in vLLM, a block has the pages of several layers."""
    return torch.stack([torch.zeros_like(data), data], dim=1)[:, 1].transpose(1, 2)


def metadata_of(owner, config, step, page_table):
    offsets = put(step.batch.row_offsets)
    # Only the sign of a slot matters here, as no cache is written.
    slots = torch.where(torch.arange(len(step.q)) < step.rows, 0, -1)
    common = CommonAttentionMetadata(
        query_start_loc=offsets, query_start_loc_cpu=offsets, seq_lens=put(step.lengths),
        seq_lens_cpu_upper_bound=put(step.lengths), num_reqs=len(step.requests), num_actual_tokens=len(step.q),
        max_query_len=int(offsets.diff().max()), max_seq_len=int(step.lengths.max()),
        block_table_tensor=put(page_table), slot_mapping=slots,
    )  # fmt: skip
    with set_current_vllm_config(config):
        spec, builder = owner.get_kv_cache_config(config).spec, owner.get_attn_backend().get_builder_cls()
        return builder(spec, ["layer"], config, CPU).build(0, common)


def without_reads_on_the_host():
    """Each of these would wait for a GPU, and a CUDA graph would keep the value that it read."""
    names = "item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"
    return mock.patch.multiple(torch.Tensor, **dict.fromkeys(names, mock.Mock(side_effect=AssertionError("a read"))))


def forward_pass(metadata):
    context = forward_context.ForwardContext(
        no_compile_layers={}, attn_metadata=metadata, slot_mapping={}, cudagraph_runtime_mode=CUDAGraphMode.NONE
    )
    return forward_context.override_forward_context(context)
