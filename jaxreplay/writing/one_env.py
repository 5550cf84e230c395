"""Appends to one environment of many, at a cost that does not depend on how many there are.

The usual append runs on a *narrowed* state. That has the whole tables and trees, but only this environment's part of
each array that has an entry for each, such as the cursors of the rings.
"""

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import Node
from jaxreplay.base.ordering import read_first
from jaxreplay.base.settings import compiled, is_concrete
from jaxreplay.base.types import PyTree, Shape
from jaxreplay.items.offers import Items
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.observations import Frames
from jaxreplay.storage.ring import OneRing, Ring
from jaxreplay.storage.store import Noted
from jaxreplay.storage.timeline import Timeline
from jaxreplay.writing import appends
from jaxreplay.writing.write import Append, Write

# The fields whose arrays have an axis for the environments, and that axis.
_BY_ENV: dict[type, dict[str, int]] = {
    Ring: {"head": 0, "count": 0, "lap": 0},
    Timeline: {"position": 0},
    Frames: {"newest": 0},
    Items: {"phase": 0, "pending": 0},
    Priorities: {"waiting": 1},
}


def check_env(env: Any, envs: Shape) -> int:
    if not envs:
        raise TypeError("env: this buffer has no num_envs, so there is no environment to choose. Leave env out.")
    if isinstance(env, bool) or np.shape(env) or np.asarray(env).dtype.kind not in "iu":
        raise TypeError(f"env: expected one int, got {env!r}. For several environments, use mask.")
    if not 0 <= env < envs[0]:
        raise ValueError(f"env: expected 0 to {envs[0] - 1} for num_envs={envs[0]}, got {env}.")
    return operator.index(env)


def without_envs(buffer: Any) -> Any:
    """A stand-in for the buffer that finds the example in steps without an axis for environments."""
    alone = copy.copy(buffer)
    vars(alone)["num_envs"] = None
    return alone


def add(state: BufferState, env: int, prepare: Callable[[BufferState], Write]) -> Append:
    """`prepare` checks the call as for a buffer without `num_envs`.

    Each row of the result is `Noted` with the environment. So two of these can be joined only if that is the same.
    """
    store = state.timeline
    if is_concrete(store.position):
        store = store.replace(position=np.array(store.position)[env : env + 1])
    settings = tuple((name, None if name == "num_envs" else value) for name, value in state.settings)
    data, mask, priorities = prepare(state.replace(store=store, settings=settings)).arguments
    return Append(_append, (Noted(data, np.full(mask.shape, env, np.int32)), mask, priorities))


@compiled
def _append(state: BufferState, rows: Noted, mask: jax.Array, priorities: jax.Array | None) -> BufferState:
    if not mask.size:
        return state
    whole = _arrays_by_env(state)

    def read(env: jax.Array) -> list[jax.Array]:
        return [jax.lax.dynamic_slice_in_dim(array, env, 1, axis) for array, axis in whole]

    parts, env = read_first(read, jnp.ravel(rows.note)[0], state)
    narrowed = _with_arrays(state, parts, lambda ring: OneRing(**vars(ring), env=env))
    after = appends.append(narrowed, rows.data, mask, priorities)
    pairs = zip(whole, _arrays_by_env(after), strict=True)
    arrays = [jax.lax.dynamic_update_slice_in_dim(array, part, env, axis) for (array, axis), (part, _) in pairs]
    return _with_arrays(after, arrays, OneRing.as_ring)


def _arrays_by_env(state: BufferState) -> list[tuple[jax.Array, int]]:
    found: list[tuple[jax.Array, int]] = []
    _mapped(state, lambda array, axis: found.append((array, axis)), lambda ring: ring)
    return found


def _with_arrays(state: BufferState, arrays: list[jax.Array], each_ring: Callable[[Any], Ring]) -> BufferState:
    """The inverse of `_arrays_by_env`."""
    remaining = iter(arrays)
    new: BufferState = _mapped(state, lambda *_: next(remaining), each_ring)
    return new


def _mapped(node: PyTree, each_array: Callable[[jax.Array, int], Any], each_ring: Callable[[Any], Ring]) -> PyTree:
    if not isinstance(node, Node):
        return node
    axes = next((axes for kind, axes in _BY_ENV.items() if isinstance(node, kind)), {})

    def field(name: str) -> PyTree:
        if name in axes:
            return jax.tree.map(lambda array: each_array(array, axes[name]), getattr(node, name))
        return _mapped(getattr(node, name), each_array, each_ring)

    new = node.replace(**{each.name: field(each.name) for each in dataclasses.fields(node)})
    return each_ring(new) if isinstance(new, Ring) else new
