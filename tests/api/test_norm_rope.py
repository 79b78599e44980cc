"""Errors of norms, rotations and `copy_entries`, and `norm_rope` in place through each framework."""

import re
from dataclasses import replace

import numpy as np
import pytest

import sparsemla
from conformance.harness import assert_same_bits
from conformance.harness.prepared import copy_call, heads_call, key_call, latent_call, queries_call
from sparsemla import Norm, Rotation

from .kinds import NumpyArrays, TorchTensors


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def rms(*arguments, eps=1e-6, **options):
    return {"norm": Norm("rms", *arguments, eps=eps, **options)}


def rope(table, *arguments, **options):
    return {"rotation": Rotation(table, *arguments, interleaved=True, **options)}


@pytest.mark.parametrize(
    ("build", "changes", "message"),
    [
        (heads_call, {"rotation": None}, "norm or rotation is required"),
        (heads_call, {"batch": None}, "batch or rotation.positions is required"),
        (heads_call, {"x": zeros(21, 2, 68)}, "x has width 68, but needs a multiple of 8"),
        (heads_call, {"x": zeros(21, 4096)}, "x has width 4096, but the limit is 2048"),
        (heads_call, {"x": zeros(64)}, "x has shape [64], but must have shape [rows, heads, width]"),
        (heads_call, {"out": zeros(21, 5, 64)}, "out has type float32, but must be bfloat16"),
        (heads_call, {"norm": "rms"}, "norm is of type str, but must be a Norm"),
        (heads_call, {"norm": Norm("group", eps=1)}, "norm.kind is 'group', but must be one of 'rms', 'layer'"),
        (heads_call, rms(eps=0), "norm.eps is 0, but must be positive and finite"),
        (heads_call, rms(start=64), "from 64 up to 64, but needs at least one"),
        (heads_call, rms(end=72), "from 0 up to 72, but a row has 64"),
        (heads_call, rms(start=4), "from 4 up to 64, but both must be multiples of 8"),
        (heads_call, rms(unit_offset=True), "norm.unit_offset is set, but norm has no weight"),
        (
            latent_call,
            rms(zeros(512)),
            "norm.weight has 512 channels, but the range from norm.start to norm.end has 576",
        ),
        (heads_call, rope(zeros(9, 64, dtype=np.float16)), "rotation.table has type float16, but must be float32"),
        (heads_call, rope(zeros(9, 24)), "rotation.table has 24 columns, but needs a multiple of 16"),
        (heads_call, rope(zeros(9, 128)), "rotation.table has 128 columns, but a row has only 64 channels"),
        (heads_call, rope(zeros(9, 64), zeros(3, dtype=np.int64)), "rotation.positions has 3 rows, but x has 21"),
        (heads_call, rope(zeros(9, 64), channels="all"), "rotation.channels is 'all'"),
        (latent_call, {"rows": (zeros(21, 512),)}, "rows has 1 entries, but must be a tensor or (latent, rope)"),
        (latent_call, {"rows": (zeros(21, 512), zeros(21, 32))}, "rows.rope has width 32"),
        (latent_call, {"rows": (zeros(21, 512), zeros(21, 64, dtype=np.float16))}, "rows.rope has type float16"),
        (key_call, {"rows": (zeros(21, 64), zeros(21, 64))}, "have no separate rotary part"),
        (queries_call, {"weight_scale": np.inf}, "weight_scale is inf, but must be finite"),
        (copy_call, {"sources": zeros(3, dtype=np.int32)}, "destinations has 40 rows, but sources has 3"),
        (
            copy_call,
            dict.fromkeys(["sources", "destinations"], zeros(500_000, dtype=np.int32)),
            "500000 entries of 656 bytes, but without disjoint the limit is 256 MiB",
        ),
    ],
)
def test_errors(rng, build, changes, message):
    call = build(rng)
    with pytest.raises((TypeError, ValueError), match=f"^{call.op}: .*{re.escape(message)}"):
        getattr(sparsemla, call.op)(**(NumpyArrays().place(call) | changes))


def test_only_the_very_same_elements_may_be_written(kind, rng):
    placed = kind.place(heads_call(rng, dtype=np.float32))
    table = placed["rotation"].table
    with pytest.raises(ValueError, match=r"x overlaps rotation\.table"):
        sparsemla.norm_rope(table, rotation=replace(placed["rotation"]), batch=placed["batch"], out=table)


@pytest.mark.parametrize("gap", [0, 1], ids=["direct", "copied"])
def test_a_shifted_result_is_refused(strided, rng, gap):
    wide = strided.put(zeros(4, 72 + gap))
    with pytest.raises(ValueError, match="out overlaps x"):
        sparsemla.norm_rope(wide[:, :64], **rms(), out=wide[:, 8:72])


@pytest.mark.parametrize("view", [np.s_[..., 64:], np.s_[..., ::2]], ids=["direct", "copied"])
def test_in_place_on_a_view(strided, rng, view):
    call = heads_call(rng, width=128)
    expected = call["x"].copy()
    (expected[view],) = strided.run(call.but(x=call["x"][view]))
    placed = strided.place(call)
    x = placed.pop("x")
    sparsemla.norm_rope(x[view], **placed, out=x[view])
    assert_same_bits(strided.get(x), expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_in_place_under_torch_compile(torch, rng, device):
    tensors, call = TorchTensors(device), heads_call(rng, width=192)

    def rotate(x, batch, rotation):
        part = x[..., 128:]
        sparsemla.norm_rope(part, batch, rotation=rotation, out=part)

    placed = tensors.place(call)
    torch.compile(rotate, backend="aot_eager", fullgraph=True)(**placed)
    assert_same_bits([tensors.get(placed["x"])], tensors.run(call))


def test_in_place_where_autograd_watches(torch, rng):
    tensors, call = TorchTensors("cpu"), heads_call(rng)
    placed = tensors.place(call)
    x = placed.pop("x").requires_grad_() * 1
    assert sparsemla.norm_rope(x, **placed, out=x) is x
    assert_same_bits([tensors.get(x.detach())], tensors.run(call))
    with pytest.raises(RuntimeError, match="norm_rope has no gradient"):
        x.sum().backward()
