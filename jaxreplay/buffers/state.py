"""The state of the buffers that sample, and how any buffer's state is checked and printed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.node import Node, check_made_with, check_state, describe, is_donated, static
from jaxreplay.settings import compiled, is_concrete
from jaxreplay.storage.items import Items
from jaxreplay.storage.ring import Ring
from jaxreplay.validation import PyTree, Shape

FixedSettings = tuple[tuple[str, Any], ...]  # the buffer's name, then each setting that is no leaf


class BufferState(Node):
    """What a buffer holds. Its fields are private: read it through the buffer's methods.

    It prints the number of items, its bytes and the shape and dtype of each leaf of one item.
    """

    store: Any  # Entries or Steps
    items: Items
    sampler: Any  # the sampler's own state
    splits: jax.Array | None  # [], how often an episode ran past its limit, if there is one
    settings: FixedSettings = static()  # those of the buffer that made it

    @property
    def offered(self) -> Ring:
        return self.items.ring(self.store.ring)

    @property
    def _batch_shape(self) -> Shape:
        """The leading axes that `vmap` added."""
        return tuple(self.items.pending.shape[:-1])

    @compiled
    def _size(self) -> jax.Array:
        return jnp.sum(self.offered.count, -1, jnp.int32)

    def _spec(self) -> PyTree:
        return self.store.spec()

    def __repr__(self) -> str:
        return describe_state(self)


def describe_state(state: Any) -> str:
    """A state's buffer, size, bytes and stored leaves."""
    name, (setting, room), leaves = state.settings[0][1], state.settings[1], jax.tree.leaves(state)
    if not all(hasattr(leaf, "dtype") for leaf in leaves):
        return f"{type(state).__name__}({name}, placeholders)"
    size = "size=?"
    # A process cannot read the counts on another's devices.
    readable = is_concrete(state) and all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves)
    if is_donated(state):
        size = "donated"
    elif readable and is_concrete(sizes := state._size()):
        size = "size=" + np.array2string(np.asarray(sizes), separator=", ", threshold=8).replace("\n", "")
    return describe(state, name, size, f"{setting}={room}", shown=state._spec())


def check_buffer_state(state: Any, kind: type, settings: FixedSettings) -> None:
    """Requires one state of this kind, made by a buffer with these settings."""
    check_state(state, kind)
    for (name, ours), (_, theirs) in zip(settings, state.settings, strict=False):
        check_made_with(name, theirs, ours)
    if state._batch_shape:
        raise ValueError(
            f"state: expected one state, got a batch of shape {state._batch_shape}. Use jax.vmap, "
            "or pick one with jax.tree.map(lambda leaf: leaf[0], state)."
        )
