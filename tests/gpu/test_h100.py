"""Steps are in place on an H100, by its real compiler. Nothing runs, so this needs no GPU: see `make test-gpu`."""

import jax
import jax.numpy as jnp
import pytest

import jaxreplay as jxr
from benchmarks.h100 import on_h100
from tests.buffers.whole_step import arguments, every_buffer, looped

MOST_SCRATCH = 16e6  # bytes
CAPACITY = 2**23  # so that a copy of even a table of scalars is over the limit
SEEDS = pytest.mark.parametrize("seeds", [(), (2,)], ids=["one", "vmap"])
KINDS = [
    ((1,), "bool"),
    ((3,), "float16"),
    ((17,), "int8"),
    ((32,), "float32"),
    ((64,), "bfloat16"),
    ((111,), "float32"),
    ((128,), "int32"),
    ((376,), "float32"),
    ((8, 8, 3), "float8_e4m3fn"),
    ((84, 84), "uint8"),
]


def scratch(step, args):
    """Beside temporary arrays, any part of the new state that does not take the old one's memory."""
    memory = jax.jit(step, donate_argnums=0).lower(*args).compile().memory_analysis()
    state = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(args[0]))
    return memory.temp_size_in_bytes + max(state - memory.alias_size_in_bytes, 0)


@SEEDS
@pytest.mark.parametrize("name", every_buffer(CAPACITY))
def test_every_buffer_and_call(name, seeds):
    buffer, obs = every_buffer(CAPACITY)[name], [jax.ShapeDtypeStruct(*kind) for kind in KINDS[:6]]
    assert scratch(looped(buffer, seeds), on_h100(arguments(buffer, obs, seeds))) < MOST_SCRATCH


@SEEDS
@pytest.mark.parametrize(("shape", "dtype"), KINDS, ids=str)
@pytest.mark.parametrize("name", ["uniform", "rainbow"])
def test_every_width_and_dtype(name, shape, dtype, seeds):
    obs = jax.ShapeDtypeStruct(shape, dtype)
    buffer = every_buffer(2**26 if obs.size < 4 else 2**20 if obs.size > 1000 else 2**22)[name]
    assert scratch(looped(buffer, seeds), on_h100(arguments(buffer, obs, seeds))) < MOST_SCRATCH


def test_a_copy_is_seen_there_also_by_check_in_place():
    buffer = every_buffer(CAPACITY)["rainbow"]
    args = on_h100(arguments(buffer, jax.ShapeDtypeStruct((32,), "float32")))
    jxr.check_in_place(looped(buffer), *args)

    def through_the_store(state, step, key):
        def loss(scale):
            new = buffer.add(state, step.replace(reward=scale * step.reward))
            return jnp.sum(buffer.sample(new, key, 16).data.reward), new

        return jax.grad(loss, has_aux=True)(step.reward[0])

    assert scratch(through_the_store, args) > MOST_SCRATCH
    with pytest.raises(ValueError, match=r"store\.reward"):
        jxr.check_in_place(through_the_store, *args)
