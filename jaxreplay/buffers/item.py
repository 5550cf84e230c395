"""A buffer of anything."""

import dataclasses
from typing import TYPE_CHECKING, overload

import jax

from jaxreplay.base.settings import Scalar, Static, check_size, compiled
from jaxreplay.base.types import ArrayLike, AxisName, Count, Data, DictKey, Example, Leaf, PyTree
from jaxreplay.base.validation import entry_spec
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.choices import Chosen
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.items.rule import Rule
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.entries import Entries
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.ring import check_slots
from jaxreplay.writing import updates
from jaxreplay.writing.write import Write


@dataclasses.dataclass(frozen=True)
class ItemBuffer(Buffer[Batch]):
    """Holds the newest `capacity` entries of any pytree, with no notion of environments or time.

    It has all the methods of [`Buffer`][jaxreplay.Buffer]. Here `add` and `extend` are the same: each takes one entry,
    or many along any leading axes, and stores those whose `mask` is true, in row-major order.

    Attributes:
        capacity: How many entries it holds.
        sampler: How entries are drawn, which is `Uniform()` or `Prioritized(...)`.
        min_size: How many entries `sample` needs.

    Examples:
        >>> import jax.numpy as jnp, jaxreplay as jxr
        >>> buffer = jxr.ItemBuffer(3)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": jnp.arange(8)})
        >>> buffer.get_all(state).data["x"].tolist()
        [5, 6, 7]
    """

    capacity: int
    _: dataclasses.KW_ONLY
    sampler: Sampler = Uniform()
    min_size: Count = 1

    _overwrite_takes = ("data",)

    def __post_init__(self) -> None:
        self._drop_numpy_scalars()
        check_size("capacity", self.capacity)
        check_slots("capacity", self.capacity)
        self._check_sampling(self.capacity)

    @overload
    def init(self, example: Leaf) -> BufferState[jax.Array]: ...
    @overload
    def init(self, example: dict[DictKey, PyTree]) -> BufferState[dict[DictKey, PyTree]]: ...
    @overload
    def init(self, example: Example) -> BufferState[Example]: ...
    def init(self, example: PyTree) -> BufferState:
        """Makes an empty state, with room for `capacity` entries like `example`.

        Args:
            example: One entry, which is any pytree of arrays without batch axes. Only the shapes and dtypes are used,
                so its leaves may be `jax.ShapeDtypeStruct`s.
        """
        return self._init(spec=Static.of(entry_spec(example)), layout=for_platform())

    def overwrite(
        self, state: BufferState[Data], ids: ArrayLike, data: PyTree, *, mask: ArrayLike | None = None
    ) -> BufferState[Data]:
        """Replaces the entries that `ids` name, and returns the new state. Their ids and priorities stay as they are.

        An id whose entry has been evicted changes nothing. If several rows name one entry, the last wins whole.

        Args:
            state: The buffer's state.
            ids: The `ids` of a batch, of any shape `[*B]`.
            data: A pytree like the example, whose leaves start with the axes `[*B]`. Any subtree that is None, and
                any key that a dict lacks, stays as it is.
            mask: Bools `[*B]`, false for the rows to leave alone.

        Examples:
            >>> import jaxreplay as jxr
            >>> buffer = jxr.ItemBuffer(2)
            >>> state = buffer.add(buffer.init({"x": 0, "value": 0.0}), {"x": 7, "value": 0.0})
            >>> ids = buffer.newest(state, 1).ids[0]
            >>> entry = buffer.get(buffer.overwrite(state, ids, {"value": 0.5}), ids).data
            >>> int(entry["x"]), float(entry["value"])
            (7, 0.5)
        """
        self._check(state)
        return self._prepare_overwrite(state, ids, mask, data=data).apply(state)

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

    def _prepare_overwrite(self, state: BufferState, ids: ArrayLike, mask: ArrayLike | None, *, data: PyTree) -> Write:
        return updates.overwrite_entries(state, ids, data, mask)

    @property
    def _rule(self) -> Rule:
        return Rule(1, 1, "cross")

    def _read(self, state: BufferState, chosen: Chosen) -> Batch:
        return chosen.batch.replace(data=state.store.read(chosen.start))

    @compiled
    def _init(self, *, spec: Static, layout: Layout) -> BufferState:
        return self._state_around(Entries.empty(self.capacity, spec.tree(), layout), layout)
