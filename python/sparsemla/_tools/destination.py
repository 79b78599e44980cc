"""Checks and writes the files that `--output` names."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from sparsemla._tools.errors import CommandError


def check_name(path: str) -> None:
    """Refuse what can only name a folder. It takes the text as typed, since `Path` drops a final slash."""
    if os.path.basename(path) in ("", ".", ".."):
        raise CommandError(f"--output {path!r} does not end in a file name")


def check(path: str, sources: Iterable[Path | None]) -> None:
    """Refuse, before any work is done, a path that `write` could not or should not write."""
    check_name(path)
    try:
        status = os.stat(path)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise CommandError(f"--output {path}: {error.strerror}") from error
    else:
        if not stat.S_ISREG(status.st_mode):
            raise CommandError(f"--output {path} is not a regular file")
        if any(source and os.path.exists(source) and os.path.samefile(path, source) for source in sources):
            raise CommandError(f"--output {path} is the input file")
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise CommandError(f"--output {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise CommandError(f"--output {path}: the folder {folder} is not writable")


def _copy_permissions(source: Path, draft: Path) -> None:
    status = source.stat()
    with contextlib.suppress(OSError):  # The group needs a member of it, and the owner needs root.
        os.chown(draft, -1, status.st_gid)
        os.chown(draft, status.st_uid, -1)
    shutil.copystat(source, draft)


def write(path: str, contents: bytes) -> None:
    """Write the whole file, or leave what was there. A file that is replaced passes on its permissions."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".sparsemla-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                _copy_permissions(target, draft)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
