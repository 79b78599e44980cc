"""The device's side of the server: one layer's caches, and a step that reads all it needs from the plan."""

from collections.abc import Callable

import numpy as np

import sparsemla
from sparsemla import Backend, Batch, Keys, PagedCache
from sparsemla._formats import Layout
from sparsemla._tools.layer import PAGE_SIZE, SAMPLE_TOP_K, SAMPLE_TOP_P
from sparsemla._tools.soak.plan import MOST_DRAFTS, REQUESTS, Geometry, Plan
from sparsemla._tools.soak.stock import TOKEN_IDS, Stock
from sparsemla._types import Tensor

Results = dict[str, Tensor]

_ANSWER_LEAD = 100  # No other token keeps any weight beside it.


def _not_numbers(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Bytes of all ones are NaN in every format, so a read of what was never written shows."""
    array = np.empty(shape, dtype)
    array.view(np.uint8).fill(0xFF)
    return array


class Server:
    """`put` takes a NumPy array to the back end's memory.

    Over all steps, `nan_count` adds up the NaN in the outputs, and `wrong_tokens` where `verify` differs from the plan.
    """

    def __init__(
        self, geometry: Geometry, stock: Stock, backend: Backend, seed: int, put: Callable[[np.ndarray], Tensor]
    ) -> None:
        self._model = model = geometry.model
        self._backend = backend
        self._seed = seed
        idle = Plan(geometry, np.zeros(geometry.plan_size, np.int32))
        idle.answers[:] = -1
        self.plan = Plan(geometry, put(idle.buffer))
        self.wrong_tokens = put(np.zeros(1, np.int64))
        self.nan_count = put(np.zeros(1, np.int64))
        self._batch = Batch(self.plan.row_offsets, self.plan.lengths)
        self._keys, self._queries, self._parameters = (
            {name: put(array) for name, array in group.items()}
            for group in (stock.keys, stock.queries, stock.parameters)
        )
        self._logits = put(stock.logits)
        self._token_ids = put(np.arange(TOKEN_IDS, dtype=np.int32))
        self._lead = put(np.array([_ANSWER_LEAD], np.float32))

        def cache(layout: Layout, page_size: int) -> PagedCache:
            data = _not_numbers((geometry.pages, page_size, layout.row_length), layout.dtype)
            return PagedCache(put(data), layout.format, self.plan.page_table, scale=1.0)

        self.latents = cache(model.layout, geometry.page_tokens)
        if model.sparse:
            self.index_keys = cache(model.index_layout, PAGE_SIZE)
        if model.compressed:
            self._entries = cache(model.layout, PAGE_SIZE)
        if model.pooled:
            self._tail = put(_not_numbers((REQUESTS, 2, model.kpool + MOST_DRAFTS, model.index_width), "float32"))

    def _append(self, rows: int) -> None:
        keys = {name: stock[self.plan.tokens[:rows]] for name, stock in self._keys.items()}
        batch, backend = self._batch, self._backend
        sparsemla.append(self.latents, keys["kv"], batch, backend=backend)
        if self._model.compressed:
            for cache, name in (self._entries, "compressed_kv"), (self.index_keys, "index_keys"):
                sparsemla.append(cache, keys[name], slots=self.plan.entry_slots[:rows], backend=backend)
        elif self._model.pooled:
            pooling = keys["index_keys"], keys["index_gates"], self._parameters["index_ape"], self._tail
            sparsemla.append_pooled(self.index_keys, *pooling, batch, max_drafts=MOST_DRAFTS, backend=backend)
        elif self._model.sparse:
            sparsemla.append(self.index_keys, keys["index_keys"], batch, backend=backend)

    def _select(self, queries: Results) -> Results:
        model, backend = self._model, self._backend
        q, weights = sparsemla.quantize_index_queries(queries["index_q"], queries["index_weights"], backend=backend)
        indices, lengths, _ = sparsemla.select(
            q, weights, self.index_keys, self._batch, model.top_k,
            kpool=model.kpool, expand=model.pooled, always_select_tail=model.pooled, backend=backend,
        )  # fmt: skip
        return {"indices": indices, "lengths": lengths}

    def _attend(self, q: Tensor, selection: Results) -> tuple[Tensor, ...]:
        model, batch, backend = self._model, self._batch, self._backend
        if not model.compressed:
            return sparsemla.attention(q, Keys(self.latents, **selection), batch, scale=model.scale, backend=backend)
        return sparsemla.attention(
            q, self.latents, batch, scale=model.scale, extra=Keys(self._entries, **selection),
            mask=sparsemla.masks.SlidingWindow(model.window), sinks=self._parameters["sinks"], backend=backend,
        )  # fmt: skip

    def _verify(self, rows: int) -> None:
        """The scheduler has already chosen which drafts stay, so the logits are made to agree with it."""
        plan, answers = self.plan, self.plan.answers[:rows]
        logits = self._logits[plan.queries[:rows], :TOKEN_IDS] + self._lead * (self._token_ids == answers[:, None])
        verified = sparsemla.verify(
            logits, plan.tokens[:rows], plan.row_offsets, top_p=SAMPLE_TOP_P, seed=self._seed, backend=self._backend
        )
        self.wrong_tokens += (verified.tokens != answers).sum()

    def step(self, rows: int) -> Results:
        """Run the plan on `rows` rows. Nothing here waits for the device, so a graph can hold all of it."""
        self._append(rows)
        queries = {name: stock[self.plan.queries[:rows]] for name, stock in self._queries.items()}
        selection = self._select(queries) if self._model.sparse else {}
        out, lse = self._attend(queries["q"], selection)
        self.nan_count += (out != out).sum()
        self._verify(rows)
        logits = self._logits[self.plan.queries[:REQUESTS]]
        tokens, _ = sparsemla.sample(
            logits, top_k=SAMPLE_TOP_K, top_p=SAMPLE_TOP_P, seed=self._seed, backend=self._backend
        )
        return {**selection, "out": out, "lse": lse, "tokens": tokens}
