"""The widths and head counts that `enable` accepts."""

from collections.abc import Iterable
from typing import Any

from sparsemla.integrations.transformers._cache import INDEX_LAYOUTS, LATENT_LAYOUTS, LATENT_WIDTH
from sparsemla.integrations.transformers._compressed_cache import ROPE_WIDTH
from sparsemla.integrations.transformers._families import Family, Module, indexers
from sparsemla.integrations.transformers._grouped_models import HEAD_WIDTHS

MAX_HEADS = 128
BF16_INDEX_WIDTHS = [64, 128, 256]
ROPE_MULTIPLE = 16


def unsupported(found: str, supported: Iterable[str], condition: str = "") -> ValueError:
    return ValueError(f"{found} is not supported; these are: {', '.join(supported)}{condition}")


def check_choice(name: str, value: object, allowed: list[Any]) -> None:
    if value not in allowed:
        raise unsupported(f"enable: {name}={value!r}", map(repr, allowed))


def check_sizes(decoder: Module, family: Family) -> None:
    config, has_indexer = decoder.config, bool(indexers(decoder, family))
    if family.attention == "grouped":
        _check_key_heads(decoder, family, has_indexer)
        return
    if family.attention == "latent":
        rope_widths = sorted(width - LATENT_WIDTH for width in LATENT_LAYOUTS["bf16"])
        choices = {"kv_lora_rank": [LATENT_WIDTH], "qk_rope_head_dim": rope_widths}
        index_widths = sorted(INDEX_LAYOUTS)
    else:
        choices = {"head_dim": [LATENT_WIDTH], "qk_rope_head_dim": [ROPE_WIDTH]}
        index_widths = sorted(width for width in INDEX_LAYOUTS if width >= ROPE_WIDTH)
    for name, allowed in choices.items():
        check_choice(name, getattr(config, name), allowed)
    _check_range(config, "num_attention_heads", 1, MAX_HEADS)
    if has_indexer:
        check_choice("index_head_dim", config.index_head_dim, index_widths)
        _check_range(config, "index_n_heads", 1, MAX_HEADS)


def _check_key_heads(decoder: Module, family: Family, has_indexer: bool) -> None:
    config = decoder.config
    check_choice("head_dim", config.head_dim, HEAD_WIDTHS)
    narrowest = config.head_dim
    if has_indexer:
        name = "indexer_head_dim" if family.name == "qwen4_exp" else "index_head_dim"
        check_choice(name, getattr(config, name), BF16_INDEX_WIDTHS)
        narrowest = min(narrowest, getattr(config, name))
        if family.name == "qwen4_exp":
            _check_range(config, "indexer_n_heads", 1, MAX_HEADS)
        else:
            check_choice("index_n_heads", config.index_n_heads, [config.num_key_value_heads])
            _check_range(config, "index_local_blocks", 0, config.index_topk_blocks)
    rotated = 2 * len(decoder.rotary_emb.inv_freq)
    if rotated % ROPE_MULTIPLE or not 0 < rotated <= narrowest:
        allowed = f"multiples of {ROPE_MULTIPLE} up to {narrowest}"
        raise unsupported(f"enable: a rotary embedding of {rotated} channels", [allowed])


def _check_range(config: Any, name: str, least: int, most: int) -> None:
    if not least <= getattr(config, name) <= most:
        raise unsupported(f"enable: {name}={getattr(config, name)}", [f"{least} to {most}"])
