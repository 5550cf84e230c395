"""How a manifest names a pytree's parts and describes a buffer's state. `docs/checkpoints.md` has the whole format.

A change to a name or its meaning, here or in a state's records, needs a new `VERSION`.
"""

import collections
from typing import Any

import jax
import numpy as np

from jaxreplay.base.step import Transition
from jaxreplay.base.types import PyTree
from jaxreplay.states.buffer_states import State

VERSION = 2

Json = dict[str, Any]


def is_state(node: object) -> bool:
    return isinstance(node, State)


def named_parts(tree: PyTree) -> dict[str, PyTree]:
    """Each leaf by its path. A buffer's state counts as one leaf."""
    parts = jax.tree_util.tree_leaves_with_path(tree, is_leaf=is_state)
    named = {jax.tree_util.keystr(path): part for path, part in parts}
    if len(named) < len(parts):
        twice = collections.Counter(jax.tree_util.keystr(path) for path, _ in parts).most_common(1)[0][0]
        raise ValueError(
            f"Several leaves have the path {twice}, by which a checkpoint finds one. Give them distinct keys."
        )
    return named


def owners(manifest: Json) -> dict[str, str]:
    """For each saved array that belongs to a buffer's state, the path of that state."""
    return {name: path for path in manifest["states"] for name in manifest["leaves"] if name.startswith(path + ".")}


def plans(manifest: Json) -> dict[str, Json]:
    """For each saved array, its shape and dtype and where its pieces are."""
    return {name: entry["array"] for name, entry in manifest["leaves"].items() if "array" in entry}


def describe_state(state: State) -> Json:
    """A state's settings, and the structure, shapes and dtypes of one step of its data."""
    spec = state.store.spec()
    settings = {name: np.asarray(value).item() for name, value in state.whole_settings}
    for where, leaf in jax.tree_util.tree_leaves_with_path(spec):
        settings["data" + jax.tree_util.keystr(where)] = f"{leaf.dtype}{list(leaf.shape)}"
    return {"settings": settings, "example": encode_example(spec)} | ({"shards": state.shards} if state.shards else {})


def decode_example(encoded: Json) -> PyTree:
    """The example that `describe_state` recorded. Raises `ValueError` if it had containers of the user's."""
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


def encode_example(spec: PyTree) -> Json:
    """The containers, shapes and dtypes of a pytree."""
    if isinstance(spec, jax.ShapeDtypeStruct) and isinstance(spec.dtype, np.dtype):
        return {"shape": list(spec.shape), "dtype": spec.dtype.name}
    if type(spec) is dict and all(type(key) in (str, int) for key in spec):
        return {"dict": [[key, encode_example(value)] for key, value in spec.items()]}
    if type(spec) in (list, tuple):
        return {type(spec).__name__: [encode_example(value) for value in spec]}
    if type(spec) is Transition:
        return {"transition": encode_example(vars(spec))}
    return {} if spec is None else {"other": str(getattr(spec, "dtype", type(spec).__name__))}
