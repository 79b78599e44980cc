"""The vLLM plugin, loaded by vLLM and called from vLLM's own code."""

# ruff: noqa: E402
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import sparsemla

from .installed import assert_patched_on_import, require_engine
from .step import DECODE, DRAFTS, PREFILL, STAGE_SETS, K, Step, assert_attention_matches

require_engine("vllm")

import torch
import vllm.plugins
from vllm.model_executor.layers.indexer_topk import get_indexer_topk
from vllm.v1.attention.backends.mla import flashmla_sparse
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

from . import kernels
from .kernels import get, put
from .vllm_layer import Layer, replace_gpu_parts, split_over_two_ranks

STEPS = {"decode": (DECODE, 0), "drafts": (DRAFTS, 2), "mixed": (DECODE + PREFILL, 0)}


@pytest.fixture
def start(opt_in, monkeypatch):
    """Has vLLM load its plugins, and returns the set of stages for which vLLM's own kernels then run."""

    def start(stages):
        opt_in(stages)
        monkeypatch.setattr(vllm.plugins, "plugins_loaded", False)
        vllm.plugins.load_general_plugins()
        return replace_gpu_parts(monkeypatch).stages_run

    return start


def check(layer):
    layer.step.check(*layer.run(layer.build_metadata()))


@pytest.mark.parametrize("stages", STAGE_SETS)
@pytest.mark.parametrize("name", STEPS)
def test_a_stage_is_routed_only_if_named(start, rng, name, stages):
    left_to_vllm, (requests, drafts) = start(stages), STEPS[name]
    check(Layer(Step(rng, requests), drafts=drafts))
    assert left_to_vllm == {"scores", "top_k", "attention"} - set(stages.split(","))


@pytest.mark.parametrize(
    ("backend", "layout", "heads"),
    [
        ("flashmla_sparse", "deepseek_v32", 64),
        ("flashmla_sparse", "bf16_576", 16),
        ("flashmla_sparse", "glm5_656", 8),
        ("flashattn_mla_sparse", "bf16_576", 12),
        ("flashinfer_mla_sparse_sm90", "bf16_512", 8),
    ],
)
def test_back_ends_and_cache_formats(start, rng, plugin_log, backend, layout, heads):
    left_to_vllm = start("all")
    check(Layer(Step(rng, DRAFTS, layout, heads), backend, drafts=2))
    assert not left_to_vllm
    assert plugin_log() == ["sparsemla runs scores and top_k as one call", "sparsemla runs attention"]


@pytest.mark.parametrize("stages", ["all", "scores,attention"])
@pytest.mark.parametrize("drafts", [0, 1])
def test_rows_and_requests_that_pad_a_graph_get_nothing(start, rng, stages, drafts):
    start(stages)
    new = drafts + 1
    check(Layer(Step(rng, ((300, new), (140, new), (0, 0)), padding=new), drafts=drafts))


@pytest.mark.parametrize("stages", ["all", "scores"])
def test_requests_with_different_numbers_of_drafts(start, rng, stages):
    start(stages)
    check(Layer(Step(rng, ((300, 3), (140, 1), (200, 2))), drafts=2))


@pytest.mark.parametrize("stages", ["all", "scores", "top_k"])
def test_a_prefill_cut_into_chunks(start, rng, monkeypatch, stages):
    start(stages)
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "0")
    layer = Layer(Step(rng, PREFILL))
    metadata = layer.build_metadata()
    assert len(metadata["indexer"].prefill.chunks) > len(PREFILL)
    layer.step.check(*layer.run(metadata))


@pytest.mark.parametrize("stages", ["", "all", "scores"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_prefill_shared_between_tensor_parallel_ranks(start, rng, monkeypatch, rank, stages):
    start(stages)
    split_over_two_ranks(monkeypatch, rank)
    step = Step(rng, DECODE + PREFILL)
    layer = Layer(step)
    metadata = layer.build_metadata()
    rows = get(metadata["indexer"].prefill.shardq_gather_indices)
    assert len(DECODE) < len(rows) < step.rows

    chosen, out = layer.run(metadata)
    step.check_selection(chosen[: len(rows)], rows)
    positions = np.full_like(chosen, -1)
    positions[rows] = chosen[: len(rows)]
    assert_attention_matches(out, step.attention(positions))


def test_attention_for_the_decode_rows_alone(start, rng):
    """vLLM asks for this when it gives a step's prefills to dense attention."""
    start("all")
    step = Step(rng, DECODE + PREFILL)
    layer = Layer(step)
    metadata = layer.build_metadata()
    positions, _ = layer.run(metadata)
    out, _ = layer.impl.forward_mqa(put(step.q[: len(DECODE)]), layer.kv_cache, metadata["attention"], layer)
    assert_attention_matches(get(out), step.attention(positions)[: len(DECODE)])


def test_caches_whose_pages_lie_among_those_of_other_layers(start, rng):
    start("all")
    layer = Layer(Step(rng, DECODE + PREFILL))
    for owner in (layer, layer.indexer.k_cache):
        owner.kv_cache = torch.stack([torch.full_like(owner.kv_cache, 255), owner.kv_cache], dim=1)[:, 1]
    check(layer)


def test_nothing_is_scored_for_a_prefill_that_dense_attention_takes(start, rng):
    start("all")
    layer = Layer(Step(rng, PREFILL))
    metadata = layer.build_metadata()
    metadata["attention"].num_decode_tokens = 0
    metadata["attention"].prefill = SimpleNamespace(route=SparseMLAPrefillRoute.DENSE_MHA)
    layer._use_sparse_mha = lambda _: False
    assert (layer.run(metadata)[0] == -1).all()


def test_the_run_that_measures_memory_reaches_vllm(start, rng, plugin_log):
    start("all")
    layer = Layer(Step(rng, DECODE))
    positions, out = layer.run(None)
    assert (positions == -1).all()
    assert not out.any()
    assert plugin_log() == []


def test_top_k_counts_from_the_start_of_a_row(start, rng):
    start("top_k")
    scores, out = put(rng.standard_normal((3, 400), np.float32)), torch.empty((3, K), dtype=torch.int32)
    starts, ends = put(np.int32([0, 70, 390])), put(np.int32([300, 400, 395]))
    get_indexer_topk("auto").forward_prefill(scores, starts, ends, out, K)
    assert torch.equal(out.sort().values, kernels.top_k(scores, starts, ends, K).sort().values)


@pytest.mark.parametrize("is_invariant", [False, True])
def test_batch_invariance_follows_vllm_s_switch(start, rng, monkeypatch, is_invariant):
    start("all")
    layer = Layer(Step(rng, DECODE))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_invariant)))
    with mock.patch("sparsemla.integrations.vllm._attention.attention", wraps=sparsemla.attention) as attention:
        check(layer)
    assert attention.call_args.kwargs["batch_invariant"] == is_invariant
    assert attention.call_args.args[1].cache.data is layer.kv_cache


def test_a_model_s_own_variant_of_a_back_end_keeps_its_kernels(start, rng, plugin_log):
    left_to_vllm = start("attention")
    layer = Layer(Step(rng, DECODE))
    layer.impl.__class__ = type("WithSinks", (flashmla_sparse.FlashMLASparseImpl,), {})
    check(layer)
    assert "attention" in left_to_vllm
    assert plugin_log() == ["sparsemla does not run attention: the call uses a model's own variant of the back end"]


def test_context_parallelism_keeps_vllm_s_scores_and_attention(start, rng, plugin_log):
    left_to_vllm = start("all")
    layer = Layer(Step(rng, DECODE))
    metadata = layer.build_metadata()
    layer._vllm_config.parallel_config.decode_context_parallel_size = layer.impl.pcp_world_size = 2
    layer.step.check(*layer.run(metadata))
    assert left_to_vllm == {"scores", "attention"}
    assert "sparsemla does not run attention: the call uses context parallelism" in plugin_log()


def test_another_version_stops_vllm(start, pretend_version):
    pretend_version("vllm", "0.34.0")
    with pytest.raises(RuntimeError, match=r"vllm 0\.34\.0 is installed, but .* vllm 0\.35\.0"):
        start("top_k")


def test_a_fresh_process_is_patched_as_vllm_imports_its_modules():
    load = "import vllm.plugins; vllm.plugins.load_general_plugins()"
    assert_patched_on_import(
        load,
        {
            "vllm.models.deepseek_v32.attention": "sparse_attn_indexer",
            "vllm.model_executor.layers.indexer_topk": "SparseIndexerTopk.forward",
            "vllm.v1.attention.backends.mla.flashmla_sparse": "FlashMLASparseImpl.forward_mqa",
        },
    )
