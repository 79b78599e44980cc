"""The benchmark's workloads, checks and implementations, on small versions of its rows."""

from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

from safetensors.torch import save_file  # noqa: E402

from sparsemla._tools.bench.contenders import contenders_for  # noqa: E402
from sparsemla._tools.bench.measure import measure_row  # noqa: E402
from sparsemla._tools.bench.records import LOGIT_SHAPES, OURS, OURS_BF16, SCORE_SHAPES, Options  # noqa: E402
from sparsemla._tools.bench.rows import (  # noqa: E402
    STAGES,
    AppendRow,
    DenseRow,
    LayerRow,
    LogitsRow,
    PreparationRow,
    RequestsRow,
    WindowRow,
)
from sparsemla._tools.bench.workloads import workload_for  # noqa: E402
from sparsemla._tools.bench.workloads.base import CONTRACT, WrongResultError  # noqa: E402

from .small_rows import DENSE, FP4, MINIMAX, QWEN, TWO_LISTS, WITHIN  # noqa: E402

LAYER = LayerRow("layer", "cpu", STAGES, contexts=(256, 256), tokens=2, index_heads=32, k=128)
TOP_K = LogitsRow("top_k", "cpu", rows=3, top_k=50, vocabulary=1000)
NUCLEUS = replace(TOP_K, id="nucleus", top_k=None, top_p=0.5, temperature=0.8)
WINDOW = WindowRow("window", "cpu", requests=2, window=64, extra=64, entries=128)
RAGGED = replace(LAYER, id="ragged", stages=("select", "total"), contexts=(5, 300, 200), ragged=(5, 1, 1))
APPEND = AppendRow("append", "cpu", tokens=256)
POOLED = replace(APPEND, id="pooled", kpool=4, hadamard=True)
NORMED = PreparationRow("normed", "cpu", tokens=128, format="deepseek_v32")
INDEX_QUERIES = PreparationRow("index queries", "cpu", call="quantize_index_queries", tokens=8, heads=4)
QUERIES = replace(INDEX_QUERIES, id="queries", call="norm_rope")
COPIED = replace(NORMED, id="copied", call="copy_entries")
OVERLAP = replace(LAYER, id="overlap", contexts=(1024,), tokens=40, prefill=True, overlap=True, capacity=2048)
SMALL_PAGES = replace(LAYER, id="small pages", stages=("select",), page_size=16, ours_only=True)
SMALL_ROWS = [
    LAYER,
    OVERLAP,
    replace(LAYER, id="wide", capacity=1024),
    replace(LAYER, id="first tokens", contexts=(128,), tokens=128, format="bf16", ours_only=True),
    replace(LAYER, id="padded", stages=("attention",), padding=3, ours_only=True),
    replace(WINDOW, id="few heads", heads=8),
    DenseRow("bias", "cpu", requests=2, tokens=2, context=128, bias=True, ours_only=True),
    DenseRow("first", "cpu", context=1024, window=16, first=4, ours_only=True),
    replace(LAYER, id="prefill", contexts=(256,), tokens=16, prefill=True, also_bf16=True),
    replace(LAYER, id="both caches", also_bf16=True),
    SMALL_PAGES,
    replace(LAYER, id="uneven", contexts=(512, 192), capacity=1024, stages=("select", "total")),
    replace(LAYER, id="pools", k=32, kpool=4, format="glm5_nope", stages=("scores", "total")),
    replace(LAYER, id="invariant", batch_invariant=True, stages=("attention",)),
    replace(LAYER, id="host", host_time=True, stages=("total",)),
    WINDOW,
    DenseRow("dense", "cpu", requests=2, tokens=2, context=128),
    DenseRow("dense prefill", "cpu", tokens=16, context=128, prefill=True),
    DenseRow("sliding", "cpu", requests=2, tokens=2, context=1024, window=16),
    RAGGED,
    replace(RAGGED, id="apart", apart=True),
    replace(APPEND, id="latent", format="deepseek_v32", scale_rule="amax"),
    replace(APPEND, id="plain", format="bf16"),
    replace(APPEND, id="rotated", hadamard=True),
    POOLED,
    NORMED,
    replace(NORMED, id="normed bf16", format="bf16"),
    replace(NORMED, id="normed keys", format="index_fp8"),
    INDEX_QUERIES,
    QUERIES,
    COPIED,
    TOP_K,
    NUCLEUS,
    replace(TOP_K, id="both", top_p=0.9),
    replace(TOP_K, id="short", dtype="bfloat16"),
    replace(NUCLEUS, id="mixed", rows=4, mixed=True, dtype="bfloat16"),
    RequestsRow("options", "cpu", requests=3, vocabulary=1000, options=True),
    RequestsRow("drafts", "cpu", requests=3, vocabulary=1000, drafts=3),
]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture(autouse=True)
def _few_layers(monkeypatch):
    for module in ("layer", "attention", "logits", "append", "preparation", "key_heads", "selection"):
        monkeypatch.setattr(f"sparsemla._tools.bench.workloads.{module}.layer_count", lambda *_: 2)


def assert_all_correct(row, **settings):
    stream = torch.cuda.Stream() if row.device == "cuda" else None
    with torch.cuda.stream(stream):
        finished = list(measure_row(row, Options(replays=1, **settings)))[1::2]
    assert [str(m) for m in finished if m.failure] == []
    assert all(m.microseconds > 0 for m in finished)
    assert {m.stage for m in finished if m.column == OURS} == set(row.stages)
    assert any(m.column == OURS_BF16 for m in finished) == getattr(row, "also_bf16", False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("row", SMALL_ROWS, ids=lambda row: row.id)
def test_every_implementation_passes_the_check(row, device):
    assert_all_correct(replace(row, device=device))


@pytest.mark.parametrize("row", [LAYER, SMALL_PAGES, replace(RAGGED, apart=True)], ids=lambda row: row.id)
def test_slots_pass_the_check(row):
    assert_all_correct(row, slots=True)


@pytest.mark.parametrize("shape", SCORE_SHAPES)
def test_each_shape_of_scores_passes_the_check(shape):
    assert_all_correct(LAYER, scores=shape)


@pytest.mark.parametrize("shape", LOGIT_SHAPES)
def test_each_shape_of_logits_passes_the_check(shape):
    assert_all_correct(TOP_K, logits=shape)
    assert_all_correct(NUCLEUS, logits=shape)


@pytest.fixture
def activations(tmp_path):
    """The tensors of a layer file, with a batch axis, and its path."""
    shapes = {"index_q": (6, 16, 128), "index_weights": (6, 16), "index_keys": (100, 128), "logits": (2, 300)}
    torch.manual_seed(1)
    tensors = {name: (3 * torch.randn(shape)).bfloat16().float() for name, shape in shapes.items()}
    save_file({name: x.bfloat16()[None] for name, x in tensors.items()}, tmp_path / "layer.safetensors")
    return tensors, str(tmp_path / "layer.safetensors")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("row", [LAYER, SMALL_PAGES, RAGGED, NUCLEUS], ids=lambda row: row.id)
def test_a_layer_file_passes_the_check(row, device, activations):
    assert_all_correct(replace(row, device=device), input=activations[1])


def test_a_request_repeats_the_file_up_to_its_own_last_token(activations):
    file, path = activations
    work = workload_for(LAYER, Options(input=path))
    keys = work.index.read(1, work.index.first_slots(1, 1, 256), torch.float32)
    due = file["index_keys"].repeat(3, 1)[-257:-1]
    assert 0.08 < (keys - due).norm() / due.norm() < 0.12
    assert not torch.equal(keys[0], keys[100])
    weighted = work.index_q.float() * work.weights[..., None]
    due = (file["index_q"] * file["index_weights"][..., None])[[4, 5, 3, 4]].repeat(1, 2, 1)
    assert (weighted - due).norm() / due.norm() < 0.2


def test_wider_logits_keep_the_top_of_the_file(activations):
    file, path = activations
    logits = workload_for(TOP_K, Options(input=path)).logits[0]
    assert logits.shape == (3, 1000)
    assert torch.equal(logits.topk(150).values, file["logits"][[0, 1, 0]].topk(150).values)


def correct_output(row, stage, **settings):
    torch.manual_seed(0)
    options = Options(implementations=("ours",), **settings)
    work = workload_for(row, options)
    contender = next(c for c in contenders_for(work, options) if c.stage == stage)
    return work, contender.prepare()(0)


@pytest.mark.parametrize(("overlap", "least", "most"), [(True, 0.7, 0.95), (False, 0.05, 0.25)])
def test_neighbouring_queries_share_keys_only_with_overlap(overlap, least, most):
    work, output = correct_output(replace(OVERLAP, overlap=overlap), "select")
    for chosen in output.indices, work.positions:
        shared = (chosen[1:, :, None] == chosen[:-1, None]).any(-1).float().mean()
        assert least < shared < most


def test_small_pages_reach_the_cache():
    work, _ = correct_output(SMALL_PAGES, "select")
    assert work.index.cache(0).shape == (32, 16, 1, 132)


def test_ascending_scores_select_the_last_keys():
    _, output = correct_output(LAYER, "select", scores="ascending")
    assert output.indices[-1].tolist() == list(range(128, 256))


def first_unchosen(indices):
    return next(i for i in range(len(indices) + 1) if i not in indices)


@pytest.mark.parametrize(
    ("row", "stage", "spoil", "complaint"),
    [
        (LAYER, "scores", lambda o: o.scores[-1].mul_(1.001), "score error"),
        (LAYER, "scores", lambda o: o.poison(), "score error nan"),
        (LAYER, "select", lambda o: o.indices[0].copy_(o.indices[-1] // 2), "distinct"),
        (LAYER, "select", lambda o: o.indices[0].copy_(torch.arange(128)), "better column"),
        (LAYER, "select", lambda o: o.indices[0, -1].fill_(255), "out of range"),
        (LAYER, "total", lambda o: o.attention[-1].mul_(1.01), "attention error"),
        (WINDOW, "total", lambda o: o.attention[0, 0].zero_(), "attention error"),
        (RAGGED, "total", lambda o: o.attention[-1].mul_(1.01), "attention error"),
        (APPEND, "total", lambda o: o.cache[0, 0].bitwise_xor_(1), "cache error"),
        (POOLED, "total", lambda o: o.cache[0, :128].bitwise_xor_(1), "cache error"),
        (NORMED, "total", lambda o: o.cache.bitwise_xor_(1), "prepared error"),
        (INDEX_QUERIES, "total", lambda o: o.scores[-1].mul_(2), "prepared error"),
        (QUERIES, "total", lambda o: o.attention[0].mul_(1.01), "prepared error"),
        (COPIED, "total", lambda o: o.cache[0].bitwise_xor_(1), "cache error"),
        (TOP_K, "total", lambda o: o.indices[0].copy_(o.indices[1]), "better column"),
        (NUCLEUS, "total", lambda o: o.tokens.add_(1), "outside the nucleus"),
        (NUCLEUS, "total", lambda o: o.poison(), "out of range"),
        (QWEN, "select", lambda o: o.indices[-1, -1].fill_(-1), "whole pools and the tail"),
        (QWEN, "select", lambda o: o.indices[0, :64].copy_(torch.arange(64)), "better column"),
        (QWEN, "attention", lambda o: o.attention[-1].mul_(1.01), "attention error"),
        (MINIMAX, "select", lambda o: o.indices[0, 0, -1].fill_(first_unchosen(o.indices[0, 0])), "better column"),
        (MINIMAX, "select", lambda o: o.indices[0, 0, 0].fill_(first_unchosen(o.indices[0, 0])), "better column"),
        (MINIMAX, "select", lambda o: o.poison(), "out of range"),
        (TWO_LISTS, "select", lambda o: o.indices[:, 1].copy_(o.indices[:, 0]), "better column"),
        (MINIMAX, "total", lambda o: o.attention[0, 0].zero_(), "attention error"),
        (DENSE, "total", lambda o: o.attention[-1].mul_(1.01), "attention error"),
        (FP4, "select", lambda o: o.indices[0].copy_(o.indices[1]), "better column"),
        (FP4, "select", lambda o: o.indices[0, 0].fill_(-1), "distinct"),
        (WITHIN, "select", lambda o: o.indices[0].copy_(o.indices[1]), "no candidate"),
    ],
)
def test_a_wrong_result_fails_the_check(row, stage, spoil, complaint):
    work, output = correct_output(row, stage)
    work.check(output, CONTRACT)
    spoil(output)
    with pytest.raises(WrongResultError, match=complaint):
        work.check(output, CONTRACT)
