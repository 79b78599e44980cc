"""Checks a model and replaces its attention."""

from typing import Any, Literal, TypeVar

from torch import nn

from sparsemla.integrations.transformers._attention import LatentAttention
from sparsemla.integrations.transformers._cache import INDEX_LAYOUTS, LATENT_LAYOUTS, LATENT_WIDTH
from sparsemla.integrations.transformers._decoder import DecoderForward
from sparsemla.integrations.transformers._families import (
    FAMILIES,
    Family,
    Module,
    family_of,
    indexers,
    latent_attentions,
)
from sparsemla.integrations.transformers._indexer import Indexer
from sparsemla.integrations.transformers._patches import check_forward, forward_name
from sparsemla.integrations.transformers._release import check_release

MAX_HEADS = 128

Model = TypeVar("Model", bound=nn.Module)


def enable(model: Model, *, cache_format: Literal["bf16", "fp8"] = "bf16") -> Model:
    """Move a loaded model's attention and indexer onto sparsemla, in place, for inference. Returns the model.

    No weight is changed or copied. Calling it again changes the format of the caches made afterwards.

    Args:
        model: A deepseek_v3, deepseek_v32, glm_moe_dsa, glm5_next or youtu model, or a module that holds one.
        cache_format: How cached latents are stored. Index keys are always FP8.
    """
    check_release()
    if not isinstance(model, nn.Module):
        raise TypeError(f"enable: model must be a torch.nn.Module, but is a {type(model).__name__}")
    if cache_format not in ("bf16", "fp8"):
        raise ValueError(f"enable: cache_format must be 'bf16' or 'fp8', but is {cache_format!r}")
    decoders = [(module, family) for module in model.modules() if (family := family_of(module))]
    if not decoders:
        raise ValueError(
            f"enable: {type(model).__module__}.{type(model).__name__} holds none of Transformers' own "
            f"{', '.join(family.name for family in FAMILIES)} models (those of trust_remote_code do not count)"
        )
    for decoder, family in decoders:
        _check_sizes(decoder.config, family)
        for module, _ in _replacements(decoder):
            check_forward(module)
    for decoder, family in decoders:
        _install(decoder, family, cache_format)
    return model


def _check_sizes(config: Any, family: Family) -> None:
    rope_widths = sorted(width - LATENT_WIDTH for width in LATENT_LAYOUTS["bf16"])
    choices = {"kv_lora_rank": [LATENT_WIDTH], "qk_rope_head_dim": rope_widths}
    head_counts = ["num_attention_heads"]
    if family.indexer:
        choices["index_head_dim"] = sorted(INDEX_LAYOUTS)
        head_counts.append("index_n_heads")
    for name, allowed in choices.items():
        if getattr(config, name) not in allowed:
            expected = " or ".join(map(str, allowed))
            raise ValueError(f"enable: the model's {name} is {getattr(config, name)}, but must be {expected}")
    for name in head_counts:
        if getattr(config, name) > MAX_HEADS:
            raise ValueError(f"enable: the model's {name} is {getattr(config, name)}, but the limit is {MAX_HEADS}")


def _replacements(decoder: Module) -> list[tuple[Module, type]]:
    """Return the modules that are not yet enabled, each with the class of its new `forward`."""
    kinds: list[tuple[list[Module], type]] = [
        (latent_attentions(decoder), LatentAttention),
        (indexers(decoder), Indexer),
    ]
    return [(module, kind) for modules, kind in kinds for module in modules if "_sparsemla" not in vars(module)]


def _install(decoder: Module, family: Family, cache_format: str) -> None:
    for module, kind in _replacements(decoder):
        _replace_forward(module, kind(module, family))
    if "_sparsemla" not in vars(decoder):
        _replace_forward(decoder, DecoderForward(decoder, family, getattr(decoder, forward_name(decoder))))
    decoder._sparsemla.cache_format = cache_format


def _replace_forward(module: Module, forward: object) -> None:
    module._sparsemla = forward  # Found again even after the user has wrapped it.
    setattr(module, forward_name(module), forward)
