"""The two rules that keep a step in place on a TPU, held on the program lowered for one.

Its compiler copies whatever is reshaped or transposed, and transposes a wide table that is not padded.
"""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jaxreplay as jxr
from tests.buffers.support import laid_out, slow_but
from tests.buffers.whole_step import arguments, every_buffer, looped

CAPACITY = 2**24
WIDTHS = [(32,), (63,), (64,), (111,), (128,), (376,), (84, 84)]
OBS = [
    jax.ShapeDtypeStruct(shape, dtype)
    for shape, dtype in zip(WIDTHS, ["float32", "bfloat16", "uint8"] * 3, strict=False)
]
# The buffers that are left out have no table or write that these lack.
NAMES = "item-prioritized", "rainbow", "sequence", "episode", "rollout", "queue", "trajectory", "reservoir"
TOUCHING_PARTS = {"gather", "scatter"}
PASSING_ON = {"call", "case", "return", "while"}


def operations_on_large_arrays(function, *args):
    """The name and shape of each use of an array with at least one element for each slot."""
    found = set()

    def visit(operation):
        for value in [*operation.operands, *operation.results]:
            shape = tuple(map(int, re.findall(r"(\d+)x", str(value.type))))
            if math.prod(shape) >= CAPACITY:
                found.add((operation.name.rpartition(".")[2], shape))
        for region in operation.regions:
            for block in region:
                for inner in block:
                    visit(inner.operation)

    visit(jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).compiler_ir().operation)
    return found


@pytest.mark.parametrize(
    ("name", "seeds"),
    slow_but(
        [("rainbow", ()), ("item", (2,))],
        [*((name, ()) for name in NAMES), ("item", (2,)), ("rainbow", (2,))],
    ),
)
def test_a_step_only_gathers_from_and_scatters_into_padded_tables(name, seeds):
    buffer = every_buffer(CAPACITY)[name]
    with laid_out("tpu"):
        args = arguments(buffer, OBS, seeds)
    found = operations_on_large_arrays(looped(buffer, seeds), *args)
    assert {operation for operation, _ in found} - PASSING_ON <= TOUCHING_PARTS
    assert {shape[-1] for _, shape in found if len(shape) > len(seeds) + 1} == {32, 63, 128, 384, 7168}


def test_a_reshape_of_the_tree_would_be_seen():
    state = jax.eval_shape(jxr.ItemBuffer(CAPACITY, sampler=jxr.Prioritized()).init, 0)
    found = operations_on_large_arrays(jax.jit(lambda state: state.sampler.masses.levels[0].reshape(-1, 16)[5]), state)
    assert "reshape" in {operation for operation, _ in found}


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_no_other_platform_pads(platform):
    with laid_out(platform):
        state = jxr.ItemBuffer(9).init(jnp.zeros(376, jnp.uint8))
    assert max(leaf.nbytes for leaf in jax.tree.leaves(state)) == 10 * 376
