"""What Brax and MuJoCo Playground have in common: `reset(key)` and `step(state, action)` return one `State`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.base.loops import varying_like
from jaxreplay.base.settings import check_size
from jaxreplay.base.types import PyTree
from jaxreplay.base.validation import spec_of
from jaxreplay.envs.auto_reset import AutoReset
from jaxreplay.envs.call_checks import as_at_reset, warn_if_narrowed

Randomization = Callable[[Any], tuple[Any, Any]]
"""Takes a model, and returns a batch of models and its `in_axes`."""

_TRAINING_WRAPPERS = ("AutoResetWrapper", "EpisodeWrapper", "VmapWrapper", "EvalWrapper")


def check_raw(env: Any, loader: str) -> None:
    """Requires an environment that neither batches, nor counts steps, nor resets itself."""
    if not all(hasattr(env, name) for name in ("reset", "step", "unwrapped", "action_size")):
        raise TypeError(f"env: expected an environment from {loader}, got {type(env).__name__}.")
    while env is not None:
        if any(kind.__name__.endswith(_TRAINING_WRAPPERS) for kind in type(env).__mro__):
            raise ValueError(
                f"env: expected a raw environment, got one in {type(env).__name__}. The adapter does the work of the "
                f"training wrappers, which lose each episode's final observation. Pass what {loader} returns, "
                "or env.unwrapped."
            )
        env = vars(env).get("env")


def auto_reset(
    env: Any,
    model_name: str,
    *,
    num_envs: int | None,
    episode_length: int,
    action_repeat: int,
    pool: int | None,
    randomization_fn: Randomization | None,
) -> AutoReset:
    """Runs `env`, which keeps its physics in the attribute `model_name`."""
    check_size("episode_length", episode_length)
    check_size("action_repeat", action_repeat)
    model = params = None
    if randomization_fn is not None:
        if num_envs is None:
            raise ValueError("num_envs: expected the number of models that randomization_fn makes, got None.")
        models, in_axes = randomization_fn(getattr(env.unwrapped, model_name))
        model = _map(lambda axis, part: part if axis is None else None, in_axes, models)
        params = _map(lambda axis, part: None if axis is None else _to_front(part, axis), in_axes, models)
    task = _Task(env, int(action_repeat), model_name, model)
    max_steps = -(-int(episode_length) // task.action_repeat)
    return AutoReset(task.reset, task.step, num_envs=num_envs, max_steps=max_steps, pool=pool, params=params)


@dataclasses.dataclass(frozen=True, eq=False)
class _Task:
    """One environment, in the form that `AutoReset` takes. Unlike a closure, it pickles."""

    env: Any
    action_repeat: int
    model_name: str
    shared_model: PyTree  # None in the places of the randomized parts, which come as `params`

    def reset(self, key: jax.Array, params: PyTree = None) -> tuple[PyTree, PyTree]:
        with self._randomized(params):
            state = self.env.reset(key)
        return state, state.obs

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree = None) -> tuple[Any, ...]:
        if (shape := getattr(action, "shape", None)) != (self.env.action_size,):
            raise ValueError(
                f"action: expected one array of shape ({self.env.action_size},) for each environment, "
                f"got {type(action).__name__ if shape is None else f'shape {shape}'}. Nothing is broadcast."
            )
        like, inputs = spec_of("env_state", state), (jax.tree.leaves(state), action, params)

        def once(state: PyTree, _: None) -> tuple[PyTree, PyTree]:
            stepped = self.env.step(state, action)
            state = as_at_reset("env_state", stepped, like)
            warn_if_narrowed(stepped.obs, state.obs)
            return varying_like(state, inputs), (state.obs, state.reward, state.done.astype(bool))

        with self._randomized(params):
            state, (obs, rewards, done) = jax.lax.scan(once, varying_like(state, inputs), length=self.action_repeat)
        # The step ends with the first repeat that terminates. `state` has run on past it, but a reset replaces that.
        repeats = jnp.arange(self.action_repeat)
        last = jnp.where(done, repeats, repeats[-1]).min()
        reward = jnp.sum(jnp.moveaxis(rewards, 0, -1), axis=-1, where=repeats <= last)
        return state, jax.tree.map(lambda leaf: leaf[last], obs), reward, done.any()

    @contextlib.contextmanager
    def _randomized(self, params: PyTree) -> Iterator[None]:
        """Puts one randomized model on the environment while it is traced, since that is where it reads its model."""
        if params is None:
            yield
            return
        raw = self.env.unwrapped
        original = getattr(raw, self.model_name)
        setattr(raw, self.model_name, _map(lambda own, rest: rest if own is None else own, params, self.shared_model))
        try:
            yield
        finally:
            setattr(raw, self.model_name, original)


def _map(function: Callable[[Any, Any], Any], first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(function, first, second, is_leaf=lambda leaf: leaf is None)


def _to_front(tree: PyTree, axis: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, 0), tree)
