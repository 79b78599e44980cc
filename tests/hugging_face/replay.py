"""Compares an enabled model with the unchanged one, in every forward pass of a scenario.

Two things turn a rounding error into a large difference: the cut of the indexer's top-k, and the choice of the next
token. So the enabled model goes first. The unchanged one then has its own selections and logits compared with the
recorded ones, and goes on with the recorded ones.
"""

import copy
from collections import deque

from hugging_face.tiny import torch
from sparsemla.integrations.transformers import enable

# Relative L2 error of a token's logits. Queries, latents and results are rounded to bf16 (2^-9) in each layer.
F32_ERROR = 0.015
# In bf16 the model's own arithmetic is the larger error. FP8 latents keep four significant bits.
BF16_ERROR, FP8_ERROR = 0.035, 0.09
# FP8 index keys and queries swap some entries at the cut, and one swapped pool is a sixth of these selections.
# An unrelated selection would share less than half.
MIN_OVERLAP = 0.95


def relative_errors(ours, theirs):
    return (ours.double() - theirs.double()).norm(dim=-1) / theirs.double().norm(dim=-1)


def indexers(model):
    return [module for name, module in model.named_modules() if name.endswith(".indexer")]


class Replay:
    def __init__(self, model):
        self.is_eager = model.config._attn_implementation == "eager"
        self.recorded = deque()
        self.errors, self.overlaps = [], []
        self.mask = None  # Of the unchanged model's current call.
        self.first_columns = None  # Of each token's sequence, if they are packed.

    def record(self, module, inputs, output):
        self.recorded.append(copy.deepcopy(output))

    def note_mask(self, module, args, kwargs):
        self.mask = kwargs.get("attention_mask")
        positions = kwargs.get("position_ids") if kwargs.get("use_cache") is False else None
        self.first_columns = None if positions is None else torch.arange(positions.shape[1]).to(positions) - positions

    def new_tokens(self, like):
        """Which of the last columns are no padding."""
        if self.mask is None:
            return like.new_ones(like.shape[:2], dtype=torch.bool)
        return self.mask[:, -like.shape[1] :].bool()

    def replay_logits(self, module, inputs, theirs):
        ours = self.recorded.popleft()
        assert ours.isfinite().all()
        # At padding that sees no key, eager attention averages all values. Padding's logits can be exactly zero.
        is_compared = self.new_tokens(theirs) if self.is_eager else (ours != theirs).any(-1)
        self.errors.append(relative_errors(ours, theirs)[is_compared])
        return ours.to(theirs.dtype)

    def replay_selection(self, module, inputs, theirs):
        indices, lengths, _ = self.recorded.popleft()
        is_token = self.new_tokens(theirs)
        if len(indices) > is_token.sum():  # Padding after a token has selected too.
            is_token = self.mask.cumsum(1)[:, -is_token.shape[1] :] > 0
        columns = indices.long().clamp(min=0)
        if self.mask is not None:  # Our indices do not count padding.
            column_of_token = (1 - self.mask.int()).argsort(dim=1, stable=True)
            columns = column_of_token[is_token.nonzero()[:, :1], columns]
        if self.first_columns is not None:
            columns = columns + self.first_columns.flatten()[:, None]
        columns = columns.masked_fill(indices < 0, -1)
        is_shared = (columns[:, :, None] == theirs[is_token][:, None]).any(-1) & (columns >= 0)
        self.overlaps.append((is_shared.sum(1) / lengths)[lengths >= module.index_topk])
        self.check_lengths(module, lengths, is_token)

        # Other padding sees no key in the unchanged model either: its first index is -1, or is masked.
        replayed = theirs[:, :, :1].repeat(1, 1, columns.shape[1])
        # Not every release takes -1, but all take a repeated index.
        replayed[is_token] = torch.where(columns < 0, columns[:, :1], columns).to(theirs.dtype)
        return replayed

    def check_lengths(self, indexer, lengths, is_token):
        if self.mask is not None:
            visible = self.mask.cumsum(1)[:, -is_token.shape[1] :][is_token]
            tail = visible % getattr(indexer, "index_kpool", 1)
            with_tail = getattr(indexer, "index_kpool_always_select_tail", False)
            assert lengths.tolist() == ((visible - tail).clamp(max=indexer.index_topk) + tail * with_tail).tolist()


def compare(model, scenario, *, max_error=F32_ERROR, enabled=None, kind=Replay):
    """Run `scenario(model)` with and without sparsemla, and return the first result. `model` stays unchanged."""
    enabled, unchanged, replay = enabled or enable(copy.deepcopy(model)), copy.deepcopy(model), kind(model)
    for module in (enabled.lm_head, *indexers(enabled)):
        module.register_forward_hook(replay.record)
    unchanged.register_forward_pre_hook(replay.note_mask, with_kwargs=True)
    unchanged.lm_head.register_forward_hook(replay.replay_logits)
    for indexer in indexers(unchanged):
        indexer.register_forward_hook(replay.replay_selection)

    torch.manual_seed(0)
    result = scenario(enabled)
    torch.manual_seed(0)
    scenario(unchanged)

    assert not replay.recorded
    error = torch.cat(replay.errors).max().item()
    overlap = torch.cat(replay.overlaps).mean().item() if replay.overlaps else 1.0
    print(f"largest error {error:.4f}, mean overlap {overlap:.4f}")
    assert 0 < error <= max_error
    assert overlap >= MIN_OVERLAP
    return result
