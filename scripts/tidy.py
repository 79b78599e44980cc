"""Runs clang-tidy on every C++ and CUDA source of a configured build, or on the sources named."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def preprocessor_flags(command: list[str]) -> list[str]:
    """The include folders and macros of a g++ or nvcc command, whose other flags Clang may not know."""
    flags = []
    for word, following in zip(command, [*command[1:], ""], strict=True):
        if word == "-isystem":
            flags += [word, following]
        elif word.startswith("-isystem="):
            flags += word.split("=", 1)
        elif word.startswith(("-I", "-D")):
            flags.append(word)
    return flags


def cuda_flags(command: list[str]) -> list[str]:
    """Parses the device side, for the oldest GPU that the command compiles for."""
    nvcc = next(Path(word) for word in command if Path(word).name == "nvcc")
    architecture = "sm_90a" if any("compute_90a" in word for word in command) else "sm_80"
    return [
        "-xcuda",
        "--cuda-device-only",
        f"--cuda-gpu-arch={architecture}",
        f"--cuda-path={nvcc.resolve().parents[1]}",
    ]


def check(entry: dict[str, str]) -> bool:
    command = shlex.split(entry["command"])
    flags = ["-std=c++20", "-w", *preprocessor_flags(command)]
    if entry["file"].endswith(".cu"):
        flags += cuda_flags(command)
    else:  # The sanitizer headers come with the compiler.
        flags += ["-idirafter", subprocess.check_output([command[0], "-print-file-name=include"], text=True).strip()]
    finished = subprocess.run(["clang-tidy", "--quiet", entry["file"], "--", *flags], capture_output=True, text=True)
    if finished.returncode != 0:
        print(finished.stdout + finished.stderr, flush=True)
    return finished.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with compile_commands.json")
    parser.add_argument("paths", type=Path, nargs="*", help="files or folders to check")
    arguments = parser.parse_args()

    wanted = [path.resolve() for path in arguments.paths] or [ROOT / name for name in ("bindings", "src", "tests")]
    entries = json.loads((arguments.build / "compile_commands.json").read_text())
    entries = [entry for entry in entries if any(Path(entry["file"]).is_relative_to(path) for path in wanted)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, entries))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} sources are clean")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
