"""When the plugins act. No engine is needed."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sparsemla.integrations import sglang, vllm
from sparsemla.integrations._engines.opt_in import Stages, chosen_stages
from sparsemla.integrations._engines.patching import on_import, wrap

ROOT = Path(__file__).parents[2]
PLUGINS = {"vllm": vllm, "sglang": sglang}


@pytest.mark.parametrize(
    ("value", "stages"),
    [
        ("", Stages(False, False, False)),
        ("top_k", Stages(False, True, False)),
        (" attention, scores,", Stages(True, False, True)),
        ("all", Stages(True, True, True)),
    ],
)
def test_the_variable_names_the_stages(opt_in, pretend_version, value, stages):
    opt_in(value)
    pretend_version("vllm", "1.2+cu129")
    assert chosen_stages("vllm", "1.2") == stages


@pytest.mark.parametrize(("engine", "refusal"), [("vllm", ValueError), ("sglang", SystemExit)])
def test_an_unknown_stage_is_refused_by_name(opt_in, engine, refusal):
    opt_in("scores,topk")
    with pytest.raises(refusal, match=r"SPARSEMLA_STAGES names topk, but takes .* scores, top_k, attention, or all"):
        PLUGINS[engine].register()


@pytest.mark.parametrize("suffix", [".post1", "rc1", "0"])
@pytest.mark.parametrize(("engine", "refusal"), [("vllm", RuntimeError), ("sglang", SystemExit)])
def test_an_untested_version_is_refused_by_name(opt_in, pretend_version, engine, refusal, suffix):
    opt_in("all")
    pretend_version(engine, version := PLUGINS[engine].TESTED_VERSION + suffix)
    with pytest.raises(refusal, match=re.escape(f"{engine} {version} is installed")):
        PLUGINS[engine].register()


def test_without_the_variable_nothing_is_checked_imported_or_watched():
    program = """
import sys
from sparsemla.integrations import sglang, vllm
before = set(sys.modules), list(sys.meta_path)
sglang.register(), vllm.register()
assert before == (set(sys.modules), sys.meta_path) and "torch" not in sys.modules
"""
    environment = {name: value for name, value in os.environ.items() if name != "SPARSEMLA_STAGES"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_module_is_patched_whenever_it_is_imported(opt_in, tmp_path, monkeypatch, is_imported):
    name = f"engine_{is_imported}"
    (tmp_path / f"{name}.py").write_text("def kernel(x):\n    return x + 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    if is_imported:
        importlib.import_module(name)
    on_import(name, lambda module: wrap(module, "kernel", lambda original, x: 10 * original(x)))
    assert (name in sys.modules) == is_imported
    assert importlib.import_module(name).kernel(1) == 20


def test_a_function_that_is_gone_fails_the_import(opt_in, tmp_path, monkeypatch):
    (tmp_path / "changed_engine.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    on_import("changed_engine", lambda module: wrap(module, "kernel", print))
    with pytest.raises(AttributeError, match="kernel"):
        importlib.import_module("changed_engine")


@pytest.mark.parametrize("engine", PLUGINS)
def test_the_documented_version_and_check(tmp_path, pretend_version, engine):
    pytest.importorskip("torch")
    page, version = (ROOT / "docs" / "engines.md").read_text(), PLUGINS[engine].TESTED_VERSION
    assert f"pip install {engine}=={version} " in page
    assert f'["{engine}=={version}"]' in (ROOT / "pyproject.toml").read_text()
    (program,) = re.findall(rf'^SPARSEMLA_STAGES=all python -c "(.*\b{engine}\b.*)"$', page, re.MULTILINE)
    pretend_version(engine, version)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"SPARSEMLA_STAGES": "all", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
