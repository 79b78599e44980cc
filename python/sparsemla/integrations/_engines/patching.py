"""Replaces an engine's functions without importing their modules ahead of the engine.

Plugins load before an engine has read its arguments, and also in processes that must not initialise CUDA.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


def wrap(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Send calls of a function or method to `replacement`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def on_import(name: str, patch: Patch) -> None:
    """Call `patch` on a package's module once that is imported, after earlier patches. An error ends the process."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    # Python asks only the first finder that knows a module, so that one has to hold all of its patches.
    for finder in sys.meta_path:
        if isinstance(finder, _PatchingFinder) and finder.name == name:
            finder.patches.append(patch)
            return
    sys.meta_path.insert(0, _PatchingFinder(name, patch))


class _PatchingFinder:
    def __init__(self, name: str, patch: Patch) -> None:
        self.name, self.patches = name, [patch]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec is not None and spec.origin is not None:
            spec.loader = _PatchingLoader(name, spec.origin, self.patches)
        return spec


class _PatchingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, patches: list[Patch]) -> None:
        super().__init__(name, path)
        self._patches = patches

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        try:
            for patch in self._patches:
                patch(module)
        except Exception as error:
            # After a failed import, the engines go on with another back end or implementation of the model.
            raise SystemExit(f"sparsemla: cannot patch {self.name}: {error}") from error
