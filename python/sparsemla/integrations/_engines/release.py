"""Checks an untested release of an engine against what its plugin relies on.

It reads the engine's source, since a plugin loads before those modules may be imported.
"""

import ast
import logging
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

from sparsemla.integrations._engines.opt_in import VARIABLE

# By module and name: all of a function's parameters, in order, or those of a class's fields that the plugin reads.
Interface: TypeAlias = dict[str, dict[str, str]]


def check_release(engine: str, tested_versions: tuple[str, ...], interface: Interface) -> None:
    version = metadata.version(engine)
    # What follows a plus sign names a build of the same sources, as in 1.2.3+cu129.
    if version.partition("+")[0] in tested_versions:
        return
    summary = f"{engine} {version} is installed, and the plugin is tested with {' and '.join(tested_versions)}"
    if changes := "".join(f"\n  {change}" for change in changes_in(engine, interface)):
        raise RuntimeError(f"sparsemla: {summary}. These differ:{changes}\nInstall a tested one, or unset {VARIABLE}")
    logging.getLogger(f"{engine}.sparsemla").warning(
        "sparsemla: %s. The signatures are the same, but their meaning may not be: check with SPARSEMLA_SHADOW", summary
    )


def changes_in(engine: str, interface: Interface) -> Iterator[str]:
    spec = find_spec(engine)
    assert spec is not None and spec.origin is not None
    for module, definitions in interface.items():
        path = Path(spec.origin).parents[1].joinpath(*module.split(".")).with_suffix(".py")
        if not path.is_file():
            yield f"{module} is gone"
            continue
        tree = ast.parse(path.read_bytes())
        for name, expected in definitions.items():
            if change := _change(_definition(tree, name), expected.split()):
                yield f"{module}.{name} {change}"


def _definition(scope: ast.Module | ast.ClassDef, path: str) -> ast.ClassDef | ast.FunctionDef | None:
    name, _, rest = path.partition(".")
    found = {node.name: node for node in scope.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}.get(name)
    if not rest:
        return found
    return _definition(found, rest) if isinstance(found, ast.ClassDef) else None


def _change(node: ast.ClassDef | ast.FunctionDef | None, expected: list[str]) -> str | None:
    if node is None:
        return "is gone"
    if isinstance(node, ast.ClassDef):
        fields = {ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign)}
        found = [name for name in expected if name in fields]
    else:
        found = _parameters(node.args)
    if found == expected:
        return None
    differences = {
        "lost": [name for name in expected if name not in found],
        "gained": [name for name in found if name not in expected],
    }
    parts = [f"{verb} {', '.join(names)}" for verb, names in differences.items() if names]
    return " and ".join(parts) or f"has its parameters in another order: {', '.join(found)}"


def _parameters(args: ast.arguments) -> list[str]:
    star = [f"*{args.vararg.arg}"] if args.vararg else ["*"] * bool(args.kwonlyargs)
    names = [*(arg.arg for arg in args.posonlyargs + args.args), *star, *(arg.arg for arg in args.kwonlyargs)]
    return [*names, f"**{args.kwarg.arg}"] if args.kwarg else names
