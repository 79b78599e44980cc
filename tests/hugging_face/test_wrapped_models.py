"""Models as they are deployed: saved, compiled, spread over devices, or quantised."""

import copy
import pickle

import pytest

from hugging_face.replay import compare
from hugging_face.tiny import feed, prompts, tiny_model, torch
from sparsemla.integrations.transformers import enable

pytestmark = pytest.mark.usefixtures("no_gradients")


def chunks_and_a_step(model, device="cpu"):
    return feed(model, *prompts([70, 51], device), [40, 69, 70])


def test_saving_gives_the_unchanged_model(tmp_path):
    model, (ids, _) = tiny_model("glm_moe_dsa"), prompts([40])
    expected = model(ids).logits
    enable(model).save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(ids).logits, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(duplicate):
    model = enable(tiny_model("glm_moe_dsa"))
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.zero_()
    compare(tiny_model("glm_moe_dsa"), chunks_and_a_step, enabled=twin)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_torch_compile_runs_attention_outside_the_graph(family):
    model, (ids, mask) = enable(tiny_model(family, num_hidden_layers=1)), prompts([40, 31])
    compiled = torch.compile(model, backend="eager")
    assert torch.equal(compiled(ids, attention_mask=mask).logits, model(ids, attention_mask=mask).logits)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
def test_weights_offloaded_to_disk(family, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = tiny_model(family)
    offloaded = accelerate.disk_offload(copy.deepcopy(model), tmp_path, execution_device="cpu")
    compare(model, chunks_and_a_step, enabled=enable(offloaded))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_layers_on_two_devices_share_indices(device):
    def to_cpu(value):
        return value.cpu() if isinstance(value, torch.Tensor) else value

    def enter(module, args, kwargs):
        return torch.utils._pytree.tree_map(to_cpu, (args, kwargs))

    def leave(module, args, output):
        return output[0].to(device), output[1]

    model = tiny_model("glm_moe_dsa", device)
    spread = enable(copy.deepcopy(model))
    layer = spread.model.layers[1].cpu()
    layer.register_forward_pre_hook(enter, with_kwargs=True)
    layer.register_forward_hook(leave)
    compare(model, lambda model: chunks_and_a_step(model, device), enabled=spread)


def test_offloading_after_enable(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = tiny_model("glm_moe_dsa")
    offloaded = accelerate.disk_offload(enable(copy.deepcopy(model)), tmp_path, execution_device="cpu")
    compare(model, chunks_and_a_step, enabled=enable(offloaded))


def quantise(projection, *, activations):
    def to_fp8(x):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448
        return (x / scale).to(torch.float8_e4m3fn), scale

    def forward(x):
        if activations:
            x, scale = to_fp8(x)
            x = x.float() * scale
        return x @ (projection.weight.float() * projection.scale).T

    projection.weight.data, projection.scale = to_fp8(projection.weight)
    projection.forward = forward


@pytest.mark.parametrize("activations", [False, True])
def test_a_linear_layer_quantised_in_place(activations):
    """Absorbed, it has no activations to round, so the reference has the same weights in float32."""
    model = tiny_model("deepseek_v3", num_hidden_layers=1)
    enabled = enable(copy.deepcopy(model))
    projection = enabled.model.layers[0].self_attn.kv_b_proj
    quantise(projection, activations=activations)
    model.model.layers[0].self_attn.kv_b_proj.weight.copy_(projection.weight.float() * projection.scale)
    compare(model, chunks_and_a_step, enabled=enabled)
