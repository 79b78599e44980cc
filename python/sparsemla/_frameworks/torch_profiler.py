"""Stands in for the extension while PyTorch's profiler runs, and records each call under its operator's name."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from sparsemla import _native


def _record(name: str, *arguments: Any) -> Any:
    function = getattr(_native, name)
    only_measures = arguments[-1] is Ellipsis
    if only_measures:
        return function(*arguments)
    # Unlike record_function, it calls no operator, and is itself listed as one, with the kernels that it launches.
    with sys.modules["torch"]._C._profiler._RecordFunctionFast(f"sparsemla::{name}"):
        return function(*arguments)


class _Recorded:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_record, name)


RECORDED = _Recorded()


def extension() -> Any:
    """Return the extension, or its stand-in if a profiler runs."""
    torch = sys.modules.get("torch")
    return RECORDED if torch is not None and torch.autograd.profiler._is_profiler_enabled else _native
