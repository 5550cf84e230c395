"""The check that a state is one that a buffer could have made."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import check_made_with, check_state
from jaxreplay.base.numerics import default_float
from jaxreplay.base.settings import Static
from jaxreplay.base.types import DType, Shape
from jaxreplay.states.buffer_states import BufferState, FixedSettings, State
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.table import Table


class Maker(Protocol):
    """What the check of a state needs of a buffer."""

    @property
    def _fixed_settings(self) -> FixedSettings: ...

    def _init(self, *, spec: Static, layout: Layout) -> State: ...


def instead_of(state: State, setting: str) -> str:
    """What to do for a state with another value of a setting."""
    converts = isinstance(state, BufferState) and setting != "frame_stack" and not setting.startswith("data")
    return "move its data with jaxreplay.convert(state, old_buffer, new_buffer)" if converts else "init a new one"


def check_settings(state: State, made_with: FixedSettings, buffer: Maker) -> None:
    for (name, ours), (_, theirs) in zip(buffer._fixed_settings, made_with, strict=False):
        check_made_with(name, theirs, ours, instead_of(state, name))


def check_buffer_state(state: State, kind: type[State], buffer: Maker) -> None:
    """Requires one state of this kind, made by a buffer with these settings."""
    check_state(state, kind)
    if state.shards and state.batch_shape:
        raise TypeError(
            "state: expected one that this buffer's init made, got that of a Sharded. Use it with that Sharded, "
            "also as the source of jaxreplay.convert."
        )
    check_settings(state, state.settings, buffer)
    if state.batch_shape:
        raise ValueError(
            f"state: expected one state, got a batch of shape {state.batch_shape}. Use jax.vmap, "
            "or pick one with jax.tree.map(lambda leaf: leaf[0], state)."
        )
    leaves, structure = jax.tree.flatten(state)
    types = tuple((x.shape, x.dtype) if hasattr(x, "dtype") else ((), jnp.result_type(x)) for x in leaves)
    _check_arrays(jax.tree.structure(buffer), structure, types, x64=default_float() == np.float64)


@functools.lru_cache(256)
def _check_arrays(buffer: Any, structure: Any, types: tuple[tuple[Shape, DType], ...], *, x64: bool) -> None:
    """Other tools, such as `flax.serialization`, put saved arrays into any state without comparing their shapes."""
    state = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*pair) for pair in types])
    spec = state.store.spec()
    if not x64 and any(jax.dtypes.canonicalize_dtype(x.dtype, True) != x.dtype for x in jax.tree.leaves(spec)):
        raise ValueError("state: it holds 64-bit data, which JAX would narrow. Set jax_enable_x64.")
    table = next(x for x in jax.tree.leaves(state, lambda node: isinstance(node, Table)) if isinstance(x, Table))
    maker = jax.tree.unflatten(buffer, [1] * buffer.num_leaves)
    expected = jax.eval_shape(functools.partial(maker._init, spec=Static.of(spec), layout=table.layout))
    ours, theirs = (
        {jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}" for path, x in jax.tree_util.tree_leaves_with_path(s)}
        for s in (expected, state)
    )
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            raise ValueError(
                f"state{path}: expected {ours.get(path)}, got {theirs.get(path)}. Its arrays come from a buffer with "
                "another capacity, num_envs or other setting, or for other data. Restore them into a state like the "
                "one that was saved; jaxreplay.load compares every setting."
            )
