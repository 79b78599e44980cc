"""`pytest --backend` fails where a run without it would skip."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HIDE_TORCH = "sys.modules['torch'] = None"


def test_probe(lib, usable_backend):
    """The tests below run this one."""
    assert lib.backend == usable_backend


def run_probe(*options, setup="pass"):
    code = f"import sys, pytest; {setup}; sys.exit(pytest.main())"
    command = [sys.executable, "-c", code, f"{__file__}::test_probe", "-p", "no:cacheprovider", *options]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@pytest.mark.parametrize("options", [["--backend", "sm90"], ["--backend", "reference", "--backend", "sm90", "-n", "1"]])
def test_an_unusable_back_end_fails(options):
    run = run_probe(*options)
    assert run.returncode == 1
    assert "--backend sm90: the sm90 back end is not usable here" in run.stdout


def test_a_gpu_back_end_without_pytorch_fails():
    run = run_probe("--backend", "sm90", setup=f"{HIDE_TORCH}; import sparsemla; sparsemla.backends = lambda: ['sm90']")
    assert run.returncode == 1
    assert "--backend sm90: the GPU tests need PyTorch with CUDA" in run.stdout


@pytest.mark.parametrize(("options", "summary"), [([], " skipped"), (["--backend", "reference"], "3 deselected")])
def test_a_back_end_that_is_not_asked_for_does_not_fail(options, summary):
    run = run_probe(*options)
    assert run.returncode == 0
    assert " passed" in run.stdout
    assert summary in run.stdout
