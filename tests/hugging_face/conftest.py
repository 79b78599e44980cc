import pytest

from api.kinds import TorchTensors


@pytest.fixture
def no_gradients():
    with pytest.importorskip("torch").no_grad():
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request, no_gradients):
    return TorchTensors(request.param).device
