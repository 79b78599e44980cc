"""A mistake gets one line that names it, exit code 2, and leaves every file as it was."""

import os

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from .layer_files import VERSION_1_MODELS, random_tensors, write


def assert_refused(run, *words):
    assert run.code == 2
    assert all(str(word) in run.err.splitlines()[-1] for word in words), run.err


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.fixture
def source(tmp_path, rng):
    return write(tmp_path / "layer.safetensors", random_tensors(rng))


@pytest.mark.parametrize("model", VERSION_1_MODELS)
def test_each_missing_or_misshapen_tensor_is_named(command, rng, source, model):
    tensors = random_tensors(rng, model)
    for name, array in tensors.items():
        others = {other: tensors[other] for other in tensors if other != name}
        for changed in ({}, {name: array[..., :-1]}, {name: np.stack([array, array])}):
            write(source, others | changed, model=model)
            assert_refused(command("run", "--input", source), source, repr(name))


def test_the_tensors_that_are_present_are_listed(command, source):
    write(source, {"model.layers.0.q": zeros(1), "model.layers.0.kv": zeros(1)})
    assert_refused(command("run", "--input", source), "the file has 'model.layers.0.q', 'model.layers.0.kv'")
    write(source, {f"bias.{number}": zeros(1) for number in range(1000)} | {"layer.Q": zeros(1)})
    assert_refused(command("run", "--input", source), "the file has 'layer.Q', 'bias.0',", "and 981 more")
    write(source, {})
    assert_refused(command("run", "--input", source), "the file has no tensors")


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"q": zeros(6, 3, 512)}, "'q' has shape [6, 3, 512], but must be [queries, heads, width] with width = 576"),
        ({"index_keys": zeros(202, 128)}, "with tokens = 203, as in 'kv'"),
        ({"q": zeros(0, 3, 576)}, "with queries at least 1"),
        ({"q": zeros(6, 129, 576)}, "'q' has 129 heads, but the limit is 128"),
        ({"kv": zeros(5, 576)}, "'q' has 6 queries, but 'kv' has only 5 tokens"),
        ({"kv": zeros(203, 576, dtype=float8_e4m3fn)}, "'kv' has type F8_E4M3"),
        ({"kv": np.full((203, 576), 1e300)}, "'kv' is inf at [0, 0]"),
        ({"index_weights": np.full((6, 4), np.nan)}, "'index_weights' is nan at [0, 0]"),
        ({"indices": zeros(6, 2)}, "'indices' has type F32"),
        ({"indices": np.full((6, 2), 2**32)}, "'indices' holds 4294967296, but there are only 203 tokens"),
        ({"logits": zeros(2, 2, 9)}, "'logits' has shape [2, 2, 9]"),
    ],
)
def test_a_wrong_tensor_is_explained(command, rng, source, changed, message):
    write(source, random_tensors(rng) | changed)
    assert_refused(command("run", "--input", source), source, message)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"format_version": "2", "model": "a later model"}, "format_version is 2, but sparsemla"),
        ({"format_version": "0"}, "format_version is '0'"),
        ({"format_version": "one"}, "format_version is 'one'"),
        ({"model": "gpt2"}, "metadata 'model': 'gpt2' is not one of deepseek-v3,"),
        ({"Format_Version": "2"}, "format_version is 2, but sparsemla"),
        ({"top_k": "-1"}, "metadata 'top_k'"),
        ({"scale": "nan"}, "metadata 'scale'"),
        ({"cache_format": "glm5_nope"}, "glm5_nope, but deepseek-v3.2 has width 576"),
    ],
)
def test_wrong_metadata_is_named(command, rng, source, metadata, message):
    write(source, random_tensors(rng), **metadata)
    assert_refused(command("run", "--input", source), source, message)


@pytest.mark.parametrize("kept", [0, 5, 100, 5000, -1])
def test_a_truncated_file(command, source, kept):
    source.write_bytes(source.read_bytes()[:kept])
    assert_refused(command("run", "--input", source), source, "truncated")


def test_an_input_that_is_no_file(command, tmp_path):
    assert_refused(command("run", "--input", tmp_path / "absent"), "absent: no such file")
    assert_refused(command("run", "--input", tmp_path), "not a regular file")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--context", "0"], "--context: '0' is not a whole number from 1"),
        (["--heads", "129"], "--heads: '129' is not a whole number from 1 to 128"),
        (["--model", "gpt2"], "--model: 'gpt2' is not one of"),
        (["--model", "kimi-k2", "--top-k", "5"], "kimi-k2 is dense"),
        (["--context", "16000000", "--batch", "4096"], "GiB: lower --context or --batch"),
        (["--input", "layer", "--batch", "2"], "--batch does not go with --input"),
    ],
)
def test_a_wrong_option(command, options, message):
    assert_refused(command("run", *options), message)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_never_overwritten(command, source, link):
    contents, destination = source.read_bytes(), source.with_name("link") if link else source
    if link:
        link(source, destination)
    assert_refused(command("run", "--input", source, "--output", destination), "is the input file")
    assert source.read_bytes() == contents


def test_a_hopeless_output_is_refused_before_the_run(command, tmp_path):
    for destination, message in (tmp_path, "not a regular file"), (tmp_path / "absent" / "results", "no folder"):
        run = command("run", "--output", destination)
        assert_refused(run, destination, message)
        assert not run.out
