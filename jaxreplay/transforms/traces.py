"""Eligibility traces for tabular methods."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxreplay.base.node import check_made_with
from jaxreplay.base.numerics import default_float
from jaxreplay.base.settings import Scalar, Settings, check_choice, check_number, compiled
from jaxreplay.base.types import ArrayLike, Shape
from jaxreplay.base.validation import as_array, validate_flags
from jaxreplay.transforms.tables import Cells, Index, as_shape


@dataclasses.dataclass(frozen=True)
class EligibilityTrace(Settings):
    """Keeps how much credit each cell of a table gets for the present TD error. The state is the table itself.

    Attributes:
        shape: The table's shape, such as `(states, actions)`.
        kind: A visit sets its cell to 1 (`"replacing"`) or adds 1 to it (`"accumulating"`). Other cells stay as they
            are, also those of the same state.

    Examples:
        >>> import jaxreplay as jxr
        >>> trace = jxr.EligibilityTrace((2, 2), "accumulating")
        >>> table = trace.decay(trace.update(trace.init(), (0, 1)), 0.5)
        >>> trace.update(table, (0, 1)).tolist()
        [[0.0, 1.5], [0.0, 0.0]]
    """

    shape: Shape
    kind: Literal["replacing", "accumulating"] = "replacing"

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_shape(self.shape))
        check_choice("kind", self.kind, ("replacing", "accumulating"))

    def init(self) -> jax.Array:
        """Returns a table of float zeros `[*shape]`."""
        return jnp.zeros(self.shape, default_float())

    def update(self, table: jax.Array, index: Index) -> jax.Array:
        """Visits each cell that `index` names, as often as it names it, and returns the new table `[*shape]`.

        Args:
            table: The present table, `[*shape]`.
            index: A tuple with one int or int array `[*V]` for each axis. One outside the table raises when concrete,
                and under a trace is left out.
        """
        return self._update(self._validate(table), Cells.validate(index, self.shape))

    def decay(self, table: jax.Array, factor: Scalar) -> jax.Array:
        """Returns the table `[*shape]` multiplied by `factor`, a scalar in `[0, 1]` that is usually `gamma * lam`."""
        check_number("factor", factor, 0, 1)
        table = self._validate(table)
        return table * jnp.asarray(factor, table.dtype)

    def reset(self, table: jax.Array, done: ArrayLike = True) -> jax.Array:
        """Returns zeros `[*shape]` if the bool scalar `done` is true, and otherwise the table `[*shape]` as it is."""
        return jnp.where(validate_flags("done", done, ()), 0, self._validate(table))

    def _validate(self, table: Any) -> jax.Array:
        table = as_array("table", table)
        check_made_with("shape", table.shape, self.shape)
        if not jnp.issubdtype(table.dtype, jnp.floating):
            raise TypeError(f"table: expected floats, got dtype {table.dtype}. Start from what init made.")
        return jnp.asarray(table)

    @compiled
    def _update(self, table: jax.Array, cells: Cells) -> jax.Array:
        return cells.set(table, 1) if self.kind == "replacing" else cells.count(table)
