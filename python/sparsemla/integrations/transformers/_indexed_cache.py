"""The cache of a sparse grouped-query layer: keys and values for each key head, and bf16 index keys."""

import torch
from torch import Tensor

from sparsemla import PagedCache
from sparsemla.integrations.transformers._cache import PLAIN_LAYERS, PagedLayer


class KeyValueLayer(PagedLayer):
    """Its tensors are "keys" and "values", and as needed "index", "tail" and "rotations"."""

    replaces = (*PLAIN_LAYERS, "MiniMaxM3VLSparseCacheLayer")

    @property
    def indexer_position_ids(self) -> None:
        """Some releases collect Qwen4's positions here, to rotate all pools again. Stored pools need none."""

    @indexer_position_ids.setter
    def indexer_position_ids(self, positions: Tensor) -> None:
        pass

    def key_heads(self, heads: int, width: int) -> PagedCache:
        keys, values = (
            self._grown(name, self.get_seq_length(), (heads, width), torch.bfloat16).flatten(0, 1)
            for name in ("keys", "values")
        )
        return PagedCache(keys, "bf16", self._table("keys"), values=values)

    def index_keys(self, width: int, kpool: int) -> PagedCache:
        data = self._grown("index", -(-self.get_seq_length() // kpool), (width,), torch.bfloat16)
        return PagedCache(data.flatten(0, 1), "bf16", self._table("index"))

    def pool_rotations(self, width: int, kpool: int) -> Tensor:
        """Return f32 `[requests, pools or more, width]`, for the cosines and sines of each pool's first token."""
        return self._grown("rotations", -(-self.get_seq_length() // kpool), (width,), torch.float32).flatten(1, 2)

    def with_holes(self, cache: PagedCache) -> PagedCache:
        """Hide the padding in a cache that has a slot for each column, by viewing each slot as a page."""
        if self.mask.all():
            return cache
        data, values = (None if part is None else part.flatten(0, 1)[:, None] for part in (cache.data, cache.values))
        assert data is not None
        slots = torch.arange(len(data), dtype=torch.int32, device=data.device).view(len(self.mask), -1)
        table = torch.where(self.mask, slots[:, : self.get_seq_length()], -1)
        return PagedCache(data, cache.format, table, values=values)
