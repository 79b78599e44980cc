"""Layer files of format version 1. Users keep such files, so nothing here may change to suit the library."""

import json
import struct

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

# What each name means: width, softmax scale, cache format, top-k, and how its keys are chosen.
VERSION_1_MODELS = {
    "deepseek-v3": (576, 0.135234, "bf16", None, "dense"),
    "kimi-k2": (576, 0.130861, "bf16", None, "dense"),
    "deepseek-v3.2": (576, 0.135234, "deepseek_v32", 2048, "tokens"),
    "glm-5": (576, 1 / 16, "deepseek_v32", 2048, "tokens"),
    "glm-5.3-flash": (512, 1 / 16, "glm5_nope", 512, "pools"),
    "deepseek-v4-flash": (512, 512**-0.5, "deepseek_v4", 512, "entries"),
    "deepseek-v4-pro": (512, 512**-0.5, "deepseek_v4", 1024, "entries"),
}
HEADS, INDEX_HEADS, POOL, WINDOW = 3, 4, 4, 128

_TYPE_NAMES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
_TYPE_NAMES |= {"int64": "I64", "int32": "I32"}


def write(path, tensors, **metadata):
    """Write a safetensors file byte by byte."""
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": _TYPE_NAMES[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def random_tensors(rng, model="deepseek-v3.2", tokens=203, queries=6):
    """Tensors that every type and cache format holds exactly."""
    width, _, _, _, kind = VERSION_1_MODELS[model]

    def exact(*shape):
        return np.round(rng.standard_normal(shape) * 2).clip(-7, 7).astype(np.float32) / 2

    tensors = {"q": exact(queries, HEADS, width), "kv": exact(tokens, width)}
    if kind != "dense":
        tensors["index_q"] = exact(queries, INDEX_HEADS, 128)
        tensors["index_weights"] = rng.standard_normal((queries, INDEX_HEADS)).astype(bfloat16).astype(np.float32)
        tensors["index_keys"] = exact(tokens // POOL if kind == "entries" else tokens, 128)
    if kind == "pools":
        # Each channel of a pool takes one token's value: the first of `index_ape`'s, unless a gate overrules it.
        tensors["index_ape"] = 64 * rng.permuted(np.tile(np.arange(POOL, dtype=np.float32)[:, None], 128), axis=0)
        tensors["index_gates"] = 512 * rng.integers(2, size=(tokens, 128)).astype(np.float32)
    if kind == "entries":
        tensors |= {"compressed_kv": exact(tokens // POOL, width), "sinks": 4 + exact(HEADS)}
    assert (tensors["kv"].astype(float8_e4m3fn) == tensors["kv"]).all()
    return tensors


def _index_keys(tensors, kind):
    if kind != "pools":
        return tensors["index_keys"]
    complete = len(tensors["kv"]) // POOL * POOL
    keys, gates = (tensors[name][:complete].reshape(-1, POOL, 128) for name in ("index_keys", "index_gates"))
    return np.take_along_axis(keys, (gates + tensors["index_ape"]).argmax(axis=1)[:, None], axis=1)[:, 0]


def _visible_tokens(tensors, row):
    return len(tensors["kv"]) - len(tensors["q"]) + row + 1


def expected_selection(tensors, model, top_k, row):
    kind, visible = VERSION_1_MODELS[model][-1], _visible_tokens(tensors, row)
    if kind == "dense":
        return np.arange(visible)
    keys = _index_keys(tensors, kind)[: visible if kind == "tokens" else visible // POOL]
    scores = tensors["index_weights"][row].astype(np.float64) @ np.maximum(tensors["index_q"][row] @ keys.T, 0)
    chosen = np.sort(np.argsort(-scores, kind="stable")[:top_k])
    if kind == "pools":
        return np.r_[(chosen[:, None] * POOL + np.arange(POOL)).ravel(), visible // POOL * POOL : visible]
    return chosen


def expected_attention(tensors, model, chosen, row):
    """Return one row's `out` and `lse` in float64."""
    _, scale, _, _, kind = VERSION_1_MODELS[model]
    if kind == "entries":
        keys = np.r_[tensors["kv"][: _visible_tokens(tensors, row)][-WINDOW:], tensors["compressed_kv"][chosen]]
    else:
        keys = tensors["kv"][chosen]
    weights = np.exp(scale * tensors["q"][row].astype(np.float64) @ keys.T)
    total = weights.sum(axis=1)
    return weights @ keys[:, :512] / (total + np.exp(tensors.get("sinks", -np.inf)))[:, None], np.log(total)
