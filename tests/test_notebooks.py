"""The form of the notebooks. `make test-notebooks` runs them."""

import ast
import json
from pathlib import Path

import pytest

PATHS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def code(path, index):
    cell = read(path)["cells"][index]
    assert cell["cell_type"] == "code"
    return "".join(cell["source"])


def test_all_open_with_the_same_install_cell():
    (cell,) = {code(path, 0) for path in PATHS}
    assert '\nSOURCE = ".."' in cell
    assert '"pip", "install"' in cell
    assert '"jaxreplay[plot,h5py] @ {url}"' in cell  # never by name: whatever PyPI has under it is not this package


@each_notebook
def test_the_manual_leaves_out_only_the_install_cell(path):
    hidden = [index for index, cell in enumerate(read(path)["cells"]) if "install" in cell["metadata"].get("tags", [])]
    assert hidden == [0]


@each_notebook
def test_is_stripped(path):
    notebook = read(path)
    assert notebook["metadata"]["kernelspec"]["name"] == "python3"
    for cell in notebook["cells"]:
        assert (cell.get("outputs", []), cell.get("execution_count")) == ([], None)


@each_notebook
def test_closes_with_an_assertion(path):
    assert isinstance(ast.parse(code(path, -1)).body[-1], ast.Assert)
