"""A buffer of runs of consecutive steps."""

import dataclasses
from typing import Literal

import jax

from jaxreplay.base.settings import check_choice, check_number, check_size
from jaxreplay.base.step import Transition
from jaxreplay.base.types import Count, Padding
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.choices import Chosen
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.items.rule import Rule
from jaxreplay.reading.runs import read_runs
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.states.kinds import BufferState


class SequenceBatch(Batch[Transition]):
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
        frame_padding: What stands in a stack for frames before the episode's start: "zeros", or with
            "edge" its first frame. It acts when reading.
        compact: Store an `obs` only if it is not the previous `next_obs`, which halves their memory.
        sampler: `Uniform()` or `Prioritized(...)`.
        min_size: How many sequences, not steps, `sample` needs.

    Examples:
        >>> import jax.numpy as jnp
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
    frame_padding: Padding = "zeros"
    compact: bool = False
    sampler: Sampler = Uniform()
    min_size: Count = 1

    def __post_init__(self) -> None:
        check_size("stride", self.stride)
        check_number("stride", self.stride, 1, 2**30)
        check_choice("boundary", self.boundary, ("pad", "inside", "cross"))
        self._check_stream("length", self.length)

    @property
    def _rule(self) -> Rule:
        return Rule(self.length, self.stride, self.boundary)

    def _read(self, state: BufferState, chosen: Chosen) -> SequenceBatch:
        read = read_runs(state.steps, chosen.start, self._stacking, self._rule)
        return SequenceBatch(**vars(chosen.batch) | read._asdict())
