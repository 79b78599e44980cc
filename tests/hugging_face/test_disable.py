"""`disable` gives back the model that `enable` was given."""

import pickle

import pytest

from hugging_face.tiny import feed, prompts, tiny_model, torch
from sparsemla.integrations.transformers import disable, enable

IDS, MASK = prompts([40, 31])


def logits(model):
    return model(IDS.to(model.device), attention_mask=MASK.to(model.device)).logits


@pytest.mark.parametrize("family", ["deepseek_v3", "glm5_next", "hy_v4"])
def test_there_and_back_and_there_again(family, device):
    model = tiny_model(family, device)
    original, enabled = logits(model), logits(enable(model))
    assert disable(enable(model)) is model
    assert torch.equal(logits(model), original)
    assert torch.equal(logits(disable(model)), original)
    assert not torch.equal(enabled, original)
    assert torch.equal(logits(enable(model)), enabled)


def test_no_trace_is_left_and_training_works():
    model = disable(enable(tiny_model("deepseek_v32")))
    assert b"sparsemla" not in pickle.dumps(model)
    model(IDS, labels=IDS).loss.backward()
    assert model.model.layers[0].self_attn.kv_b_proj.weight.grad.any()


def test_a_wrapper_from_before_enable_stays(no_gradients):
    model, calls = tiny_model("deepseek_v3"), []
    forward = model.model.forward
    model.model.forward = lambda **kwargs: calls.append(1) or forward(**kwargs)
    logits(disable(enable(model)))
    assert calls == [1]


def test_a_wrapper_from_after_enable_is_refused_and_nothing_changes(no_gradients):
    model = enable(tiny_model("deepseek_v3"))
    attention, expected = model.model.layers[1].self_attn, logits(model)
    forward = attention.forward
    attention.forward = lambda **kwargs: forward(**kwargs)
    with pytest.raises(ValueError, match=r"DeepseekV3Attention\.forward was replaced after enable"):
        disable(model)
    assert torch.equal(logits(model), expected)
    attention.forward = forward
    assert torch.equal(logits(disable(model)), logits(tiny_model("deepseek_v3")))


@pytest.mark.parametrize("enable_first", [False, True])
def test_offloaded_weights(enable_first, tmp_path, no_gradients):
    accelerate = pytest.importorskip("accelerate")
    model = tiny_model("hy_v4")
    original = logits(model)
    # A hook has the same modules called as offloading has. A fused norm rounds otherwise, which can change a selection.
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        enabled = logits(enable(tiny_model("hy_v4")))
    enable(accelerate.disk_offload(enable(model) if enable_first else model, tmp_path, execution_device="cpu"))
    torch.testing.assert_close(model(IDS, attention_mask=MASK).logits, enabled)
    torch.testing.assert_close(disable(model)(IDS, attention_mask=MASK).logits, original)


def test_an_earlier_cache_is_refused(no_gradients):
    model = enable(tiny_model("deepseek_v3"))
    cache = feed(model, IDS, MASK, [20])
    with pytest.raises(ValueError, match="only a model passed to enable"):
        feed(disable(model), IDS, MASK, [40], cache)


def test_wrong_arguments():
    with pytest.raises(TypeError, match=r"disable: model must be a torch\.nn\.Module"):
        disable("model")
    with pytest.raises(ValueError, match=r"disable: .*Linear is not supported; these are"):
        disable(torch.nn.Linear(1, 1))
