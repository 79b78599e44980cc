"""A call of one operation, with NumPy arrays and the oracle's types as arguments."""

import copy
from dataclasses import fields, is_dataclass, replace

import numpy as np

import oracle
from oracle.attention import as_keys

# These may change how a result is computed, or which are returned, but never a value.
NOT_FOR_THE_ORACLE = ("splits", "batch_invariant", "return_max_logits", "return_scores", "disjoint")


class Call:
    def __init__(self, op, **arguments):
        self.op, self.arguments = op, arguments

    def __getitem__(self, name):
        return self.arguments[name]

    def get(self, name, default=None):
        return self.arguments.get(name, default)

    def but(self, **changes):
        return Call(self.op, **(self.arguments | changes))

    def only(self, *names):
        return {name: self[name] for name in names if name in self.arguments}

    def expected(self, **extra):
        arguments = {k: v for k, v in self.arguments.items() if k not in NOT_FOR_THE_ORACLE}
        if self.written():
            arguments = copy.deepcopy(arguments)
        return getattr(oracle, self.op)(**arguments, **extra)

    def written(self):
        """The arguments that the call updates in place."""
        names = {"append": ["cache"], "append_pooled": ["cache", "tail"], "copy_entries": ["cache"]}.get(self.op, [])
        return [self[name] for name in names]

    def empty_outputs(self):
        return [np.empty(shape, dtype) for shape, dtype in OUTPUTS[self.op](self)]

    def __repr__(self):
        listed = ", ".join(f"{name}={_summary(value)}" for name, value in self.arguments.items())
        return f"{self.op}({listed})"


def map_arrays(value, function):
    """`value`, with `function` applied to every array in it."""
    if isinstance(value, np.ndarray):
        return function(value)
    if isinstance(value, (tuple, list)):
        return type(value)(map_arrays(item, function) for item in value)
    if isinstance(value, dict):
        return {name: map_arrays(item, function) for name, item in value.items()}
    if is_dataclass(value):
        return replace(value, **map_arrays(members(value), function))
    return value


def arrays_in(value):
    arrays = []
    map_arrays(value, arrays.append)
    return arrays


def members(instance):
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _summary(value):
    if isinstance(value, np.ndarray):
        if value.ndim == 1 and value.size <= 12:
            return str(value.tolist())
        strides = "" if value.flags.c_contiguous else f" strides {value.strides}"
        return f"{value.dtype}{list(value.shape)}{strides}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_summary, value))})"
    if is_dataclass(value):
        given = (f"{k}={_summary(v)}" for k, v in members(value).items() if v is not None)
        return f"{type(value).__name__}({', '.join(given)})"
    return repr(value)


def _expanded_width(call, pools):
    size = call.get("kpool", 1)
    return pools * size + (size - 1 if call.get("always_select_tail") else 0)


def _attention_outputs(call):
    q = call["q"][0] if isinstance(call["q"], tuple) else call["q"]
    statistics = [(q.shape[:2], np.float32)] * (2 if call.get("return_max_logits") else 1)
    return [((*q.shape[:2], as_keys(call["keys"]).cache.value_width), q.dtype), *statistics]


def _gather_outputs(call):
    rows, cache = len(call["slots"]), call["cache"]
    if cache.values is None:
        return [((rows, cache.width), np.float32)]
    return [((rows, cache.key_heads, width), np.float32) for width in (cache.width, cache.value_width)]


def _selection_outputs(rows, width, k):
    return [((*rows, width), np.int32), (rows, np.int32), ((*rows, k), np.float32)]


def _indexer_rows(call):
    return (len(call["q"]), call["groups"]) if call.get("groups") else (len(call["q"]),)


def _select_outputs(call):
    outputs = []
    for k, block in ((call["k"], call.get("block", 1)), (call.get("entry_k"), 1)):
        if k is not None:
            width = _expanded_width(call, k) if call.get("expand", True) and block == 1 else k
            outputs += _selection_outputs(_indexer_rows(call), width, k)[: 3 if call.get("return_scores") else 2]
    return outputs


def _expansion_outputs(call):
    rows, pools = call["pool_ids"].shape
    return [((rows, _expanded_width(call, pools)), np.int32)]


def _logprobs_outputs(call):
    rows, top = call["logits"].shape[:-1], call.get("logprobs")
    return [] if top is None else [(shape, t) for shape in (rows, (*rows, top)) for t in (np.float32, np.int32)]


def _verify_outputs(call):
    rows, requests = call["drafts"].shape, (len(call["row_offsets"]) - 1,)
    return [(rows, np.int32), (requests, np.int32), (rows, np.int32), (requests, bool), *_logprobs_outputs(call)]


def tensors_of(results):
    """What an operation returns, as a list with a `Logprobs` spread out and without None."""
    if isinstance(results, tuple):
        return [tensor for result in results for tensor in tensors_of(result)]
    return [] if results is None else [results]


OUTPUTS = {
    "append": lambda c: [],
    "append_pooled": lambda c: [],
    "attention": _attention_outputs,
    "copy_entries": lambda c: [],
    "expand_pools": _expansion_outputs,
    "index_scores": lambda c: [((*_indexer_rows(c), c["cache"].capacity), np.float32)],
    "gather": _gather_outputs,
    "merge_attention": lambda c: [(c[name].shape[1:], c[name].dtype) for name in ("outs", "lses")],
    "merge_top_k": lambda c: _selection_outputs(c["scores"].shape[1:2], c["k"], c["k"]),
    "norm_rope": lambda c: [(c["x"].shape, c["x"].dtype)],
    "quantize_index_queries": lambda c: [
        (c["q"].shape, oracle.E4M3),
        (c["weights"].shape, np.float32),
    ],
    "sample": lambda c: [(c["logits"].shape[:-1], dtype) for dtype in (np.int32, bool)] + _logprobs_outputs(c),
    "select": _select_outputs,
    "top_k": lambda c: [((*c["x"].shape[:-1], c["k"]), t) for t in (c["x"].dtype, np.int32)],
    "verify": _verify_outputs,
}
