"""Small random models with the real widths of latents and index keys, and inputs for them."""

import copy
import inspect

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
    pytest.skip("needs Transformers 5.17", allow_module_level=True)

VOCABULARY, TOP_K = 200, 24
SPARSE_FAMILIES = ["deepseek_v32", "glm_moe_dsa", "glm5_next"]
FAMILIES = ["deepseek_v3", *SPARSE_FAMILIES]
# What this release calls the cache, in arguments and in results.
CACHE = "cache" if "cache" in inspect.signature(transformers.DeepseekV3Model.forward).parameters else "past_key_values"

# No experts: a router turns the smallest difference into another choice.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
INDEXER = {"index_topk": TOP_K, "index_n_heads": 8, "index_head_dim": 128}
# YaRN changes both the angles and the softmax scale.
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN["original_max_position_embeddings"] = 4096
ROTARY = {"qk_rope_head_dim": 64, "first_k_dense_replace": 9}
SETTINGS = {
    "deepseek_v3": {**ROTARY, "rope_parameters": YARN},
    "deepseek_v32": {**ROTARY, **INDEXER, "rope_parameters": YARN},
    "glm_moe_dsa": {**ROTARY, **INDEXER, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "glm5_next": {
        **INDEXER,
        "index_kpool": 4,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "indexer_types": ["full", "full", "shared"],
        "linear_num_heads": 2,
        "linear_head_dim": 16,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    },
    "youtu": {"qk_rope_head_dim": 64},
}
VISION = {
    "depth": 1,
    "hidden_size": 32,
    "num_heads": 2,
    "intermediate_size": 32,
    "out_hidden_size": COMMON["hidden_size"],
    "projection_intermediate_size": 32,
    "patch_size": 2,
}
# glm5_next without linear attention, whose state cannot be cropped.
ONLY_POOLED_LAYERS = {"layer_types": ["full_attention"] * 3}


def tiny_model(family, device="cpu", **changes):
    settings = copy.deepcopy(COMMON | SETTINGS[family] | changes)  # Configurations write to what they are given.
    torch.manual_seed(0)
    if family == "glm5_next":
        special = {"image_token_id": VOCABULARY - 1, "image_start_token_id": VOCABULARY - 2}
        config = transformers.Glm5NextConfig(text_config=settings, vision_config=VISION, **special)
        model = transformers.Glm5NextForConditionalGeneration(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    # With the default initialisation attention is nearly uniform and adds little, which would hide its faults.
    for name, parameter in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "compress_ape", ".bias")):
            torch.nn.init.normal_(parameter)
        elif parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)
        elif "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model.to(device).eval()


def prompts(lengths, device="cpu"):
    """Return ids and their mask, padded on the left."""
    columns = max(lengths)
    ids = torch.randint(1, VOCABULARY - 2, (len(lengths), columns), generator=torch.Generator().manual_seed(columns))
    mask = (torch.arange(columns) >= columns - torch.tensor(lengths)[:, None]).long()
    return (ids * mask).to(device), mask.to(device)


def feed(model, ids, mask, ends, cache=None):
    """Run the columns after those in the cache, in calls that stop at each of `ends`, and return the cache."""
    start = 0 if cache is None else int(cache.get_seq_length())
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for end in ends:
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end], CACHE: cache}
        cache, start = model(ids[:, start:end], use_cache=True, **inputs)[CACHE], end
    return cache
