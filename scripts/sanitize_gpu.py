"""Runs every GPU kernel under compute-sanitizer's memcheck, initcheck and racecheck.

The calls are in tests/sanitizer. "coverage" checks, with ncu and cuobjdump, that they launch every kernel in the
extension. sparsemla must be importable. The exit code is 1 after any report, crash, timeout or unlaunched kernel.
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
CALLS = (sys.executable, "-m", "sanitizer")

# compute-sanitizer starts each of its lines with this. A clean run has no line but these two.
PREFIX = "========="
BANNER = f"{PREFIX} COMPUTE-SANITIZER"
CLEAN_SUMMARIES = {
    f"{PREFIX} ERROR SUMMARY: 0 errors",
    f"{PREFIX} RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
}
# These differ from other calls only in global memory, which racecheck does not watch, and would take it minutes.
WITHOUT_RACECHECK = {"long-rows"}
# Now and then racecheck of CUDA 13.0 overlooks a bar.sync in Hopper's score kernel. It judges by the barriers and not
# by timing, so a real hazard there is reported every time.
FALSE_HAZARD = re.compile(r"access at .*index_scores::sm90::.*score_kernel")
RACECHECK_ATTEMPTS = 3
TIMED_OUT = 124  # The exit code of `timeout`.


class CheckFailedError(Exception):
    """Holds the report."""


class Runner:
    """Runs commands from several threads, each under a time limit."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._started: list[subprocess.Popen[str]] = []

    def output_of(self, *command: str) -> str:
        path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        # Unlike subprocess's own limit, `timeout` also ends the tool's child, which holds the GPU.
        process = subprocess.Popen(
            ["timeout", "--kill-after=10", str(self._seconds), *command],
            env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="backslashreplace",
        )
        self._started.append(process)
        output, _ = process.communicate()
        if process.returncode == TIMED_OUT:
            raise CheckFailedError(f"{output}{command[0]} did not finish in {self._seconds:g} s")
        if process.returncode != 0:
            raise CheckFailedError(f"{output}{command[0]} ended with status {process.returncode}")
        return output

    def stop(self) -> None:
        """Ctrl-C does not reach the commands, since `timeout` gives each a process group of its own."""
        for process in self._started:
            process.terminate()


def sanitize_once(runner: Runner, tool: str, backend: str, family: str) -> None:
    options = [f"--tool={tool}", *TOOL_OPTIONS[tool], "--error-exitcode=1", "--show-backtrace=device"]
    output = runner.output_of("compute-sanitizer", *options, "--print-limit=40", *CALLS, backend, family)
    # A warning leaves the exit code at 0.
    said = {line.strip() for line in re.findall(f"{PREFIX}.*", output)} - {PREFIX, BANNER}
    if not said or not said <= CLEAN_SUMMARIES:
        raise CheckFailedError(f"{output}compute-sanitizer {'reported the above' if said else 'gave no summary'}")


def sanitize(runner: Runner, tool: str, backend: str, family: str) -> None:
    for attempts_left in reversed(range(RACECHECK_ATTEMPTS)):
        try:
            return sanitize_once(runner, tool, backend, family)
        except CheckFailedError as error:
            accesses = re.findall(r".* access at .*", str(error)) if tool == "racecheck" else []
            if not (attempts_left and accesses and all(map(FALSE_HAZARD.search, accesses))):
                raise


def check_coverage(runner: Runner, backends: list[str]) -> None:
    """Fail if these back ends have a kernel that no call launches."""
    listing = runner.output_of("cuobjdump", "--dump-resource-usage", _native.__file__)
    others = set(GPU_BACKENDS) - set(backends)
    compiled = re.findall(r"^ *Function (\S+):", listing, re.MULTILINE)
    kernels = {name for name in compiled if not any(backend in name for backend in others)}
    if not kernels:
        raise CheckFailedError("cuobjdump lists no kernel")
    unreached = set(kernels)
    for backend in backends:
        unreached -= set(re.findall(r"\w+", runner.output_of(*PROFILER.split(), *CALLS, backend)))
    print(f"the calls launch {len(kernels) - len(unreached)} of {len(kernels)} kernels", flush=True)
    if unreached:
        raise CheckFailedError("\n".join(f"never launched: {name}" for name in sorted(unreached)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", action="append", choices=[*TOOL_OPTIONS, "coverage"], help="default: all")
    parser.add_argument("--backend", action="append", choices=GPU_BACKENDS, help="default: the usable ones")
    parser.add_argument("--family", action="append", choices=FAMILIES, help="default: all")
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for one run (default: %(default)s)")
    args = parser.parse_args()
    backends = args.backend or [backend for backend in GPU_BACKENDS if backend in sparsemla.backends()]
    if not backends:
        parser.error("no GPU back end is usable; `sparsemla info` says why")
    tools = args.tool or ["coverage", *TOOL_OPTIONS]

    runner = Runner(args.timeout)
    jobs = {"coverage": partial(check_coverage, runner, backends)} if "coverage" in tools else {}
    for tool in (tool for tool in tools if tool in TOOL_OPTIONS):
        for backend in backends:
            for family in args.family or FAMILIES:
                if tool != "racecheck" or family not in WITHOUT_RACECHECK:
                    jobs[f"{tool} {backend} {family}"] = partial(sanitize, runner, tool, backend, family)

    start, failures = time.monotonic(), 0
    pool = ThreadPoolExecutor(args.jobs)
    try:
        names = {pool.submit(job): name for name, job in jobs.items()}
        for future in as_completed(names):
            error = future.exception()
            failures += error is not None
            verdict = "clean" if error is None else f"FAILED\n{error}"
            print(f"[{time.monotonic() - start:3.0f} s] {names[future]}: {verdict}", flush=True)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        runner.stop()
    print(f"{len(jobs) - failures} of {len(jobs)} runs are clean")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
