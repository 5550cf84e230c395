"""A parameter driven by the variance of each cell's targets."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.base.loops import repeat
from jaxreplay.base.node import Node, check_made_with
from jaxreplay.base.numerics import default_float, select
from jaxreplay.base.settings import Scalar, check_choice, check_number, check_size, compiled
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import ArrayLike, Shape
from jaxreplay.base.validation import as_array, validate_array
from jaxreplay.transforms.moments import Moments, Sum, as_counts, split_usable
from jaxreplay.transforms.parameters import TableParameter
from jaxreplay.transforms.tables import Cells, Index


class VarianceParameterState(Node):
    """The state of a `VarianceParameter`."""

    visits: Sum  # [*shape]
    # With a window, these are the latest targets, [*shape, window]. Without one, they are two Sums [*shape]: the mean
    # of all targets, and their squared deviations.
    targets: Any
    weight: jax.Array  # [*shape], the share of the targets' variance that is in the learned estimate
    latest: jax.Array  # [*shape], the last value, before clipping
    dropped: Sum  # [*shape]


@dataclasses.dataclass(frozen=True)
class VarianceParameter(TableParameter, leaves=("value", "min_value", "tol")):
    """A learning rate that follows how uncertain each cell's estimate is.

    A cell's first two visits give `p = value`. Later ones give `p = F(s2 * w)`, where `s2` is the
    variance of its *earlier* targets. Then `w`, at first 0, becomes `(1 - f p)^2 w + (f p)^2`, with
    `f` the visit's `factor`.

    | `F(x)`          | increasing           | decreasing        |
    | --------------- | -------------------- | ----------------- |
    | not exponential | `x / (x + tol)`      | `tol / (x + tol)` |
    | exponential     | `1 - 2 ** (-x / tol)`| `2 ** (-x / tol)` |

    Attributes:
        value: The value until a cell has two earlier targets.
        increasing: Whether the value rises with the variance, or falls.
        window: If given, `s2` is the population variance of at most so many latest targets. Otherwise it is the sample
            variance of all.
        exponential: Chooses the row of the table above.
        min_value: The least that is returned, if given. `w` uses the unclipped value.
        tol: Where `F` is 0.5.
        shape: The shape of a table whose cells each count their own visits, or `()` for one value.

    Examples:
        >>> import jaxreplay as jxr
        >>> rate = jxr.VarianceParameter(1.0, increasing=True, tol=2.0)
        >>> state = rate.init()
        >>> for target in (1.0, 3.0, 7.0):
        ...     state, value = rate.step(state, target=target)
        ...     print(value)
        1.0
        1.0
        0.5
    """

    value: Scalar
    _: dataclasses.KW_ONLY
    increasing: bool
    window: int | None = None
    exponential: bool = False
    min_value: Scalar | None = None
    tol: Scalar = 1.0
    shape: Shape = ()

    _state_type = VarianceParameterState

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("value", self.value, ends="()")
        check_choice("increasing", self.increasing, (True, False))
        check_choice("exponential", self.exponential, (True, False))
        check_number("tol", self.tol, 0, ends="()")
        if self.window is not None:
            check_size("window", self.window)
        if self.min_value is not None:
            check_number("min_value", self.min_value)

    def init(self) -> VarianceParameterState:
        """Makes a state in which no cell of the table `[*shape]` has been visited."""

        def zeros(*trailing: int) -> jax.Array:
            return jnp.zeros((*self.shape, *trailing), default_float())

        targets = (Sum.of(zeros()), Sum.of(zeros())) if self.window is None else zeros(self.window)
        return VarianceParameterState(Sum.of(zeros()), targets, zeros(), zeros(), Sum.of(zeros()))

    def update(
        self, state: VarianceParameterState, index: Index = (), *, target: ArrayLike, factor: ArrayLike = 1.0
    ) -> VarianceParameterState:
        """Records a target for each cell that `index` names, and returns the new state.

        The visits count one after another, in row-major order. One whose target or factor is NaN or infinite is left
        out, and counted in `dropped`.

        Args:
            state: What `init` or an earlier update returned.
            index: A tuple with one int or int array `[*V]` for each axis of `shape`. One outside the table raises when
                concrete, and under a trace is left out.
            target: What each visit's estimate is moved towards, `[*V]`.
            factor: Whatever else multiplies the value in that move, as a scalar or `[*V]`.
        """
        self._check(state)
        check_made_with("window", None if isinstance(state.targets, tuple) else state.targets.shape[-1], self.window)
        cells, dtype = Cells.validate(index, self.shape), state.weight.dtype
        target = validate_array("target", target, cells.shape, dtype)
        factor = as_array("factor", factor)
        factor = validate_array("factor", factor, cells.shape if factor.shape else (), dtype)
        return self._update(state, cells, *gathered((target, factor)))

    def step(
        self, state: VarianceParameterState, index: Index = (), *, target: ArrayLike, factor: ArrayLike = 1.0
    ) -> tuple[VarianceParameterState, jax.Array]:
        """Calls `update` with these arguments, and then `read` at the same index.

        Returns:
            The new state, and the values `[*V]` of the visited cells. A parameter of one value gives a scalar.
        """
        state = self.update(state, index, target=target, factor=factor)
        return state, self.read(state, index)

    def dropped(self, state: VarianceParameterState) -> jax.Array:
        """Returns how many visits to each cell were left out to keep it finite, as int32 `[*shape]`."""
        self._check(state)
        counts: jax.Array = as_counts(state.dropped)
        return counts

    @compiled
    def _update(
        self, state: VarianceParameterState, cells: Cells, target: jax.Array, factor: jax.Array
    ) -> VarianceParameterState:
        cast = self._in_dtype(target.dtype)
        if not self.shape:
            visited: VarianceParameterState = cast._visit(state, target, factor)
            return visited
        inputs = [jnp.pad(jnp.broadcast_to(x, cells.shape).ravel(), (1, 0)) for x in (target, factor)]
        cells = cells.padded()

        def cell_at(i: Any) -> Any:
            return jax.tree.map(lambda part: part[i], cells)

        # A visit depends on the earlier ones to its cell, so a loop takes them one at a time. Each trip writes its
        # cell first and then reads the next trip's cell, because XLA copies a table that is read before it is written.
        def visit(i: jax.Array, carry: Any) -> Any:
            table, cell = carry
            table = cell_at(i).set(table, cast._visit(cell, *(x[i] for x in inputs)))
            return table, cell_at(jnp.minimum(i + 1, target.size)).get(table)

        blank = jax.tree.map(jnp.zeros_like, cell_at(0).get(state))
        return repeat(target.size + 1, visit, (state, blank), (cast, cells, inputs))[0]

    def _visit(self, cell: VarianceParameterState, target: jax.Array, factor: jax.Array) -> Any:
        """The state of one cell after one more target."""
        earlier, finite = cell.visits.value, split_usable(target, None)[0] & jnp.isfinite(factor)
        target, factor = jnp.where(finite, target, 0), jnp.where(finite, factor, 0)
        if self.window is None:
            moments = Moments(cell.visits, *cell.targets)
            variance = moments.squares.value / jnp.maximum(earlier - 1, 1)
            moments = moments.merge(Moments.of(target, 0, finite))
            targets: Any = (moments.mean, moments.squares)
        else:
            held = jnp.arange(self.window, dtype=earlier.dtype) < earlier
            variance = Moments.of(cell.targets, 1, held).variance
            targets = jnp.concatenate([target[None], cell.targets[:-1]])
            finite &= jnp.isfinite(Moments.of(targets, 1, jnp.ones_like(held)).variance)
        value = jnp.where(earlier < 2, self.value, self._squash(variance * cell.weight / self.tol))
        weight = (1 - factor * value) ** 2 * cell.weight + (factor * value) ** 2
        visited = VarianceParameterState(cell.visits.add(1), targets, weight, value, cell.dropped)
        fits = jnp.stack([finite, *(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(visited))]).all()
        return select(fits, visited, cell.replace(dropped=cell.dropped.add(1)))

    def _squash(self, x: jax.Array) -> jax.Array:
        if self.exponential:
            return -jnp.expm1(-math.log(2) * x) if self.increasing else jnp.exp2(-x)
        return (x if self.increasing else 1) / (x + 1)

    def _value_of(self, state: VarianceParameterState) -> jax.Array:
        return jnp.clip(jnp.where(state.visits.value > 0, state.latest, self.value), self.min_value)
