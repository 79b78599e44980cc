"""DeepSeek-V4 Flash as one GPU of eight sees it, with a few bf16 experts. The names are those that vLLM loads."""

from typing import Any, TypeAlias

Shapes: TypeAlias = dict[str, tuple[int, ...]]

_SHARDS = 8
_LAYER_TYPES = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "dtype": "bfloat16",
    "vocab_size": 129280 // _SHARDS, "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": False,
    "hidden_size": 4096, "hc_mult": 4, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "num_attention_heads": 64 // _SHARDS, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64,
    "q_lora_rank": 1024, "o_groups": 8 // _SHARDS, "o_lora_rank": 1024, "sliding_window": 128,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
    "max_position_embeddings": 1048576, "rope_theta": 10000, "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1,
    },
    "n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 2048 // _SHARDS,
    "topk_method": "noaux_tc", "num_nextn_predict_layers": 0,
}  # fmt: skip


def _ratios(layers: int) -> list[int]:
    """The first three layers are of the three types."""
    return [0 if layer == 0 else 4 if layer % 2 else 128 for layer in range(layers)]


def config_of(layers: int) -> dict[str, Any]:
    types = {"layer_types": [_LAYER_TYPES[ratio] for ratio in _ratios(layers)], "mlp_layer_types": ["moe"] * layers}
    return CONFIG | types | {"num_hidden_layers": layers}


def shapes_of(layers: int) -> list[Shapes]:
    """Of the weights outside the layers, and then of each layer's."""
    hidden, streams = CONFIG["hidden_size"], CONFIG["hc_mult"]
    table = CONFIG["vocab_size"], hidden
    outer = {"embed.weight": table, "norm.weight": (hidden,), "head.weight": table} | _mixer("hc_head", streams, 1)
    return [outer, *(_within(f"layers.{layer}", _layer(ratio)) for layer, ratio in enumerate(_ratios(layers)))]


def _within(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _mixer(name: str, outputs: int, scales: int) -> Shapes:
    """The weights that mix the residual streams."""
    inputs = CONFIG["hc_mult"] * CONFIG["hidden_size"]
    return {f"{name}_fn": (outputs, inputs), f"{name}_base": (outputs,), f"{name}_scale": (scales,)}


def _layer(ratio: int) -> Shapes:
    hidden, inner, experts = CONFIG["hidden_size"], CONFIG["moe_intermediate_size"], CONFIG["n_routed_experts"]
    shapes: Shapes = {"ffn.gate.weight": (experts, hidden), "ffn.gate.bias": (experts,)}
    mlp: Shapes = {"w1.weight": (inner, hidden), "w2.weight": (hidden, inner), "w3.weight": (inner, hidden)}
    for expert in ("shared_experts", *(f"experts.{number}" for number in range(experts))):
        shapes |= _within(f"ffn.{expert}", mlp)
    for block in ("attn", "ffn"):
        shapes[f"{block}_norm.weight"] = (hidden,)
        shapes |= _mixer(f"hc_{block}", (2 + CONFIG["hc_mult"]) * CONFIG["hc_mult"], 3)
    return shapes | _within("attn", _attention(ratio))


def _attention(ratio: int) -> Shapes:
    hidden, heads, width = CONFIG["hidden_size"], CONFIG["num_attention_heads"], CONFIG["head_dim"]
    query, output = CONFIG["q_lora_rank"], CONFIG["o_groups"] * CONFIG["o_lora_rank"]
    index_heads, index_width = CONFIG["index_n_heads"], CONFIG["index_head_dim"]
    shapes: Shapes = {
        "attn_sink": (heads,),
        "wq_a.weight": (query, hidden),
        "q_norm.weight": (query,),
        "wq_b.weight": (heads * width, query),
        "wkv.weight": (width, hidden),
        "kv_norm.weight": (width,),
        "wo_a.weight": (output, heads * width // CONFIG["o_groups"]),
        "wo_b.weight": (hidden, output),
    }
    if ratio:
        shapes |= _within("compressor", _compressor(ratio, width))
    if ratio == 4:
        shapes["indexer.wq_b.weight"] = index_heads * index_width, query
        shapes["indexer.weights_proj.weight"] = index_heads, hidden
        shapes |= _within("indexer.compressor", _compressor(ratio, index_width))
    return shapes


def _compressor(ratio: int, width: int) -> Shapes:
    channels = 2 * width if ratio == 4 else width  # Pools of four overlap.
    projection = channels, CONFIG["hidden_size"]
    return {"ape": (ratio, channels), "wkv.weight": projection, "wgate.weight": projection, "norm.weight": (width,)}
