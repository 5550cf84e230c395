"""The forms that an accelerator runs, here on the CPU against the list models, and the loops that they leave."""

import ast
import inspect
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.base import scatters
from tests.buffers import list_runs
from tests.buffers.stream_run import BUFFERS, Run
from tests.buffers.whole_step import arguments, every_buffer, whole_step
from tests.returns import model

SOURCE = Path(jxr.__file__).parent


def choices_in_source(*names):
    """The file and the line of each call of `platform_dependent` that has a branch of one of these names."""
    return {
        (str(path), node.lineno)
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "platform_dependent"
        if any(keyword.arg in names for keyword in node.keywords)
    }


@pytest.fixture
def chosen(request, monkeypatch):
    """Makes `platform_dependent` choose as on the platform that is the parameter, and gives the places where it did."""
    places = set()

    def choose(*args, default, **branches):
        caller = inspect.currentframe().f_back
        places.add((caller.f_code.co_filename, caller.f_lineno))
        return branches.get(request.param, default)(*args)

    monkeypatch.setattr(jax.lax, "platform_dependent", choose)
    # JAX keeps its traces apart by this setting, so these tests neither find nor leave any that others use.
    with jax.default_matmul_precision({"cuda": "high", "tpu": "highest"}[request.param]):
        yield places


@pytest.fixture
def repeats(monkeypatch):
    """For each scatter that ran with the promise of unique indices, how many of them were repeats."""
    counts, original = [], scatters.scatter

    def count(*index):
        axes = np.stack(np.broadcast_arrays(*index)).reshape(len(index), -1)
        counts.append(np.count_nonzero(~np.diff(axes[:, np.lexsort(axes)]).any(axis=0)))

    def scatter(array, index, values, **options):
        if options.get("unique"):
            jax.debug.callback(count, *jax.tree.leaves(index))
        return original(array, index, values, **options)

    for name, module in list(sys.modules.items()):
        if name.startswith("jaxreplay.") and getattr(module, "scatter", None) is original:
            monkeypatch.setattr(module, "scatter", scatter)
    return counts


def check_a_large_uniform_buffer():
    """Only a table of 8 MB and a batch of 16 rows come to the choice of whether to fetch rows ahead."""
    buffer, rows = jxr.ItemBuffer(2**18), np.arange(40 * 8).reshape(40, 8)
    batch = jax.jit(lambda: buffer.sample(buffer.extend(buffer.init(rows[0]), rows), list_runs.KEY, 16))()
    assert set(map(tuple, batch.data.tolist())) <= set(map(tuple, rows.tolist()))


@pytest.mark.parametrize("chosen", ["cuda"], indirect=True)
@pytest.mark.slow
def test_every_form_for_a_gpu_matches_the_models_and_writes_no_index_twice(chosen, repeats):
    Run(BUFFERS["episode"], sparse=True).check(seeds=2, turns=25)
    Run(BUFFERS["rainbow"]).check(seeds=2, turns=25)
    list_runs.check_stateful()
    check_a_large_uniform_buffer()
    for name in ("gae", "n_step_returns"):
        given = model.random_arguments(0)
        model.assert_close(model.call(name, given), model.expected(name, given))
    assert chosen == choices_in_source("default")
    jax.effects_barrier()
    assert set(repeats) == {0}


@pytest.mark.parametrize("chosen", ["tpu"], indirect=True)
def test_every_form_for_a_tpu_alone_matches_the_models(chosen):
    list_runs.check_many_items()
    assert chosen >= choices_in_source("tpu") != set()


@pytest.mark.parametrize("name", ["rainbow", "sequence"])
def test_a_step_has_no_loop_on_an_accelerator(name):
    buffer = every_buffer(2**17)[name]
    traced = jax.jit(lambda *args: whole_step(buffer, *args)).trace(
        *arguments(buffer, jax.ShapeDtypeStruct((), "int8"))
    )
    for platform in ("cuda", "tpu"):
        # Not jax.export, which spells out JAX's own cumulative sums as loops for portability.
        assert "stablehlo.while" not in traced.lower(lowering_platforms=(platform,)).as_text()
