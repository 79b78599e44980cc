"""A server's bookkeeping: arrivals, pages, shared prefixes, chunks and drafts. It never waits for a result."""

import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from sparsemla._tools.layer import PAGE_SIZE
from sparsemla._tools.soak.plan import MOST_DRAFTS, PADDED_ROWS, PREFIXES, REQUESTS, Geometry, Plan
from sparsemla._tools.soak.stock import QUERY_IDS, TOKEN_IDS

_ARRIVAL_CHANCES = (1.0, 0.3, 0.05, 0.01)  # A step's. The load moves between a full batch and an idle server.
_STEPS_A_LOAD = 500
_NEW_PREFIX_CHANCE = 0.02
_LONGEST_ANSWER = 400


class PagePool:
    """Counts each page's users. The page freed last is given out first, with its stale contents."""

    def __init__(self, pages: int) -> None:
        self.free = list(range(pages))
        self._users = [0] * pages

    def take(self) -> int:
        return self.share([self.free.pop()])[0]

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._users[page] += 1
        return list(pages)

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if self._users[page] == 0:
                self.free.append(page)


@dataclass
class Prefix:
    """Whole pages of tokens that many prompts start with. `pages` is empty until one request has computed them."""

    tokens: np.ndarray
    pages: list[int] = field(default_factory=list)


@dataclass
class Request:
    """`tokens` holds the prompt and the answer to come, of which `length` are in the caches."""

    tokens: np.ndarray
    prompt: int
    prefix: Prefix
    pages: list[int]
    length: int


class Scheduler:
    """Fills `plan` for one step after another. `requests[b]` is request `b` of the batch, or None."""

    def __init__(self, geometry: Geometry, seed: int) -> None:
        self._geometry = geometry
        self._page_tokens = geometry.page_tokens
        self._random = random.Random(seed)  # Much quicker than NumPy for one number at a time.
        self._rng = np.random.default_rng(seed)
        self.prefixes = [self._new_prefix() for _ in range(PREFIXES)]
        self.pool = PagePool(geometry.pages)
        self.requests: list[Request | None] = [None] * REQUESTS
        self.plan = Plan(geometry, np.zeros(geometry.plan_size, np.int32))
        self.counts: Counter[str] = Counter()

    def _new_tokens(self, count: int) -> np.ndarray:
        return self._rng.integers(0, TOKEN_IDS, count, np.int32)

    def _new_prefix(self) -> Prefix:
        pages = self._random.randint(1, max(self._geometry.request_pages * 3 // 4, 1))
        return Prefix(self._new_tokens(pages * self._page_tokens))

    def _admit(self, place: int) -> None:
        choice = self._random.randrange(PREFIXES)
        if self._random.random() < _NEW_PREFIX_CHANCE:
            self.pool.release(self.prefixes[choice].pages)
            self.prefixes[choice] = self._new_prefix()
        prefix = self.prefixes[choice]
        room = self._geometry.context - MOST_DRAFTS - len(prefix.tokens)
        question = self._random.randint(1, min(room // 2, self._geometry.context // 8))
        answer = self._random.randint(1, min(room // 2, _LONGEST_ANSWER))
        tokens = np.concatenate([prefix.tokens, self._new_tokens(question + answer)])
        pages = self.pool.share(prefix.pages)
        self.plan.page_table[place, : len(pages)] = pages  # The later columns keep the last request's pages.
        self.requests[place] = Request(tokens, len(tokens) - answer, prefix, pages, len(pages) * self._page_tokens)
        self.counts.update(arrived=1, shared=bool(pages))

    def _retire_and_admit(self) -> None:
        for place, request in enumerate(self.requests):
            if request and request.length == len(request.tokens):
                self.pool.release(request.pages)
                self.requests[place] = None
                self.counts["finished"] += 1
        load = self.counts["steps"] // _STEPS_A_LOAD % len(_ARRIVAL_CHANCES)
        if self._random.random() < _ARRIVAL_CHANCES[load]:
            place = self._random.randrange(REQUESTS)
            if self.requests[place] is None:
                self._admit(place)

    def _prefill(self, request: Request, row: int, most: int) -> tuple[int, int]:
        """Write the request's next tokens from `row` on. Return how many, and how many of them stay."""
        count = min(request.prompt - request.length, most)
        self.plan.tokens[row : row + count] = request.tokens[request.length : request.length + count]
        self.counts["chunks"] += count > 0
        return count, count

    def _decode(self, request: Request, row: int) -> tuple[int, int]:
        """As `_prefill`. A rejected draft is a wrong token, whose keys must leave no trace."""
        count = 1 + int(self._random.random() * (MOST_DRAFTS + 1))
        kept = min(1 + int(self._random.random() * count), len(request.tokens) - request.length)
        self.plan.tokens[row : row + kept] = request.tokens[request.length : request.length + kept]
        right = request.tokens[(request.length + kept) % len(request.tokens)]
        for rejected in range(row + kept, row + count):
            self.plan.tokens[rejected] = (right + 1 + int(self._random.random() * (TOKEN_IDS - 1))) % TOKEN_IDS
        self.counts["drafts"] += count - 1
        self.counts["rejected"] += count - kept
        return count, kept

    def _grow(self, place: int, request: Request, count: int, kept: int) -> None:
        while len(request.pages) * self._page_tokens < request.length + count:
            request.pages.append(self.pool.take())
            self.plan.page_table[place, len(request.pages) - 1] = request.pages[-1]
        request.length += kept
        prefix = request.prefix
        if not prefix.pages and request.length >= len(prefix.tokens) and any(prefix is p for p in self.prefixes):
            prefix.pages = self.pool.share(request.pages[: len(prefix.tokens) // self._page_tokens])

    def _place_entries(self, rows: int) -> None:
        plan, kpool = self.plan, self._geometry.model.kpool
        places = np.repeat(np.arange(REQUESTS), np.diff(plan.row_offsets))
        positions = plan.lengths[places] + np.arange(rows) - plan.row_offsets[places]
        slots = plan.page_table[places, positions // self._page_tokens] * PAGE_SIZE + positions // kpool % PAGE_SIZE
        plan.entry_slots[:rows] = np.where(positions % kpool == kpool - 1, slots, -1)
        plan.entry_slots[rows:] = -1

    def advance(self) -> int:
        """Plan the next step, and return its rows with the padding."""
        self._retire_and_admit()
        prefill_room = self._random.randint(1, PADDED_ROWS[-1] - REQUESTS * (MOST_DRAFTS + 1))
        offsets, lengths = [0], []
        self.plan.answers[:] = -1
        for place, request in enumerate(self.requests):
            lengths.append(request.length if request else -1)
            count = 0
            if request:
                if request.length < request.prompt:
                    count, kept = self._prefill(request, offsets[-1], prefill_room)
                    prefill_room -= count
                else:
                    count, kept = self._decode(request, offsets[-1])
                following = range(request.length + 1, request.length + kept + 1)
                self.plan.answers[offsets[-1] : offsets[-1] + kept] = request.tokens.take(following, mode="wrap")
                self._grow(place, request, count, kept)
            offsets.append(offsets[-1] + count)

        self.plan.row_offsets[:], self.plan.lengths[:] = offsets, lengths
        np.remainder(self.plan.tokens, QUERY_IDS, out=self.plan.queries)
        if self._geometry.model.compressed:
            self._place_entries(offsets[-1])
        self.counts["steps"] += 1
        self.counts["rows"] += offsets[-1]
        return next(rows for rows in PADDED_ROWS if rows >= offsets[-1])
