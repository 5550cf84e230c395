"""`convert`: the steps of one buffer's state, added to a new state of another."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.settings import Static, check_size, compiled
from jaxreplay.base.spread import no_current_mesh, readable
from jaxreplay.base.types import Data, HostArray, PyTree, Shape
from jaxreplay.base.warn import warn
from jaxreplay.buffers.ordered import OrderedBuffer
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.buffers.trajectory import TrajectoryBuffer
from jaxreplay.items.rule import Rule
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.sharded.buffer import Sharded, whole
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.states.sharded_states import ShardedState
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.transfer.chunked_writes import by_state, extend_in_chunks
from jaxreplay.transfer.dealing import Deal, Episodes, largest_first, to_the_emptiest, totals
from jaxreplay.transfer.stored_steps import StoredSteps, default_device


def convert(
    state: BufferState[Data], source: Buffer | Sharded, target: Buffer | Sharded, *, num_shards: int | None = None
) -> BufferState[Data]:
    """Moves the steps that `state` holds into a new state for `target`, so that a run goes on with other settings.

    What a step reads back as never changes, its frame stack included. With less room, the newest steps stay. A priority
    stays with the step at which its item starts, and ids do not carry over.

    With the same `num_envs` and number of states, each environment keeps its own steps and unfinished episodes go on.
    Otherwise those end truncated, and whole episodes are shared evenly among the environments. A
    `TrajectoryBuffer` with `boundary="cross"` could not show where they were joined, so there each environment keeps
    its own steps, and further ones start empty.

    Call it outside `jit`. `state` stays as it is, and beside the two states only a small chunk of data exists at a
    time.

    The new state is built on the device of `state`, so a store in the host's memory never passes through an
    accelerator. If `state` lies on several devices, it is built on the first of them. If you have set
    `jax.default_device`, it is built there instead. For a `Sharded`, each device builds only its own part. If either
    state spans several processes, all of them make this call.

    Args:
        state: A state of `source`. It may be a batch of states along leading axes, as from `vmap`, which are merged.
        source: The buffer that made it.
        target: The buffer to go on with. A buffer of `Transition`s converts to any other with the same `frame_stack`,
            and an `ItemBuffer` or a `TrajectoryBuffer` to another of its kind. Either may be inside a `Sharded`.
        num_shards: If given, the steps are shared among this many states, for your own `shard_map`.

    Returns:
        A state with the shapes that `target.init` gives. With `num_shards`, every leaf has a leading axis
            `[num_shards]` as well.

    Raises:
        ValueError: If an episode is longer than the `max_length` of `target`, and `source` had not split it; or if
            `target` is a `TrajectoryBuffer` with `boundary="cross"` and fewer environments.

    Warns:
        UserWarning: If steps are left out though the capacity would hold them all. With more environments, an episode
            may be too long for one. With fewer, there may be no place where the frame stacks of an episode whose start
            was evicted stay true.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxreplay as jxr
        >>> small, large = jxr.TransitionBuffer(4), jxr.TransitionBuffer(100, n_step=2, gamma=0.5)
        >>> obs = jnp.arange(1, 7)
        >>> steps = jxr.Transition(obs, obs, obs, obs + 1, terminated=obs == 4, truncated=None)
        >>> state = small.extend(small.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
        >>> large.newest(jxr.convert(state, small, large), 3).data.reward.tolist()
        [5.0, 4.0, 8.0]
    """
    _check_pair(whole(source), whole(target))
    if num_shards is not None:
        check_size("num_shards", num_shards)
        if isinstance(target, Sharded):
            raise ValueError("num_shards: the target is a Sharded, whose mesh says how many there are. Leave it out.")
    with no_current_mesh() if isinstance(source, Sharded) or isinstance(target, Sharded) else contextlib.nullcontext():
        stored = StoredSteps(source, state)
        device = default_device() if jax.config.jax_default_device else stored.device  # type: ignore[attr-defined]
        with jax.default_device(device):
            new = _converted(stored, whole(source), target, () if num_shards is None else (int(num_shards),))
    # Unless it is committed, the next jitted call would move it to the default device. Shards stay free to be spread.
    is_pinned = any(leaf.committed and len(leaf.sharding.device_set) == 1 for leaf in jax.tree.leaves(stored.state))
    if is_pinned and not new.batch_shape and device != default_device():
        new = jax.device_put(new, device)
    return new


def _converted(stored: StoredSteps, source: Buffer, into: Buffer | Sharded, shape: Shape) -> BufferState:
    """A batch of new states of this shape on JAX's default device, or the state of a `Sharded`."""
    state, target = stored.state, whole(into)
    largest = np.max(jax.device_get(readable(state.sampler.default_priority())))
    layout = into._layout if isinstance(into, Sharded) else for_platform()
    new = _empty(into, largest, spec=Static.of(state.store.spec()), layout=layout, shape=shape)
    if getattr(target.sampler, "max_over", None) == "buffer":  # or else the order of the steps would decide
        stored.priorities[np.isnan(stored.priorities)] = largest
    streams, ring = math.prod(new.batch_shape) * new.store.ring.num_envs, new.store.ring
    if not isinstance(target, OrderedBuffer):
        # A `Sharded` is one buffer, so entries that one device has no room for go to the others.
        overflows = isinstance(into, Sharded) and stored.counts.max() > ring.capacity
        deal = _kept(stored, streams) if streams == len(stored.counts) and not overflows else _in_turn(stored, streams)
        return extend_in_chunks(
            new,
            deal.newest(ring.capacity),
            lambda i: (stored.read(stored.stream[i], stored.rank[i]), stored.priorities[i]),
        )

    goes_on = streams == len(stored.counts) and _envs_of(new) == _envs_of(state)
    terminated, truncated = stored.terminated, stored.truncated
    episodes = Episodes.ending_at(terminated | truncated | stored.is_newest)
    truncated = truncated if goes_on else truncated | (stored.is_newest & ~terminated)
    positions = _positions(stored, episodes, source._rule)
    _refuse_new_splits(positions, source._rule, target._rule)
    if isinstance(target, TrajectoryBuffer):
        _check_ends(stored, source._rule, target._rule, streams, ring.capacity)
    stay = streams == len(stored.counts) or (isinstance(target, TrajectoryBuffer) and target._rule.crosses)
    deal = (_kept(stored, streams) if stay else _dealt(stored, episodes, positions, new, streams)).newest(ring.capacity)
    row_of = state.timeline.row_of

    def read(index: HostArray) -> tuple[PyTree, HostArray]:
        steps = stored.read(stored.stream[index], stored.rank[index])
        return row_of(steps, terminated[index], truncated[index]), stored.priorities[index]

    return extend_in_chunks(_resumed(new, stored, positions, deal, goes_on), deal, read)


def _envs_of(state: BufferState) -> int:
    return state.store.ring.num_envs * (state.shards or 1)


def _check_pair(source: Buffer, target: Buffer) -> None:
    for name, buffer in (("source", source), ("target", target)):
        if not isinstance(buffer, Buffer):
            raise TypeError(
                f"{name}: expected an ItemBuffer or a stream buffer, or a TrajectoryBuffer, got "
                f"{type(buffer).__name__}. Call convert(state, source, target)."
            )
    if any(isinstance(source, kind) != isinstance(target, kind) for kind in (StreamBuffer, TrajectoryBuffer)):
        raise TypeError(
            f"target: a state of {type(source).__name__} does not convert to {type(target).__name__}. Their data "
            "differs, so an ItemBuffer converts only to another, as does a TrajectoryBuffer, and a stream buffer to a "
            "stream buffer."
        )
    if (old := getattr(source, "frame_stack", 1)) != (new := getattr(target, "frame_stack", 1)):
        raise ValueError(
            f"frame_stack: the source has {old} and the target {new}, which would change what steps read back as. "
            "To stack them anew, use datasets.fill(target, datasets.steps_of(source, state))."
        )


def _check_ends(stored: StoredSteps, source: Rule, target: Rule, streams: int, room: int) -> None:
    """A `TrajectoryBuffer` cannot write an end into the user's data, and knows only of those that `done` marked."""
    if source.crosses and not target.crosses and len(stored.rank) and not stored.truncated.any():
        warn(
            "convert takes each environment's steps for one episode, since none was added with done=True. With "
            f"boundary={target.boundary!r}, sequences will still run through any end that only the data shows."
        )
    if target.crosses and streams < len(stored.counts):
        raise ValueError(
            f"target: it has {streams} environments in all, and the source {len(stored.counts)}. With "
            "boundary='cross' a sequence would run from one's steps into another's, and nothing would show where. "
            "Keep as many environments, or give the target boundary='inside' or 'pad'."
        )
    excess = np.maximum(stored.counts - room, 0).sum()
    if target.crosses and streams > len(stored.counts) and len(stored.rank) <= room * streams and excess:
        warn(
            f"convert left out {excess} steps, since with boundary='cross' they stay in their environments and each "
            f"has room for {room}. The fullest has {stored.counts.max()}."
        )


def _kept(stored: StoredSteps, streams: int) -> Deal:
    """Each stream keeps its steps, and any further ones stay empty."""
    return Deal(np.arange(len(stored.rank)), np.pad(stored.counts, (0, streams - len(stored.counts))))


def _in_turn(stored: StoredSteps, streams: int) -> Deal:
    """Entries go to one stream after another, the oldest first."""
    order = np.argsort(stored.rank - stored.counts[stored.stream], kind="stable")
    return Deal.of(Episodes(order, np.ones_like(order)), np.arange(len(order)) % streams, streams)


def _positions(stored: StoredSteps, episodes: Episodes, rule: Rule) -> HostArray:
    """Each step's position in its episode, such that items start at the multiples of the stride.

    The stored positions will not do for the oldest episode of a stream. They stop growing in a very long episode, and
    in a state from format 1 they count from the oldest row. So that episode's are shifted to fit its first item.
    """
    first, lengths = episodes
    origin, start = stored.position[first].astype(np.int64), stored.first_start[stored.stream[first]]
    if not rule.crosses:
        is_oldest, is_open = stored.rank[first] == 0, ~(stored.terminated | stored.truncated)[first + lengths - 1]
        has_item = (start < lengths) | is_open
        origin += is_oldest * np.where(
            has_item, (-start - origin) % rule.stride, rule.splits & (origin % rule.stride == 0)
        )
    positions: HostArray = np.repeat(origin - first, lengths) + np.arange(len(stored.rank))
    return positions


def _refuse_new_splits(positions: HostArray, source: Rule, target: Rule) -> None:
    longest = positions.max(initial=0) + 1
    if target.splits and longest > target.length and not (source.splits and source.length <= target.length):
        raise ValueError(
            f"max_length: the state has an episode of {longest} steps or more, evicted ones included, and the target "
            f"takes {target.length}. Raise max_length, or convert to a SequenceBuffer."
        )


def _dealt(stored: StoredSteps, episodes: Episodes, positions: HostArray, new: BufferState, streams: int) -> Deal:
    """Whole episodes, evenly. One that has lost its start *leads* a stream, which can then resume in mid-episode."""
    headless = np.flatnonzero(positions[episodes.first] > 0)
    leads, others = np.split(headless[largest_first(episodes.lengths[headless])], [streams])
    episodes = _as_if_whole(episodes, others, positions, new)
    age = (stored.counts[stored.stream] - stored.rank)[episodes.first + episodes.lengths - 1]
    sizes = episodes.lengths + (new.store.room_per_step - 1)
    # Largest first packs best. If not all fit even so, newest first leaves out the oldest.
    room = new.store.ring.capacity
    for order in (largest_first(sizes), np.argsort(age, kind="stable")):
        stream = to_the_emptiest(sizes, order, streams, set(leads.tolist()))
        if totals(stream, sizes, streams).max() <= room:
            break
    if sizes.sum() <= room * streams and (excess := np.maximum(sizes - room, 0).sum()):
        warn(
            f"convert left out {excess} steps or more, since an episode stays in one environment and each has room "
            f"for {room}. The longest needs a capacity of {sizes.max() * _envs_of(new)}."
        )
    age[leads] = age.max(initial=0) + 1
    oldest_first = np.argsort(-age, kind="stable")
    return Deal.of(episodes.take(oldest_first), stream[oldest_first], streams)


def _as_if_whole(episodes: Episodes, headless: HostArray, positions: HostArray, new: BufferState) -> Episodes:
    """Episodes without their starts, cut so that they can follow another: to their first item, or to nothing."""
    cut, rule = np.zeros_like(episodes.lengths), new.items.rule
    if not new.store.ring.lookback:
        cut[headless] = 0 if rule.crosses else -positions[episodes.first[headless]] % rule.stride
    elif len(headless):
        cut[headless] = episodes.lengths[headless]
        warn(
            f"convert left out {cut.sum()} steps of {len(headless)} episodes whose starts were evicted, as their frame "
            "stacks would have changed. A target with as many environments as the source has keeps them."
        )
    cut = np.minimum(cut, episodes.lengths)
    return Episodes(episodes.first + cut, episodes.lengths - cut)


def _resumed(new: BufferState, stored: StoredSteps, positions: HostArray, deal: Deal, goes_on: bool) -> BufferState:
    """The empty state, with each stream where the source's stood before the first step that it is dealt."""
    stream, rank, position = np.zeros((3, len(deal.counts)), np.int32)
    if goes_on:
        stream[:], position[:] = np.arange(len(stream)), stored.next_position
    taking = deal.counts > 0
    first = deal.steps[deal.offsets[taking]]
    stream[taking], rank[taking], position[taking] = stored.stream[first], stored.rank[first], positions[first]
    # Across episodes, and in one of which nothing is held, only the source's items show where the next one starts.
    by_items = new.items.rule.crosses | (goes_on & ~taking & (stored.state.items.rule[1:] == new.items.rule[1:]))
    phase = np.where(by_items, rank - stored.first_start[stream], position) % new.items.rule.stride
    back = np.arange(-max(new.store.ring.lookback, 1), 1)[:, None]
    earlier = stored.read(*np.broadcast_arrays(stream, rank + back))
    resumed: BufferState = _resume(new, earlier, position[None], phase[None].astype(np.int32))
    return resumed


@compiled
def _empty(
    target: Buffer | Sharded, max_priority: jax.Array, *, spec: Static, layout: Layout, shape: Shape
) -> BufferState:
    if isinstance(target, Sharded):
        one = functools.partial(_empty, spec=spec, layout=layout, shape=())
        return ShardedState.of_each(target._spread, one, target._part, max_priority)
    state = target._init(spec=spec, layout=layout)
    if isinstance(state.sampler, Priorities) and state.sampler.maxima is None:
        state = state.replace(sampler=state.sampler.replace(max_priority=jnp.maximum(max_priority, 1)))
    batch: BufferState = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape + leaf.shape), state)
    return batch


@functools.partial(jax.jit, donate_argnums=0)
def _resume(state: BufferState, earlier: PyTree, position: HostArray, phase: HostArray) -> BufferState:
    def resume(state: BufferState, earlier: PyTree, position: jax.Array, phase: jax.Array) -> BufferState:
        earlier = earlier if state.env_shape else jax.tree.map(lambda leaf: leaf[:, None], earlier)
        store = state.timeline.resumed(earlier, position.ravel())
        return state.replace(store=store, items=state.items.replace(phase=phase.ravel()))

    resumed: BufferState = state.each(resume, *by_state(state, (earlier, position, phase)))
    return resumed
