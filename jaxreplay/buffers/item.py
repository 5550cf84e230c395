"""A buffer of anything."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.state import BufferState
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.storage.entries import Entries
from jaxreplay.storage.items import Rule
from jaxreplay.storage.ring import Place
from jaxreplay.validation import PyTree, Shape, leading_shape, validate


@dataclasses.dataclass(frozen=True)
class ItemBuffer(Buffer[Batch]):
    """The newest `capacity` entries of any pytree, with no notion of environments or time.

    `add` and `extend` both take one entry or any leading axes, in row-major order, and store those
    whose `mask` is true.

    Attributes:
        capacity: How many entries it holds.
        sampler: `Uniform()` or `Prioritized(...)`.
        min_size: How many entries `sample` needs.

    Examples:
        >>> buffer = ItemBuffer(3)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": jnp.arange(8)})
        >>> buffer.get_all(state).data["x"].tolist()
        [5, 6, 7]
    """

    capacity: int
    _: dataclasses.KW_ONLY
    sampler: Sampler = Uniform()
    min_size: int | jax.Array = 1

    def __post_init__(self) -> None:
        self._drop_numpy_scalars()
        self._check_settings()
        self._check_min_size()

    @property
    def _rule(self) -> Rule:
        return Rule(1, 1, "cross")

    def _empty_store(self, spec: PyTree) -> Entries:
        if not jax.tree.leaves(spec):
            raise ValueError(f"example: expected a pytree with at least one array, got {spec!r}.")
        return Entries.empty(self._rows, spec)

    def _accept_data(self, spec: PyTree, data: PyTree, many: bool) -> tuple[PyTree, Shape]:
        leading = leading_shape("data", data, spec)
        return validate("data", data, spec, leading), leading

    def _store(self, state: BufferState, data: PyTree, mask: jax.Array) -> tuple[BufferState, jax.Array]:
        return state.replace(store=state.store.write(data, mask)), jnp.zeros_like(mask)

    def _complete(self, state: BufferState, first_step: Place, batch: Batch) -> Batch:
        return batch.replace(data=state.store.read(first_step))
