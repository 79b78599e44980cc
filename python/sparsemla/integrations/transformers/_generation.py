"""What `generate` calls before each step on a static cache, outside the compiled code."""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import StaticCache
from transformers.generation import utils

from sparsemla.integrations.transformers._cache import cache_in
from sparsemla.integrations.transformers._families import Module, family_of
from sparsemla.integrations.transformers._patches import is_original
from sparsemla.integrations.transformers._static_mask import FULL, host_mask, widened

METHOD = "create_masks_for_generate"


class StaticMasks:
    """Allocates the cache, and gives the model `[requests, max_cache_len]` in place of Transformers' 4D mask."""

    def __init__(self, model: Module, decoder: Module) -> None:
        self.model = model
        self.decoder = decoder

    def __call__(self, **kwargs: Any) -> Any:
        forward, cache = vars(self.decoder).get("_sparsemla"), cache_in(kwargs)
        own = inspect.getattr_static(type(self.model), METHOD, None)
        inherited = utils.create_masks_for_generate if own is None else own.__get__(self.model)
        # A user's function may mask more than padding, so the decoder must see its result.
        if forward is None or not isinstance(cache, StaticCache) or not is_original(inherited):
            return inherited(**kwargs)

        tokens, mask = kwargs["inputs_embeds"], kwargs["attention_mask"]
        layers = forward.static_layers(cache, tokens)
        capacity = layers[0].max_cache_len
        if isinstance(mask, Tensor) and mask.shape[1] > capacity:
            raise ValueError(FULL.format(capacity))
        # A prompt's mask is the caller's. Afterwards `generate` only adds ones to it.
        if kwargs.get("is_first_iteration") or tokens.shape[1] > 1:
            host_mask(mask, layers, tokens)
        return None if mask is None else widened(mask, capacity)


def install_masks(model: nn.Module) -> None:
    """Equip each module that can generate with an enabled decoder with latent attention."""
    for module in model.modules():
        if isinstance(module, utils.GenerationMixin) and METHOD not in vars(module):
            decoders = [(part, family) for part in module.modules() if (family := family_of(part))]
            if len(decoders) == 1 and decoders[0][1].attention == "latent":
                setattr(module, METHOD, StaticMasks(module, decoders[0][0]))


def remove_masks(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get(METHOD), StaticMasks):
            delattr(module, METHOD)
