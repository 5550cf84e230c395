"""Steps into a buffer, and out of one."""

import math

import jax
import numpy as np

from jaxreplay.base.settings import check_choice, env_shape
from jaxreplay.base.step import Transition
from jaxreplay.base.types import ArrayLike, HostArray, PyTree
from jaxreplay.base.validation import check_range, validate_array
from jaxreplay.buffers.item import ItemBuffer
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.datasets.libraries import require
from jaxreplay.datasets.step_checks import check_steps, named_leaves
from jaxreplay.sharded.buffer import Sharded, whole
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.bits import is_key
from jaxreplay.transfer.chunked_writes import chunk_steps, extend_in_chunks
from jaxreplay.transfer.dealing import Deal, Episodes, largest_first, to_the_emptiest, totals
from jaxreplay.transfer.stored_steps import StoredSteps

_COMPARED_BYTES = 2**20


def capacity_for(steps: Transition, *, num_envs: int | None = None, compact: bool = False) -> int:
    """Returns a capacity, as an int close to the least, at which `fill` keeps all of these steps.

    With very few steps a buffer may ask for more, as it needs room for its longest item in each environment.

    Args:
        steps: A `Transition` whose leaves have a leading axis `[N]`, episode after episode, with the last step of each
            flagged.
        num_envs: The `num_envs` of the buffer. Each environment needs room for the whole episodes that it gets.
        compact: The `compact` of the buffer. With it, an `obs` that is not the previous `next_obs` takes the room of
            one more step.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> from jaxreplay.datasets import capacity_for
        >>> obs = np.array([1, 2, 3, 11, 12])
        >>> steps = jxr.Transition(obs, obs, obs, obs + 1, terminated=obs == 3, truncated=obs == 12)
        >>> capacity_for(steps), capacity_for(steps, compact=True), capacity_for(steps, num_envs=2)
        (5, 7, 6)
    """
    check_choice("compact", compact, (True, False))
    return _deal(check_steps(steps), math.prod(env_shape(num_envs)), compact)[1]


def fill(
    buffer: Buffer, steps: Transition, *, priorities: ArrayLike | None = None, progress: bool = False
) -> BufferState[Transition]:
    """Makes a new state that holds all of these steps, on JAX's default device.

    Whole episodes are shared among the environments, so collection can go on in the same state. The steps go in a chunk
    at a time, so the device holds little more than the state. Unless JAX has 64-bit types on, it stores float64 as
    float32 and int64 as int32.

    Args:
        buffer: A `TransitionBuffer`, `SequenceBuffer` or `EpisodeBuffer`, or an `ItemBuffer`, which takes each step as
            an entry.
        steps: A `Transition` whose leaves have a leading axis `[N]`, episode after episode, with the last step of each
            flagged.
        priorities: The priorities `[N]` of the items that start at each step, as for `add`.
        progress: Whether to show a progress bar, which needs the `progress` extra.

    Returns:
        A state with the shapes that `buffer.init` gives for one of these steps.

    Raises:
        ValueError: If a step would be evicted, naming the capacity that would do, or if an episode is longer than
            `max_length`. Nothing is allocated by then.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> from jaxreplay.datasets import fill
        >>> obs = np.array([1, 2, 3, 11, 12])
        >>> steps = jxr.Transition(obs, obs, obs, obs + 1, terminated=obs == 3, truncated=obs == 12)
        >>> buffer = jxr.TransitionBuffer(6, num_envs=2)
        >>> buffer.history(fill(buffer, steps)).data.obs.T.tolist()
        [[1, 2, 3], [11, 12, 0]]
    """
    if not isinstance(buffer, ItemBuffer | StreamBuffer):
        raise TypeError(f"buffer: expected an ItemBuffer or a stream buffer, got {type(buffer).__name__}.")
    steps = check_steps(steps)
    shape = steps.terminated.shape
    given = None if priorities is None else np.asarray(validate_array("priorities", priorities, shape, np.float32))
    for name, leaf in named_leaves("steps", steps):
        if np.issubdtype(leaf.dtype, np.integer):
            check_range(name, leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
    envs = math.prod(env_shape(getattr(buffer, "num_envs", None)))
    deal, needed = _deal(steps, envs, getattr(buffer, "compact", False))
    _check_room(buffer, steps, envs, needed)

    def read(index: HostArray) -> tuple[PyTree, HostArray | None]:
        stop = index[0, 0] + len(index)
        # One environment's steps are consecutive, so a slice reads them without a copy.
        rows = np.s_[index[0, 0] : stop, None] if envs == 1 and stop <= len(deal.steps) else index
        return jax.tree.map(lambda leaf: leaf[rows], steps), None if given is None else given[rows]

    state = buffer.init(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), steps))
    if not progress:
        return extend_in_chunks(state, deal, read)
    with require("tqdm.auto", extra="progress").tqdm(total=len(deal.steps), unit="step", unit_scale=True) as bar:
        return extend_in_chunks(state, deal, read, bar.update)


def steps_of(buffer: StreamBuffer | Sharded, state: BufferState) -> Transition:
    """Copies every stored step out of a buffer, one environment after another and oldest first.

    Unfinished episodes end truncated, and so do those that were split at `max_length`. An episode whose start was
    evicted begins at its oldest stored step.

    Args:
        buffer: A `TransitionBuffer`, `SequenceBuffer` or `EpisodeBuffer`, or a `Sharded` of one.
        state: A concrete state of it. A batch of states gives the steps of one after those of another. If it spans
            several processes, all of them make this call, and each gets every step.

    Returns:
        A `Transition` of NumPy arrays with a leading axis `[N]`, for `N` stored steps. Observations are single frames.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> from jaxreplay.datasets import steps_of
        >>> buffer, obs = jxr.TransitionBuffer(8, num_envs=2), np.array([[1, 11], [2, 12]])
        >>> state = buffer.init(jxr.Transition(0, 0, 0.0, 0, terminated=False, truncated=None))
        >>> state = buffer.extend(state, jxr.Transition(obs, obs, obs, obs + 1, terminated=obs == 2, truncated=None))
        >>> steps = steps_of(buffer, state)
        >>> steps.obs.tolist(), steps.truncated.tolist()
        ([1, 2, 11, 12], [False, False, False, True])
    """
    if not isinstance(kind := whole(buffer), StreamBuffer):
        raise TypeError(
            f"buffer: expected a stream buffer, got {type(kind).__name__}, which has no episodes of Transitions. "
            "Use its get_all."
        )
    stored, spec = StoredSteps(buffer, state), state.store.spec()
    for name, leaf in named_leaves("state", spec):
        if is_key(leaf.dtype):
            raise TypeError(f"{name}: NumPy cannot hold typed PRNG keys. Store jax.random.key_data(key) instead.")
    steps: Transition = jax.tree.map(lambda leaf: np.empty((len(stored.rank), *leaf.shape), leaf.dtype), spec)
    for start in range(0, len(stored.rank), size := chunk_steps(state)):
        span = slice(start, start + size)
        chunk = stored.read(stored.stream[span], stored.rank[span])
        for column, rows in zip(jax.tree.leaves(steps), jax.tree.leaves(chunk), strict=True):
            column[span] = rows
    return steps.replace(truncated=steps.truncated | stored.is_cut_off)


def _deal(steps: Transition, envs: int, compact: bool) -> tuple[Deal, int]:
    """The steps of each environment, and the capacity that they need."""
    episodes = Episodes.ending_at(steps.terminated | steps.truncated)
    sizes = episodes.lengths + np.add.reduceat(_fresh(steps, envs), episodes.first) if compact else episodes.lengths
    stream = to_the_emptiest(sizes, largest_first(sizes), envs)
    return Deal.of(episodes, stream, envs), envs * int(totals(stream, sizes, envs).max(initial=1 + compact))


def _fresh(steps: Transition, envs: int) -> HostArray:
    """The steps whose `obs` may need room of its own in a compact buffer.

    That is so if any bit of it differs from the `next_obs` of the row before. With several environments it is also so
    at each episode's start, since the episode before may go to another environment.
    """
    fresh: HostArray = np.roll(steps.terminated | steps.truncated, 1) & (envs > 1)
    fresh[:1] = True
    for obs, next_obs in zip(jax.tree.leaves(steps.obs), jax.tree.leaves(steps.next_obs), strict=True):
        dtype, size = jax.dtypes.canonicalize_dtype(obs.dtype), max(_COMPARED_BYTES // max(obs[:1].nbytes, 1), 1)
        for start in range(1, len(obs), size):
            span = obs[start : start + size], next_obs[:-1][start - 1 : start - 1 + size]
            ours, theirs = (np.ascontiguousarray(x, dtype).reshape(len(x), x[0].size).view(np.uint8) for x in span)
            fresh[start : start + size] |= (ours != theirs).any(1)
    return fresh


def _check_room(buffer: Buffer, steps: Transition, envs: int, needed: int) -> None:
    if -(-buffer.capacity // envs) * envs < needed:
        raise ValueError(
            f"capacity: {buffer.capacity} could evict some of these {len(steps.terminated)} steps, which need {needed} "
            "with this num_envs and compact. Raise capacity to that; capacity_for gives it beforehand."
        )
    first, lengths = Episodes.ending_at(steps.terminated | steps.truncated)
    if buffer._rule.splits and lengths.max(initial=0) > buffer._rule.length:
        raise ValueError(
            f"max_length: the episode from row {first[lengths.argmax()]} has {lengths.max()} steps, more than "
            f"{buffer._rule.length}. Raise max_length to that, or use a SequenceBuffer."
        )
