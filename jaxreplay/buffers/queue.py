"""A queue of anything, whose entries are taken once each."""

import dataclasses
from typing import overload

import jax
import jax.numpy as jnp

from jaxreplay.base.ordering import read_first
from jaxreplay.base.settings import Static, check_choice, check_size, compiled, is_concrete
from jaxreplay.base.types import ArrayLike, Data, DictKey, Example, Leaf, PyTree
from jaxreplay.base.validation import entry_spec
from jaxreplay.buffers.any_buffer import AnyBuffer
from jaxreplay.buffers.batch import Batch, NotEnoughData
from jaxreplay.buffers.choices import assemble
from jaxreplay.samplers.uniform import ALIKE
from jaxreplay.states.buffer_states import QueueState
from jaxreplay.storage.entries import Entries
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.ring import Place, check_slots
from jaxreplay.writing import queues
from jaxreplay.writing.write import Write


@dataclasses.dataclass(frozen=True)
class Queue(AnyBuffer):
    """Holds entries of any pytree, first in and first out, as between IMPALA's actors and its learner.

    It never overwrites. Adding more than there is `room` for raises `ValueError` and adds nothing, if the state and the
    mask are concrete. If either is traced, the first that fit go in, and the rest are counted in `dropped`.

    Attributes:
        capacity: How many entries it holds.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> queue = jxr.Queue(4)
        >>> state = queue.add(queue.init(0), np.array([7, 8, 9]))
        >>> state, batch = queue.take(state, 2)
        >>> batch.data.tolist(), int(queue.size(state)), int(queue.room(state))
        ([7, 8], 1, 3)
    """

    capacity: int

    _state_type = QueueState

    def __post_init__(self) -> None:
        self._drop_numpy_scalars()
        check_size("capacity", self.capacity)
        check_slots("capacity", self.capacity)

    @overload
    def init(self, example: Leaf) -> QueueState[jax.Array]: ...
    @overload
    def init(self, example: dict[DictKey, PyTree]) -> QueueState[dict[DictKey, PyTree]]: ...
    @overload
    def init(self, example: Example) -> QueueState[Example]: ...
    def init(self, example: PyTree) -> QueueState:
        """Makes an empty state, with room for `capacity` entries like `example`.

        Args:
            example: One entry, which is any pytree of arrays without batch axes. Only the shapes and dtypes are used,
                so its leaves may be `jax.ShapeDtypeStruct`s.
        """
        return self._init(spec=Static.of(entry_spec(example)), layout=for_platform())

    def add(self, state: QueueState[Data], data: PyTree, *, mask: ArrayLike | None = None) -> QueueState[Data]:
        """Appends one entry or many, and returns the new state.

        Args:
            state: The queue's state.
            data: A pytree like the example, whose leaves may start with any axes `[*B]`. These are taken in row-major
                order.
            mask: Bools `[*B]`, false for the entries to leave out.
        """
        self._check(state)
        return self._prepare_add(state, data, mask, None, many=False).apply(state)

    def extend(self, state: QueueState[Data], data: PyTree, *, mask: ArrayLike | None = None) -> QueueState[Data]:
        """Does the same as `add`, with the same shapes."""
        return self.add(state, data, mask=mask)

    def take(self, state: QueueState[Data], n: int, *, partial: bool = False) -> tuple[QueueState[Data], Batch[Data]]:
        """Removes the oldest `n` entries.

        Args:
            state: The queue's state.
            n: How many to take. It fixes shapes, so under `jit` it must be static.
            partial: If true, it takes as many as there are, up to `n`, and the rows after those are not `valid`. If
                false, it takes all `n` or none, so `n` can be at most the capacity.

        Returns:
            The new state, and a `Batch` whose leaves start with the axis `[n]`. The oldest entry comes first, and each
                has weight 1.

        Raises:
            NotEnoughData: If a concrete state holds fewer and `partial` is false. Under a trace none is taken, and no
                row is `valid`.
        """
        self._check(state)
        self._check_take(state, n, partial)
        return take_oldest(state, n=int(n), partial=bool(partial))

    def size(self, state: QueueState) -> jax.Array:
        """Returns how many entries the queue holds, as an int32 scalar."""
        self._check(state)
        return state.count_items()

    def room(self, state: QueueState) -> jax.Array:
        """Returns how many more entries would fit, as an int32 scalar."""
        return self.capacity - self.size(state)

    def dropped(self, state: QueueState) -> jax.Array:
        """Returns how many entries were left out under a trace since `init` or `clear`, as an int32 scalar."""
        self._check(state)
        return jnp.copy(state.dropped)

    def clear(self, state: QueueState[Data]) -> QueueState[Data]:
        """Returns the state emptied, without rewriting the stored data."""
        self._check(state)
        return self._prepare_clear().apply(state)

    def _prepare_add(
        self, state: QueueState, data: PyTree, mask: ArrayLike | None, priorities: ArrayLike | None, *, many: bool
    ) -> Write:
        self._refuse_priorities(priorities)
        return queues.add(state, data, mask)

    def _prepare_clear(self) -> Write:
        return queues.clear()

    def _init(self, *, spec: Static, layout: Layout) -> QueueState:
        store = Entries.empty(self.capacity, spec.tree(), layout)
        return QueueState(store, self._fixed_settings, jnp.zeros((), jnp.int32))

    def _check_take(self, state: QueueState, n: int, partial: bool) -> None:
        check_size("n", n)
        check_choice("partial", partial, (True, False))
        if partial:
            return
        if n > self.capacity:
            raise ValueError(f"n: expected at most the capacity, {self.capacity}, got {n}. It could never be taken.")
        if is_concrete(state) and is_concrete(size := state.count_items()) and int(size) < n:
            raise NotEnoughData(f"The queue holds {size} entries and take needs {n}. Add more, or ask size first.")


@compiled
def take_oldest(state: QueueState, *, n: int, partial: bool) -> tuple[QueueState, Batch]:
    ring, rank = state.store.ring, jnp.arange(n, dtype=jnp.int32)
    taken = jnp.minimum(ring.count, n) if partial else jnp.where(ring.count >= n, jnp.int32(n), 0)
    place = Place(ring.shift(ring.oldest, jnp.minimum(rank, ring.rows)), jnp.zeros_like(rank[:1]), rank < taken)

    # An add often follows, and overwrites these very rows. That add needs the count, so making the count wait for
    # the read tells XLA their order, and it need not copy the table.
    data, count = read_first(lambda _: state.store.table.read(place), ring.count, state)
    store = state.store.replace(ring=ring.replace(count=count - taken))
    return state.replace(store=store), assemble(ring, ALIKE.chances(ring, place), 1.0).replace(data=data)
