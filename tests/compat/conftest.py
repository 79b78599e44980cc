import pytest

from api.kinds import TorchTensors


@pytest.fixture(params=["cpu", "cuda"])
def kind(request):
    return TorchTensors(request.param)
