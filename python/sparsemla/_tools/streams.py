"""Standard output and error, such that failing to print never costs a command its results."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from sparsemla._tools.errors import CommandError


def printable(text: str) -> str:
    """Escape what a terminal would act on or hide, line breaks included."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class _Guarded:
    """A stream that escapes what it cannot encode. It keeps its first error, and writes nothing after that."""

    def __init__(self, stream: TextIO | None) -> None:
        # A closed descriptor has no stream. Writing to a read-only one fails in the same way.
        self._stream = stream or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        if not self.error:
            try:
                self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
                self._stream.flush()
            except OSError as error:
                self.error = error
        return len(text)

    def flush(self) -> None:
        """Every write has been flushed."""


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Inside, printing never raises. `check_stdout` tells whether it failed."""
    out, err = _Guarded(sys.stdout), _Guarded(sys.stderr)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
    finally:
        for stream in (out, err):
            if stream.error:
                with contextlib.suppress(OSError):
                    stream.close()  # Or Python would flush it again on exit, and change the exit code.


def check_stdout() -> None:
    if isinstance(sys.stdout, _Guarded) and sys.stdout.error:
        raise CommandError(f"cannot write to standard output: {sys.stdout.error.strerror}")
