"""Opens and writes versioned safetensors files."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from sparsemla import __version__
from sparsemla._cli.errors import CommandError
from sparsemla._cli.workload import Tensors

FORMAT_VERSION = 1


def _check_version(text: str) -> None:
    if not text.isdecimal() or int(text) < 1:
        raise CommandError(f"format_version is {text!r}, but must be a whole number from 1 up")
    if int(text) > FORMAT_VERSION:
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
            _check_version((file.metadata() or {}).get("format_version", "1"))
            yield file
    except safetensors.SafetensorError as error:
        raise CommandError(f"{path}: truncated, or not a safetensors file ({error})") from error
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror or error}") from error
    except CommandError as error:
        raise CommandError(f"{path}: {error}") from error


def check_destination(path: Path, source: Path | None) -> None:
    """Refuse, before any work is done, a path that `save` could not or should not write."""
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if os.path.exists(target):
        if not os.path.isfile(target):
            raise CommandError(f"--output {path} is not a regular file")
        if source and os.path.exists(source) and os.path.samefile(target, source):
            raise CommandError(f"--output {path} is the input file")
    if not os.path.isdir(folder):
        raise CommandError(f"--output {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise CommandError(f"--output {path}: the folder {folder} is not writable")


def save(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """Write the whole file, or leave what was there."""
    contents = safetensors.numpy.save(tensors, {"format_version": str(FORMAT_VERSION), **metadata})
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".sparsemla-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
