"""`sparsemla bench --engine`, against a server without a model that is installed under the engine's name."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest import mock

import pytest

from cli.conftest import command  # noqa: F401
from sparsemla._tools.bench.engine import cases, server


@pytest.fixture
def bench(command, tmp_path, monkeypatch, pretend_version):  # noqa: F811
    for engine, (_, module, _) in server.COMMANDS.items():
        path = tmp_path.joinpath(*module.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True)
        (tmp_path / engine / "__init__.py").touch()
        shutil.copy(Path(__file__).with_name("fake_server.py"), path)
        pretend_version(engine, "9.9")
    (tmp_path / "config.json").touch()
    monkeypatch.chdir(tmp_path)  # Where `python -m` looks first.
    monkeypatch.delenv("SPARSEMLA_STAGES", raising=False)
    return lambda *arguments: command("bench", "--output", "out", *arguments)


def logged(key):
    return [line for line in map(json.loads, Path("out.log").read_text().splitlines()) if key in line]


def assert_servers_are_gone():
    assert logged("pid")
    for start in logged("pid"):
        with pytest.raises(ProcessLookupError):
            os.kill(start["pid"], 0)


@pytest.mark.parametrize(("engine", "path"), [("vllm", "/v1/completions"), ("sglang", "/generate")])
def test_both_servers_get_the_same_requests_on_loopback(bench, monkeypatch, engine, path):
    monkeypatch.setenv("SPARSEMLA_SHADOW", "5")
    result = bench(
        "--engine", engine, "--checkpoint", ".", "--rows", "e6,E3", "--runs", 2, "--engine-args=--host localhost"
    )
    assert result.code == 0, result.err
    assert [start["environment"] for start in logged("argv")] == [["", "", "1", "1"], ["all", "", "1", "1"]]
    assert {start["host"] for start in logged("argv")} == {"127.0.0.1"}
    assert_servers_are_gone()

    requests = logged("path")
    stock = requests[: len(requests) // 2]
    assert requests == 2 * stock
    assert {request["path"] for request in stock} == {path}
    assert [request["length"] for request in stock[2:]] == 2 * ([131072] + [400] * 15)
    assert len({request["sum"] for request in stock}) == len(stock)

    saved = json.loads(Path("out.json").read_text())
    assert saved["engine"] == f"{engine} 9.9"
    theirs, ours = (sum(saved["seconds"][side]["E6"]) / 2 for side in ("stock", "sparsemla"))
    assert f"{theirs / ours:.2f}x" in result.out.splitlines()[3]
    assert result.out.strip() == Path("out.md").read_text().strip()


def test_the_user_s_stages_are_those_timed(bench, monkeypatch):
    monkeypatch.setenv("SPARSEMLA_STAGES", "attention")
    assert bench("--engine", "vllm", "--checkpoint", ".", "--rows", "E6", "--runs", 1).code == 0
    assert [start["environment"][0] for start in logged("argv")] == ["", "attention"]


@pytest.mark.parametrize(
    ("row", "seconds", "shapes"),
    [("E1", 1, {(1, 131072)}), ("E2", 1, {(64, 8192)}), ("E4", 1001, {(64, 8192)}), ("E5", 1001, {(1, 16384)})],
)
def test_a_row_s_time_leaves_out_what_it_should(row, seconds, shapes):
    seen = set()

    def seconds_for(prompts, tokens):
        seen.add((len(prompts), len(prompts[0])))
        return 1000 + tokens

    assert cases.CASES[row].seconds(SimpleNamespace(seconds_for=seconds_for), Random(0)) == seconds
    assert seen == shapes


def test_a_decode_row_follows_the_prefill_of_its_prompts():
    requests = []
    client = SimpleNamespace(seconds_for=lambda prompts, _: requests.append(prompts) or 1)
    order = cases.in_running_order(["E1", "E2", "E3", "E4", "E6"])
    assert order == ["E3", "E1", "E4", "E2", "E6"]
    for row, run in (("E3", 0), ("E1", 0), ("E3", 1)):
        cases.measure(row, run, client)
    assert [prompts == requests[0] for prompts in requests] == [True] * 4 + [False]


def test_turns_continue_cached_contexts():
    requests = []
    cases.CASES["E7"].seconds(SimpleNamespace(seconds_for=lambda prompts, _: requests.append(prompts)), Random(0))
    contexts, *turns = requests
    assert len(turns) == 96
    assert all(prompt[:16384] in contexts and len(prompt) > 16384 for (prompt,) in turns)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exits", "vllm ended with status 3 as it started"),
        ("never ready", "vllm was not ready after --timeout 5 s"),
        ("refuses", 'vllm refused a request: "too long"'),
        ("stops early", "vllm gave 7 tokens where 8 were asked for"),
        ("no plugin", "vllm logged no stage that sparsemla runs"),
    ],
)
def test_a_server_s_fault_is_named_and_no_result_is_written(bench, fault, message):
    timeout = 5 if fault == "never ready" else 60
    result = bench(
        "--engine",
        "vllm",
        "--checkpoint",
        ".",
        "--rows",
        "E6",
        "--timeout",
        timeout,
        f"--engine-args=--fault '{fault}'",
    )
    assert (result.code, result.err.splitlines()[-1]) == (2, f"sparsemla bench: {message}; see out.log")
    assert not Path("out.json").exists()
    assert_servers_are_gone()


def test_the_server_ends_with_the_command(bench):
    arguments = ["bench", "--engine", "vllm", "--checkpoint", ".", "--output", "out", "--engine-args=--fault hangs"]
    with subprocess.Popen([sys.executable, "-m", "sparsemla", *arguments]) as process:
        while process.poll() is None and not (Path("out.log").exists() and logged("path")):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert_servers_are_gone()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--checkpoint .", "--checkpoint needs --engine"),
        ("--rows E1", "need --engine"),
        ("--engine vllm --rows D1", "which has no other rows"),
        ("--engine vllm --slots", "--slots excludes --engine"),
        ("--engine vllm --checkpoint . --layers 2", "--checkpoint excludes --layers"),
        ("--engine vllm --checkpoint nowhere", "--checkpoint nowhere is not a folder with a config.json"),
        ("--engine vllm --checkpoint . --output config", "--output config.json is the input file"),
    ],
)
def test_refusals(bench, arguments, message):
    result = bench(*arguments.split())
    assert result.code == 2
    assert message in result.err


def test_an_engine_that_is_not_installed(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    assert bench("--engine", "sglang").err == "sparsemla bench: sglang is not installed beside sparsemla\n"


@pytest.fixture
def small_checkpoint(monkeypatch):
    pytest.importorskip("torch")
    from sparsemla._tools.bench.engine import checkpoint

    small = {"hidden_size": 64, "intermediate_size": 48, "q_lora_rank": 32, "num_attention_heads": 2}
    monkeypatch.setattr(checkpoint, "CONFIG", checkpoint.CONFIG | small | {"num_key_value_heads": 2})
    return checkpoint


def test_the_written_checkpoint_is_served_and_then_removed(bench, small_checkpoint):
    assert bench("--engine", "vllm", "--layers", 1, "--rows", "E6", "--runs", 1).code == 0
    (folder,) = {start["argv"][1] for start in logged("argv")}
    assert Path(folder).name.startswith("sparsemla-")
    assert not Path(folder).exists()


@pytest.mark.parametrize(("stages", "is_v4"), [("all", False), ("all,deepseek_v4", True)])
def test_the_stage_for_deepseek_v4_gets_that_model(bench, small_checkpoint, monkeypatch, stages, is_v4):
    monkeypatch.setenv("SPARSEMLA_STAGES", stages)
    monkeypatch.setattr(small_checkpoint, "write_checkpoint", write := mock.Mock(return_value=[]))
    assert bench("--engine", "vllm", "--layers", 3, "--rows", "E6", "--runs", 1).code == 0
    assert write.call_args.args[1:] == (3, is_v4)
    assert ("DeepSeek-V4" in json.loads(Path("out.json").read_text())["checkpoint"]) == is_v4


def test_the_written_checkpoint_has_the_model_s_weights(tmp_path, small_checkpoint):
    transformers, safetensors = pytest.importorskip("transformers"), pytest.importorskip("safetensors.torch")
    assert len(list(small_checkpoint.write_checkpoint(tmp_path, 2))) == 3
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    weights = {
        name: value for path in tmp_path.glob("*.safetensors") for name, value in safetensors.load_file(path).items()
    }
    assert {name: value.shape for name, value in model.state_dict().items()} == {
        name: value.shape for name, value in weights.items()
    }
