"""Several ranks against one process."""

import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import oracle
from api.kinds import TorchTensors
from conformance.harness.caches import key_scales, normal, poison_all_but
from conformance.harness.cases import MIXED, as_slots, attention_call, extra_keys, indexer_call
from conformance.harness.compare import OUT_BOUND, assert_attention_close
from oracle.masks import SlidingWindow, Tree

dist = pytest.importorskip("torch.distributed")
distributed = pytest.importorskip("sparsemla.distributed")

PAGE_SIZE = 16
POOLS = {"kpool": 4, "always_select_tail": True}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    from .ranks import Ranks

    started = Ranks(tmp_path_factory.mktemp("ranks") / "store")
    yield started
    started.close()


@pytest.fixture(params=["two-cpu", "four-cpu", "two-cuda"])
def cluster(request):
    return Cluster(request, *request.param.split("-"))


class Cluster:
    def __init__(self, request, group, device):
        self.kind = TorchTensors(device)
        self.on_each = partial(request.getfixturevalue("ranks").run, group)

    def run(self, op, call, deal=None, **options):
        """Each rank's results. `deal(page columns, ranks)` names the rank that holds each page."""
        return self.on_each(run_on_rank, self.kind.device, op, call, deal, options)

    def assert_selects_as_one_process(self, op, call, deal=None):
        want = self.kind.run(call)
        for got in self.run(op, call, deal):
            for part, wanted in zip(got, want, strict=True):
                np.testing.assert_array_equal(part, wanted, strict=True)


def in_turn(columns, ranks):
    return columns % ranks


def all_to_the_last(columns, ranks):
    return np.full_like(columns, ranks - 1)


def shard(value, is_own):
    """A cache or keys with holes, and NaN, in place of the other ranks' pages."""
    if isinstance(value, oracle.Keys):
        return replace(value, cache=shard(value.cache, is_own))
    if not isinstance(value, oracle.PagedCache):
        return value
    table = np.where(is_own(np.arange(value.page_table.shape[1])), value.page_table, -1)
    poison_all_but(value, table[table >= 0][:, None] * value.page_size + np.arange(value.page_size))
    return replace(value, page_table=table)


def run_on_rank(group, device, op, call, deal, options):
    def is_own(columns):
        return deal(columns, dist.get_world_size(group)) == dist.get_rank(group)

    if deal:
        call = call.but(**{name: shard(value, is_own) for name, value in call.arguments.items()})
    if options.pop("as_slots", False):
        call = call.but(keys=as_slots(call["keys"], call["batch"]), batch=None)
    kind = TorchTensors(device)
    return kind.fetch(getattr(distributed, op)(**kind.place(call), group=group, **options))


def selection_call(rng, requests=MIXED, kpool=1, include_new=False, **options):
    call = indexer_call(rng, requests, k=24, kpool=kpool, page_size=PAGE_SIZE, spare_rows=2, include_new=include_new)
    return call.but(**options)


def with_ranges(rng, call):
    starts = rng.integers(0, 40, len(call["q"]), dtype=np.int32)
    return call.but(starts=starts, ends=starts + 90)


@pytest.mark.parametrize("deal", [in_turn, all_to_the_last])
@pytest.mark.parametrize(
    "options", [{}, POOLS | {"return_scores": True}, {"kpool": 4, "expand": False, "causal": False}], ids=str
)
def test_select(cluster, rng, deal, options):
    cluster.assert_selects_as_one_process("select", selection_call(rng, **options), deal)


def test_select_breaks_ties_across_ranks_within_ranges(cluster, rng):
    call = with_ranges(rng, selection_call(rng, return_scores=True))
    key_scales(call["cache"])[:, 1:] = 0
    cluster.assert_selects_as_one_process("select", call, in_turn)


@pytest.mark.parametrize("requests", [MIXED, [(70, 101)], [(150, 1)]], ids=["mixed", "prompt", "few_rows"])
@pytest.mark.parametrize("options", [{}, POOLS], ids=str)
def test_select_by_rows(cluster, rng, requests, options):
    cluster.assert_selects_as_one_process("select_by_rows", selection_call(rng, requests, **options))


@pytest.mark.parametrize("include_new", [False, True])
def test_select_by_rows_keeps_padding_and_ranges(cluster, rng, include_new):
    call = with_ranges(rng, selection_call(rng, [(99, 20), (0, 70), (30, 12), (200, 9)], include_new=include_new))
    call["batch"].cache_lengths[1:3] = [45 * include_new, -1]
    cluster.assert_selects_as_one_process("select_by_rows", call)


@pytest.mark.parametrize("deal", [in_turn, all_to_the_last])
@pytest.mark.parametrize("keys", ["sparse", "slots", "dense", "window_and_extra"])
def test_attention(cluster, rng, deal, keys):
    k = 48 if keys in ("sparse", "slots") else None
    call = attention_call(rng, heads=5, k=k, page_size=PAGE_SIZE, spare_rows=keys != "slots")
    if keys == "window_and_extra":
        extra = extra_keys(rng, call, "deepseek_v32", k=20)
        call = call.but(mask=SlidingWindow(40), extra=extra, sinks=normal(rng, 5, deviation=3))
    want = call.expected()
    first, *others = cluster.run("attention", call, deal, as_slots=keys == "slots")
    assert_attention_close(first, want)
    for other in others:
        assert [part.tobytes() for part in other] == [part.tobytes() for part in first]


def test_attention_scatters_heads(cluster, rng):
    call = attention_call(rng, heads=12, k=48, page_size=PAGE_SIZE).but(sinks=normal(rng, 12, deviation=3))
    shares = cluster.run("attention", call, in_turn, scatter_heads=True)
    assert_attention_close([np.concatenate(parts, axis=1) for parts in zip(*shares, strict=True)], call.expected())


def test_calls_without_rows(cluster, rng):
    call = indexer_call(rng, [(9, 0)], k=8)
    cluster.assert_selects_as_one_process("select", call, in_turn)
    cluster.assert_selects_as_one_process("select_by_rows", call)
    for out, lse in cluster.run("attention", attention_call(rng, [(9, 0)], heads=4), in_turn):
        assert (out.shape, lse.shape) == ((0, 4, 512), (0, 4))


def test_errors_come_before_the_collective(ranks, rng):
    """One rank alone makes each call, so reaching the collective would time out."""
    select, attention = selection_call(rng), attention_call(rng, heads=5)
    for rank, op, call, options, message in [
        (1, "attention", attention, {"scatter_heads": True}, "5 heads, which scatter_heads cannot cut into 2"),
        (1, "attention", attention.but(sinks=normal(rng, 4)), {}, r"sinks has shape \[4\], but must be \[5\]"),
        (1, "select", select, {"always_select_tail": True, "causal": False}, "needs causal and expand"),
        (3, "select_by_rows", select.but(weights=select["weights"][:-1]), {}, "weights"),
        (0, "select", select, {}, "no member of group"),
    ]:
        with pytest.raises(ValueError, match=message):
            ranks.run("two", run_on_rank, "cpu", op, call, None, options, on=[rank])


def run_example(_):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "many_gpus.py"))
    return example["compare_with_one_process"]("cpu")


def test_the_example_agrees_with_one_process(ranks):
    for is_same, difference in ranks.run("four", run_example):
        assert is_same
        assert difference < 2 * OUT_BOUND  # Each of the two is within the bound of the exact result.


def test_drafts_of_a_tree_and_nan_scores(cluster, rng):
    call = indexer_call(rng, [(70, 5)], k=20, page_size=PAGE_SIZE)
    call["weights"][3, 0] = np.nan
    call = call.but(mask=Tree(np.int32([-1, 0, 0, 1, 2])), return_scores=True)
    cluster.assert_selects_as_one_process("select", call, in_turn)


def backward_on_rank(group, op, call, trained):
    arguments = TorchTensors("cpu").place(call)
    arguments[trained].requires_grad_()
    result = getattr(distributed, op)(**arguments, group=group)[-1]
    (arguments[trained].sum() + result.sum()).backward()


def test_backward_does_not_end_silently_at_the_collective(ranks, rng):
    calls = {"attention": (attention_call(rng), "q"), "select": (selection_call(rng, return_scores=True), "weights")}
    for op, (call, trained) in calls.items():
        with pytest.raises(RuntimeError, match=f"distributed.{op} has no gradient"):
            ranks.run("two", backward_on_rank, op, call, trained)
