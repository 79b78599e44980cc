"""Top-k and sampling, which work on the last axis of a tensor of any rank."""

from sparsemla._frameworks.dispatch import operations
from sparsemla._types import Tensor


def top_k(
    x: Tensor,
    k: int,
    *,
    row_k: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    largest: bool = True,
    order: str = "value",
    out: tuple[Tensor, Tensor] | None = None,
    backend: str = "auto",
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(values, indices)` of the `k` best entries of each row, exactly. Among equals the lowest column wins.

    NaN never competes, nor does a floating type's padding value: -inf, or +inf for the smallest. Unused places come
    last, with index -1 and the padding value. Indices are int32, or int64 if `out` has them so.

    Args:
        x: float32, bfloat16, float16, int32 or int64 `[..., columns]`.
        row_k: A smaller `k` for each row. A negative entry means `k`.
        starts: Each row's first competing column.
        ends: Where each row's competing columns end.
        largest: Whether the largest or the smallest values are the best.
        order: "value" puts the best first, and "index" sorts by column.
    """
    return operations().top_k(x, k, row_k, starts, ends, largest, order, out, backend, workspace)


def sample(
    logits: Tensor,
    *,
    top_k: int | Tensor | None = None,
    temperature: float | Tensor = 1.0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    rule: str = "min_p_first",
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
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
