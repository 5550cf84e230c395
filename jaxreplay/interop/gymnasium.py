"""Steps of Gymnasium 1.1 or later as `Transition`s and masks, and its spaces as ours."""

import dataclasses
import functools
import operator
import warnings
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
from jaxreplay.interop._arrays import copy_array, copy_obs, map_space, warn_if_wider, with_rows
from jaxreplay.interop._final_obs import FinalObs
from jaxreplay.interop._libraries import AtariGames, check_rows, is_from, keeping_sums, mode_of
from jaxreplay.transforms.spaces import Box, Discrete

__all__ = ["GymnasiumEnv", "GymnasiumStep", "to_space"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GymnasiumStep:
    """What `GymnasiumEnv.step` returns. Read its fields by name, since it does not unpack as Gymnasium's tuple does.

    With a vector environment, `mask` and `reset` are `[num_envs]`, and the leaves of `transition` and `obs` start with
    that axis. With a single environment they lack it.

    With ale-py in `NextStep`, the adapter learns of a restart only from the call that makes it. So `reset` is true
    twice in a row if a life is lost in the step that reaches the time limit. With `episodic_life` that also happens at
    the first lost life, unless `gymnasium.make_vec` made the environment. The stored steps are not affected.

    Attributes:
        transition: The step, with the true final observation where an episode ends.
        mask: False where the environment only reset itself and `transition` holds no step. Pass it to `add`.
        obs: What to act on next.
        reset: True where `obs` is the first of a new episode, as `FrameStack.update` and a recurrent actor need. An
            Atari life that ends as `terminated` counts as an episode, also if the game goes on.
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

    Observations are read-only NumPy copies in the dtypes that the environment gave, so they stay true when it reuses
    its arrays, as with `copy=False`. Those of `Dict` and `Tuple` spaces are plain dicts and tuples. A buffer stores
    them in the dtypes of its example, and `example` takes those from the spaces.

    A final observation may have values that the dtype of the others cannot hold. In a float space, that step's
    `next_obs` is widened. In an integer space it is cast, as a vector environment casts all the others, with a warning.

    These wrappers need care:

    - `DictInfoToList` works in every autoreset mode, and `step.info` is then its list.
    - In `SameStep`, a vector wrapper of your own that changes observations must change `info["final_obs"]` too.
    - In `Disabled`, Gymnasium's vector `RecordEpisodeStatistics` zeroes the sums of all environments when only some are
      reset, and so does its `NormalizeReward` in 1.4. The adapter puts back those of the episodes that go on. A vector
      wrapper of your own must read `options["reset_mask"]` before it calls the inner `reset`, which removes it.
    - Around ale-py, wrappers must pass on `"frame_number"`, `"episode_frame_number"` and `"lives"` in `info`, which
      tell a restart from a lost life.

    Environments that reset themselves, and leave the last observation in `info`, are treated as follows:

    - A single one, such as gymnax's `GymnaxToGymWrapper`, is still reset, so that its wrappers start anew.
    - For several of those in a `SyncVectorEnv`, each one's own report is taken, in every mode.
    - gymnax's `GymnaxToVectorGymWrapper` counts as `SameStep`.
    - A single one in `gymnasium.wrappers.Autoreset` is reset before the wrapper would do it, so no call is masked.

    Args:
        env: The environment, wrappers included. From now on, reset and step it only through this object.
        autoreset_mode: An `AutoresetMode` or its value, for a vector environment that declares none.

    Attributes:
        env: The environment, for its spaces, `render` and `close`.
        num_envs: The `num_envs` of a buffer for these steps: None for a single environment.

    Examples:
        >>> import gymnasium, jaxreplay as jxr
        >>> from jaxreplay.interop.gymnasium import GymnasiumEnv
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
            self.num_envs, self._mode = env.num_envs, mode_of(env, autoreset_mode)
            self._obs_space, self._action_space = env.single_observation_space, env.single_action_space
            check_rows(env)
        elif not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"env: expected a Gymnasium Env or VectorEnv, got {type(env).__name__}. Make one with gymnasium.make "
                "or gymnasium.make_vec. An environment written in JAX goes to GymnaxEnv or AutoReset."
            )
        elif autoreset_mode is not None:
            raise ValueError(f"autoreset_mode: a single environment has none, got {autoreset_mode}. Leave it out.")
        else:
            self._mode = AutoresetMode.DISABLED
            self._obs_space, self._action_space = env.observation_space, env.action_space
        self._env_shape = env_shape(self.num_envs)
        self._obs: PyTree = None
        self._resetting = np.zeros(self._env_shape, bool)  # the environments whose next step should only reset
        self.example()  # refuses spaces that no buffer can hold

    def example(self) -> Transition:
        """Describes one step of one environment, for a buffer's `init`.

        Returns:
            A `Transition` of `jax.ShapeDtypeStruct`s, without an axis for environments.
        """

        def spec(_: str, space: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(space.shape, space.dtype)

        obs, action = map_space(spec, "obs", self._obs_space), map_space(spec, "action", self._action_space)
        step = Transition(obs, action, np.float32(0), obs, terminated=False, truncated=False)
        example: Transition = spec_of("example", step)
        return example

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[PyTree, Any]:
        """Starts an episode in every environment.

        If a buffer holds steps of the episodes that this cuts short, call its `end_episodes` too.

        Args:
            seed: The seed, which is passed on to the environment's `reset`.
            options: The options, which are passed on too. They may not hold a `reset_mask`.

        Returns:
            The pair `obs, info`, as in Gymnasium. With a vector environment, the leaves of `obs` have a leading axis
                `[num_envs]`.

        Raises:
            RuntimeError: If an episode has just ended in `NextStep` with `shared_memory=False`, where a worker would
                reset twice.

        Warns:
            UserWarning: If an observation is wider than its space, such as float32 in a float16 `Box`. It accepts
                float64 for float32, and any integer for a `Discrete`.
        """
        if "reset_mask" in (options or {}):
            raise ValueError("options: expected no 'reset_mask'. step resets each environment whose episode ends.")
        if self._resetting.any() and not getattr(self.env.unwrapped, "shared_memory", True):
            raise RuntimeError(
                "reset: an episode has just ended, and an AsyncVectorEnv with shared_memory=False would reset it "
                "again in the next step, unannounced. Use shared memory or another autoreset mode."
            )
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._resetting = None, np.zeros(self._env_shape, bool)
        if self._games is not None:
            self._games.reset(info)
        self._obs = copy_obs(self._obs_space, obs)
        map_space(warn_if_wider, "obs", self._obs_space, self._obs)
        return self._obs, info

    def step(self, action: PyTree) -> GymnasiumStep:
        """Steps every environment, and starts a new episode where one ends.

        Once it has refused what the environment returned, call `reset` before the next step.

        Args:
            action: An action in the shape of the action space, with a leading axis `[num_envs]` for a vector
                environment, also for one of size 1. Its leaves are JAX arrays, NumPy arrays, lists or scalars.

        Returns:
            A `GymnasiumStep` with the same leading axis. Add it with `add(step.transition, mask=step.mask)`, and act
                next on `step.obs`.

        Raises:
            TypeError: If an action, or what the environment returns, is a NumPy masked array with a masked entry. Fill
                it with `.filled(value)`.
            ValueError: If an environment leaves its last observation in `info` itself, and a wrapper may change
                observations but not that one. That goes for Gymnasium's wrappers that change observations, for one of
                yours with its own `reset` or observation space, and for any `AsyncVectorEnv`, whose wrappers the
                adapter cannot see. It is raised at the latest when the first episode ends. An environment that reports
                a final observation without resetting looks the same from outside, and is treated alike.

        Warns:
            UserWarning: If a reward has the shape `(1,)`, since `reward + discount * values` would then be `[B, B]`.
        """
        if self._obs is None:
            raise RuntimeError("step: no episode has started, or the last step was refused. Call reset first.")
        action = map_space(self._accept_action, "action", self._action_space, action)
        # The environment gets a copy, since it may clip the action in place. `[()]` turns an array without axes into a
        # scalar, which the environment may use as the key of a dict.
        obs, reward, terminated, truncated, info = self.env.step(jax.tree.map(lambda x: x.copy()[()], action))
        # The environment has moved on. Should anything below raise, no later step may start from the old `obs`.
        last_obs, self._obs = self._obs, None
        terminated, truncated = copy_array("terminated", terminated, bool), copy_array("truncated", truncated, bool)
        ended, only_reset, reset_info = terminated | truncated, self._resetting, None
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        obs, reward = copy_obs(self._obs_space, obs), self._accept_reward(reward)

        # An environment restarts after each end, in this call or the next. The exception is an Atari game that reports
        # a lost life as an end and then goes on.
        restarted, goes_on = (np.True_, np.False_) if self._games is None else self._games.step(info, terminated)
        only_reset = only_reset & restarted
        replaced = ended & restarted if self._mode is AutoresetMode.SAME_STEP else ended
        next_obs = self._final_obs.next_obs(obs, info, replaced)
        reset = only_reset | goes_on if self._mode is AutoresetMode.NEXT_STEP else ended
        if self._mode is AutoresetMode.DISABLED and ended.any():
            # An environment that seems to have reset itself is reset too. Its wrappers have not started anew, and a
            # final observation in `info` does not prove that the environment has.
            obs, reset_info = self._reset_ended(obs, ended)

        transition = Transition(last_obs, action, reward, next_obs, terminated=terminated, truncated=truncated)
        self._obs, mask = obs, ~only_reset
        return GymnasiumStep(transition=transition, mask=mask, obs=obs, reset=reset, info=info, reset_info=reset_info)

    # These two are made on first use, since an adapter that release 0.1.0 pickled does not have them.
    @functools.cached_property
    def _final_obs(self) -> FinalObs:
        return FinalObs(self.env, self._obs_space, self._mode)

    @functools.cached_property
    def _games(self) -> AtariGames | None:
        return AtariGames(self.env) if self.num_envs is not None and is_from("ale_py", self.env) else None

    def _accept_action(self, name: str, space: Any, action: Any) -> Any:
        return validate_array(name, copy_array(name, action), (*self._env_shape, *space.shape), space.dtype)

    def _accept_reward(self, reward: Any) -> Any:
        reward = copy_array("reward", reward)
        if reward.shape == (*self._env_shape, 1):
            warnings.warn(
                "reward: the environment gives each reward the shape (1,), so a batch's rewards will be [B, 1], and "
                "reward + discount * values will broadcast to [B, B]. Make it return a scalar, as with "
                "gymnasium.wrappers.TransformReward(env, lambda reward: reward[0]) around each environment.",
                stacklevel=3,
            )
        return reward

    def _reset_ended(self, obs: PyTree, ended: Any) -> tuple[PyTree, Any]:
        if self.num_envs is None:
            first, info = self.env.reset()
            return copy_obs(self._obs_space, first), info
        with keeping_sums(self.env, ~ended):
            first, info = self.env.reset(options={"reset_mask": ended.copy()})
        # Take only the rows that were reset. A wrapper has transformed the others again, perhaps with fresh noise.
        rows = {row: jax.tree.map(operator.itemgetter(row), first) for row in np.flatnonzero(ended)}
        return with_rows(self._obs_space, obs, rows, "obs"), info


def to_space(space: spaces.Space[Any]) -> PyTree:
    """Converts a Gymnasium space to a `Box` or `Discrete`, or to a dict or tuple of them for a `Dict` or `Tuple`.

    Shapes stay as they are. `MultiDiscrete`, `MultiBinary` and a `Discrete` that does not start at 0 become integer
    boxes, and a bool `Box` one of uint8. Dtypes narrow to what JAX holds, and bounds to what those can.

    Raises:
        TypeError: For a space whose items have no fixed shape or are not numbers, such as `Text`.

    Examples:
        >>> import gymnasium
        >>> from jaxreplay.interop.gymnasium import to_space
        >>> cards, dealer, ace = to_space(gymnasium.make("Blackjack-v1").observation_space)
        >>> cards
        Discrete(n=32)
    """
    return map_space(_to_array_space, "space", space)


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
