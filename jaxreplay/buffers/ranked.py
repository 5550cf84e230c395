"""A buffer that keeps the entries with the best scores."""

import dataclasses
from typing import overload

import jax
import jax.numpy as jnp

from jaxreplay.base.long_counts import LongCount
from jaxreplay.base.settings import Scalar, Static, check_number, compiled
from jaxreplay.base.types import ArrayLike, Count, Data, DictKey, Example, Leaf, PyTree, Shape
from jaxreplay.base.validation import as_array, entry_spec
from jaxreplay.buffers.any_buffer import example_in
from jaxreplay.buffers.slot_buffer import SlotBuffer
from jaxreplay.samplers.base import Chances
from jaxreplay.samplers.ranking import Odds, Ranking
from jaxreplay.states.slot_states import RankedState
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.ring import Place
from jaxreplay.storage.slots import Slots
from jaxreplay.storage.store import Noted
from jaxreplay.writing import replacements
from jaxreplay.writing.write import Write


@dataclasses.dataclass(frozen=True)
class RankedBuffer(SlotBuffer, leaves=("temperature", "staleness")):
    """Keeps the entries with the best scores, as in Prioritized Level Replay (Jiang et al., 2021).

    An entry is any pytree, and is drawn with chance `(1 - staleness) * R + staleness * A`:

    - `R` is `rank ** (-1 / temperature)`, normalized. The highest score has rank 1, and equal scores rank in the order
      of `get_all`.
    - `A` is the entry's age, normalized, or uniform if all ages are 0. A clock ticks for each entry that is offered or
      rescored, and an age counts from when the entry was stored or last rescored. A draw changes no age.

    In a full buffer, the entry with the least chance, and among those the one with the lowest score, gives way to a
    strictly higher score. So with `staleness=0` it holds the best `capacity` entries. A batch has the signed scores as
    its `priorities`, and its `weights` are 1.

    Every call passes over the scores, and so does each entry of an add that beats the lowest score of a full buffer.
    `update_scores` sorts them, as does an add while there is room. Under `vmap` every add sorts, and each of its
    entries makes that pass. No call copies the stored entries.

    Attributes:
        capacity: How many entries it holds.
        temperature: Above 0. A low one draws mostly the best entries, and an infinite one draws all ranks alike.
        staleness: From 0 to 1, the part of each chance that comes from the age.
        min_size: How many entries `sample` needs.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> buffer = jxr.RankedBuffer(3, staleness=0.5)
        >>> state = buffer.add(buffer.init(0), np.array([10, 20, 30]), scores=[-1.0, 5.0, 2.0])
        >>> [round(chance, 3) for chance in buffer.get_all(state).probabilities.tolist()]
        [0.424, 0.439, 0.136]
        >>> buffer.get_all(buffer.add(state, 40, scores=3.0)).data.tolist()
        [10, 20, 40]
    """

    capacity: int
    _: dataclasses.KW_ONLY
    temperature: Scalar = 1.0
    staleness: Scalar = 0.0
    min_size: Count = 1

    _state_type = RankedState
    _note = "scores"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("temperature", self.temperature, 0, ends="(]")
        check_number("staleness", self.staleness, 0, 1)

    @overload
    def init(self, example: Leaf) -> RankedState[jax.Array]: ...
    @overload
    def init(self, example: dict[DictKey, PyTree]) -> RankedState[dict[DictKey, PyTree]]: ...
    @overload
    def init(self, example: Example) -> RankedState[Example]: ...
    def init(self, example: PyTree) -> RankedState:
        """Makes an empty state, with room for `capacity` entries like `example`.

        Args:
            example: One entry, which is any pytree of arrays without batch axes. Only the shapes and dtypes are used,
                so its leaves may be `jax.ShapeDtypeStruct`s.
        """
        return self._init(spec=Static.of(entry_spec(example)), layout=for_platform())

    def add(
        self, state: RankedState[Data], data: PyTree, *, scores: ArrayLike, mask: ArrayLike | None = None
    ) -> RankedState[Data]:
        """Offers one entry or many, and returns the state that single adds of them would give.

        It does not look for an equal entry among those held. To give one of those a new score, use `update_scores`.

        Args:
            state: The buffer's state.
            data: A pytree like the example, whose leaves may start with any axes `[*B]`. These are taken in row-major
                order.
            scores: One number for each entry, `[*B]`, which is kept as a float32. NaN counts as a false `mask`.
            mask: Bools `[*B]`, false for the entries to leave out. The clock does not tick for those.
        """
        self._check(state)
        return self._prepare_add(state, Noted(data, scores), mask, None, many=False).apply(state)

    def update_scores(self, state: RankedState[Data], ids: ArrayLike, scores: ArrayLike) -> RankedState[Data]:
        """Gives the entries that `ids` name new scores and an age of 0, one after another, and returns the new state.

        So if an id occurs several times, its last score wins. An id whose entry has been replaced changes nothing, and
        nor does a score of NaN.

        Args:
            state: The buffer's state.
            ids: The `ids` of a batch, of any shape `[*B]`.
            scores: One number for each id, `[*B]`.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> buffer = jxr.RankedBuffer(2)
            >>> state = buffer.add(buffer.init(0), np.array([10, 20]), scores=[1.0, 2.0])
            >>> state = buffer.update_scores(state, buffer.get_all(state).ids[1], -4.0)
            >>> buffer.get_all(state).priorities.tolist()
            [1.0, -4.0]
        """
        self._check(state)
        return self._prepare_update(state, ids, scores).apply(state)

    def _prepare_add(
        self, state: RankedState, data: Noted, mask: ArrayLike | None, priorities: ArrayLike | None, *, many: bool
    ) -> Write:
        self._refuse_priorities(priorities)
        return replacements.add_by_score(state, data, mask, self.temperature, self.staleness)

    def _prepare_update(self, state: RankedState, ids: ArrayLike, priorities: ArrayLike) -> Write:
        return replacements.update_scores(ids, priorities)

    @property
    def _keeps_priorities(self) -> bool:
        return True

    def _example_in(self, data: Noted, *, many: bool) -> PyTree:
        return example_in(data.data, max(as_array("scores", data.note).ndim, many))

    def _check_draw(
        self, batch_size: int | tuple[int, int], beta: Scalar | None, replace: bool, recent: Count | None
    ) -> Shape:
        shape = super()._check_draw(batch_size, beta, replace, recent)
        if not replace:
            raise ValueError("replace=False: a RankedBuffer draws with replacement.")
        return shape

    def _draw(self, state: RankedState, key: jax.Array, shape: Shape, replace: bool, enough: jax.Array) -> Chances:
        chances = self._by_position(state)
        position = state.ranking.draw(chances, key, shape)
        return _at(state, state.store.at(state.ranking.slots[position]).only(enough), position, chances)

    def _chances(self, state: RankedState, place: Place) -> Chances:
        return _at(state, place, state.ranking.position_of(place.row), self._by_position(state))

    def _by_position(self, state: RankedState) -> jax.Array:
        return state.ranking.chances(Odds.of(self.temperature, self.staleness), state.count_items(), state.clock)

    @compiled
    def _init(self, *, spec: Static, layout: Layout) -> RankedState:
        store = Slots.empty(self.capacity, spec.tree(), layout)
        return RankedState(store, self._fixed_settings, LongCount.zeros(), Ranking.empty(self.capacity))


def _at(state: RankedState, place: Place, position: jax.Array, chances: jax.Array) -> Chances:
    """All have one log of their probability, which makes every weight 1."""
    return Chances(place, chances[position], jnp.zeros((), jnp.float32), state.ranking.scores[position])
