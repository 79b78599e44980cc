"""Masks for `attention`, in terms of the positions `q` of a query and `k` of a key.

`a & b` shows the keys that both show, and adds their biases. `a | b` shows those that either shows, and takes no bias.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from sparsemla._registry import STRUCTURES
from sparsemla._types import Structure, Tensor

__all__ = ["Bias", "Causal", "Chunked", "Full", "Mask", "Padding", "RelativeBias", "SlidingWindow", "Tree"]


class Mask(Structure):
    """The type of all masks. The kernels know each kind, so a new subclass cannot add one."""

    _kind: ClassVar[str] = ""

    def __and__(self, other: Mask) -> Mask:
        return _Both(self, other) if isinstance(other, Mask) else NotImplemented

    def __or__(self, other: Mask) -> Mask:
        return _Either(self, other) if isinstance(other, Mask) else NotImplemented


@dataclass(eq=False)
class Full(Mask):
    """Shows every key."""

    _kind = "full"


@dataclass(eq=False)
class Causal(Mask):
    """Shows keys with `k <= q`. This is the default."""

    _kind = "causal"


@dataclass(eq=False)
class SlidingWindow(Mask):
    """Shows keys with `q - k < w`, and with `k <= q` if `causal`."""

    _kind = "sliding_window"
    w: int
    causal: bool = True


@dataclass(eq=False)
class Chunked(Mask):
    """Shows keys with `q // w == k // w`."""

    _kind = "chunked"
    w: int


@dataclass(eq=False)
class Padding(Mask):
    """Shows request `b` the keys with `k < lengths[b]`."""

    _kind = "padding"
    lengths: Tensor


@dataclass(eq=False)
class Tree(Mask):
    """Shows a draft token the cached tokens, its ancestors and itself.

    `parents[row]` is the parent's index among the request's new tokens; unless it is an earlier one, there is no
    parent. For the other masks, a draft's position is that of the first new token plus its depth.
    """

    _kind = "tree"
    parents: Tensor


@dataclass(eq=False)
class Bias(Mask):
    """Adds `t[row, head, logical index]` to each logit.

    The head axis may be 1. A bias of -inf hides the key, as does an index past the last axis.
    """

    _kind = "bias"
    t: Tensor


@dataclass(eq=False)
class RelativeBias(Mask):
    """Adds `t[row, head, q - k]` to each logit for which `0 <= q - k < t.shape[-1]`."""

    _kind = "relative_bias"
    t: Tensor


@dataclass(eq=False)
class _Both(Mask):
    _kind = "both"
    left: Mask
    right: Mask


@dataclass(eq=False)
class _Either(Mask):
    _kind = "either"
    left: Mask
    right: Mask


_BY_KIND: dict[str, Any] = {mask._kind: mask for mask in Mask.__subclasses__()}
STRUCTURES.extend(_BY_KIND.values())
