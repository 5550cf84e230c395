"""A buffer's state from the arrays of format 1, by turning them into the records and columns of format 2.

Format 1 holds each table as it lay in memory: one environment's ring after another, and then one row of zeros. It
says how each step ends, where format 2 gives each step's position in its episode.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.loops import over_batch
from jaxreplay.base.numerics import steps_since_end
from jaxreplay.base.settings import compiled
from jaxreplay.base.types import PyTree
from jaxreplay.checkpoint.state_as_arrays import Builder, arrays_of_columns, read_span
from jaxreplay.states.buffer_states import State
from jaxreplay.storage.bits import to_bits
from jaxreplay.storage.layout import Layout

Arrays = dict[str, jax.Array]

_SPLIT, _TRUNCATED, _TERMINATED, _BOTH = 1, 2, 3, 4
_LAYOUT = Layout(lanes=1)


def migrate(like: State, arrays: Arrays) -> State:
    """The state that format 1 holds under these names. It empties `arrays`, so that their memory can be freed."""
    axes, settings = len(like.batch_shape), dict(like.settings)
    limit, stride = settings.get("max_length"), settings.get("stride", 1)
    small = {name: arrays.pop(name) for name in arrays.keys() - arrays_of_columns(like).keys()}
    builder = Builder(like, _records(small, axes=axes, limit=limit, stride=limit or stride))
    for name in list(arrays):
        bits = arrays.pop(name)
        bits = bits if isinstance(bits, np.ndarray) else to_bits(bits)
        if bits.ndim > axes + 2:  # keys were kept as keys, whose words are on one more axis
            bits = bits.reshape(*bits.shape[:-2], bits.shape[-2] * bits.shape[-1])
        _hand_over(builder, name, bits, axes)
    return builder.finish()


def _hand_over(builder: Builder, name: str, array: PyTree, axes: int) -> None:
    """Gives the builder a whole column. It is copied, in sixteen spans, only if its layout has changed since."""
    view = builder.view(name)
    if view.table.layout == _LAYOUT:
        builder.adopt(name, array)
        return
    old, rows = view.replace(table=view.table.replace(columns=array, layout=_LAYOUT)), view.ring.rows
    for start in range(0, rows, span := -(-rows // 16)):
        builder.write(name, start, read_span(old, start, min(span, rows - start), axes))


@compiled
def _records(old: Arrays, *, axes: int, limit: int | None, stride: int) -> Arrays:
    def convert(old: Arrays) -> Arrays:
        if ".written" in old:
            return old | {".written": _in_order(old[".written"][:-1], jnp.zeros_like(old[".count"]))}
        return old | _steps(old, limit) | _frames(old) | _items(old, stride)

    records: Arrays = over_batch(convert, axes)(old)
    return records


def _steps(old: Arrays, limit: int | None) -> Arrays:
    """The flags and positions. Positions count from the oldest row, which suffices as no read looks further back."""
    if ".ending" not in old:
        return {}
    ending = _in_order(old[".ending"][:-1], old[".steps.head"])
    ends, start = ending >= _TRUNCATED, jnp.zeros_like(old[".steps.head"])
    if limit is None:
        # Once a row has been overwritten, the oldest is not known to start an episode, and `convert` must not say so.
        start += (old[".steps.lap"] > (old[".steps.head"] == 0).astype(jnp.uint32)).astype(jnp.int32)
    else:
        # An episode whose start is gone must still be split where it was.
        first_mark = jnp.argmax(ending >= _SPLIT, 0).astype(jnp.int32)
        is_split = jnp.take_along_axis(ending, first_mark[None], 0)[0] == _SPLIT
        start = jnp.where(is_split, (limit - 1 - first_mark) % limit, 0)
    positions, following = steps_since_end(start, jnp.ones_like(ends), ends)
    return {
        ".steps.position": positions,
        ".steps.terminated": ending >= _TERMINATED,
        ".steps.truncated": (ending == _TRUNCATED) | (ending == _BOTH),
        ".position": following,
    }


def _frames(old: Arrays) -> Arrays:
    if ".frames.head" not in old:
        return {}
    steps, frames = old[".steps.head"], old[".frames.head"]
    slot = jnp.maximum(_in_order(old[".frames.of_step"][:-1, 1], steps) - 1, 0)
    first_step = _in_order(old[".frames.first_step"][:-1], frames)
    return {
        ".frames.of_step": (slot - frames[None]) % len(first_step),
        ".frames.first_step": (first_step - steps[None]) % len(slot),
    }


def _items(old: Arrays, stride: int) -> Arrays:
    new, steps = {".phase": old[".position"] % stride}, old[".steps.head"]
    head = old.get(".items.head", steps - old[".pending"])
    if ".items.start" in old:
        rows = (len(old[".ending"]) - 1) // len(steps)
        new[".items.start"] = (_in_order(old[".items.start"][:-1], head) - steps[None]) % rows
    return new | {name: _in_order(old[name], head) for name in (".priorities", ".masses") if name in old}


def _in_order(by_slot: jax.Array, head: jax.Array) -> jax.Array:
    """Turns `[E * rows]`, where each environment will next write row `head`, into `[rows, E]` with the newest last."""
    rings = by_slot.reshape(len(head), -1).T
    row = (jnp.arange(len(rings), dtype=jnp.int32)[:, None] + head[None]) % len(rings)
    return jnp.take_along_axis(rings, row, 0)
