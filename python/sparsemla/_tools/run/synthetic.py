"""A workload of random tensors, with one key planted far back in each request."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from sparsemla._tools.models import Model
from sparsemla._tools.workload import PlantedKeys, Step, Tensors, Workload, completed_entries

PREFILL_TOKENS = 64
DECODE_STEPS = 4

_FILL_TOKENS = 8192  # In one call, which bounds the memory beside the caches.
_VOCABULARY = 129_280
_LOGIT_DEVIATION = 2
_PLANTED_LOGIT = 40  # It outweighs any number of random keys.
_PLANTED_GATE = 20  # It makes a pool's key that of the planted token.
_PLANTED_GAIN = 4


class _Generator:
    """Makes the steps in order, and keeps each request's length."""

    def __init__(self, model: Model, contexts: np.ndarray, seed: int) -> None:
        self._model = model
        self._rng = np.random.default_rng(seed)
        self._contexts = contexts
        self._lengths = np.zeros_like(contexts)
        self._planted_positions = contexts // 16
        self._planted_rows = self._normal(len(contexts), *model.entry_shape)
        self._planted_index_keys = self._normal(len(contexts), model.index_width)

    def _normal(self, *shape: int) -> np.ndarray:
        return self._rng.standard_normal(shape, np.float32)

    def parameters(self) -> Tensors:
        if self._model.pooled and not self._model.key_heads:
            return {"index_ape": self._normal(self._model.kpool, self._model.index_width)}
        return {"sinks": self._normal(self._model.heads)} if self._model.compressed else {}

    def _keys_of(self, request: int, count: int) -> Tensors:
        model, length = self._model, self._lengths[request]
        # What the planted key is one of: tokens, or compressed entries.
        places = completed_entries(length, count, model.tokens_per_index)
        planted = places == self._planted_positions[request] // model.tokens_per_index

        keys = {"kv": self._normal(count, *model.entry_shape)}
        if model.compressed:
            keys["compressed_kv"] = self._normal(len(places), model.width)
        keys["compressed_kv" if model.compressed else "kv"][planted] = self._planted_rows[request]
        if model.sparse:
            keys["index_keys"] = self._normal(len(places), model.index_width)
            keys["index_keys"][planted] = _PLANTED_GAIN * self._planted_index_keys[request]
        if model.pooled and model.key_heads:
            keys["index_keys"][planted] *= model.kpool  # These pools are plain means.
        elif model.pooled:
            keys["index_gates"] = self._normal(count, model.index_width)
            keys["index_gates"][planted] = _PLANTED_GATE
        return keys

    def _planted_by_head(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the planted keys and values, each `[requests, heads or 1, width]`."""
        model = self._model
        if model.key_heads:
            rows = self._planted_rows.repeat(model.heads // model.key_heads, axis=2)
            return rows[:, 0], rows[:, 1]
        return self._planted_rows[:, None], self._planted_rows[:, None, : model.layout.value_width]

    def _index_queries(self, rows: int, at_planted_keys: bool) -> Tensors:
        model = self._model
        q = self._normal(rows, model.index_heads, model.index_width)
        if at_planted_keys:
            q += self._planted_index_keys[:, None]
        if model.key_heads:
            return {"index_q": q.astype(ml_dtypes.bfloat16)}
        return {"index_q": q, "index_weights": self._rng.uniform(-0.25, 1, q.shape[:2]).astype(np.float32)}

    def _queries(self, rows: int, *, at_planted_keys: bool = False) -> Tensors:
        model = self._model
        q = self._normal(rows, model.heads, model.width) * (_LOGIT_DEVIATION / (model.scale * model.width**0.5))
        if at_planted_keys:
            q += self._planted_by_head()[0] * (_PLANTED_LOGIT / (model.scale * model.width))
        queries = {"q": q.astype(ml_dtypes.bfloat16)}
        if model.sparse:
            queries |= self._index_queries(rows, at_planted_keys)
        if model.top_blocks:
            queries |= {f"source_{name}": array for name, array in self._index_queries(rows, at_planted_keys).items()}
        if model.gated:
            queries["gate"] = self._normal(*q.shape)
        queries["logits"] = 3 * self._normal(len(self._contexts), _VOCABULARY)
        return queries

    def _step(
        self,
        kind: str,
        counts: np.ndarray,
        queries: Tensors,
        checked_rows: tuple[int, ...] = (),
        planted: PlantedKeys | None = None,
    ) -> Step:
        parts = [self._keys_of(request, counts[request]) for request in np.flatnonzero(counts).tolist()]
        keys = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        step = Step(kind, self._lengths, counts, {**keys, **queries}, checked_rows, planted)
        self._lengths = self._lengths + counts
        return step

    def steps(self, prefill_counts: np.ndarray) -> Iterator[Step]:
        while (missing := self._contexts - self._lengths).any():
            room = np.maximum(_FILL_TOKENS - (np.cumsum(missing) - missing), 0)
            yield self._step("fill", np.minimum(missing, room), {})

        yield self._step("prefill", prefill_counts, self._queries(prefill_counts.sum()), (0, PREFILL_TOKENS - 1))
        requests = len(self._contexts)
        ones = np.ones_like(self._contexts)
        for number in range(DECODE_STEPS - 1):
            checked_rows = (number * (requests - 1),) if number < 2 else ()  # The first request, then the last.
            yield self._step("decode", ones, self._queries(requests), checked_rows)
        queries, values = self._queries(requests, at_planted_keys=True), self._planted_by_head()[1]
        if self._model.gated:
            values = values / (1 + np.exp(-queries["gate"]))
        yield self._step("decode", ones, queries, planted=PlantedKeys(self._planted_positions, values))


def synthetic_workload(model: Model, context: int, requests: int, seed: int) -> Workload:
    """The first request has `context` tokens and then prefills a chunk. The others are shorter and only decode."""
    contexts = context - np.arange(requests) * context // (2 * requests + 1)
    prefill_counts = np.ones_like(contexts)
    prefill_counts[0] = PREFILL_TOKENS
    generator = _Generator(model, contexts, seed)
    sizes = f"{contexts[-1]:,} to {context:,}" if contexts[-1] < context else f"{context:,}"
    notes = {
        "input": f"{requests} random request{'s' * (requests > 1)} of {sizes} tokens",
        "steps": f"a prefill chunk of {PREFILL_TOKENS} tokens, then {DECODE_STEPS} decode steps",
    }
    capacities = contexts + prefill_counts + DECODE_STEPS
    return Workload(model, capacities, PREFILL_TOKENS, generator.steps(prefill_counts), generator.parameters(), notes)
