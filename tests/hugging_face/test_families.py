"""Each further family against its unchanged model, and what only one of them has."""

import copy

import pytest

from hugging_face.replay import BF16_ERROR, F32_ERROR, FP8_ERROR, compare, relative_errors
from hugging_face.tiny import OTHER_FAMILIES, feed, prompts, tiny_model, torch
from sparsemla.integrations.transformers import enable

# Their attention is more than DeepSeek-V3's under another name.
DISTINCT = ["bailing_hybrid", "deepseek_v2", "hy_v4", "kimi_linear", "longcat_flash", "mistral_large4"]


def padded_chunks_and_steps(model):
    """The first call holds only padding of the last request, and the caches outgrow their first page."""
    return feed(model, *prompts([70, 61, 38], model.device), [20, 68, 69, 70])


def attentions(model):
    return [module for module in model.modules() if "kv_b_proj" in module._modules]


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_left_padding_chunks_and_decode(family, device):
    assert compare(tiny_model(family, device), padded_chunks_and_steps).get_seq_length() == 70


@pytest.mark.parametrize("family", DISTINCT)
def test_right_padding_and_holes_without_a_cache(family, device):
    ids, mask = (tensor.flip(1) for tensor in prompts([50, 41], device))
    mask[0, 10:14] = 0
    model = tiny_model(family, device, attention_bias=True)
    compare(model, lambda model: model(ids, attention_mask=mask, use_cache=False))


@pytest.mark.parametrize("family", [*DISTINCT, "hy_v4_vl"])
def test_beams(family, device):
    ids, mask = prompts([40, 29], device)
    options = {"attention_mask": mask, "num_beams": 2, "max_new_tokens": 4}
    assert compare(tiny_model(family, device), lambda model: model.generate(ids, **options)).shape == (2, 44)


@pytest.mark.parametrize("family", DISTINCT)
def test_bf16_models(family, device, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    narrow = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16).to(device)  # Keeps some modules in float32.
    compare(copy.deepcopy(narrow).float(), padded_chunks_and_steps, enabled=enable(narrow), max_error=BF16_ERROR)


@pytest.mark.parametrize("family", DISTINCT)
def test_fp8_cache(family, device):
    model = tiny_model(family, device)
    enabled = enable(copy.deepcopy(model), cache_format="fp8")
    compare(model, padded_chunks_and_steps, enabled=enabled, max_error=FP8_ERROR)


@pytest.mark.parametrize("family", ["axk1", "glm4_moe_lite", "youtu"])
def test_rotation_of_halves(family, device):
    compare(tiny_model(family, device, rope_interleave=False), padded_chunks_and_steps)


@pytest.mark.parametrize("family", ["hy_v4", "longcat_flash", "mistral_large4"])
def test_a_hook_that_gives_the_absorbed_projection_a_bias(family, device):
    """Beside a sink, the keys' bias no longer cancels and the values' bias is not added whole."""

    def hook(module, args, y):
        return y + torch.arange(y.shape[-1], device=y.device).sin()

    model = tiny_model(family, device)
    for attention in attentions(model):
        attention.kv_b_proj.register_forward_hook(hook)
    compare(model, padded_chunks_and_steps)


def test_padding_beside_sinks(device):
    """`compare` leaves padding out under eager attention, which is all that hy_v4 has."""
    model, (ids, mask) = tiny_model("hy_v4", device), prompts([20, 11], device)
    mask[0, 5:8] = 0
    expected = model(ids, attention_mask=mask).logits
    assert 0 < relative_errors(enable(model)(ids, attention_mask=mask).logits, expected).max() <= F32_ERROR


def test_layers_that_reuse_latents_store_none(device):
    cache = padded_chunks_and_steps(enable(tiny_model("mistral_large4", device)))
    stored = [sorted(getattr(layer, "tensors", [])) for layer in cache.layers]
    assert stored == [["index", "latents"], ["index", "latents"], ["index"], []]


def test_an_image_has_three_coordinates(device):
    model, (ids, _) = tiny_model("hy_v4_vl", device), prompts([50], device)
    ids[0, 10:16] = model.config.image_token_id
    image = {
        "pixel_values": torch.randn(16, 12).to(device),
        "image_grid_thw": torch.tensor([[1, 4, 4]]).to(device),
        "mm_token_type_ids": (ids == model.config.image_token_id).int(),
    }
    compare(model, lambda model: model(ids, **image))


def test_training_the_sinks_is_refused():
    model, (ids, _) = enable(tiny_model("hy_v4").requires_grad_(False)), prompts([12])
    attentions(model)[-1].sinks.requires_grad_()
    with pytest.raises(RuntimeError, match="has no backward pass"):
        model(ids, labels=ids).loss.backward()
