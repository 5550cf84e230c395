"""What a buffer asks of a sampler. Private: samplers are not an extension point."""

import abc
from typing import Any, NamedTuple

import jax

from jaxreplay.settings import Scalar, Settings
from jaxreplay.storage.items import Change
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.validation import Shape


class Chances(NamedTuple):
    """How some items stand with a sampler. All fields but `place` are arbitrary where it is not valid."""

    place: Place  # take ids from this one, so that an update by them is ordered after the read
    probabilities: jax.Array
    log_probabilities: jax.Array  # finite even where a probability underflows; a scalar if all are alike
    priorities: jax.Array


class Sampler(Settings, abc.ABC):
    """Chooses among the items that a ring holds. `state` is the sampler's own part of a buffer's state."""

    @abc.abstractmethod
    def _init(self, ring: Ring, most_pending: int) -> Any: ...

    @abc.abstractmethod
    def _draw(self, state: Any, ring: Ring, key: jax.Array, shape: Shape, replace: bool) -> Place:
        """Chooses `shape` items, the last axis being one batch. Called also when there are too few."""

    @abc.abstractmethod
    def _chances(self, state: Any, ring: Ring, place: Place) -> Chances: ...

    @abc.abstractmethod
    def _drawable(self, state: Any, ring: Ring) -> jax.Array:
        """How many items a draw chooses among: 0 if none has any chance."""

    @abc.abstractmethod
    def _max_priority(self, state: Any) -> jax.Array: ...

    @abc.abstractmethod
    def _beta(self, override: Scalar | None) -> Scalar: ...

    def _check_state(self, state: Any) -> None:
        """Raises if the state was made by a sampler that differs in a traceable setting."""

    def _check_options(self, replace: bool, recent: Any) -> None:
        """Raises for options of `sample` that this sampler lacks."""

    def _follows_in_bulk(self) -> bool:
        """Whether `_follow` is right for a change of several steps."""
        return True

    def _follow(self, state: Any, change: Change, priorities: jax.Array) -> Any:
        """Takes note of a write. `priorities` is `[T, E]`, NaN where none was given."""
        return state

    def _update(self, state: Any, ring: Ring, place: Place, priorities: jax.Array) -> Any:
        return state

    def _clear(self, state: Any) -> Any:
        return state
