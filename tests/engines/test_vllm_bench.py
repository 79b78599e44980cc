"""The benchmark's calls of vLLM's sampling kernels, which run in Triton's interpreter."""

# ruff: noqa: E402
import inspect

import pytest

from .installed import require_engine

require_engine("vllm")

import torch
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu import structured_outputs

from sparsemla._tools.bench.contenders import vllm_sampler
from sparsemla._tools.bench.rows import RequestsRow
from sparsemla._tools.bench.workloads.base import CONTRACT
from sparsemla._tools.bench.workloads.requests import Requests


class GrammarKernel:
    """In place of vLLM's, whose mask the interpreter cannot form. It takes the same arguments, by their names."""

    signature = inspect.signature(structured_outputs._apply_grammar_bitmask_kernel.fn.fn)

    def __getitem__(self, grid):
        return self.run

    def run(self, *args, **options):
        given = self.signature.bind(*args, **options, BLOCK_SIZE=8192).arguments
        columns = torch.arange(given["vocab_size"])
        given["logits_ptr"].masked_fill_(given["bitmask_ptr"][:, columns // 32] >> columns % 32 & 1 == 0, -torch.inf)


@pytest.mark.parametrize(
    ("chain", "case"), [(vllm_sampler.sample, {"options": True}), (vllm_sampler.verify, {"drafts": 3})]
)
def test_the_chain_passes_the_check(monkeypatch, chain, case):
    monkeypatch.setattr(topk_topp_sampler, "HAS_TRITON", False)  # That kernel asks the GPU for its size.
    monkeypatch.setattr(structured_outputs, "_apply_grammar_bitmask_kernel", GrammarKernel())
    work = Requests(RequestsRow("", "cpu", requests=3, vocabulary=1000, **case), "normal", None)
    assert work.check(chain(work)(0), CONTRACT) == 0
