import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("framework", "script"), [("torch", "torch_compile.py"), ("jax", "jax_jit.py")])
def test_each_decode_step_sees_the_tokens_before_it(capsys, framework, script):
    pytest.importorskip(framework)
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [f"out [2, 16, 512] from {[keys] * 2} keys" for keys in (1, 2, 3, 3)]


def test_the_page_on_key_heads_prints_what_it_says(capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/operations/key-heads.md").read_text(encoding="utf-8"), re.S)[
        1
    ]
    exec(code, {})
    assert capsys.readouterr().out == code.rpartition("  # ")[2]


@pytest.mark.parametrize(("framework", "place"), [("torch", 0), ("jax", 1)])
def test_the_code_in_the_manual_prints_what_it_says(capsys, tmp_path, framework, place):
    pytest.importorskip(framework)
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(encoding="utf-8"), re.S)[place]
    (tmp_path / "manual.py").write_text(code)
    runpy.run_path(str(tmp_path / "manual.py"), run_name="__main__")
    assert capsys.readouterr().out == code.rpartition("  # ")[2]
