"""What a store is: the arrays of the user's data, and all that the rest of the library may ask of them."""

import abc
from typing import TYPE_CHECKING, NamedTuple, Self

import jax

from jaxreplay.base.node import Node
from jaxreplay.base.types import ArrayLike, PyTree, Shape
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.table import OrderedTable, Table


class Noted(NamedTuple):
    """The user's data, and one more array that a write needs for each of its rows, such as `done`."""

    data: PyTree
    note: PyTree


class Store(Node, abc.ABC):
    """What printing, checkpoints and `Stateful` need of any store. Each also has a `ring`, which orders its rows."""

    if TYPE_CHECKING:  # it is a field of some stores and a property of others

        @property
        def ring(self) -> Ring: ...

    @abc.abstractmethod
    def spec(self) -> PyTree:
        """The shapes and dtypes of one step of one environment."""

    def row_spec(self) -> PyTree:
        """The same for what a write takes, which may be `Noted`."""
        return self.spec()

    @abc.abstractmethod
    def clear(self) -> Self:
        """The store emptied, with its tables as they are."""

    @abc.abstractmethod
    def records(self) -> dict[str, PyTree]:
        """All but the user's data, by the names that a checkpoint gives it and in logical order."""

    @abc.abstractmethod
    def with_records(self, records: dict[str, PyTree]) -> Self:
        """The inverse of `records`."""

    @abc.abstractmethod
    def data(self) -> dict[str, OrderedTable]:
        """The tables of the user's data, by the names that a checkpoint gives them."""

    @abc.abstractmethod
    def with_data(self, tables: dict[str, Table]) -> Self:
        """The inverse of `data`."""


class RingStore(Store):
    """The store of a buffer that samples. It appends each environment's steps to a ring, and the oldest make room."""

    if TYPE_CHECKING:  # it is a constant of some stores and a property of others

        @property
        def room_per_step(self) -> int:
            """The most of an environment's capacity that one step can take."""

    @abc.abstractmethod
    def validate(self, data: PyTree, mask: ArrayLike | None, envs: Shape, many: bool) -> tuple[PyTree, jax.Array]:
        """Checks the arguments of `add`, or with `many` of `extend`, and returns them in the stored dtypes.

        `envs` is the leading shape of one step. The mask that it returns has the leading axes of the data, and
        reshaping those to `[T, E]` must put each row in its place.
        """

    @abc.abstractmethod
    def write(self, data: PyTree, mask: jax.Array) -> tuple[Self, jax.Array]:
        """Appends the steps of `[T, E]` that `mask` selects, which must all fit. Also says which end an episode."""

    @abc.abstractmethod
    def overwrite(self, place: Place, values: PyTree) -> Self:
        """Replaces data at the valid places, which must be distinct. A subtree that is None stays as it is."""

    @abc.abstractmethod
    def read(self, place: Place) -> PyTree:
        """Single steps as they were added."""

    @abc.abstractmethod
    def is_full(self) -> jax.Array:
        """Whether the next step of every environment may evict one."""
