"""Padding wherever it stands. `compare` checks the logits at padded positions too."""

import pytest

from hugging_face.replay import F32_ERROR, compare, relative_errors
from hugging_face.tiny import CACHE, FAMILIES, feed, prompts, tiny_model, torch
from sparsemla.integrations.transformers import _step, enable
from sparsemla.integrations.transformers._release import INDEXERS_DROP_PADDING

POOLS_HOLD_PADDING = "before Transformers 5.26, glm5_next pools padding"
FAMILIES_WITH_HOLES = FAMILIES if INDEXERS_DROP_PADDING else [name for name in FAMILIES if name != "glm5_next"]


@pytest.mark.parametrize("family", FAMILIES)
def test_right_padding(family, device):
    ids, mask = prompts([70, 41, 1], device)
    model = tiny_model(family, device, attention_bias=True)
    compare(model, lambda model: model(ids.flip(1), attention_mask=mask.flip(1)))


@pytest.mark.parametrize("chunk_rows", [37, _step.CHUNK_ROWS])
@pytest.mark.parametrize("family", FAMILIES_WITH_HOLES)
def test_holes(family, chunk_rows, device, monkeypatch):
    monkeypatch.setattr(_step, "CHUNK_ROWS", chunk_rows)
    ids, mask = prompts([80, 80, 62], device)
    mask[0, 31:45] = mask[1, 70:] = mask[1, 3] = mask[:, 78] = 0
    compare(tiny_model(family, device), lambda model: feed(model, ids, mask, [40, 77, 79, 80]))


@pytest.mark.parametrize("family", FAMILIES_WITH_HOLES)
def test_generating_after_right_padding(family, device):
    ids, mask = prompts([4], device)[0], torch.tensor([[1, 1, 1, 0]], device=device)
    model = tiny_model(family, device)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, attention_mask=mask, **options)
    found = enable(model).generate(ids, attention_mask=mask, **options)
    assert 0 < relative_errors(torch.cat(found.logits), torch.cat(expected.logits)).max() <= F32_ERROR


@pytest.mark.parametrize("family", FAMILIES_WITH_HOLES)
def test_a_step_of_padding_alone(family, device):
    ids, mask = prompts([12, 9], device)
    mask[:, 10] = 0

    def logits(model):
        cache = feed(model, ids, mask, [10])
        steps = [model(ids[:, n : n + 1], attention_mask=mask[:, : n + 1], **{CACHE: cache}).logits for n in (10, 11)]
        return torch.cat(steps)

    expected = logits(tiny_model(family, device))
    assert 0 < relative_errors(logits(enable(tiny_model(family, device))), expected).max() <= F32_ERROR


@pytest.mark.parametrize("family", FAMILIES)
def test_a_first_chunk_of_nothing_but_padding(family, device):
    model, (ids, mask) = enable(tiny_model(family, device, index_topk=128)), prompts([70, 50], device)
    cache = feed(model, ids[1:], mask[1:], [15, 69])
    logits = model(
        ids[1:, -1:], attention_mask=mask[1:], position_ids=mask[1:].sum(1)[None] - 1, **{CACHE: cache}
    ).logits
    expected = tiny_model(family, device, index_topk=128)(ids[1:, -50:]).logits[:, -1:]
    assert relative_errors(logits, expected).max() <= F32_ERROR


@pytest.mark.skipif(INDEXERS_DROP_PADDING, reason="this release's pools hold no padding")
def test_pools_that_would_hold_padding_are_refused(device):
    model, (ids, mask) = enable(tiny_model("glm5_next", device)), prompts([12, 9], device)
    with pytest.raises(ValueError, match=POOLS_HOLD_PADDING):
        model.generate(ids, attention_mask=mask.flip(1), max_new_tokens=2)
    with pytest.raises(ValueError, match=POOLS_HOLD_PADDING):
        feed(model, ids, mask, [1])
