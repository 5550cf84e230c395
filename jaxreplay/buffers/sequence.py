"""A buffer of runs of consecutive steps."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.state import BufferState
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.settings import check_choice, check_number, check_size
from jaxreplay.storage.items import Rule
from jaxreplay.storage.ring import Place


class SequenceBatch(Batch):
    """Sequences: each leaf of `data` has a time axis after the batch's axes, and is zero past the end.

    Attributes:
        mask: `[*batch, length]`, true for the steps that happened.
        lengths: How many steps of each row happened.
    """

    mask: jax.Array
    lengths: jax.Array


@dataclasses.dataclass(frozen=True)
class SequenceBuffer(StreamBuffer[SequenceBatch]):
    """Offers sequences of `length` steps, each once its last step is in.

    Attributes:
        capacity: Steps over all environments; each holds `ceil(capacity / num_envs)`.
        length: The steps in a sequence.
        stride: The steps between the starts of sequences.
        boundary: "pad": sequences start at every `stride`-th step of an episode and stop at its end.
            "inside": only those of full length. "cross": they start at every `stride`-th step of the
            stream and run through episode ends, which the flags show.
        num_envs: The size of the data's leading axis, or None for one environment and no such axis.
        frame_stack: Above 1, single frames go in, and `obs` and `next_obs` come out as stacks of so many.
        compact: Store an `obs` only if it is not the previous `next_obs`, which halves their memory.
        sampler: `Uniform()` or `Prioritized(...)`.
        min_size: How many sequences, not steps, `sample` needs.

    Examples:
        >>> from jaxreplay import Transition
        >>> buffer = SequenceBuffer(8, 3, stride=2)
        >>> state = buffer.init(Transition(0, 0, 0.0, 0, terminated=False, truncated=None))
        >>> obs = jnp.arange(1, 5)
        >>> state = buffer.extend(state, Transition(obs, obs, obs, obs + 1, terminated=obs == 4, truncated=None))
        >>> buffer.newest(state, 2).data.obs.tolist()
        [[1, 2, 3], [3, 4, 0]]
    """

    capacity: int
    length: int
    _: dataclasses.KW_ONLY
    stride: int = 1
    boundary: Literal["pad", "inside", "cross"] = "pad"
    num_envs: int | None = None
    frame_stack: int = 1
    compact: bool = False
    sampler: Sampler = Uniform()
    min_size: int | jax.Array = 1

    def __post_init__(self) -> None:
        check_size("stride", self.stride)
        check_number("stride", self.stride, 1, 2**30)
        check_choice("boundary", self.boundary, ("pad", "inside", "cross"))
        self._check_stream("length", self.length)

    @property
    def _rule(self) -> Rule:
        return Rule(self.length, self.stride, self.boundary)

    def _complete(self, state: BufferState, first_step: Place, batch: Batch) -> SequenceBatch:
        return read_sequences(state, first_step, batch)


def read_sequences(state: BufferState, first_step: Place, batch: Batch) -> SequenceBatch:
    steps, (length, _, boundary) = state.store, state.items.rule
    if boundary == "pad":
        window, lengths = steps.until_end(first_step, length)
    else:
        window, lengths = steps.ring.window(first_step, 0, length), first_step.valid.astype(jnp.int32) * length
    fields = vars(batch) | {"data": steps.read(window, window)}
    return SequenceBatch(**fields, mask=jnp.broadcast_to(window.valid, window.row.shape), lengths=lengths)
