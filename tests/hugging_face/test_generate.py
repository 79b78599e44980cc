"""`generate` against the unchanged model, at every step."""

import itertools

import pytest

from hugging_face.replay import compare
from hugging_face.tiny import CACHE, FAMILIES, VOCABULARY, prompts, tiny_model, torch, transformers

tokenizers = pytest.importorskip("tokenizers")

NEW_TOKENS = 10


def generate(model, ids, mask, **options):
    return model.generate(ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "num_return_sequences": 2},
        {"prefill_chunk_size": 25},
    ],
    ids=["greedy", "beams", "sampling", "chunked"],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_left_padded_batch(family, options, device):
    ids, mask = prompts([60, 43], device)
    sequences = compare(tiny_model(family, device), lambda model: generate(model, ids, mask, **options))
    assert sequences.shape == (2 * options.get("num_return_sequences", 1), 60 + NEW_TOKENS)


def test_a_pipeline(device):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    texts = [" ".join(f"w{n}" for n in range(1, end)) for end in (60, 40)]

    def scenario(model):
        writer = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=device)
        return writer(texts, batch_size=2, max_new_tokens=NEW_TOKENS, return_tensors=True)

    results = compare(tiny_model("deepseek_v32", device), scenario)
    assert [len(result["generated_token_ids"]) for [result] in results] == [59 + NEW_TOKENS] * 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_second_turn_reuses_the_cache(family, device):
    ids, mask = prompts([60, 43], device)

    def scenario(model):
        first = generate(model, ids, mask, return_dict_in_generate=True)
        more = torch.cat([first.sequences, ids[:, -7:]], dim=1)
        generate(model, more, torch.nn.functional.pad(mask, (0, NEW_TOKENS + 7), value=1), **{CACHE: first[CACHE]})

    compare(tiny_model(family, device), scenario)


# Early exit fails in some releases of the unchanged sparse models.
@pytest.mark.parametrize(
    ("family", "drafts"), [*itertools.product(FAMILIES, ["prompt lookup", "assistant"]), ("deepseek_v3", "early exit")]
)
def test_rejected_drafts_are_cropped(family, drafts, device, monkeypatch):
    model, (ids, mask) = tiny_model(family, device), prompts([30], device)
    if getattr(model, "_is_stateful", False):
        pytest.skip(f"Transformers {transformers.__version__} has no assisted decoding for {family}")
    assistant = tiny_model("youtu", device)
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    options = {
        "prompt lookup": {"prompt_lookup_num_tokens": 5},
        "assistant": {"assistant_model": assistant},
        "early exit": {"assistant_early_exit": 1},
    }[drafts]
    crops, crop = [], transformers.Cache.crop
    monkeypatch.setattr(transformers.Cache, "crop", lambda cache, count: (crops.append(count), crop(cache, count)))
    compare(model, lambda model: generate(model, ids.repeat(1, 2), mask.repeat(1, 2), **options))
    assert min(crops) < 0
