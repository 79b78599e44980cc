"""Makes the structures pytrees when it is imported. Their tensors are leaves, and everything else is static."""

import dataclasses

import jax

from sparsemla import masks
from sparsemla._types import Batch, Keys, PagedCache

_STATIC = {"lengths_include_new", "format", "scale", "physical", "w", "causal"}


def _register(structure: type) -> None:
    names = [field.name for field in dataclasses.fields(structure)]
    leaves = [name for name in names if name not in _STATIC]
    jax.tree_util.register_dataclass(structure, leaves, [name for name in names if name in _STATIC])


# A JAX that is too old for the operations must not get in the way of other frameworks' tensors.
if hasattr(jax.tree_util, "register_dataclass"):
    for _structure in (Batch, PagedCache, Keys, *masks._BY_KIND.values()):
        _register(_structure)
