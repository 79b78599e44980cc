"""Checks a model and replaces its attention, or puts the original back."""

from collections.abc import Iterable
from types import MethodType
from typing import Any, Literal, TypeVar

from torch import nn

from sparsemla.integrations.transformers import _grouped_models as grouped
from sparsemla.integrations.transformers._attention import LatentAttention
from sparsemla.integrations.transformers._cache import INDEX_LAYOUTS, LATENT_LAYOUTS, LATENT_WIDTH
from sparsemla.integrations.transformers._decoder import DecoderForward, check_implementation
from sparsemla.integrations.transformers._families import (
    ALIASES,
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
from sparsemla.integrations.transformers._variants import ATTENTIONS, INDEXERS

MAX_HEADS = 128

Model = TypeVar("Model", bound=nn.Module)


def enable(model: Model, *, cache_format: Literal["bf16", "fp8"] = "bf16") -> Model:
    """Move a loaded model's attention and indexer onto sparsemla, in place, for inference. Returns the model.

    No weight is changed or copied. Calling it again changes the format of the caches made afterwards.

    Args:
        model: A model with latent attention, such as DeepSeek-V3.2, or a module that holds one. On the CPU it may
            instead have grouped-query attention, such as Llama. An error lists the supported model types.
        cache_format: How cached latents are stored. Index keys are always FP8. A grouped-query model keeps its own
            cache, and takes only "bf16".
    """
    check_release()
    decoders = _decoders("enable", model)
    if not decoders:
        _enable_grouped(grouped.grouped_decoders(model), cache_format)
        return model
    _check_choice("cache_format", cache_format, list(LATENT_LAYOUTS))
    for decoder, family in decoders:
        _check_sizes(decoder.config, family)
        for module, _ in _replacements(decoder, family):
            check_forward(module)
    for decoder, family in decoders:
        _install(decoder, family, cache_format)
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, in place. Returns the model. Latent caches filled while it was enabled cannot be continued."""
    decoders = [decoder for decoder, _ in _decoders("disable", model)]
    modules = [module for decoder in decoders for module in decoder.modules() if "_sparsemla" in vars(module)]
    for module in modules:
        if getattr(module, forward_name(module)) is not module._sparsemla:
            raise ValueError(
                f"disable: {type(module).__name__}.forward was replaced after enable(), and the replacement would "
                "be lost or go on calling sparsemla: remove it first"
            )
    for module in modules:
        _restore_forward(module)
    for decoder in grouped.grouped_decoders(model):
        grouped.switch_off(decoder)
    return model


def _decoders(caller: str, model: nn.Module) -> list[tuple[Module, Family]]:
    """Return the decoders with latent attention. There are none only if the model has a grouped-query one."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, but is a {type(model).__name__}")
    decoders = [(module, family) for module in model.modules() if (family := family_of(module))]
    if not decoders and not grouped.grouped_decoders(model):
        model_type = getattr(getattr(model, "config", None), "model_type", None)
        found = f"{type(model).__module__}.{type(model).__name__}" + f" ({model_type})" * bool(model_type)
        names = sorted([*(family.name for family in FAMILIES), *ALIASES, *grouped.DECODERS])
        raise _unsupported(f"{caller}: {found}", names, ", as Transformers' own classes (not trust_remote_code)")
    return decoders


def _unsupported(found: str, supported: Iterable[str], condition: str = "") -> ValueError:
    return ValueError(f"{found} is not supported; these are: {', '.join(supported)}{condition}")


def _check_choice(name: str, value: object, allowed: list[Any]) -> None:
    if value not in allowed:
        raise _unsupported(f"enable: {name}={value!r}", map(repr, allowed))


def _enable_grouped(decoders: list[Module], cache_format: str) -> None:
    if cache_format != "bf16":
        raise _unsupported(f"enable: cache_format={cache_format!r}", ["'bf16'"], ", for a grouped-query model")
    for decoder in decoders:
        _check_choice("head_dim", grouped.head_width(decoder), grouped.HEAD_WIDTHS)
        grouped.check_devices(decoder)
        if decoder.config._attn_implementation != grouped.IMPLEMENTATION:
            check_implementation(decoder.config)
    for decoder in decoders:
        grouped.switch_on(decoder)


def _check_sizes(config: Any, family: Family) -> None:
    rope_widths = sorted(width - LATENT_WIDTH for width in LATENT_LAYOUTS["bf16"])
    choices = {"kv_lora_rank": [LATENT_WIDTH], "qk_rope_head_dim": rope_widths}
    head_counts = ["num_attention_heads"]
    if family.indexer:
        choices["index_head_dim"] = sorted(INDEX_LAYOUTS)
        head_counts.append("index_n_heads")
    for name, allowed in choices.items():
        _check_choice(name, getattr(config, name), allowed)
    for name in head_counts:
        if getattr(config, name) > MAX_HEADS:
            raise _unsupported(f"enable: {name}={getattr(config, name)}", [f"1 to {MAX_HEADS}"])


def _replacements(decoder: Module, family: Family) -> list[tuple[Module, type]]:
    """Return the modules that are not yet enabled, each with the class of its new `forward`."""
    kinds: list[tuple[list[Module], type]] = [
        (latent_attentions(decoder), ATTENTIONS.get(family.name, LatentAttention)),
        (indexers(decoder), INDEXERS.get(family.name, Indexer)),
    ]
    return [(module, kind) for modules, kind in kinds for module in modules if "_sparsemla" not in vars(module)]


def _install(decoder: Module, family: Family, cache_format: str) -> None:
    for module, kind in _replacements(decoder, family):
        _replace_forward(module, kind(module, family))
    if "_sparsemla" not in vars(decoder):
        _replace_forward(decoder, DecoderForward(decoder, family, getattr(decoder, forward_name(decoder))))
    decoder._sparsemla.cache_format = cache_format


def _replace_forward(module: Module, forward: object) -> None:
    module._sparsemla = forward  # Found again even after the user has wrapped it.
    setattr(module, forward_name(module), forward)


def _restore_forward(module: Module) -> None:
    name, own = forward_name(module), MethodType(type(module).forward, module)
    forward = getattr(module._sparsemla, "__wrapped__", own)
    del module._sparsemla
    if name == "forward" and forward == own:
        del module.forward
    else:
        setattr(module, name, forward)
