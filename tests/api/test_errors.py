"""An error names the argument, what was expected and what came, and nothing is written."""

import functools
import operator

import ml_dtypes
import numpy as np
import pytest

import sparsemla
from sparsemla import Batch, Keys, PagedCache, masks, sample, top_k

X = np.zeros((2, 5), np.float32)
Q = np.zeros((1, 2, 512), np.float16)
DATA = np.zeros((1, 4, 512), np.float16)
CACHE = PagedCache(DATA, "fp16", np.int32([[0]]))
BATCH = Batch(np.int32([0, 1]), np.int32([0]))
SLOTS = np.int32([0])


def attend(q=Q, keys=CACHE, batch=BATCH, scale=1.0, **options):
    return sparsemla.attention(q, keys, batch, scale=scale, **options)


def gather(data, format="fp16"):
    return sparsemla.gather(PagedCache(data, format), SLOTS)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def repeated(array):
    return np.lib.stride_tricks.as_strided(array, strides=(0, array.itemsize))


TYPE_ERRORS = {
    "top_k: x is of type list, but must be a PyTorch tensor, a NumPy array or a JAX array": lambda: top_k([1.0], 1),
    "top_k: x is None, but must be": lambda: top_k(None, 1),
    "top_k: x has type float64, but must be float32, bfloat16": lambda: top_k(np.zeros(3), 1),
    "top_k: x has type >f4": lambda: top_k(X.astype(">f4"), 1),
    "top_k: x has type object": lambda: top_k(X.astype(object), 1),
    "top_k: x must be a dense tensor with storage: it is a masked array": lambda: top_k(np.ma.masked_less(X, 1), 1),
    "top_k: k is of type float, but must be an integer": lambda: top_k(X, 1.0),
    "top_k: row_k has type int16, but must be int32, int64 or uint32": lambda: top_k(X, 1, row_k=np.int16([1, 1])),
    "top_k: out is of type ndarray, but must be a tuple": lambda: top_k(X, 5, out=X),
    "top_k: backend is None, but must be a string": lambda: top_k(X, 1, backend=None),
    "top_k: workspace has type float32, but must be uint8": lambda: top_k(X, 1, workspace=X),
    "sample: top_p is of type str, but must be a number or a tensor": lambda: sample(X, top_p="1"),
    "sample: seed has type float32, but must be int64": lambda: sample(X, seed=X[:, 0]),
    "sample: min_p has type int32, but must be float32": lambda: sample(X, min_p=np.int32([0, 0])),
    "attention: q has type": lambda: attend(Q.astype(np.float32)),
    "attention: q.q_rope is None": lambda: attend((Q, None)),
    "attention: keys is of type ndarray, but must be a Keys or a PagedCache": lambda: attend(keys=DATA),
    "attention: keys.cache is None, but must be a PagedCache": lambda: attend(keys=Keys(None)),
    "attention: batch is of type tuple, but must be a Batch": lambda: attend(batch=()),
    "attention: batch.row_offsets is of type list": lambda: attend(batch=Batch([0, 1], SLOTS)),
    "attention: scale is of type ndarray, but must be a number": lambda: attend(scale=np.array(1.0)),
    "attention: mask is of type str, but must be built from sparsemla.masks": lambda: attend(mask="causal"),
    "attention: mask is of type sparsemla.masks.Mask": lambda: attend(mask=masks.Mask()),
    "attention: mask.w is of type float": lambda: attend(mask=masks.Full() & masks.Chunked(2.5)),
    "gather: cache.data has type float8_e5m2": lambda: gather(DATA.astype(ml_dtypes.float8_e5m2), "fp8"),
    "unsupported operand": lambda: masks.Causal() & X.size,
    "workspace_size: op is 'top_k'": lambda: sparsemla.workspace_size("top_k", X, 1),
    "which is no operation": lambda: sparsemla.workspace_size(dict),
}

VALUE_ERRORS = {
    "top_k: k is -1, but must be at least 0": lambda: top_k(X, -1),
    "top_k: k is 4294967297, but must be at most 16777216": lambda: top_k(X, 2**32 + 1),
    "top_k: order is 'up', but must be one of 'value', 'index'": lambda: top_k(X, 1, order="up"),
    "top_k: backend is 'gpu', but must be one of 'auto'": lambda: top_k(X, 1, backend="gpu"),
    "sm90 back end takes tensors on a CUDA device": lambda: top_k(X, 1, backend="sm90"),
    "top_k: x has shape []": lambda: top_k(np.zeros((), np.float32), 1),
    "top_k: out has 1 entries, but the call returns 2": lambda: top_k(X, 5, out=(X,)),
    "top_k: out.values is read-only": lambda: top_k(X, 5, out=(read_only(X), None)),
    "top_k: out.values has a stride of 0": lambda: top_k(X, 5, out=(repeated(X), None)),
    "top_k: workspace has gaps": lambda: top_k(X, 1, workspace=np.zeros(4096, np.uint8)[::2]),
    "sample: seed is 18446744073709551616, but must be a 64-bit integer": lambda: sample(X, seed=2**64),
    "sample: rule is 'both', but must be one of": lambda: sample(X, rule="both"),
    "attention: q has shape [512]": lambda: attend(Q[0, 0]),
    "attention: q has 3 entries": lambda: attend((Q, Q, Q)),
    "attention: splits is 0, but must be at least 1": lambda: attend(splits=0),
    "attention: workspace has 0 bytes": lambda: attend(workspace=np.zeros(0, np.uint8)),
    "mask has more than 8 parts": lambda: attend(mask=functools.reduce(operator.and_, [masks.Full()] * 100)),
    "gather: cache.format is 'fp4'": lambda: gather(DATA, "fp4"),
    "gather: cache.data": lambda: gather(np.repeat(DATA, 2, axis=-1)[..., ::2]),
    "append: cache.data is read-only": lambda: sparsemla.append(
        PagedCache(read_only(DATA), "fp16"), Q[0, :1], slots=SLOTS
    ),
    "set_cpu_threads: threads is -1": lambda: sparsemla.set_cpu_threads(-1),
}


@pytest.mark.parametrize("message", TYPE_ERRORS | VALUE_ERRORS)
def test_the_error_names_its_cause(message):
    with pytest.raises(TypeError if message in TYPE_ERRORS else ValueError) as error:
        (TYPE_ERRORS | VALUE_ERRORS)[message]()
    assert message in str(error.value)


def test_a_failed_call_writes_nothing(strided):
    values = strided.put(np.full((2, 4), 7, np.float32))
    with pytest.raises(ValueError, match="indices"):
        top_k(strided.put(X), 2, out=(values[:, ::2], strided.put(np.zeros((2, 3), np.int32))))
    assert (strided.get(values) == 7).all()


def test_frameworks_do_not_mix(torch):
    with pytest.raises(TypeError, match="row_k is a NumPy array, but x is a PyTorch tensor"):
        top_k(torch.zeros(1, 3), 1, row_k=SLOTS)


def test_tensors_without_dense_memory(torch):
    with pytest.raises((TypeError, ValueError), match=r"top_k: x .* on meta"):
        top_k(torch.zeros(3, device="meta"), 1)
    with pytest.raises(TypeError, match="x must be a dense tensor"):
        top_k(torch.zeros(3).to_sparse(), 1)


def test_a_tensor_of_another_framework():
    array_class = type("ndarray", (), {"__module__": "cupy", "__dlpack__": X.__dlpack__})
    with pytest.raises(TypeError, match=r"x is of type cupy\.ndarray, but must be a PyTorch tensor, a NumPy"):
        top_k(array_class(), 1)


@pytest.mark.parametrize(("name", "array"), [("row_k", np.int32([1, 1])), ("workspace", np.zeros(4096, np.uint8))])
def test_devices_do_not_mix(cuda, name, array):
    with pytest.raises(ValueError, match=f"{name} is on (the )?cpu, but x is on cuda:0"):
        top_k(cuda.put(X), 1, **{name: cuda.torch.from_numpy(array)})
