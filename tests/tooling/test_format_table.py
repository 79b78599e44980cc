"""The table of formats that the Python layer reads from the library."""

import ml_dtypes  # noqa: F401  (It teaches NumPy the name of bfloat16.)
import numpy as np
import pytest

import sparsemla
from sparsemla._formats import LAYOUTS, attention_formats, find_layout, widths_of


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout.format}-{layout.row_bytes}")
def test_a_cache_made_from_a_layout_holds_its_rows(layout):
    data = np.zeros((1, 2, layout.row_length), layout.dtype)
    assert data[0, 0].nbytes == layout.row_bytes
    cache = sparsemla.PagedCache(data, layout.format, scale=1.0)
    rows = np.resize(np.array([1, -2, 3], np.float32), (2, layout.width))
    slots = np.array([1, 0], np.int32)
    sparsemla.append(cache, rows, slots=slots, backend="reference")
    np.testing.assert_array_equal(sparsemla.gather(cache, slots, backend="reference"), rows)


def test_a_layout_has_the_documented_bytes():
    layout = find_layout("deepseek_v4")
    assert (layout.role, layout.row_bytes, layout.width, layout.value_width) == ("attention", 584, 512, 512)
    assert layout.quantized == ("float8_e4m3fn", 8, 448, 0)
    assert layout.plain == ("bfloat16", 16, 64, 448)
    assert layout.scales == ("e8m0", 64, True, 576, 8)


def test_lookups():
    assert find_layout("glm5_nope", 512).row_bytes == 528
    assert find_layout("index_fp8", 64).row_bytes == 68
    assert widths_of("index_fp8") == [32, 64, 128]
    assert "deepseek_v32" in attention_formats(576)
    assert {"deepseek_v32", "index_fp8"}.isdisjoint(attention_formats(512))
    with pytest.raises(ValueError, match="there is no format deepseek_v32 of width 512"):
        find_layout("deepseek_v32", 512)
