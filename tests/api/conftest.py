"""A test that takes `kind` runs once for each kind of tensor, and one that takes `strided` for those with views."""

import os

import pytest

from .kinds import DeviceArrays, NumpyArrays, TorchTensors

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with other tests.

STRIDED_KINDS = {
    "numpy": NumpyArrays,
    "torch": lambda: TorchTensors("cpu"),
    "torch_without_table": lambda: TorchTensors("cpu", exchange_table=False),
    "cuda": lambda: TorchTensors("cuda"),
    "cuda_without_table": lambda: TorchTensors("cuda", exchange_table=False),
}
KINDS = STRIDED_KINDS | {"device_array": DeviceArrays}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]()


@pytest.fixture(params=STRIDED_KINDS)
def strided(request):
    return STRIDED_KINDS[request.param]()


@pytest.fixture(params=["cuda", "cuda_without_table"])
def cuda(request):
    return STRIDED_KINDS[request.param]()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")
