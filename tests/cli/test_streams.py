"""What every command prints stays text, and a stream that takes nothing costs no results."""

import os
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

from sparsemla._tools.bench.records import OURS, Measurement, Results, load

from .layer_files import random_tensors, write

RUN = ("run", "--context", "70", "--batch", "1", "--heads", "1", "--model", "kimi-k2")
RESULTS = Results({"GPU": "a card"}, [Measurement("D1", "total", OURS, microseconds=5)])
# A colour, a window title, a one-byte ESC [, a line break, a right-to-left override and a byte that is no UTF-8.
NAME = "a\x1b[31m\x1b]0;title\x07\x9b2J\r\nb\u202e\udcff"
ESCAPED = r"a\x1b[31m\x1b]0;title\x07\x9b2J\r\nb\u202e\udcff"


def launch(*arguments, redirect="", stdout=subprocess.PIPE, **environment):
    command = ["sh", "-c", f'exec "$@" {redirect}', "sh", sys.executable, "-m", "sparsemla", *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=os.environ | environment)


@pytest.fixture(params=["No space left on device", "Bad file descriptor", "Broken pipe"])
def assert_stdout_fails(request):
    """Runs a command with a standard output that is full, closed, or no longer read."""
    redirect = {"No space left on device": ">/dev/full", "Bad file descriptor": ">&-"}.get(request.param, "")
    reader, writer = os.pipe()
    os.close(reader)

    def check(*arguments):
        run = launch(*arguments, redirect=redirect, stdout=writer)
        name = "sparsemla" if arguments[0].startswith("-") else f"sparsemla {arguments[0]}"
        lines = [line for line in run.stderr.splitlines() if not line.startswith("Wrote ")]
        assert (run.returncode, lines) == (2, [f"{name}: cannot write to standard output: {request.param}"])

    yield check
    os.close(writer)


def test_run_saves_without_standard_output(assert_stdout_fails, tmp_path):
    assert_stdout_fails(*RUN, "--output", tmp_path / "results")
    assert load_file(tmp_path / "results")["lse"].shape == (1, 1)


def test_bench_saves_without_standard_output(assert_stdout_fails, tmp_path):
    RESULTS.save(tmp_path / "saved.json")
    assert_stdout_fails("bench", "--load", tmp_path / "saved.json", "--output", tmp_path / "out", "--no-plot")
    assert load([tmp_path / "out.json"]) == RESULTS
    assert "| D1" in (tmp_path / "out.md").read_text()


@pytest.mark.parametrize(
    "arguments", [["info"], ["--version"], ["soak", "--backend", "reference", "--context", "512", "--steps", "9" * 12]]
)
def test_a_command_that_only_prints_stops_without_standard_output(assert_stdout_fails, arguments):
    assert_stdout_fails(*arguments)


@pytest.mark.parametrize("redirect", ["2>/dev/full", "2>&-"])
def test_standard_error_changes_no_exit_code(tmp_path, redirect):
    arguments = ("bench", "--load", tmp_path / "saved.json", "--output", tmp_path / "out", "--no-plot")
    refused = launch(*arguments, redirect=redirect)
    assert (refused.returncode, refused.stdout) == (2, "")
    RESULTS.save(tmp_path / "saved.json")
    assert launch(*arguments, redirect=redirect).returncode == 0


@pytest.mark.parametrize(("encoding", "shown"), [("ascii", r"caf\xe9"), ("utf-8", "café")])
def test_a_name_is_escaped_only_if_it_cannot_be_encoded(tmp_path, rng, encoding, shown):
    source = write(tmp_path / "café", random_tensors(rng))
    run = launch("run", "--input", source, "--output", tmp_path / "café.out", PYTHONIOENCODING=encoding)
    assert (run.returncode, run.stderr) == (0, "")
    assert f"{shown}: 203 tokens" in run.stdout
    assert run.stdout.endswith(f"{shown}.out\n")
    assert "out" in load_file(tmp_path / "café.out")


@pytest.mark.parametrize(
    ("arguments", "code", "times"),
    [
        (["run", "--input", NAME, "--output", f"{NAME}.out"], 0, 4),  # Both files, a tensor and a key.
        (["run", "--input", f"{NAME}.absent"], 2, 1),
        (["run", "--input", f"{NAME}.json"], 2, 1),
        (["run", "--output", f"{NAME}/results"], 2, 1),
        (["bench", "--load", f"{NAME}.json", "--output", NAME, "--no-plot"], 0, 2),
        (["bench", "--load", NAME], 2, 1),
        (["info", NAME], 2, 1),
        (["soak", "--model", NAME], 2, 1),
    ],
)
def test_control_codes_are_escaped(command, tmp_path, monkeypatch, rng, arguments, code, times):
    monkeypatch.chdir(tmp_path)
    key = NAME.removesuffix("\udcff")  # A safetensors header is UTF-8.
    tensors = random_tensors(rng)
    write(tmp_path / NAME, tensors | {key: tensors["q"]}, **{key: ""})
    RESULTS.save(f"{NAME}.json")
    run = command(*arguments)
    printed = run.out + run.err
    assert run.code == code, printed
    assert printed.replace("\n", "").isprintable()
    assert printed.count(ESCAPED.removesuffix(r"\udcff")) == times
    assert ESCAPED in printed
