"""The exit code of scripts/sanitize_gpu.py, with shell scripts in place of NVIDIA's tools."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "sanitize_gpu.py"

BANNER = "echo '========= COMPUTE-SANITIZER'"
NO_ERRORS = "echo '========= ERROR SUMMARY: 0 errors'"
NO_HAZARDS = "echo '========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)'"
CLEAN = f'{BANNER}; echo top_k; if [ "$1" = --tool=racecheck ]; then {NO_HAZARDS}; else {NO_ERRORS}; fi'
KERNELS = ["_ZN4sm9012score_kernelEv", "_ZN4sm8012score_kernelEv", "_Z6gatherv"]


def launching(*kernels):
    return f"printf '  %s (1, 1, 1)x(128, 1, 1), Context 1, Stream 7\\n' {' '.join(kernels)}"


@pytest.fixture
def sanitize(tmp_path, monkeypatch, capsys):
    """Runs the script with tools that find nothing, but for those given. `None` stands for a missing one."""

    def run(*options, **changed):
        listing = f"printf ' Function %s:\\n  REG:32 STACK:0\\n' {' '.join(KERNELS)}"
        tools = {"compute_sanitizer": CLEAN, "cuobjdump": listing, "ncu": launching(KERNELS[0], KERNELS[2])}
        for name, body in (tools | changed).items():
            if body is not None:
                tool = tmp_path / name.replace("_", "-")
                tool.write_text(f"#!/bin/sh\n{body}\n")
                tool.chmod(0o755)
        for name in ("timeout", "sleep"):
            os.symlink(shutil.which(name), tmp_path / name)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--backend", "sm90", "--family", "hostile", *options])
        with pytest.raises(SystemExit) as exit:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        return exit.value.code, capsys.readouterr().out

    return run


def test_clean_runs_pass(sanitize):
    code, out = sanitize()
    assert code == 0
    assert "the calls launch 2 of 2 kernels" in out
    assert out.endswith("4 of 4 runs are clean\n")


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("echo '========= ERROR SUMMARY: 10 errors'; exit 1", "10 errors"),
        ("echo '========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)'", "1 warning"),
        ("echo '========= RACECHECK SUMMARY: 0 hazards displayed (3 errors, 0 warnings)'", "3 errors"),
        (f"{NO_ERRORS}; echo '========= ERROR SUMMARY: 2 errors'", "2 errors"),
        (f"echo 'top_k========= Warning: launch not tracked'; {NO_ERRORS}", "not tracked"),
        (f"printf '\\377\\n'; {NO_ERRORS}; exit 3", "status 3"),
        (f"{NO_ERRORS}; kill -KILL $$", "ended with status"),
        (BANNER, "no summary"),
        (":", "no summary"),
    ],
)
@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "racecheck"])
def test_one_report_or_crash_fails(sanitize, tool, body, shown):
    code, out = sanitize(compute_sanitizer=f'if [ "$1" = --tool={tool} ]; then {body}; else {CLEAN}; fi')
    assert code == 1
    assert f"{tool} sm90 hostile: FAILED" in out
    assert shown in out
    assert out.endswith("3 of 4 runs are clean\n")


@pytest.mark.parametrize(
    ("tool", "name"), [("memcheck", "compute_sanitizer"), ("coverage", "ncu"), ("coverage", "cuobjdump")]
)
def test_a_hang_fails(sanitize, tool, name):
    # The tool's child holds the pipe, so this returns only once that has ended too.
    code, out = sanitize("--tool", tool, "--timeout", "0.5", **{name: f"{NO_ERRORS}; sleep 3600 & wait"})
    assert code == 1
    assert "did not finish in 0.5 s" in out


@pytest.mark.parametrize(
    ("changed", "shown"),
    [
        ({"ncu": launching(KERNELS[0])}, f"never launched: {KERNELS[2]}"),
        ({"ncu": launching(KERNELS[1], KERNELS[2])}, f"never launched: {KERNELS[0]}"),
        ({"ncu": f"{launching(*KERNELS)}; exit 9"}, "ncu ended with status 9"),
        ({"cuobjdump": ":"}, "cuobjdump lists no kernel"),
        ({"cuobjdump": None}, "cuobjdump ended with status 127"),
        ({"ncu": None}, "ncu ended with status 127"),
        ({"compute_sanitizer": None}, "compute-sanitizer ended with status 127"),
    ],
)
def test_an_unlaunched_kernel_or_a_missing_tool_fails(sanitize, changed, shown):
    code, out = sanitize(**changed)
    assert code == 1
    assert shown in out


@pytest.mark.parametrize(
    ("kernel", "reports", "expected"),
    [("index_scores::sm90::score_kernel", 2, 0), ("index_scores::sm90::score_kernel", 3, 1), ("top_k::kernel", 1, 1)],
)
def test_only_a_hazard_in_hoppers_score_kernel_must_repeat(sanitize, tmp_path, kernel, reports, expected):
    runs = tmp_path / "runs"
    runs.write_text("0\n")
    hazard = f"echo '========= Error: Race reported between Write access at {kernel}'; exit 1"
    body = f"read n < {runs}; echo $((n + 1)) > {runs}; if [ $n -lt {reports} ]; then {hazard}; fi; {CLEAN}"
    code, _ = sanitize("--tool=racecheck", compute_sanitizer=body)
    assert code == expected
