"""What wraps a decoder's `forward`: it refuses what attention could not do, and describes the batch to it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_recurrent_attention_mask

from sparsemla.integrations.transformers._cache import cache_in, cached_mask
from sparsemla.integrations.transformers._families import Family, Module, attentions, compressors, indexers, keeps_cache
from sparsemla.integrations.transformers._mask import UnbuiltMask, full_mask
from sparsemla.integrations.transformers._packing import sequence_starts
from sparsemla.integrations.transformers._padding import check_padding
from sparsemla.integrations.transformers._patches import check_functions
from sparsemla.integrations.transformers._release import INDEXERS_DROP_PADDING
from sparsemla.integrations.transformers._step import Step
from sparsemla.integrations.transformers._variants import cache_layer_of


class DecoderForward:
    """Adds the argument `sparsemla_step`, which Transformers passes on to every attention module.

    It is no pre-hook, because it must see the arguments as every pre-hook has left them.
    """

    def __init__(self, decoder: Module, family: Family, forward: Callable[..., Any]) -> None:
        self.decoder = decoder
        self.family = family
        self.__wrapped__ = forward  # Under this name, `inspect.signature` follows it.
        self.cache_format = "bf16"
        self.argument_names = list(inspect.signature(type(decoder).forward).parameters)[1:]
        self.layer_indices = [module.layer_idx for module in attentions(decoder, family) if keeps_cache(module)]
        self.is_dense = not indexers(decoder, family) and not compressors(decoder, family)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.argument_names, args, strict=False))
        return self.__wrapped__(**self._with_step(dict(**named, **kwargs)))

    @torch.compiler.disable
    def _with_step(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        tokens = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        if tokens is None:
            return kwargs  # The decoder has its own error for that.
        config, family = self.decoder.config, self.family
        check_functions(family)
        _check_options(config, kwargs)
        cached = cached_mask(cache_layer_of(family), cache_in(kwargs), self.layer_indices, self.cache_format)
        mask, has_padding = full_mask(kwargs.get("attention_mask"), cached, tokens)
        starts = sequence_starts(family, config, kwargs, tokens)
        if starts is None:
            attends = family.attention == "latent" and not (
                family.indexer == "pooled" or (family.indexer and INDEXERS_DROP_PADDING)
            )
            step = Step.from_mask(
                mask, tokens.shape[1], self.cache_format, has_padding=has_padding, padding_attends=attends
            )
        else:
            step = Step.from_starts(starts, self.cache_format)
        if not self.is_dense:
            check_padding(family, config, step, kwargs)
            if family.attention == "compressed" and kwargs.get("position_ids") is None:
                # The model would count them from the mask that is not built.
                kwargs["position_ids"] = (step.token_counts() - 1).clamp(min=0).long()
        return kwargs | {"attention_mask": self._masks(mask, tokens, has_padding), "sparsemla_step": step}

    def _masks(self, mask: Tensor, tokens: Tensor, has_padding: bool) -> Any:
        config, family = self.decoder.config, self.family
        unbuilt = mask[:, None, None].clone().as_subclass(UnbuiltMask)
        if family.attention == "latent" and not family.indexer and not family.is_hybrid:
            return unbuilt
        masks: dict[str, Any] = dict.fromkeys(config.layer_types, unbuilt)
        if family.is_hybrid:
            masks["linear_attention"] = create_recurrent_attention_mask(config, tokens, mask if has_padding else None)
        return masks


def _check_options(config: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions", config.output_attentions):
        raise ValueError("sparsemla keeps no attention weights, so output_attentions must be False")
    if kwargs.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError("sparsemla's attention in this model is causal, but is_causal is False")
    check_implementation(config)


def check_implementation(config: Any) -> None:
    implementation = config._attn_implementation or "eager"
    if "flash" not in implementation and implementation not in ("eager", "sdpa", "flex_attention"):
        raise ValueError(
            f"attn_implementation {implementation!r} is not supported, as sparsemla would never call it; "
            "these are: 'sdpa', 'eager', 'flex_attention' and FlashAttention's"
        )
