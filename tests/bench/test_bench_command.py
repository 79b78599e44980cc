"""The benchmark's command line, tables and files."""

import importlib.util
import json
import os
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import save_file

from sparsemla._tools.bench.groups import rows_named
from sparsemla._tools.bench.records import CHAINED, COPY, OURS, OURS_BF16, Measurement, Options, Results, load
from sparsemla._tools.bench.report import report
from sparsemla._tools.bench.rows import LogitsRow, Row
from sparsemla._tools.bench.worker import Run
from sparsemla._tools.cli import main

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="no PyTorch")


def bench(*arguments):
    return main(["bench", *map(str, arguments)])


def timed(row, column, microseconds, **rest):
    return Measurement(row, "total", column, microseconds=microseconds, **rest)


def line_with(text, results):
    return next(line for line in report(results).splitlines() if text in line)


def test_rows_are_named_by_id_letter_or_group():
    ids = [row.id for row in rows_named(["d3", "K", "cpu", "K2"])]
    assert ids == ["D3", "K1", "K2", "K3", "C1", "C2", "C3"]


@pytest.mark.parametrize(("option", "value"), [("--rows", "D9"), ("--stages", "merge"), ("--replays", "0")])
def test_a_bad_option_is_named(option, value, capsys):
    with pytest.raises(SystemExit):
        bench(option, value)
    assert f"'{value}'" in capsys.readouterr().err


def cells(results, row):
    """The row's lines in the first table."""
    table = next(block for block in report(results).split("\n\n") if block.startswith("|"))
    names, *lines = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    return [dict(zip(names, line, strict=True)) for line in lines if line[1] == row]


def test_each_cache_format_has_its_own_speedup_and_counts_in_the_geometric_mean():
    results = Results({}, [timed("P2", OURS, 40), timed("P2", OURS_BF16, 10), timed("P2", CHAINED, 80)])
    shown = [(line["cache"], line[OURS], line["vs peers"]) for line in cells(results, "P2")]
    assert shown == [("deepseek_v32", "40.0", "2.00x"), ("bf16", "10.0", "8.00x")]
    assert "4.00x" in line_with("geometric mean", results)


def test_decode_has_a_mean_for_each_cache_format():
    times = {OURS: 40, OURS_BF16: 10, CHAINED: 80}
    results = Results({}, [timed(row, column, time) for row in ("D1", "D2") for column, time in times.items()])
    means = [(line["cache"], line["vs peers"]) for line in cells(results, "") if line["case"] == "geometric mean"]
    assert means == [("deepseek_v32", "2.00x"), ("bf16", "8.00x")]


def test_the_speedup_is_over_the_fastest_correct_peer_of_each_stage():
    peers = [("scores", "DeepGEMM", 8), ("top_k", "FlashInfer", 9), ("top_k", "vLLM", 4), ("select", CHAINED, 17)]
    peers += [("attention", "FlashMLA", 20), ("attention", "FA3", 3), ("total", CHAINED, 37)]
    measurements = [Measurement("D1", stage, column, microseconds=time) for stage, column, time in peers]
    measurements += [Measurement("D1", "top_k", "SGLang", microseconds=1, failure="x"), timed("D1", OURS, 10)]
    (line,) = cells(Results({}, measurements), "D1")
    assert (line["best peers"], line["fastest"], line["vs peers"]) == ("15.0", "DeepGEMM + vLLM + FA3", "1.50x")


def test_a_stage_without_a_peer_withholds_the_speedup():
    measurements = [Measurement("D1", "attention", "FA3", microseconds=3), timed("D1", OURS, 10)]
    assert "vs peers" not in cells(Results({}, measurements), "D1")[0]


def test_a_row_of_one_stage_is_compared_with_its_fastest_peer():
    measurements = [timed("N1", OURS, 10), timed("N1", "FlashMLA", 20), timed("N1", "FA3", 7.5)]
    (line,) = cells(Results({}, measurements), "N1")
    assert (line["fastest"], line["vs peers"]) == ("FA3", "0.75x")


def test_a_cliff_is_reported_beside_its_neighbour():
    measurements = [timed("Y4", OURS, 10), Measurement("Z4", "attention", OURS, microseconds=35)]
    assert cells(Results({}, measurements), "Z4")[0]["cost"] == "3.50x Y4"


def test_a_file_of_the_first_release_loads_whole_and_is_reported(tmp_path):
    times = [("total", "sparsemla", 20), ("total", "sparsemla bf16", 40), ("total", "peers chained", 90)]
    times += [("scores", "DeepGEMM", 11), ("top_k", "SGLang", 12), ("attention", "FlashMLA", 17)]
    saved = [
        {"row": "P1", "stage": stage, "column": column, "microseconds": time, "layers": 4, "peak_bytes": 9, "error": 0}
        for stage, column, time in times
    ]
    content = {"format_version": 1, "environment": {"GPU": "a card"}, "measurements": saved}
    (tmp_path / "old.json").write_text(json.dumps(content))
    assert bench("--load", tmp_path / "old.json", "--output", tmp_path / "out", "--no-plot") == 0
    assert json.loads((tmp_path / "out.json").read_text()) == content
    assert all(f" {time}.0 |" in (tmp_path / "out.md").read_text() for _, _, time in times)
    assert [line["vs peers"] for line in cells(load([tmp_path / "old.json"]), "P1")] == ["2.00x", "1.00x"]


def test_a_wrong_result_has_no_ratio_and_withholds_the_mean():
    measurements = [timed(row, CHAINED, 20) for row in ("D1", "D2", "D3")]
    measurements += [timed("D1", OURS, 10), timed("D2", OURS, 10), timed("D3", OURS, 1, failure="x")]
    results = Results({}, measurements)
    assert "failed" in line_with("| D3", results)
    assert "20.00x" not in report(results)
    assert "geometric mean" not in report(results)


def test_a_cost_is_relative_to_the_baseline_or_to_the_faster_copy():
    measurements = [timed("R1", OURS, 10), timed("R2", OURS, 11), timed("A1", OURS, 6)]
    measurements += [timed("A1", COPY, 5, variant="memcpy"), timed("A1", COPY, 4, variant="kernel")]
    assert "1.10x R1" in line_with("| R2", Results({}, measurements))
    assert "1.50x copy" in line_with("| A1", Results({}, measurements))


@needs_torch
@pytest.mark.parametrize(
    ("arguments", "change", "complaint"),
    [
        (["--rows", "C2"], {}, "no tensor 'logits', which some of the rows need; the file has 'index_keys', 'index_q'"),
        (["--rows", "C2"], {"logits": np.ones((1, 9), float8_e4m3fn)}, "'logits' has type F8_E4M3"),
        (
            ["--rows", "C1"],
            {"index_keys": np.ones((9, 64))},
            "'index_keys' has shape [9, 64], but must be [tokens, 128]",
        ),
        (["--rows", "C1"], {"index_weights": np.ones((3, 4))}, "'index_weights' has shape [3, 4]"),
        (["--rows", "C1"], {"index_weights": np.full((2, 4), np.nan)}, "not finite"),
        (["--scores", "constant"], {}, "--input excludes --scores"),
    ],
)
def test_a_wrong_layer_file_is_refused(arguments, change, complaint, tmp_path, capsys):
    tensors = {"index_q": np.ones((2, 4, 128)), "index_weights": np.ones((2, 4)), "index_keys": np.ones((9, 128))}
    save_file(tensors | change, tmp_path / "layer")
    assert bench(*arguments, "--input", tmp_path / "layer", "--output", tmp_path / "out") == 2
    assert complaint in capsys.readouterr().err


def test_a_later_file_replaces_whole_rows(tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    Results({}, [timed("D1", OURS, 5), timed("D1", CHAINED, 9), timed("D2", OURS, 7)]).save(first)
    Results({}, [timed("D1", OURS, 4)]).save(second)
    assert load([first, second]).measurements == [timed("D2", OURS, 7), timed("D1", OURS, 4)]


@pytest.mark.parametrize(("column", "status"), [(OURS, 1), (CHAINED, 0)])
def test_only_our_failures_set_the_exit_status(column, status, tmp_path):
    saved = tmp_path / "saved.json"
    Results({}, [timed("D1", column, None, failure="it broke")]).save(saved)
    assert bench("--load", saved, "--output", tmp_path / "out", "--no-plot") == status
    assert "it broke" in (tmp_path / "out.md").read_text()


def test_a_file_that_holds_no_results_is_named(tmp_path, capsys):
    (tmp_path / "other.json").write_text("[]")
    assert bench("--load", tmp_path / "other.json", "--output", tmp_path / "out") == 2
    assert "other.json does not hold benchmark results" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"microseconds": "5"}, "microseconds is '5'"),
        ({"microseconds": -5}, "microseconds is -5"),
        ({"row": "D99"}, "there is no row 'D99'"),
        ({"stage": "Total"}, "there is no stage 'Total'"),
        ({"column": "ours"}, "there is no column 'ours'"),
    ],
)
def test_a_wrong_measurement_is_named(change, complaint, tmp_path, capsys):
    Results({}, [replace(timed("D1", OURS, 5), **change)]).save(tmp_path / "saved.json")
    assert bench("--load", tmp_path / "saved.json", "--output", tmp_path / "out") == 2
    assert f"saved.json does not hold benchmark results: {complaint}" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_load_as_windows_saves_them(encoding, tmp_path):
    saved, results = tmp_path / "saved.json", Results({"GPU": "a card"}, [timed("D1", OURS, 5)])
    results.save(saved)
    saved.write_text(saved.read_text(), encoding)
    assert load([saved]) == results


def test_loaded_results_are_written_over_only_if_none_is_lost(tmp_path, capsys):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    Results({}, [timed("D1", OURS, 5), timed("D2", OURS, 7)]).save(first)
    Results({}, [timed("D1", OURS, 4)]).save(second)
    assert bench("--load", first, second, "--output", tmp_path / "first", "--no-plot") == 2
    assert "first.json is the input file" in capsys.readouterr().err
    assert bench("--load", first, second, "--output", tmp_path / "second", "--no-plot") == 0
    assert load([first]).measurements == [timed("D1", OURS, 5), timed("D2", OURS, 7)]
    assert load([second]).measurements == [timed("D2", OURS, 7), timed("D1", OURS, 4)]


def test_results_load_from_a_pipe(tmp_path):
    results = Results({}, [timed("D1", OURS, 5)])
    results.save(tmp_path / "saved.json")
    reader, writer = os.pipe()
    with open(reader):
        with open(writer, "wb") as pipe:
            pipe.write((tmp_path / "saved.json").read_bytes())
        assert bench("--load", f"/dev/fd/{reader}", "--output", tmp_path / "out", "--no-plot") == 0
    assert load([tmp_path / "out.json"]) == results


def test_names_and_messages_stay_text_in_the_report():
    text = report(Results({"input": "_my_layer_ <b>[a](b)\x1b[2J"}, [timed("D1", OURS, None, failure="*x*\n# y")]))
    assert text.splitlines()[0] == r"input: \_my_layer\_ \<b>\[a](b)\x1b\[2J"
    assert text.splitlines()[-1] == r"- D1 total sparsemla: FAILED: \*x\*\n\# y"


def test_the_plot_is_written(tmp_path):
    pytest.importorskip("matplotlib")
    rows = ("D1", "T1", "T2", "B1")
    measurements = [timed(row, *pair) for row in rows for pair in ((OURS, 10), (CHAINED, 20))]
    Results({"GPU": r"a $\card$"}, measurements).save(tmp_path / "saved.json")
    assert bench("--load", tmp_path / "saved.json", "--output", tmp_path / "out") == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_without_pytorch_the_remedy_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert bench("--output", tmp_path / "out") == 2
    assert "pip install torch" in capsys.readouterr().err


@needs_torch
def test_a_cpu_row_runs_end_to_end(tmp_path, capsys):
    assert bench("--rows", "C2", "--replays", 1, "--no-plot", "--output", tmp_path / "out") == 0
    assert "vs PyTorch" in capsys.readouterr().out
    saved = json.loads((tmp_path / "out.json").read_text())
    assert [m["column"] for m in saved["measurements"]] == [OURS, "PyTorch", "floor"]


@needs_torch
def test_the_run_goes_on_after_its_process_dies():
    rows = [Row("no workload", "cpu"), LogitsRow("small", "cpu", top_k=5, vocabulary=100)]
    run = Run(rows, Options(implementations=("ours",), replays=1), timeout=600)
    run.finish()
    dead, alive = run.results.measurements
    assert "ended with status 1" in dead.failure
    assert (alive.row, alive.failure) == ("small", None)
