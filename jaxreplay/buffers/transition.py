"""A buffer of n-step transitions."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.state import BufferState
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.numerics import float_dtype
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.settings import Scalar, check_number
from jaxreplay.storage.items import Rule
from jaxreplay.storage.ring import Place


class TransitionBatch(Batch):
    """N-step transitions, whose target is always `data.reward + discount * V(data.next_obs)`.

    `data.reward` is the discounted sum of `lengths` rewards, in at least float32. `next_obs` and the
    flags come from the last of these steps, and the rest from the first.

    Attributes:
        lengths: `n_step`, or fewer where the episode ends.
        discount: `gamma ** lengths`, or 0 if terminated. One for each row, like the flags.
    """

    lengths: jax.Array
    discount: jax.Array


@dataclasses.dataclass(frozen=True)
class TransitionBuffer(StreamBuffer[TransitionBatch], leaves=("gamma",)):
    """Offers each step as an n-step transition, as soon as its window is complete or its episode ends.

    Attributes:
        capacity: Steps over all environments; each holds `ceil(capacity / num_envs)`.
        n_step: How many rewards a transition sums, at most.
        gamma: The discount. It acts when reading, so it may change for an existing state.
        num_envs: The size of the data's leading axis, or None for one environment and no such axis.
        frame_stack: Above 1, single frames go in, and `obs` and `next_obs` come out as stacks of so many.
        compact: Store an `obs` only if it is not the previous `next_obs`, which halves their memory.
        sampler: `Uniform()` or `Prioritized(...)`.
        min_size: How many transitions `sample` needs.

    Examples:
        >>> from jaxreplay import Transition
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
    num_envs: int | None = None
    frame_stack: int = 1
    compact: bool = False
    sampler: Sampler = Uniform()
    min_size: int | jax.Array = 1

    def __post_init__(self) -> None:
        self._check_stream("n_step", self.n_step)
        check_number("gamma", self.gamma, 0, 1)

    @property
    def _rule(self) -> Rule:
        return Rule(self.n_step, 1, "pad")

    def _complete(self, state: BufferState, first_step: Place, batch: Batch) -> TransitionBatch:
        steps, n = state.store, self._rule.length
        window, lengths = steps.until_end(first_step, n)
        last = first_step._replace(row=steps.ring.shift(first_step.row, lengths - 1)) if n > 1 else first_step
        data = steps.read(first_step, last)

        dtype = float_dtype(data.reward.dtype)
        gamma = jnp.asarray(self.gamma, dtype)
        reward, discount = data.reward.astype(dtype), gamma
        if n > 1:
            powers = jnp.cumprod(jnp.where(jnp.arange(n + 1) > 0, gamma, 1))
            rewards = jnp.moveaxis(steps.rewards(window).astype(dtype), lengths.ndim, -1)
            reward, discount = jnp.sum(rewards * jnp.broadcast_to(powers[:n], rewards.shape), -1), powers[lengths]
        discount = jnp.where(batch.valid & ~data.terminated, discount, 0)
        fields = vars(batch) | {"data": data.replace(reward=reward)}
        return TransitionBatch(**fields, lengths=lengths, discount=discount)
