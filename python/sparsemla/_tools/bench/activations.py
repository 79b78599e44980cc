"""The tensors of a layer file that the benchmark can use in place of random ones."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sparsemla._tools import storage
from sparsemla._tools.errors import CommandError

from .rows import INDEX_WIDTH, LayerRow, LogitsRow, RequestsRow, Row

_INDEXER = {
    "index_q": ("queries", "index_heads", str(INDEX_WIDTH)),
    "index_weights": ("queries", "index_heads"),
    "index_keys": ("tokens", str(INDEX_WIDTH)),
}
_LOGITS = {"logits": ("rows", "vocabulary")}


def _read(file: Any, name: str, axes: tuple[str, ...], sizes: dict[str, int]) -> np.ndarray:
    """An axis that is not yet in `sizes` is added to it."""
    with np.errstate(over="ignore"):
        array = storage.read_tensor(file, name, storage.FLOAT_TYPES, "some of the rows need").astype(np.float32)
    if array.ndim == len(axes) + 1 and len(array) == 1:
        array = array[0]
    due = tuple(sizes.setdefault(axis, size) for axis, size in zip(axes, array.shape, strict=False))
    if array.ndim != len(axes) or array.shape != due or not array.size:
        raise CommandError(f"tensor {name!r} has shape {list(array.shape)}, but must be [{', '.join(axes)}]")
    if not np.isfinite(array).all():
        raise CommandError(f"tensor {name!r} holds a value that is not finite")
    return array


def read_activations(path: str, rows: Iterable[Row]) -> dict[str, np.ndarray]:
    """What these rows take from the file, as f32."""
    kinds = {type(row) for row in rows}
    wanted = (_INDEXER if LayerRow in kinds else {}) | (_LOGITS if kinds & {LogitsRow, RequestsRow} else {})
    sizes = {str(INDEX_WIDTH): INDEX_WIDTH}
    with storage.opened(Path(path)) as file:
        return {name: _read(file, name, axes, sizes) for name, axes in wanted.items()}
