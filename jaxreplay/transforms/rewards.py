"""Transforms that follow each environment's rewards through its episodes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, check_made_with, check_state
from jaxreplay.base.numerics import saturating_add, select
from jaxreplay.base.settings import Scalar, Settings, check_number, compiled, env_shape
from jaxreplay.base.sharding import gathered, is_split
from jaxreplay.base.types import ArrayLike, Shape
from jaxreplay.base.validation import as_array, float_spec, leading_shape, validate, validate_array, validate_flags
from jaxreplay.transforms.moments import Moments, Sum, as_counts, split_usable, take_in, zeros_for
from jaxreplay.transforms.normalizers import scale_down, standard_scaling


class RewardNormalizerState(Node):
    """The state of a `RewardNormalizer`."""

    returns: jax.Array  # [*E, *R], each open episode's rewards, the older ones discounted
    moments: Moments  # [*R], of those returns
    dropped: Sum  # [*R]


class EpisodeStats(Node):
    """What `EpisodeTracker.read` returns. All is 0 for an environment that has finished no episode.

    Without `num_envs`, the fields lack that axis. `[*R]` is the shape of one reward, usually a scalar's.

    Attributes:
        total: `[num_envs, *R]`, the undiscounted sum of the rewards of each environment's last finished episode.
        length: `[num_envs]`, how many steps that episode had.
        count: `[num_envs]`, how many episodes each environment has finished.
    """

    total: jax.Array
    length: jax.Array
    count: jax.Array


class EpisodeTrackerState(Node):
    """The state of an `EpisodeTracker`."""

    total: Sum  # [*E, *R], of each open episode
    length: jax.Array  # [*E], likewise
    finished: EpisodeStats
    dropped: Sum  # [*E, *R]


class RewardStream(Settings):
    """Takes one step at a time, from one environment (`E` is no axis) or from `num_envs`."""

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
        """Checks a step for a state whose rewards are `like`, of environments `envs`."""
        check_made_with("num_envs", envs[0] if len(envs) == 1 else envs or None, self.num_envs)
        remedy = f"It has one reward like init's example for each environment, and num_envs is {self.num_envs}."
        if not is_split(like):
            rewards, done, mask = gathered((rewards, done, mask))
        rewards = validate_array("rewards", rewards, like.shape, like.dtype, remedy)
        return (
            rewards,
            validate_flags("done", done, envs),
            None if mask is None else validate_flags("mask", mask, envs),
        )


@dataclasses.dataclass(frozen=True)
class RewardNormalizer(RewardStream, leaves=("gamma", "clip", "prior_count")):
    """Divides rewards by the running standard deviation of the discounted return.

    Each step sets an environment's return `G` to `gamma * G + reward`, takes the returns of all environments into a
    `RunningStandardization` as one batch, and zeroes those that are done. No mean is subtracted, as that would change
    which policy is best.

    **The default `prior_count=1` leaves small rewards too small.** It adds about `1 / n` to the variance after `n`
    steps over all environments. If the returns have a standard deviation of 0.01, rewards come out at 0.3 of their
    proper size after 1,000 steps, and at 0.7 after 10,000. `prior_count=0` is exact, but for as long as all returns
    have been equal, any reward but 0 then comes out as `clip` or `-clip`.

    Attributes:
        gamma: The discount, in `[0, 1]`.
        num_envs: The size of the leading axis that `update` takes, or None for one environment and no such axis.
        clip: The largest magnitude that `normalize` returns. `math.inf` turns clipping off.
        prior_count: The statistics start as if they had seen this many samples of mean 0 and variance 1, which are
            never removed. With 0 they are exact, and the standard deviation is 1 until data comes.

    Examples:
        >>> import jaxreplay as jxr
        >>> normalizer = jxr.RewardNormalizer(0.99, num_envs=2, prior_count=0)
        >>> state = normalizer.update(normalizer.init(0.0), [1.0, 5.0], done=[False, False])
        >>> normalizer.normalize(state, [1.0, 5.0]).tolist()
        [0.5, 2.5]
    """

    gamma: Scalar
    _: dataclasses.KW_ONLY
    num_envs: int | None = None
    clip: Scalar = 10.0
    prior_count: Scalar = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("gamma", self.gamma, 0, 1)
        check_number("clip", self.clip, 0, ends="(]")
        check_number("prior_count", self.prior_count, 0, ends="[)")
        self._allow_large_count("prior_count")

    def init(self, example_reward: Any) -> RewardNormalizerState:
        """Makes a state that has seen no step.

        Args:
            example_reward: One reward of one environment, usually the scalar 0.0. Its shape is called `[*R]` below.
        """
        like = self._reward_spec(example_reward)
        returns = jnp.zeros((*self._env_shape, *like.shape), like.dtype)
        return RewardNormalizerState(returns, Moments.prior(like, self.prior_count), zeros_for(like))

    def update(
        self, state: RewardNormalizerState, rewards: ArrayLike, *, done: ArrayLike, mask: ArrayLike | None = None
    ) -> RewardNormalizerState:
        """Takes in one step of each environment, and returns the new state.

        A reward that is NaN or infinite counts as 0 in later returns, and is counted in `dropped`.

        Args:
            state: What `init` or an earlier update returned.
            rewards: The rewards as the environments gave them, `[num_envs, *R]`. Without `num_envs`, this and the next
                two lack that axis.
            done: Bools `[num_envs]`, true where the step ended its episode, by termination or truncation.
            mask: Bools `[num_envs]`, false for an environment that did not step.
        """
        check_state(state, RewardNormalizerState)
        envs = leading_shape("state", state.returns, state.moments.mean.high)
        return self._update(state, *self._validate_step(state.returns, envs, rewards, done, mask))

    def normalize(self, state: RewardNormalizerState, rewards: ArrayLike) -> jax.Array:
        """Scales rewards to `clip(rewards / max(std, 1e-8))`. The state does not learn from them.

        Args:
            state: What `init` or `update` returned.
            rewards: Rewards `[*B, *R]` with any leading axes, so those of one step or of a whole batch.

        Returns:
            Floats shaped like `rewards`.
        """
        check_state(state, RewardNormalizerState)
        rewards, like = as_array("rewards", rewards), state.moments.mean.high
        return self._normalize(state, validate("rewards", rewards, like, leading_shape("rewards", rewards, like)))

    def dropped(self, state: RewardNormalizerState) -> jax.Array:
        """Returns how many returns were left out because they or their variance were not finite, as int32 `[*R]`."""
        check_state(state, RewardNormalizerState)
        counts: jax.Array = as_counts(state.dropped)
        return counts

    @compiled
    def _update(
        self, state: RewardNormalizerState, rewards: jax.Array, done: jax.Array, mask: jax.Array | None
    ) -> RewardNormalizerState:
        earlier = jnp.asarray(self.gamma, rewards.dtype) * state.returns
        returns = earlier + (rewards if mask is None else select(mask, rewards, 0))
        moments, dropped = take_in(state.moments, state.dropped, returns, mask)
        returns = _restart(done, jnp.where(split_usable(returns, None)[0], returns, earlier))
        returns = returns if mask is None else select(mask, returns, state.returns)
        return RewardNormalizerState(returns, moments, dropped)

    @compiled
    def _normalize(self, state: RewardNormalizerState, rewards: jax.Array) -> jax.Array:
        mean, std, clip = standard_scaling(state.moments, self.clip)
        return scale_down(rewards, (jnp.zeros_like(mean), std, clip))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpisodeTracker(RewardStream):
    """Keeps the total reward and the length of each environment's last finished episode.

    Lengths and counts have JAX's default integer dtype, and stop at its largest value.

    Attributes:
        num_envs: The size of the leading axis that `update` takes, or None for one environment and no such axis.

    Examples:
        >>> import jaxreplay as jxr
        >>> tracker = jxr.EpisodeTracker(num_envs=2)
        >>> state = tracker.update(tracker.init(0.0), [1.0, 2.0], done=[False, False])
        >>> stats = tracker.read(tracker.update(state, [3.0, 4.0], done=[True, False]))
        >>> stats.total.tolist(), stats.length.tolist(), stats.count.tolist()
        ([4.0, 0.0], [2, 0], [1, 0])
    """

    num_envs: int | None = None

    def init(self, example_reward: Any) -> EpisodeTrackerState:
        """Makes a state that has seen no step.

        Args:
            example_reward: One reward of one environment, usually the scalar 0.0. Its shape is called `[*R]` below.
        """
        like = self._reward_spec(example_reward)
        open_total, total = (jnp.zeros((*self._env_shape, *like.shape), like.dtype) for _ in range(2))
        open_length, length, count = (jnp.zeros(self._env_shape, int) for _ in range(3))
        return EpisodeTrackerState(
            Sum.of(open_total), open_length, EpisodeStats(total, length, count), zeros_for(total)
        )

    def update(
        self, state: EpisodeTrackerState, rewards: ArrayLike, *, done: ArrayLike, mask: ArrayLike | None = None
    ) -> EpisodeTrackerState:
        """Takes in one step of each environment, and returns the new state.

        A reward that is NaN or infinite is left out of the total, and counted in `dropped`.

        Args:
            state: What `init` or an earlier update returned.
            rewards: The rewards as the environments gave them, `[num_envs, *R]`. Without `num_envs`, this and the next
                two lack that axis.
            done: Bools `[num_envs]`, true where the step ended its episode, by termination or truncation.
            mask: Bools `[num_envs]`, false for an environment that did not step.
        """
        check_state(state, EpisodeTrackerState)
        return _track(state, *self._validate_step(state.total.high, state.length.shape, rewards, done, mask))

    def read(self, state: EpisodeTrackerState) -> EpisodeStats:
        """Reports each environment's last finished episode, and how many it has finished.

        Returns:
            `EpisodeStats` whose `total` is `[num_envs, *R]`, and whose `length` and `count` are `[num_envs]`. Without
                `num_envs` they lack that axis.
        """
        check_state(state, EpisodeTrackerState)
        # Copies, so that they outlive a donation of the state.
        stats: EpisodeStats = jax.tree.map(jnp.array, state.finished)
        return stats

    def dropped(self, state: EpisodeTrackerState) -> jax.Array:
        """Returns how many rewards were left out of the totals as not finite, as int32 `[num_envs, *R]`.

        Their steps still count in the lengths. Without `num_envs` the result lacks that axis.
        """
        check_state(state, EpisodeTrackerState)
        counts: jax.Array = as_counts(state.dropped)
        return counts


@compiled
def _track(
    state: EpisodeTrackerState, rewards: jax.Array, done: jax.Array, mask: jax.Array | None
) -> EpisodeTrackerState:
    counted, spoiled = split_usable(rewards, mask)
    total, length = state.total.add(jnp.where(counted, rewards, 0)), saturating_add(state.length, 1)
    finished = select(done, EpisodeStats(total.value, length, saturating_add(state.finished.count, 1)), state.finished)
    dropped = state.dropped.add(spoiled.astype(rewards.dtype))
    stepped = EpisodeTrackerState(_restart(done, total), _restart(done, length), finished, dropped)
    return stepped if mask is None else select(mask, stepped, state)


def _restart(done: jax.Array, running: Any) -> Any:
    return select(done, jax.tree.map(jnp.zeros_like, running), running)
