"""Opens and writes versioned safetensors files."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It lets NumPy read bf16.)
import numpy as np
import safetensors
import safetensors.numpy

from sparsemla import __version__
from sparsemla._tools import destination
from sparsemla._tools.errors import CommandError
from sparsemla._tools.workload import Tensors

FORMAT_VERSION = 1
FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
_MOST_NAMES = 20


def _is_valid(text: str, parse: Callable[[str], object]) -> bool:
    try:
        parse(text.strip())
    except ValueError:
        return False
    return True


def find_key(metadata: Mapping[str, str], name: str, parse: Callable[[str], object]) -> str | None:
    """Return the key that spells `name` exactly, or else in another letter case or with hyphens.

    Another spelling may be the author's own note, as in `Model: my-finetune`, and such a file must open. So it counts
    only if its value is valid, and if no third spelling has another.
    """
    if name in metadata:
        return name
    spellings = (key for key in metadata if key.strip().lower().replace("-", "_") == name)
    keys = sorted(key for key in spellings if _is_valid(metadata[key], parse))
    return keys[0] if len({metadata[key] for key in keys}) == 1 else None


def _parse_version(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"format_version is {text!r}, but must be a whole number from 1 up")
    return int(text)


def version_key(metadata: Mapping[str, str]) -> str | None:
    return find_key(metadata, "format_version", _parse_version)


def _check_version(metadata: Mapping[str, str]) -> None:
    key = version_key(metadata)
    text = metadata[key].strip() if key else "1"
    try:
        version = _parse_version(text)
    except ValueError as error:
        raise CommandError(str(error)) from error
    if version > FORMAT_VERSION:
        raise CommandError(
            f"format_version is {text}, but sparsemla {__version__} reads up to {FORMAT_VERSION}: upgrade sparsemla"
        )


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Give the open file. An error while it is open gets the file's name."""
    try:
        if not path.is_file():
            raise CommandError("not a regular file" if path.exists() else "no such file")
        path.open("rb").close()  # safetensors reports an unreadable file as missing.
        with safetensors.safe_open(path, framework="numpy") as file:
            _check_version(file.metadata() or {})
            yield file
    except safetensors.SafetensorError as error:
        raise CommandError(f"{path}: truncated, or not a safetensors file ({error})") from error
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror or error}") from error
    except CommandError as error:
        raise CommandError(f"{path}: {error}") from error


def read_tensor(file: Any, name: str, types: tuple[str, ...], need: str) -> np.ndarray:
    """Return a tensor of one of these types. `need` ends the sentence that says it is missing."""
    names = file.keys()
    if name not in names:
        # A checkpoint has thousands of names, so the likely ones come first.
        names = sorted(names, key=lambda other: (name not in other.lower().split("."), other))
        listed = ", ".join(map(repr, names[:_MOST_NAMES])) or "no tensors"
        rest = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
        raise CommandError(f"there is no tensor {name!r}, which {need}; the file has {listed}{rest}")
    stored = file.get_slice(name).get_dtype()
    if stored not in types:
        raise CommandError(f"tensor {name!r} has type {stored}, but must be one of {', '.join(types)}")
    return file.get_tensor(name)


def save(path: str, tensors: Tensors, metadata: dict[str, str]) -> None:
    destination.write(path, safetensors.numpy.save(tensors, {"format_version": str(FORMAT_VERSION), **metadata}))
