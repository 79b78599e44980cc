"""The filters, the draw and the verification of drafts.

vLLM keeps its logits processors, whose counts it already has on the device, and its logprobs. Whether the library
draws depends on the engine's settings alone, so that a seeded request's tokens do not depend on its batch.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import sparsemla
from sparsemla.integrations._engines.patching import on_import, wrap
from sparsemla.integrations._engines.routing import accepts

_BUILT_IN_PROCESSORS = 3
_MOST_VERIFIED_LOGITS = 400_000


class _Batch(NamedTuple):
    """The fields of vLLM's `LogitsContext`."""

    expanded_idx_mapping: Tensor
    idx_mapping: Tensor
    idx_mapping_np: NDArray[np.int32]
    expanded_local_pos: Tensor
    input_ids: Tensor
    pos: Tensor
    seq_lens_upper_bound_np: NDArray[np.int32]


def route() -> None:
    on_import("vllm.v1.worker.gpu.sample.sampler", _patch_sampler)
    on_import("vllm.v1.worker.gpu.spec_decode.rejection_sampler", _patch_rejection_sampler)


def _patch_sampler(module: ModuleType) -> None:
    def initialise(original: Callable[..., None], self: Any, vllm_config: Any, *args: Any, **options: Any) -> None:
        original(self, vllm_config, *args, **options)
        is_own = type(self) is module.Sampler
        self.sparsemla_obstacle = _obstacle(self, vllm_config.speculative_config) if is_own else "a sampler of its own"

    wrap(module.Sampler, "__init__", initialise)
    wrap(module.Sampler, "sample", _sample)


def _patch_rejection_sampler(module: ModuleType) -> None:
    wrap(module.RejectionSampler, "_verify", _verify)


def _obstacle(sampler: Any, speculation: Any) -> str | None:
    found = {
        "processed logprobs": not sampler.logprobs_mode.startswith("raw_"),
        "a sampling mask": sampler.return_sampling_mask,
        "fp64 noise": sampler.use_fp64_gumbel,
        "a replayed trace": sampler.trace_replay_state is not None,
        "draft probabilities": speculation and speculation.draft_sample_method != "greedy",
        "another rule for accepting drafts": speculation and speculation.rejection_sample_method != "standard",
        "drafts from too large a vocabulary": speculation
        and sampler.sampling_states.vocab_size > _MOST_VERIFIED_LOGITS,
    }
    return next((name for name, is_used in found.items() if is_used), None)


def _accepts(sampler: Any, logits: Tensor) -> bool:
    return accepts("vllm", "sampler", logits.device, getattr(sampler, "sparsemla_obstacle", "a sampler of its own"))


def _sample(
    original: Callable[..., tuple[Tensor, Tensor]], self: Any, logits: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    if not _accepts(self, logits):
        return original(self, logits, *args, **options)
    row_slots, slots, host_slots, positions, fed_tokens, depths, lengths, *_ = args
    logits = _processed(self, logits, _Batch(row_slots, slots, host_slots, depths, fed_tokens, positions, lengths))
    tokens, _ = sparsemla.sample(logits, offset=positions, **_parameters(self.sampling_states, row_slots, host_slots))
    return tokens.long(), logits


def _verify(
    original: Callable[..., tuple[Tensor, Tensor, Tensor]], self: Any, logits: Tensor, draft_logits: Any, *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """A row draws as it would without speculation, with its position as the offset."""
    if not _accepts(self.sampler, logits):
        return original(self, logits, draft_logits, *args)
    drafts, positions, row_offsets, slots, host_slots, row_slots, depths, lengths = args
    logits = _processed(self.sampler, logits, _Batch(row_slots, slots, host_slots, depths, drafts, positions, lengths))
    steps = torch.arange(self.num_speculative_steps + 1, device=logits.device)
    rows = (row_offsets[:-1, None] + steps).clamp_(max=len(logits) - 1)
    parameters = _parameters(self.sampler.sampling_states, slots, host_slots)
    verified = sparsemla.verify(logits, drafts.int(), row_offsets.int(), offset=positions[rows[:, 0]], **parameters)
    # vLLM expects a token even of a row that allows none.
    return logits, verified.tokens.clamp_(min=0).long()[rows], verified.lengths.clamp_(min=1)


def _parameters(states: Any, slots: Tensor, host_slots: NDArray[np.int32]) -> dict[str, Any]:
    """A value that all requests share is passed as a number, which saves a gather."""

    def of_batch(values: Any) -> Any:
        own = values.np[host_slots]
        return own[0].item() if len(own) and (own == own[0]).all() else values.gpu[slots]

    parameters = {name: of_batch(getattr(states, name)) for name in ("temperature", "top_k", "top_p", "min_p")}
    is_greedy = not states.temperature.np[host_slots].any()
    return parameters | {"seed": 0 if is_greedy else states.seeds.gpu[slots]}


def _has_processors(sampler: Any, slots: NDArray[np.int32]) -> bool:
    if len(sampler.logits_processors) > _BUILT_IN_PROCESSORS:
        return bool(sampler.may_mask_logits[slots].any())
    (bias, penalties, bad_words), budget = sampler.logits_processors, sampler.thinking_budget_state
    uses = [bias.use_logit_bias, penalties.use_penalty, bad_words.num_bad_words.np]
    if budget.enabled:
        uses.append(budget.use_thinking_budget)
    return any(used[slots].any() for used in uses)


def _processed(sampler: Any, logits: Tensor, batch: _Batch) -> Tensor:
    """The logits, or an f32 copy that vLLM's processors have changed."""
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

    if not _has_processors(sampler, batch.idx_mapping_np):
        return logits
    context = LogitsContext(**batch._asdict())
    logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for processor in sampler.logits_processors:
        logits = processor.apply(logits, context)
    sampler.thinking_budget_state.apply(logits, context)
    return logits
