"""The commands, the drop-in modules and the integrations import each other in one direction only."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import sparsemla

ROOT = Path(sparsemla.__file__).parent
PATHS = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("_tools", "compat", "integrations")
    for path in (ROOT / folder).rglob("*.py")
}


def named_modules(module):
    """Imports inside functions count too."""
    package = module if PATHS[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(PATHS[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{source}.{alias.name}" for alias in node.names)
            yield from (member if member in PATHS else source for member in members)


def imports_of(module):
    """An import also runs each package above its target, unless the importer lies in that package."""
    targets = set(named_modules(module))
    entered = {name for name in PATHS for target in targets if target.startswith(f"{name}.")}
    return PATHS.keys() & targets | {name for name in entered if not f"{module}.".startswith(f"{name}.")}


def test_there_is_no_cycle():
    order = list(TopologicalSorter({module: imports_of(module) for module in PATHS}).static_order())
    assert order.index("sparsemla._tools.errors") < order.index("sparsemla._tools.bench")
    assert order.index("sparsemla._tools.bench") < order.index("sparsemla._tools.cli")
