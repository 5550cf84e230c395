"""What `RewardNormalizer` and `EpisodeTracker` share."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.base.node import check_made_with
from jaxreplay.base.numerics import select
from jaxreplay.base.settings import Settings, env_shape
from jaxreplay.base.sharding import gathered, is_split
from jaxreplay.base.types import ArrayLike, Shape
from jaxreplay.base.validation import as_array, float_spec, validate_array, validate_flags, validate_mask


class RewardStream(Settings):
    """The base of the transforms that take one step at a time.

    In the shapes of their states, `[*E]` is `[num_envs]`, or no axis for a single environment.
    """

    num_envs: int | None

    def __post_init__(self) -> None:
        env_shape(self.num_envs)

    @property
    def _env_shape(self) -> Shape:
        return env_shape(self.num_envs)

    def _reward_spec(self, example: Any) -> Any:
        abstract = isinstance(example, jax.ShapeDtypeStruct)
        return float_spec("example_reward", example if abstract else as_array("example_reward", example))

    def _validate_step(
        self, like: jax.Array, envs: Shape, rewards: ArrayLike, done: ArrayLike, mask: ArrayLike | None
    ) -> tuple[Any, ...]:
        """Checks one step against a state, whose rewards are shaped as `like` and whose `[*E]` is `envs`."""
        self._check_envs(envs)
        remedy = f"It has one reward like init's example for each environment, and num_envs is {self.num_envs}."
        if not is_split(like):
            rewards, done, mask = gathered((rewards, done, mask))
        rewards = validate_array("rewards", rewards, like.shape, like.dtype, remedy)
        return (
            rewards,
            validate_flags("done", done, envs),
            None if mask is None else validate_flags("mask", mask, envs),
        )

    def _validate_ends(self, like: jax.Array, envs: Shape, mask: ArrayLike | None) -> Any:
        """Checks the `mask` of `end_episodes` against such a state."""
        self._check_envs(envs)
        return validate_mask(mask if is_split(like) else gathered(mask), envs)

    def _check_envs(self, envs: Shape) -> None:
        check_made_with("num_envs", envs[0] if len(envs) == 1 else envs or None, self.num_envs)


def restart(done: jax.Array, running: Any) -> Any:
    """Zeroes the leaves of `running` in the environments that are `done`."""
    return select(done, jax.tree.map(jnp.zeros_like, running), running)
