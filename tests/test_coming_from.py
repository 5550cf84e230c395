"""Every call in the tables of the "Coming from" page runs, as it is read from the page."""

import ast
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

with warnings.catch_warnings(action="ignore"):  # its dependencies use deprecated parts of JAX
    import rlax

PAGE = (Path(__file__).parents[1] / "docs" / "coming-from.md").read_text()
LIBRARIES = ["flashbax", "rlax", "MushroomRL", "PRL", "SoulsAI", "MetaBox", "ai.rl"]
INTRODUCTION, *SECTIONS = re.split(r"^## (.*)\n", PAGE, flags=re.MULTILINE)


def rows(library):
    """The cells of the library's table: theirs, ours and what differs."""
    text = SECTIONS[SECTIONS.index(library) + 1]
    header, _, *body = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")
    )
    assert header == ["theirs", "ours", "what differs"]
    assert body
    return body


def spans(cell):
    """The code of a cell, which may hold nothing else."""
    assert re.fullmatch(r"`[^`]+`(<br>`[^`]+`)*", cell), f"expected code or 'none', got {cell!r}"
    return re.findall(r"`([^`]+)`", cell)


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """What the page's opening block defines."""
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"^```python\n(.*?)^```", INTRODUCTION, re.DOTALL | re.MULTILINE)[1], names)
    return names


def test_each_library_has_a_section():
    assert SECTIONS[::2] == LIBRARIES


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_our_column_runs_from_top_to_bottom(library, namespace):
    for theirs, ours, difference in rows(library):
        if ours == "none":
            assert difference, f"{theirs} has no counterpart, and nothing says what to do instead"
            continue
        code = ast.parse("\n".join(spans(ours)))
        assert any(isinstance(node, ast.Call) for node in ast.walk(code)), f"{theirs} has no call"
        exec(compile(code, f"<the row of {theirs}>", "exec"), namespace)


@pytest.mark.parametrize("function", ["retrace_continuous", "td_lambda", "vtrace"])  # tests/returns has the others
def test_a_row_gives_the_errors_of_rlax_and_their_gradient(function, namespace):
    (row,) = (row for row in rows("rlax") if row[0].startswith(f"`{function}("))
    namespace[function] = getattr(rlax, function)
    namespace["discount_t"] = np.where(namespace["terminated"], 0, namespace["gamma"]).astype(np.float32)

    def errors_and_slopes(cell):
        def errors(values, next_values):
            return eval(*spans(cell), namespace | {"values": values, "next_values": next_values})

        inputs = namespace["values"], namespace["next_values"]
        return jax.jit(lambda inputs: jax.jvp(errors, inputs, inputs))(inputs)

    with jax.numpy_dtype_promotion("standard"):
        theirs = errors_and_slopes(row[0])
    np.testing.assert_allclose(errors_and_slopes(row[1]), theirs, atol=1e-5)
