"""`check_in_place` finds each kind of hidden copy, and passes steps that have none."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import KEY

ROW, TABLE = np.zeros(32, np.float32), jax.ShapeDtypeStruct((4096, 300), jnp.float32)
UNIFORM, PRIORITIZED = jxr.ItemBuffer(2**18), jxr.ItemBuffer(2**18, sampler=jxr.Prioritized())
ROLLOUT, SMALL = jxr.RolloutBuffer(2**14), jxr.ItemBuffer(10_000)


def abstract(buffer):
    return jax.eval_shape(buffer.init, ROW)


def with_network(state, weights):
    """Its activations, gradients and transposed weights have as many elements as the priorities."""

    def loss(weights, batch):
        hidden = jnp.tanh(jnp.tile(batch.data, (1, 16)) @ weights)
        return jnp.sum((hidden @ weights) ** 2), hidden[:, 0]

    state = PRIORITIZED.add(state, ROW)
    batch = PRIORITIZED.sample(state, KEY, 512)
    gradient, errors = jax.grad(loss, has_aux=True)(weights, batch)
    return PRIORITIZED.update_priorities(state, batch.ids, errors), weights - gradient


def on_policy(state):
    state = ROLLOUT.add(state, ROW)
    return ROLLOUT.clear(state), jnp.sort(ROLLOUT.get_all(state).data)


def with_ordered_print(state):
    jax.debug.print("a token comes before the arguments", ordered=True)
    return UNIFORM.add(state, ROW)


def through_the_store(buffer):
    def loss(weights, state):
        state = buffer.add(state, jnp.tanh(weights))
        batch = buffer.get_all(state) if buffer is ROLLOUT else buffer.sample(state, KEY, 8)
        return jnp.sum(batch.data**2), state

    return lambda state, weights: jax.grad(loss, has_aux=True)(weights, state)


@pytest.mark.parametrize(
    ("step", "args"),
    [
        (with_network, (abstract(PRIORITIZED), np.zeros((512, 512), np.float32))),
        (on_policy, (abstract(ROLLOUT),)),
        (with_ordered_print, (abstract(UNIFORM),)),
        (PRIORITIZED.clear, (abstract(PRIORITIZED),)),
        (lambda state: UNIFORM.sample(state, KEY, 8), (abstract(UNIFORM),)),
        (lambda table: 2 * table, (TABLE,)),
        (lambda state, x: (UNIFORM.add(state, x), jnp.arctan2(x, x[::-1]).reshape(2, -1)), (abstract(UNIFORM), ROW)),
        (lambda state: (state, SMALL.sample(state, KEY, 12_000)), (abstract(SMALL),)),
    ],
    ids=["network", "rollout", "print", "clear", "read only", "elementwise", "arctan2", "large batch"],
)
def test_a_step_that_is_in_place_passes(step, args):
    jxr.check_in_place(step, *args)


@pytest.mark.parametrize(
    ("step", "args", "message"),
    [
        (
            jax.vmap(UNIFORM.add, (None, 0)),
            (abstract(UNIFORM), np.zeros((2, 32))),
            "donation is dropped.*Map over states",
        ),
        (
            lambda table: table.astype(jnp.bfloat16),
            (TABLE,),
            r"args\[0\]: float32\[4096, 300\]: its donation is dropped",
        ),
        (through_the_store(UNIFORM), (abstract(UNIFORM), ROW), r"float32\[262145, 32\]: .*stop_gradient"),
        (through_the_store(ROLLOUT), (abstract(ROLLOUT), ROW), r"float32\[16385, 32\]: .*stop_gradient"),
        (lambda table: (table, table.T), (TABLE,), r"args\[0\]: float32\[4096, 300\]"),
        (
            lambda state: (state, jnp.median(UNIFORM.get_all(state).data, 0)),
            (abstract(UNIFORM),),
            "is made.*whole store",
        ),
        (
            lambda state, i: (state, jnp.cumsum(state.sampler.values)[i]),
            (abstract(PRIORITIZED), np.arange(4)),
            "values",
        ),
    ],
    ids=["vmap", "cast", "grad", "grad of a rollout", "transpose", "whole read", "running sum"],
)
def test_other_scratch_and_dropped_donations_are_named(step, args, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        jxr.check_in_place(step, *args)


def test_a_plain_copy_is_named_by_its_leaf():
    def old_and_new(row, state):
        return UNIFORM.add(state, row), state

    with pytest.raises(ValueError, match=r"(?s)args\[1\]\.store\S*: float32\[\d+, 32\]: copied.*the old state"):
        jxr.check_in_place(old_and_new, ROW, abstract(UNIFORM), donate_argnums=1)

    def maybe_add(state, go):
        return jax.lax.cond(go, lambda state: UNIFORM.add(state, ROW), lambda state: state, state)

    states = jax.eval_shape(jax.vmap(lambda _: UNIFORM.init(ROW)), np.zeros(2))
    with pytest.raises(ValueError, match="Pass mask="):
        jxr.check_in_place(jax.vmap(maybe_add), states, np.ones(2, bool))
    with pytest.raises(ValueError, match="donate_argnums"):
        jxr.check_in_place(maybe_add, abstract(UNIFORM), True, donate_argnums=2)


def sample_then_add(state):
    return UNIFORM.add(state, ROW), UNIFORM.sample(state, KEY, 16)


def unrolled(state):
    def trip(state, key):
        state = UNIFORM.add(state, ROW)
        return state, UNIFORM.sample(state, key, 64)

    return jax.lax.scan(trip, state, jax.random.split(KEY, 4), unroll=2)


@pytest.mark.parametrize(("step", "cause"), [(sample_then_add, "Add first"), (unrolled, "unroll above 1")])
def test_a_read_before_an_unrelated_write_is_named_exactly_where_it_copies(step, cause):
    """The newest compiler for the CPU puts the two in order by itself."""
    memory = jax.jit(step, donate_argnums=0).lower(abstract(UNIFORM)).compile().memory_analysis()
    with pytest.raises(ValueError, match=cause) if memory.temp_size_in_bytes > 2**20 else contextlib.nullcontext():
        jxr.check_in_place(step, abstract(UNIFORM))
