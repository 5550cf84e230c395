"""The base of states and results, immutable pytrees that print shapes, and the checks of a given state."""

import dataclasses
import math
from typing import Any, dataclass_transform

import flax.struct
import jax

from jaxreplay.base.types import PyTree


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field of a `Node` that is part of its structure rather than a leaf."""
    return flax.struct.field(pytree_node=False, default=default)


@dataclass_transform(field_specifiers=(static,))
class Node(flax.struct.PyTreeNode, repr=False):
    """A `flax.struct` dataclass that prints its bytes and each leaf's shape and dtype."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__(repr=False)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:
        # JAX, NNX and Equinox fill pytrees with None and other placeholders, and then print them, often in an error.
        try:
            return self._describe()
        except Exception:
            return f"{type(self).__name__}(placeholders)"

    def _describe(self) -> str:
        return describe(self, shown=self)


def describe(node: Node, *facts: str, shown: PyTree) -> str:
    """The node's name, some facts and its bytes, then a line for each leaf of `shown`."""
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(node) if is_like_array(leaf))
    lines = [f"{type(node).__name__}({', '.join([*facts, f'bytes={size:,}'])})"]
    for path, leaf in jax.tree_util.tree_flatten_with_path(shown)[0]:
        what = f"{leaf.dtype}{list(leaf.shape)}" if is_like_array(leaf) else repr(leaf)
        lines.append(f"  {jax.tree_util.keystr(path).removeprefix('.') or 'data'}: {what}")
    return "\n".join(lines)


def is_like_array(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and isinstance(getattr(leaf, "shape", None), tuple)


def check_state(state: object, expected: type) -> None:
    """Catches another object's state, data in the state's place, and a state that was donated."""
    if not isinstance(state, expected):
        raise TypeError(
            f"state: expected the {expected.__name__} that init returned, got {type(state).__name__}. "
            "The state is the first argument."
        )
    if is_donated(state):
        raise ValueError(
            "state: it was donated to an earlier call, and is gone. Use the state that that call returned."
        )


def is_donated(state: PyTree) -> bool:
    arrays = (leaf for leaf in jax.tree.leaves(state) if not isinstance(leaf, jax.core.Tracer))
    return any(isinstance(array, jax.Array) and array.is_deleted() for array in arrays)


def check_made_with(name: str, made: object, setting: object, instead: str = "init a new one") -> None:
    """Requires a setting to be the one that the state shows."""
    if made != setting:
        raise ValueError(
            f"{name}: the state was made with {made!r}, got {setting!r}. Use a state with the settings that "
            f"made it, or {instead}. If it is a batch of states, use jax.vmap."
        )
