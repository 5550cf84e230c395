"""A buffer of whole episodes."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay.base.numerics import float_dtype
from jaxreplay.base.settings import Scalar, check_count, check_number, compiled
from jaxreplay.base.step import Transition
from jaxreplay.base.types import Count, Padding, Shape
from jaxreplay.base.validation import check_key
from jaxreplay.buffers import choices
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.protocol import by_env
from jaxreplay.buffers.sequence import SequenceBatch
from jaxreplay.buffers.stream import StreamBuffer, describe_history
from jaxreplay.items.rule import Rule
from jaxreplay.reading import episodes
from jaxreplay.reading.around import split_mark
from jaxreplay.reading.runs import read_runs
from jaxreplay.reading.stacks import read_steps
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import ALIKE, Uniform
from jaxreplay.states.kinds import BufferState


class EpisodeBatch(SequenceBatch):
    """Whole episodes, padded with zeros to `max_length`.

    Attributes:
        returns: For each step, its return by the buffer's `gamma` and `horizon`; shaped like `data.reward`.
        totals: For each episode, its undiscounted sum of rewards.
    """

    returns: jax.Array
    totals: jax.Array


class StepBatch(Batch[Transition]):
    """Single steps of an `EpisodeBuffer`. `ids` and `priorities` are those of their episodes.

    Attributes:
        returns: Each step's return by the buffer's `gamma` and `horizon`.
        totals: The undiscounted sum of rewards of each step's episode.
        offsets: Each step's place in the episode that its id names, for `read` and `overwrite`; 0 if it names none.
    """

    returns: jax.Array
    totals: jax.Array
    offsets: jax.Array = None  # type: ignore[assignment]  # for a batch that was pickled without it


@dataclasses.dataclass(frozen=True)
class EpisodeBuffer(StreamBuffer[EpisodeBatch], leaves=("gamma", "horizon")):
    """Offers whole finished episodes. One that loses its first step is withdrawn.

    Attributes:
        capacity: Steps over all environments; each holds `ceil(capacity / num_envs)`.
        max_length: The steps of the longest episode. One more raises `ValueError` when the state is
            concrete. Under a trace the episode is split there as if truncated, its frame stacks
            running on, and `summary` counts the split.
        gamma: The discount of `returns`, from -1 to 1. It acts when reading, so it may change for an existing state.
        horizon: How many rewards a return sums, or None for all. It too acts when reading.
        num_envs: The size of the data's leading axis, or None for one environment and no such axis.
        frame_stack: Above 1, single frames go in, and `obs` and `next_obs` come out as stacks of so many.
        frame_padding: What stands in a stack for frames before the episode's start: "zeros", or with
            "edge" its first frame. It acts when reading.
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
    horizon: Count | None = None
    num_envs: int | None = None
    frame_stack: int = 1
    frame_padding: Padding = "zeros"
    compact: bool = False
    sampler: Sampler = Uniform()
    min_size: Count = 1

    def __post_init__(self) -> None:
        self._check_stream("max_length", self.max_length)
        check_number("gamma", self.gamma, -1, 1)
        if self.horizon is not None:
            check_count("horizon", self.horizon)

    def sample_steps(
        self,
        state: BufferState,
        key: jax.Array,
        batch_size: int | tuple[int, int],
        *,
        recent: Count | None = None,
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
        shape = choices.batch_shape(batch_size)
        check_key(key)
        choices.require_enough(state, self.min_size, recent, 0)
        return self._sample_steps(state, key, recent, shape=shape)

    def history(self, state: BufferState) -> StepBatch:
        """Every held step, unfinished episodes included, with single frames and one-step rewards.

        The batch is `[rows]` or `[rows, num_envs]`, oldest first and valid rows first, and every valid
        row has weight 1. Its id, probability and priority are those of its episode if that is on offer;
        if not, the id matches no item and the other two are 0. Returns and totals are over the steps held.
        """
        self._check(state)
        return self._history(state)

    def summary(self, state: BufferState) -> dict[str, jax.Array]:
        """Figures of the episodes on offer, from one pass over the stored rewards.

        Returns:
            `episodes`, `steps`, `mean_total` and `mean_length`, all 0 with no episode, and `splits`:
            how often an episode has run past `max_length` since `init` or `clear`.
        """
        self._check(state)
        return _summary(state)

    @property
    def _rule(self) -> Rule:
        return Rule(self.max_length, self.max_length, "pad", splits=True)

    def _read(self, state: BufferState, chosen: choices.Chosen) -> EpisodeBatch:
        read = read_runs(state.steps, chosen.start, self._stacking, self._rule)
        returns, totals = episodes.padded_returns(read.data.reward, read.mask, self.gamma, self.horizon)
        return EpisodeBatch(**vars(chosen.batch) | read._asdict(), returns=returns, totals=totals)

    @compiled
    def _history(self, state: BufferState) -> StepBatch:
        steps, step = state.steps, state.steps.ring.first(state.steps.ring.capacity)
        finished = episodes.finished_steps(steps, state.items)
        item = state.items.latest_started(steps.ring, step).only(finished.rank_of(step) < finished.count[step.env])
        batch = describe_history(state, step, item)
        returns, totals = episodes.stream_returns(batch.data, step.valid, self.gamma, self.horizon)
        offsets = split_mark(steps, step.only(item.valid)).position
        history: StepBatch = by_env(state, StepBatch(**vars(batch), returns=returns, totals=totals, offsets=offsets))
        return history

    @compiled
    def _sample_steps(self, state: BufferState, key: jax.Array, recent: Count | None, *, shape: Shape) -> StepBatch:
        steps, ring = state.steps, choices.newest_only(episodes.finished_steps(state.steps, state.items), recent)
        step = ALIKE.draw(ring, key, shape, True).only(choices.has_min_size(state, self.min_size))
        episode, start = choices.look_up(state, state.items.latest_started(steps.ring, step), 1.0)
        offsets = split_mark(steps, step).position
        returns, totals = episodes.returns_at(steps, start, offsets, self.max_length, self.gamma, self.horizon)
        batch = choices.assemble(ring, ALIKE.chances(ring, step), 1.0).replace(
            data=read_steps(steps, step, self._stacking), ids=episode.ids, priorities=episode.priorities
        )
        return StepBatch(**vars(batch), returns=returns, totals=totals, offsets=offsets)


@compiled
def _summary(state: BufferState) -> dict[str, jax.Array]:
    assert state.steps.splits is not None
    finished, count = episodes.finished_steps(state.steps, state.items), state.offered.size
    rewards = state.steps.reward.read(finished.first(finished.capacity))
    total = jnp.sum(rewards, (0, 1), float_dtype(rewards.dtype))
    divisor = jnp.maximum(count, 1).astype(total.dtype)
    return {
        "episodes": count,
        "steps": finished.size,
        "mean_total": total / divisor,
        "mean_length": finished.size.astype(total.dtype) / divisor,
        "splits": state.steps.splits,
    }
