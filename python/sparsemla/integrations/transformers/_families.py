"""The supported models, and what sets each apart."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from sparsemla.integrations.transformers._release import HY_V4_ROTATES_HALVES

# A module of Transformers. To a type checker, every attribute of an nn.Module is a tensor or a module.
Module: TypeAlias = Any
Pairing: TypeAlias = Literal["halves", "interleaved"]


@dataclass(frozen=True)
class Family:
    """The facts about a model that its configuration does not give.

    Attributes:
        name: The package under `transformers.models`.
        decoder: The class that holds the layers.
        rope: Which channels attention's rotary embedding pairs, "configured" if `rope_interleave` says, or None.
        indexer: The same for the indexer, or "pooled" for one with pools and no rotation.
        shares_indices: Whether attention hands its selection to the next layer.
        gate: The projection whose sigmoid multiplies attention's result, for each head or each channel.
        has_sinks: Whether each head's softmax has a learned logit without a value.
        is_hybrid: Whether other layers have linear attention.
        attention: What it attends to: "latent" rows, a window and "compressed" entries, or "grouped" key heads.
            `rope`, `indexer`, `shares_indices`, `gate` and `has_sinks` only describe the first.
    """

    name: str
    decoder: str
    rope: Pairing | Literal["configured"] | None = "interleaved"
    indexer: Pairing | Literal["pooled"] | None = None
    shares_indices: bool = False
    gate: str | None = None
    has_sinks: bool = False
    is_hybrid: bool = False
    attention: Literal["latent", "compressed", "grouped"] = "latent"

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"


_HY: Pairing = "halves" if HY_V4_ROTATES_HALVES else "interleaved"
FAMILIES = (
    Family("axk1", "AXK1Model", rope="configured"),
    Family("bailing_hybrid", "BailingHybridModel", gate="g_proj", is_hybrid=True),
    Family("deepseek_v2", "DeepseekV2Model"),
    Family("deepseek_v3", "DeepseekV3Model", rope="configured"),
    Family("deepseek_v32", "DeepseekV32Model", indexer="halves"),
    Family("deepseek_v4", "DeepseekV4Model", attention="compressed"),
    Family("glm4_moe_lite", "Glm4MoeLiteModel", rope="configured"),
    Family("glm5_next", "Glm5NextTextModel", rope=None, indexer="pooled", shares_indices=True, is_hybrid=True),
    Family("glm_moe_dsa", "GlmMoeDsaModel", indexer="interleaved", shares_indices=True),
    Family("hy_v4", "HYV4Model", rope=_HY, indexer=_HY, shares_indices=True, gate="gate_proj", has_sinks=True),
    Family("hy_v4_vl", "HYV4VLTextModel", indexer="interleaved", shares_indices=True, gate="gate_proj", has_sinks=True),
    Family("kimi_linear", "KimiLinearModel", rope=None, is_hybrid=True),
    Family("longcat_flash", "LongcatFlashModel"),
    Family("minimax_m3_vl", "MiniMaxM3VLTextModel", attention="grouped"),
    # Its attention rotates while it projects, because a scale comes after.
    Family("mistral_large4", "MistralLarge4TextModel", rope=None, indexer="interleaved", shares_indices=True),
    Family("qwen4_exp", "Qwen4ExpTextModel", is_hybrid=True, attention="grouped"),
    Family("youtu", "YoutuModel", rope="configured"),
)
# Model types that are built on the decoder of deepseek_v3.
ALIASES = ("kimi_k25", "sarvam_mla")

# With the module's name, because remote code uses the same class names for other code.
_BY_CLASS = {(f.module, f.decoder): f for f in FAMILIES}


def family_of(module: Module) -> Family | None:
    """Return the family whose decoder `module` is, if any."""
    names = ((base.__module__, base.__name__) for base in type(module).__mro__)
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)


def attentions(decoder: Module, family: Family) -> list[Module]:
    """Return a decoder's attention modules, without those of linear attention."""
    return _parents_of("kv_b_proj", decoder) if family.attention == "latent" else _named("Attention", decoder, family)


def keeps_cache(attention: Module) -> bool:
    """Whether a layer stores anything. In Mistral Large 4, one may reuse both the latents and the selection."""
    return not getattr(attention, "is_kv_shared_layer", False) or attention.indexer is not None


def indexers(decoder: Module, family: Family) -> list[Module]:
    """Return a decoder's indexers."""
    return _parents_of("wq_b", decoder) if family.attention == "latent" else _named("Indexer", decoder, family)


def compressors(decoder: Module, family: Family) -> list[Module]:
    """Return the modules that pool tokens into entries for attention."""
    return _named("Compressor", decoder, family) if family.attention == "compressed" else []


def _named(suffix: str, decoder: Module, family: Family) -> list[Module]:
    def matches(base: type) -> bool:
        return base.__module__ == family.module and base.__name__.endswith(suffix)

    return [module for module in decoder.modules() if any(map(matches, type(module).__mro__))]


def _parents_of(child: str, decoder: Module) -> list[Module]:
    # Not `hasattr`, which a wrapper passes on to the module that it holds.
    return [module for module in decoder.modules() if child in module._modules]
