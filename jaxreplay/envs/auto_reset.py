"""Raw environments, run side by side and started anew where an episode ends."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.base.loops import varying_like
from jaxreplay.base.node import Node, static
from jaxreplay.base.settings import Settings, check_count, check_size, compiled, env_shape
from jaxreplay.base.step import Transition
from jaxreplay.base.types import PyTree, Shape
from jaxreplay.base.validation import as_array, check_key, spec_of, validate_flags
from jaxreplay.envs.call_checks import (
    as_at_reset,
    check_per_env,
    check_returned,
    check_step,
    strongly_typed,
    warn_if_narrowed,
)

Running = tuple[PyTree, PyTree]
"""The `env_state` and `obs` of one environment, or of many along a leading axis."""


class AutoResetState(Node):
    """The running environments of an `AutoReset`. With `num_envs`, both fields have a leading axis `[num_envs]`.

    Attributes:
        obs: What to act on next. After an episode's end, it is the first observation of the new one.
        env_state: The environment's own state, which belongs with `obs`.
    """

    obs: PyTree
    env_state: PyTree
    elapsed: jax.Array  # [num_envs], how many steps the open episode has had
    pool: Running | None  # [prod(pool_shape)], the first states that episodes draw from
    pool_shape: Shape = static()


@dataclasses.dataclass(frozen=True)
class AutoReset(Settings, leaves=("max_steps", "params")):
    """Runs any environment that is written in JAX, and starts a new episode where one ends.

    Both functions are those of ONE raw environment, which neither batches nor resets itself. They may change
    the dicts that they are given in place.

    The reset decides the dtypes of `env_state` and `obs`, so start a float as `0.0`. A step's result is cast to them,
    and refused if it has another structure or shape, or if the cast could lose values, as from a float to an integer.
    If an observation is cast to a narrower dtype, as from float32 to a reset's float16, you get a warning. You also get
    one for uint32 to int32, and for a traced `jnp.where(c, 300, 0)` to uint8, but not for a Python number in range.

    Nothing from an ended episode reaches the next, not even a NaN. So keep a curriculum in `params`, and change it with
    `dataclasses.replace(envs, params=...)`.

    Without a pool, a step in which no episode ends does not run `reset_fn`. A step in which any episode ends runs it
    for all `num_envs`, and keeps the results that it needs. Under a `jax.vmap` of your own, as over seeds, every step
    runs it. With many environments nearly every step ends an episode, so use a `pool` if resets are expensive. A step
    then only copies a start from the pool, and the agent sees no other starts until you call `reset` again. If an
    environment keeps a key for its noise in its own state, as Playground's do, that noise repeats with the start.

    Attributes:
        reset_fn: `reset_fn(key)` returns `(env_state, obs)`, two pytrees. Their dtypes are the state's.
        step_fn: `step_fn(key, env_state, action)` returns `(env_state, obs, reward, terminated)`, and may add
            `truncated`. A flag is a bool, or a number that is 0 or 1.
        num_envs: How many to run, or None for one and no leading axis.
        max_steps: The time limit. An episode's step of this number is truncated, unless it terminates. None sets no
            limit.
        pool: If None, every episode starts from a new call of `reset_fn`. Otherwise `reset` makes this many first
            states, and episodes draw among them. With `params` each environment has so many of its own, made from its
            `params` as they were at `reset`.
        params: Any pytree with a leading axis `[num_envs]`, if there is one. Each environment gets its row as the last
            argument of both functions.

    Examples:
        A counter that starts at 0 is cut short after two steps:

        >>> import jax, jaxreplay as jxr
        >>> def reset_fn(key):
        ...     return 0, 0
        >>> def step_fn(key, count, action):
        ...     return count + 1, count + 1, 1.0, False
        >>> envs, key = jxr.AutoReset(reset_fn, step_fn, max_steps=2), jax.random.key(0)
        >>> state, step = envs.step(envs.reset(key), key, 0)
        >>> state, step = envs.step(state, key, 0)
        >>> int(step.obs), int(step.next_obs), bool(step.truncated), int(state.obs)
        (1, 2, True, 0)
    """

    reset_fn: Callable[..., tuple[PyTree, PyTree]]
    step_fn: Callable[..., tuple[Any, ...]]
    _: dataclasses.KW_ONLY
    num_envs: int | None = None
    max_steps: int | jax.Array | None = None
    pool: int | None = None
    params: PyTree = None

    def __post_init__(self) -> None:
        for name in ("reset_fn", "step_fn"):
            if not callable(function := getattr(self, name)):
                raise TypeError(
                    f"{name}: expected a function, got {type(function).__name__}. Call AutoReset(reset_fn, step_fn)."
                )
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)
        if self.pool is not None:
            check_size("pool", self.pool)
        check_per_env("params", self.params, self.num_envs)
        self._drop_numpy_scalars()

    def example(self, action: PyTree) -> Transition:
        """Describes one step of one environment, for a buffer's `init`.

        Args:
            action: One action of one environment, without batch axes. Its leaves may be `jax.ShapeDtypeStruct`s.

        Returns:
            A `Transition` of `jax.ShapeDtypeStruct`s, without an axis for environments.
        """
        envs = env_shape(self.num_envs)

        def one_step() -> Transition:
            key = jax.random.key(0)
            actions = jax.tree.map(lambda leaf: jnp.zeros(envs + leaf.shape, leaf.dtype), spec_of("action", action))
            return self.step(self.reset(key), key, actions)[1]

        steps = jax.eval_shape(one_step)
        example: Transition = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(envs) :], x.dtype), steps)
        return example

    def reset(self, key: jax.Array) -> AutoResetState:
        """Starts an episode in every environment, and makes the pool if there is one.

        Args:
            key: One PRNG key for all environments.

        Returns:
            One state, rather than a pair. Its `obs` is what to act on, and has a leading axis `[num_envs]` if there is
                one.
        """
        check_key(key)
        return self._reset(key)

    def step(self, state: AutoResetState, key: jax.Array, action: PyTree) -> tuple[AutoResetState, Transition]:
        """Steps every environment, and starts a new episode where one ends.

        Args:
            state: What `reset` or the previous step returned.
            key: One new PRNG key for all environments. The steps and the resets each get their own from it.
            action: An array or a pytree of them, with a leading axis `[num_envs]` if there is one.

        Returns:
            The new state, and a `Transition` for a buffer's `add`, whose leaves have the same leading axis. Its
                `next_obs` is the true successor, also at an episode's end, and at most one of its flags is set.
        """
        check_step(state, AutoResetState, key, action, self.num_envs)
        made, needed = (state.elapsed.shape, state.pool_shape), (env_shape(self.num_envs), self._pool_shape)
        if made != needed:
            raise ValueError(
                f"state: expected environments of shape {needed[0]} and a pool of shape {needed[1]}, got {made[0]} and "
                f"{made[1]}. Use the num_envs, pool and params that made it, or jax.vmap for a batch of states."
            )
        stepped, step = self._step(state, key, action)
        # `_step` leaves the pool out of its result, because `jit` would return a copy of it.
        return stepped.replace(pool=state.pool), step

    @property
    def _pool_shape(self) -> Shape:
        if self.pool is None:
            return ()
        return (self.pool,) if self.params is None else (*env_shape(self.num_envs), self.pool)

    @compiled
    def _reset(self, key: jax.Array) -> AutoResetState:
        pool_key, start_key = jax.random.split(key)
        pool = None if self.pool is None else self._make_pool(pool_key, self.pool)
        env_state, obs = self._starts(start_key, pool)
        state = AutoResetState(obs, env_state, jnp.zeros(env_shape(self.num_envs), jnp.int32), pool, self._pool_shape)
        return varying_like(state, (key, self))

    @compiled
    def _step(self, state: AutoResetState, key: jax.Array, action: PyTree) -> tuple[AutoResetState, Transition]:
        inputs, (step_key, start_key) = (state, key, action, self), jax.random.split(key)
        stepped, reward, terminated, truncated = self._each(
            self._step_one, step_key, (state.env_state, state.obs), action
        )
        elapsed = state.elapsed + 1
        if self.max_steps is not None:
            truncated |= elapsed >= jnp.asarray(self.max_steps).astype(jnp.int32)
        ended = terminated | truncated

        def restart(running: Running) -> Running:
            starts = self._starts(start_key, state.pool)
            return varying_like(starts if self.num_envs is None else _where(ended, starts, running), inputs)

        running = varying_like(stepped, inputs)
        if self.pool is None or self.num_envs is None:
            env_state, obs = jax.lax.cond(ended.any(), restart, lambda running: running, running)
        else:  # a draw from the pool costs an accelerator less than a branch does
            env_state, obs = restart(running)
        step = Transition(state.obs, action, reward, stepped[1], terminated=terminated, truncated=ended & ~terminated)
        state = state.replace(obs=obs, env_state=env_state, elapsed=jnp.where(ended, 0, elapsed), pool=None)
        return varying_like(state, inputs), step

    def _starts(self, key: jax.Array, pool: Running | None) -> Running:
        """A first state for every environment."""
        if pool is None:
            starts: Running = self._each(self._reset_one, key)
            return starts
        *owners, size = self._pool_shape
        rows = jax.random.randint(key, env_shape(self.num_envs), 0, size, jnp.int32)
        if owners:
            rows += size * jnp.arange(owners[0], dtype=jnp.int32)
        return _map_rows(lambda leaf: leaf[rows], pool)

    def _make_pool(self, key: jax.Array, size: int) -> Running:
        def repeated(leaf: jax.Array) -> jax.Array:
            return jnp.repeat(jnp.expand_dims(leaf, 0) if self.num_envs is None else leaf, size, axis=0)

        keys = jax.random.split(key, math.prod(self._pool_shape))
        return jax.vmap(self._reset_one)(keys, *jax.tree.map(repeated, self._last_arguments))

    @property
    def _last_arguments(self) -> tuple[PyTree, ...]:
        return () if self.params is None else (self.params,)

    def _each(self, function: Callable[..., Any], key: jax.Array, *arguments: PyTree) -> Any:
        """Calls `function` for every environment, on containers that it is free to change."""
        arguments = jax.tree.map(lambda leaf: leaf, (*arguments, *self._last_arguments))
        if self.num_envs is None:
            return function(key, *arguments)
        return jax.vmap(function)(jax.random.split(key, self.num_envs), *arguments)

    def _reset_one(self, key: jax.Array, *params: PyTree) -> Running:
        result = self.reset_fn(key, *params)
        check_returned("reset_fn", result, (2,), "(env_state, obs)")
        return strongly_typed("env_state", result[0]), strongly_typed("obs", result[1])

    def _step_one(
        self, key: jax.Array, running: Running, action: PyTree, *params: PyTree
    ) -> tuple[Running, jax.Array, jax.Array, jax.Array]:
        like = spec_of("state", running)
        result = self.step_fn(key, running[0], action, *params)
        check_returned("step_fn", result, (4, 5), "(env_state, obs, reward, terminated), and perhaps truncated")
        env_state, obs, reward, terminated = result[:4]
        truncated = False if len(result) == 4 or result[4] is None else result[4]
        running = as_at_reset("env_state", env_state, like[0]), as_at_reset("obs", obs, like[1])
        warn_if_narrowed(obs, running[1])
        return (
            running,
            strongly_typed("reward", as_array("reward", reward)),
            jnp.asarray(validate_flags("terminated", terminated, ())),
            jnp.asarray(validate_flags("truncated", truncated, ())),
        )


def _where(ended: jax.Array, starts: Running, running: Running) -> Running:
    def select(old: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.select(jax.lax.broadcast_in_dim(ended, old.shape, (0,)), new, old)

    return _map_rows(select, running, starts)


def _map_rows(function: Callable[..., jax.Array], batch: Running, *others: Running) -> Running:
    """`jax.tree.map` over the leaves that have a row for each environment. The rest of `batch` stays.

    MuJoCo Warp keeps the contacts of all environments in shared arrays, which its container hides from `vmap`. It
    computes them again at each step, so they need no reset. To find them, we map a function that returns the bare
    leaves: a leaf with a row for each environment keeps its rank, and a shared one gains an axis.
    """
    mapped = jax.tree.unflatten(jax.tree.structure(batch), jax.eval_shape(jax.vmap(jax.tree.leaves), batch))
    result: Running = jax.tree.map(
        lambda spec, leaf, *rest: function(leaf, *rest) if spec.ndim == leaf.ndim else leaf, mapped, batch, *others
    )
    return result
