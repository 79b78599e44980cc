"""What `sparsemla run --input` takes and computes, and what `--output` holds."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors import safe_open

from .layer_files import HEADS, VERSION_1_MODELS, expected_attention, expected_selection, random_tensors, write


@pytest.fixture
def run_file(command, tmp_path):
    """Runs tensors as a file, and gives the output file's tensors and metadata, and the report."""

    def run(tensors, *options, **metadata):
        source, results = write(tmp_path / "layer.safetensors", tensors, **metadata), tmp_path / "results.safetensors"
        run = command("run", "--input", source, "--output", results, *options)
        assert run.code == 0, run.out + run.err
        with safe_open(results, framework="numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata(), run.out  # noqa: SIM118

    return run


def assert_attention(results, tensors, model, chosen, row):
    out, lse = expected_attention(tensors, model, chosen, row)
    assert np.linalg.norm(results["out"][row].astype(np.float64) - out) <= 4e-3 * np.linalg.norm(out)
    np.testing.assert_allclose(results["lse"][row], lse, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("tokens", "queries"), [(203, 6), (70, 70), (1, 1)])
@pytest.mark.parametrize("model", VERSION_1_MODELS)
def test_version_1_keeps_its_meaning(run_file, usable_backend, model, tokens, queries):
    tensors = random_tensors(np.random.default_rng(tokens), model, tokens, queries)
    sparse = "index_q" in tensors
    metadata = {"format_version": "1", "model": model} | ({"top_k": "9"} if sparse else {})
    results, _, _ = run_file(tensors, "--backend", usable_backend, **metadata)
    for row in range(queries):
        chosen = expected_selection(tensors, model, 9, row)
        if sparse:
            assert results["lengths"][row] == len(chosen)
            assert results["indices"][row].tolist() == [*chosen, *[-1] * (results["indices"].shape[1] - len(chosen))]
        assert_attention(results, tensors, model, chosen, row)


@pytest.mark.parametrize("model", VERSION_1_MODELS)
def test_version_1_keeps_its_defaults(run_file, rng, model):
    _, scale, cache_format, top_k, _ = VERSION_1_MODELS[model]
    _, metadata, _ = run_file(random_tensors(rng, model), "--backend", "reference", model=model)
    expected = {"format_version": "1", "model": model, "cache_format": cache_format, "scale": repr(scale)}
    assert metadata == expected | {"backend": "reference"} | ({"top_k": str(top_k)} if top_k else {})


def test_a_file_without_metadata_is_a_deepseek_v32_layer_of_version_1(run_file, rng):
    logits = np.float32([[0, 40, -np.inf], [np.nan] * 3])
    results, metadata, _ = run_file(random_tensors(rng) | {"logits": logits})
    assert metadata["model"] == "deepseek-v3.2"
    assert {name: (array.dtype.name, array.shape) for name, array in results.items()} == {
        "out": ("bfloat16", (6, HEADS, 512)),
        "lse": ("float32", (6, HEADS)),
        "indices": ("int32", (6, 2048)),
        "lengths": ("int32", (6,)),
        "tokens": ("int32", (2,)),
        "valid": ("bool", (2,)),
    }
    assert (results["tokens"].tolist(), results["valid"].tolist()) == ([1, 0], [True, False])


@pytest.mark.parametrize("dtype", [np.float64, np.float16, bfloat16])
@pytest.mark.parametrize("model", ["deepseek-v3.2", "glm-5.3-flash", "deepseek-v4-flash"])
def test_other_types_a_batch_axis_and_extra_tensors_are_taken(run_file, rng, model, dtype):
    tensors = random_tensors(rng, model)
    saved = {name: array.astype(dtype)[None] for name, array in tensors.items()}
    saved["notes"] = np.zeros(3, float8_e4m3fn)
    results, _, report = run_file(saved, model=model, top_k="9", format="pt")
    assert results["out"].dtype == (np.float16 if dtype == np.float16 else bfloat16)
    assert "ignored        'notes'" in report
    assert_attention(results, tensors, model, results["indices"][5][: results["lengths"][5]], 5)


@pytest.mark.parametrize("with_indexer", [False, True])
@pytest.mark.parametrize("model", ["glm-5", "glm-5.3-flash", "deepseek-v4-pro"])
def test_given_indices_replace_the_selection(run_file, rng, usable_backend, model, with_indexer):
    tensors = random_tensors(rng, model)
    saved = {name: array for name, array in tensors.items() if with_indexer or not name.startswith("index_")}
    saved["indices"] = np.tile(np.int64([40, -1, 3, 5 - 2**32, 17]), (6, 1))
    results, _, report = run_file(saved, "--backend", usable_backend, model=model)
    assert ("indices" in results) == ("given indices" in report) == with_indexer
    assert_attention(results, tensors, model, [40, 3, 17], 2)


def test_options_replace_the_metadata(run_file, rng):
    stored = {"model": "glm-5", "top_k": "9", "scale": "0.1", "cache_format": "fp8"}
    results, metadata, _ = run_file(random_tensors(rng), "--top-k", 5, "--cache-format", "bf16", **stored)
    assert results["indices"].shape == (6, 5)
    assert {name: metadata[name] for name in stored} == stored | {"top_k": "5", "cache_format": "bf16"}


def test_another_model_keeps_only_the_scale_of_the_file(run_file, rng):
    stored = {"model": "glm-5", "top_k": "9", "scale": "0.1", "cache_format": "fp8"}
    results, metadata, _ = run_file(random_tensors(rng), "--model", "kimi-k2", **stored)
    assert set(results) == {"out", "lse"}
    assert (metadata["scale"], metadata["cache_format"]) == ("0.1", "bf16")


@pytest.mark.parametrize("spell", [str.upper, str.title, lambda key: key.replace("_", "-"), " {} ".format])
def test_metadata_is_read_in_any_letter_case(run_file, rng, spell):
    stored = {"format_version": "1", "model": "glm-5", "top_k": "9", "scale": "0.1", "cache_format": "fp8"}
    respelled = {spell(key): spell(value) for key, value in stored.items()}
    _, metadata, report = run_file(random_tensors(rng), **respelled)
    assert {name: metadata[name] for name in stored} == stored
    assert "scale          0.1\n" in report
    assert "unused" not in report


@pytest.mark.parametrize(
    ("options", "stored", "unused", "scale"),
    [
        ((), {"softmax_scale": "0.1", "format": "pt"}, "'format', 'softmax_scale'", "0.135234, the model's default"),
        ((), {"Model": "my-finetune", "scale": "0.1"}, "'Model'", "0.1"),
        ((), {"Model": "DeepSeek-V4.1-Flash", "scale": "0.1"}, "'Model'", "0.1"),
        ((), {"MODEL": "MiniMax-M3", "scale": "0.1"}, "'MODEL'", "0.1"),
        ((), {"top_blocks": "5", "scale": "0.1"}, "'top_blocks'", "0.1"),
        ((), {"SCALE": "0.1", "Scale": "0.2"}, "'SCALE', 'Scale'", "0.135234, the model's default"),
        ((), {"scale": "0.1", "Scale": "0.2"}, "'Scale'", "0.1"),
        (("--scale", 0.3), {"Scale": "0.2"}, "'Scale'", "0.3"),
        (("--model", "kimi-k2"), {"Model": "GLM-5", "TOP_K": "9", "Scale": "0.2"}, "'Model', 'TOP_K'", "0.2"),
        (("--model", "glm-5"), {"Model": "GLM-5", "TOP_K": "9", "x": ""}, "'x'", "0.0625, the model's default"),
    ],
)
def test_the_report_gives_the_scale_and_the_unused_keys(run_file, rng, options, stored, unused, scale):
    _, _, report = run_file(random_tensors(rng), *options, **stored)
    assert f"unused keys    {unused}\n" in report
    assert f"scale          {scale}\n" in report
