"""What a checkpoint holds of each state, under names that outlive the states' private fields.

`docs/checkpoints.md` describes the format. To change a name or its meaning is to make a new version.
"""

from typing import Any

import jax
import numpy as np

from jaxreplay.buffers.rollout import RolloutState
from jaxreplay.buffers.state import BufferState
from jaxreplay.samplers.tree import Tree
from jaxreplay.storage.entries import Entries
from jaxreplay.storage.observations import Frames
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.steps import Steps
from jaxreplay.transition import Transition
from jaxreplay.validation import PyTree

VERSION = 1


def _is_tree(node: Any) -> bool:
    return isinstance(node, Tree)


def named_parts(tree: PyTree) -> dict[str, Any]:
    """Every leaf by its name in a checkpoint. A sum tree is one part, of which only the leaves are saved."""
    renamed = jax.tree.map(lambda node: _Named(_parts(node)) if _is_buffer(node) else node, tree, is_leaf=_is_buffer)
    parts = jax.tree_util.tree_leaves_with_path(renamed, is_leaf=_is_tree)
    return {jax.tree_util.keystr(path): part for path, part in parts}


def with_parts(like: PyTree, parts: dict[str, Any]) -> PyTree:
    """The inverse of `named_parts`, for a tree shaped `like`."""
    old, structure = jax.tree.flatten(like, is_leaf=_is_tree)
    names = {index: name for name, index in named_parts(jax.tree.unflatten(structure, range(len(old)))).items()}
    return jax.tree.unflatten(structure, [parts[names[index]] for index in range(len(old))])


def describe_states(tree: PyTree) -> dict[str, dict[str, Any]]:
    """For each buffer's state by its path: its settings, and what it stores, ready for JSON."""
    described = {}
    for path, state in jax.tree_util.tree_leaves_with_path(tree, is_leaf=_is_buffer):
        if _is_buffer(state):
            spec = state._spec()
            settings = {name: np.asarray(value).item() for name, value in state.settings}
            for where, leaf in jax.tree_util.tree_leaves_with_path(spec):
                settings["data" + jax.tree_util.keystr(where)] = f"{leaf.dtype}{list(leaf.shape)}"
            described[jax.tree_util.keystr(path)] = {"settings": settings, "example": _encode(spec)}
    return described


def decode_example(encoded: dict[str, Any]) -> PyTree:
    """The example that `describe_states` recorded. Raises `ValueError` if it had containers of the user's."""
    match encoded:
        case {"shape": shape, "dtype": dtype}:
            return jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype))
        case {"dict": pairs}:
            return {key: decode_example(value) for key, value in pairs}
        case {"list": values}:
            return [decode_example(value) for value in values]
        case {"tuple": values}:
            return tuple(decode_example(value) for value in values)
        case {"transition": fields}:
            return Transition(**decode_example(fields))
        case {"other": name}:
            raise ValueError(f"The saved data holds a {name}, which a file cannot rebuild. Call init(example) first.")
    return None


def _encode(spec: PyTree) -> dict[str, Any]:
    if isinstance(spec, jax.ShapeDtypeStruct) and isinstance(spec.dtype, np.dtype):
        return {"shape": list(spec.shape), "dtype": spec.dtype.name}
    if type(spec) is dict and all(type(key) in (str, int) for key in spec):
        return {"dict": [[key, _encode(value)] for key, value in spec.items()]}
    if type(spec) in (list, tuple):
        return {type(spec).__name__: [_encode(value) for value in spec]}
    if type(spec) is Transition:
        return {"transition": _encode(vars(spec))}
    return {} if spec is None else {"other": str(getattr(spec, "dtype", type(spec).__name__))}


@jax.tree_util.register_pytree_with_keys_class
class _Named:
    """Gives the parts of a state paths like `.steps.head`."""

    def __init__(self, parts: dict[str, PyTree]) -> None:
        self.parts = parts

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], tuple[str, ...]]:
        return [(jax.tree_util.GetAttrKey(name), part) for name, part in self.parts.items()], tuple(self.parts)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], parts: list[PyTree]) -> "_Named":
        return cls(dict(zip(names, parts, strict=True)))


def _is_buffer(node: Any) -> bool:
    return isinstance(node, BufferState | RolloutState)


def _parts(state: BufferState | RolloutState) -> dict[str, PyTree]:
    if isinstance(state, RolloutState):
        cells = {"data": state.table.columns, "written": state.written.columns}
        return cells | {"count": state.count, "next_step": state.next_step, "dropped": state.dropped}
    store, items, sampler = state.store, state.items, state.sampler
    parts = _cursor("steps", store.ring)
    parts |= {"data": store.table.columns} if isinstance(store, Entries) else _steps(store)
    parts |= {"position": items.position, "pending": items.pending, "splits": state.splits}
    if items.starts is not None:
        parts |= _cursor("items", items.starts.ring) | {"items.start": items.starts.step_row.columns}
    if sampler is not None:
        parts |= {"priorities": sampler.values, "masses": sampler.masses, "offered_priorities": sampler.maxima}
        parts |= {"pending_priorities": sampler.waiting, "max_priority": sampler.max_priority}
        parts |= {"alpha": sampler.alpha, "epsilon": sampler.epsilon}
    return parts


def _steps(steps: Steps) -> dict[str, PyTree]:
    parts = {f"data.{name}": getattr(steps, name).columns for name in ("action", "reward", "extras")}
    parts["ending"], kept = steps.ending.columns, steps.observations
    if not isinstance(kept, Frames):
        return parts | {"data.obs": kept.obs.columns, "data.next_obs": kept.next_obs.columns}
    parts |= _cursor("frames", kept.ring) | {"frames.data": kept.obs.columns, "frames.newest": kept.newest}
    return parts | {"frames.of_step": kept.frame.columns, "frames.first_step": kept.first_step.columns}


def _cursor(name: str, ring: Ring) -> dict[str, PyTree]:
    return {f"{name}.head": ring.head, f"{name}.count": ring.count, f"{name}.lap": ring.lap}
