"""The state of the buffers that sample, and how any buffer's state is checked and printed."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay.node import Node, describe, static
from jaxreplay.settings import is_concrete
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
    def batch_shape(self) -> Shape:
        """The leading axes that `vmap` added."""
        return tuple(self.items.pending.shape[:-1])

    def __repr__(self) -> str:
        return describe_state(self, lambda: self.offered.count, lambda: self.store.spec())


def describe_state(state: Any, counts: Callable[[], jax.Array], spec: Callable[[], PyTree]) -> str:
    """A state's buffer, size, bytes and stored leaves. `counts` gives the items of each environment."""
    name, (setting, room) = state.settings[0][1], state.settings[1]
    if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(state)):
        return f"{type(state).__name__}({name}, placeholders)"
    # A process cannot read the counts on another's devices.
    readable = is_concrete(state) and all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(state))
    known = readable and is_concrete(count := counts())
    size = np.sum(np.asarray(count), -1).tolist() if known else "?"
    return describe(state, name, f"size={size}", f"{setting}={room}", shown=spec())


def check_state(state: Any, kind: type[Any], settings: FixedSettings) -> None:
    """Requires one state of this kind, made by a buffer with these settings."""
    if not isinstance(state, kind):
        raise TypeError(f"state: expected the {kind.__name__} that init returned, got {type(state).__name__}.")
    for (name, ours), (_, theirs) in zip(settings, state.settings, strict=False):
        if ours != theirs:
            raise ValueError(
                f"{name}: the state was made with {name}={theirs!r}, but this buffer has {name}={ours!r}. "
                "Use the state with the buffer that made it, or init a new one."
            )
    if state.batch_shape:
        raise ValueError(f"state: expected one state, got a batch of shape {state.batch_shape}. Use jax.vmap.")
