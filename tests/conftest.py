"""Options and fixtures. A test that takes `lib` or `usable_backend` runs once on each back end."""

import importlib.util
import os
import zlib

import pytest

# The oracle's products are small, and BLAS threads would fight the test workers for cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
pytest.register_assert_rewrite("conformance.harness")

GPU_BACKENDS = ("sm80", "sm90")
BACKENDS = ("reference", "cpu", *GPU_BACKENDS)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=BACKENDS,
        help="test only this back end, and fail if it is unusable; may be repeated",
    )
    parser.addoption("--draws", type=int, default=12, help="random cases for each property test")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on the GPU back ends only")
    config.addinivalue_line("markers", "randomized: runs --draws times, each with its own `rng`")


def _torch_has_cuda():
    return importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()


def _why_untestable(backend):
    import sparsemla
    from sparsemla._tools.engine import why_unusable

    if backend not in sparsemla.backends():
        return f"the {backend} back end is not usable here: {why_unusable(backend)}"
    if backend in GPU_BACKENDS and not _torch_has_cuda():
        return "the GPU tests need PyTorch with CUDA"
    return None


def pytest_sessionstart(session):
    """A back end that was asked for must not pass by having all its tests skipped."""
    for backend in session.config.getoption("--backend") or ():
        if reason := _why_untestable(backend):
            pytest.exit(f"--backend {backend}: {reason}", pytest.ExitCode.TESTS_FAILED)


def _takes_backend(test):
    return not {"lib", "usable_backend"}.isdisjoint(test.fixturenames)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("randomized"):
        metafunc.fixturenames.append("draw")
        metafunc.parametrize("draw", range(metafunc.config.getoption("--draws")))
    if _takes_backend(metafunc):
        metafunc.parametrize("backend", GPU_BACKENDS if metafunc.definition.get_closest_marker("gpu") else BACKENDS)


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("--backend") or BACKENDS
    unwanted = {item for item in items if _takes_backend(item) and item.callspec.params["backend"] not in chosen}
    config.hook.pytest_deselected(items=list(unwanted))
    items[:] = [item for item in items if item not in unwanted]


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so that every back end gets the same data."""
    import numpy as np

    name = request.node.name
    for backend in BACKENDS:
        name = name.replace(backend, "")
    return np.random.default_rng(zlib.crc32(name.encode()))


@pytest.fixture
def usable_backend(backend):
    """A back end's name, for tests that need neither the harness nor PyTorch."""
    import sparsemla

    if backend not in sparsemla.backends():
        pytest.skip(f"the {backend} back end is not usable here")
    return backend


@pytest.fixture
def lib(backend):
    """The library on one back end, behind the conformance harness."""
    from conformance.harness import Library, NumpyMemory, TorchMemory

    if reason := _why_untestable(backend):
        pytest.skip(reason)
    memory = TorchMemory("cuda") if backend in GPU_BACKENDS else NumpyMemory()
    yield Library(backend, memory)
    try:
        memory.synchronize()
    except RuntimeError:
        # A kernel fault poisons the CUDA context. xdist replaces a dead worker with a fresh one.
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise
