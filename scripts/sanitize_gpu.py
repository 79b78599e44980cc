"""Runs every GPU kernel under compute-sanitizer's memcheck, initcheck and racecheck.

The calls are in tests/sanitizer. "coverage" checks, with ncu and cuobjdump, that they launch every kernel in the
extension. sparsemla must be importable.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import sparsemla
from sparsemla import _native

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))

from sanitizer.calls import FAMILIES  # noqa: E402

GPU_BACKENDS = ("sm90", "sm80")
TOOL_OPTIONS = {"memcheck": ["--padding=4096"], "initcheck": [], "racecheck": []}
PROFILER = "ncu --clock-control=none --cache-control=none --metrics=launch__grid_size --print-kernel-base=mangled"


def run_calls(tool: list[str], backend: str, *families: str) -> subprocess.CompletedProcess[str]:
    command = [*tool, sys.executable, "-m", "sanitizer", backend, *families]
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def sanitize(tool: str, backend: str, family: str) -> str:
    """Return the report of a failure, or nothing."""
    options = [f"--tool={tool}", *TOOL_OPTIONS[tool], "--error-exitcode=1", "--show-backtrace=device"]
    finished = run_calls(["compute-sanitizer", *options, "--print-limit=40"], backend, family)
    is_clean = finished.returncode == 0 and re.search(r"SUMMARY: 0 (errors|hazards)", finished.stdout)
    return "" if is_clean else finished.stdout or "no output"


def kernel_names(text: str) -> set[str]:
    return set(re.findall(r"\b_Z\w+_kernel\w+", text))


def find_unreached(backends: list[str]) -> str:
    """Return the kernels of these back ends that no call launches, or nothing."""
    listing = subprocess.check_output(["cuobjdump", "--dump-resource-usage", _native.__file__], text=True)
    others = set(GPU_BACKENDS) - set(backends)
    kernels = {name for name in kernel_names(listing) if not any(backend in name for backend in others)}
    unreached = set(kernels)
    for backend in backends:
        finished = run_calls(PROFILER.split(), backend)
        if finished.returncode != 0:
            return finished.stdout or "no output"
        unreached -= kernel_names(finished.stdout)
    print(f"the calls launch {len(kernels) - len(unreached)} of {len(kernels)} kernels", flush=True)
    return "\n".join(sorted(unreached)) if kernels else "cuobjdump lists no kernel"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", action="append", choices=[*TOOL_OPTIONS, "coverage"], help="default: all")
    parser.add_argument("--backend", action="append", choices=GPU_BACKENDS, help="default: the usable ones")
    parser.add_argument("--family", action="append", choices=FAMILIES, help="default: all")
    parser.add_argument("--jobs", type=int, default=8)
    args = parser.parse_args()
    backends = args.backend or [backend for backend in GPU_BACKENDS if backend in sparsemla.backends()]
    if not backends:
        parser.error("no GPU back end is usable; `sparsemla info` says why")
    tools = args.tool or ["coverage", *TOOL_OPTIONS]

    jobs = {"coverage": partial(find_unreached, backends)} if "coverage" in tools else {}
    for tool in (tool for tool in tools if tool in TOOL_OPTIONS):
        for backend in backends:
            for family in args.family or FAMILIES:
                jobs[f"{tool} {backend} {family}"] = partial(sanitize, tool, backend, family)

    start, failures = time.monotonic(), 0
    with ThreadPoolExecutor(args.jobs) as pool:
        names = {pool.submit(job): name for name, job in jobs.items()}
        for future in as_completed(names):
            report = future.result()
            failures += bool(report)
            verdict = f"FAILED\n{report}" if report else "clean"
            print(f"[{time.monotonic() - start:3.0f} s] {names[future]}: {verdict}", flush=True)
    print(f"{len(jobs) - failures} of {len(jobs)} runs are clean")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
