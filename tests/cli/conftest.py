from types import SimpleNamespace

import pytest

from sparsemla._tools.cli import main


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
