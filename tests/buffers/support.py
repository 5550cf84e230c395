"""Small helpers for the buffers' tests, and a catalogue of buffers that they share.

Each new buffer, example or shape costs about a second to compile, so a test takes these where it can.
Settings that fix no shape (`gamma`, `alpha`, `beta`, `min_size`) may differ at no cost.
"""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.storage import layout

KEY = np.array([0, 7], np.uint32)
EXAMPLE = jxr.Transition(0, 0, 0.0, 0, terminated=False, truncated=False)
EXACT = jxr.Prioritized(alpha=1.0, beta=1.0, epsilon=0.0)

ITEMS = jxr.ItemBuffer(8)
ONE_STEP = jxr.TransitionBuffer(8, gamma=0.5)
THREE_STEP = jxr.TransitionBuffer(8, n_step=3, gamma=0.5)
STACKED = jxr.TransitionBuffer(8, frame_stack=3)
TWO_ENVS = jxr.TransitionBuffer(8, num_envs=2)
EPISODES = jxr.EpisodeBuffer(8, 4)
DRAWS = 400  # a batch size that is enough to show every item of these


@dataclasses.dataclass(frozen=True)
class TimeMajor(layout.Layout):
    """By time for every buffer, which shows that only tables know where rows lie."""

    def index(self, place, num_envs, rows):
        return place.row * num_envs + place.env


@contextlib.contextmanager
def laid_out(name):
    """Inside, `init` lays out its tables as on that platform, or "time-major"."""
    if name == "time-major":
        patch = mock.patch.object(layout, "Layout", TimeMajor)
    else:
        patch = mock.patch.object(jax, "default_backend", return_value=name)
    with patch:
        yield


def slow_but(quick, cases):
    """Parameters, of which all but the `quick` ones are left to `make test-slow`."""
    values = [case if isinstance(case, tuple) else (case,) for case in cases]
    marks = [pytest.mark.slow]
    return [pytest.param(*v, marks=marks * (c not in quick)) for c, v in zip(cases, values, strict=True)]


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


def added(buffer, data, **options):
    """Like `filled`, but one step at a time, so that data of every length shares one compiled program."""
    state = buffer.init(EXAMPLE)
    for t in range(len(data.terminated)):
        step = jax.tree.map(lambda leaf, t=t: leaf[t], data)
        state = buffer.add(state, step, **{name: np.asarray(value)[t] for name, value in options.items()})
    return state


def held(buffer, state):
    """The items on offer, in NumPy."""
    batch = jax.device_get(buffer.get_all(state))
    return batch[batch.valid]


def with_priorities(priorities, sampler=EXACT, capacity=None):
    """An `ItemBuffer` and a state that holds 0, 1, 2, ... at these priorities."""
    buffer = jxr.ItemBuffer(capacity or len(priorities), sampler=sampler)
    return buffer, buffer.extend(buffer.init(0), np.arange(len(priorities)), priorities=priorities)


def ranked(priorities, sampler=EXACT):
    """Like `with_priorities`, but always of capacity 8, so that all calls share their compiled programs."""
    buffer, items = jxr.ItemBuffer(8, sampler=sampler), np.arange(8)
    priorities, mask = np.resize(np.float32(priorities), 8), items < len(priorities)
    return buffer, buffer.extend(buffer.init(0), items, mask=mask, priorities=priorities)


def bits(tree):
    """The structure, and each leaf's kind, type and bytes."""

    def of(leaf):
        if not hasattr(leaf, "dtype"):
            return leaf
        plain = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        return isinstance(leaf, jax.Array), str(leaf.dtype), leaf.shape, np.asarray(plain).tobytes()

    return jax.tree.structure(tree), [of(leaf) for leaf in jax.tree.leaves(tree)]


def assert_same(a, b):
    """Equal structure and dtypes, and equal values up to rounding in floats."""
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(jax.device_get(a)), jax.tree.leaves(jax.device_get(b)), strict=True):
        assert (x.shape, x.dtype) == (np.shape(y), np.asarray(y).dtype)
        np.testing.assert_allclose(x, y, rtol=1e-5 if np.issubdtype(x.dtype, np.floating) else 0)
