"""The README and the manual run as they are written."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxreplay as jxr

ROOT = Path(__file__).parent.parent
PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text()]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        if "import gymnax" not in block or importlib.util.find_spec("gymnax"):
            exec(compile(block, page.name, "exec"), namespace)
    plt.close("all")
    assert "jxr" in namespace


def test_the_reference_lists_every_public_name():
    listed = [name for page in (ROOT / "docs/api").glob("*.md") for name in re.findall(r"::: (\S+)", page.read_text())]
    modules = ["plot", "interop.gymnax", "interop.gymnasium"]
    assert sorted(listed) == sorted(f"jaxreplay.{name}" for name in [*jxr.__all__, *modules])


def test_the_readme_example_prints_what_it_says():
    example = blocks(ROOT / "README.md")[0]
    done = subprocess.run([sys.executable, "-c", example], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == example.rpartition("# ")[2].strip()
