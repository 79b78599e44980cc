"""Makes the structures pytrees when it is imported. Their tensors are leaves, and everything else is static."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any, Literal, get_origin, get_type_hints

import jax

from sparsemla._registry import STRUCTURES

_STATIC = (bool, int, float, str, int | None, float | None)
_NUMBER_OR_TENSOR = float | Any | None

# The names of the members that hold leaves, and the names and values of the others.
_Static = tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]


def _register(structure: type) -> None:
    names, hints = [field.name for field in dataclasses.fields(structure)], get_type_hints(structure)
    static = [name for name in names if hints[name] in _STATIC or get_origin(hints[name]) is Literal]
    scales = [name for name in names if hints[name] == _NUMBER_OR_TENSOR]
    if not scales:
        jax.tree_util.register_dataclass(structure, [name for name in names if name not in static], static)
        return

    def flatten(value: Any) -> tuple[list[tuple[Any, Any]], _Static]:
        """A scale is static only while it is no array."""
        fixed = static + [name for name in scales if isinstance(getattr(value, name), numbers.Real | None)]
        traced = tuple(name for name in names if name not in fixed)
        children = [(jax.tree_util.GetAttrKey(name), getattr(value, name)) for name in traced]
        return children, (traced, tuple((name, getattr(value, name)) for name in fixed))

    def unflatten(rest: _Static, children: Iterable[Any]) -> Any:
        return structure(**dict(zip(rest[0], children, strict=True)), **dict(rest[1]))

    jax.tree_util.register_pytree_with_keys(structure, flatten, unflatten)


# A JAX that is too old for the operations must not get in the way of other frameworks' tensors.
if hasattr(jax.tree_util, "register_dataclass"):
    for _structure in STRUCTURES:
        _register(_structure)
