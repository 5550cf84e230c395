"""Small helpers for the buffers' tests."""

import jax
import numpy as np

import jaxreplay as jxr

KEY = np.array([0, 7], np.uint32)
EXAMPLE = jxr.Transition(0, 0, 0.0, 0, terminated=False, truncated=False)
EXACT = jxr.Prioritized(alpha=1.0, beta=1.0, epsilon=0.0)


def steps(obs, *, reward=None, next_obs=None, terminated=None, truncated=None):
    """Transitions like `EXAMPLE`. By default each leads to `obs + 1`, pays `obs` and ends nothing."""
    obs = np.asarray(obs)
    terminated, truncated = (np.zeros(obs.shape, bool) if f is None else np.asarray(f) for f in (terminated, truncated))
    reward, next_obs = (
        np.asarray(obs if reward is None else reward),
        np.asarray(obs + 1 if next_obs is None else next_obs),
    )
    return jxr.Transition(obs, obs, reward, next_obs, terminated=terminated, truncated=truncated)


def filled(buffer, data, **options):
    return buffer.extend(buffer.init(EXAMPLE), data, **options)


def held(buffer, state):
    """The items on offer, in NumPy."""
    batch = jax.device_get(buffer.get_all(state))
    return batch[batch.valid]


def with_priorities(priorities, sampler=EXACT, capacity=None):
    """An `ItemBuffer` and a state that holds 0, 1, 2, ... at these priorities."""
    buffer = jxr.ItemBuffer(capacity or len(priorities), sampler=sampler)
    return buffer, buffer.extend(buffer.init(0), np.arange(len(priorities)), priorities=priorities)


def assert_same(a, b):
    """Equal structure and dtypes, and equal values up to rounding in floats."""
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(jax.device_get(a)), jax.tree.leaves(jax.device_get(b)), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5 if np.issubdtype(x.dtype, np.floating) else 0, strict=True)
