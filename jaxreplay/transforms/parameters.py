"""Values that depend on a count of visits: constant, linear and decaying."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, check_made_with, check_state
from jaxreplay.base.numerics import default_float
from jaxreplay.base.settings import Scalar, Settings, check_number, compiled, is_concrete
from jaxreplay.base.types import Shape
from jaxreplay.base.validation import as_array, validate_array
from jaxreplay.transforms.moments import Sum
from jaxreplay.transforms.tables import Cells, Index, as_shape


class ParameterState(Node):
    """The state of a `Parameter`, `LinearParameter` or `DecayParameter`."""

    visits: Sum  # [*shape]


class TableParameter(Settings, abc.ABC):
    """A value for each cell of a table, which every parameter reads in the same way."""

    shape: Shape
    _state_type: ClassVar[type]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_shape(self.shape))

    def read(self, state: Any, index: Index = ()) -> jax.Array:
        """Returns the present values, and counts no visit. They have JAX's default float dtype.

        Args:
            state: What `init` or an update returned.
            index: A tuple with one int or int array `[*V]` for each axis of `shape`, or nothing for the whole table. An
                index outside the table raises when concrete, and under a trace reads as 0.

        Returns:
            Floats `[*V]`, or `[*shape]` without an index. A parameter of one value gives a scalar.
        """
        self._check(state)
        whole = isinstance(index, tuple) and not index
        return self._read(state, None if whole else Cells.validate(index, self.shape))

    def _check(self, state: Any) -> None:
        check_state(state, self._state_type)
        check_made_with("shape", state.visits.high.shape, self.shape)

    @compiled
    def _read(self, state: Any, cells: Cells | None) -> jax.Array:
        cast = self._in_dtype(state.visits.high.dtype)
        if cells is None:
            return cast._value_of(state)
        return jnp.where(cells.inside, cast._value_of(cells.get(state)), 0)

    @abc.abstractmethod
    def _value_of(self, state: Any) -> jax.Array:
        """The value of each cell of a state."""


class CountedParameter(TableParameter):
    """A parameter that is a function of each cell's number of visits."""

    _state_type = ParameterState

    def init(self) -> ParameterState:
        """Makes a state in which no cell of the table `[*shape]` has been visited."""
        return ParameterState(Sum.zeros(self.shape, default_float()))

    def update(self, state: ParameterState, index: Index = ()) -> ParameterState:
        """Counts a visit to each cell that `index` names, as often as it names it, and returns the new state.

        A negative index is outside the table.

        Args:
            state: What `init` or an earlier update returned.
            index: A tuple with one int or int array `[*V]` for each axis of `shape`, so a parameter of one value needs
                none. An index outside the table raises when concrete, and under a trace is not counted.
        """
        self._check(state)
        return _count(state, Cells.validate(index, self.shape))

    def step(self, state: ParameterState, index: Index = ()) -> tuple[ParameterState, jax.Array]:
        """Calls `update` with these arguments, and then `read` at the same index.

        Returns:
            The new state, and the values `[*V]` of the visited cells. A parameter of one value gives a scalar.
        """
        state = self.update(state, index)
        return state, self.read(state, index)

    def schedule(self, k: Any) -> jax.Array:
        """Returns the value after `k + 1` visits, without a state. The bound method is an optax schedule.

        Args:
            k: How many steps came before this one, as a number or an array of any shape.

        Returns:
            Floats shaped like `k`, which are what the `(k + 1)`-th `step` of a cell returns.
        """
        k = as_array("k", k)
        return self._schedule(validate_array("k", k, k.shape, default_float()))

    @compiled
    def _schedule(self, k: jax.Array) -> jax.Array:
        return self._in_dtype(k.dtype)._after(k + 1)

    def _value_of(self, state: ParameterState) -> jax.Array:
        return self._after(state.visits.value)

    @abc.abstractmethod
    def _after(self, visits: jax.Array) -> jax.Array:
        """The value after so many visits."""


@dataclasses.dataclass(frozen=True)
class Parameter(CountedParameter, leaves=("value", "min_value", "max_value")):
    """A constant with the methods of a changing parameter, so that it can stand in for one.

    Attributes:
        value: The constant, before clipping.
        min_value: The least that is returned, if given.
        max_value: The most that is returned, if given.
        shape: The shape of a table whose cells each count their own visits, or `()` for one value.

    Examples:
        >>> import jaxreplay as jxr
        >>> rate = jxr.Parameter(0.75, max_value=0.5, shape=(2,))
        >>> rate.read(rate.init()).tolist()
        [0.5, 0.5]
    """

    value: Scalar
    _: dataclasses.KW_ONLY
    min_value: Scalar | None = None
    max_value: Scalar | None = None
    shape: Shape = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("value", self.value, ends="()")
        _check_bounds(self.min_value, self.max_value)

    def _after(self, visits: jax.Array) -> jax.Array:
        return jnp.clip(jnp.full_like(visits, self.value), self.min_value, self.max_value)


@dataclasses.dataclass(frozen=True)
class LinearParameter(CountedParameter, leaves=("value", "threshold_value", "n")):
    """A value that moves in a straight line from `value` to `threshold_value`, such as an exploration rate.

    After `c` visits it is `value + (threshold_value - value) * min(c / n, 1)`.

    Attributes:
        value: The value before any visit.
        threshold_value: The value from visit `n` on. It may be above or below `value`.
        n: How many visits the change takes.
        shape: The shape of a table whose cells each count their own visits, or `()` for one value.

    Examples:
        >>> import jaxreplay as jxr
        >>> epsilon = jxr.LinearParameter(1.0, 0.0, n=4)
        >>> state, value = epsilon.step(epsilon.init())
        >>> float(value), float(epsilon.schedule(0)), float(epsilon.schedule(100))
        (0.75, 0.75, 0.0)
    """

    value: Scalar
    threshold_value: Scalar
    n: Scalar
    _: dataclasses.KW_ONLY
    shape: Shape = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("value", self.value, ends="()")
        check_number("threshold_value", self.threshold_value, ends="()")
        check_number("n", self.n, 1, ends="[)")
        self._allow_large_count("n")

    def _after(self, visits: jax.Array) -> jax.Array:
        moving = self.value + (self.threshold_value - self.value) * (visits / self.n)
        return jnp.where(visits < self.n, moving, self.threshold_value)


@dataclasses.dataclass(frozen=True)
class DecayParameter(CountedParameter, leaves=("value", "exp", "min_value", "max_value")):
    """A value that falls with the number of visits, such as a tabular learning rate.

    After `c` visits it is `value / max(c, 1) ** exp`.

    Attributes:
        value: The value up to the first visit, before clipping.
        exp: The power of the decay. With 1, a learning rate gives the mean of the targets.
        min_value: The least that is returned, if given.
        max_value: The most that is returned, if given.
        shape: The shape of a table whose cells each count their own visits, or `()` for one value.

    Examples:
        Three environments step at once, and two of them visit the same state-action pair:

        >>> import jaxreplay as jxr
        >>> rate = jxr.DecayParameter(1.0, shape=(3, 2))
        >>> state, values = rate.step(rate.init(), ([0, 2, 0], [1, 1, 1]))
        >>> values.tolist()
        [0.5, 1.0, 0.5]
    """

    value: Scalar
    exp: Scalar = 1.0
    _: dataclasses.KW_ONLY
    min_value: Scalar | None = None
    max_value: Scalar | None = None
    shape: Shape = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("value", self.value, ends="()")
        check_number("exp", self.exp, 0, ends="[)")
        _check_bounds(self.min_value, self.max_value)

    def _after(self, visits: jax.Array) -> jax.Array:
        return jnp.clip(self.value / jnp.maximum(visits, 1) ** self.exp, self.min_value, self.max_value)


@compiled
def _count(state: ParameterState, cells: Cells) -> ParameterState:
    # XLA turns a scatter of one index into a slice update, and then copies the whole table for it. The padding adds a
    # visit outside the table, so that there are always at least two.
    cells = cells.padded()
    # Visits are added to the `low` part of each count, which is small enough to add up duplicates exactly.
    # `add(0)` then carries them into the `high` part.
    visits = Sum(state.visits.high, cells.count(state.visits.low))
    return ParameterState(cells.set(visits, cells.get(visits).add(0)))


def _check_bounds(low: Scalar | None, high: Scalar | None) -> None:
    for name, bound in (("min_value", low), ("max_value", high)):
        if bound is not None:
            check_number(name, bound)
    if low is not None and high is not None and is_concrete(low, high) and float(low) > float(high):
        raise ValueError(f"min_value: expected at most max_value, which is {high}, got {low}.")
