"""Nothing that a call writes may share a byte with another argument. Views that only interleave are legal."""

import itertools

import numpy as np
import pytest

import sparsemla
from conformance.harness import assert_same_bits
from conformance.harness.call import arrays_in

from .kinds import NumpyArrays
from .option_examples import CALLS
from .test_frameworks import RETURNING

X = np.float32([[1, 4, 2, 5, 3, 0, 7, 6], [9, 8, 7, 6, 5, 4, 3, 2]])


def written_arrays(call):
    cache, *tail = call.written() or [None]
    return arrays_in([cache and [cache.data, cache.scales], tail])


@pytest.mark.parametrize("name", CALLS)
def test_each_written_tensor_against_each_other_one(rng, name):
    call = CALLS[name](rng)
    outputs = call.empty_outputs()
    call = call.but(out=outputs[0] if len(outputs) == 1 else tuple(outputs)) if outputs else call
    operation, arrays = getattr(sparsemla, call.op), NumpyArrays()
    size = sparsemla.workspace_size(operation, **arrays.place(call))
    call = call.but(workspace=np.zeros(size + 16, np.uint8))
    written = [*written_arrays(call), *outputs, call["workspace"]]
    unread = [call["cache"].page_table] if call.get("slots") is not None else []
    unread += [call["keys"].cache.page_table] if getattr(call.get("keys"), "physical", False) else []
    others = [array for array in arrays_in(call.arguments) if not any(array is item for item in unread)]

    for pair in itertools.product(written, others):
        in_place = pair[0] is call.get("out") and pair[1] is call.get("x")
        if pair[0] is pair[1] or (in_place and call.op == "norm_rope"):
            continue
        shared = np.full(max(array.nbytes for array in pair), 3, np.uint8)

        def put(array, pair=pair, shared=shared):
            if array is not pair[0] and array is not pair[1]:
                return array
            return shared[: array.nbytes].view(array.dtype).reshape(array.shape)

        with pytest.raises(ValueError, match=rf"{call.op}: \S+ overlaps (?!itself)"):
            operation(**arrays.place(call, put))
        assert (shared == 3).all()


def cases(kind):
    """Each gives a pattern for the error, and the options of `top_k(x, 4)` that cause it."""
    x, wide = kind.put(X), kind.put(np.zeros((2, 16), np.int32))
    numbers, workspace = kind.put(np.zeros((2, 8), np.int64)), kind.put(np.zeros(1 << 22, np.uint8))
    inside = workspace[-32:].view(x.dtype).reshape(2, 4)
    return x, {
        "values overlaps x": {"out": (x[:, :4], None)},
        "values overlaps workspace": {"out": (inside, None), "workspace": workspace},
        "values overlaps out.indices": {"out": (wide.view(x.dtype)[:, :4], wide[:, 3:7])},
        # The rest need copies, which overlap nothing.
        "out.values overlaps x": {"out": (x[:, ::2], None)},
        "out.values overlaps out.indices": {"out": (wide.view(x.dtype)[:, :8:2], wide[:, 6:14:2])},
        "out.indices overlaps row_k": {"out": (None, numbers[:, :4]), "row_k": numbers[:, 3]},
    }


def test_the_error_names_both_arguments(strided):
    x, options = cases(strided)
    for message, given in options.items():
        with pytest.raises(ValueError, match=message):
            sparsemla.top_k(x, 4, **given)
    np.testing.assert_array_equal(strided.get(x), X)


@pytest.mark.parametrize("strides", [(3, 1), (2, 2)])
def test_an_output_that_overlaps_itself(strided, strides):
    memory = strided.put(np.zeros(16, np.float32))
    if isinstance(memory, np.ndarray):
        values = np.lib.stride_tricks.as_strided(memory, (2, 4), np.multiply(strides, 4))
    else:
        values = memory.as_strided((2, 4), strides)
    with pytest.raises(ValueError, match="values overlaps itself"):
        sparsemla.top_k(strided.put(X), 4, out=(values, None))
    assert not strided.get(memory).any()


# The results of verify differ in their number of rows.
@pytest.mark.parametrize("name", [name for name in RETURNING if not name.startswith("verify")])
def test_results_side_by_side_in_the_rows_of_one_buffer(strided, rng, name):
    call = CALLS[name](rng)
    outputs = call.empty_outputs()
    widths = [array[0].nbytes for array in outputs]
    starts = np.cumsum([0, *(width + -width % 16 for width in widths)])
    fused = strided.put(np.zeros((len(outputs[0]), starts[-1]), np.uint8))
    out = [
        fused[:, start : start + width].view(strided.put(array).dtype).reshape(array.shape)
        for array, start, width in zip(outputs, starts, widths, strict=False)
    ]
    assert_same_bits(strided.run(call, out=out[0] if len(out) == 1 else out), strided.run(call))


def test_an_input_and_an_output_that_alternate_by_element(strided):
    pairs = strided.put(np.stack([X, X], axis=-1))
    sparsemla.top_k(pairs[..., 0], 8, out=(pairs[..., 1], None))
    np.testing.assert_array_equal(strided.get(pairs), np.stack([X, -np.sort(-X)], axis=-1))


def test_layers_and_scales_that_interleave_in_one_pool(strided):
    pool = strided.put(np.zeros((3, 2, 4 * 132), np.uint8))  # Pages, layers, and 4 keys followed by their scales.
    rows, slots = strided.put(np.full((1, 128), 1.5, np.float32)), strided.put(np.int32([9]))
    first, second = (
        sparsemla.PagedCache(
            pool[:, layer, :512].reshape(3, 4, 128), "index_fp8", scales=pool[:, layer, 512:].view(rows.dtype)
        )
        for layer in range(2)
    )
    sparsemla.append(first, rows, slots=slots)
    in_the_other_layer = pool[1:2, 1, :512].view(rows.dtype)
    sparsemla.gather(first, slots, out=in_the_other_layer)
    assert (strided.get(in_the_other_layer) == 1.5).all()
    with pytest.raises(ValueError, match=r"out overlaps cache\.data"):
        sparsemla.gather(second, slots, out=in_the_other_layer)


def test_layouts_that_the_cpp_api_cannot_express():
    records = np.zeros(2, [("tag", np.uint8), ("row", np.float32, 8), ("best", np.float32, 2)])
    records["row"] = X
    sparsemla.top_k(records["row"], 2, out=(records["best"], None))
    assert records["best"].tolist() == [[7, 6], [9, 8]]
    many_axes = np.zeros((2,) * 10, np.float32).T
    sparsemla.top_k(many_axes[..., :1], 1, out=(many_axes[..., 1:], None))
    for x, values in [(records["row"], records["row"][:, 6:]), (many_axes, many_axes[::-1])]:
        with pytest.raises(ValueError, match="values overlaps x"):
            sparsemla.top_k(x, 2, out=(values, None))
