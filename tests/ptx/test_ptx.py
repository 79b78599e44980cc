"""On Hopper, `backend="sm80"` loads the shared kernels' `sm_90` machine code. These tests run their `sm_80` PTX.

The driver reads CUDA_FORCE_PTX_JIT once, so each family of calls has a process of its own.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sparsemla
from api.kinds import require_gpu
from conformance.harness.report import Mismatch
from sanitizer.calls import FAMILIES

from .__main__ import main

SECONDS = 600  # For one family, with the driver's compiling.


def assert_family_passes(backend, family, jit_cache, seconds=SECONDS):
    environment = os.environ | {
        "CUDA_FORCE_PTX_JIT": "1",
        "CUDA_MODULE_LOADING": "LAZY",  # So the driver compiles only the modules that the calls use.
        "CUDA_CACHE_PATH": str(jit_cache),
        "PYTHONPATH": os.pathsep.join(str(Path(path).parents[1]) for path in (__file__, sparsemla.__file__)),
    }
    command = [sys.executable, "-m", "ptx", backend, family]
    try:
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        last_call = (late.stdout or b"its start").decode().splitlines()[-1]
        pytest.fail(f"{family} was still compiling, or hung, after {seconds} s, in {last_call}")
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr
    assert re.search(r"^[1-9]\d* calls passed$", run.stdout, re.MULTILINE)


@pytest.fixture(scope="module")
def jit_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("jit")


# The hostile family's calls are those of the examples, until the sanitizer corrupts them.
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "hostile"])
def test_the_sm80_ptx_agrees_with_the_oracle(family, jit_cache):
    require_gpu()
    assert_family_passes("sm80", family, jit_cache)


def test_the_same_check_passes_on_the_cpu(jit_cache):
    assert_family_passes("auto", "examples", jit_cache)


def test_a_process_that_fails_or_is_late_fails_the_test(jit_cache):
    with pytest.raises(AssertionError, match="KeyError: 'absent'"):
        assert_family_passes("auto", "absent", jit_cache)
    with pytest.raises(pytest.fail.Exception, match="still compiling, or hung"):
        assert_family_passes("auto", "examples", jit_cache, seconds=0)


@pytest.mark.parametrize(("operation", "family"), [("append", "cache"), ("index_scores", "scores")])
def test_a_call_that_writes_nothing_fails_the_check(monkeypatch, operation, family):
    monkeypatch.setattr(sparsemla, operation, lambda **arguments: None)
    with pytest.raises(Mismatch, match=rf"in {operation}\("):
        main("auto", family)
