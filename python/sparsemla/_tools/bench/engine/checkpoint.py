"""Writes a random checkpoint, by default of DeepSeek-V3.2 as one GPU of eight sees it, with dense MLPs for experts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from sparsemla._tools.errors import CommandError

from . import deepseek_v4

_SHARDS = 8
CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "dtype": "bfloat16",
    "vocab_size": 129280 // _SHARDS, "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": False,
    "hidden_size": 7168, "intermediate_size": 18432 // _SHARDS, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "num_attention_heads": 128 // _SHARDS, "num_key_value_heads": 128 // _SHARDS,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
    "max_position_embeddings": 163840, "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1,
        "mscale": 1.0, "mscale_all_dim": 1.0,
    },
    # No layer has experts, but the engines read these.
    "n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
    "moe_intermediate_size": 256, "moe_layer_freq": 1, "num_nextn_predict_layers": 0,
}  # fmt: skip


def write_checkpoint(folder: Path, layers: int, is_v4: bool = False) -> Iterator[None]:
    """Yields after each of its `layers + 1` files."""
    if is_v4:
        config, files = deepseek_v4.config_of(layers), deepseek_v4.shapes_of(layers)
    else:
        config = CONFIG | {"num_hidden_layers": layers, "first_k_dense_replace": layers}
        files = [_outer_shapes(), *map(_layer_shapes, range(layers))]
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    generator = torch.Generator().manual_seed(0)
    for number, shapes in enumerate(files):
        try:
            weights = {name: _weight(name, shape, generator) for name, shape in shapes.items()}
            save_file(weights, folder / f"model-{number}.safetensors")
        except SafetensorError as error:
            raise CommandError(f"cannot write a checkpoint in {folder}: {error}") from error
        yield


def _outer_shapes() -> dict[str, tuple[int, ...]]:
    table = (CONFIG["vocab_size"], CONFIG["hidden_size"])
    return {"model.embed_tokens.weight": table, "model.norm.weight": table[1:], "lm_head.weight": table}


def _layer_shapes(layer: int) -> dict[str, tuple[int, ...]]:
    hidden, inner, heads = CONFIG["hidden_size"], CONFIG["intermediate_size"], CONFIG["num_attention_heads"]
    query, latent, value = CONFIG["q_lora_rank"], CONFIG["kv_lora_rank"], CONFIG["v_head_dim"]
    nope, rope = CONFIG["qk_nope_head_dim"], CONFIG["qk_rope_head_dim"]
    index_heads, index_width = CONFIG["index_n_heads"], CONFIG["index_head_dim"]
    shapes = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_a_proj.weight": (query, hidden),
        "self_attn.q_a_layernorm.weight": (query,),
        "self_attn.q_b_proj.weight": (heads * (nope + rope), query),
        "self_attn.kv_a_proj_with_mqa.weight": (latent + rope, hidden),
        "self_attn.kv_a_layernorm.weight": (latent,),
        "self_attn.kv_b_proj.weight": (heads * (nope + value), latent),
        "self_attn.o_proj.weight": (hidden, heads * value),
        "self_attn.indexer.wq_b.weight": (index_heads * index_width, query),
        "self_attn.indexer.wk.weight": (index_width, hidden),
        "self_attn.indexer.k_norm.weight": (index_width,),
        "self_attn.indexer.k_norm.bias": (index_width,),
        "self_attn.indexer.weights_proj.weight": (index_heads, hidden),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    return {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}


def _weight(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith("weight")), dtype=torch.bfloat16)
    # Each product keeps its input's variance, so that tokens stay distinct and their index scores do not tie.
    deviation = 1 if "embed" in name else shape[1] ** -0.5
    return torch.empty(shape).normal_(std=deviation, generator=generator).bfloat16()
