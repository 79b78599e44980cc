"""A sparse decode step written for DeepGEMM, FlashInfer and FlashMLA, of which only the import has changed.

python examples/drop_in.py
"""

import torch

import sparsemla
from sparsemla.compat import deep_gemm, flash_mla, flashinfer

REQUESTS, PAGES_EACH, PAGE_SIZE, K = 2, 8, 64, 128
CONTEXT = PAGES_EACH * PAGE_SIZE


def decode_step(q, index_q, weights, latent_cache, index_cache, block_table, lengths):
    """`lengths` is [requests, 1]. Returns the attention output and the slots that were attended to."""
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(
        (index_q, None), index_cache, weights, lengths, block_table, schedule, CONTEXT
    )
    slots = flashinfer.top_k_page_table_transform(logits, block_table, lengths[:, 0], K, page_size=PAGE_SIZE)
    metadata, _ = flash_mla.get_mla_metadata()
    out, _ = flash_mla.flash_mla_with_kvcache(
        q, latent_cache, None, None, 512, metadata, is_fp8_kvcache=True, indices=slots[:, None]
    )
    return out, slots


def random_cache(cache_format, width, row_bytes):
    data = torch.zeros(REQUESTS * PAGES_EACH, PAGE_SIZE, 1, row_bytes, dtype=torch.uint8)
    slots = torch.arange(REQUESTS * CONTEXT)
    return sparsemla.append(sparsemla.PagedCache(data, cache_format), torch.randn(len(slots), width), slots=slots)


def random_inputs():
    return (
        torch.randn(REQUESTS, 1, 16, 576, dtype=torch.bfloat16),
        torch.randn(REQUESTS, 1, 32, 128).to(torch.float8_e4m3fn),
        torch.randn(REQUESTS, 32),
        random_cache("deepseek_v32", 576, 656).data,
        random_cache("index_fp8", 128, 132).data,
        torch.randperm(REQUESTS * PAGES_EACH, dtype=torch.int32).view(REQUESTS, PAGES_EACH),
        torch.tensor([[500], [90]], dtype=torch.int32),
    )


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    out, slots = decode_step(*(tensor.to(device) for tensor in random_inputs()))
    print(f"out {list(out.shape)} from {(slots >= 0).sum(dim=1).tolist()} keys")


if __name__ == "__main__":
    main()
