"""`sparsemla info`: what is installed, and which back ends work."""

import argparse
import importlib.metadata
import platform

import sparsemla
from sparsemla._tools.engine import BACKENDS, Engine, choose_engine, why_unusable
from sparsemla._types import Backend

_PACKAGES = ("numpy", "ml_dtypes", "torch", "jax", "transformers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments."""


def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _state_of(backend: Backend, default: str) -> str:
    if reason := why_unusable(backend):
        return f"unusable: {reason}"
    state = f"usable, on {Engine(backend, backend).hardware()}"
    return f"{state} (the default)" if backend == default else state


def main(args: argparse.Namespace) -> int:
    system = f"{platform.system()} {platform.machine()}"
    print(f"sparsemla {sparsemla.__version__}, Python {platform.python_version()}, {system}")
    print("\nBack ends")
    default = choose_engine("auto").backend
    for backend in BACKENDS:
        print(f"  {backend:<14}{_state_of(backend, default)}")
    print("\nPackages")
    for package in _PACKAGES:
        print(f"  {package:<14}{_version_of(package)}")
    return 0
