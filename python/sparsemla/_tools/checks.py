"""Compares a layer's results with the reference back end, and looks for the planted keys."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sparsemla._formats import find_layout
from sparsemla._tools.engine import REFERENCE
from sparsemla._tools.layer import Call, Layer
from sparsemla._tools.workload import PlantedKeys, Step, Tensors, Workload

# The library's bound against float64 is 4e-3. The reference adds its own rounding to bfloat16.
OUT_BOUND = 6e-3
LSE_BOUND = 1e-3
_LSE_SPAN = 100  # Past this, float32 is too coarse for an absolute bound, which then grows in proportion.
_SWAPPED_SHARE = 0.01  # Scores are rounded, so entries near the k-th may change places.
_PLANTED_BOUND = 0.1  # Storing a value as FP8 moves it by about 0.03.
_PLANTED_BOUND_FP4 = 0.2  # As FP4, by about 0.1. Another key's value is about 1.4 away.
_SAMPLED_ROWS = 8


class Check(NamedTuple):
    """One finding. `passed` is None if it is only information."""

    name: str
    passed: bool | None
    detail: str


def _relative_error(values: np.ndarray, expected: np.ndarray) -> float:
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(values.astype(np.float64) - expected)) / max(float(np.linalg.norm(expected)), 1e-30)


def _lse_error(lse: np.ndarray, expected: np.ndarray) -> float:
    differs = lse != expected  # Equal infinities have no difference.
    with np.errstate(invalid="ignore"):
        errors = np.abs(lse[differs] - expected[differs]) / np.maximum(np.abs(expected[differs]) / _LSE_SPAN, 1)
    return float(errors.max(initial=0))


def _valid(indices: np.ndarray) -> np.ndarray:
    return indices[indices >= 0]


def _lists(indices: np.ndarray) -> list[np.ndarray]:
    """Return a row's selection, or that of each key head."""
    return [_valid(part) for part in np.atleast_2d(indices)]


def _best(scores: np.ndarray, k: int, block: int = 1) -> np.ndarray:
    """Return the ids of the `k` best entries, or of the last block and the best others."""
    if block > 1:
        scores = np.maximum.reduceat(scores, np.arange(0, len(scores), block))
        scores[np.flatnonzero(scores > -np.inf)[-1]] = np.inf
    candidates = int((scores > -np.inf).sum())
    return np.sort(np.argsort(-scores, kind="stable")[: min(k, candidates)])


class Checker:
    """Follows a workload with caches of its own, on the reference back end.

    Given the `tested` layer, it also checks that selections are exact for that layer's own scores.
    """

    def __init__(self, workload: Workload, seed: int, tested: Layer | None = None) -> None:
        self._model = workload.model
        self._tested = tested
        self._reference = Layer(workload, REFERENCE, seed)
        self._out_errors: list[float] = []
        self._lse_errors: list[float] = []
        self._selections: list[tuple[int, int, bool]] = []  # A row's shared indices, its indices, and the verdict.
        self._exact_rows: list[bool] = []
        self._same_tokens: list[bool] = []
        self._findings: list[Check] = []

    def follow(self, step: Step, results: Tensors) -> None:
        """Take the next step, and compare what the back end under test made of it."""
        Call(self._reference, step).append()
        for row in step.checked_rows:
            self._compare_row(step.queries_of(row), results, row)
        if "tokens" in results:
            self._compare_tokens(step, results["tokens"])
        if "indices" in results and "indices" in step.tensors:
            self._findings.append(self._overlap_with_given(step.tensors["indices"], results["indices"]))
        if step.planted:
            self._findings.append(self._find_planted(step.planted, results))

    def _compare_row(self, query: Step, results: Tensors, row: int) -> None:
        call = Call(self._reference, query)
        if "blocks" in results:
            call.select_blocks()
            for name in ("blocks", "source_indices"):
                self._compare_selection(_valid(results[name][row]), _valid(call.results[name][0]))
            # The same blocks for both, so that a swap near the last of them is not taken for an error of `within`.
            call.results["blocks"] = results["blocks"][row : row + 1]
        if "indices" in results:
            call.select()
            chosen = _lists(results["indices"][row])
            for ours, expected in zip(chosen, _lists(call.results["indices"][0]), strict=True):
                self._compare_selection(ours, expected)
            if self._tested:
                self._exact_rows.append(self._is_exact(Call(self._tested, query), results, row))
            # The same keys for both, so that a swap near the k-th score is not taken for an error of attention.
            call.results.update({name: results[name][row : row + 1] for name in ("indices", "lengths")})
        call.attend()
        self._out_errors.append(_relative_error(results["out"][row], call.results["out"][0]))
        self._lse_errors.append(_lse_error(results["lse"][row], call.results["lse"][0]))

    def _compare_selection(self, chosen: np.ndarray, expected: np.ndarray) -> None:
        shared = len(np.intersect1d(chosen, expected))
        one_entry = self._model.kpool // self._model.tokens_per_index
        close = len(expected) - shared <= max(one_entry, _SWAPPED_SHARE * len(expected))
        self._selections.append((shared, len(expected), close and len(chosen) == len(expected)))

    def _is_exact(self, tested: Call, results: Tensors, row: int) -> bool:
        """Against the back end's own scores no rounding excuses a swap."""
        model, scores = self._model, np.atleast_2d(tested.index_scores()[0])
        if model.top_blocks:
            source, size = tested.index_scores(source=True)[0], model.candidate_block
            best = {"blocks": _best(source, model.top_blocks, size), "source_indices": _best(source, model.top_k)}
            if not all(np.array_equal(_valid(results[name][row]), ids) for name, ids in best.items()):
                return False
            scores[:, ~np.isin(np.arange(len(source)) // size, best["blocks"])] = -np.inf
        return all(map(self._holds_the_best, _lists(results["indices"][row]), scores))

    def _holds_the_best(self, chosen: np.ndarray, scores: np.ndarray) -> bool:
        best = _best(scores, self._model.top_k, self._model.block)
        if self._model.pooled:
            chosen = chosen[: len(best) * self._model.kpool : self._model.kpool] // self._model.kpool
        return np.array_equal(chosen, best)

    def _compare_tokens(self, step: Step, tokens: np.ndarray) -> None:
        call = Call(self._reference, replace(step, tensors={"logits": step.tensors["logits"][:_SAMPLED_ROWS]}))
        call.sample()
        self._same_tokens.extend(tokens[:_SAMPLED_ROWS] == call.results["tokens"])

    def _overlap_with_given(self, given: np.ndarray, chosen: np.ndarray) -> Check:
        shared = sum(len(np.intersect1d(_valid(ours), theirs)) for ours, theirs in zip(chosen, given, strict=True))
        share = shared / max(len(_valid(chosen)), 1)
        return Check("given indices", None, f"hold {share:.2%} of our selection; attention read the given ones")

    def _find_planted(self, planted: PlantedKeys, results: Tensors) -> Check:
        """A key is found if it is selected and every head's output is its value."""
        bound = _PLANTED_BOUND_FP4 if find_layout(self._model.cache_format).quantized.bits == 4 else _PLANTED_BOUND
        found = np.array(
            [
                _relative_error(out, np.broadcast_to(value, out.shape)) <= bound
                for out, value in zip(results["out"], planted.values, strict=True)
            ]
        )
        if self._model.sparse:
            lists = results["indices"].reshape(len(found), -1, results["indices"].shape[-1])
            index = planted.positions[:, None, None] // (self._model.tokens_per_index * self._model.block)
            found &= (lists == index).any(axis=2).all(axis=1)
        if self._model.top_blocks:
            found &= (results["source_indices"] == planted.positions[:, None]).any(axis=1)
        detail = f"found in {found.sum()} of {len(found)} requests (in the first, at position {planted.positions[0]:,})"
        return Check("planted key", bool(found.all()), detail)

    def checks(self) -> list[Check]:
        """Return the findings over all the steps so far."""
        checks = list(self._findings)
        rows = f"in {len(self._out_errors)} row{'s' * (len(self._out_errors) > 1)}"
        if self._selections:
            shared, total, passed = np.sum(self._selections, axis=0)
            detail = f"{shared:,} of the reference's {total:,} indices {rows}"
            checks.append(Check("selection", bool(passed == len(self._selections)), detail))
        if self._exact_rows:
            detail = f"exact for the back end's own scores in {sum(self._exact_rows)} of {len(self._exact_rows)} rows"
            checks.append(Check("top-k", all(self._exact_rows), detail))
        for name, errors, bound in ("attention", self._out_errors, OUT_BOUND), ("lse", self._lse_errors, LSE_BOUND):
            worst = float(np.max(errors))  # Unlike the built-in, this keeps a NaN.
            detail = f"error {worst:.1e} against the reference {rows} (at most {bound:.0e})"
            checks.append(Check(name, worst <= bound, detail))
        if self._same_tokens:
            detail = f"{sum(self._same_tokens)} of {len(self._same_tokens)} tokens equal the reference's"
            checks.append(Check("sampling", all(self._same_tokens), detail))
        return checks
