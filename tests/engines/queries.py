"""The arguments of vLLM's `fused_q`, laid out as its layer lays them out."""

import torch

POSITIONS = 500


def table_of(dtype, device, base=10000.0):
    angles = torch.arange(POSITIONS)[:, None] * base ** -(torch.arange(32) / 32)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(device, dtype)


def arguments(rng, rows=5, index_heads=4, dtype=torch.bfloat16, table_dtype=None, device="cpu"):
    def normal(*shape):
        return torch.from_numpy(rng.standard_normal(shape)).to(device, dtype)

    return {
        "positions": torch.from_numpy(rng.integers(0, POSITIONS, rows)).to(device),
        "q_rope": normal(rows, 3, 192)[..., 128:],
        "table": table_of(table_dtype or dtype, device),
        "index_q": normal(rows, index_heads, 128),
        "index_table": table_of(table_dtype or dtype, device, base=500.0),
        "q_latent": normal(3, rows, 512).transpose(0, 1),
        "q_scale": torch.ones(1, device=device),
        "weights": normal(rows, 128 + index_heads)[:, 128:],
        "softmax_scale": 128**-0.5,
        "head_scale": index_heads**-0.5,
    }


def assert_same_bits(got, want):
    assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
    assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))
