"""What the scheduler tells the layer at each step."""

import math
from dataclasses import dataclass

from sparsemla._tools.layer import PAGE_SIZE
from sparsemla._tools.models import Model
from sparsemla._types import Tensor

REQUESTS = 16
MOST_DRAFTS = 3
PADDED_ROWS = (16, 32, 64, 128)  # A step is padded to one of these, and each has a graph.
PREFIXES = 4


@dataclass(frozen=True)
class Geometry:
    """The caches' sizes. All caches share one page table, so a page holds `PAGE_SIZE` whole pools."""

    model: Model
    context: int

    @property
    def page_tokens(self) -> int:
        return PAGE_SIZE * self.model.kpool

    @property
    def request_pages(self) -> int:
        return -(-self.context // self.page_tokens)

    @property
    def pages(self) -> int:
        return (REQUESTS + PREFIXES) * self.request_pages

    @property
    def plan_size(self) -> int:
        return 2 * REQUESTS + 1 + 4 * PADDED_ROWS[-1] + REQUESTS * self.request_pages


class Plan:
    """Views of one int32 tensor, so that a single copy takes a step to the device.

    Attributes:
        tokens: Which stock row is each row's key.
        queries: Which stock row is its query.
        entry_slots: Where the compressed entry goes that the row completes, or -1.
        answers: The token that the model gives after the row, or -1 if the row is a rejected draft or padding.
    """

    def __init__(self, geometry: Geometry, buffer: Tensor) -> None:
        self.buffer = self._rest = buffer
        self.row_offsets = self._take(REQUESTS + 1)
        self.lengths = self._take(REQUESTS)
        self.tokens, self.queries, self.entry_slots, self.answers = self._take(4, PADDED_ROWS[-1])
        self.page_table = self._take(REQUESTS, geometry.request_pages)

    def _take(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken.reshape(shape)
