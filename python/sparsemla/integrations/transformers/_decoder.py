"""Runs before a decoder's forward pass: refuses what attention could not do, and describes the batch to it."""

import inspect
from typing import Any

import torch
from torch import Tensor

from sparsemla.integrations.transformers._cache import cache_in, cached_mask
from sparsemla.integrations.transformers._families import Family, Module, latent_attentions
from sparsemla.integrations.transformers._step import Step


class DecoderHook:
    """Adds the argument `sparsemla_step`, which Transformers passes on to every attention module."""

    def __init__(self, decoder: Module, family: Family) -> None:
        self.family = family
        self.cache_format = "bf16"
        self.argument_names = list(inspect.signature(type(decoder).forward).parameters)[1:]
        self.layer_indices = [attention.layer_idx for attention in latent_attentions(decoder)]

    @torch.compiler.disable
    def __call__(
        self, decoder: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]] | None:
        kwargs = dict(zip(self.argument_names, args, strict=False), **kwargs)
        tokens = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        if tokens is None:
            return None  # The decoder has its own error for that.
        _check_options(decoder, kwargs)
        cached = cached_mask(cache_in(kwargs), self.layer_indices, self.cache_format)
        mask, has_padding = _full_mask(kwargs.get("attention_mask"), cached, tokens)
        kwargs["sparsemla_step"] = Step.from_mask(mask, tokens.shape[1], self.cache_format, has_padding=has_padding)

        # A mask that looks prepared keeps Transformers from building one with an entry for each query and key.
        # The pooled family builds none, and its linear attention needs the caller's mask.
        if self.family.indexer is None:
            kwargs["attention_mask"] = mask[:, None, None]
        elif self.family.indexer != "pooled":
            kwargs["attention_mask"] = dict.fromkeys(decoder.config.layer_types)
        return (), kwargs


def _check_options(decoder: Module, kwargs: dict[str, Any]) -> None:
    config = decoder.config
    if kwargs.get("output_attentions", config.output_attentions):
        raise ValueError("sparsemla keeps no attention weights, so output_attentions must be False")
    if kwargs.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError("sparsemla's attention in this model is causal, but is_causal is False")
    if decoder.training and config.attention_dropout:
        raise ValueError(f"sparsemla has no attention_dropout, which is {config.attention_dropout}: call model.eval()")
    if kwargs.get("cu_seq_lens_q") is not None or _positions_jump(kwargs):
        raise ValueError(
            "sparsemla takes one sequence in each row of a batch, but cu_seq_lens_q or position_ids mark several: "
            "pad the sequences and pass an attention_mask"
        )


def _positions_jump(kwargs: dict[str, Any]) -> bool:
    """Without a mask, Transformers can take a jump for the start of another sequence."""
    positions = kwargs.get("position_ids")
    if positions is None or positions.shape[-1] == 1 or kwargs.get("attention_mask") is not None:
        return False
    return bool((positions.diff() != 1).any())


def _full_mask(given: Any, cached: Tensor | None, tokens: Tensor) -> tuple[Tensor, bool]:
    """Return bool `[requests, cached + new]`, and whether any new token is padding."""
    requests, new = tokens.shape[:2]
    if cached is None:
        cached = tokens.new_ones((requests, 0), dtype=torch.bool)
    if len(cached) != requests:
        raise ValueError(f"the cache holds {len(cached)} sequences, but the input has {requests}")
    length = cached.shape[1]
    shape = [requests, length + new]
    if given is None:
        given = tokens.new_ones(shape, dtype=torch.bool)
    if not isinstance(given, Tensor) or list(given.shape) != shape:
        found = list(given.shape) if isinstance(given, Tensor) else f"a {type(given).__name__}"
        raise ValueError(f"sparsemla needs an attention_mask of [batch, cached + new tokens] = {shape}, not {found}")

    mask = given.to(tokens.device, torch.bool, copy=True)  # The cache keeps it.
    # Read together, to wait for the device once.
    checks = (mask[:, :length] == cached.to(mask.device)).all(), mask[:, length:].all()
    is_unchanged, is_full = torch.stack(checks).tolist()
    if not is_unchanged:
        raise ValueError(
            f"attention_mask must mark the {length} cached tokens as it did when they were stored, "
            "because sparsemla stores no padding"
        )
    return mask, not is_full
