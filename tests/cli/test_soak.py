"""`sparsemla soak`: short runs, and proof that its checks can fail."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest

import sparsemla
from sparsemla._tools.models import MODELS
from sparsemla._tools.soak.plan import Geometry
from sparsemla._tools.soak.scheduler import Scheduler

from .test_run import assert_passed

SMALL = ("soak", "--context", 512, "--heads", 2, "--checks", 12)
BROKEN = (*SMALL, "--backend", "cpu", "--model", "glm-5.3-flash", "--top-k", 16, "--steps", 60)
BRIEF = (*SMALL, "--backend", "reference", "--model", "kimi-k2", "--steps", 5)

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


def test_progress_goes_to_the_terminal_and_the_report_to_the_pipe():
    terminal, its_other_end = pty.openpty()
    arguments = [sys.executable, "-m", "sparsemla", *map(str, BRIEF)]
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=its_other_end, env=environment) as process:
        os.close(its_other_end)
        shown = b""
        with contextlib.suppress(OSError), open(terminal, "rb", buffering=0) as screen:  # EIO marks its end.
            while piece := screen.read(4096):
                shown += piece
        out = process.stdout.read()
    assert process.returncode == 0
    assert b"step 5 of 5" in shown
    assert shown.endswith(b"\x1b[2K")  # The line is erased.
    assert out.endswith(b"All checks passed.\n")
    assert not re.search(rb"\x1b|\r|step 5 of", out)


def test_no_progress_without_a_terminal_even_if_colour_is_forced(command, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    run = command(*BRIEF)
    assert (run.code, run.err) == (0, "")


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
def test_it_finds_a_rejected_draft_among_the_tokens(command, monkeypatch):
    after_each(monkeypatch, "verify", lambda result: np.maximum(result.tokens, 0, out=result.tokens))
    assert_failed(command(*BROKEN), "drafts")


@needs_cpu
def test_it_finds_a_leak(command, monkeypatch):
    leaked = []
    after_each(monkeypatch, "sample", lambda _: leaked.append(np.ones(2 << 20, np.uint8)))
    assert_failed(command(*BROKEN), "host memory")
