"""The actor's side of frame stacking."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.node import Node, check_made_with, check_state
from jaxreplay.settings import Settings, check_size, compiled
from jaxreplay.validation import PyTree, spec_of, validate, validate_flags


class FrameStackState(Node):
    """The latest frames of one environment. Read them with `FrameStack.read`."""

    frames: PyTree  # leaves [length, ...], oldest first


@dataclasses.dataclass(frozen=True)
class FrameStack(Settings):
    """The latest `length` observations of one environment, oldest first and zeros before the episode.

    Reset it at every `terminated` or `truncated`, and it equals what a buffer with
    `frame_stack=length` rebuilds from single frames. Use `jax.vmap` for many environments.

    Attributes:
        length: The frames in a stack, on a new first axis of every leaf.

    Examples:
        >>> stack = FrameStack(3)
        >>> state = stack.update(stack.init(1), 2, reset=False)
        >>> stack.read(state).tolist(), stack.read(stack.update(state, 7, reset=True)).tolist()
        ([0, 1, 2], [0, 0, 7])
    """

    length: int

    def __post_init__(self) -> None:
        check_size("length", self.length)

    def init(self, obs: PyTree) -> FrameStackState:
        """The stack at the first observation of an episode."""
        zeros = jax.tree.map(lambda leaf: jnp.zeros((self.length, *leaf.shape), leaf.dtype), spec_of("obs", obs))
        return self.update(FrameStackState(zeros), obs, reset=True)

    def update(self, state: FrameStackState, obs: PyTree, *, reset: Any) -> FrameStackState:
        """Appends the observation to act on next. With `reset`, it is the first of a new episode."""
        frame = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), self._frames(state))
        return _push(state, validate("obs", obs, frame), validate_flags("reset", reset, ()))

    def read(self, state: FrameStackState) -> PyTree:
        """The stack: each leaf of the observation as `[length, ...]`."""
        # A copy, which outlives a donation of the state.
        return jax.tree.map(jnp.copy, self._frames(state))

    def _frames(self, state: FrameStackState) -> PyTree:
        check_state(state, FrameStackState)
        for leaf in jax.tree.leaves(state.frames):
            check_made_with("length", leaf.shape[0], self.length)
        return state.frames


@compiled
def _push(state: FrameStackState, obs: PyTree, reset: jax.Array) -> FrameStackState:
    def push(frames: jax.Array, frame: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.where(reset, jnp.zeros_like(frames[1:]), frames[1:]), frame[None]])

    return FrameStackState(jax.tree.map(push, state.frames, obs))
