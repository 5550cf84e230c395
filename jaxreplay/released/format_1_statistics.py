"""The states of the running statistics in format 1, which had no `dropped` and one count for all elements.

They are small, so they are read into NumPy as they were and brought up to date there.
"""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay.base.loops import over_batch
from jaxreplay.base.types import DType, PyTree, Shape
from jaxreplay.checkpoint import matching
from jaxreplay.checkpoint.destinations import placed
from jaxreplay.checkpoint.file_format import Json
from jaxreplay.checkpoint.leaves import type_of
from jaxreplay.states.buffer_states import State
from jaxreplay.storage.table import OrderedTable, Table
from jaxreplay.transforms.averages import AveragedWindowState, ExpWeightedAverageState
from jaxreplay.transforms.episode_tracker import EpisodeTrackerState
from jaxreplay.transforms.moments import Moments, Sum, map_nodes
from jaxreplay.transforms.rewards import RewardNormalizerState
from jaxreplay.transforms.statistics import StandardizationState
from jaxreplay.transforms.variance import VarianceParameterState

KeyPath = tuple[Any, ...]

# The states whose fields have changed since, each with the field whose structure and shapes its `dropped` has.
CHANGED = {
    StandardizationState: "moments",
    RewardNormalizerState: "moments",
    ExpWeightedAverageState: "means",
    AveragedWindowState: "rows",
    EpisodeTrackerState: "total",
    VarianceParameterState: "visits",
}


def as_saved(like: PyTree, manifest: Json) -> PyTree:
    """`like`, with each such state in its old structure and asking for the saved arrays in NumPy."""

    def old(path: KeyPath, node: PyTree) -> PyTree:
        if isinstance(node, State):
            saved = manifest["states"].get(jax.tree_util.keystr(path), {}).get("settings", {})
            return _with_tables(node, lambda name, held: _table_as_saved(held.table, name, saved, node.batch_shape))

        def target(inner: KeyPath, leaf: PyTree) -> PyTree:
            plan = manifest["leaves"].get(jax.tree_util.keystr(path + inner), {}).get("array")
            return leaf if plan is None else np.broadcast_to(np.zeros((), plan["dtype"]), plan["shape"])

        return jax.tree_util.tree_map_with_path(target, as_it_was(node)) if _has_changed(node) else node

    return jax.tree_util.tree_map_with_path(old, like, is_leaf=_is_state)


def migrate(like: PyTree, loaded: PyTree) -> PyTree:
    """What was loaded by `as_saved`, in the structure of `like`."""

    def new(path: KeyPath, wanted: PyTree, node: PyTree) -> PyTree:
        if isinstance(node, State):
            return _with_tables(node, lambda name, held: _new_table(held, wanted.store.data()[name].table))

        def leaf(inner: KeyPath, target: PyTree, array: PyTree) -> PyTree:
            matching.check_leaf(jax.tree_util.keystr(path + inner), {"type": type_of(array)}, target)
            return placed(array, target)

        return jax.tree_util.tree_map_with_path(leaf, wanted, brought_up_to_date(node)) if _has_changed(node) else node

    return jax.tree_util.tree_map_with_path(new, like, loaded, is_leaf=_is_state)


def as_it_was(state: Any) -> Any:
    """The state in the structure that it had in format 1. Its leaves are placeholders for the saved ones."""
    if isinstance(state, AveragedWindowState):
        state = state.replace(cursor=0, size=0)
    return state.replace(dropped=None)


def brought_up_to_date(old: Any) -> Any:
    """Today's state, from one that has the structure of format 1 and NumPy leaves."""
    state = old
    if isinstance(old, AveragedWindowState):
        rows = jax.tree.map(lambda rows: np.moveaxis(rows, old.size.ndim, -1).copy(), old.rows)
        cursor, size = (jax.tree.map(lambda r, n=n: _spread(n, r[..., 0]), rows) for n in (old.cursor, old.size))
        zeros = jax.tree.map(lambda rows: _zeros(rows[..., 0]), rows)
        return AveragedWindowState(rows, cursor, size, zeros)
    if CHANGED[type(old)] == "moments":
        state = old.replace(moments=map_nodes(_counted_by_element, old.moments))
    shaped = getattr(state, CHANGED[type(old)])
    return state.replace(dropped=map_nodes(lambda node: _zeros(jax.tree.leaves(node)[0]), shaped))


def _with_tables(state: State, change: Callable[[str, OrderedTable], Table]) -> State:
    """Changes each table whose data holds such states, as a buffer of policies with their normalizers does."""
    tables = {
        name: change(name, held)
        if any(map(_has_changed, jax.tree.leaves(held.table.columns, _has_changed)))
        else held.table
        for name, held in state.store.data().items()
    }
    return state.replace(store=state.store.with_data(tables))


def _table_as_saved(table: Table, name: str, saved: Json, batch: Shape) -> Table:
    """An abstract table whose rows have the structure of format 1, and the shapes and dtypes that were saved."""

    def kind(path: KeyPath, leaf: PyTree) -> tuple[Shape, DType]:
        dtype, _, shape = saved.get(name + jax.tree_util.keystr(path), type_of(leaf)).partition("[")
        is_unchanged = dtype == str(getattr(leaf, "dtype", ""))  # NumPy cannot parse the dtype of a key
        return tuple(json.loads("[" + shape)), leaf.dtype if is_unchanged else np.dtype(dtype)

    spec = jax.tree.map(
        lambda node: as_it_was(node) if _has_changed(node) else node, table.spec(), is_leaf=_has_changed
    )
    old = table.replace(columns=spec, kinds=tuple(kind(*pair) for pair in jax.tree_util.tree_leaves_with_path(spec)))
    return old.replace(
        columns=jax.tree.map(lambda x: jax.ShapeDtypeStruct(batch + x.shape, x.dtype), old.column_spec())
    )


def _new_table(old: OrderedTable, like: Table) -> Table:
    def convert(node: PyTree) -> PyTree:
        return brought_up_to_date(jax.device_get(node)) if _has_changed(node) else node

    axes = old.ring.count.ndim - 1
    rows = jax.tree.map(convert, over_batch(Table.in_order, axes)(*old), is_leaf=_has_changed)
    table: Table = jax.tree.map(placed, over_batch(like.from_order, axes)(old.ring, rows), like)
    return table


def _is_state(node: object) -> bool:
    return isinstance(node, State) or _has_changed(node)


def _has_changed(node: object) -> bool:
    return type(node) in CHANGED


def _counted_by_element(moments: Moments) -> Moments:
    return moments.replace(count=jax.tree.map(lambda part: _spread(part, moments.mean.high), moments.count))


def _spread(by_state: PyTree, like: PyTree) -> PyTree:
    """Repeats each state's one number for all its elements. The leading axes are those of a batch of states."""
    return np.broadcast_to(by_state.reshape(by_state.shape + (1,) * (like.ndim - by_state.ndim)), like.shape).copy()


def _zeros(like: PyTree) -> Sum:
    high: PyTree = np.zeros_like(like)
    return Sum(high, high.copy())
