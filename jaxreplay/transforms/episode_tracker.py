"""The total reward and the length of each environment's episodes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, check_state
from jaxreplay.base.numerics import saturating_add, select
from jaxreplay.base.settings import compiled
from jaxreplay.base.types import ArrayLike
from jaxreplay.transforms.moments import Sum, as_counts, split_usable, zeros_for
from jaxreplay.transforms.reward_stream import RewardStream, restart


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

    total: Sum  # [*E, *R], the sum of each open episode's rewards
    length: jax.Array  # [*E], how many steps each open episode has had
    finished: EpisodeStats
    dropped: Sum  # [*E, *R]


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

    def end_episodes(self, state: EpisodeTrackerState, mask: ArrayLike | None = None) -> EpisodeTrackerState:
        """Forgets the open episode's total and length in environments that were reset, and returns the new state.

        Such an episode is not reported or counted. Call it wherever you call a buffer's `end_episodes`.

        Args:
            state: What `init` or `update` returned.
            mask: Bools `[num_envs]`, true for the environments that were reset. None means all.

        Examples:
            >>> import jaxreplay as jxr
            >>> tracker = jxr.EpisodeTracker()
            >>> state = tracker.end_episodes(tracker.update(tracker.init(0.0), 1.0, done=False))
            >>> stats = tracker.read(tracker.update(state, 5.0, done=True))
            >>> stats.total.tolist(), stats.length.tolist(), stats.count.tolist()
            (5.0, 1, 1)
        """
        check_state(state, EpisodeTrackerState)
        return _end_totals(state, self._validate_ends(state.total.high, state.length.shape, mask))

    def read(self, state: EpisodeTrackerState) -> EpisodeStats:
        """Reports each environment's last finished episode, and how many it has finished.

        Returns:
            `EpisodeStats` whose `total` is `[num_envs, *R]`, and whose `length` and `count` are `[num_envs]`. Without
                `num_envs` they lack that axis.
        """
        check_state(state, EpisodeTrackerState)
        # The result is a copy, so it stays usable after the state is donated.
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
    stepped = EpisodeTrackerState(restart(done, total), restart(done, length), finished, dropped)
    return stepped if mask is None else select(mask, stepped, state)


@compiled
def _end_totals(state: EpisodeTrackerState, ended: jax.Array) -> EpisodeTrackerState:
    return state.replace(total=restart(ended, state.total), length=restart(ended, state.length))
