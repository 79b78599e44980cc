"""Paged caches: addressing, and the bytes of each format."""

from dataclasses import dataclass, replace

import numpy as np

from .norm_rope import prepared
from .numbers import (
    BF16,
    E2M1_VALUES,
    E4M3_VALUES,
    E8M0_NAN,
    dequantize,
    e2m1_scales,
    encode_e2m1,
    encode_e4m3,
    encode_e8m0,
    pack_pairs,
    quantize,
    unpack_pairs,
    walsh_hadamard,
)

PLAIN_TYPES = {"bf16": BF16, "fp16": np.dtype(np.float16)}
BF16_NAN = 0x7FFF
LATENT_VALUE_WIDTH = 512
# The formats with nothing but codes and one-byte scales: the names of those two planes, and the bytes of the first.
MICROSCALED = {
    "deepseek_v41": ("codes", "e8m0", 512),
    "deepseek_v41_fp4": ("pairs", "e4m3", 256),
    "index_fp4": ("pairs", "e8m0", 64),
}


@dataclass
class PagedCache:
    data: np.ndarray
    format: str
    page_table: np.ndarray | None = None
    scale: float | np.ndarray | None = None
    scales: np.ndarray | None = None
    values: np.ndarray | None = None
    value_scale: float | np.ndarray | None = None

    @property
    def key_heads(self):
        return 1 if self.values is None else self.data.shape[2]

    @property
    def value_width(self):
        return LATENT_VALUE_WIDTH if self.values is None else self.values.shape[-1]

    def head(self, head):
        """Views of one head's keys and of its values, as two caches. A latent cache is both."""
        if self.values is None:
            return self, self

        def view(data, scale):
            scale = scale[head] if isinstance(scale, np.ndarray) else scale
            return replace(self, data=data[:, :, head], scale=scale, values=None, value_scale=None)

        return view(self.data, self.scale), view(self.values, self.value_scale)

    @property
    def page_size(self):
        return self.data.shape[1]

    @property
    def slot_count(self):
        return self.data.shape[0] * self.page_size

    @property
    def capacity(self):
        return self.page_table.shape[1] * self.page_size

    @property
    def width(self):
        if self.format == "index_fp8" and self.scales is None:
            return self.data.shape[-1] - 4
        fixed = {"deepseek_v32": 576, "glm5_nope": 512, "deepseek_v4": 512}
        fixed |= {"deepseek_v41": 512, "deepseek_v41_fp4": 512, "index_fp4": 128}
        return fixed.get(self.format, self.data.shape[-1])

    def valid_slots(self, slots):
        """`slots`, with -1 for each that is outside the cache."""
        slots = np.asarray(slots, np.int64)
        return np.where((slots >= 0) & (slots < self.slot_count), slots, -1)

    def slots_of(self, request, logical):
        """The slots of a request's logical indices; -1 where there is none."""
        logical = np.asarray(logical, np.int64)
        slots = np.full(logical.shape, -1, np.int64)
        inside = (logical >= 0) & (logical < self.capacity)
        column, within = np.divmod(logical[inside], self.page_size)
        slots[inside] = self.page_table[request, column].astype(np.int64) * self.page_size + within
        return self.valid_slots(slots)

    def planes(self):
        """Byte views [pages, page_size, n] of a row's parts, keyed by what they hold."""
        if self.values is not None:
            return {"keys": self.data.view(np.uint8), "values": self.values.view(np.uint8)}
        rows = (self.data[:, :, 0] if self.data.ndim == 4 else self.data).view(np.uint8)
        if self.format in PLAIN_TYPES:
            return {"plain": rows}
        if self.format == "fp8":
            return {"codes": rows}
        if self.format == "glm5_nope":
            return {"codes": rows[..., :512], "scales": rows[..., 512:528]}
        if self.format == "deepseek_v32":
            return {"codes": rows[..., :512], "scales": rows[..., 512:528], "plain": rows[..., 528:]}
        if self.format == "deepseek_v4":
            values, scales = _split_pages(rows, 576)
            return {"codes": values[..., :448], "e8m0": scales[..., :7], "plain": values[..., 448:]}
        if self.format in MICROSCALED:
            *names, first = MICROSCALED[self.format]
            if self.scales is not None:
                parts = rows, self.scales.view(np.uint8)
            else:
                parts = _split_pages(rows, first) if self.format == "index_fp4" else np.split(rows, [first], axis=-1)
            return dict(zip(names, parts, strict=True))
        if self.scales is not None:
            return {"codes": rows, "scales": self.scales[..., None].view(np.uint8)}
        codes, scales = _split_pages(rows, self.width)
        return {"codes": codes, "scales": scales}

    def read_parts(self, slots):
        pages, within = np.divmod(slots, self.page_size)
        return {name: plane[pages, within] for name, plane in self.planes().items()}

    def write_parts(self, slots, parts):
        pages, within = np.divmod(slots, self.page_size)
        for name, plane in self.planes().items():
            plane[pages, within] = parts[name]

    def read(self, slots):
        """float64 rows of valid slots."""
        parts = self.read_parts(slots)
        pieces = []
        if "codes" in parts:
            pieces.append(dequantize(parts["codes"], self.scales_in(parts)))
        if "pairs" in parts:
            pieces.append(dequantize(unpack_pairs(parts["pairs"]), self.scales_in(parts), E2M1_VALUES))
        if "plain" in parts:
            pieces.append(parts["plain"].view(self.plain_type).astype(np.float64))
        return np.concatenate(pieces, axis=1)

    def read_index_keys(self, slots):
        """(keys, the scales that multiply their scores) of valid slots."""
        if self.format in (*PLAIN_TYPES, "index_fp4"):
            return self.read(slots), np.ones(len(slots))
        parts = self.read_parts(slots)
        return E4M3_VALUES[parts["codes"]].astype(np.float64), self.scales_in(parts)[:, 0]

    def scales_in(self, parts):
        if "scales" in parts:
            return parts["scales"].view(np.float32).astype(np.float64)
        if "e8m0" in parts:
            return np.where(parts["e8m0"] == E8M0_NAN, np.inf, np.exp2(parts["e8m0"].astype(np.float64) - 127))
        if "e4m3" in parts:
            return E4M3_VALUES[parts["e4m3"]].astype(np.float64)
        return np.full((len(parts["codes"]), 1), np.float32(self.scale or 1), np.float64)

    def encode(self, rows, scale_rule="pow2"):
        """The bytes of `rows`, keyed as `planes` are."""
        rows = rows.astype(np.float32)
        planes = self.planes()
        if "pairs" in planes:
            return self._encode_fp4(rows)
        quantised = planes["codes"].shape[-1] if "codes" in planes else 0
        parts = {}
        if "plain" in planes:
            plain = rows[:, quantised:].astype(self.plain_type, order="C")
            if quantised:
                plain.view(np.uint16)[np.isinf(rows[:, quantised:])] = BF16_NAN
            parts["plain"] = plain.view(np.uint8)
        if "scales" in planes:
            parts["codes"], scales = quantize(rows[:, :quantised], min(quantised, 128), scale_rule)
            parts["scales"] = np.ascontiguousarray(scales).view(np.uint8)
        elif "e8m0" in planes:
            parts["codes"], scales = quantize(rows[:, :quantised], quantised // planes["e8m0"].shape[-1], "pow2")
            parts["e8m0"] = encode_e8m0(scales)
        elif "codes" in planes:
            parts["codes"] = encode_e4m3(rows, np.float32(self.scale))
        return parts

    def _encode_fp4(self, rows):
        scale_type = MICROSCALED[self.format][1]
        count = self.planes()[scale_type].shape[-1]
        groups = rows.reshape(len(rows), count, self.width // count)
        scales = e2m1_scales(groups, scale_type)
        pairs = pack_pairs(encode_e2m1(groups, scales[..., None]).reshape(rows.shape))
        return {"pairs": pairs, scale_type: encode_e8m0(scales) if scale_type == "e8m0" else encode_e4m3(scales)}

    @property
    def plain_type(self):
        return PLAIN_TYPES.get(self.format, BF16)


def _split_pages(rows, first):
    """Pages that hold all their rows' first `first` bytes, and then all the remaining ones."""
    pages, page_size, row = rows.shape
    flat = rows.reshape(pages, page_size * row)
    head, rest = flat[:, : page_size * first], flat[:, page_size * first :]
    return head.reshape(pages, page_size, first), rest.reshape(pages, page_size, row - first)


def joined(rows):
    return np.concatenate(rows, axis=-1) if isinstance(rows, tuple) else rows


def destinations(cache, count, batch=None, slots=None):
    """The slot that each of `count` rows is appended to, or -1."""
    if slots is None:
        slots = np.full(count, -1)
        for token in batch.tokens():
            slots[token.row] = cache.slots_of(token.request, [token.position])[0]
    elif batch is not None:
        is_live = np.isin(np.arange(count), list(batch.tokens_by_row()))
        slots = np.where(is_live, slots, -1)
    return cache.valid_slots(slots)


def append(cache, rows, batch=None, *, slots=None, norm=None, rotation=None, scale_rule="pow2", hadamard=False):
    if cache.values is not None:
        for head in range(cache.key_heads):
            keys, values = cache.head(head)
            append(keys, rows[0][:, head], batch, slots=slots, norm=norm, rotation=rotation)
            append(values, rows[1][:, head], batch, slots=slots)
        return cache
    rows = prepared(joined(rows), batch, norm, rotation)
    slots = destinations(cache, len(rows), batch, slots)
    rows = rows[slots >= 0]
    cache.write_parts(slots[slots >= 0], cache.encode(walsh_hadamard(rows) if hadamard else rows, scale_rule))
    return cache


def copy_entries(cache, sources, destinations):
    valid = (cache.valid_slots(sources) >= 0) & (cache.valid_slots(destinations) >= 0)
    cache.write_parts(destinations[valid], cache.read_parts(sources[valid]))
    return cache


def gather(cache, slots):
    if cache.values is not None:
        heads = [[gather(part, slots) for part in cache.head(head)] for head in range(cache.key_heads)]
        return tuple(np.stack(parts, axis=1) for parts in zip(*heads, strict=True))
    slots = cache.valid_slots(slots)
    rows = np.zeros((len(slots), cache.width))
    rows[slots >= 0] = cache.read(slots[slots >= 0])
    return rows
