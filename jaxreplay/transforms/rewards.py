"""A scale for rewards, from each environment's running return."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, check_state
from jaxreplay.base.numerics import select
from jaxreplay.base.settings import Scalar, check_number, compiled
from jaxreplay.base.types import ArrayLike, AxisName, Shape
from jaxreplay.base.validation import as_array, leading_shape, validate
from jaxreplay.transforms.moments import Moments, Sum, as_counts, split_usable, take_in, zeros_for
from jaxreplay.transforms.normalizers import scale_down, standard_scaling
from jaxreplay.transforms.reward_stream import RewardStream, restart


class RewardNormalizerState(Node):
    """The state of a `RewardNormalizer`."""

    returns: jax.Array  # [*E, *R], the sum of each open episode's rewards, with the older ones discounted
    moments: Moments  # [*R], the moments of all the returns seen
    dropped: Sum  # [*R], how many returns were left out


class BoundedRewardNormalizerState(RewardNormalizerState):
    """The state of a `RewardNormalizer` that has a `max_return`.

    The added field is in a subclass so that other states keep the fields that earlier releases saved.
    """

    largest: jax.Array  # [*R], the largest absolute return seen


@dataclasses.dataclass(frozen=True)
class RewardNormalizer(RewardStream, leaves=("gamma", "clip", "prior_count", "max_return")):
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
        max_return: If given, the divisor is at least the largest `abs(G)` seen, divided by this, as in SimbaV2. No
            return seen so far is then scaled beyond it, so it can be the edge of a critic's bins. `init` must know
            whether there is one, and its value may change later.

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
    max_return: Scalar | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("gamma", self.gamma, 0, 1)
        check_number("clip", self.clip, 0, ends="(]")
        check_number("prior_count", self.prior_count, 0, ends="[)")
        self._allow_large_count("prior_count")
        if self.max_return is not None:
            check_number("max_return", self.max_return, 0, ends="(]")
            self._allow_large_count("max_return")

    def init(self, example_reward: Any) -> RewardNormalizerState:
        """Makes a state that has seen no step.

        Args:
            example_reward: One reward of one environment, usually the scalar 0.0. Its shape is called `[*R]` below.
        """
        like = self._reward_spec(example_reward)
        returns = jnp.zeros((*self._env_shape, *like.shape), like.dtype)
        fields = returns, Moments.prior(like, self.prior_count), zeros_for(like)
        if self.max_return is None:
            return RewardNormalizerState(*fields)
        return BoundedRewardNormalizerState(*fields, jnp.zeros(like.shape, like.dtype))

    def update(
        self,
        state: RewardNormalizerState,
        rewards: ArrayLike,
        *,
        done: ArrayLike,
        mask: ArrayLike | None = None,
        axis_name: AxisName = None,
    ) -> RewardNormalizerState:
        """Takes in one step of each environment, and returns the new state.

        A reward that is NaN or infinite counts as 0 in later returns, and is counted in `dropped`.

        Args:
            state: What `init` or an earlier update returned.
            rewards: The rewards as the environments gave them, `[num_envs, *R]`. Without `num_envs`, this and the next
                two lack that axis.
            done: Bools `[num_envs]`, true where the step ended its episode, by termination or truncation.
            mask: Bools `[num_envs]`, false for an environment that did not step.
            axis_name: The name of a mapped axis whose devices all take in each other's returns, and so share one
                scale. Each device has a state of its own, and `num_envs` counts its own environments.
        """
        envs = self._envs_of(state)
        return self._update(state, *self._validate_step(state.returns, envs, rewards, done, mask), axis_name=axis_name)

    def end_episodes(self, state: RewardNormalizerState, mask: ArrayLike | None = None) -> RewardNormalizerState:
        """Forgets the running return of environments that were reset in mid-episode, and returns the new state.

        The statistics stay as they are. Call it wherever you call a buffer's `end_episodes`.

        Args:
            state: What `init` or `update` returned.
            mask: Bools `[num_envs]`, true for the environments that were reset. None means all.

        Examples:
            >>> import jaxreplay as jxr
            >>> normalizer = jxr.RewardNormalizer(1.0, prior_count=0)
            >>> state = normalizer.end_episodes(normalizer.update(normalizer.init(0.0), 1.0, done=False))
            >>> state = normalizer.update(state, 5.0, done=False)  # the returns are 1 and 5, not 1 and 6
            >>> normalizer.normalize(state, 5.0).tolist()
            2.5
        """
        envs = self._envs_of(state)
        return _end_returns(state, self._validate_ends(state.returns, envs, mask))

    def normalize(self, state: RewardNormalizerState, rewards: ArrayLike) -> jax.Array:
        """Scales rewards to `clip(rewards / max(std, 1e-8))`. The state does not learn from them.

        With `max_return`, the divisor is `max(std, 1e-8, largest abs(G) / max_return)`.

        Args:
            state: What `init` or `update` returned.
            rewards: Rewards `[*B, *R]` with any leading axes, so those of one step or of a whole batch.

        Returns:
            Floats shaped like `rewards`.
        """
        self._check_state(state)
        rewards, like = as_array("rewards", rewards), state.moments.mean.high
        return self._normalize(state, validate("rewards", rewards, like, leading_shape("rewards", rewards, like)))

    def dropped(self, state: RewardNormalizerState) -> jax.Array:
        """Returns how many returns were left out because they or their variance were not finite, as int32 `[*R]`."""
        check_state(state, RewardNormalizerState)
        counts: jax.Array = as_counts(state.dropped)
        return counts

    def _check_state(self, state: RewardNormalizerState) -> None:
        check_state(state, RewardNormalizerState)
        if self.max_return is not None and not isinstance(state, BoundedRewardNormalizerState):
            raise ValueError(
                "max_return: the state was made without one, so it has not kept the largest return. "
                "Use max_return=None with this state, or init a new one."
            )

    def _envs_of(self, state: RewardNormalizerState) -> Shape:
        """Checks a state, and gives its `[*E]`."""
        self._check_state(state)
        return leading_shape("state", state.returns, state.moments.mean.high)

    @compiled
    def _update(
        self,
        state: RewardNormalizerState,
        rewards: jax.Array,
        done: jax.Array,
        mask: jax.Array | None,
        *,
        axis_name: AxisName,
    ) -> RewardNormalizerState:
        earlier = jnp.asarray(self.gamma, rewards.dtype) * state.returns
        returns = earlier + (rewards if mask is None else select(mask, rewards, 0))
        moments, dropped = take_in(state.moments, state.dropped, returns, mask, axis_name=axis_name)
        if isinstance(state, BoundedRewardNormalizerState):
            state = state.replace(largest=_largest_of(returns, mask, state.largest, axis_name))
        returns = restart(done, jnp.where(split_usable(returns, None)[0], returns, earlier))
        returns = returns if mask is None else select(mask, returns, state.returns)
        return state.replace(returns=returns, moments=moments, dropped=dropped)

    @compiled
    def _normalize(self, state: RewardNormalizerState, rewards: jax.Array) -> jax.Array:
        mean, divisor, clip = standard_scaling(state.moments, self.clip)
        if self.max_return is not None and isinstance(state, BoundedRewardNormalizerState):
            divisor = jnp.maximum(divisor, state.largest / jnp.asarray(self.max_return, divisor.dtype))
        return scale_down(rewards, (jnp.zeros_like(mean), divisor, clip))


@compiled
def _end_returns(state: RewardNormalizerState, ended: jax.Array) -> RewardNormalizerState:
    return state.replace(returns=restart(ended, state.returns))


def _largest_of(returns: jax.Array, mask: jax.Array | None, so_far: jax.Array, axis_name: AxisName) -> jax.Array:
    """The largest magnitude among `so_far` and the usable returns of all environments and devices."""
    sizes = jnp.where(split_usable(returns, mask)[0], jnp.abs(jax.lax.stop_gradient(returns)), 0)
    largest = sizes.max(tuple(range(returns.ndim - so_far.ndim)))
    return jnp.maximum(so_far, largest if axis_name is None else jax.lax.pmax(largest, axis_name))
