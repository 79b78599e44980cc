import re
import subprocess
import sys
from pathlib import Path

README = Path(__file__).parents[2] / "README.md"


def test_the_first_python_block_prints_what_it_says():
    code = re.search(r"^```python\n(.*?)^```", README.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)[1]
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    without_torch = f"import sys; sys.modules['torch'] = None\n{code}"
    run = subprocess.run([sys.executable, "-c", without_torch], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert promised
    assert run.stdout.splitlines() == promised
