"""Steps of Gymnasium 1.1 or later as `Transition`s and masks, and its spaces as ours."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from jaxreplay.base.settings import env_shape
from jaxreplay.base.step import Transition
from jaxreplay.base.types import PyTree
from jaxreplay.base.validation import spec_of, validate_array
from jaxreplay.transforms.spaces import Box, Discrete

__all__ = ["GymnasiumEnv", "GymnasiumStep", "to_space"]

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GymnasiumStep:
    """What one step gave. A vector environment's arrays have a leading `[num_envs]`.

    Attributes:
        transition: The step, with the true final observation where an episode ends.
        mask: False where the environment only reset itself and `transition` holds no step. Pass it to `add`.
        obs: What to act on next.
        reset: Where `obs` is the first of a new episode, as `FrameStack.update` and a recurrent actor need.
        info: What the environment's `step` reported, as it came.
        reset_info: What its `reset` reported, or None if this step did not call that.
    """

    transition: Transition
    mask: Any
    obs: PyTree
    reset: Any
    info: Any
    reset_info: Any


class GymnasiumEnv:
    """Steps a single or vector Gymnasium environment, and starts a new episode wherever one ends.

    Observations are read-only NumPy copies, so they stay true when the environment reuses its arrays.

    Args:
        env: The environment, wrappers included. From now on, reset and step it only through this object.
        autoreset_mode: An `AutoresetMode` or its value, for a vector environment that declares none.

    Attributes:
        env: The environment, for its spaces, `render` and `close`.
        num_envs: The `num_envs` of a buffer for these steps: None for a single environment.

    Examples:
        >>> import jaxreplay as jxr
        >>> envs = GymnasiumEnv(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=2))
        >>> replay = jxr.Stateful(jxr.TransitionBuffer(100, num_envs=envs.num_envs))
        >>> obs, info = envs.reset(seed=0)
        >>> for _ in range(4):  # the third only resets
        ...     step = envs.step([0, 1])
        ...     replay.add(step.transition, mask=step.mask)
        >>> len(replay)
        6
    """

    def __init__(self, env: Any, *, autoreset_mode: AutoresetMode | str | None = None) -> None:
        self.env = env
        self.num_envs: int | None = None
        if isinstance(env, VectorEnv):
            self.num_envs, self._mode = env.num_envs, _autoreset_mode(env, autoreset_mode)
            self._obs_space, self._action_space = env.single_observation_space, env.single_action_space
            if (batch_size := getattr(env.unwrapped, "batch_size", env.num_envs)) != env.num_envs:
                raise ValueError(
                    f"env: expected all {env.num_envs} environments in every step, got batch_size={batch_size}, "
                    "so a row would not stay with one environment. Leave batch_size out."
                )
        elif not isinstance(env, gymnasium.Env):
            raise TypeError(f"env: expected a Gymnasium Env or VectorEnv, got {type(env).__name__}.")
        elif autoreset_mode is not None:
            raise ValueError(f"autoreset_mode: a single environment has none, got {autoreset_mode}. Leave it out.")
        else:
            self._mode = AutoresetMode.DISABLED
            self._obs_space, self._action_space = env.observation_space, env.action_space
        self._env_shape = env_shape(self.num_envs)
        self._obs: PyTree = None
        self._resetting = np.zeros(self._env_shape, bool)  # whose next step is a reset
        self.example()  # refuses spaces that no buffer can hold

    def example(self) -> Transition:
        """The shapes and dtypes of one step of one environment, for a buffer's `init`."""

        def spec(_: str, space: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(space.shape, space.dtype)

        obs, action = _map(spec, "obs", self._obs_space), _map(spec, "action", self._action_space)
        step = Transition(obs, action, np.float32(0), obs, terminated=False, truncated=False)
        example: Transition = spec_of("example", step)
        return example

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[PyTree, Any]:
        """Starts an episode in every environment, and returns `obs, info` as Gymnasium does.

        If a buffer holds steps of the episodes that this cuts short, call its `end_episodes` too.
        """
        if "reset_mask" in (options or {}):
            raise ValueError("options: expected no 'reset_mask'. step resets each environment whose episode ends.")
        if self._resetting.any() and not getattr(self.env.unwrapped, "shared_memory", True):
            raise RuntimeError(
                "reset: an episode has just ended, and an AsyncVectorEnv with shared_memory=False would reset it "
                "again in the next step, unannounced. Use shared memory or another autoreset mode."
            )
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._resetting = self._copy(obs), np.zeros(self._env_shape, bool)
        return self._obs, info

    def step(self, action: PyTree) -> GymnasiumStep:
        """Steps every environment with `action`, whose leaves are JAX arrays, NumPy arrays, lists or scalars."""
        if self._obs is None:
            raise RuntimeError("step: no episode has started. Call reset first.")
        action = _map(self._accept_action, "action", self._action_space, action)
        # The environment gets a copy, as it may clip in place, and scalars, as it may index a dict by them.
        obs, reward, terminated, truncated, info = self.env.step(jax.tree.map(lambda x: x.copy()[()], action))
        obs = next_obs = self._copy(obs)
        reward, terminated, truncated = np.array(reward), np.array(terminated, bool), np.array(truncated, bool)
        ended, mask, reset_info = terminated | truncated, ~self._resetting, None
        if ended.any() and self.num_envs is not None:
            self._check_mode(info)

        reset = ended
        if self._mode is AutoresetMode.NEXT_STEP:
            reset, self._resetting = self._resetting, ended
        elif self._mode is AutoresetMode.SAME_STEP and ended.any():
            # By the flags: ale-py has no info["_final_obs"], and its other rows hold leftovers.
            next_obs = self._with_rows(obs, {row: info["final_obs"][row] for row in np.flatnonzero(ended)})
        elif ended.any():
            obs, reset_info = self._reset_ended(obs, ended)

        transition = Transition(self._obs, action, reward, next_obs, terminated=terminated, truncated=truncated)
        self._obs = obs
        return GymnasiumStep(transition=transition, mask=mask, obs=obs, reset=reset, info=info, reset_info=reset_info)

    def _accept_action(self, name: str, space: Any, action: Any) -> Any:
        return validate_array(name, np.array(action), (*self._env_shape, *space.shape), space.dtype)

    def _check_mode(self, info: Any) -> None:
        """At an episode's end, only same-step autoreset reports a final observation."""
        if (reported := "final_obs" in info) != (self._mode is AutoresetMode.SAME_STEP):
            raise ValueError(
                f"env: an episode ended {'with' if reported else 'without'} info['final_obs'], which contradicts "
                f"{self._mode}. Correct the mode, or remove the wrapper that changes it or info."
            )

    def _reset_ended(self, obs: PyTree, ended: Any) -> tuple[PyTree, Any]:
        if self.num_envs is None:
            first, info = self.env.reset()
            return self._copy(first), info
        first, info = self.env.reset(options={"reset_mask": ended.copy()})
        # Only these rows: a wrapper has transformed the others again, perhaps with fresh noise.
        rows = {row: jax.tree.map(operator.itemgetter(row), first) for row in np.flatnonzero(ended)}
        return self._with_rows(obs, rows), info

    def _copy(self, obs: Any) -> PyTree:
        return _map(lambda _, __, leaf: _read_only(np.array(leaf)), "obs", self._obs_space, obs)

    def _with_rows(self, obs: PyTree, rows: dict[Any, Any]) -> PyTree:
        """A copy of the batch `obs`, with `rows` in place of some environments' observations."""

        def merge(_: str, __: Any, batch: Any, *values: Any) -> Any:
            batch = batch.copy()
            batch[list(rows)] = values
            return _read_only(batch)

        return _map(merge, "obs", self._obs_space, obs, *rows.values())


def to_space(space: spaces.Space[Any]) -> PyTree:
    """A Gymnasium space as a `Box` or `Discrete`, or a dict or tuple of them for a `Dict` or `Tuple`.

    `MultiDiscrete`, `MultiBinary` and a `Discrete` that does not start at 0 become integer boxes, and a
    bool `Box` one of uint8. Dtypes narrow to what JAX holds, and bounds to what those can.

    Raises:
        TypeError: For a space whose items have no fixed shape or are not numbers, such as `Text`.

    Examples:
        >>> cards, dealer, ace = to_space(gymnasium.make("Blackjack-v1").observation_space)
        >>> cards
        Discrete(n=32)
    """
    return _map(_to_array_space, "space", space)


def _to_array_space(_: str, space: Any) -> Box | Discrete:
    if isinstance(space, spaces.Discrete):
        start, n = int(space.start), int(space.n)
        return Box(start, start + n - 1, (), np.int32) if start else Discrete(n)
    if isinstance(space, spaces.MultiDiscrete):
        return Box(space.start, space.start + (space.nvec - 1), space.shape, space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return Box(0, 1, space.shape, space.dtype)
    dtype = np.dtype(np.uint8) if space.dtype == bool else jax.dtypes.canonicalize_dtype(space.dtype)
    bounds = space.low, space.high
    if np.issubdtype(dtype, np.integer):
        # Gymnasium writes "no bound" as the limit of int64, which int32 cannot hold.
        bounds = np.clip(bounds, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Box(bounds[0], bounds[1], space.shape, dtype)


def _map(function: Callable[..., Any], name: str, space: Any, *values: Any) -> PyTree:
    """`function(path, space, *values)` for each array of a space, in plain dicts and tuples.

    Following the space gives one pytree structure, whichever mappings and sequences the values come in.
    """
    if isinstance(space, _ARRAY_SPACES):
        return function(name, space, *values)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise TypeError(
            f"{name}: expected a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict or Tuple of them, "
            f"got {space}. Wrap the environment to leave it out or encode it as an array of fixed shape."
        )
    is_dict = isinstance(space, spaces.Dict)
    keys: list[Any] = list(space.spaces) if is_dict else list(range(len(space)))
    for value in values:
        if isinstance(value, Mapping) != is_dict or set(value if is_dict else range(len(value))) != set(keys):
            raise ValueError(f"{name}: expected the parts {keys} of a {type(space).__name__} space, got {value!r}.")
    parts = [_map(function, f"{name}[{key!r}]", space[key], *(value[key] for value in values)) for key in keys]
    return dict(zip(keys, parts, strict=True)) if is_dict else tuple(parts)


def _autoreset_mode(env: Any, given: AutoresetMode | str | None) -> AutoresetMode:
    # The attribute comes first, as one environment can overwrite the metadata that it shares with another.
    # ale-py even writes to the base class's, which all inherit that have none of their own.
    metadata = {} if env.metadata is VectorEnv.metadata else env.metadata
    declared = getattr(env.unwrapped, "autoreset_mode", None) or metadata.get("autoreset_mode")
    modes = {AutoresetMode(mode) for mode in (declared, given) if mode is not None}
    if not modes:
        raise ValueError(
            f"env: {type(env.unwrapped).__name__} declares no autoreset mode, and a wrong guess would store false "
            "steps. Pass autoreset_mode='NextStep', 'SameStep' or 'Disabled', whichever it follows."
        )
    if len(modes) > 1:
        raise ValueError(f"autoreset_mode: the environment declares {declared}, got {given}. Leave it out.")
    return modes.pop()


def _read_only(array: Any) -> Any:
    """The caller's observation is also the next transition's, so a change in place would be stored."""
    array.flags.writeable = False
    return array
