"""Makes the structures pytrees when it is imported. Their tensors are leaves, and everything else is static."""

import dataclasses
from typing import Literal, get_origin, get_type_hints

import jax

from sparsemla._registry import STRUCTURES

_STATIC = (bool, int, float, str, int | None, float | None)


def _register(structure: type) -> None:
    names, hints = [field.name for field in dataclasses.fields(structure)], get_type_hints(structure)
    static = [name for name in names if hints[name] in _STATIC or get_origin(hints[name]) is Literal]
    jax.tree_util.register_dataclass(structure, [name for name in names if name not in static], static)


# A JAX that is too old for the operations must not get in the way of other frameworks' tensors.
if hasattr(jax.tree_util, "register_dataclass"):
    for _structure in STRUCTURES:
        _register(_structure)
