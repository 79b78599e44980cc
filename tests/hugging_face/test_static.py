"""A static cache, compiled or not, against the enabled model with a dynamic cache."""

import copy

import pytest

from hugging_face.replay import F32_ERROR, relative_errors
from hugging_face.tiny import (
    CACHE,
    FAMILIES,
    ONLY_POOLED_LAYERS,
    OTHER_FAMILIES,
    feed,
    prompts,
    tiny_model,
    torch,
    transformers,
)
from sparsemla.integrations.transformers import _step, disable, enable
from sparsemla.integrations.transformers._release import CACHES_EXPANDED_KEYS, INDEXERS_DROP_PADDING

# Tracing takes seconds a layer.
ONE_LAYER = {"num_hidden_layers": 1}
ONE_POOLED_LAYER = ONE_LAYER | {"layer_types": ["full_attention"], "indexer_types": ["full"]}
IDS, MASK = prompts([12, 9])


@pytest.fixture(autouse=True)
def forget_graphs(no_gradients):
    yield
    torch.compiler.reset()


class Graphs:
    """A back end that counts what it compiles."""

    def __init__(self):
        self.count = 0

    def __call__(self, graph, inputs):
        self.count += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def __deepcopy__(self, memo):  # `generate` copies its options.
        return self


def compiling(backend, mode=None):
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=mode)
    config._compile_all_devices = True
    return {"compile_config": config}


def static_cache(model, columns):
    return transformers.StaticCache(config=model.config, max_cache_len=columns)


def generate(model, ids, mask, **options):
    options = {"max_new_tokens": 6, "disable_compile": "compile_config" not in options} | options
    return model.generate(ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)


def assert_same(found, expected):
    """The CPU's sums do not depend on a cache's capacity. A GPU's splits do, which can change a rounding to bf16."""
    found, expected = (torch.cat(x.logits) if hasattr(x, "logits") else x for x in (found, expected))
    if found.is_cuda:
        assert relative_errors(found, expected).nan_to_num(0).max() <= F32_ERROR
        assert found.isfinite().all()
    else:
        torch.testing.assert_close(found, expected)


def logits_of(model, ids, mask, ends, cache, *, full_width=False):
    """Run the columns after those in the cache, in calls that stop at each of `ends`."""
    start, positions, logits = int(cache.get_seq_length()), (mask.cumsum(1) - 1).clamp(min=0), []
    for end in ends:
        new_ids, new_positions = ids[:, start:end].contiguous(), positions[:, start:end].contiguous()
        inputs = {"attention_mask": mask if full_width else mask[:, :end], "position_ids": new_positions, CACHE: cache}
        logits.append(model(new_ids, **inputs).logits)
        start = end
    return torch.cat(logits, dim=1)


def dynamic_logits(model, ids, mask, ends):
    return logits_of(model, ids, mask, ends, transformers.DynamicCache(config=model.config))


def addresses(cache):
    tensors = [(x.mask, x.length, x.tensors["latents"], *x._tables.values()) for x in cache.layers]
    return [tensor.data_ptr() for group in tensors for tensor in group]


@pytest.mark.parametrize("family", FAMILIES + OTHER_FAMILIES)
def test_generate(family):
    model, (ids, mask) = enable(tiny_model(family)), prompts([62, 33])
    assert_same(generate(model, ids, mask, cache_implementation="static"), generate(model, ids, mask))


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prefill_chunk_size": 13}], ids=["beams", "chunked"])
@pytest.mark.parametrize("family", ["deepseek_v3", "glm5_next"])
def test_other_ways_to_generate_with_fp8(family, options):
    model, (ids, mask) = enable(tiny_model(family), cache_format="fp8"), prompts([40, 22])
    expected = generate(model, ids, mask, **options)
    assert_same(generate(model, ids, mask, cache_implementation="static", **options), expected)


def test_pools_under_autocast():
    model, (ids, mask) = enable(tiny_model("glm5_next", **ONE_POOLED_LAYER)), prompts([40, 31])
    with torch.autocast("cpu"):
        assert_same(generate(model, ids, mask, cache_implementation="static"), generate(model, ids, mask))


def test_one_graph_serves_every_step_and_every_generate():
    model = tiny_model("glm_moe_dsa", num_hidden_layers=2, indexer_types=["full", "shared"])
    model, graphs, (ids, mask) = enable(model, cache_format="fp8"), Graphs(), prompts([61, 33])
    options, cache = compiling(graphs), static_cache(model, 90)

    expected = generate(model, ids, mask)
    assert_same(generate(model, ids, mask, **options, **{CACHE: cache}), expected)
    first_addresses = addresses(cache)

    more = torch.cat([expected.sequences, ids[:, -7:]], dim=1), torch.nn.functional.pad(mask, (0, 13), value=1)
    assert_same(generate(model, *more, **options, **{CACHE: cache}), generate(model, *more, **{CACHE: expected[CACHE]}))

    cache.reset()
    other = prompts([5, 30])
    expected = generate(model, *other)
    assert_same(generate(model, *other, **options, **{CACHE: cache}), expected)
    assert addresses(cache) == first_addresses

    assert_same(generate(model, *other, **options, cache_implementation="static", max_cache_len=90), expected)
    assert graphs.count == 1


def test_a_compiled_prompt_with_pools():
    """`generate` compiles the chunks of a prompt too. The first holds only padding of the second request."""
    model, graphs = enable(tiny_model("glm5_next", **ONE_POOLED_LAYER)), Graphs()
    ids, mask = prompts([42, 25])
    options = {"prefill_chunk_size": 14}
    found = generate(model, ids, mask, cache_implementation="static", **options, **compiling(graphs))
    assert_same(found, generate(model, ids, mask, **options))
    assert graphs.count == 2


def test_caches_of_other_sizes_share_a_graph():
    model, graphs = enable(tiny_model("deepseek_v32", **ONE_LAYER)), Graphs()
    expected = generate(model, IDS, MASK)
    for columns in (70, 130, 200):
        found = generate(model, IDS, MASK, cache_implementation="static", max_cache_len=columns, **compiling(graphs))
        assert_same(found, expected)
    assert graphs.count == 2


def test_compiled_calls_take_padding_anywhere_and_check_their_mask(monkeypatch):
    monkeypatch.setattr(_step, "CHUNK_ROWS", 7)
    model, graphs, (ids, mask) = enable(tiny_model("deepseek_v3", **ONE_LAYER)), Graphs(), prompts([20, 11, 20])
    mask[0, 6:9] = mask[2, 15:] = 0
    compiled, cache = torch.compile(model, backend=graphs, fullgraph=True), static_cache(model, 20)
    ends = [4, 8, 12, 16, 20]

    found = [logits_of(model, ids, mask, ends[:1], cache)]
    with pytest.raises(ValueError, match="must mark the cached tokens as it did"):
        logits_of(compiled, ids, torch.ones_like(mask), ends[1:2], cache, full_width=True)
    found.append(logits_of(compiled, ids, mask, ends[1:], cache, full_width=True))
    assert_same(torch.cat(found, dim=1), dynamic_logits(model, ids, mask, ends))
    with pytest.raises(ValueError, match="no room for the new tokens: its max_cache_len is too small"):
        compiled(ids[:, :4].clone(), attention_mask=mask, position_ids=ids[:, :4].clone(), **{CACHE: cache})
    assert graphs.count == 1


@pytest.mark.parametrize("family", ["deepseek_v3", "hy_v4", "glm5_next"])
def test_steps_of_padding(family, device):
    if family == "glm5_next" and not INDEXERS_DROP_PADDING:
        pytest.skip("this release's pools would hold the padding")
    model = enable(tiny_model(family, device, attention_bias=True, index_topk=32))
    ids, mask = prompts([32, 3], device)
    mask[0, 29] = mask[:, 30] = 0
    ends = range(28, 33)
    assert_same(logits_of(model, ids, mask, ends, static_cache(model, 32)), dynamic_logits(model, ids, mask, ends))


@pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa", "glm5_next"])
def test_an_uncompiled_step_reads_no_value_on_the_host(family, monkeypatch):
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    seen = set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.index.Tensor:  # Only a mask gives it a shape that depends on values.
                assert all(index is None or index.dtype != torch.bool for index in args[1])
            else:
                assert not waiting & set(operator.tags), operator
            seen.add(operator.name())
            return operator(*args, **kwargs or {})

    model = enable(tiny_model(family))
    cache = feed(model, IDS, MASK, [11], static_cache(model, 16))
    monkeypatch.setattr(torch.Tensor, "tolist", None)  # No mode sees it.
    with Watch():
        model(**model.prepare_inputs_for_generation(IDS, 1, attention_mask=MASK, **{CACHE: cache}))
        cache.layers[-1].crop(0)
    assert "sparsemla::attention" in seen


@pytest.mark.parametrize("family", ["deepseek_v32", "glm5_next"])
def test_crop_and_copy(family):
    model = enable(tiny_model(family, **ONLY_POOLED_LAYERS if family == "glm5_next" else {}))
    ids, mask = prompts([40, 31])
    cache = feed(model, ids, mask, [33], static_cache(model, 48))
    fork = copy.deepcopy(cache)
    feed(model, ids.flip(0), mask, [39], cache).crop(-6)
    expected = dynamic_logits(model, ids, mask, [33, 34, 40])[:, 33:]
    for each in (cache, fork):
        assert_same(logits_of(model, ids, mask, [34, 40], each), expected)


def test_hooks_on_the_absorbed_projection_break_the_graph():
    model, (ids, mask) = enable(tiny_model("deepseek_v3", **ONE_LAYER)), prompts([6, 10])
    gains = torch.tensor([0.5, 2])[:, None, None, None]
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, y: y * gains)
    cache = feed(model, ids, mask, [2], static_cache(model, 10))
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"only if kv_b_proj is a plain nn\.Linear"):
        logits_of(torch.compile(model, backend="eager", fullgraph=True), ids, mask, [10], cache)
    found = logits_of(torch.compile(model, backend="eager"), ids, mask, [10], cache)
    assert_same(found, dynamic_logits(model, ids, mask, [2, 10])[:, 2:])


@pytest.mark.parametrize(
    ("make_cache", "message"),
    [
        (lambda model: transformers.DynamicCache(), "compiled only with a StaticCache"),
        (lambda model: static_cache(model, 12), "first call, which must be uncompiled"),
    ],
)
def test_what_cannot_be_one_graph(make_cache, message):
    model = enable(tiny_model("deepseek_v3", **ONE_LAYER))
    with pytest.raises(torch._dynamo.exc.Unsupported, match=message):
        logits_of(torch.compile(model, backend="eager", fullgraph=True), IDS, MASK, [12], make_cache(model))


@pytest.mark.parametrize("new", [1, 3])
def test_wrong_calls_leave_the_cache_usable(new):
    """One column is checked on the device, and more on the host."""
    model, end = enable(tiny_model("deepseek_v32")), 9 + new
    cache, ids = feed(model, IDS, MASK, [9], static_cache(model, end + 1)), IDS[:, 9:end]
    for arguments, message in [
        ({}, "cached tokens as it did"),
        ({"attention_mask": MASK[:, : end - 1]}, "attention_mask"),
        ({"attention_mask": torch.ones(2, 1, new, end + 1)}, r"attention_mask of .*, not \[2, 1, "),
        ({"attention_mask": MASK[:, :end], "cu_seq_lens_q": torch.tensor([0, new])}, "packed sequences"),
        ({"attention_mask": MASK[:, :end], "output_attentions": True}, "keeps no attention weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(ids, **arguments, **{CACHE: cache})
    with pytest.raises(ValueError, match="holds 2 sequences, but the input has 1"):
        model(ids[:1], **{CACHE: cache})
    with pytest.raises(ValueError, match="can only be reordered"):
        cache.batch_repeat_interleave(2)
    assert_same(logits_of(model, IDS, MASK, [end], cache), dynamic_logits(model, IDS, MASK, [9, end])[:, 9:])


def test_a_full_cache():
    model = enable(tiny_model("deepseek_v3"))
    for ends in ([12], [11, 12]):
        with pytest.raises(ValueError, match="no room for the new tokens"):
            feed(model, IDS, MASK, ends, static_cache(model, 11))
    with pytest.raises(ValueError, match="its max_cache_len is 14"):
        generate(model, IDS, MASK, **{CACHE: static_cache(model, 14)})


def test_packed_positions_in_compiled_code(monkeypatch):
    model = enable(tiny_model("deepseek_v3"))
    cache = feed(model, IDS[:1], MASK[:1], [2], static_cache(model, 12))
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)  # The same checks, without tracing them.
    with pytest.raises(ValueError, match="mark packed sequences"):
        model(IDS[:1, :4], position_ids=torch.tensor([[2, 3, 0, 1]]), **{CACHE: cache})


@pytest.mark.skipif(INDEXERS_DROP_PADDING, reason="this release's pools hold no padding")
def test_pools_that_would_hold_padding():
    model = enable(tiny_model("glm5_next"))
    with pytest.raises(ValueError, match="glm5_next pools padding"):
        generate(model, IDS, MASK.flip(1), cache_implementation="static")
    with pytest.raises(ValueError, match="glm5_next pools padding"):
        feed(model, IDS, MASK, [1], static_cache(model, 12))


@pytest.mark.skipif(not CACHES_EXPANDED_KEYS, reason="this release caches latents too")
def test_an_adapter_that_comes_after_a_compiled_prompt(monkeypatch):
    model = enable(tiny_model("deepseek_v32"))
    with monkeypatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        cache = feed(model, IDS, MASK, [8], static_cache(model, 12))
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, y: y / 2)
    with pytest.raises(ValueError, match="have changed since the cache was filled"):
        feed(model, IDS, MASK, [9], cache)


def test_a_cache_left_by_an_interrupted_pass():
    def interrupt(module, args):
        raise MemoryError

    model = enable(tiny_model("deepseek_v3"))
    cache = feed(model, IDS, MASK, [4], static_cache(model, 12))
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(MemoryError):
        feed(model, IDS, MASK, [8], cache)
    for end in (9, 12):
        with pytest.raises(ValueError, match="stopped half-way"):
            feed(model, IDS, MASK, [end], cache)


def test_caches_and_masks_of_others(monkeypatch):
    model = tiny_model("deepseek_v3")
    original, filled = generate(model, IDS, MASK), feed(model, IDS, MASK, [8], static_cache(model, 12))
    with pytest.raises(ValueError, match="filled without sparsemla"):
        feed(enable(model), IDS, MASK, [12], filled)
    with monkeypatch.context() as patch:
        patch.setattr(type(model), "create_masks_for_generate", lambda self, **_: torch.ones(2, 1, 12, 17), False)
        with pytest.raises(ValueError, match=r"not \[2, 1, 12, 17\]"):
            generate(model, IDS, MASK, cache_implementation="static")
    disable(model.model)
    assert_same(generate(model, IDS, MASK, cache_implementation="static"), original)


@pytest.mark.parametrize("family", ["deepseek_v4", "minimax_m3_vl", "qwen4_exp"])
def test_models_without_latent_attention(family):
    model = enable(tiny_model(family))
    cache = static_cache(tiny_model("deepseek_v3"), 12)  # Not every release makes one for these.
    with pytest.raises(ValueError, match=f"in {family}, sparsemla needs the default DynamicCache"):
        model(IDS[:1], **{CACHE: cache})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("cache_format", ["bf16", "fp8"])
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
def test_cuda_graphs(family, cache_format):
    """Nothing is cut from the selection, and the tokens are given, so no rounding can change a choice."""
    model = enable(tiny_model(family, "cuda", index_topk=128), cache_format=cache_format)
    ids, mask = prompts([70, 43], "cuda")
    ends, cache = range(60, 71), static_cache(model, 70)
    expected = dynamic_logits(model, ids, mask, ends)[:, 60:]
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters
    skips, graphs = counters["inductor"]["cudagraph_skips"], counters["stats"]["unique_graphs"]
    for _ in range(2):
        feed(model, ids, mask, ends[:1], cache)
        steps = [logits_of(compiled, ids, mask, [end], cache, full_width=True) for end in ends[1:]]
        assert_same(torch.cat(steps, dim=1), expected)
        cache.reset()
    assert counters["stats"]["unique_graphs"] == graphs + 1

    found = generate(model, ids, mask, cache_implementation="static", **compiling("inductor", "reduce-overhead"))
    longer = torch.nn.functional.pad(mask, (0, 6), value=1)
    expected = dynamic_logits(model, found.sequences, longer, range(70, 76))[:, 69:]
    assert_same(torch.stack(found.logits, dim=1), expected)
    assert counters["inductor"]["cudagraph_skips"] == skips
