"""The supported models, and what sets each apart."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

# A module of Transformers. To a type checker, every attribute of an nn.Module is a tensor or a module.
Module: TypeAlias = Any


@dataclass(frozen=True)
class Family:
    """The facts about a model that its configuration does not give.

    Attributes:
        name: The package under `transformers.models`.
        decoder: The class that holds the layers.
        indexer: Which channels the indexer's rotary embedding pairs, or "pooled" for one with pools and no rotation.
        shares_indices: Whether attention hands its selection to the next layer.
    """

    name: str
    decoder: str
    indexer: Literal["halves", "interleaved", "pooled"] | None = None
    shares_indices: bool = False

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"


FAMILIES = (
    Family("deepseek_v3", "DeepseekV3Model"),
    Family("deepseek_v32", "DeepseekV32Model", "halves"),
    Family("glm_moe_dsa", "GlmMoeDsaModel", "interleaved", shares_indices=True),
    Family("glm5_next", "Glm5NextTextModel", "pooled", shares_indices=True),
    Family("youtu", "YoutuModel"),
)

# With the module's name, because remote code uses the same class names for other code.
_BY_CLASS = {(f.module, f.decoder): f for f in FAMILIES}


def family_of(module: Module) -> Family | None:
    """Return the family whose decoder `module` is, if any."""
    names = ((base.__module__, base.__name__) for base in type(module).__mro__)
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)


def latent_attentions(decoder: Module) -> list[Module]:
    """Return a decoder's attention modules, without those of linear attention."""
    return _parents_of("kv_b_proj", decoder)


def indexers(decoder: Module) -> list[Module]:
    """Return a decoder's indexers."""
    return _parents_of("wq_b", decoder)


def _parents_of(child: str, decoder: Module) -> list[Module]:
    # Not `hasattr`, which a wrapper passes on to the module that it holds.
    return [module for module in decoder.modules() if child in module._modules]
