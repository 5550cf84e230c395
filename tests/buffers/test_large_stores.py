"""What only a large buffer has: a tree with stored levels above its leaves, and rows that a CPU fetches ahead."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import EXACT, EXAMPLE, KEY, steps

MAXIMA = jxr.Prioritized(alpha=1.0, epsilon=0.0, max_over="buffer")
# Each case is a buffer, the steps in one write, the number of writes, and how many levels its tree stores.
# No ring has a multiple of 16 rows, so a write that wraps cuts through a node at the ring's end.
CASES = {
    "items": (jxr.ItemBuffer(10_001, sampler=EXACT), 64, 400, 2),
    "long writes": (jxr.TransitionBuffer(3 * 30_001, n_step=3, num_envs=3, compact=True, sampler=EXACT), 7001, 12, 3),
    "short rings": (jxr.SequenceBuffer(101 * 53, 5, stride=2, num_envs=101, sampler=EXACT), 21, 30, 2),
    "single steps": (jxr.TransitionBuffer(101 * 53, n_step=2, num_envs=101, sampler=MAXIMA), 7, 30, 2),
}


def assert_levels_follow(tree, combine):
    below, *upper = map(np.asarray, tree.levels)
    for level in upper:
        families = below.reshape(-1, 16)
        np.testing.assert_allclose(level[: len(families)], combine(families, 1), rtol=1e-6)
        below = level


@pytest.mark.parametrize(("buffer", "length", "writes", "levels"), CASES.values(), ids=CASES)
def test_every_write_leaves_the_whole_tree_right(buffer, length, writes, levels):
    rng, state = np.random.default_rng(0), buffer.init(EXAMPLE)
    shape = (length, buffer.num_envs) if hasattr(buffer, "num_envs") else (length,)
    items = jax.jit(lambda state: buffer.get_all(state).replace(data=None))
    assert len(state.sampler.masses.levels) == levels
    for write in range(writes):
        state = buffer.clear(state) if write == writes - 1 else state
        obs = np.indices(shape)[0] + write * length
        data = steps(obs, terminated=rng.random(shape) < 0.05)
        # Priorities fall, so the largest is evicted again and again.
        priorities = rng.random(shape) * (writes - write)
        state = buffer.extend(state, data, mask=rng.random(shape) < 0.9, priorities=priorities)
        held = jax.device_get(items(state))
        np.testing.assert_allclose(held.probabilities, held.priorities / held.priorities.sum(dtype=float), rtol=1e-5)
        assert_levels_follow(state.sampler.masses, np.mean)
        if buffer.sampler is MAXIMA:
            assert_levels_follow(state.sampler.maxima, np.max)
            assert buffer.max_priority(state) == held.priorities.max()
    assert writes * np.prod(shape) > 2 * buffer.capacity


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
