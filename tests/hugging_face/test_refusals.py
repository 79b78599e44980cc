"""What the integration cannot do is an error that names the cause."""

import copy

import pytest

from hugging_face.tiny import (
    CACHE,
    FAMILIES,
    GROUPED_FAMILIES,
    INDEXED_FAMILIES,
    OTHER_FAMILIES,
    feed,
    prompts,
    tiny_model,
    torch,
    transformers,
)
from sparsemla.integrations.transformers import enable

IDS, MASK = prompts([12, 9])


@pytest.fixture
def model():
    return enable(tiny_model("glm_moe_dsa"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lora_rank": 256}, "kv_lora_rank=256 is not supported; these are: 512"),
        ({"qk_rope_head_dim": 32}, "qk_rope_head_dim=32 is not supported; these are: 0, 64"),
        ({"index_head_dim": 96}, "index_head_dim=96 is not supported; these are: 32, 64, 128"),
        ({"index_n_heads": 129}, "index_n_heads=129 is not supported; these are: 1 to 128"),
    ],
)
def test_other_sizes_are_refused_and_the_model_still_works(changes, message):
    model = tiny_model("deepseek_v32", **changes)
    expected = model(IDS).logits
    with pytest.raises(ValueError, match=message):
        enable(model)
    assert torch.equal(model(IDS).logits, expected)


def test_wrong_arguments(model):
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, but is a str"):
        enable("deepseek-ai/DeepSeek-V3.2")
    with pytest.raises(ValueError, match="cache_format='int4' is not supported; these are: 'bf16', 'fp8'"):
        enable(model, cache_format="int4")
    remote_code = type("DeepseekV3Model", (torch.nn.Module,), {})()
    with pytest.raises(ValueError, match=r"DeepseekV3Model is not supported; these are: .*not trust_remote_code"):
        enable(remote_code)


def test_another_model_type():
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=10)
    with pytest.raises(ValueError, match=r"GPT2Model \(gpt2\) is not supported; these are: ") as refusal:
        enable(transformers.GPT2Model(config))
    names = sorted(FAMILIES + OTHER_FAMILIES + GROUPED_FAMILIES + INDEXED_FAMILIES)
    assert f"these are: {', '.join(names)}, as " in str(refusal.value)


def test_other_releases(model, monkeypatch):
    monkeypatch.setattr("sparsemla.integrations.transformers._release.transformers.__version__", "5.9.0")
    with pytest.raises(ImportError, match=r"5\.17 or later is needed, but 5\.9\.0"):
        enable(model)
    monkeypatch.setattr("sparsemla.integrations.transformers._release.transformers.__version__", "6.0.0.dev0")
    with pytest.warns(UserWarning, match=r"but 6\.0\.0\.dev0 is installed"):
        enable(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, "keeps no attention weights"),
        ({"is_causal": False}, "is_causal is False"),
        ({"attention_mask": torch.ones(2, 1, 12, 12)}, r"= \[2, 12\], not \[2, 1, 12, 12\]"),
        ({"attention_mask": MASK[:, 1:]}, r"= \[2, 12\], not \[2, 11\]"),
        ({"attention_mask": {}}, "not a dict"),
        ({"position_bias": torch.ones(2, 4, 12, 12)}, "takes no position_bias"),
    ],
)
def test_calls(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model(IDS, **arguments)


def test_other_kinds_of_cache(model):
    with pytest.raises(ValueError, match="needs a DynamicCache or a StaticCache, not a Cache"):
        model(IDS, **{CACHE: transformers.Cache(layers=[])})
    cache = transformers.DynamicCache()
    cache.offloading = True  # The constructor's argument needs a GPU.
    with pytest.raises(ValueError, match="not an offloaded one"):
        model(IDS, **{CACHE: cache})


def test_caches_that_do_more_than_store(model):
    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys.round(), values.round(), *args, **kwargs)

    with pytest.raises(ValueError, match=r"never call Rounding\.update"):
        model(IDS, **{CACHE: Rounding()})
    with pytest.raises(ValueError, match="not a DynamicSlidingWindowLayer"):
        enable(tiny_model("deepseek_v3", sliding_window=4))(IDS)


def test_a_cache_is_not_copied_through_its_keys_and_values(model):
    cache = feed(model, IDS, MASK, [8])
    with pytest.raises(AttributeError, match="pages in place of keys and values"):
        transformers.DynamicCache(cache)
    with pytest.raises(AttributeError, match="pages in place of keys and values"):
        cache.layers[0].values = torch.zeros(2, 1, 8, 64)


def test_other_attention_implementations(model):
    model.config._attn_implementation_internal = "streaming"
    with pytest.raises(ValueError, match="attn_implementation 'streaming' is not supported"):
        model(IDS)


def test_a_layer_that_is_not_causal(model):
    model.model.layers[1].self_attn.is_causal = False
    with pytest.raises(ValueError, match="is_causal is False in layer 1"):
        model(IDS)


def test_caches_do_not_pass_between_formats(model):
    unchanged = tiny_model("glm_moe_dsa")
    with pytest.raises(ValueError, match="filled without sparsemla"):
        feed(model, IDS, MASK, [12], feed(unchanged, IDS, MASK, [8]))
    cache = feed(model, IDS, MASK, [8])
    with pytest.raises(ValueError, match="only a model passed to enable"):
        feed(unchanged, IDS, MASK, [12], cache)
    with pytest.raises(ValueError, match="the cache's format is 'bf16', but the model's is 'fp8'"):
        feed(enable(model, cache_format="fp8"), IDS, MASK, [12], cache)


def test_a_call_must_agree_with_its_cache_and_a_refusal_leaves_it_usable(model):
    cache = feed(model, IDS, MASK, [8])
    untouched = copy.deepcopy(cache)
    with pytest.raises(ValueError, match="must mark the 8 cached tokens as it did"):
        model(IDS[:, 8:], **{CACHE: cache})
    with pytest.raises(ValueError, match="the cache holds 2 sequences, but the input has 1"):
        model(IDS[:1, 8:], attention_mask=MASK[:1], **{CACHE: cache})
    first, second = (model(IDS[:, 8:], attention_mask=MASK, **{CACHE: c}).logits for c in (cache, untouched))
    assert torch.equal(first, second)


def test_a_cache_left_by_an_interrupted_pass(model):
    def interrupt(module, args):
        raise MemoryError

    cache = feed(model, IDS, MASK, [4])
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(MemoryError):
        feed(model, IDS, MASK, [8], cache)
    with pytest.raises(ValueError, match="layers hold 8 and 4 tokens"):
        feed(model, IDS, MASK, [12], cache)


def test_training(model):
    loss = model(IDS, labels=IDS).loss
    assert loss.isfinite()
    with pytest.raises(RuntimeError, match="has no backward pass"):
        loss.backward()
    with pytest.raises(ValueError, match=r"no attention_dropout, which is 0\.1"):
        enable(tiny_model("deepseek_v3", attention_dropout=0.1)).train()(IDS)


@pytest.mark.parametrize("name", ["q_b_proj", "kv_a_layernorm", "kv_b_proj"])
def test_training_what_a_hook_adds(name):
    model, shift = enable(tiny_model("deepseek_v3").requires_grad_(False)), torch.zeros(1, requires_grad=True)
    getattr(model.model.layers[-1].self_attn, name).register_forward_hook(lambda module, args, x: x + shift)
    with pytest.raises(RuntimeError, match="has no backward pass"):
        model(IDS, labels=IDS).loss.backward()


def test_training_a_fused_norm():
    model = enable(tiny_model("deepseek_v3").requires_grad_(False))
    model.model.layers[-1].self_attn.kv_a_layernorm.requires_grad_()
    with pytest.raises(RuntimeError, match="has no backward pass"):
        model(IDS, labels=IDS).loss.backward()


def test_float64(model):
    with pytest.raises(TypeError, match=r"not torch\.float64"):
        model.double()(IDS)


def test_a_layer_called_alone(model):
    with pytest.raises(ValueError, match="within a call of the whole model"):
        model.model.layers[0](torch.zeros(1, 3, model.config.hidden_size))


def test_shared_indices_without_a_source():
    with pytest.raises(ValueError, match="layer 0 shares its indices"):
        enable(tiny_model("glm_moe_dsa", indexer_types=["shared", "full", "full"]))(IDS)
