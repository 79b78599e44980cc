import os
import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(("framework", "script"), [("torch", "torch_compile.py"), ("jax", "jax_jit.py")])
def test_each_decode_step_sees_the_tokens_before_it(capsys, framework, script):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    pytest.importorskip(framework)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / script), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [f"out [2, 16, 512] from {[keys] * 2} keys" for keys in (1, 2, 3, 3)]
