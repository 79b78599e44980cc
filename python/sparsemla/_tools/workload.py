"""What `sparsemla run` runs: a sequence of steps over a batch of requests."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sparsemla._tools.models import Model

Tensors = dict[str, np.ndarray]  # By the names that a layer file uses.

_QUERY_TENSORS = ("q", "gate", "index_q", "index_weights", "source_index_q", "source_index_weights", "indices")


class PlantedKeys(NamedTuple):
    """For each row of a step, the position of the key that its query points at, and that key's value."""

    positions: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Step:
    """One call of the layer. A step without queries only fills the caches.

    Attributes:
        kind: Steps of one kind are timed together.
        lengths: Each request's earlier tokens.
        counts: Each request's new tokens.
        checked_rows: The rows to compare with the reference, which is too slow for all of them.
    """

    kind: str
    lengths: np.ndarray
    counts: np.ndarray
    tensors: Tensors
    checked_rows: tuple[int, ...] = ()
    planted: PlantedKeys | None = None

    @property
    def row_offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.counts)])

    def queries_of(self, row: int) -> "Step":
        """Return a step that asks one row's queries again, of caches that hold this step's tokens already."""
        request = np.searchsorted(self.row_offsets, row, side="right") - 1
        lengths, counts = self.lengths.copy(), np.zeros_like(self.counts)
        lengths[request] += row - self.row_offsets[request]
        counts[request] = 1
        tensors = {name: self.tensors[name][row : row + 1] for name in _QUERY_TENSORS if name in self.tensors}
        return Step(self.kind, lengths, counts, tensors)


@dataclass(frozen=True)
class Workload:
    """A model and the steps to run it on.

    Attributes:
        capacities: Each request's tokens after the last step.
        widest_step: The most new tokens that one request has in a step with queries.
        parameters: The layer's learnt tensors, "index_ape" and "sinks", where it has them.
        notes: Lines for the head of the report, by their labels.
    """

    model: Model
    capacities: np.ndarray
    widest_step: int
    steps: Iterable[Step]
    parameters: Tensors = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


def completed_entries(length: int, count: int, kpool: int) -> np.ndarray:
    """Return the entries of `kpool` tokens that `count` tokens after the first `length` complete."""
    return np.arange(length // kpool, (length + count) // kpool)
