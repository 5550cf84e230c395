"""A buffer of whole episodes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.buffers.batch import Batch, assemble
from jaxreplay.buffers.core import newest_only
from jaxreplay.buffers.protocol import batch_shape
from jaxreplay.buffers.sequence import SequenceBatch, read_sequences
from jaxreplay.buffers.state import BufferState
from jaxreplay.buffers.stream import StreamBuffer, episode_ends
from jaxreplay.numerics import float_dtype, saturating_add, widen
from jaxreplay.returns.sums import discounted_returns, episode_totals
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.settings import Scalar, check_count, check_number, compiled, is_concrete
from jaxreplay.storage.items import Rule
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.transition import Transition
from jaxreplay.validation import PyTree, Shape, check_key


class EpisodeBatch(SequenceBatch):
    """Whole episodes, padded with zeros to `max_length`.

    Attributes:
        returns: For each step, its return by the buffer's `gamma` and `horizon`; shaped like `data.reward`.
        totals: For each episode, its undiscounted sum of rewards.
    """

    returns: jax.Array
    totals: jax.Array


class StepBatch(Batch):
    """Single steps of an `EpisodeBuffer`. `ids` and `priorities` are those of their episodes.

    Attributes:
        returns: Each step's return by the buffer's `gamma` and `horizon`.
        totals: The undiscounted sum of rewards of each step's episode.
    """

    returns: jax.Array
    totals: jax.Array


@dataclasses.dataclass(frozen=True)
class EpisodeBuffer(StreamBuffer[EpisodeBatch], leaves=("gamma", "horizon")):
    """Offers whole finished episodes. One that loses its first step is withdrawn.

    `history` gives a `StepBatch`, with returns and totals over the steps held.

    Attributes:
        capacity: Steps over all environments; each holds `ceil(capacity / num_envs)`.
        max_length: The steps of the longest episode. One more raises `ValueError` when the state is
            concrete. Under a trace the episode is split there as if truncated, its frame stacks
            running on, and `summary` counts the split.
        gamma: The discount of `returns`. It acts when reading, so it may change for an existing state.
        horizon: How many rewards a return sums, or None for all. It too acts when reading.
        num_envs: The size of the data's leading axis, or None for one environment and no such axis.
        frame_stack: Above 1, single frames go in, and `obs` and `next_obs` come out as stacks of so many.
        compact: Store an `obs` only if it is not the previous `next_obs`, which halves their memory.
        sampler: `Uniform()` or `Prioritized(...)`.
        min_size: How many episodes, not steps, `sample` needs.

    Examples:
        >>> buffer = EpisodeBuffer(8, 4, gamma=0.5)
        >>> state = buffer.init(Transition(0, 0, 0.0, 0, terminated=False, truncated=None))
        >>> obs = jnp.arange(1, 6)
        >>> state = buffer.extend(state, Transition(obs, obs, obs, obs + 1, terminated=obs == 3, truncated=None))
        >>> episode = buffer.sample(state, jax.random.key(0), 1)[0]
        >>> episode.returns.tolist(), float(episode.totals)
        ([2.75, 3.5, 3.0, 0.0], 6.0)
    """

    capacity: int
    max_length: int
    _: dataclasses.KW_ONLY
    gamma: Scalar = 1.0
    horizon: int | jax.Array | None = None
    num_envs: int | None = None
    frame_stack: int = 1
    compact: bool = False
    sampler: Sampler = Uniform()
    min_size: int | jax.Array = 1

    def __post_init__(self) -> None:
        self._check_stream("max_length", self.max_length)
        check_number("gamma", self.gamma, 0, 1)
        if self.horizon is not None:
            check_count("horizon", self.horizon)

    def sample_steps(
        self,
        state: BufferState,
        key: jax.Array,
        batch_size: int | tuple[int, int],
        *,
        recent: int | jax.Array | None = None,
    ) -> StepBatch:
        """Draws single steps of the episodes on offer, uniformly whatever the sampler.

        Each row reads the rewards of its episode, so it costs `max_length` and no pass over the buffer.

        Args:
            state: The buffer's state.
            key: A PRNG key of either kind.
            batch_size: The number of rows, or `(num_batches, batch_size)`.
            recent: Draw only from each environment's newest `recent` steps of those episodes.

        Raises:
            NotEnoughData: If a concrete state has fewer than `min_size` episodes, or none.
        """
        self._check(state)
        shape = batch_shape(batch_size)
        check_key(key)
        self._require(state, recent, 0)
        return self._sample_steps(state, key, recent, shape=shape)

    def summary(self, state: BufferState) -> dict[str, jax.Array]:
        """Figures of the episodes on offer, from one pass over the stored rewards.

        Returns:
            `episodes`, `steps`, `mean_total` and `mean_length`, all 0 with no episode, and `splits`:
            how often an episode has run past `max_length` since `init` or `clear`.
        """
        self._check(state)
        return self._summary(state)

    @property
    def _rule(self) -> Rule:
        return Rule(self.max_length, self.max_length, "pad")

    def _no_splits(self) -> jax.Array:
        return jnp.zeros((), jnp.int32)

    def _accept(
        self, state: BufferState, data: PyTree, mask: Any, priorities: Any, *, many: bool
    ) -> tuple[PyTree, Any, Any]:
        data, mask, priorities = super()._accept(state, data, mask, priorities, many=many)
        flags = state.items.position, mask, data.terminated, data.truncated
        if mask.size and is_concrete(flags):
            overlong = self._overlong(state.items, mask, data.terminated | data.truncated)
            if is_concrete(overlong) and overlong:
                raise ValueError(
                    f"max_length: an episode has more than {self.max_length} steps. Raise max_length, set "
                    "truncated at the time limit, or call end_episodes after a reset."
                )
        return data, mask, priorities

    @compiled
    def _overlong(self, items: Any, mask: jax.Array, ends: jax.Array) -> jax.Array:
        mask, ends = mask.reshape(-1, self._envs), ends.reshape(-1, self._envs)
        return jnp.any(mask & (items.positions(mask, mask & ends)[:-1] >= self._rule.length))

    def _store(self, state: BufferState, data: Transition, mask: jax.Array) -> tuple[BufferState, jax.Array]:
        ends, limit = episode_ends(data, mask), self._rule.length
        position = state.items.positions(mask, ends)[:-1]
        store = state.store.write(data, mask, split=position % limit == limit - 1)
        # A split counts once the episode does go on, since `end_episodes` may yet end it at the limit.
        splits = jnp.sum(mask & (position > 0) & (position % limit == 0), dtype=jnp.int32)
        assert state.splits is not None
        return state.replace(store=store, splits=saturating_add(state.splits, splits)), ends

    def _complete(self, state: BufferState, first_step: Place, batch: Batch) -> EpisodeBatch:
        episodes = read_sequences(state, first_step, batch)
        returns, totals = self._returns(episodes.data.reward, episodes.mask)
        return EpisodeBatch(**vars(episodes), returns=returns, totals=totals)

    def _returns(self, rewards: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The returns and totals of episodes that are zero past their ends, along the last axis of `mask`."""
        axis = mask.ndim - 1
        returns = discounted_returns(rewards, done=~mask, gamma=self.gamma, horizon=self.horizon, time_axis=axis)
        return returns, jnp.sum(rewards.astype(returns.dtype), axis)

    def _item_named_by(self, state: BufferState, step: Place) -> Place:
        finished = self._finished_steps(state)
        item = state.items.latest_started(state.store.ring, step)
        return item.only(finished.rank_of(step) < finished.count[step.env])

    def _annotate(self, history: Batch) -> StepBatch:
        rewards, done = history.data.reward, history.data.terminated | history.data.truncated
        shared: dict[str, Any] = {"done": done, "mask": history.valid, "time_axis": 0}
        returns = discounted_returns(rewards, gamma=self.gamma, horizon=self.horizon, **shared)
        return StepBatch(**vars(history), returns=returns, totals=episode_totals(rewards, **shared))

    def _finished_steps(self, state: BufferState) -> Ring:
        """The steps of the episodes on offer: from the oldest one's start to the open one's."""
        steps, items, episodes = state.store.ring, state.items, state.offered
        oldest = items.first_step(episodes.at_rank(episodes.envs, jnp.zeros_like(episodes.count)))
        open_steps = items.pending * (items.position % self._rule.length)
        count = jnp.where(oldest.valid, steps.count - steps.rank_of(oldest) - open_steps, 0)
        finished: Ring = steps.without_newest(open_steps).keeping(count)
        return finished

    @compiled
    def _sample_steps(
        self, state: BufferState, key: jax.Array, recent: int | jax.Array | None, *, shape: Shape
    ) -> StepBatch:
        steps, uniform = state.store, Uniform()
        ring = newest_only(self._finished_steps(state), recent)
        step = uniform._draw(None, ring, key, shape, True).only(self._has_min_size(state))
        item = state.items.latest_started(steps.ring, step)
        start = state.items.first_step(item)
        window, _ = steps.until_end(start, self._rule.length)
        returns, totals = self._returns(steps.rewards(window), window.valid)
        offset = jnp.where(step.valid, steps.ring.shift(step.row, -start.row), 0)
        returns = jnp.take_along_axis(returns, widen(offset, returns), len(shape)).squeeze(len(shape))
        episodes, _ = self._describe(state, item)
        batch = assemble(steps.read(step, step), ring, uniform._chances(None, ring, step), 1.0, None)
        batch = batch.replace(ids=episodes.ids, priorities=episodes.priorities)
        return StepBatch(**vars(batch), returns=returns, totals=totals)

    @compiled
    def _summary(self, state: BufferState) -> dict[str, jax.Array]:
        assert state.splits is not None
        finished, episodes = self._finished_steps(state), state.offered.size
        rewards = state.store.rewards(finished.first(self._rows))
        total = jnp.sum(rewards, (0, 1), float_dtype(rewards.dtype))
        divisor = jnp.maximum(episodes, 1).astype(total.dtype)
        return {
            "episodes": episodes,
            "steps": finished.size,
            "mean_total": total / divisor,
            "mean_length": finished.size.astype(total.dtype) / divisor,
            "splits": state.splits,
        }
