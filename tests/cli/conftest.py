from types import SimpleNamespace

import pytest

import sparsemla
from sparsemla._cli import main


@pytest.fixture
def command(capsys):
    """Runs `sparsemla` in this process, and gives its exit code and what it printed."""

    def run(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            code = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture(params=["reference", "cpu", "sm80", "sm90"])
def usable_backend(request):
    if request.param not in sparsemla.backends():
        pytest.skip(f"the {request.param} back end is not usable here")
    return request.param
