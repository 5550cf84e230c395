"""A buffer that holds a fair sample of everything that it was given."""

import dataclasses
from typing import overload

import jax

from jaxreplay.base.long_counts import LongCount
from jaxreplay.base.ordering import computed_once
from jaxreplay.base.settings import Static, compiled
from jaxreplay.base.types import ArrayLike, Count, Data, DictKey, Example, Leaf, PyTree, Shape
from jaxreplay.base.validation import check_key, entry_spec
from jaxreplay.buffers.slot_buffer import SlotBuffer
from jaxreplay.samplers.base import Chances
from jaxreplay.samplers.uniform import ALIKE
from jaxreplay.states.slot_states import ReservoirState
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.ring import Place
from jaxreplay.storage.slots import Slots
from jaxreplay.storage.store import Noted
from jaxreplay.writing import replacements
from jaxreplay.writing.write import NOTHING, Write


@dataclasses.dataclass(frozen=True)
class Reservoir(SlotBuffer):
    """Holds a uniform sample of all the entries that it was ever given, as NFSP and continual learning need.

    After `n` entries, each is held with chance `min(1, capacity / n)`, and every set of them is equally likely. An
    entry is any pytree, and draws are uniform. An add takes time for its own entries, whatever the capacity.

    Attributes:
        capacity: How many entries it holds.
        min_size: How many entries `sample` needs.

    Examples:
        >>> import jax, numpy as np, jaxreplay as jxr
        >>> buffer = jxr.Reservoir(500)
        >>> state = buffer.add(buffer.init(0), np.arange(10_000), key=jax.random.key(0))
        >>> round(float(buffer.get_all(state).data.mean()), -3)
        5000.0
    """

    capacity: int
    _: dataclasses.KW_ONLY
    min_size: Count = 1

    _state_type = ReservoirState
    _note = "key"

    @overload
    def init(self, example: Leaf) -> ReservoirState[jax.Array]: ...
    @overload
    def init(self, example: dict[DictKey, PyTree]) -> ReservoirState[dict[DictKey, PyTree]]: ...
    @overload
    def init(self, example: Example) -> ReservoirState[Example]: ...
    def init(self, example: PyTree) -> ReservoirState:
        """Makes an empty state, with room for `capacity` entries like `example`.

        Args:
            example: One entry, which is any pytree of arrays without batch axes. Only the shapes and dtypes are used,
                so its leaves may be `jax.ShapeDtypeStruct`s.
        """
        return self._init(spec=Static.of(entry_spec(example)), layout=for_platform())

    def add(
        self, state: ReservoirState[Data], data: PyTree, *, key: jax.Array, mask: ArrayLike | None = None
    ) -> ReservoirState[Data]:
        """Offers one entry or many, and returns the state that single adds of them with this key would give.

        Args:
            state: The buffer's state.
            data: A pytree like the example, whose leaves may start with any axes `[*B]`. These are taken in row-major
                order.
            key: One PRNG key. Each entry's number is folded into it, so one key may serve every call until a
                `clear`, after which it would keep the same positions again.
            mask: Bools `[*B]`, false for the entries to leave out. Those do not count towards `n`.
        """
        self._check(state)
        check_key(key)
        entries = Noted(data, replacements.two_words(jax.random.key_data(key)))
        return self._prepare_add(state, entries, mask, None, many=False).apply(state)

    def _prepare_add(
        self, state: ReservoirState, data: Noted, mask: ArrayLike | None, priorities: ArrayLike | None, *, many: bool
    ) -> Write:
        self._refuse_priorities(priorities)
        return replacements.add_by_chance(state, data, mask)

    def _prepare_update(self, state: ReservoirState, ids: ArrayLike, priorities: ArrayLike) -> Write:
        return NOTHING

    def _draw(self, state: ReservoirState, key: jax.Array, shape: Shape, replace: bool, enough: jax.Array) -> Chances:
        return self._chances(state, computed_once(ALIKE.draw(state.offered, key, shape, replace).only(enough)))

    def _chances(self, state: ReservoirState, place: Place) -> Chances:
        return ALIKE.chances(state.offered, place)

    @compiled
    def _init(self, *, spec: Static, layout: Layout) -> ReservoirState:
        return ReservoirState(Slots.empty(self.capacity, spec.tree(), layout), self._fixed_settings, LongCount.zeros())
