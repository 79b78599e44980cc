"""examples/continuous_batching.py against the unchanged model, and docs/guide.md against the example."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest

import sparsemla
from hugging_face.replay import F32_ERROR, MIN_OVERLAP, indexers, relative_errors
from hugging_face.tiny import TOP_K, VOCABULARY, prompts, tiny_model, torch

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "continuous_batching.py"
# Twelve pages in all, so some wait for pages that others have filled. Outputs cross the ends of pages.
PROMPT_LENGTHS, NEW_TOKENS = [190, 1, 124, 96, 60], 8


@pytest.fixture
def example():
    """The example's global names."""
    return runpy.run_path(str(EXAMPLE))["step"].__globals__


def make_requests(example):
    return [example["Request"](prompts([n])[0][0].tolist(), n + NEW_TOKENS, seed=n) for n in PROMPT_LENGTHS]


def record_rows(example, model, monkeypatch):
    """Return `{(seed, position): (each layer's selection, logits)}`, which the last row at each position fills."""
    rows, results, step, select = {}, [], example["step"], sparsemla.select

    def recording_select(*args, **kwargs):
        selection = select(*args, **kwargs)
        results.append(selection.indices)
        return selection

    def recording_step(model, attentions, requests, inputs, temperature):
        results.clear()
        with model.lm_head.register_forward_hook(lambda module, args, logits: results.append(logits)):
            outputs = step(model, attentions, requests, inputs, temperature)
        places = [(r.seed, r.cached + i) for r, fed in zip(requests, inputs, strict=True) for i in range(len(fed))]
        rows.update(zip(places, zip(*results, strict=True), strict=True))
        return outputs

    monkeypatch.setattr(sparsemla, "select", recording_select)
    example["step"] = recording_step
    return rows


def logits_given_selections(model, tokens, selections, overlaps):
    """Run the unchanged model. Each indexer's own choice is compared with the given one, and replaced by it."""
    pending = list(selections)

    def replace(module, args, theirs):
        ours = pending.pop(0)
        overlaps.append((ours[TOP_K:, :, None] == theirs[0, TOP_K:, None]).any(-1).float().flatten())
        return torch.where(ours < 0, ours[:, :1], ours)[None].to(theirs.dtype)

    hooks = [indexer.register_forward_hook(replace) for indexer in indexers(model)]
    logits = model(torch.tensor([tokens], device=model.device)).logits[0]
    for hook in hooks:
        hook.remove()
    return logits


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_loop_gives_the_unchanged_models_logits(example, temperature, device, monkeypatch):
    model, plain, drafted = tiny_model("deepseek_v32", device), make_requests(example), make_requests(example)
    example["serve"](model, plain, temperature=temperature, draft=lambda tokens: [])
    calls = []

    def right_then_wrong(tokens):
        calls.append(tokens)
        known = next(r.tokens for r in plain if r.tokens[0] == tokens[0])[len(tokens) :]
        return [known[0], *((token + 1) % VOCABULARY for token in known[1:])]

    rows = record_rows(example, model, monkeypatch)
    example["serve"](model, drafted, temperature=temperature, draft=right_then_wrong)
    assert len(calls) < 0.75 * len(drafted) * NEW_TOKENS  # Drafts were accepted.

    overlaps = []
    for request, length in zip(drafted, PROMPT_LENGTHS, strict=True):
        fed = request.tokens[:-1]
        *selections, logits = map(torch.stack, zip(*(rows[request.seed, p] for p in range(len(fed))), strict=True))
        assert 0 < relative_errors(logits, logits_given_selections(model, fed, selections, overlaps)).max() <= F32_ERROR
        positions = torch.arange(length - 1, length - 1 + NEW_TOKENS, device=device)
        seeds = torch.full_like(positions, request.seed)
        tokens, _ = sparsemla.sample(logits[positions], temperature=temperature, seed=seeds, offset=positions)
        assert request.tokens[length:] == tokens.tolist()
    assert torch.cat(overlaps).mean() >= MIN_OVERLAP


def test_a_request_that_can_never_fit(example):
    with pytest.raises(ValueError, match="a request needs 9 pages, but there are 8"):
        example["serve"](tiny_model("deepseek_v32"), [example["Request"]([1], 513)])


def test_the_script_runs(example, capsys):
    example["main"]()
    assert re.fullmatch(r"(after \d+ tokens: \[(\d+, ){7}\d+\]\n){4}", capsys.readouterr().out)


def test_the_guide_quotes_the_example():
    guide = (ROOT / "docs" / "guide.md").read_text(encoding="utf-8")
    source, blocks = EXAMPLE.read_text(encoding="utf-8"), re.findall(r"(?ms)^```python\n(.*?)^```", guide)
    assert blocks
    for block in blocks:
        assert any(textwrap.indent(block, " " * width) in source for width in (0, 4, 8)), block
