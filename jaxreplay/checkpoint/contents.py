"""A buffer's state to and from named arrays in logical order, also for a stacked batch of states or a sharded one.

Records are small, and go whole. Columns go a span at a time, so that no second store exists. A column in the
host's memory stays there, since it may be larger than an accelerator's.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxreplay.base.loops import over_batch
from jaxreplay.base.settings import Static, compiled
from jaxreplay.base.types import PyTree
from jaxreplay.base.validation import spec_of
from jaxreplay.checkpoint.arrays import Spans, is_on_host, placement
from jaxreplay.states.buffer_states import State
from jaxreplay.states.columns import Column, columns_of, with_columns
from jaxreplay.storage.layout import Layout


def content_of(state: State) -> dict[str, jax.Array | Spans]:
    """Every array of a state's content, by a name such as `.steps.head` or `.data.obs['pixels']`."""
    state = jax.tree.map(lambda leaf: np.asarray(leaf) if in_host_memory(leaf) else leaf, state)
    _refuse_narrowing(state)
    axes = len(state.batch_shape)

    def spans(column: Column) -> Spans:
        row = column.table.spec()
        shape = (*state.batch_shape, column.ring.rows, column.ring.num_envs, *row.shape)
        return Spans(shape, row.dtype, axes, lambda start, stop: _read(column, start, stop - start, axes))

    columns = by_name(columns_of(state))
    return by_name(_records(state, axes=axes)) | {name: spans(column) for name, column in columns.items()}


def arrays_of_columns(state: State) -> dict[str, jax.Array]:
    """By their names in the content, the leaves of a state that hold the user's data."""
    return by_name({name: held.table.columns for name, held in state.store.data().items()})


def in_host_memory(leaf: object) -> bool:
    """In NumPy, or offloaded by one process."""
    sharding = placement(leaf)
    offloaded = sharding is not None and sharding.memory_kind == "pinned_host" and sharding.is_fully_addressable
    return offloaded or is_on_host(leaf)


def sharding_for(like: State) -> Sharding | None:
    """Where any array of the content goes: each state of a batch to its own devices."""
    leaf = jax.tree.leaves(like)[-1]
    sharding = None if in_host_memory(leaf) else placement(leaf)
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[: len(like.batch_shape)]))
    return sharding if sharding is not None and len(sharding.device_set) == 1 else None


class Builder:
    """Makes a state like `like` from its records, and then from its columns. It reads no leaf of `like`."""

    def __init__(self, like: State, records: dict[str, jax.Array]) -> None:
        _refuse_narrowing(like)
        self._axes, self._wanted = len(like.batch_shape), arrays_of_columns(like)
        single = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[self._axes :], leaf.dtype), like)
        self._hollow = _build(records, like=Static.of(single), axes=self._axes)
        self._views = by_name(columns_of(self._hollow))
        self._arrays: dict[str, PyTree] = {}

    def write(self, name: str, start: int, rows: PyTree) -> None:
        """Takes a span of a column, in place."""
        array, view = self._take(name), self._views[name]
        if is_on_host(array):
            index, shape = _host_index(view, start, rows.shape[self._axes], self._axes)
            array[index] = np.reshape(rows, shape)
        else:
            array = _write(array, view, start, rows, axes=self._axes).block_until_ready()
        self._arrays[name] = array

    def adopt(self, name: str, array: PyTree, layout: Layout) -> None:
        """Takes a whole column as it lay in memory. It is copied only if its layout is not ours."""
        view: Column = self._views[name]
        if layout == view.table.layout:
            self._arrays[name] = array
            return
        theirs, rows = view.replace(table=view.table.replace(columns=array, layout=layout)), view.ring.rows
        for start in range(0, rows, span := -(-rows // 16)):
            self.write(name, start, _read(theirs, start, min(span, rows - start), self._axes))

    def finish(self) -> State:
        """The state, which `placed` must yet bring to where `like` is."""
        filled = {name: _holding(view, self._take(name)) for name, view in self._views.items()}
        return with_columns(self._hollow, from_names(filled, columns_of(self._hollow)))

    def _take(self, name: str) -> PyTree:
        if name in self._arrays:
            return self._arrays.pop(name)
        like = self._wanted[name]
        return np.zeros(like.shape, like.dtype) if in_host_memory(like) else _zeros(like)


def placed(leaf: PyTree, like: PyTree) -> PyTree:
    if is_on_host(like):
        return np.require(leaf, requirements="W")
    # XLA replicates an empty array, and older JAX then cannot move it between processes.
    return jax.device_put(leaf, placement(like)) if leaf.size else _zeros(like)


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


def _refuse_narrowing(state: State) -> None:
    """Only a column in NumPy does not pass through JAX."""
    spared = {id(array) for array in arrays_of_columns(state).values() if is_on_host(array)}
    for leaf in jax.tree.leaves(state):
        if id(leaf) not in spared and jax.dtypes.canonicalize_dtype(leaf.dtype, True) != leaf.dtype:
            raise ValueError(f"This state holds {leaf.dtype}, which JAX would narrow. Set jax_enable_x64.")


@compiled
def _records(state: State, *, axes: int) -> dict[str, PyTree]:
    records: dict[str, PyTree] = over_batch(lambda state: state.records(), axes)(state)
    return records


@compiled
def _build(records: dict[str, jax.Array], *, like: Static, axes: int) -> State:
    """The state with a scalar in the place of each column."""
    hollow: State = jax.tree.map(lambda _: jnp.zeros(()), like.tree())
    # A column in NumPy may be wider than JAX would hold it, and no record depends on that.
    names = jax.eval_shape(lambda state: state.records(), spec_of("like", like.tree()))
    built: State = over_batch(lambda records: hollow.with_records(from_names(records, names)), axes)(records)
    return built


def _read(column: Column, start: int, n: int, axes: int) -> PyTree:
    if not is_on_host(column.table.columns):
        return _read_on_device(column, start, n=n, axes=axes)
    index, shape = _host_index(column, start, n, axes)
    return column.table.columns[index].reshape(shape[: axes + 2] + column.table.spec().shape)


@compiled
def _read_on_device(column: Column, start: int, *, n: int, axes: int) -> PyTree:
    return over_batch(lambda column: column.read(start, n), axes)(column)


@functools.partial(jax.jit, static_argnames="axes", donate_argnums=0)
def _write(array: jax.Array, view: Column, start: int, rows: jax.Array, *, axes: int) -> PyTree:
    write = over_batch(lambda column, rows: column.write(start, rows), axes)
    return write(_holding(view, array), rows).table.columns


def _host_index(column: Column, start: int, n: int, axes: int) -> tuple[tuple[PyTree, ...], tuple[int, ...]]:
    """A NumPy index of a span in the column's array, and the shape that it gives."""
    lines, row = np.asarray(_lines(_holding(column, None), start, n=n, axes=axes)), column.table.spec()
    width = (math.prod(row.shape),) if row.shape else ()
    return (*np.indices(lines.shape, sparse=True)[:axes], lines, *map(slice, width)), lines.shape + width


@compiled
def _lines(column: Column, start: int, *, n: int, axes: int) -> PyTree:
    return over_batch(lambda column: column.lines(start, n), axes)(column)


def _holding(view: Column, array: PyTree) -> Column:
    return view.replace(table=view.table.replace(columns=array))


def _is_view(node: object) -> bool:
    return isinstance(node, Column)


def _zeros(like: jax.Array) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype, device=placement(like))
