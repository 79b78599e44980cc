"""Checks a model and replaces its attention."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import transformers
from packaging.version import Version
from torch import nn

from sparsemla.integrations.transformers._attention import LatentAttention
from sparsemla.integrations.transformers._cache import LATENT_WIDTH
from sparsemla.integrations.transformers._decoder import DecoderHook
from sparsemla.integrations.transformers._families import FAMILIES, Family, Module, family_of, latent_attentions
from sparsemla.integrations.transformers._indexer import Indexer

OLDEST_RELEASE, NEWEST_RELEASE = "5.17", "5.27"
MAX_HEADS = 128

Model = TypeVar("Model", bound=nn.Module)


def enable(model: Model, *, cache_format: Literal["bf16", "fp8"] = "bf16") -> Model:
    """Move a loaded model's attention and indexer onto sparsemla, in place, for inference. Returns the model.

    No weight is changed or copied. Calling it again changes the format of the caches made afterwards.

    Args:
        model: A deepseek_v3, deepseek_v32, glm_moe_dsa, glm5_next or youtu model, or a module that holds one.
        cache_format: How cached latents are stored. Index keys are always FP8.
    """
    _check_release()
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
    for decoder, family in decoders:
        _install(decoder, family, cache_format)
    return model


def _check_release() -> None:
    found = transformers.__version__
    release = Version(found).release[:2]
    if release < Version(OLDEST_RELEASE).release:
        raise ImportError(f"enable: Transformers {OLDEST_RELEASE} or later is needed, but {found} is installed")
    if release > Version(NEWEST_RELEASE).release:
        warnings.warn(
            f"sparsemla is tested with Transformers {OLDEST_RELEASE} to {NEWEST_RELEASE}, but {found} is installed",
            stacklevel=3,
        )


def _check_sizes(config: Any, family: Family) -> None:
    choices: dict[str, tuple[int, ...]] = {"kv_lora_rank": (LATENT_WIDTH,), "qk_rope_head_dim": (0, 64)}
    head_counts = ["num_attention_heads"]
    if family.indexer:
        choices["index_head_dim"] = (32, 64, 128)
        head_counts.append("index_n_heads")
    for name, allowed in choices.items():
        if getattr(config, name) not in allowed:
            expected = " or ".join(map(str, allowed))
            raise ValueError(f"enable: the model's {name} is {getattr(config, name)}, but must be {expected}")
    for name in head_counts:
        if getattr(config, name) > MAX_HEADS:
            raise ValueError(f"enable: the model's {name} is {getattr(config, name)}, but the limit is {MAX_HEADS}")


def _install(decoder: Module, family: Family, cache_format: str) -> None:
    for attention in latent_attentions(decoder):
        _replace_forward(attention, LatentAttention(attention, family))
        if getattr(attention, "indexer", None) is not None:
            _replace_forward(attention.indexer, Indexer(attention.indexer, family))
    if not hasattr(decoder, "_sparsemla_hook"):
        decoder._sparsemla_hook = DecoderHook(decoder, family)
        decoder.register_forward_pre_hook(decoder._sparsemla_hook, with_kwargs=True)
    decoder._sparsemla_hook.cache_format = cache_format


def _replace_forward(module: Module, forward: Callable[..., Any]) -> None:
    # Under a device map, Accelerate wraps `forward` to move inputs and weights, and its wrapper must stay outermost.
    setattr(module, "_old_forward" if hasattr(module, "_hf_hook") else "forward", forward)
