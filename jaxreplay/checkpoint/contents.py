"""A buffer's state to and from named arrays in logical order, also for a batch of states or a sharded one.

Records are small, and go whole. Columns go a span at a time, so that no second store ever exists.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxreplay.base.settings import Static, compiled
from jaxreplay.base.types import PyTree
from jaxreplay.checkpoint.arrays import Spans, is_on_host, placement
from jaxreplay.states.columns import Column, columns_of, with_columns
from jaxreplay.states.kinds import State
from jaxreplay.storage.layout import Layout


def content_of(state: State) -> dict[str, jax.Array | Spans]:
    """Every array of a state's content, by a name such as `.steps.head` or `.data.obs['pixels']`."""
    state = jax.tree.map(lambda leaf: jax.device_put(leaf, _placement(leaf)) if is_on_host(leaf) else leaf, state)
    axes = len(state.batch_shape)

    def spans(column: Column) -> Spans:
        row = column.table.spec()
        shape = (*state.batch_shape, column.ring.rows, column.ring.num_envs, *row.shape)
        return Spans(shape, row.dtype, axes, lambda start, stop: _read(column, start, n=stop - start, axes=axes))

    columns = by_name(columns_of(state))
    return by_name(_records(state, axes=axes)) | {name: spans(column) for name, column in columns.items()}


def is_column(name: str) -> bool:
    return name.startswith((".data", ".frames.data"))


def sharding_for(like: State) -> Sharding | None:
    """Where any array of the content goes: each state of a batch to its own devices."""
    sharding = _placement(next(leaf for leaf in reversed(jax.tree.leaves(like)) if leaf.size))
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[: len(like.batch_shape)]))
    return sharding if sharding is not None and len(sharding.device_set) == 1 else None


class Builder:
    """Makes a state like `like` from its records, and then from its columns. It reads no leaf of `like`."""

    def __init__(self, like: State, records: dict[str, jax.Array]) -> None:
        self._like, self._axes = like, len(like.batch_shape)
        single = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[self._axes :], leaf.dtype), like)
        self._hollow = _build(records, like=Static.of(single), axes=self._axes)
        self._views = by_name(columns_of(self._hollow))
        self._wanted = by_name({name: held.table.columns for name, held in like.store.data().items()})
        self._arrays: dict[str, jax.Array] = {}

    def write(self, name: str, start: int, rows: jax.Array) -> None:
        """Takes a span of a column, in place."""
        array = _write(self._take(name), self._views[name], start, rows, axes=self._axes)
        self._arrays[name] = array.block_until_ready()

    def adopt(self, name: str, array: jax.Array, layout: Layout) -> None:
        """Takes a whole column as it lay in memory. It is copied only if its layout is not ours."""
        view: Column = self._views[name]
        if layout == view.table.layout:
            self._arrays[name] = array
            return
        theirs, rows = view.replace(table=view.table.replace(columns=array, layout=layout)), view.ring.rows
        for start in range(0, rows, span := -(-rows // 16)):
            self.write(name, start, _read(theirs, start, n=min(span, rows - start), axes=self._axes))

    def finish(self) -> State:
        filled = {name: _holding(view, self._take(name)) for name, view in self._views.items()}
        state = with_columns(self._hollow, from_names(filled, columns_of(self._hollow)))

        def place(leaf: jax.Array, like: jax.Array) -> jax.Array | np.ndarray:
            if is_on_host(like):
                return np.asarray(leaf)
            # XLA replicates an empty array, and older JAX then cannot move it between processes.
            return jax.device_put(leaf, placement(like)) if leaf.size else _zeros(like)

        placed: State = jax.tree.map(place, state, self._like)
        return placed

    def _take(self, name: str) -> jax.Array:
        return self._arrays.pop(name) if name in self._arrays else _zeros(self._wanted[name])


def by_name(parts: dict[str, PyTree]) -> dict[str, PyTree]:
    """The leaves of named pytrees, by those names and their paths."""
    return {
        f".{name}{jax.tree_util.keystr(path)}": leaf
        for name, part in parts.items()
        for path, leaf in jax.tree_util.tree_leaves_with_path(part, is_leaf=_is_view)
    }


def from_names(leaves: dict[str, PyTree], like: dict[str, PyTree]) -> dict[str, PyTree]:
    """The inverse of `by_name`."""

    def part(name: str) -> PyTree:
        return jax.tree_util.tree_map_with_path(
            lambda path, _: leaves[f".{name}{jax.tree_util.keystr(path)}"], like[name], is_leaf=_is_view
        )

    return {name: part(name) for name in like}


def over_batch(function: Callable[..., PyTree], axes: int) -> Callable[..., PyTree]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(axes), function)


@compiled
def _records(state: State, *, axes: int) -> dict[str, PyTree]:
    records: dict[str, PyTree] = over_batch(lambda state: state.records(), axes)(state)
    return records


@compiled
def _build(records: dict[str, jax.Array], *, like: Static, axes: int) -> State:
    """The state with a scalar in the place of each column."""
    hollow: State = jax.tree.map(lambda _: jnp.zeros(()), like.tree())
    names = jax.eval_shape(lambda state: state.records(), like.tree())
    built: State = over_batch(lambda records: hollow.with_records(from_names(records, names)), axes)(records)
    return built


@compiled
def _read(column: Column, start: int, *, n: int, axes: int) -> jax.Array:
    rows: jax.Array = over_batch(lambda column: column.read(start, n), axes)(column)
    return rows


@functools.partial(jax.jit, static_argnames="axes", donate_argnums=0)
def _write(array: jax.Array, view: Column, start: int, rows: jax.Array, *, axes: int) -> jax.Array:
    written: Column = over_batch(lambda column, rows: column.write(start, rows), axes)(_holding(view, array), rows)
    column: jax.Array = written.table.columns
    return column


def _holding(view: Column, array: jax.Array) -> Column:
    return view.replace(table=view.table.replace(columns=array))


def _is_view(node: object) -> bool:
    return isinstance(node, Column)


def _zeros(like: jax.Array) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype, device=_placement(like))


def _placement(leaf: jax.Array) -> Sharding | None:
    """A state in NumPy is worked on by the CPU, since it may be larger than an accelerator's memory."""
    return jax.device_put(0, jax.local_devices(backend="cpu")[0]).sharding if is_on_host(leaf) else placement(leaf)
