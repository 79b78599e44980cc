"""GLM-5.3-Flash in vLLM, called from vLLM's own indexer of pools, whose Triton kernels also write the caches."""

# ruff: noqa: E402
import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from conformance.harness.caches import normal
from oracle import BF16

from .installed import require_engine
from .step import (
    DECODE,
    DRAFTS,
    KPOOL,
    MAX_LENGTH,
    POOL_PAGE,
    PREFILL,
    STAGE_SETS,
    K,
    PooledStep,
    assert_attention_matches,
)

require_engine("vllm")

import torch
from triton.runtime.interpreter import InterpreterBuilder
from vllm import _custom_ops
from vllm.compilation import breakable_cudagraph
from vllm.config import set_current_vllm_config

from .kernels import get, put
from .vllm_layer import Layer, as_scheduled_step, replace_scores, split_over_two_ranks, start_vllm

# The package's own `__init__` imports the whole model, with its vision tower.
sys.modules.setdefault("vllm.models.glm5next", module_from_spec(find_spec("vllm.models.glm5next")))
sparse_indexer = import_module("vllm.models.glm5next.nvidia.sparse_indexer")

RING = 2 * KPOOL
# Prefill chunks begin at a pool. Some requests have more new tokens than pools, or no pool at all.
PROMPTS = ((0, 2), (248, 9), (0, 7), (124, 8), (0, 3))
STEPS = {"decode": (DECODE, 0), "drafts": (DRAFTS, 2), "mixed": (DECODE + PROMPTS, 0)}


class PooledLayer(Layer):
    buffer_width = 2 * K

    def __init__(self, step, drafts=0):
        super().__init__(step, drafts=drafts)
        rng, rows = np.random.default_rng(0), len(step.q)
        self.kv_cache[..., 528:] = 0  # FlashMLA reads the RoPE part that this model leaves empty.
        self.index_data = put(step.index_cache.data).clone()
        self.tail = put(normal(rng, (len(step.requests), 2, RING, 128), BF16))
        self.keys, self.gates = (put(normal(rng, (rows, 128), BF16)) for _ in range(2))
        self.positions, self.tail_slots = torch.zeros(rows, dtype=torch.long), torch.full((rows,), -1)
        for token in step.tokens:
            self.positions[token.row] = int(token.position)
            self.tail_slots[token.row] = int(token.request * RING + token.position % RING)
        self.topk_indices_buffer.fill_(7)  # Left by an earlier step.
        with set_current_vllm_config(self._vllm_config):
            self.operator = sparse_indexer.SparseAttnIndexerKpool(
                SimpleNamespace(prefix="indexer", kv_cache=self.index_data), 128, "ue8m0", K, 128, MAX_LENGTH // KPOOL,
                8 * MAX_LENGTH, self.topk_indices_buffer, tail_cache=SimpleNamespace(prefix="tail", kv_cache=self.tail),
            )  # fmt: skip

    def _indexer_metadata(self, spec, common):
        slots = torch.nn.functional.pad(common.slot_mapping, (0, len(self.step.q) - self.step.rows), value=-1)
        common = replace(common, block_table_tensor=put(self.step.index_cache.page_table), slot_mapping=slots)
        return super()._indexer_metadata(replace(spec, block_size=POOL_PAGE * KPOOL, tokens_per_state=KPOOL), common)

    def select(self, metadata):
        step, layers = (
            self.step,
            metadata and metadata | {"tail": replace(metadata["indexer"], slot_mapping=self.tail_slots)},
        )
        with self.forward_context(layers):
            self.operator.forward_cuda(
                self.keys, put(step.index_q), self.keys, put(step.weights), gate_score=self.gates,
                compress_ape=torch.zeros(KPOOL, 128), index_kpool=KPOOL, positions=self.positions,
            )  # fmt: skip
        assert not metadata or layers["indexer"] is metadata["indexer"]
        # The oracle scores the pools as vLLM has written them.
        step.index_cache = replace(step.index_cache, data=get(self.index_data))
        return get(self.topk_indices_buffer[: len(step.q)])

    def check(self):
        metadata, q = self.build_metadata(), put(self.step.q)
        positions = self.select(metadata)
        with self.forward_context(metadata):
            out, _ = self.impl.forward_mqa((q, q[..., :0]), self.kv_cache, metadata["attention"], self)
        self.step.check_selection(positions)
        assert_attention_matches(get(out), self.step.attention(positions))


def _splat(self, shape, scalar, splat=InterpreterBuilder.create_splat):
    """Triton's interpreter broadcasts the result of comparing scalars as integers, which it then refuses as a mask."""
    result = splat(self, shape, scalar)
    if scalar.data.dtype == bool:
        result.data = result.data.astype(bool)
    return result


@pytest.fixture
def start(opt_in, monkeypatch):
    def start(stages, shadow=""):
        record = start_vllm(opt_in, monkeypatch, stages, shadow)
        replace_scores(record, sparse_indexer)
        platform = SimpleNamespace(
            is_cuda=lambda: False, is_cuda_alike=lambda: True, fp8_dtype=lambda: torch.float8_e4m3fn
        )
        monkeypatch.setattr(sparse_indexer, "current_platform", platform)
        monkeypatch.setattr(sparse_indexer, "ops", _custom_ops, raising=False)
        monkeypatch.setattr(InterpreterBuilder, "create_splat", _splat)
        return record.stages_run

    return start


@pytest.mark.parametrize("stages", STAGE_SETS)
@pytest.mark.parametrize("name", STEPS)
def test_a_stage_is_routed_only_if_named(start, rng, name, stages):
    left_to_vllm, (requests, drafts) = start(stages), STEPS[name]
    PooledLayer(PooledStep(rng, requests), drafts).check()
    routed = set(stages.split(",")) - (set() if "top_k" in stages else {"scores"})
    assert left_to_vllm == {"scores", "top_k", "attention"} - routed


@pytest.mark.parametrize("name", ["drafts", "mixed"])
def test_the_caches_are_written_as_without_the_plugin_and_in_shadow_mode_too(start, plugin_log, name):
    requests, drafts = STEPS[name]
    start("")
    stock, routed, shadowed = (PooledLayer(PooledStep(np.random.default_rng(1), requests), drafts) for _ in range(3))
    stock.check()
    assert not torch.equal(stock.index_data, routed.index_data)
    start("scores,top_k", shadow="1")
    routed.check()
    as_scheduled_step(shadowed.check)
    for layer in (routed, shadowed):
        assert torch.equal(layer.index_data, stock.index_data)
        assert torch.equal(layer.tail, stock.tail)
    choices = sum(token.visible >= K + KPOOL for token in stock.step.tokens)
    assert plugin_log()[-1].endswith(f"selection: {stock.step.rows} rows, {choices} with a choice; all equal")


@pytest.mark.parametrize(
    ("requests", "drafts", "padding"),
    [
        (((300, 2), (140, 2), (0, 0)), 1, 2),
        (((300, 3), (140, 1), (200, 2)), 2, 0),
        (((2, 1), (40, 1), (0, 9), (0, 2)), 0, 0),
    ],
    ids=["padding for a graph", "uneven drafts", "every token is chosen"],
)
def test_other_steps(start, rng, requests, drafts, padding):
    left_to_vllm = start("all")
    PooledLayer(PooledStep(rng, requests, padding), drafts).check()
    assert not left_to_vllm


def test_a_prefill_cut_into_chunks(start, rng, monkeypatch):
    start("all")
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "0")
    layer = PooledLayer(PooledStep(rng, PROMPTS[1:4]))
    assert len(layer.build_metadata()["indexer"].prefill.chunks) > len(PREFILL)
    layer.check()


@pytest.mark.parametrize("stages", ["", "all"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_prefill_shared_between_tensor_parallel_ranks(start, rng, monkeypatch, rank, stages):
    start(stages)
    split_over_two_ranks(monkeypatch, rank)
    layer = PooledLayer(PooledStep(rng, DECODE + PROMPTS[1:4]))
    metadata = layer.build_metadata()
    rows = get(metadata["indexer"].prefill.shardq_gather_indices)
    assert len(DECODE) < len(rows) < layer.step.rows
    layer.step.check_selection(layer.select(metadata)[: len(rows)], rows)


def test_the_run_that_measures_memory_reaches_vllm(start, rng, plugin_log):
    start("all")
    assert (PooledLayer(PooledStep(rng, DECODE)).select(None) == 7).all()
    assert plugin_log() == []


@pytest.mark.parametrize("shadow", ["", "1"])
def test_the_selection_is_a_break_in_a_piecewise_graph(start, rng, monkeypatch, shadow):
    start("all", shadow)
    layer, breaks = PooledLayer(PooledStep(rng, DECODE)), []
    metadata, capture = layer.build_metadata(), SimpleNamespace(_capturing=True, add_eager=breaks.append)
    monkeypatch.setattr(breakable_cudagraph.BreakableCUDAGraphCapture, "current", lambda: capture)
    monkeypatch.setattr(breakable_cudagraph, "weak_ref_tensor", lambda tensor: tensor)
    assert (layer.select(metadata) == 7).all()
    capture._capturing, (replay,) = False, breaks
    with layer.forward_context(metadata):
        replay()
    layer.step.check_selection(get(layer.topk_indices_buffer[: len(DECODE)]))


@pytest.fixture
def specialized_decode(monkeypatch):
    """vLLM's stage for pools in decode, with the stock kernels in place of its CuTe ones."""
    package = "vllm.models.glm5next.nvidia.specialized_decode"
    own_kernels = [
        f"{package}.{name}" for name in ("cutedsl", "cutedsl.host", "cutedsl.primitives", "linear", "shared_expert")
    ]
    for name in ("cuda", "cuda.bindings", "cuda.bindings.driver", "cutlass", "cutlass.cute", *own_kernels):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    stage = import_module(f"{package}.kpool").KpoolStage([], 8, "cpu")
    stage.layers, stage.active = {"indexer"}, lambda: True
    stage.update = sparse_indexer.kpool_ops.kpool_decode_update_and_maybe_write_cache_batched
    stage.expand = sparse_indexer.kpool_ops.expand_pools_and_append_tail
    monkeypatch.setattr(sparse_indexer, "SPECIALIZED_KPOOL", stage)
    return stage


@pytest.mark.parametrize("stages", ["", "attention", "top_k,attention", "scores,top_k", "all"])
def test_specialised_decode_leaves_the_indices_in_the_buffer(specialized_decode, start, rng, stages):
    start(stages)
    layer = PooledLayer(PooledStep(rng, DECODE))
    if stages:
        layer.check()
    else:
        assert (layer.select(layer.build_metadata()) == 7).all()
    assert (specialized_decode.pending is None) == bool(stages)


@pytest.mark.parametrize("stages", ["top_k", "scores,top_k"])
def test_shadow_mode_with_specialised_decode(specialized_decode, start, rng, plugin_log, stages):
    start(stages, shadow="1")
    as_scheduled_step(PooledLayer(PooledStep(rng, DECODE)).check)
    assert plugin_log()[-1].endswith("3 rows, 2 with a choice; all equal")
