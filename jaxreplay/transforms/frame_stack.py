"""The actor's side of frame stacking."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, check_made_with, check_state
from jaxreplay.base.settings import Settings, check_choice, check_size, compiled
from jaxreplay.base.sharding import gathered, is_split
from jaxreplay.base.types import ArrayLike, Padding, PyTree
from jaxreplay.base.validation import spec_of, validate, validate_flags


class FrameStackState(Node):
    """The latest frames of one environment. Read them with `FrameStack.read`."""

    frames: PyTree  # leaves [length, ...], oldest first


@dataclasses.dataclass(frozen=True)
class FrameStack(Settings):
    """Stacks the latest `length` observations of one environment, oldest first, for the agent to act on.

    Reset it at every `terminated` or `truncated`, and it equals what a buffer with `frame_stack=length` and
    `frame_padding=padding` rebuilds from single frames. Use `jax.vmap` for many environments.

    Attributes:
        length: How many frames a stack has, on a new first axis of every leaf.
        padding: What stands for the frames before the episode's start. "zeros" gives zeros, and "edge" repeats its
            first frame, as Gymnasium's `FrameStackObservation` does by default.

    Examples:
        >>> import jaxreplay as jxr
        >>> stack = jxr.FrameStack(3)
        >>> state = stack.update(stack.init(1), 2, reset=False)
        >>> stack.read(state).tolist(), stack.read(stack.update(state, 7, reset=True)).tolist()
        ([0, 1, 2], [0, 0, 7])
    """

    length: int
    _: dataclasses.KW_ONLY
    padding: Padding = "zeros"

    def __post_init__(self) -> None:
        check_size("length", self.length)
        check_choice("padding", self.padding, ("zeros", "edge"))

    def init(self, obs: PyTree) -> FrameStackState:
        """Makes the state at the start of an episode.

        Args:
            obs: The episode's first observation, which is any pytree of arrays `[*S]` without batch axes.
        """
        zeros = jax.tree.map(lambda leaf: jnp.zeros((self.length, *leaf.shape), leaf.dtype), spec_of("obs", obs))
        return self.update(FrameStackState(zeros), obs, reset=True)

    def update(self, state: FrameStackState, obs: PyTree, *, reset: ArrayLike) -> FrameStackState:
        """Appends the observation to act on next, and returns the new state.

        Args:
            state: What `init` or an earlier update returned.
            obs: One observation like that given to `init`, with leaves `[*S]`.
            reset: A bool scalar, true if `obs` is the first of a new episode.
        """
        frame = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), self._frames(state))
        return _push(state, validate("obs", obs, frame), validate_flags("reset", reset, ()), padding=self.padding)

    def read(self, state: FrameStackState) -> PyTree:
        """Returns the stack, as a pytree like an observation with leaves `[length, *S]`, oldest frame first."""
        # The result is a copy, so it stays usable after the state is donated.
        return jax.tree.map(jnp.copy, self._frames(state))

    def _frames(self, state: FrameStackState) -> PyTree:
        check_state(state, FrameStackState)
        for leaf in jax.tree.leaves(state.frames):
            check_made_with("length", leaf.shape[0], self.length)
        return state.frames


@compiled
def _push(state: FrameStackState, obs: PyTree, reset: jax.Array, *, padding: Padding) -> FrameStackState:
    def push(frames: jax.Array, frame: jax.Array) -> jax.Array:
        frame = frame if is_split(frames) else gathered(frame)
        before_start = frame[None] if padding == "edge" else jnp.zeros_like(frames[1:])
        return jnp.concatenate([jnp.where(reset, before_start, frames[1:]), frame[None]])

    return FrameStackState(jax.tree.map(push, state.frames, obs))
