"""Measures in a child process, so that a kernel that faults, exits or hangs costs one result."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from sparsemla._tools.streams import printable

from .records import OURS, Measurement, Options, Results
from .rows import Row


@dataclass(frozen=True)
class _RowEnded:
    environment: dict[str, str]
    skipped: bool = False


def _serve(pipe: Connection, rows: list[Row], options: Options, earlier: Results) -> None:
    import torch

    from .measure import environment, measure_row

    done = {measurement.key for measurement in earlier.measurements}
    # Graphs cannot be captured on the default stream.
    if any(row.device == "cuda" for row in rows) and torch.cuda.is_available():
        torch.cuda.set_stream(torch.cuda.Stream())
    for row in rows:
        if row.device == "cuda" and not torch.cuda.is_available():
            pipe.send(_RowEnded({}, skipped=True))
            continue
        for measurement in measure_row(row, options, done):
            pipe.send(measurement)
        pipe.send(_RowEnded(environment(row, options)))


def _messages(
    rows: list[Row], options: Options, earlier: Results, timeout: float
) -> Iterator[Measurement | _RowEnded | str]:
    """What one child reports, and last the reason why it reports no more."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(sender, rows, options, earlier), daemon=True)
    child.start()
    sender.close()
    try:
        while receiver.poll(timeout):
            yield receiver.recv()
        yield f"no result after {timeout:g} s"
    except EOFError:
        child.join(timeout)
        yield f"the process ended with status {child.exitcode}"
    finally:
        child.kill()
        child.join()


class Run:
    """Collects `results`, and the ids of the rows that were `skipped` for want of a GPU."""

    def __init__(self, rows: list[Row], options: Options, timeout: float) -> None:
        self.results = Results()
        self.skipped: list[str] = []
        self._left, self._options, self._timeout = list(rows), options, timeout

    def finish(self) -> None:
        while self._left:
            self._follow_child()

    def _record(self, measurement: Measurement) -> None:
        self.results.measurements.append(measurement)
        print(printable(str(measurement)), file=sys.stderr)

    def _follow_child(self) -> None:
        latest: Measurement | None = None
        for message in _messages(list(self._left), self._options, self.results, self._timeout):
            if isinstance(message, str):
                self._blame(latest, message)
            elif isinstance(message, _RowEnded):
                latest, row = None, self._left.pop(0)
                self.results.environment.update(message.environment)
                self.skipped += [row.id] * message.skipped
                if not self._left:
                    return
            else:
                latest = message
                if message.finished:
                    self._record(message)

    def _blame(self, latest: Measurement | None, reason: str) -> None:
        """A new child goes on after `latest`, or with the next row if this one never began."""
        if latest is None:
            row = self._left.pop(0)
            self._record(Measurement(row.id, "total", OURS, failure=f"in setting up, {reason}"))
        elif not latest.finished:
            self._record(replace(latest, failure=reason))
