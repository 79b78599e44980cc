"""A decode step over a context whose pages are dealt out among the ranks. Without a GPU for each, it uses the CPU.

torchrun --nproc-per-node 2 examples/many_gpus.py
"""

import os

import torch
import torch.distributed as dist

import sparsemla
import sparsemla.distributed

CONTEXT, PAGE_SIZE, K, SCALE = 4096, 64, 256, 576**-0.5


def shard(rows, cache_format, row_bytes, rank, ranks):
    """A cache that stores every `ranks`-th page of one request. The other pages are holes, which `append` skips."""
    pages = torch.arange(CONTEXT // PAGE_SIZE, dtype=torch.int32, device=rows.device)
    is_own = pages % ranks == rank
    data = rows.new_zeros((int(is_own.sum()), PAGE_SIZE, row_bytes), dtype=torch.uint8)
    cache = sparsemla.PagedCache(data, cache_format, torch.where(is_own, pages // ranks, -1)[None])
    return sparsemla.append(cache, rows, sparsemla.Batch(pages.new_tensor([0, CONTEXT]), pages.new_tensor([0])))


def compare_with_one_process(device):
    """Returns whether the selections are the same, and the relative difference of the outputs."""
    generator = torch.Generator().manual_seed(0)  # Every rank has the same queries.
    shapes = (CONTEXT, 576), (CONTEXT, 128), (1, 16, 576), (1, 32, 128), (1, 32)
    latents, index_keys, q, index_q, weights = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    index_q, weights = sparsemla.quantize_index_queries(index_q, weights)
    batch = sparsemla.Batch(torch.tensor([0, 1], device=device), torch.tensor([CONTEXT - 1], device=device))

    def step(library, rank, ranks):
        chosen = library.select(index_q, weights, shard(index_keys, "index_fp8", 132, rank, ranks), batch, K)
        keys = sparsemla.Keys(shard(latents, "deepseek_v32", 656, rank, ranks), chosen.indices, chosen.lengths)
        out, _ = library.attention(q.bfloat16(), keys, batch, scale=SCALE)
        return chosen.indices, out.float()

    indices, out = step(sparsemla.distributed, dist.get_rank(), dist.get_world_size())
    whole_indices, whole_out = step(sparsemla, 0, 1)
    return torch.equal(indices, whole_indices), float((out - whole_out).norm() / whole_out.norm())


def main():
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    is_same, difference = compare_with_one_process("cuda" if has_gpus else "cpu")
    if dist.get_rank() == 0:
        print(f"same selection as one process: {is_same}; the outputs differ by {difference:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
