"""A buffer's state to and from named arrays in logical order, also for a stacked batch of states or a sharded one.

The arrays are of two kinds. *Records* are the cursors, flags and priorities, which are small and are handled whole.
A *column* is one leaf of the user's data. It is handled a span of rows at a time, so that no second store exists.
A column in the host's memory stays there, since it may be larger than an accelerator's.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxreplay.base.loops import over_batch
from jaxreplay.base.settings import Static, compiled
from jaxreplay.base.types import PyTree, Shape
from jaxreplay.base.validation import spec_of
from jaxreplay.checkpoint.destinations import in_host_memory, is_on_host, placement, zeros_on_device
from jaxreplay.checkpoint.orbax_io import Spans
from jaxreplay.states.buffer_states import State
from jaxreplay.states.columns import Column, columns_of, with_columns
from jaxreplay.storage.bits import bits_spec


def arrays_of(state: State) -> dict[str, jax.Array | Spans]:
    """Every array that is saved of a state, by a name such as `.steps.head` or `.data.obs['pixels']`."""
    state = jax.tree.map(lambda leaf: np.asarray(leaf) if in_host_memory(leaf) else leaf, state)
    _refuse_narrowing(state)
    axes = len(state.batch_shape)

    def spans(column: Column) -> Spans:
        row = column.table.spec()
        shape = (*state.batch_shape, column.ring.rows, column.ring.num_envs, *row.shape)
        return Spans(shape, row.dtype, axes, lambda start, stop: read_span(column, start, stop - start, axes))

    columns = by_name(columns_of(state))
    return by_name(_records(state, axes=axes)) | {name: spans(column) for name, column in columns.items()}


def arrays_of_columns(state: State) -> dict[str, jax.Array]:
    """The leaves of a state that hold the user's data, as they lie in memory, by the names that they have on disk."""
    return by_name({name: held.table.columns for name, held in state.store.data().items()})


def record_shapes(like: State) -> dict[str, Shape]:
    """The shape on disk of each record of one state, or of one of a batch, by name."""
    records = jax.eval_shape(lambda state: state.records(), spec_of("like", _one_of(like)))
    return {name: bits_spec(record).shape for name, record in by_name(records).items()}


def sharding_for(like: State) -> Sharding | None:
    """The sharding for all saved arrays of a state. It sends each state of a batch to the devices that will hold it."""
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
        self._hollow = _build(records, like=Static.of(_one_of(like)), axes=self._axes)
        self._views = by_name(columns_of(self._hollow))
        self._arrays: dict[str, PyTree] = {}

    def write(self, name: str, start: int, rows: PyTree) -> None:
        """Writes a span of rows into a column, in place."""
        array, view = self._take(name), self._views[name]
        if is_on_host(array):
            index, shape = _host_index(view, start, rows.shape[self._axes], self._axes)
            array[index] = np.reshape(rows, shape)
        else:
            array = _write(array, view, start, rows, axes=self._axes).block_until_ready()
        self._arrays[name] = array

    def view(self, name: str) -> Column:
        """A column's ring and layout, without its array."""
        view: Column = self._views[name]
        return view

    def adopt(self, name: str, array: PyTree) -> None:
        """Takes a whole column that has the right layout already, without copying it."""
        self._arrays[name] = array

    def finish(self) -> State:
        """The state. Its records may still have to be moved to the devices of `like`."""
        filled = {name: _holding(view, self._take(name)) for name, view in self._views.items()}
        return with_columns(self._hollow, from_names(filled, columns_of(self._hollow)))

    def _take(self, name: str) -> PyTree:
        """Gives up a column's array, so that it can be donated. The first call allocates it."""
        if name in self._arrays:
            return self._arrays.pop(name)
        like = self._wanted[name]
        return np.zeros(like.shape, like.dtype) if in_host_memory(like) else zeros_on_device(like)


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


def _one_of(batch: State) -> State:
    axes = len(batch.batch_shape)
    one: State = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[axes:], leaf.dtype), batch)
    return one


def _refuse_narrowing(state: State) -> None:
    """Without x64, JAX would cut 64-bit leaves to 32 bits. Only a column in NumPy is safe, as JAX never sees it."""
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
    """The state that has these records, and a scalar in the place of each column."""
    hollow: State = jax.tree.map(lambda _: jnp.zeros(()), like.tree())
    # `spec_of` narrows a 64-bit column in NumPy, which does no harm: no record depends on a column's dtype.
    names = jax.eval_shape(lambda state: state.records(), spec_of("like", like.tree()))
    built: State = over_batch(lambda records: hollow.with_records(from_names(records, names)), axes)(records)
    return built


def read_span(column: Column, start: int, n: int, axes: int) -> PyTree:
    """`n` rows of a column in logical order, behind the `axes` leading axes of a batch of states."""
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
