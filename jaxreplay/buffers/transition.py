"""A buffer of n-step transitions."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxreplay.base.indices import validate_ids
from jaxreplay.base.numerics import select
from jaxreplay.base.settings import Scalar, check_count, check_number, compiled, is_concrete
from jaxreplay.base.sharding import gathered
from jaxreplay.base.step import Transition
from jaxreplay.base.types import ArrayLike, Count, Padding, PyTree
from jaxreplay.base.validation import validate_flags
from jaxreplay.buffers import relabelling
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.choices import Chosen
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.items.rule import Rule
from jaxreplay.reading.n_step import join_windows, read_n_step, read_windows
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.ring import NO_ID


class TransitionBatch(Batch[Transition]):
    """A [`Batch`][jaxreplay.Batch] of n-step transitions, with two more fields.

    The target of a row is always `data.reward + discount * V(data.next_obs)`, with no `gamma` or `done` of your own. If
    a terminal `next_obs` may be NaN, write the second term as `jnp.where(data.terminated, 0, discount * value)`, since
    0 times NaN is NaN.

    `data.reward` is the discounted sum of `lengths` rewards, in at least float32. `next_obs` and the flags come from
    the last of these steps, and the rest from the first. With `frame_stack=k` above 1, the leaves of `obs` and
    `next_obs` are `[*B, k, ...]`, oldest frame first.

    Attributes:
        lengths: `[*B]`, how many rewards were summed. That is `n_step` or `horizon`, or fewer where the episode ends.
        discount: `[*B]`, which is `gamma ** lengths`, or 0 if the episode terminated.
    """

    lengths: jax.Array
    discount: jax.Array


@dataclasses.dataclass(frozen=True)
class TransitionBuffer(StreamBuffer[TransitionBatch], leaves=("gamma", "horizon")):
    """Stores steps and gives them back as one-step or n-step transitions, as DQN and SAC need them.

    It has all the methods of [`Buffer`][jaxreplay.Buffer], and `sample` gives a
    [`TransitionBatch`][jaxreplay.TransitionBatch]. The transition that starts at a step can be sampled as soon as its
    `n_step` steps have been added, or its episode has ended.

    Attributes:
        capacity: How many steps it holds over all environments. Each environment gets `ceil(capacity / num_envs)`.
        n_step: How many rewards a transition sums, at most.
        gamma: The discount, from -1 to 1, where -1 suits a zero-sum game of two players who take turns. It is applied
            when reading, so it may change for an existing state.
        horizon: If given, a transition sums at most this many rewards. It is from 1 to `n_step`, and a traced one is
            clipped to that range. It too is applied when reading, so it can be annealed, and it does not change which
            steps can be sampled.
        num_envs: The size of the leading axis that `add` takes, or None for one environment and no such axis.
        frame_stack: Above 1, you add single frames, and `obs` and `next_obs` come out as stacks of this many.
        frame_padding: What stands in a stack for the frames before the episode's start. "zeros" gives zeros, and "edge"
            repeats its first frame. It is applied when reading.
        compact: If true, an `obs` is stored only if it is not the previous `next_obs`, which halves their memory.
        sampler: How items are drawn, which is `Uniform()` or `Prioritized(...)`.
        min_size: How many transitions `sample` needs.

    Examples:
        An episode of two steps, which pay 1 and 2, is cut short by a time limit:

        >>> import jaxreplay as jxr
        >>> buffer = jxr.TransitionBuffer(8, n_step=3, gamma=0.5)
        >>> state = buffer.init(jxr.Transition(0, 0, 0.0, 0, terminated=False, truncated=False))
        >>> state = buffer.add(state, jxr.Transition(10, 0, 1.0, 11, terminated=False, truncated=False))
        >>> state = buffer.add(state, jxr.Transition(11, 0, 2.0, 12, terminated=False, truncated=True))
        >>> batch = buffer.newest(state, 2)
        >>> batch.data.reward.tolist(), batch.discount.tolist(), batch.data.next_obs.tolist()
        ([2.0, 2.0], [0.25, 0.5], [12, 12])
    """

    capacity: int
    _: dataclasses.KW_ONLY
    n_step: int = 1
    gamma: Scalar = 0.99
    horizon: Count | None = None
    num_envs: int | None = None
    frame_stack: int = 1
    frame_padding: Padding = "zeros"
    compact: bool = False
    sampler: Sampler = Uniform()
    min_size: Count = 1

    def __post_init__(self) -> None:
        self._check_stream("n_step", self.n_step)
        check_number("gamma", self.gamma, -1, 1)
        if self.horizon is not None:
            check_count("horizon", self.horizon)
            if is_concrete(self.horizon) and int(self.horizon) > self.n_step:
                raise ValueError(f"horizon: expected at most n_step={self.n_step}, got {self.horizon}. Raise n_step.")

    def relabel(
        self,
        state: BufferState,
        batch: TransitionBatch,
        fn: Callable[..., Transition],
        goals: PyTree = None,
        *,
        where: ArrayLike | None = None,
    ) -> TransitionBatch:
        """Makes a batch again with the rewards, flags or observations that `fn` gives its steps, as in HER.

        `fn` is applied to each stored step of each row's n-step transition, and the rewards are summed anew. The sum
        stops at the first step that `fn` ends. Where `fn` takes away the episode's own end, the step reads as
        truncated. The stored data stays as it is.

        Args:
            state: The buffer's state.
            batch: A batch from this buffer, with any leading axes `[*B]`. Its ids, weights and the like are kept.
            fn: `fn(step, goal)`, or without goals `fn(step)`, returns a `Transition` of the same shapes. It sees one
                step without batch axes, with a one-step reward and the buffer's frame stacks. For a row that is not
                `valid` it sees zeros, on which its gradient must be finite if one is taken.
            goals: Any pytree whose leaves start with the axes `[*B]`, such as `sample_goals(...).obs`.
            where: Bools `[*B]`, false for the rows that are to come back as they were.

        Returns:
            A batch with the shapes of `batch`. A row whose item has been evicted comes back not `valid`.

        Examples:
            A walker goes from 4 to 7 and is never paid. Had its goal been 6, its second step would have paid 1:

            >>> import jax, numpy as np, jaxreplay as jxr
            >>> buffer, obs = jxr.TransitionBuffer(8, n_step=3, gamma=0.5), np.array([4, 5, 6])
            >>> steps = jxr.Transition(obs, 0 * obs, np.zeros(3), obs + 1, terminated=obs < 0, truncated=None)
            >>> state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
            >>> def reach(step, goal):
            ...     arrived = step.next_obs == goal
            ...     return step.replace(reward=arrived.astype(float), terminated=arrived)
            >>> batch = buffer.relabel(state, buffer.newest(state, 1), reach, np.array([6]))
            >>> batch.data.reward.tolist(), batch.lengths.tolist(), batch.discount.tolist()
            ([0.5], [2], [0.0])
        """
        self._check(state)
        return self._relabel(functools.partial(self._windows, state), batch, fn, goals, where)

    def _relabel(
        self,
        read: Callable[[jax.Array], tuple[Transition, jax.Array]],
        batch: TransitionBatch,
        fn: Callable[..., Transition],
        goals: PyTree,
        where: ArrayLike | None,
    ) -> TransitionBatch:
        """`read` gives the `_windows` of ids."""
        return self._relabelled(*self._changed(read, batch, fn, goals, where, gathered))

    def _changed(
        self,
        read: Callable[[jax.Array], tuple[Transition, jax.Array]],
        batch: TransitionBatch,
        fn: Callable[..., Transition],
        goals: PyTree,
        where: ArrayLike | None,
        placed: Callable[[PyTree], PyTree],
    ) -> tuple[PyTree, ...]:
        """The arguments of `_relabelled`. `placed` moves rows to the devices on which `read` gives them."""
        if not isinstance(batch, TransitionBatch) or batch.ids.shape != batch.valid.shape:
            raise TypeError(f"batch: expected a TransitionBatch of this buffer, not of a Mixture, got {batch!r}.")
        if not callable(fn):
            raise TypeError(f"fn: expected a function of a step, got {type(fn).__name__}. It comes before the goals.")
        chosen = None if where is None else validate_flags("where", where, batch.ids.shape)
        batch, goals, chosen = placed((batch, relabelling.validate_goals(goals, batch.ids.shape), chosen))
        stored, lengths = read(validate_ids(batch.ids))
        if where is not None:
            relabelling.check_unchanged(batch.data, stored, lengths.ndim)
        return batch, stored, relabelling.changed(fn, stored, goals), lengths, chosen

    @compiled
    def _windows(self, state: BufferState, ids: jax.Array) -> tuple[Transition, jax.Array]:
        return read_windows(state.steps, state.first_steps(ids), self._stacking, self.n_step, self.horizon)

    @compiled
    def _relabelled(
        self,
        batch: TransitionBatch,
        stored: Transition,
        changed: Transition,
        lengths: jax.Array,
        where: jax.Array | None,
    ) -> TransitionBatch:
        new = batch.replace(**join_windows(stored, changed, lengths, self.gamma)._asdict())
        new = select(lengths > 0, new, jax.tree.map(jnp.zeros_like, new).replace(ids=jnp.full_like(new.ids, NO_ID)))
        result: TransitionBatch = new if where is None else select(where, new, batch)
        return result

    @property
    def _rule(self) -> Rule:
        return Rule(self.n_step, 1, "pad")

    def _read(self, state: BufferState, chosen: Chosen) -> TransitionBatch:
        read = read_n_step(state.steps, chosen.start, self._stacking, self.n_step, self.gamma, self.horizon)
        return TransitionBatch(**vars(chosen.batch) | read._asdict())
