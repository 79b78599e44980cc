"""Sampling over the last axis of a tensor of any rank."""

from typing import Any

from sparsemla._frameworks.dispatch import operations
from sparsemla._registry import Results, operation
from sparsemla._types import Bits64, Tensor


def _results(logits: Tensor, **_: Any) -> Results:
    return [(logits.shape[:-1], dtype) for dtype in ("int32", "bool")]


@operation(results=_results)
def sample(
    logits: Tensor,
    *,
    top_k: int | Tensor | None = None,
    temperature: float | Tensor = 1.0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    rule: str = "min_p_first",
    seed: Bits64 | Tensor | None = None,
    offset: Bits64 | Tensor = 0,
    out: tuple[Tensor, Tensor] | None = None,
    backend: str = "auto",
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Draw a token from each row, and return `(tokens, valid)`.

    Every parameter but `rule` is a number or a tensor with one entry per row. A row without candidates, or with NaN
    for a parameter, gives 0 and False.

    Args:
        logits: float32, bfloat16 or float16 `[..., vocabulary]`.
        top_k: Keep this many of the best tokens. None, 0 or less keeps all.
        temperature: 0 or less returns the best token.
        top_p: Keep the fewest tokens whose weight reaches this share.
        min_p: Drop tokens that weigh less than this share of the best one.
        rule: What `top_p` is a share of: the weight left after `min_p` ("min_p_first"), after `top_k`
            ("top_p_first"), or that of the whole vocabulary ("joint").
        seed: 64 bits. With one per row, a row's token does not depend on its place. None draws a seed from the
            framework's generator, anew at each replay of a CUDA graph. JAX has no generator, so it needs a seed.
        offset: Picks another draw for the same seed.
    """
    return operations().sample(logits, top_k, temperature, top_p, min_p, rule, seed, offset, out, backend, workspace)
