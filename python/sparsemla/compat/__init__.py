"""Stand-ins for calls of other libraries, on PyTorch tensors: `flash_mla`, `deep_gemm` and `flashinfer`.

Import one in place of the original, as in `from sparsemla.compat import flash_mla`.
"""
