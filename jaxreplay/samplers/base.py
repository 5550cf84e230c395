"""What a buffer asks of a sampler. Private: samplers are not an extension point."""

import abc
from typing import NamedTuple, Self

import jax

from jaxreplay.base.node import Node
from jaxreplay.base.settings import Scalar, Settings
from jaxreplay.base.types import Count, Shape
from jaxreplay.items.offers import Change
from jaxreplay.storage.ring import Place, Ring


class Chances(NamedTuple):
    """How some items stand with a sampler. All fields but `place` are arbitrary where it is not valid."""

    place: Place  # take ids from this one, so that an update by them is ordered after the read
    probabilities: jax.Array
    log_probabilities: jax.Array  # finite even where a probability underflows; a scalar if all are alike
    priorities: jax.Array
    log_total: jax.Array | None = None  # [], of all items' masses. Only the samplers that `Sharded` takes give it


class SamplerState(Node, abc.ABC):
    """A sampler's part of a buffer's state. It chooses among the items that `ring` holds.

    The defaults are those of a sampler that keeps nothing.
    """

    @abc.abstractmethod
    def draw(self, ring: Ring, key: jax.Array, shape: Shape, replace: bool) -> Place:
        """Chooses `shape` items, the last axis being one batch. Called also when there are too few."""

    @abc.abstractmethod
    def chances(self, ring: Ring, place: Place) -> Chances: ...

    @abc.abstractmethod
    def drawable(self, ring: Ring) -> jax.Array:
        """How many items a draw chooses among: 0 if none has any chance."""

    @abc.abstractmethod
    def default_priority(self) -> jax.Array: ...

    @property
    def follows_in_bulk(self) -> bool:
        """Whether `follow` is right for a change of several steps."""
        return True

    def follow(self, change: Change, priorities: jax.Array | None) -> Self:
        """Takes note of a write. `priorities` is `[T, E]` as the caller gave it, if at all."""
        return self

    def clear(self) -> Self:
        return self

    def records(self, ring: Ring) -> dict[str, jax.Array]:
        return {}

    def with_records(self, ring: Ring, records: dict[str, jax.Array]) -> Self:
        return self


class Sampler(Settings, abc.ABC):
    """A sampler's settings. Writes need none of them, since `_init` puts what they need in the state."""

    @abc.abstractmethod
    def _init(self, ring: Ring, most_pending: int) -> SamplerState: ...

    @abc.abstractmethod
    def _beta(self, override: Scalar | None) -> Scalar: ...

    def _check_state(self, state: SamplerState) -> None:
        """Raises if the state was made by a sampler that differs in a traceable setting."""

    def _check_options(self, replace: bool, recent: Count | None) -> None:
        """Raises for options of `sample` that this sampler lacks."""
