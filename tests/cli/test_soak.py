"""`sparsemla soak`: short runs, and proof that its checks can fail."""

import re

import numpy as np
import pytest

import sparsemla
from sparsemla._tools.models import MODELS
from sparsemla._tools.soak.plan import Geometry
from sparsemla._tools.soak.scheduler import Scheduler

from .test_run import assert_passed

SMALL = ("soak", "--context", 512, "--heads", 2, "--checks", 12)
BROKEN = (*SMALL, "--backend", "cpu", "--model", "glm-5.3-flash", "--top-k", 16, "--steps", 60)

needs_cpu = pytest.mark.skipif("cpu" not in sparsemla.backends(), reason="built without the cpu back end")


@pytest.mark.parametrize("model", ["kimi-k2", "glm-5", "glm-5.3-flash", "deepseek-v4-flash"])
def test_a_short_run(command, usable_backend, model):
    if usable_backend in ("sm80", "sm90") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("a GPU soak needs PyTorch with CUDA")
    steps = {"reference": 12, "cpu": 150}.get(usable_backend, 3000)
    selection = ("--top-k", 16) if MODELS[model].sparse else ()
    run = command(*SMALL, *selection, "--model", model, "--backend", usable_backend, "--steps", steps)
    assert_passed(run)
    assert f"{steps:,} steps" in run.out
    assert re.search(r"host memory +ok", run.out)


def test_requests_write_only_to_pages_of_their_own_and_give_all_back():
    geometry = Geometry(MODELS["glm-5"], 1024)
    scheduler = Scheduler(geometry, seed=0)
    plan, sizes = scheduler.plan, set()
    for _ in range(2000):  # Through every load, ending on the lightest.
        sizes.add(scheduler.advance())
        held = [page for request in scheduler.requests if request for page in request.pages]
        assert not set(held) & set(scheduler.pool.free)
        for place in np.flatnonzero(np.diff(plan.row_offsets)):
            assert held.count(plan.page_table[place, plan.lengths[place] // geometry.page_tokens]) == 1
    cached = [page for prefix in scheduler.prefixes for page in prefix.pages]
    assert sorted([*{*held, *cached}, *scheduler.pool.free]) == list(range(geometry.pages))
    assert sizes == {16, 32, 64, 128}
    assert min(scheduler.counts[name] for name in ("shared", "finished", "chunks", "rejected")) > 100


def after_each(monkeypatch, name, action):
    operation = getattr(sparsemla, name)

    def broken(*args, **kwargs):
        result = operation(*args, **kwargs)
        if kwargs["backend"] != "reference":
            action(result)
        return result

    monkeypatch.setattr(sparsemla, name, broken)


def assert_failed(run, check):
    assert run.code == 1
    assert re.search(rf"^{check} +FAILED", run.out, re.MULTILINE), run.out


@needs_cpu
def test_a_refusal_of_the_library_is_one_line(command, monkeypatch):
    def refuse(_):
        raise ValueError("attention: refused")

    after_each(monkeypatch, "attention", refuse)
    run = command(*BROKEN)
    assert (run.code, run.err) == (2, "sparsemla soak: attention: refused\n")


@needs_cpu
def test_it_finds_a_damaged_cache(command, monkeypatch):
    after_each(monkeypatch, "append", lambda cache: cache.data[:, ::2].fill(0))
    assert_failed(command(*BROKEN), "attention")


@needs_cpu
def test_it_finds_a_lost_tail(command, monkeypatch):
    after_each(monkeypatch, "append_pooled", lambda result: result[1].fill(9))
    assert_failed(command(*BROKEN), "selection")


@needs_cpu
def test_it_finds_nan_in_a_row_that_it_does_not_compare(command, monkeypatch):
    after_each(monkeypatch, "attention", lambda result: result[0][-1].fill(np.nan))
    assert_failed(command(*BROKEN), "NaN")


@needs_cpu
def test_it_finds_a_leak(command, monkeypatch):
    leaked = []
    after_each(monkeypatch, "sample", lambda _: leaked.append(np.ones(2 << 20, np.uint8)))
    assert_failed(command(*BROKEN), "host memory")
