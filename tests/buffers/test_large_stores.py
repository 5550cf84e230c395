"""What only a large buffer has: a tree with stored levels above its leaves, and rows that a CPU fetches ahead."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import EXAMPLE, KEY, slow_but, steps

E, CAPACITY, CHUNK = 3, 90_000, 7001  # two stored levels above the leaves, and chunks that end anywhere in a family
LINEAR = {"alpha": 1.0, "epsilon": 0.0}
SHARED = {"num_envs": E, "sampler": jxr.Prioritized(**LINEAR)}
BUFFERS = {
    "n-step": jxr.TransitionBuffer(CAPACITY, n_step=3, compact=True, **SHARED),
    "strided": jxr.SequenceBuffer(CAPACITY, 5, stride=2, **SHARED),
    "maxima": jxr.TransitionBuffer(CAPACITY, num_envs=E, sampler=jxr.Prioritized(**LINEAR, max_over="buffer")),
}


def assert_levels_follow(tree, combine):
    below, *upper = map(np.asarray, tree.levels)
    assert len(upper) == 2
    for level in upper:
        families = below.reshape(-1, 16)
        np.testing.assert_allclose(level[: len(families)], combine(families, 1), rtol=1e-6)
        below = level


@pytest.mark.parametrize("name", slow_but(["n-step"], list(BUFFERS)))
def test_every_write_leaves_the_whole_tree_right(name):
    buffer, rng = BUFFERS[name], np.random.default_rng(0)

    @jax.jit
    def write(state, data, mask, priorities):
        state = buffer.extend(state, data, mask=mask, priorities=priorities)
        batch = buffer.sample(state, KEY, 64)
        return buffer.update_priorities(state, batch.ids, priorities[:64, 0]), batch.valid

    state, items = buffer.init(EXAMPLE), jax.jit(lambda state: buffer.get_all(state).replace(data=None))
    for chunk in range(7):  # which wraps
        obs = np.arange(chunk * CHUNK, (chunk + 1) * CHUNK)[:, None] + np.zeros((1, E), int)
        data = steps(obs, terminated=rng.random(obs.shape) < 0.05)
        state, drawn = write(state, data, rng.random(obs.shape) < 0.9, rng.random(obs.shape) * (8 - chunk))
        held, sampler = jax.device_get(items(state)), state.sampler
        assert drawn.all()
        np.testing.assert_allclose(held.probabilities, held.priorities / held.priorities.sum(dtype=float), rtol=1e-5)
        assert_levels_follow(sampler.masses, np.mean)
        if sampler.maxima is not None:
            assert_levels_follow(sampler.maxima, np.max)
            assert buffer.max_priority(state) == held.priorities.max()
    assert buffer.is_full(state)


def test_draws_pass_through_every_stored_level():
    buffer, priorities = jxr.ItemBuffer(CAPACITY, sampler=jxr.Prioritized(**LINEAR)), np.zeros(CAPACITY)
    priorities[[0, 15, 16, 4097, 65_536, CAPACITY - 1]] = [1, 2, 3, 4, 5, 1]
    state = jax.jit(buffer.extend)(buffer.init(0), np.arange(CAPACITY), priorities=priorities)
    assert (np.bincount(buffer.sample(state, KEY, 16).data, minlength=CAPACITY) == priorities).all()


def test_fetching_ahead_changes_no_row_and_no_gradient():
    buffer, rng = jxr.ItemBuffer(2**18), np.random.default_rng(0)
    rows = {"f": rng.standard_normal((40, 33), np.float32), "b": rng.random((40, 65)) < 0.5, "id": np.arange(40)}
    rows["f"][::3, 0] = np.nan

    def read(floats):
        state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], rows)), rows | {"f": floats})
        data = buffer.sample(state, KEY, 64).data
        return jnp.sum(data["f"][:, 16]), data

    gradient, data = jax.device_get(jax.jit(jax.grad(read, has_aux=True))(rows["f"]))
    for name, column in rows.items():
        np.testing.assert_array_equal(data[name], column[data["id"]])
    np.testing.assert_array_equal(gradient, np.outer(np.bincount(data["id"], minlength=40), np.arange(33) == 16))
