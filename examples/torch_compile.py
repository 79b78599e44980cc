"""A sparse decode step as one graph of torch.compile.

python examples/torch_compile.py
"""

import torch

import sparsemla

REQUESTS, PAGES_EACH, PAGE_SIZE, K = 2, 4, 64, 3


def decode_step(latents, index_keys, batch, row, index_key, q, index_q, weights):
    sparsemla.append(latents, row, batch)
    sparsemla.append(index_keys, index_key, batch)
    chosen = sparsemla.select(*sparsemla.quantize_index_queries(index_q, weights), index_keys, batch, K)
    out, _ = sparsemla.attention(q, sparsemla.Keys(latents, chosen.indices, chosen.lengths), batch, scale=1 / 16)
    batch.cache_lengths.add_(1)
    return out, chosen.lengths


def empty_cache(cache_format, row_bytes):
    table = torch.arange(REQUESTS * PAGES_EACH, dtype=torch.int32).view(REQUESTS, PAGES_EACH)
    data = torch.zeros(table.numel(), PAGE_SIZE, row_bytes, dtype=torch.uint8)
    return sparsemla.PagedCache(data, cache_format, table)


def main():
    step = torch.compile(decode_step, fullgraph=True)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        caches = empty_cache("deepseek_v32", 656), empty_cache("index_fp8", 132)
        batch = sparsemla.Batch(torch.arange(REQUESTS + 1, dtype=torch.int32), torch.zeros(REQUESTS, dtype=torch.int32))
        shapes = [(576,), (128,), (16, 576), (32, 128), (32,)]
        tokens = [[torch.randn(REQUESTS, *shape, dtype=torch.bfloat16) for shape in shapes] for _ in range(4)]
    for token in tokens:
        out, lengths = step(*caches, batch, *token)
        print(f"out {list(out.shape)} from {lengths.tolist()} keys")


if __name__ == "__main__":
    main()
