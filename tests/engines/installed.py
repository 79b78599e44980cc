"""What needs an installed engine, whichever it is."""

import inspect
import os
import re
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from sparsemla.integrations._engines import patching
from sparsemla.integrations._engines.release import changes_in


def require_engine(name):
    """Skips the calling module unless it runs as `make test-engines` runs it."""
    if find_spec(name) is None:
        pytest.skip(f"{name} is not installed; `make test-engines` runs these tests", allow_module_level=True)
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip(f"{name} needs the environment that `make test-engines` sets", allow_module_level=True)


def assert_interface_is_whole(plugin, engine, start):
    """The installed release is a tested one and has the recorded interface, which names all that `start` wraps."""
    assert metadata.version(engine) in plugin.TESTED_VERSIONS
    assert not (changes := list(changes_in(engine, plugin.INTERFACE))), changes
    with mock.patch.object(patching, "setattr", wraps=patching.setattr) as replace:
        start()
    originals = (inspect.unwrap(call.args[2]) for call in replace.call_args_list)
    wrapped = {(f.__module__, f.__qualname__) for f in originals if f.__module__.startswith(f"{engine}.")}
    unrecorded = wrapped - {(module, name) for module, names in plugin.INTERFACE.items() for name in names}
    assert wrapped and not unrecorded, unrecorded


def break_the_library(monkeypatch):
    """As if the extension could not be loaded."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "sparsemla"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "sparsemla._native", None)


def documented_check(engine):
    page = (Path(__file__).parents[2] / "docs" / "engines.md").read_text()
    (program,) = re.findall(rf'^SPARSEMLA_STAGES=all python -c "(.*\b{engine}\b.*)"$', page, re.MULTILINE)
    return program


def assert_patched_on_import(load_plugins, functions):
    """In a new process, `load_plugins` imports none of these modules, and their functions come out replaced."""
    program = f"""
import pkgutil, sys
{load_plugins}
functions = {functions!r}
assert not sys.modules.keys() & functions.keys()
for module, name in functions.items():
    print(pkgutil.resolve_name(f"{{module}}:{{name}}").__code__.co_filename)
"""
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"SPARSEMLA_STAGES": "all"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("_engines/patching.py") == len(functions)
