"""Importing this module registers the operators `torch.ops.sparsemla.*`.

`torch.compile` and `torch.export` do so by themselves. A process that only loads an exported program needs the import.
"""

from sparsemla._frameworks import torch_calls, torch_dynamo
from sparsemla._registry import OPERATIONS

__all__: list[str] = []

# A cache's history must also cross the edge of a graph that calls the operators itself.
for _name in OPERATIONS:
    torch_dynamo.trace_through(_name, torch_calls.call_flat)
