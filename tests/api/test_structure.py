"""What holds the package together: its imports, and what is derived from each operation's signature."""

import ast
import graphlib
import inspect
import sys
from pathlib import Path
from unittest import mock

import pytest

import sparsemla
from sparsemla import _native
from sparsemla._registry import OPERATIONS

PACKAGE = Path(sparsemla.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*")
    if path.suffix in (".py", ".pyi")
}


def imports_of(module):
    """The package's modules that `module` imports anywhere, even inside a function or only for type checkers."""
    path, found = MODULES[module], set()
    parts = path.relative_to(PACKAGE.parent).parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = ".".join(filter(None, [*parts[: -node.level], node.module]))
            names = [f"{source}.{alias.name}" for alias in node.names]
            found.update(name if name in MODULES else source for name in names)
    return found & MODULES.keys()


def test_imports_form_no_cycle():
    graph = {module: imports_of(module) for module in MODULES}
    assert "sparsemla._frameworks.torch_calls" in graph["sparsemla._frameworks.dispatch"]  # It is inside a function.
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_python_and_the_extension_list_the_same_operations():
    assert OPERATIONS.keys() == _native.xla_handlers().keys()
    assert OPERATIONS.keys() <= set(sparsemla.__all__)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_passes_its_parameters_on_in_order(name):
    function = getattr(sparsemla, name)
    parameters = list(inspect.signature(function).parameters)
    with mock.patch.object(sys.modules[function.__module__], "operations") as operations:
        callee = getattr(operations.return_value, name)
        callee.return_value = (None,) * {"sample": 6, "verify": 8}[name] if "logprobs" in parameters else None
        function(**{parameter: parameter for parameter in parameters})
    callee.assert_called_once_with(*parameters)
