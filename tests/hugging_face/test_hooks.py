"""Hooks and replaced code have the effect that they have on the unchanged model, or are refused."""

import copy
import functools
import sys

import pytest

from hugging_face.replay import compare
from hugging_face.tiny import feed, prompts, tiny_model, torch
from sparsemla.integrations.transformers import enable

nn = torch.nn
IDS, MASK = prompts([12, 9])


def compare_changed(change, device, family="deepseek_v32", *, before_enable=False):
    """Apply `change` to the enabled and the unchanged model, and see that it matters."""
    model, (ids, mask) = tiny_model(family, device), prompts([40, 31], device)
    original, enabled = model(ids, attention_mask=mask).logits, copy.deepcopy(model)
    change(enabled if before_enable else enable(enabled))
    enable(enabled)

    def scenario(model):
        if model is not enabled:
            change(model)
        feed(model, ids, mask, [40], feed(model, ids, mask, [30, 39]))
        return model(ids, attention_mask=mask).logits

    assert (compare(model, scenario, enabled=enabled) - original)[:, -1].norm() > 0.05 * original[:, -1].norm()


def first(model, name=""):
    return model.model.layers[0].self_attn.get_submodule(name)


def ramp(x, dim=-1):
    shape = [1] * x.ndim
    shape[dim] = -1
    return torch.linspace(0.25, 1.25, x.shape[dim], device=x.device).view(shape)


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


class HalvedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


AFFINE_CHANGES = {
    "hook": lambda linear: linear.register_forward_hook(lambda module, args, y: y * ramp(y) + ramp(y)),
    "hook for each request": lambda linear: linear.register_forward_hook(lambda module, args, y: y * ramp(y, 0)),
    "pre-hook": lambda linear: linear.register_forward_pre_hook(lambda module, args: args[0].roll(1, -1) + 0.5),
    "forward": lambda linear: setattr(linear, "forward", lambda x: x @ linear.weight.T / 2 - 1),
    "bias": lambda linear: setattr(linear, "bias", nn.Parameter(linear.weight[:, 0] * 20)),
    "parametrization": lambda linear: nn.utils.parametrize.register_parametrization(linear, "weight", Halved()),
    "subclass": lambda linear: setattr(linear, "__class__", HalvedLinear),
}


@pytest.mark.parametrize("before_enable", [False, True])
@pytest.mark.parametrize("change", AFFINE_CHANGES)
def test_affine_changes_to_the_absorbed_projection(change, before_enable, device):
    compare_changed(
        lambda model: AFFINE_CHANGES[change](first(model, "kv_b_proj")), device, before_enable=before_enable
    )


@pytest.mark.parametrize("change", ["forward", "parametrization"])
@pytest.mark.parametrize("name", ["kv_a_layernorm", "indexer.k_norm"])
def test_a_changed_norm_is_called_and_not_fused(name, change, device):
    class Flipped(nn.Module):
        def forward(self, weight):
            return -weight

    def apply(model):
        norm = first(model, name)
        if change == "forward":
            norm.forward = lambda x: -type(norm).forward(norm, x)
        else:
            nn.utils.parametrize.register_parametrization(norm, "weight", Flipped())

    compare_changed(apply, device)


def test_a_global_hook(device):
    def hook(module, args, y):
        return y / 2 if getattr(module, "is_halved", False) else None

    with nn.modules.module.register_module_forward_hook(hook):
        compare_changed(lambda model: setattr(first(model, "kv_b_proj"), "is_halved", True), device)


def test_the_last_call_that_a_hook_sees_is_the_models_own(device):
    model, (ids, mask), seen = tiny_model("deepseek_v3", device), prompts([12, 9], device), []
    first(model, "kv_b_proj").register_forward_hook(lambda module, args, y: seen.append(y))
    model(ids, attention_mask=mask)
    enable(model)(ids, attention_mask=mask)
    torch.testing.assert_close(seen[-1], seen[0])


@pytest.mark.parametrize(
    "hook",
    [
        lambda y: y.tanh(),
        lambda y: y.clamp(-2, 2),
        lambda y: y / y.norm(dim=-1, keepdim=True),
        lambda y: torch.cat([y[..., :-8], y[..., -8:].abs()], dim=-1),
        lambda y: y * ramp(y, 2),
        lambda y: y.index_fill(2, torch.tensor([5], device=y.device), 0),
        lambda y: y - y.mean(2, keepdim=True),
        lambda y: y + y.new_ones(12, 1),
        lambda y: y.new_ones(2, 1, 12, y.shape[-1]),
    ],
    ids=[
        "tanh",
        "clamp",
        "norm",
        "one head",
        "by position",
        "one token",
        "across tokens",
        "fixed length",
        "fixed result",
    ],
)
def test_other_changes_to_the_absorbed_projection_are_refused(hook, device):
    model = enable(tiny_model("deepseek_v32", device))
    first(model, "kv_b_proj").register_forward_hook(lambda module, args, y: hook(y))
    with pytest.raises(ValueError, match=r"absorbs kv_b_proj, which must apply one affine map.* In layer 0"):
        model(IDS.to(device), attention_mask=MASK.to(device))


@pytest.mark.parametrize(
    "name",
    [
        "q_a_proj",
        "q_b_proj",
        "kv_a_proj_with_mqa",
        "kv_a_layernorm",
        "o_proj",
        "indexer.wq_b",
        "indexer.wk",
        "indexer.k_norm",
    ],
)
def test_hooks_that_index_requests_and_positions(name, device):
    def hook(module, args, y):
        y = y.clone()
        y[1, -8:] = -y[1, -8:]
        return y

    compare_changed(lambda model: first(model, name).register_forward_hook(hook), device)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm5_next"])
def test_a_later_pre_hook_on_the_decoder_sets_the_mask(family, no_gradients):
    model = enable(tiny_model(family))
    expected = model(IDS, attention_mask=MASK).logits
    model.get_decoder().register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"attention_mask": MASK}), with_kwargs=True
    )
    assert torch.equal(model(IDS).logits, expected)


def halve_attention(model):
    attention = first(model)
    forward = attention.forward
    attention.forward = lambda *args, **kwargs: (forward(*args, **kwargs)[0] / 2, None)


def test_a_wrapper_around_enabled_attention_survives_enable(device):
    compare_changed(halve_attention, device)


def test_enable_discards_no_forward(no_gradients):
    model = tiny_model("deepseek_v32")
    halve_attention(model)
    expected = model(IDS).logits
    with pytest.raises(ValueError, match=r"DeepseekV32Attention\.forward has been replaced"):
        enable(model)
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (first, "expand_kv"),
        (lambda model: type(first(model)), "expand_kv"),
        (lambda model: type(first(model)), "forward"),
        (lambda model: type(first(model, "indexer")), "forward"),
        (lambda model: sys.modules[type(model).__module__], "apply_rotary_pos_emb_interleave"),
    ],
)
def test_patches_to_code_that_is_never_called_are_refused(owner, name, monkeypatch):
    model = enable(tiny_model("deepseek_v32"))
    original = getattr(owner(model), name)
    monkeypatch.setattr(owner(model), name, functools.wraps(original)(lambda *args: original(*args)))
    with pytest.raises(ValueError, match=f"{name} has been replaced"):
        model(IDS)


@pytest.mark.parametrize(
    "change", [lambda mask: None, lambda mask: torch.ones(2, 1, 12, 12), lambda mask: mask.clone().fill_(True)]
)
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_a_hook_that_changes_a_layers_mask_is_refused(family, change):
    def hook(module, args, kwargs):
        return args, kwargs | {"attention_mask": change(kwargs["attention_mask"])}

    model = enable(tiny_model(family))
    model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    with pytest.raises(ValueError, match="uses or changes a layer's attention_mask"):
        model(IDS)


def test_attention_put_in_after_enable_is_refused_until_it_is_enabled():
    model = enable(tiny_model("deepseek_v3"))
    expected = model(IDS).logits
    model.model.layers[1].self_attn = tiny_model("deepseek_v3").model.layers[1].self_attn
    with pytest.raises(ValueError, match="a replaced module uses"):
        model(IDS)
    assert torch.equal(enable(model)(IDS).logits, expected)


@pytest.mark.parametrize("hook", [lambda indices: indices[..., :4], lambda indices: torch.zeros(2, 12, 1).int()])
def test_a_hook_that_changes_the_selection_is_refused(hook):
    model = enable(tiny_model("deepseek_v32"))
    first(model, "indexer").register_forward_hook(lambda module, args, indices: hook(indices))
    with pytest.raises(ValueError, match="on the indexer of layer 0 expects Transformers'"):
        model(IDS)


def test_a_hook_that_drops_tokens_is_refused():
    model = enable(tiny_model("deepseek_v3"))
    model.model.layers[0].register_forward_hook(lambda module, args, hidden: hidden[:, 2:])
    with pytest.raises(ValueError, match=r"got \[2, 12\] tokens, but attention got \[2, 10\]"):
        model(IDS)
