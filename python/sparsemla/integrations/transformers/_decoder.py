"""What wraps a decoder's `forward`: it refuses what attention could not do, and describes the batch to it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache
from transformers.masking_utils import create_recurrent_attention_mask

from sparsemla.integrations.transformers._cache import cache_in, cached_mask
from sparsemla.integrations.transformers._compilation import checked, outside_graph
from sparsemla.integrations.transformers._families import Family, Module, attentions, compressors, indexers, keeps_cache
from sparsemla.integrations.transformers._mask import UnbuiltMask, full_mask
from sparsemla.integrations.transformers._packing import packing_conditions, sequence_starts
from sparsemla.integrations.transformers._padding import check_padding, padding_conditions
from sparsemla.integrations.transformers._patches import check_functions
from sparsemla.integrations.transformers._release import INDEXERS_DROP_PADDING
from sparsemla.integrations.transformers._static_cache import StaticPagedLayer, static_layers
from sparsemla.integrations.transformers._static_mask import device_mask, host_mask
from sparsemla.integrations.transformers._step import Step
from sparsemla.integrations.transformers._variants import cache_layer_of

_on_host = outside_graph("sparsemla's attention is compiled only with a StaticCache, in a model with latent attention")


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
        self.attentions = [module for module in attentions(decoder, family) if keeps_cache(module)]
        self.is_dense = not indexers(decoder, family) and not compressors(decoder, family)
        self.padding_attends = family.attention == "latent" and not (
            family.indexer == "pooled" or (family.indexer and INDEXERS_DROP_PADDING)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = dict(**dict(zip(self.argument_names, args, strict=False)), **kwargs)
        tokens = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        if tokens is None:
            return self.__wrapped__(**kwargs)  # The decoder has its own error for that.
        # An uncompiled prompt can wait for the device, and so skip the work on its padding.
        if isinstance(cache_in(kwargs), StaticCache) and (torch.compiler.is_compiling() or tokens.shape[1] == 1):
            return self.__wrapped__(**self._with_fixed_step(kwargs, tokens))
        return self.__wrapped__(**_on_host(self._with_step, kwargs, tokens))

    def static_layers(self, cache: StaticCache, tokens: Tensor) -> list[StaticPagedLayer]:
        return static_layers(cache, self.attentions, self.family, self.cache_format, tokens)

    def _with_step(self, kwargs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
        config, family, cache, new = self.decoder.config, self.family, cache_in(kwargs), tokens.shape[1]
        check_functions(family)
        _check_options(config, kwargs)
        if isinstance(cache, StaticCache):
            mask, has_padding = host_mask(kwargs.get("attention_mask"), self.static_layers(cache, tokens), tokens)
            if kwargs.get("attention_mask") is not None:
                kwargs = kwargs | {"attention_mask": mask}  # Without the columns that are not yet used.
        else:
            indices = [module.layer_idx for module in self.attentions]
            cached = cached_mask(cache_layer_of(family), cache, indices, self.cache_format)
            mask, has_padding = full_mask(kwargs.get("attention_mask"), cached, tokens)
        starts = sequence_starts(family, config, kwargs, tokens)
        if starts is None:
            attends = self.padding_attends
            step = Step.from_mask(mask, new, self.cache_format, has_padding=has_padding, padding_attends=attends)
        else:
            step = Step.from_starts(starts, self.cache_format)
        if not self.is_dense:
            check_padding(family, config, step, kwargs)
            if family.attention == "compressed" and kwargs.get("position_ids") is None:
                # The model would count them from the mask that is not built.
                kwargs["position_ids"] = (step.token_counts() - 1).clamp(min=0).long()
        return kwargs | self._arguments(step, tokens, mask if has_padding else None)

    def _with_fixed_step(self, kwargs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
        """Do what `_with_step` does, with fixed shapes and without waiting for the device."""
        config, family = self.decoder.config, self.family
        check_functions(family)
        _check_options(config, kwargs)
        layers = self.static_layers(cache_in(kwargs), tokens)
        mask, new_mask, conditions = device_mask(kwargs.get("attention_mask"), layers, tokens)
        is_full = (mask.sum(1) == layers[0].length.to(mask.device) + tokens.shape[1]).all()
        conditions.update(packing_conditions(config, kwargs, is_full))
        if not self.is_dense:
            conditions.update(padding_conditions(family, config, mask, new_mask))
        step = Step.fixed(checked(mask, conditions), new_mask, self.cache_format, padding_attends=self.padding_attends)
        return kwargs | self._arguments(step, tokens, new_mask)

    def _arguments(self, step: Step, tokens: Tensor, padding: Tensor | None) -> dict[str, Any]:
        """`padding` is a mask that ends with the new columns, or None if they are all tokens."""
        config, family = self.decoder.config, self.family
        masks: Any = step.mask[:, None, None].clone().as_subclass(UnbuiltMask)
        if family.attention != "latent" or family.indexer or family.is_hybrid:
            masks = dict.fromkeys(config.layer_types, masks)
        if family.is_hybrid:
            masks["linear_attention"] = create_recurrent_attention_mask(config, tokens, padding)
        return {"attention_mask": masks, "sparsemla_step": step}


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
