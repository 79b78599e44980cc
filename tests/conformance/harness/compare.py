"""How each operation's results are held against the oracle. Every tolerance is here."""

import math
from dataclasses import replace

import numpy as np

import oracle
from oracle.attention import as_keys
from oracle.caches import destinations, joined
from oracle.indexer import CANDIDATE_RULES, candidates, select_from_scores
from oracle.norm_rope import with_sizes
from oracle.numbers import (
    E2M1_VALUES,
    E4M3_VALUES,
    e2m1_scales,
    encode_e2m1,
    encode_e4m3,
    group_scales,
    unpack_pairs,
    walsh_hadamard,
)
from oracle.pools import completed_pools
from oracle.sampling import follow_paths, sample_draws, verify_draws

from .call import Call
from .report import Mismatch, assert_equal, describe, fail, spans

# Relative L2 error per token, or absolute error for lse.
SCORE_BOUND = 5e-4
OUT_BOUND, LSE_BOUND = 4e-3, 1e-3
OUT_BOUND_ROUNDED_SCALES, LSE_BOUND_ROUNDED_SCALES = 1e-2, 2e-2
# For every input, relative to the norms of the query and the key. docs/guarantees.md has the formulas.
LOGIT_NORM_BOUND, OUT_NORM_BOUND = 6e-5, 1e-2
SCORE_NORM_BOUND, HOPPER_SCORE_NORM_BOUND = 2e-5, 2e-2
# Below this many candidates, a score's error is relative to the sum with absolute weights.
FEW_CANDIDATES = 32
# A sampler's boundary may move by this fraction of the probability mass.
SAMPLING_SLACK = 1e-5
# The error of a logprob, absolute and relative to its size.
LOGPROB_BOUND, LOGPROB_RELATIVE_BOUND = 1e-5, 1e-6
# A pooled key is summed in f32, so a rare value may land on the neighbouring e4m3 number.
POOLED_MISMATCHES = 2e-3
# Of a pool's f32 mean, relative to the mean of its keys' magnitudes.
POOLED_BOUND = 4e-6
# Of the f32 result of a norm and a rotation, relative to the same sums with every term's magnitude.
NORM_ROPE_BOUND = 2e-6

CACHE_AXES = ("pages", "nominal rows", "bytes")


def _norms(x):
    return np.sqrt(np.square(x).sum(axis=tuple(range(1, x.ndim))))


def assert_rows_close(name, got, want, bound, axes, basis=None):
    """Relative L2 error of each row. What is not finite must match exactly."""
    got, is_finite = got.astype(np.float64), np.isfinite(want)
    assert_equal(name, np.where(is_finite, 0, got), np.where(is_finite, 0, want), axes)
    error = np.where(is_finite, got, 0) - np.where(is_finite, want, 0)
    basis = _norms(np.where(is_finite, want, 0)) if basis is None else basis
    is_bad = ~(_norms(error) <= bound * basis)
    if not is_bad.any():
        return
    with np.errstate(all="ignore"):
        relative = (_norms(error) / basis)[is_bad]
        compared = is_finite[is_bad]
        gain = (got * want)[is_bad].sum(where=compared) / np.square(want[is_bad]).sum(where=compared)
        # Point at the elements that stand out, or else at the worst of each bad row.
        flat = np.abs(error).reshape(len(error), -1)
        typical = basis / np.sqrt(is_finite.reshape(flat.shape).sum(axis=1))
        limit = np.fmin(8 * bound * typical, flat.max(axis=1) / 2)
    wrong = (~(flat <= limit[:, None]) & is_bad[:, None]).reshape(error.shape)
    fail(
        f"{name}: relative error above {bound} in rows {spans(np.flatnonzero(is_bad))}: "
        f"{np.array2string(relative[:8], precision=4)}; got is about {gain:.4f} x expected\n"
        + describe(name, got, want, wrong, axes)
    )


def _statistic_problem(name, got, want, bound):
    with np.errstate(invalid="ignore"):
        wrong = ~np.isclose(got, want, rtol=0, atol=bound, equal_nan=True)
    return describe(name, got, want, wrong, ("rows", "heads")) if wrong.any() else None


def assert_attention_close(got, want, out_bound=OUT_BOUND, lse_bound=LSE_BOUND):
    """A right lse beside a wrong `out` points at the value product, so both are reported."""
    statistics = zip(("lse", "largest logit"), got[1:], want[1:], strict=False)
    problems = [_statistic_problem(*statistic, lse_bound) for statistic in statistics]
    problems = [problem for problem in problems if problem]
    try:
        assert_rows_close("out", got[0], want[0], out_bound, ("rows", "heads", "channels"))
    except Mismatch as failure:
        fail("\n".join([str(failure), *(problems or ["lse is right"])]))
    if problems:
        fail("\n".join([*problems, "out is right"]))


def assert_attention_within_norms(got, q, keys, scale):
    """For tokens that all see every one of `keys`."""
    q, values = q.astype(np.float64), keys[:, :512]
    logits = scale * q @ keys.T
    lse = np.logaddexp.reduce(logits, axis=-1)
    shares = np.exp(logits - lse[..., None])
    delta = LOGIT_NORM_BOUND * abs(scale) * np.linalg.norm(q, axis=-1) * max(_norms(keys).max(), 2.0**-60)
    bound = (OUT_NORM_BOUND + np.expm1(2 * np.minimum(delta, 100))) * (shares @ _norms(values))
    bound += len(keys) * 2.0**-27 * _norms(values).max() + 2.0**-80
    out = got[0].astype(np.float64)
    assert (np.abs(got[1] - lse) <= LSE_BOUND + delta).all()
    assert np.isfinite(out).all() and (np.linalg.norm(out - shares @ values, axis=-1) <= bound).all()


def assert_scores_within_norms(backend, call, scores):
    """For a call of one request."""
    want, cache = call.expected(), call["cache"]
    query_norms = (np.abs(call["weights"]) * np.linalg.norm(call["q"].astype(np.float64), axis=-1)).sum(axis=1)
    norms = query_norms[:, None] * _norms(cache.read(cache.slots_of(0, np.arange(cache.capacity))))
    bound, is_candidate = HOPPER_SCORE_NORM_BOUND if backend == "sm90" else SCORE_NORM_BOUND, want > -np.inf
    assert_equal("candidates", scores > -np.inf, is_candidate)
    assert (np.abs(scores[is_candidate] - want[is_candidate]) / norms[is_candidate]).max() <= bound


def _may_round_scales(lib, call):
    """Hopper's kernel for 64 query rows rounds f32 scales to f16. Tokens with dense keys can share those rows."""
    keys = [as_keys(keys) for keys in (call["keys"], call.get("extra")) if keys]
    q = call["q"][0] if isinstance(call["q"], tuple) else call["q"]
    if lib.backend != "sm90" or (q.shape[1] <= 32 and keys[0].indices is not None) or q.shape[0] * q.shape[1] <= 32:
        return False
    scales = [own.cache.planes()["scales"].view(np.float32) for own in keys if "scales" in own.cache.planes()]
    return not all(np.isin(np.abs(np.frexp(x[np.isfinite(x)])[0]), (0, 0.5)).all() for x in scales)


def _attention(lib, call, *got, rows=None):
    bounds = (OUT_BOUND_ROUNDED_SCALES, LSE_BOUND_ROUNDED_SCALES) if _may_round_scales(lib, call) else ()
    if rows is not None:
        got = [result[rows] for result in got]
    assert_attention_close(got, call.expected(rows=rows), *bounds)


def _merge_attention(lib, call, *got):
    assert_attention_close(got, call.expected())


def rows_alone(call, rows):
    """A causal indexer call cut down to `rows`, each as a request of its own."""
    assert call.get("causal", True) and not call.get("mask")
    by_row = call["batch"].tokens_by_row()
    tokens = [by_row[row] for row in rows]
    positions = np.int32([token.position for token in tokens])
    changes = {"batch": oracle.Batch(np.arange(len(rows) + 1, dtype=np.int32), positions)}
    for name, value in call.only("q", "weights", "starts", "ends").items():
        changes[name] = value[rows]
    for name, cache in call.only("cache", "slots_in").items():
        table = cache.page_table[[token.request for token in tokens]]
        changes[name] = replace(cache, page_table=table)
    return call.but(**changes)


def _without_signs(call):
    """The scores with the magnitude of each head's term."""
    call = call if call["weights"] is None else call.but(weights=np.abs(call["weights"]))
    if call.get("relu", True):
        return call.expected()
    return sum(call.but(q=q, relu=True).expected() for q in (call["q"], -call["q"]))


def _index_scores(lib, call, scores, rows=None):
    if rows is not None:
        call, scores = rows_alone(call, rows), scores[rows]

    def by_group(array):
        return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])

    scores, want = by_group(scores), by_group(call.expected())
    basis = _norms(np.where(np.isfinite(want), want, 0))
    has_few = np.isfinite(want).sum(axis=1) < FEW_CANDIDATES
    if has_few.any():
        unsigned = by_group(_without_signs(call))
        basis[has_few] = _norms(np.where(np.isfinite(unsigned), unsigned, 0))[has_few]
    assert_rows_close("scores", scores, want, SCORE_BOUND, ("rows", "columns"), basis)


def _assert_same_indices(got, want):
    """Says whether the set is wrong or only its order."""
    try:
        assert_equal("indices", got, want)
    except Mismatch as failure:
        at = tuple(np.argwhere(got != want)[0][:-1].tolist())
        missing, extra = np.setdiff1d(want[at], got[at]), np.setdiff1d(got[at], want[at])
        fail(
            f"{failure}\n  row {list(at)} lacks {len(missing)}: [{spans(missing)}], "
            f"and has {len(extra)} others: [{spans(extra)}]"
        )


def _assert_same_selection(got, want):
    _assert_same_indices(got[0], want[0])
    for name, a, b in zip(("lengths", "scores"), got[1:], want[1:], strict=False):
        assert_equal(name, a, b)


def scores_call(select_call):
    return Call("index_scores", **select_call.only("q", "weights", "cache", "batch", "relu", *CANDIDATE_RULES))


def _select(lib, call, *got, rows=None):
    """Exact, given the same back end's scores, which are themselves checked."""
    if rows is not None and call.get("mask"):  # A draft cannot stand alone.
        _assert_same_selection(*([result[rows] for result in results] for results in (got, lib.check(call))))
        return
    if rows is not None:
        call, got = rows_alone(call, rows), [result[rows] for result in got]
    (scores,) = lib.check(scores_call(call))
    options = call.only("batch", "k", "kpool", "expand", "always_select_tail", "slots_in")
    is_candidate = candidates(len(scores), **call.only("cache", "batch", *CANDIDATE_RULES))
    want = select_from_scores(scores, is_candidate, **options, **call.only("block", "first", "last", "entry_k"))
    if call.get("entry_k") is not None:
        _assert_same_selection(got[len(got) // 2 :], want[3:])
        got = got[: len(got) // 2]
    _assert_same_selection(got, want[:3])


def _merge_top_k(lib, call, *got):
    _assert_same_selection(got, call.expected())


def _top_k(lib, call, values, indices, rows=None):
    if rows is not None:
        call = call.but(**{k: v[rows] for k, v in call.only("x", "row_k", "starts", "ends").items()})
        values, indices = values[rows], indices[rows]
    want_values, want_indices = call.expected()
    _assert_same_indices(indices, want_indices)
    assert_equal("values", values, want_values)


def _assert_logprobs(logprobs, at, draw, token):
    """A filter's cut may move as it may for the token. The values then lie between those of the two ends."""
    chosen, rank, top_values, top_tokens = (result[at] for result in logprobs)
    ends = [draw.logprobs(token, slack) for slack in (-SAMPLING_SLACK, SAMPLING_SLACK)]
    got, want = np.append(chosen, top_values), np.float64([np.append(end[0], end[2]) for end in ends])
    margin = LOGPROB_BOUND + LOGPROB_RELATIVE_BOUND * np.abs(np.nan_to_num(want, neginf=0))
    is_close = ((want - margin).min(axis=0) <= got) & (got <= (want + margin).max(axis=0))
    same_tokens = np.array_equal(top_tokens, np.where(top_values > -np.inf, ends[1][3], -1))
    if not (is_close.all() and same_tokens and rank == ends[1][1]):
        fail(f"row {at}, token {token}: got the logprobs {(chosen, rank, top_values, top_tokens)}, expected {ends[1]}")


def _verify(lib, call, tokens, lengths, rows, valid, *logprobs):
    """Where the oracle allows several tokens, its path goes on with the library's."""

    def token_of(draw, place):
        possible = draw.tokens(SAMPLING_SLACK)
        return tokens[place] if tokens[place] in possible else next(iter(possible), None)

    requests = verify_draws(**call.arguments)
    want = follow_paths(requests, len(tokens), token_of)
    got = {"tokens": tokens, "lengths": lengths, "rows": rows, "valid": valid.view(np.uint8)}
    for (name, result), expected in zip(got.items(), want, strict=True):
        assert_equal(name, result, expected.astype(result.dtype), ("entries",))
    draws = {row: draw for request in requests for row, draw in request.items()}
    for place in np.flatnonzero(rows >= 0) if logprobs else ():
        _assert_logprobs(logprobs, rows[place], draws[rows[place]], tokens[place])


def _sample(lib, call, tokens, valid, *logprobs, rows=None):
    draws = sample_draws(**call.arguments, rows=rows)
    acceptable = {at: draw.tokens(SAMPLING_SLACK) for at, draw in draws.items()}
    problems = []
    for at, allowed in acceptable.items():
        flag = valid.view(np.uint8)[at]
        if flag != (len(allowed) > 0) or tokens[at] not in (allowed if len(allowed) else [0]):
            row = call["logits"][at].astype(np.float64)
            shown = [
                f"{t} ({(row > row[t]).sum()} larger logits)" if 0 <= t < len(row) else f"{t}"
                for t in (tokens[at], *allowed[:3])
            ]
            problems.append(f"  row {list(at)}: got {shown[0]}, valid {flag}; expected {shown[1:]}")
    if problems:
        fail("\n".join([f"{len(problems)} of {len(acceptable)} tokens are wrong", *problems[:8]]))
    for at in draws if logprobs else ():
        _assert_logprobs(logprobs, at, draws[at], tokens[at])


def _assert_same_cache(got, want):
    if want.values is not None:
        for name, plane in got.planes().items():
            assert_equal(f"bytes of the {name}", plane, want.planes()[name], ("pages", "rows", "key heads", "bytes"))
        return
    assert_equal("cache bytes", got.data.view(np.uint8), want.data.view(np.uint8), CACHE_AXES)
    if want.scales is not None:
        assert_equal("cache scales", got.scales, want.scales, ("pages", "rows"))


def _is_prepared(call):
    return call.get("norm") or call.get("rotation")


def _f32_bounds(call, x, sizes=None):
    """The least and the greatest f32 values that a call with a norm or a rotation may go on to encode."""
    values, sizes = with_sizes(x, **call.only("batch", "norm", "rotation"), sizes=sizes)
    if call.get("hadamard"):
        matrix = walsh_hadamard(np.eye(x.shape[-1], dtype=np.float32)).astype(np.float64)
        values, sizes = values @ matrix, sizes @ np.abs(matrix)
    slack = NORM_ROPE_BOUND * np.where(np.isfinite(sizes), sizes, 0)
    return (values - slack).astype(np.float32), (values + slack).astype(np.float32)


def _assert_between(name, got, low, high):
    got, low, high = (array.astype(np.float64) for array in (got, low, high))
    wrong = ~(((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(low)))
    if wrong.any():
        fail(describe(name, got, (low + high) / 2, wrong, ("rows",)))


def _scale_bounds(low, high, groups, rule, scales_of=group_scales):
    low, high = (bound.reshape(*bound.shape[:-1], groups, bound.shape[-1] // groups) for bound in (low, high))
    return scales_of(np.clip(0, low, high), rule), scales_of(np.maximum(-low, high), rule)


def _assert_codes_between(codes, scales, low, high, table=E4M3_VALUES, encode=encode_e4m3):
    """The codes are exactly those of some values within the bounds, under the scales that came with them."""
    scales = np.repeat(scales, codes.shape[-1] // scales.shape[-1], axis=-1)
    _assert_between("codes", table[codes], *(table[encode(bound, scales)] for bound in (low, high)))


def _assert_entries_between(call, cache, want, slots, low, high):
    """`cache` is `want`, except that the valid ones of `slots` may encode any values within the bounds."""
    low, high, slots = low[slots >= 0], high[slots >= 0], slots[slots >= 0]
    parts = cache.read_parts(slots)
    if "codes" in parts:
        scales, own = cache.scales_in(parts).astype(np.float32), np.s_[:, : parts["codes"].shape[1]]
        if cache.format != "fp8":
            bounds = _scale_bounds(low[own], high[own], scales.shape[1], call.get("scale_rule", "pow2"))
            _assert_between("scales", scales, *bounds)
        _assert_codes_between(parts["codes"], scales, low[own], high[own])
    if "pairs" in parts:
        scales, scale_type = cache.scales_in(parts).astype(np.float32), "e4m3" if "e4m3" in parts else "e8m0"
        _assert_between("scales", scales, *_scale_bounds(low, high, scales.shape[1], scale_type, e2m1_scales))
        _assert_codes_between(unpack_pairs(parts["pairs"]), scales, low, high, E2M1_VALUES, encode_e2m1)
    if "plain" in parts:
        plain = (each["plain"].view(cache.plain_type) for each in (parts, cache.encode(low), cache.encode(high)))
        _assert_between("plain channels", *plain)
    want.write_parts(slots, parts)
    _assert_same_cache(cache, want)


def _append(lib, call, cache):
    if not _is_prepared(call):
        _assert_same_cache(cache, call.expected())
        return
    rows = joined(call["rows"])
    slots = destinations(cache, len(rows), **call.only("batch", "slots"))
    _assert_entries_between(call, cache, call.expected(), slots, *_f32_bounds(call, rows))


def _copy_entries(lib, call, cache):
    _assert_same_cache(cache, call.expected())


def _append_by_heads(lib, call, cache):
    """Each head's keys, and its values, are held to what a cache of their own would be."""
    if cache.values is None:
        _append(lib, call, cache)
        return
    calls = call, call.but(norm=None, rotation=None)
    for head in range(cache.key_heads):
        parts = zip(calls, call["cache"].head(head), call["rows"], cache.head(head), strict=True)
        for own, before, rows, after in parts:
            _append(lib, own.but(cache=before, rows=rows[:, head]), after)


def _norm_rope(lib, call, out, rows=slice(None)):
    with np.errstate(over="ignore"):
        _assert_between("out", out[rows], *(bound[rows].astype(out.dtype) for bound in _f32_bounds(call, call["x"])))


def _pooled_bounds(call):
    """(slots, least, greatest) of the f32 rows that `append_pooled` may go on to encode."""
    names = ("cache", "keys", "gates", "ape", "tail", "batch", "tail_slots", "kpool", "overlap", "rotation")
    slots, means, sizes, rotation = completed_pools(**call.only(*names))
    low, high = (
        (means + side * POOLED_BOUND * sizes).astype(np.float32).astype(call["keys"].dtype).astype(np.float64)
        for side in (-1, 1)
    )
    if not _is_prepared(call):
        return slots, low.astype(np.float32), high.astype(np.float32)
    # A mean that may round either way moves its own channel, and through the norm's factor all the others.
    middle, doubt = (low + high) / 2, (high - low) / 2
    doubt += np.abs(middle) * (2 * _norms(doubt) / _norms(middle))[:, None]
    return slots, *_f32_bounds(call.but(rotation=rotation), middle, np.abs(middle) + doubt / NORM_ROPE_BOUND)


def _append_pooled(lib, call, cache, tail):
    want, want_tail = call.expected()
    assert_equal("tail", tail, want_tail, ("slots", "planes", "ring", "channels"))
    if _is_prepared(call) or cache.format != "index_fp8":
        _assert_entries_between(call, cache, want, *_pooled_bounds(call))
        return
    slots = np.arange(cache.slot_count)
    before, after = call["cache"].read_parts(slots), want.read_parts(slots)
    written = slots[(before["codes"] != after["codes"]).any(axis=1)]

    got_keys, want_keys = cache.read(written), want.read(written)
    differs = ~np.isclose(got_keys, want_keys, rtol=1e-5, atol=0)
    one_step = np.abs(want_keys) / 7 + np.abs(want_keys).max(axis=1, keepdims=True) / 2**8
    is_far = ~(np.abs(got_keys - want_keys) <= one_step)
    if is_far.any() or differs.sum() > np.ceil(POOLED_MISMATCHES * differs.size):
        axes = (f"written entries, of slots {spans(written)}", "channels")
        fail(describe("pooled keys", got_keys, want_keys, differs, axes))
    want.write_parts(written, cache.read_parts(written))
    _assert_same_cache(cache, want)


def _gather(lib, call, rows, values=None):
    if values is not None:
        for name, got, want in zip(("keys", "values"), (rows, values), call.expected(), strict=True):
            assert_equal(name, got, want.astype(np.float32), ("rows", "key heads", "channels"))
        return
    assert_equal("rows", rows, call.expected().astype(np.float32), ("rows", "channels"))


def _expand_pools(lib, call, indices, rows=slice(None)):
    assert_equal("indices", indices[rows], call.expected()[rows])


def _prepared_queries(call, q, weights, rows):
    """The scales come back only as factors of the weights, so the codes may follow from any that are within bounds."""
    low, high = (bound[rows] for bound in _f32_bounds(call, call["q"]))
    scales = _scale_bounds(low, high, 1, call.get("scale_rule", "pow2"))
    factor = np.float32(call.get("weight_scale", 1))
    products = [call["weights"][rows].astype(np.float32) * scale[..., 0] * factor for scale in scales]
    _assert_between("weights", weights, np.minimum(*products), np.maximum(*products))
    if call.get("scale_rule", "pow2") == "pow2":
        scales = [np.where((weights == products[0])[..., None], *scales)]
    codes = [E4M3_VALUES[encode_e4m3(bound, scale)] for bound in (low, high) for scale in scales]
    _assert_between("codes", q, np.min(codes, axis=0), np.max(codes, axis=0))


def _quantize_index_queries(lib, call, q, weights, rows=slice(None)):
    q, weights = q[rows], weights[rows]
    if _is_prepared(call):
        _prepared_queries(call, q, weights, rows)
        return
    want_q, want_weights = (result[rows] for result in call.expected())
    assert_equal("weights", weights, want_weights, ("rows", "heads"))
    assert_equal("q bytes", q.view(np.uint8), want_q.view(np.uint8), ("rows", "heads", "channels"))


COMPARISONS = {
    "append": _append_by_heads,
    "append_pooled": _append_pooled,
    "attention": _attention,
    "copy_entries": _copy_entries,
    "expand_pools": _expand_pools,
    "gather": _gather,
    "index_scores": _index_scores,
    "merge_attention": _merge_attention,
    "merge_top_k": _merge_top_k,
    "norm_rope": _norm_rope,
    "quantize_index_queries": _quantize_index_queries,
    "sample": _sample,
    "select": _select,
    "top_k": _top_k,
    "verify": _verify,
}
