"""The README and the manual run as they are written."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from tests.manual import ROOT, blocks, missing_packages

PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    # The tutorial trains with optax.adam, which does not run under strict promotion.
    with jax.numpy_dtype_promotion("standard" if page.name == "tutorial.md" else "strict"):
        for block in blocks(page):
            if not missing_packages(block):
                exec(compile(block, page.name, "exec"), namespace)
    assert "jxr" in namespace


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_the_code_of_a_page_fits_the_site(page):
    """`docs/site.css` makes room for so many characters."""
    assert [line for block in blocks(page, r"\w*") for line in block.splitlines() if len(line) > 88] == []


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
    assert done.stdout == blocks(ROOT / "README.md", "text")[0]


@pytest.mark.slow
def test_the_glossary_draws_the_items_that_the_buffer_offers():
    obs = np.array([1, 2, 3, 4, 5, 11, 12, 13])
    steps = jxr.Transition(obs, obs, obs, obs + 1, terminated=obs == 5, truncated=None)
    replay = jxr.Stateful(jxr.TransitionBuffer(capacity=6, n_step=2))
    replay.extend(steps)
    items = replay.newest(len(replay)).data
    drawn = re.findall(r'class="item"/><text[^>]*>(\d+) → (\d+)', (ROOT / "docs/glossary.svg").read_text("utf-8"))
    assert np.array(drawn, int).T.tolist() == [items.obs.tolist(), items.next_obs.tolist()]
