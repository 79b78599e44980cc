"""The top-k and the sampling of FlashInfer 0.7."""

from sparsemla.compat.flashinfer import sampling, topk
from sparsemla.compat.flashinfer.sampling import *  # noqa: F403
from sparsemla.compat.flashinfer.topk import *  # noqa: F403

__all__ = ["sampling", "topk"]
__all__ += sampling.__all__
__all__ += topk.__all__
