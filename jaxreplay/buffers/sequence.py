"""A buffer of runs of consecutive steps."""

import dataclasses
from typing import Literal

import jax

from jaxreplay.base.settings import check_choice, check_number, check_size
from jaxreplay.base.step import Step
from jaxreplay.base.types import Count, Padding, PyTree
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.choices import Chosen
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.items.rule import Rule
from jaxreplay.reading.runs import read_runs
from jaxreplay.reading.stacks import Stacking
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.states.buffer_states import BufferState


class SequenceBatch(Batch[Step]):
    """A [`Batch`][jaxreplay.Batch] of sequences, with two more fields.

    Each leaf of `data` is `[*B, length, ...]`, and is zero after the sequence's last step. With `frame_stack=k` above
    1, the leaves of `obs` and `next_obs` are `[*B, length, k, ...]`.

    Attributes:
        mask: `[*B, length]`, true for the steps that happened and false for the padding.
        lengths: `[*B]`, how many steps of each row happened.
    """

    mask: jax.Array
    lengths: jax.Array


@dataclasses.dataclass(frozen=True)
class SequenceBuffer(StreamBuffer[SequenceBatch]):
    """Stores steps and gives them back as sequences of `length` consecutive ones, as recurrent agents need them.

    It has all the methods of [`Buffer`][jaxreplay.Buffer], and `sample` gives a
    [`SequenceBatch`][jaxreplay.SequenceBatch]. A sequence can be sampled as soon as its last step has been added.

    Attributes:
        capacity: How many steps it holds over all environments. Each environment gets `ceil(capacity / num_envs)`.
        length: How many steps a sequence has.
        stride: How many steps apart the sequences start. Below `length`, they overlap.
        boundary: How sequences meet an episode's end. With "pad" they start at every `stride`-th step of an episode,
            stop at its end and are padded with zeros. "inside" keeps only those of full length. With "cross" they start
            at every `stride`-th step of the environment and run through episode ends, which the flags show.
        num_envs: The size of the leading axis that `add` takes, or None for one environment and no such axis.
        frame_stack: Above 1, you add single frames, and `obs` and `next_obs` come out as stacks of this many.
        frame_padding: What stands in a stack for the frames before the episode's start. "zeros" gives zeros, and "edge"
            repeats its first frame. It is applied when reading.
        compact: If true, an `obs` is stored only if it is not the previous `next_obs`, which halves their memory.
        sampler: How items are drawn, which is `Uniform()` or `Prioritized(...)`.
        min_size: How many sequences, not steps, `sample` needs.

    Examples:
        >>> import jax, numpy as np, jaxreplay as jxr
        >>> buffer, obs = jxr.SequenceBuffer(8, 3, stride=2), np.array([1, 2, 3, 4])
        >>> steps = jxr.Transition(obs, 0 * obs, np.ones(4), obs + 1, terminated=obs == 4, truncated=None)
        >>> state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
        >>> batch = buffer.newest(state, 2)
        >>> batch.data.obs.tolist(), batch.mask.tolist()
        ([[1, 2, 3], [3, 4, 0]], [[True, True, True], [True, True, False]])
    """

    capacity: int
    length: int
    _: dataclasses.KW_ONLY
    stride: int = 1
    boundary: Literal["pad", "inside", "cross"] = "pad"
    num_envs: int | None = None
    frame_stack: int = 1
    frame_padding: Padding = "zeros"
    compact: bool = False
    sampler: Sampler = Uniform()
    min_size: Count = 1

    def __post_init__(self) -> None:
        check_starts(self.stride, self.boundary)
        self._check_stream("length", self.length)

    @property
    def _rule(self) -> Rule:
        return Rule(self.length, self.stride, self.boundary)

    def _read(self, state: BufferState, chosen: Chosen) -> SequenceBatch:
        return read_sequences(state, chosen, self._stacking)


def check_starts(stride: int, boundary: str) -> None:
    check_size("stride", stride)
    check_number("stride", stride, 1, 2**30)
    check_choice("boundary", boundary, ("pad", "inside", "cross"))


def read_sequences(state: BufferState, chosen: Chosen, stacking: Stacking) -> SequenceBatch[PyTree]:
    read = read_runs(state.timeline, chosen.start, stacking, state.items.rule)
    return SequenceBatch(**vars(chosen.batch) | read._asdict())
