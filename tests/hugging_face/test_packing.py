"""Several sequences in one row."""

import pytest

from hugging_face.replay import F32_ERROR, compare, relative_errors
from hugging_face.tiny import CACHE, prompts, tiny_model, torch, transformers
from sparsemla.integrations.transformers import _step, enable
from sparsemla.integrations.transformers._release import INDEXERS_READ_OFFSETS

# Of one token, of exactly a page, and of more.
LENGTHS = [30, 1, 64, 70, 5]
IDS, _ = prompts([12])
POSITIONS, OFFSETS = torch.arange(12)[None] % 7, torch.tensor([0, 7, 12])


def packed(device):
    """Return the ids, and the other arguments as `DataCollatorWithFlattening` makes them."""
    ids = prompts([sum(LENGTHS)], device)[0]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": part.tolist()} for part in ids[0].split(LENGTHS)])
    marks = {name: batch[name].to(device) for name in ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")}
    return ids, marks | {"use_cache": False}


@pytest.mark.parametrize(
    "family", ["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "hy_v4", "longcat_flash", "mistral_large4"]
)
def test_as_the_unchanged_model(family, device, monkeypatch):
    monkeypatch.setattr(_step, "CHUNK_ROWS", 97)
    ids, options = packed(device)
    compare(tiny_model(family, device), lambda model: model(ids, **options))


@pytest.mark.parametrize("implementation", ["sdpa", "flash_attention_2"])
def test_as_each_sequence_alone(implementation, device):
    model, (ids, options) = tiny_model("deepseek_v3", device), packed(device)
    expected = torch.cat([model(part).logits for part in ids.split(LENGTHS, dim=1)], dim=1)
    model.config._attn_implementation_internal = implementation
    assert 0 < relative_errors(enable(model)(ids, **options).logits, expected).max() <= F32_ERROR


@pytest.mark.parametrize("rows", [1, 2])
def test_positions_alone_with_a_hook_for_each_row(rows, device):
    model, (ids, _) = tiny_model("deepseek_v3", device), prompts([40, 40], device)
    positions = torch.arange(40, device=device) % torch.tensor([[13], [29]], device=device)[:rows]
    gains = torch.tensor([1.0, 0.5], device=device).view(2, 1, 1, 1)
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, y: y * gains)
    compare(model, lambda model: model(ids, position_ids=positions, use_cache=False))


def test_short_sequences_beside_a_long_one_take_only_their_own_pages():
    starts = torch.arange(1000)[None] < 100
    table = _step.Step.from_starts(starts, "bf16").packed_pages
    assert table[table >= 0].tolist() == list(range(99 + 15))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"use_cache": None}, "with an attention_mask or a cache"),
        ({CACHE: transformers.DynamicCache()}, "with an attention_mask or a cache"),
        ({"attention_mask": torch.ones_like(IDS)}, "with an attention_mask or a cache"),
        ({"position_ids": None}, "without position_ids that start again"),
        ({"position_ids": torch.arange(12)[None] % 6}, "mark different sequences"),
        ({"cu_seq_lens_q": torch.tensor([0, 7])}, r"must rise from 0 to the number of tokens, 12, but is \[0, 7\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 13, 12])}, "must rise from 0"),
        ({"cu_seq_lens_k": torch.tensor([0, 6, 12])}, "cu_seq_lens_k must equal"),
        ({"input_ids": IDS.repeat(2, 1)}, "a batch of one row, but the input has 2"),
    ],
)
def test_boundaries_that_the_unchanged_model_would_ignore_or_misread(arguments, message):
    good = {"input_ids": IDS, "position_ids": POSITIONS, "cu_seq_lens_q": OFFSETS, "use_cache": False}
    with pytest.raises(ValueError, match=message):
        enable(tiny_model("deepseek_v3"))(**good | arguments)


def test_positions_alone_in_a_sparse_model(no_gradients):
    model = tiny_model("deepseek_v32", index_topk=4)
    if INDEXERS_READ_OFFSETS:
        with pytest.raises(ValueError, match="without cu_seq_lens_q, since deepseek_v32"):
            enable(model)(IDS, position_ids=POSITIONS, use_cache=False)
    else:
        compare(model, lambda model: model(IDS, position_ids=POSITIONS, use_cache=False))


@pytest.mark.parametrize("positions", [POSITIONS.repeat(2, 1), POSITIONS + (torch.arange(12) >= 7)])
def test_positions_that_flash_attention_would_misread(positions):
    model, ids = enable(tiny_model("deepseek_v3")), IDS.expand(len(positions), -1)
    model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(ValueError, match="by FlashAttention unless"):
        model(ids, attention_mask=torch.ones_like(ids), position_ids=positions, use_cache=False)


@pytest.mark.parametrize("family", ["glm5_next", "kimi_linear"])
def test_linear_attention_is_refused(family):
    with pytest.raises(ValueError, match=f"in {family}, whose linear attention"):
        enable(tiny_model(family))(IDS, position_ids=POSITIONS, use_cache=False)
