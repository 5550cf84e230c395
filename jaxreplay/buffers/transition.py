"""A buffer of n-step transitions."""

import dataclasses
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
from jaxreplay.states.kinds import BufferState
from jaxreplay.storage.ring import NO_ID


class TransitionBatch(Batch[Transition]):
    """N-step transitions, whose target is always `data.reward + discount * V(data.next_obs)`.

    `data.reward` is the discounted sum of `lengths` rewards, in at least float32. `next_obs` and the
    flags come from the last of these steps, and the rest from the first. If a terminal `next_obs` may be
    NaN, add `jnp.where(data.terminated, 0, discount * value)`, since 0 times NaN is NaN.

    Attributes:
        lengths: `n_step` or `horizon`, or fewer where the episode ends.
        discount: `gamma ** lengths`, or 0 if terminated. One for each row, like the flags.
    """

    lengths: jax.Array
    discount: jax.Array


@dataclasses.dataclass(frozen=True)
class TransitionBuffer(StreamBuffer[TransitionBatch], leaves=("gamma", "horizon")):
    """Offers each step as an n-step transition, as soon as its window is complete or its episode ends.

    Attributes:
        capacity: Steps over all environments; each holds `ceil(capacity / num_envs)`.
        n_step: How many rewards a transition sums, at most.
        gamma: The discount, from -1 to 1; -1 is a zero-sum game of two players who take turns. It acts
            when reading, so it may change for an existing state.
        horizon: Sum at most so many rewards, from 1 to `n_step`, into which a traced one is clipped. It too
            acts when reading, and so can be annealed, and it does not change which steps are offered.
        num_envs: The size of the data's leading axis, or None for one environment and no such axis.
        frame_stack: Above 1, single frames go in, and `obs` and `next_obs` come out as stacks of so many.
        frame_padding: What stands in a stack for frames before the episode's start: "zeros", or with
            "edge" its first frame. It acts when reading.
        compact: Store an `obs` only if it is not the previous `next_obs`, which halves their memory.
        sampler: `Uniform()` or `Prioritized(...)`.
        min_size: How many transitions `sample` needs.

    Examples:
        >>> buffer = TransitionBuffer(8, n_step=3, gamma=0.5)
        >>> state = buffer.init(Transition(0, 0, 0.0, 0, terminated=False, truncated=False))
        >>> state = buffer.add(state, Transition(10, 0, 1.0, 11, terminated=False, truncated=False))
        >>> state = buffer.add(state, Transition(11, 0, 2.0, 12, terminated=False, truncated=True))
        >>> first = buffer.get_all(state)[0]
        >>> float(first.data.reward), float(first.discount), int(first.data.next_obs)
        (2.0, 0.25, 12)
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
        """Makes each row's n-step transition again, from what `fn` makes of its stored steps. The store stays as it is.

        The window stops at the first step that `fn` ends. Where `fn` takes away the episode's own end, the
        step reads as truncated. A row whose item has gone comes back not `valid`.

        Args:
            state: The buffer's state.
            batch: From this buffer, with any leading axes `[*B]`. Its ids, weights and the like are kept.
            fn: `fn(step, goal)`, or without goals `fn(step)`, gives a `Transition` of the same shapes. It sees
                one step without batch axes, with a one-step reward and the buffer's frame stacks. For a row
                that is not `valid` it sees zeros, on which its gradient must be finite if one is taken.
            goals: Any pytree with leading axes `[*B]`, such as `sample_goals(...).obs`.
            where: `[*B]`, false for rows that are to come back as they were.

        Examples:
            >>> buffer, obs = TransitionBuffer(8, n_step=3, gamma=0.5), jnp.array([4, 5, 6])
            >>> state = buffer.init(Transition(0, 0, 0.0, 0, terminated=False, truncated=None))
            >>> state = buffer.extend(state, Transition(obs, obs, 0 * obs, obs + 1, terminated=obs < 0, truncated=None))
            >>> def reach(step, goal):
            ...     return step.replace(reward=step.next_obs == goal, terminated=step.next_obs == goal)
            >>> row = buffer.relabel(state, buffer.newest(state, 1), reach, jnp.array([6]))[0]
            >>> float(row.data.reward), int(row.lengths), float(row.discount)
            (0.5, 2, 0.0)
        """
        self._check(state)
        if not isinstance(batch, TransitionBatch) or batch.ids.shape != batch.valid.shape:
            raise TypeError(f"batch: expected a TransitionBatch of this buffer, not of a Mixture, got {batch!r}.")
        if not callable(fn):
            raise TypeError(f"fn: expected a function of a step, got {type(fn).__name__}. It comes before the goals.")
        batch, goals = gathered(batch), relabelling.validate_goals(goals, batch.ids.shape)
        chosen = None if where is None else validate_flags("where", gathered(where), batch.ids.shape)
        stored, lengths = self._windows(state, validate_ids(batch.ids))
        if where is not None:
            relabelling.check_unchanged(batch.data, stored, lengths.ndim)
        return self._relabelled(batch, stored, relabelling.changed(fn, stored, goals), lengths, chosen)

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
