"""Importing this module registers the operators `torch.ops.sparsemla.*`.

`torch.compile` and `torch.export` do so by themselves. A process that only loads an exported program needs the import.
"""

from sparsemla._frameworks import torch_operators  # noqa: F401

__all__: list[str] = []
