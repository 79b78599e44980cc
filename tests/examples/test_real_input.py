"""examples/real_input, at a small size."""

import subprocess
import sys
from pathlib import Path

import sparsemla

EXAMPLE = Path(__file__).parents[2] / "examples" / "real_input"


def run_script(name, *arguments):
    run = subprocess.run([sys.executable, EXAMPLE / name, *map(str, arguments)], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_real_activations_agree_with_transformers(model_folder, tmp_path):
    capture, layer = tmp_path / "capture.safetensors", tmp_path / "layer.safetensors"
    backends = [name for name in sparsemla.backends() if name != "reference"] or ["reference"]
    run_script("capture.py", capture, "--model", model_folder, "--tokens", 544)
    sizes = ("--top-k", 256, "--queries", 32, "--draws", 1000)
    report = run_script("compare.py", capture, "--layer", layer, *sizes, "--backends", *backends)
    verdicts = [line.split()[:2] for line in report.splitlines() if line.startswith("  ")]
    assert verdicts == [["ok", name] for name in ["selection", *["output,"] * 2, *["sample"] * 4]] * len(backends)
