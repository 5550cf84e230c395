"""Steps of gymnax 1.1 or later as `Transition`s, with the true final observation of each episode."""

import dataclasses
from typing import Any

import jax

from jaxreplay.base.node import Node
from jaxreplay.base.settings import Settings, env_shape
from jaxreplay.base.step import Transition
from jaxreplay.base.types import PyTree
from jaxreplay.base.validation import check_key, spec_of
from jaxreplay.envs.call_checks import check_step, strongly_typed

__all__ = ["GymnaxEnv", "GymnaxState", "to_transition"]


def to_transition(obs: PyTree, action: PyTree, result: tuple[Any, ...]) -> Transition:
    """Makes the `Transition` of a step that you took with gymnax yourself.

    At an episode's end, `result[0]` already belongs to the next episode. Act on it, but never store it as `next_obs`.

    Args:
        obs: The observation that you acted on.
        action: The action that you took.
        result: All six values of `env.step(key, state, action, params)`.

    Returns:
        A `Transition` whose leaves keep the shapes given, so with a leading `[num_envs]` if the step ran under `vmap`.
    """
    if len(result) != 6 or "final_observation" not in result[5]:
        raise ValueError(
            f"result: expected the six values of gymnax 1.1's step with info['final_observation'], got "
            f"{len(result)} values. Earlier versions hide truncation and the final observation: install gymnax>=1.1."
        )
    _, _, reward, terminated, truncated, info = result
    return Transition(obs, action, reward, info["final_observation"], terminated=terminated, truncated=truncated)


class GymnaxState(Node):
    """The running environments of a `GymnaxEnv`. With `num_envs`, both fields have a leading axis `[num_envs]`.

    Attributes:
        obs: What to act on next. After an episode's end, it is the first observation of the new one.
        env_state: gymnax's own state.
    """

    obs: PyTree
    env_state: PyTree


@dataclasses.dataclass(frozen=True)
class GymnaxEnv(Settings, leaves=("params",)):
    """Runs one gymnax environment, or `num_envs` of them along a leading axis, and gives each step as a `Transition`.

    Give the buffer the same `num_envs`. gymnax's `info` is not passed on. For the returns of episodes use an
    `EpisodeTracker`, or wrap `env` in gymnax's `LogWrapper` and read `state.env_state.returned_episode_returns`.

    ```python
    import gymnax, jax, jax.numpy as jnp
    from jaxreplay.interop.gymnax import GymnaxEnv

    envs = GymnaxEnv(*gymnax.make("CartPole-v1"), num_envs=16)
    state = envs.reset(jax.random.key(0))  # state.obs is [16, 4]
    state, step = envs.step(state, jax.random.key(1), jnp.zeros(16, int))  # step.reward is [16]
    ```

    Attributes:
        env: The gymnax environment, with or without wrappers. Ask it for the spaces, as in
            `envs.env.action_space(envs.params)`.
        params: Its parameters, shared by all environments, or None for its defaults.
        num_envs: How many to run, or None for one and no leading axis.
    """

    env: Any
    params: Any = None
    _: dataclasses.KW_ONLY
    num_envs: int | None = None

    def __post_init__(self) -> None:
        if not all(hasattr(self.env, method) for method in ("reset", "step")):
            raise TypeError(
                f"env: expected a gymnax environment, got {type(self.env).__name__}. "
                "Write GymnaxEnv(*gymnax.make(name)), with the star."
            )
        packages = {cls.__module__.partition(".")[0] for cls in type(self.env).__mro__}
        if "gymnasium" in packages and not hasattr(self.env, "default_params"):
            raise TypeError(
                f"env: expected a gymnax environment, got Gymnasium's {type(self.env).__name__}. "
                "Use jaxreplay.interop.gymnasium.GymnasiumEnv."
            )
        if isinstance(self.params, int) and dataclasses.is_dataclass(getattr(self.env, "default_params", None)):
            raise TypeError(f"params: expected the environment's parameters, got {self.params}. Pass num_envs by name.")
        env_shape(self.num_envs)

    def example(self) -> Transition:
        """Describes one step of one environment, for a buffer's `init`.

        Returns:
            A `Transition` of `jax.ShapeDtypeStruct`s, without an axis for environments.
        """

        def one_step() -> Transition:
            key, single = jax.random.key(0), dataclasses.replace(self, num_envs=None)
            params = self.env.default_params if self.params is None else self.params
            return single.step(single.reset(key), key, self.env.action_space(params).sample(key))[1]

        example: Transition = spec_of("example", jax.eval_shape(one_step))
        return example

    def reset(self, key: jax.Array) -> GymnaxState:
        """Starts an episode in every environment.

        Args:
            key: One PRNG key for all environments.

        Returns:
            One state, rather than a pair. Its `obs` is what to act on, and has a leading axis `[num_envs]` if there is
                one.
        """
        check_key(key)
        return GymnaxState(*strongly_typed("state", self._for_each(self.env.reset, key)))

    def step(self, state: GymnaxState, key: jax.Array, action: PyTree) -> tuple[GymnaxState, Transition]:
        """Steps every environment, and starts a new episode where one ends.

        Args:
            state: What `reset` or the previous step returned. It comes first, unlike in gymnax.
            key: One PRNG key for all environments.
            action: An array or a pytree of them, with a leading axis `[num_envs]` if there is one.

        Returns:
            The new state, and a `Transition` for a buffer's `add`, whose leaves have the same leading axis. Its
                `next_obs` is the true successor, also at an episode's end.
        """
        check_step(state, GymnaxState, key, action, self.num_envs)
        result = self._for_each(self.env.step, key, state.env_state, action)
        return GymnaxState(*strongly_typed("state", result[:2])), to_transition(state.obs, action, result)

    def _for_each(self, method: Any, key: jax.Array, *args: PyTree) -> Any:
        if self.num_envs is None:
            return method(key, *args, self.params)
        return jax.vmap(lambda *each: method(*each, self.params))(jax.random.split(key, self.num_envs), *args)
