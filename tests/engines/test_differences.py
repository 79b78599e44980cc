"""What shadow mode makes of two results. No engine is needed."""

# ruff: noqa: E402
from math import inf

import pytest

import oracle
from api.kinds import TorchTensors

from .step import DECODE, PREFILL, K, Step

torch = pytest.importorskip("torch")

from sparsemla import Batch, PagedCache
from sparsemla.integrations._engines import differences, shadow
from sparsemla.integrations._engines.tensors import IndexRows
from sparsemla.integrations.sglang._shadow import positions_of

both_devices = pytest.mark.parametrize("device", ["cpu", "cuda"])


def selected(step, device):
    put = TorchTensors(device).put
    cache = PagedCache(put(step.index_cache.data), "index_fp8", put(step.page_table))
    batch = Batch(put(step.batch.row_offsets), put(step.lengths), lengths_include_new=True)
    rows = IndexRows(put(step.index_q), put(step.weights), cache, batch)
    chosen = torch.empty((len(step.q), K), dtype=torch.int32, device=device)
    rows.select_into(chosen)
    return rows, chosen


def compare(rows, ours, theirs):
    found = differences.Selections()
    found.add(rows, ours, theirs)
    return found


@both_devices
def test_order_and_padding_rows_make_no_difference(rng, device):
    rows, ours = selected(Step(rng, DECODE, padding=2), device)
    theirs = ours.flip(1)
    theirs[len(DECODE) :] = 5
    assert compare(rows, ours, theirs) == differences.Selections(rows=3, rows_with_choice=2)


@both_devices
def test_a_tie_broken_the_other_way_is_rounding(rng, device):
    step = Step(rng, DECODE)
    step.weights[:] = 0
    rows, ours = selected(step, device)
    theirs = ours.clone()
    theirs[0] += 3
    found = compare(rows, ours, theirs)
    assert (found.differing_rows, found.most_keys, found.gap, found.is_rounding) == (1, 3, 0, True)


@both_devices
@pytest.mark.parametrize("scores_at_once", [2**23, 1000])
def test_the_gap_is_that_between_the_swapped_keys(rng, monkeypatch, device, scores_at_once):
    monkeypatch.setattr(differences, "_SCORES_AT_ONCE", scores_at_once)
    step = Step(rng, PREFILL)
    rows, ours = selected(step, device)
    scores = oracle.index_scores(step.index_q, step.weights, step.index_cache, step.batch)[-1, : step.lengths[-1]]
    theirs = ours.clone()
    theirs[-1][ours[-1] == scores.argmax()] = int(scores.argmin())
    for found in (compare(rows, ours, theirs), compare(rows, theirs, ours)):
        assert (found.rows, found.differing_rows, found.most_keys, found.is_rounding) == (step.rows, 1, 1, False)
        assert found.gap == pytest.approx((scores.max() - scores.min()) / (scores**2).mean() ** 0.5, rel=2e-3)


@both_devices
@pytest.mark.parametrize("fault", ["missing", "repeated", "future", "out of range"])
def test_a_key_that_is_missing_or_no_candidate_is_never_rounding(rng, device, fault):
    rows, ours = selected(Step(rng, DECODE), device)
    theirs = ours.clone()
    theirs[0, 0] = {"missing": -1, "repeated": ours[0, 1], "future": 301, "out of range": 2**30}[fault]
    assert compare(rows, ours, theirs).gap == compare(rows, theirs, ours).gap == inf


@both_devices
def test_slots_turn_back_into_positions(rng, device):
    rows, positions = selected(Step(rng, DECODE + PREFILL), device)
    slots = torch.empty_like(positions)
    rows.select_into(slots, as_slots=True)
    assert torch.equal(positions_of(slots, rows), positions)
    assert (positions_of(slots.roll(1, 0), rows)[1] >= rows.cache.page_table.shape[1] * 64).all()


@both_devices
def test_errors_of_attention_leave_out_padding_but_not_nan(device):
    TorchTensors(device)  # Skips without a GPU.
    ours, indices = torch.ones(3, 2, 4, device=device), torch.tensor([[0], [1], [-1]], device=device)
    theirs, found = ours * torch.tensor([1, 2, torch.nan], device=device)[:, None, None], differences.Outputs()
    found.add(ours, theirs, indices)
    assert str(found) == "attention: 2 rows; relative error 2.5e-01 on average, 5.0e-01 at most"
    found.add(theirs, ours, indices.abs())
    assert found.largest_error == inf


def test_nothing_is_compared_while_a_graph_is_captured():
    tensor, graph = TorchTensors("cuda").put(torch.zeros(1).numpy()), torch.cuda.CUDAGraph()

    def step():
        with torch.cuda.graph(graph):
            tensor.add_(1)
            return shadow.findings_for(tensor)

    assert shadow.Steps("vllm", 1)(step) is None
