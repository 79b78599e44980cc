"""Holds sampled steps against the reference back end, and watches memory."""

import random
from collections import defaultdict

import numpy as np

from sparsemla._tools.checks import Check, Checker
from sparsemla._tools.soak.plan import PADDED_ROWS, REQUESTS, Geometry
from sparsemla._tools.soak.scheduler import Scheduler
from sparsemla._tools.soak.stock import Stock
from sparsemla._tools.workload import Step, Tensors, Workload

_MIB = 2**20
_MOST_GROWTH = 16 * _MIB  # Allocators keep some of what is freed.


class Audit:
    """Rebuilds one request's caches from its tokens alone, so it inherits no damage that earlier steps did."""

    def __init__(self, geometry: Geometry, stock: Stock, seed: int) -> None:
        self._model = geometry.model
        self._stock = stock
        self._random = random.Random(seed)
        self.workload = Workload(self._model, np.array([geometry.context]), PADDED_ROWS[-1], (), stock.parameters)
        self._checker = Checker(self.workload, seed)
        self.compared = 0

    def _step(self, length: int, tokens: np.ndarray, queries: Tensors, checked_rows: tuple[int, ...] = ()) -> Step:
        keys = {name: rows[tokens] for name, rows in self._stock.keys.items()}
        if self._model.compressed:
            last_of_entries = slice((-length - 1) % self._model.kpool, None, self._model.kpool)
            keys.update({name: keys[name][last_of_entries] for name in ("compressed_kv", "index_keys")})
        return Step("soak", np.array([length]), np.array([len(tokens)]), {**keys, **queries}, checked_rows)

    def compare(self, scheduler: Scheduler, results: Tensors) -> None:
        """Compare a random row of the step that was planned last, which must have one, and the sampled tokens."""
        plan = scheduler.plan
        busy = [(place, request) for place, request in enumerate(scheduler.requests) if request]
        place, request = self._random.choices(busy, [np.diff(plan.row_offsets)[place] > 0 for place, _ in busy])[0]
        rows = slice(*plan.row_offsets[place : place + 2])
        length = int(plan.lengths[place])
        self._checker.follow(self._step(0, request.tokens[:length], {}), {})

        queries = {name: stock[plan.queries[rows]] for name, stock in self._stock.queries.items()}
        queries["logits"] = self._stock.logits[plan.queries[:REQUESTS]]
        step = self._step(length, plan.tokens[rows], queries, (self._random.randrange(rows.stop - rows.start),))
        self._checker.follow(step, {name: x if name == "tokens" else x[rows] for name, x in results.items()})
        self.compared += 1

    def checks(self) -> list[Check]:
        return self._checker.checks() if self.compared else [Check("reference", None, "no step was compared")]


class MemoryWatch:
    """Compares the least reading of the last quarter of a run with that of the second, when all is warm."""

    def __init__(self) -> None:
        self._readings: defaultdict[str, list[int]] = defaultdict(list)

    def record(self, memory: dict[str, int]) -> None:
        for name, size in memory.items():
            self._readings[name].append(size)

    def checks(self) -> list[Check]:
        checks = []
        for name, readings in self._readings.items():
            if len(readings) < 4:
                checks.append(Check(name, None, "too few checked steps to tell whether it is flat"))
                continue
            _, early, _, late = (int(quarter.min()) for quarter in np.array_split(readings, 4))
            detail = f"{early / _MIB:,.1f} MiB in the second quarter of the run, {late / _MIB:,.1f} MiB in the last"
            checks.append(Check(name, late - early <= _MOST_GROWTH, detail))
        return checks
