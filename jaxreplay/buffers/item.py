"""A buffer of anything."""

import dataclasses
from typing import TYPE_CHECKING, overload

import jax

from jaxreplay.base.settings import Scalar, Static, check_size, compiled
from jaxreplay.base.types import ArrayLike, AxisName, Count, Data, Example, Key, Leaf, PyTree
from jaxreplay.base.validation import entry_spec
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.choices import Chosen
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.items.rule import Rule
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.states.kinds import BufferState
from jaxreplay.storage.entries import Entries
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.ring import check_slots
from jaxreplay.writing import updates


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
        >>> import jax.numpy as jnp
        >>> buffer = ItemBuffer(3)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": jnp.arange(8)})
        >>> buffer.get_all(state).data["x"].tolist()
        [5, 6, 7]
    """

    capacity: int
    _: dataclasses.KW_ONLY
    sampler: Sampler = Uniform()
    min_size: Count = 1

    def __post_init__(self) -> None:
        self._drop_numpy_scalars()
        check_size("capacity", self.capacity)
        check_slots("capacity", self.capacity)
        self._check_sampling(self.capacity)

    @overload
    def init(self, example: Leaf) -> BufferState[jax.Array]: ...
    @overload
    def init(self, example: dict[Key, PyTree]) -> BufferState[dict[Key, PyTree]]: ...
    @overload
    def init(self, example: Example) -> BufferState[Example]: ...
    def init(self, example: PyTree) -> BufferState:
        """An empty state for entries like `example`: one without batch axes, or its `ShapeDtypeStruct`s."""
        return self._init(spec=Static.of(entry_spec(example)), layout=for_platform())

    def overwrite(
        self, state: BufferState[Data], ids: ArrayLike, data: PyTree, *, mask: ArrayLike | None = None
    ) -> BufferState[Data]:
        """Replaces the entries that `ids` name, in place. Their ids and priorities stay as they are.

        An id whose entry has gone changes nothing. Where rows name one entry, the last wins whole.

        Args:
            state: The buffer's state.
            ids: Of any shape `[*B]`.
            data: Like the example, with leading axes `[*B]`. Any subtree that is None stays as it is.
            mask: `[*B]`, false for rows to leave alone.

        Examples:
            >>> buffer = ItemBuffer(2)
            >>> state = buffer.add(buffer.init({"x": 0, "value": 0.0}), {"x": 7, "value": 0.0})
            >>> ids = buffer.newest(state, 1).ids[0]
            >>> entry = buffer.get(buffer.overwrite(state, ids, {"x": None, "value": 0.5}), ids).data
            >>> int(entry["x"]), float(entry["value"])
            (7, 0.5)
        """
        self._check(state)
        return updates.overwrite_entries(state, ids, data, mask).apply(state)

    if TYPE_CHECKING:  # the inherited methods, whose batches hold what the state does

        def sample(
            self,
            state: BufferState[Data],
            key: jax.Array,
            batch_size: int | tuple[int, int],
            *,
            beta: Scalar | None = None,
            replace: bool = True,
            recent: Count | None = None,
            axis_name: AxisName = None,
        ) -> Batch[Data]: ...
        def get(self, state: BufferState[Data], ids: ArrayLike) -> Batch[Data]: ...
        def newest(self, state: BufferState[Data], n: int) -> Batch[Data]: ...
        def get_all(self, state: BufferState[Data]) -> Batch[Data]: ...

    @property
    def _rule(self) -> Rule:
        return Rule(1, 1, "cross")

    def _read(self, state: BufferState, chosen: Chosen) -> Batch:
        assert isinstance(state.store, Entries)
        return chosen.batch.replace(data=state.store.table.read(chosen.start))

    @compiled
    def _init(self, *, spec: Static, layout: Layout) -> BufferState:
        return self._state_around(Entries.empty(self.capacity, spec.tree(), layout), layout)
