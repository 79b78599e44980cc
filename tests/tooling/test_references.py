"""The two reference pages name all that is public."""

import re
from pathlib import Path

import sparsemla

ROOT = Path(__file__).parents[2]


def names_in(page):
    return set(re.findall(r"`(\w+)`", (ROOT / "docs" / page).read_text()))


def test_python():
    assert set(sparsemla.__all__) - names_in("python.md") == set()


def test_cpp():
    headers = "".join(path.read_text() for path in (ROOT / "include" / "sparsemla").glob("*.h"))
    calls = re.findall(r"^Status (\w+)\((?:const (\w+Args)&)?", headers, re.MULTILINE)
    assert ("attention", "AttentionArgs") in calls
    assert {name for call in calls for name in call if name} - names_in("cpp.md") == set()
