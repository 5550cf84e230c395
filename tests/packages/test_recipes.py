"""The manual's recipe for each environment library runs on that library. Here none is skipped."""

import pytest

from tests.manual import ROOT, blocks

SHARED, *RECIPES = blocks(ROOT / "docs/environments.md")


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda block: block.split()[1].partition(".")[0])
def test_a_recipe_runs(recipe):
    exec(compile(SHARED + recipe, "environments.md", "exec"), {"__name__": "__main__"})
