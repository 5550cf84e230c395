"""A buffer of n-step transitions."""

import dataclasses

import jax

from jaxreplay.base.settings import Scalar, check_count, check_number, is_concrete
from jaxreplay.base.step import Transition
from jaxreplay.base.types import Count, Padding
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.choices import Chosen
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.items.rule import Rule
from jaxreplay.reading.n_step import read_n_step
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.states.kinds import BufferState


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

    @property
    def _rule(self) -> Rule:
        return Rule(self.n_step, 1, "pad")

    def _read(self, state: BufferState, chosen: Chosen) -> TransitionBatch:
        read = read_n_step(state.steps, chosen.start, self._stacking, self.n_step, self.gamma, self.horizon)
        return TransitionBatch(**vars(chosen.batch) | read._asdict())
