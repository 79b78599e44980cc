"""PEFT's adapters, on `kv_b_proj` and on everything around it."""

import copy

import pytest

from hugging_face.replay import BF16_ERROR, F32_ERROR, relative_errors
from hugging_face.tiny import CACHE, FAMILIES, prompts, tiny_model, torch
from sparsemla.integrations.transformers import _step, enable
from sparsemla.integrations.transformers._release import CACHES_EXPANDED_KEYS

peft = pytest.importorskip("peft")

ATTENTION = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
pytestmark = pytest.mark.filterwarnings("ignore:.*lora_bias")


def lora(**options):
    return peft.LoraConfig(**{"target_modules": [*ATTENTION, "wq_b", "wk"], "init_lora_weights": False} | options)


def adapted(family, device, *configs):
    """Return a model with the adapters "a" and "b". It selects every token, so that no cut amplifies errors."""
    model = peft.get_peft_model(tiny_model(family, device, index_topk=64), configs[0], adapter_name="a")
    for config in configs[1:]:
        model.add_adapter("b", config)
    return model.eval()


def assert_same(model, scenario):
    expected = scenario(model)
    assert 0 < relative_errors(scenario(enable(model)), expected).max() <= F32_ERROR


def generated_logits(model, **options):
    ids, mask = prompts([20, 13, 17], model.device)
    options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(input_ids=ids, attention_mask=mask, **options).logits)


@pytest.mark.parametrize(
    "config",
    [
        lora(),
        lora(lora_bias=True),
        lora(use_dora=True),
        lora(target_modules=["q_b_proj"], modules_to_save=["kv_b_proj", "indexer"]),
        peft.IA3Config(target_modules=ATTENTION, feedforward_modules=[], init_ia3_weights=False),
    ],
    ids=["lora", "bias", "dora", "modules_to_save", "ia3"],
)
def test_kinds_of_adapter(config, device):
    assert_same(adapted("deepseek_v32", device, config), generated_logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_large_bias_in_16_bits(dtype, device):
    model = adapted("deepseek_v32", device, lora(target_modules=["kv_b_proj"], lora_bias=True)).to(dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B.a.bias"):
            parameter.normal_(std=4)
    ids, _ = prompts([20, 20], device)
    expected = copy.deepcopy(model).float()(ids).logits
    cache = enable(model)(ids[:, :-1])[CACHE]
    assert relative_errors(model(ids[:, -1:], **{CACHE: cache}).logits, expected[:, -1:]).max() <= BF16_ERROR


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_for_each_request(family, device, monkeypatch):
    monkeypatch.setattr(_step, "CHUNK_ROWS", 23)
    model = adapted(family, device, lora(lora_bias=True), lora())
    assert_same(model, lambda model: generated_logits(model, adapter_names=["b", "__base__", "a"]))


def test_an_adapter_for_each_request_with_beams(device):
    model = adapted("deepseek_v32", device, lora(), lora())
    assert_same(model, lambda model: generated_logits(model, adapter_names=["b", "__base__", "a"], num_beams=2)[:6])


def test_an_adapter_that_starts_within_the_prompt(device):
    ids, _ = prompts([20, 20], device)
    targets = [name for name in ATTENTION if name != "kv_b_proj"]
    config = lora(target_modules=targets, alora_invocation_tokens=ids[0, 8:10].tolist(), task_type="CAUSAL_LM")
    assert_same(adapted("deepseek_v3", device, config), lambda model: model(ids).logits)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_another_adapter_on_a_filled_cache(family, device):
    model, (ids, _) = adapted(family, device, lora(), lora()), prompts([20], device)

    def scenario(model):
        cache = model(ids[:, :15], adapter_names=["a"])[CACHE]
        return model(ids[:, 15:], adapter_names=["b"], **{CACHE: cache}).logits

    if family == "deepseek_v32" and CACHES_EXPANDED_KEYS:
        with pytest.raises(ValueError, match="have changed since the cache was filled"):
            scenario(enable(model))
    else:
        assert_same(model, scenario)


def test_dropout_in_an_absorbed_adapter_is_refused(device):
    model = enable(adapted("deepseek_v3", device, lora(lora_dropout=0.5))).train()
    with pytest.raises(ValueError, match="one affine map"):
        model(prompts([20], device)[0])
