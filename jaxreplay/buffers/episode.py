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
from jaxreplay.buffers.ordered import describe_history
from jaxreplay.buffers.sampling_buffer import by_env
from jaxreplay.buffers.sequence import SequenceBatch
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.items.rule import Rule
from jaxreplay.reading import episodes
from jaxreplay.reading.around import split_mark
from jaxreplay.reading.runs import read_runs
from jaxreplay.reading.stacks import read_steps
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import ALIKE, Uniform
from jaxreplay.states.buffer_states import BufferState


class EpisodeBatch(SequenceBatch):
    """A [`SequenceBatch`][jaxreplay.SequenceBatch] of whole episodes, with two more fields.

    Each leaf of `data` is `[*B, max_length, ...]`, and is zero after the episode's last step. If a reward has axes of
    its own, they follow those given below.

    Attributes:
        returns: `[*B, max_length]`, the return from each step on, by the buffer's `gamma` and `horizon`.
        totals: `[*B]`, the undiscounted sum of each episode's rewards.
    """

    returns: jax.Array
    totals: jax.Array


class StepBatch(Batch[Transition]):
    """A [`Batch`][jaxreplay.Batch] of single steps of an `EpisodeBuffer`, with four more fields.

    Its `ids` and `priorities` are those of the steps' episodes. If a reward has axes of its own, `returns` and `totals`
    have them too, after `[*B]`.

    Attributes:
        returns: `[*B]`, the return from each step on, by the buffer's `gamma` and `horizon`.
        totals: `[*B]`, the undiscounted sum of the rewards of each step's episode.
        offsets: `[*B]`, each step's place in the episode that its id names, for `read` and `overwrite`. It is 0 if the
            id names none.
        episode_terminated: `[*B]`, whether each step's episode ended by `terminated`. It is false if the episode was
            truncated, ended by `end_episodes`, split at `max_length` or is still open. Its `returns` then lack the
            rewards that would have followed, so they are no outcome.
    """

    returns: jax.Array
    totals: jax.Array
    offsets: jax.Array = None  # type: ignore[assignment]  # for a batch that was pickled without it
    episode_terminated: jax.Array = None  # type: ignore[assignment]  # likewise


@dataclasses.dataclass(frozen=True)
class EpisodeBuffer(StreamBuffer[EpisodeBatch], leaves=("gamma", "horizon")):
    """Stores steps and gives them back as whole episodes, with their returns.

    It has all the methods of [`Buffer`][jaxreplay.Buffer], and `sample` gives an
    [`EpisodeBatch`][jaxreplay.EpisodeBatch]. An episode can be sampled from when it ends until its first step is
    evicted.

    Attributes:
        capacity: How many steps it holds over all environments. Each environment gets `ceil(capacity / num_envs)`.
        max_length: How many steps the longest episode has. Adding one more raises `ValueError` when the state is
            concrete. Under a trace the episode is *split* there instead: it counts as truncated, its later steps make
            another episode with the frame stacks running on, and `summary` counts the split.
        gamma: The discount of `returns`, from -1 to 1. It is applied when reading, so it may change for an existing
            state.
        horizon: How many rewards a return sums at most, or None for all. It too is applied when reading.
        num_envs: The size of the leading axis that `add` takes, or None for one environment and no such axis.
        frame_stack: Above 1, you add single frames, and `obs` and `next_obs` come out as stacks of this many.
        frame_padding: What stands in a stack for the frames before the episode's start. "zeros" gives zeros, and "edge"
            repeats its first frame. It is applied when reading.
        compact: If true, an `obs` is stored only if it is not the previous `next_obs`, which halves their memory.
        sampler: How items are drawn, which is `Uniform()` or `Prioritized(...)`.
        min_size: How many episodes, not steps, `sample` needs.

    Examples:
        The first episode pays 1, 2 and 4. The second has not ended, so it is never drawn:

        >>> import jax, numpy as np, jaxreplay as jxr
        >>> buffer, obs = jxr.EpisodeBuffer(8, 4, gamma=0.5), np.array([1, 2, 3, 11])
        >>> steps = jxr.Transition(obs, 0 * obs, np.array([1, 2, 4, 8]), obs + 1, terminated=obs == 3, truncated=None)
        >>> state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
        >>> batch = buffer.sample(state, jax.random.key(0), 1)
        >>> batch.returns.tolist(), batch.totals.tolist()
        ([[3.0, 4.0, 4.0, 0.0]], [7.0])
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
        """Draws single steps of the finished episodes, with their returns. It is uniform, whatever the sampler.

        Each row reads the rewards of its episode, so its cost grows with `max_length` and not with the capacity.

        Args:
            state: The buffer's state.
            key: One PRNG key.
            batch_size: The number of rows, or `(num_batches, batch_size)` for several batches at once.
            recent: If given, only each environment's newest `recent` steps of those episodes are drawn from.

        Returns:
            A `StepBatch` whose leaves start with the axes `[batch_size]` or `[num_batches, batch_size]`.

        Raises:
            NotEnoughData: If a concrete state has fewer than `min_size` episodes, or none.

        Examples:
            >>> import jax, numpy as np, jaxreplay as jxr
            >>> buffer, obs = jxr.EpisodeBuffer(8, 4, gamma=0.5), np.array([1, 2, 3, 11])
            >>> steps = jxr.Transition(obs, 0 * obs, np.ones(4), obs + 1, terminated=obs == 3, truncated=None)
            >>> state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
            >>> batch = buffer.sample_steps(state, jax.random.key(0), 2)
            >>> batch.data.obs.shape, batch.returns.shape, batch.totals.tolist()
            ((2,), (2,), [3.0, 3.0])
        """
        self._check(state)
        shape = choices.batch_shape(batch_size)
        check_key(key)
        choices.require_enough(state, self.min_size, recent, 0)
        return self._sample_steps(state, key, recent, shape=shape)

    def history(self, state: BufferState) -> StepBatch:
        """Reads every stored step as it was added, oldest first, unfinished episodes included.

        Observations are single frames, rewards are those of one step, and every valid row has weight 1. A row has the
        id, probability and priority of its episode if that is on offer. If not, its id matches no item and the other
        two are 0. Returns and totals are summed over the steps that are stored.

        Returns:
            A `StepBatch` whose leaves start with the axes `[capacity]`, or `[ceil(capacity / num_envs), num_envs]` if
                the buffer has `num_envs`. The rows after an environment's last step are not `valid`.
        """
        self._check(state)
        return self._history(state)

    def summary(self, state: BufferState) -> dict[str, jax.Array]:
        """Sums up the episodes that can be sampled, in one pass over the stored rewards.

        Returns:
            A dict of arrays. `episodes` and `steps` count those episodes and their steps, `mean_length` is their mean
                number of steps, and `mean_total` is their mean undiscounted sum of rewards. All four are 0 with no
                episode. `splits` counts how often an episode has run past `max_length` since `init` or `clear`.
                `mean_total` has the shape of one reward, and the others are scalars.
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
        outcome = episodes.stream_outcomes(batch.data, step.valid, self.gamma, self.horizon)
        offsets = split_mark(steps, step.only(item.valid)).position
        history: StepBatch = by_env(state, StepBatch(**vars(batch), **outcome._asdict(), offsets=offsets))
        return history

    @compiled
    def _sample_steps(self, state: BufferState, key: jax.Array, recent: Count | None, *, shape: Shape) -> StepBatch:
        steps, ring = state.steps, choices.newest_only(episodes.finished_steps(state.steps, state.items), recent)
        step = ALIKE.draw(ring, key, shape, True).only(choices.has_min_size(state, self.min_size))
        episode, start = choices.look_up(state, state.items.latest_started(steps.ring, step), 1.0)
        offsets = split_mark(steps, step).position
        outcome = episodes.outcome_at(steps, start, offsets, self.max_length, self.gamma, self.horizon)
        batch = choices.assemble(ring, ALIKE.chances(ring, step), 1.0).replace(
            data=read_steps(steps, step, self._stacking), ids=episode.ids, priorities=episode.priorities
        )
        return StepBatch(**vars(batch), **outcome._asdict(), offsets=offsets)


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
