"""Reads a layer file: the tensors of one request, as docs/command-line.md defines them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from sparsemla._formats import widths_of
from sparsemla._tools import settings, storage
from sparsemla._tools.errors import CommandError
from sparsemla._tools.models import INDEX_FORMAT, LAYER_FILE_MODELS, MOST_HEADS, Model
from sparsemla._tools.workload import Step, Tensors, Workload

_INTEGER_TYPES = ("I32", "I64")
_PARAMETERS = ("index_ape", "sinks")
_CHECKED_ROWS = 4
# A note such as `Model: minimax-m3` is an unused key, as it was before `run` knew that model.
_VALID_IN_ANY_SPELLING = settings.PARSERS | {"model": settings.one_of(LAYER_FILE_MODELS)}


class _Reader:
    """Takes tensors from an open file, and checks that axes with the same name have the same size."""

    def __init__(self, file: Any, model: Model) -> None:
        self._file = file
        self._model = model
        self._sizes: dict[str, tuple[int, str]] = {}  # Each axis's size, and where that comes from.
        self.names = set(file.keys())
        self.tensors: Tensors = {}

    def size(self, axis: str) -> int:
        return self._sizes[axis][0]

    def fix(self, axis: str, size: int, source: str) -> None:
        self._sizes[axis] = size, source

    def _check_shape(self, name: str, stored: list[int], axes: tuple[str, ...]) -> list[int]:
        shape = stored[1:] if len(stored) == len(axes) + 1 and stored[0] == 1 else stored
        complaint = f"tensor {name!r} has shape {stored}, but must be [{', '.join(axes)}]"
        if len(shape) != len(axes):
            raise CommandError(f"{complaint}, after a batch axis of 1 or none")
        for axis, size in zip(axes, shape, strict=True):
            if size == 0 and axis not in self._sizes:
                raise CommandError(f"{complaint} with {axis} at least 1")
            expected, source = self._sizes.setdefault(axis, (size, f"as in {name!r}"))
            if size != expected:
                raise CommandError(f"{complaint} with {axis} = {expected}, {source}")
        return shape

    def _read(self, name: str, axes: tuple[str, ...], types: tuple[str, ...]) -> np.ndarray:
        array = storage.read_tensor(self._file, name, types, f"{self._model.name} needs: [{', '.join(axes)}]")
        return array.reshape(self._check_shape(name, list(array.shape), axes))

    def floats(self, name: str, *axes: str, finite: bool = True) -> None:
        array = self._read(name, axes, storage.FLOAT_TYPES)
        # Attention takes 16-bit queries. Everything else widens to float32.
        query_type = np.float16 if array.dtype == np.float16 else ml_dtypes.bfloat16
        with np.errstate(over="ignore"):
            self.tensors[name] = array = array.astype(query_type if name == "q" else np.float32, copy=False)
        if finite and not np.isfinite(array).all():
            place = np.argwhere(~np.isfinite(array))[0]
            raise CommandError(f"tensor {name!r} is {float(array[tuple(place)])} at {place.tolist()}")

    def indices(self, name: str, *axes: str, into: str) -> None:
        array = self._read(name, axes, _INTEGER_TYPES)
        if array.max() >= self.size(into):
            raise CommandError(f"tensor {name!r} holds {array.max()}, but there are only {self.size(into)} {into}")
        self.tensors[name] = np.maximum(array, -1).astype(np.int32)


def _read_settings(metadata: Mapping[str, str], given: Mapping[str, Any]) -> tuple[Model, set[str]]:
    """Return the model, and the keys of the metadata that have no effect on it."""
    names = [name for name in settings.PARSERS if name not in given]
    model_key = storage.find_key(metadata, "model", _VALID_IN_ANY_SPELLING["model"])
    used = {storage.version_key(metadata)}
    if "model" in given and model_key:
        if metadata[model_key].strip().lower() == given["model"]:
            used.add(model_key)
        else:
            names = [name for name in names if name == "scale"]  # The rest suit another model.
    stored = {}
    for name in names:
        if key := storage.find_key(metadata, name, _VALID_IN_ANY_SPELLING[name]):
            used.add(key)
            try:
                stored[name] = settings.PARSERS[name](metadata[key].strip())
            except ValueError as error:
                raise CommandError(f"metadata {key!r}: {error}") from error
    return settings.model_from({**stored, **given}), {key for key in metadata if key not in used}


def _check_heads(reader: _Reader, name: str, axis: str) -> None:
    if reader.size(axis) > MOST_HEADS:
        raise CommandError(f"tensor {name!r} has {reader.size(axis)} {axis}, but the limit is {MOST_HEADS}")


def _read_attention(reader: _Reader, model: Model) -> None:
    reader.fix("width", model.width, f"for {model.name}")
    reader.floats("q", "queries", "heads", "width")
    reader.floats("kv", "tokens", "width")
    _check_heads(reader, "q", "heads")
    queries, tokens = reader.size("queries"), reader.size("tokens")
    if queries > tokens:
        raise CommandError(f"tensor 'q' has {queries} queries, but 'kv' has only {tokens} tokens, theirs included")
    if model.compressed:
        reader.fix("entries", tokens // model.kpool, f"one for every {model.kpool} tokens of 'kv'")
        reader.floats("compressed_kv", "entries", "width")
        reader.floats("sinks", "heads", finite=False)


def _read_indexer(reader: _Reader, model: Model) -> None:
    reader.floats("index_q", "queries", "index_heads", "index_width")
    _check_heads(reader, "index_q", "index_heads")
    if reader.size("index_width") not in (widths := widths_of(INDEX_FORMAT)):
        choices = f"{', '.join(map(str, widths[:-1]))} or {widths[-1]}"
        raise CommandError(f"tensor 'index_q' has width {reader.size('index_width')}, but must have {choices}")
    reader.floats("index_weights", "queries", "index_heads")
    reader.floats("index_keys", "entries" if model.compressed else "tokens", "index_width")
    if model.pooled:
        reader.fix("kpool", model.kpool, f"for {model.name}")
        reader.floats("index_gates", "tokens", "index_width")
        reader.floats("index_ape", "kpool", "index_width")


def _read_tensors(reader: _Reader, model: Model) -> Model:
    """Read all that the model uses, and return it with the file's sizes."""
    _read_attention(reader, model)
    model = replace(model, heads=reader.size("heads"), index_heads=0)
    if model.sparse and "indices" in reader.names:
        reader.indices("indices", "queries", "columns", into="entries" if model.compressed else "tokens")
    if model.sparse and ("index_q" in reader.names or "indices" not in reader.names):
        _read_indexer(reader, model)
        model = replace(model, index_heads=reader.size("index_heads"), index_width=reader.size("index_width"))
    if "logits" in reader.names:
        reader.floats("logits", "rows", "vocabulary", finite=False)
    return model


def _steps(tensors: Tensors, model: Model) -> list[Step]:
    """Cut the file into the tokens before its queries, and a step with the rest."""
    queries = len(tensors["q"])
    earlier = len(tensors["kv"]) - queries
    earlier_entries = earlier // model.tokens_per_index
    cuts = {"kv": earlier, "index_gates": earlier, "index_keys": earlier_entries, "compressed_kv": earlier_entries}
    before = {name: tensors[name][:cut] for name, cut in cuts.items() if name in tensors}
    after = {name: array[cuts.get(name, 0) :] for name, array in tensors.items()}
    checked_rows = tuple(np.unique(np.linspace(0, queries - 1, _CHECKED_ROWS).astype(int)))
    return [
        Step("fill", np.array([0]), np.array([earlier]), before),
        Step("prefill" if queries > 1 else "decode", np.array([earlier]), np.array([queries]), after, checked_rows),
    ]


def read_workload(path: Path, given_settings: Mapping[str, Any]) -> Workload:
    with storage.opened(path) as file:
        model, unused_keys = _read_settings(file.metadata() or {}, given_settings)
        if model.key_heads:
            raise CommandError(f"{model.name} has several key heads, but a layer file holds latent rows")
        if model.top_blocks:
            raise CommandError(f"{model.name} selects on two levels, but a layer file holds one indexer's queries")
        reader = _Reader(file, model)
        model = _read_tensors(reader, model)

    queries, tokens = reader.size("queries"), reader.size("tokens")
    notes = {"input": f"{path}: {tokens:,} tokens, the last {queries:,} with queries"}
    if ignored := sorted(reader.names - set(reader.tensors)):
        notes["ignored"] = ", ".join(map(repr, ignored))
    if unused_keys:
        notes["unused keys"] = ", ".join(map(repr, sorted(unused_keys)))
    parameters = {name: array for name, array in reader.tensors.items() if name in _PARAMETERS}
    inputs = {name: array for name, array in reader.tensors.items() if name not in _PARAMETERS}
    return Workload(model, np.array([tokens]), queries, _steps(inputs, model), parameters, notes)
