"""The cache of a DeepSeek-V4 layer: a window of recent tokens, and compressed entries."""

import torch

from sparsemla import PagedCache
from sparsemla._formats import find_layout
from sparsemla.integrations.transformers._cache import LATENT_WIDTH, PagedLayer
from sparsemla.integrations.transformers._step import PAGE_SIZE

ROPE_WIDTH = 64
# By the `cache_format` of `enable`.
ENTRY_LAYOUTS = {"bf16": find_layout("bf16", LATENT_WIDTH), "fp8": find_layout("deepseek_v4")}


class CompressedLayer(PagedLayer):
    """Its tensors are "window", and as needed "entries", "index" and a tail for each of those two.

    Attributes:
        first_column: The column of the window's first slot. Padding takes a slot, since it counts towards the window.
    """

    replaces = (
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "DynamicSlidingWindowCompressedLayer",
        "DeepseekV4CSACache",
        "DeepseekV4HCACache",
    )
    # Enough for drafts. A token in the tails takes up to 5 KiB, 18 times its share of the entries.
    max_crop = 128

    def reset(self) -> None:
        super().reset()
        self.first_column = 0

    def window(self) -> PagedCache:
        """Return the pages of the columns from `first_column` on."""
        return self._pages("window", ENTRY_LAYOUTS[self.cache_format], self.get_seq_length() - self.first_column)

    def slide(self, window: int) -> None:
        """Free the pages that no later query can see, even after a crop."""
        pages = (self._longest - self.max_crop - window - self.first_column) // PAGE_SIZE
        if pages > 0:
            end = (self.get_seq_length() - self.first_column) // PAGE_SIZE + 1
            kept = self.tensors["window"][:, pages:end]
            self.tensors["window"] = kept.clone(memory_format=torch.contiguous_format)
            self.first_column += pages * PAGE_SIZE

    def entries(self, kpool: int) -> PagedCache:
        return self._pages("entries", ENTRY_LAYOUTS[self.cache_format], -(-self.get_seq_length() // kpool))

    def _forgets(self) -> bool:
        return True
