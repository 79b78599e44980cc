"""What needs an installed engine, whichever it is."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest


def require_engine(name):
    """Skips the calling module unless it runs as `make test-engines` runs it."""
    if find_spec(name) is None:
        pytest.skip(f"{name} is not installed; `make test-engines` runs these tests", allow_module_level=True)
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip(f"{name} needs the environment that `make test-engines` sets", allow_module_level=True)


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
