"""The README and the manual run as they are written."""

import re
import subprocess
import sys

import matplotlib.pyplot as plt
import pytest

import jaxreplay as jxr
from tests.manual import ROOT, blocks, missing_packages

PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        if not missing_packages(block):
            exec(compile(block, page.name, "exec"), namespace)
    plt.close("all")
    assert "jxr" in namespace


def test_only_an_absent_package_keeps_a_block_from_running():
    block = "import jax.numpy, absent_a.b\nfrom absent_c.d import e\nfrom jaxreplay.misspelt import f"
    assert missing_packages(block) == {"absent_a", "absent_c"}


def test_the_reference_lists_every_public_name():
    listed = [name for page in (ROOT / "docs/api").glob("*.md") for name in re.findall(r"::: (\S+)", page.read_text())]
    modules = ["plot", "datasets", "interop.gymnax", "interop.gymnasium", "interop.brax", "interop.playground"]
    assert sorted(listed) == sorted(f"jaxreplay.{name}" for name in [*jxr.__all__, *modules])


def test_the_readme_example_prints_what_it_says():
    example = blocks(ROOT / "README.md")[0]
    done = subprocess.run([sys.executable, "-c", example], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == example.rpartition("# ")[2].strip()
