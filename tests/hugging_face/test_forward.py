"""Logits of `forward` against the unchanged model."""

import copy

import pytest

from hugging_face.replay import BF16_ERROR, F32_ERROR, FP8_ERROR, compare, relative_errors
from hugging_face.tiny import (
    CACHE,
    FAMILIES,
    ONLY_POOLED_LAYERS,
    SPARSE_FAMILIES,
    feed,
    prompts,
    tiny_model,
    torch,
    transformers,
)
from sparsemla.integrations.transformers import _cache, _step, enable


def padded_chunks_and_steps(model):
    """The first call holds only padding of the last request, and the caches outgrow their first pages."""
    return feed(model, *prompts([135, 118, 91], model.device), [30, 131, 132, 133, 134, 135])


def croppable_model(family, device):
    return tiny_model(family, device, **(ONLY_POOLED_LAYERS if family == "glm5_next" else {}))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_when_every_token_is_selected(family, device):
    model = tiny_model(family, device, index_topk=128)
    ids, _ = prompts([70, 70], device)
    expected = model(ids).logits
    assert enable(model) is model
    assert 0 < relative_errors(model(ids).logits, expected).max() <= F32_ERROR


@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_logits_when_each_model_selects_for_itself(family, device):
    """A random indexer ranks keys without regard to their attention weight, so every swap at the cut shows."""
    model, (ids, _) = tiny_model(family, device, index_topk=128), prompts([512], device)
    variants = {
        "enabled": enable(copy.deepcopy(model)),
        "unchanged in bf16": copy.deepcopy(model).bfloat16(),
        "dense": tiny_model(family, device, index_topk=512),
    }
    expected = model(ids).logits
    errors = {name: relative_errors(m(ids).logits, expected)[0, 128:].median().item() for name, m in variants.items()}
    print("median errors", errors)
    assert errors["enabled"] < errors["dense"] / 3


@pytest.mark.parametrize("family", FAMILIES)
def test_without_a_cache_or_a_mask(family, device):
    ids, _ = prompts([70, 70], device)
    output = compare(tiny_model(family, device), lambda model: model(ids, use_cache=False))
    assert getattr(output, CACHE) is None


@pytest.mark.parametrize("family", FAMILIES)
def test_left_padding_chunks_and_decode(family, device):
    cache = compare(tiny_model(family, device), padded_chunks_and_steps)
    assert cache.get_seq_length() == 135


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_models(family, dtype, device, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    # Loading keeps some modules in float32.
    narrow = type(model).from_pretrained(tmp_path, dtype=getattr(torch, dtype)).to(device)
    reference, enabled = copy.deepcopy(narrow).float(), enable(narrow)
    compare(reference, padded_chunks_and_steps, enabled=enabled, max_error=BF16_ERROR)


@pytest.mark.parametrize(("family", "row_bytes"), [(name, 528 if name == "glm5_next" else 656) for name in FAMILIES])
def test_fp8_cache(family, row_bytes, device):
    model = tiny_model(family, device)
    enabled = enable(copy.deepcopy(model), cache_format="fp8")
    cache = compare(model, padded_chunks_and_steps, enabled=enabled, max_error=FP8_ERROR)
    assert cache.layers[-1].tensors["latents"][0, 0, 0].nbytes == row_bytes


@pytest.mark.parametrize("family", FAMILIES)
def test_long_prompts_go_in_pieces_that_cut_requests(family, device, monkeypatch):
    monkeypatch.setattr(_step, "CHUNK_ROWS", 37)
    compare(tiny_model(family, device), padded_chunks_and_steps)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"q_lora_rank": None}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"attention_bias": True, "attn_implementation": "eager"}),
        ("deepseek_v32", {"index_head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 3}),
        ("glm5_next", {"index_kpool": 1}),
        ("glm5_next", {"index_kpool": 3, "index_kpool_always_select_tail": False}),
        ("glm5_next", {"index_kpool": 16, "index_topk": 64}),
    ],
    ids=str,
)
def test_other_configurations(family, changes, device):
    compare(tiny_model(family, device, **changes), padded_chunks_and_steps)


@pytest.mark.parametrize("family", FAMILIES)
def test_cropping_and_going_on_with_other_tokens(family, device):
    ids, mask = prompts([90, 77], device)

    def scenario(model):
        cache = transformers.DynamicCache(config=model.config)
        cache.activate_past_recording()
        feed(model, ids, mask, [50, 90], cache).crop(-35)
        assert cache.get_seq_length() == 55
        feed(model, ids.flip(1), mask, [56, 90], cache)

    compare(croppable_model(family, device), scenario)


def test_the_deepest_crop_of_pools_leaves_no_trace(device, monkeypatch):
    monkeypatch.setattr(_cache.PagedLayer, "max_crop", 30)
    model, (ids, mask) = enable(croppable_model("glm5_next", device)), prompts([81, 80, 79, 78], device)
    straight, cropped = feed(model, ids, mask, [51]), feed(model, ids, mask, [51, 81])
    cropped.crop(-30)
    with pytest.raises(ValueError, match="go back 30 tokens from the longest it has been, which is 81, but not to 50"):
        cropped.crop(-1)
    first, second = (model(ids[:, -30:].flip(1), attention_mask=mask, **{CACHE: c}).logits for c in (straight, cropped))
    assert torch.equal(first, second)


@pytest.mark.parametrize("family", FAMILIES)
def test_repeating_and_selecting_requests(family, device):
    ids, mask = prompts([80, 63], device)
    chosen = torch.tensor([3, 0, 2], device=device)

    def scenario(model):
        cache = feed(model, ids, mask, [50])
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(chosen)
        feed(model, prompts([80] * 3, device)[0], mask[chosen // 2], [79, 80], cache)

    compare(croppable_model(family, device), scenario)


@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_reordering_moves_index_keys_too(family, device):
    """Beams differ in too few tokens to show that in their selections."""
    ids, mask = prompts([80, 63], device)

    def scenario(model):
        cache = feed(model, ids, mask, [50])
        cache.reorder_cache(torch.tensor([1, 0], device=device))
        feed(model, ids.flip(0), mask.flip(0), [80], cache)

    compare(tiny_model(family, device), scenario)


@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_a_copied_cache_is_independent_and_a_reset_one_is_empty(family, device):
    model, (ids, mask) = enable(croppable_model(family, device)), prompts([60, 60], device)
    cache = feed(model, ids, mask, [50])
    saved = copy.deepcopy(cache)
    expected = model(ids[:, 50:], **{CACHE: cache}).logits
    cache.reset()
    assert torch.equal(model(ids[:1].flip(1), **{CACHE: cache}).logits, model(ids[:1].flip(1)).logits)
    assert torch.equal(model(ids[:, 50:], **{CACHE: saved}).logits, expected)


def test_a_cache_without_a_configuration_and_positional_arguments(device):
    ids, mask = prompts([60, 41], device)
    model = enable(tiny_model("deepseek_v32", device))
    cache = transformers.DynamicCache()
    hidden = model.model(None, mask, None, cache, model.model.embed_tokens(ids)).last_hidden_state
    assert torch.equal(model.lm_head(hidden), model(ids, attention_mask=mask).logits)
    assert cache.get_seq_length(1) == 60


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast(family, device):
    model = tiny_model(family, device)
    enabled = enable(copy.deepcopy(model))
    enabled.forward = torch.autocast(device, torch.bfloat16)(enabled.forward)
    compare(model, padded_chunks_and_steps, enabled=enabled, max_error=BF16_ERROR)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("large", ["absorbed queries", "latents"])
def test_absorbed_intermediates_beyond_float16(large, autocast, device):
    """The scales cancel, so the model's own queries, keys and values stay in range."""
    model, (ids, _) = tiny_model("deepseek_v3", device, num_hidden_layers=1), prompts([40], device)
    attention = model.model.layers[0].self_attn
    if large == "absorbed queries":
        attention.kv_a_layernorm.weight /= 2**12
        attention.kv_b_proj.weight *= 2**12
        attention.q_b_proj.weight *= 2**8
        attention.scaling /= 2**8
    else:  # 65,504 rounds up to 65,536 in bf16.
        attention.kv_a_layernorm.register_forward_hook(lambda module, args, x: x.sign() * 65504)
        attention.kv_b_proj.weight /= 2**10
        attention.q_b_proj.weight /= 2**6
    with torch.autocast(device, torch.float16, enabled=autocast):
        expected = (model if autocast else model.half())(ids).logits
        assert 0 < relative_errors(enable(model)(ids).logits, expected).max() <= F32_ERROR


def test_autocast_for_the_prompt_alone(device):
    model, (ids, mask) = croppable_model("glm5_next", device), prompts([50, 41], device)
    enabled = enable(copy.deepcopy(model))

    def scenario(model):
        with torch.autocast(device, torch.bfloat16, enabled=model is enabled):
            cache = feed(model, ids, mask, [42])
        feed(model, ids, mask, [50], cache)

    compare(model, scenario, enabled=enabled, max_error=BF16_ERROR)


@pytest.mark.parametrize("family", FAMILIES)
def test_forks_made_of_shallow_copies_of_the_layers(family, device):
    model, (ids, mask) = enable(croppable_model(family, device)), prompts([60, 47], device)

    def logits(duplicate):
        with torch.inference_mode():
            first = feed(model, ids, mask, [42])
        second = copy.copy(first)
        second.layers = [duplicate(layer) for layer in first.layers]
        feed(model, ids, mask, [51], first)
        second.crop(-5)
        feed(model, ids.flip(1), mask, [51], second)
        return torch.cat([model(ids[:, 51:], attention_mask=mask, **{CACHE: c}).logits for c in (first, second)])

    assert torch.equal(logits(copy.copy), logits(copy.deepcopy))


def test_an_image_in_the_prompt(device):
    model, (ids, mask) = tiny_model("glm5_next", device), prompts([60], device)
    ids[0, 10], ids[0, 11:15] = model.config.image_start_token_id, model.config.image_token_id
    image = {"pixel_values": torch.randn(16, 24).to(device), "image_grid_thw": torch.tensor([[1, 4, 4]]).to(device)}
    compare(model, lambda model: model(ids, attention_mask=mask, **image))
