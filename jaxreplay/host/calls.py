"""The pure functions that `Stateful` runs together with the appends that wait, and the arguments that they take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import Node, static
from jaxreplay.base.settings import Scalar, check_count, compiled, env_shape
from jaxreplay.base.step import Transition
from jaxreplay.base.types import Count, PyTree, Shape
from jaxreplay.base.validation import check_key, spec_of
from jaxreplay.buffers.queue import take_oldest
from jaxreplay.host.in_place_state import Call
from jaxreplay.states.buffer_states import BufferState, QueueState, State


class Key(Node):
    """A PRNG key of either kind as plain words, which JAX passes in and out of a program the fastest."""

    data: jax.Array
    impl: Any = static()

    @classmethod
    def of(cls, key: jax.Array) -> "Key":
        """A copy, which outlives a donation of the caller's."""
        check_key(key)
        return cls(jax.device_put(np.array(jax.random.key_data(key))), jax.random.key_impl(key))

    def typed(self) -> jax.Array:
        key: jax.Array = jax.random.wrap_key_data(self.data, impl=self.impl)
        return key

    @compiled
    def split(self) -> tuple["Key", jax.Array]:
        """Its successor, and a key to use."""
        following, key = jax.random.split(self.typed())
        return self.replace(data=jax.random.key_data(following)), key


class Flat(Node):
    """A buffer as its traceable settings, which are quicker to pass than the buffer."""

    leaves: list[PyTree]
    structure: Any = static()

    def buffer(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)


def sample(shape: Shape, replace: bool) -> Call:
    """Takes a `Key`, a `Flat` and `draw_options`. Gives the next `Key`, the batch and the spare items.

    Those are -1 if there was too little, and 0 if an update of priorities could take every item's mass away.
    """
    return Call(_draw, (shape, replace))


def sample_steps(shape: Shape) -> Call:
    """Like `sample`."""
    return Call(_draw, (shape, None))


def draw_options(beta: Scalar | None, recent: Count | None) -> PyTree:
    if recent is not None:
        check_count("recent", recent)
    pairs = (beta, np.float32), (recent, np.int32)
    return [value if value is None or isinstance(value, jax.Array) else dtype(value) for value, dtype in pairs]


def take(n: int) -> Call:
    return Call(_take, (n,), writes=True)


def ask(method: str) -> Call:
    """Takes a `Flat`, and gives what a method of its buffer says of the state."""
    return Call(_ask, (method,))


def check_first_steps(data: PyTree, num_envs: int | None, many: bool) -> None:
    """Catches what `init` would blame on an example that the caller never gave."""
    if isinstance(getattr(data, "transition", None), Transition) and not isinstance(data, Transition):
        raise TypeError(
            f"data: expected a Transition, got {type(data).__name__}. Call add(step.transition, mask=step.mask)."
        )
    if not isinstance(data, Transition):
        return
    shape = () if isinstance(data.terminated, bool) else getattr(data.terminated, "shape", None)
    axes = ["T"] * many + [str(n) for n in env_shape(num_envs)]
    if shape is not None and len(shape) != len(axes):
        raise ValueError(
            f"data.terminated: expected shape [{', '.join(axes)}] for num_envs={num_envs}, got shape {shape}. "
            "Give the buffer the num_envs of a vector environment, also if that is 1, and none for a single one. "
            "add takes one step of each environment, and extend many along a leading time axis."
        )


def example_from(data: PyTree, leading_axes: int) -> PyTree:
    """The shapes and dtypes of one step of a first write."""
    spec = spec_of("data", data)
    if leading_axes and type(data) is list:
        raise TypeError(
            "data: a list is one pytree here, not a list of steps. Stack the steps along a leading axis, "
            "or call init(example) first if each step is a list."
        )
    for path, leaf in jax.tree_util.tree_leaves_with_path(spec):
        if leaf.ndim < leading_axes:
            raise ValueError(
                f"data{jax.tree_util.keystr(path)}: expected {leading_axes} leading axes for time and "
                f"environments, got shape {leaf.shape}. Stack every leaf alike."
            )
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[leading_axes:], leaf.dtype), spec)


def _draw(
    state: BufferState,
    key: Key,
    flat: Flat,
    beta: Scalar | None,
    recent: Count | None,
    shape: Shape,
    replace: bool | None,
) -> PyTree:
    buffer, (following, used) = flat.buffer(), key.split()
    if replace is None:
        batch = buffer.sample_steps(state, used, shape, recent=recent)
    else:
        batch = buffer.sample(state, used, shape, beta=beta, replace=replace, recent=recent)
    enough = batch.valid.all()
    # A mass is at least `epsilon ** alpha`, and one that is positive never rounds to 0.
    has_mass = getattr(state.sampler, "epsilon", 1) > 0
    spare = jnp.where(has_mass, state.count_items() - jnp.asarray(buffer.min_size, jnp.int32), 0)
    return key.replace(data=jnp.where(enough, following.data, key.data)), batch, jnp.where(enough, spare, -1)


def _take(state: QueueState, n: int) -> PyTree:
    return take_oldest(state, n=n)


def _ask(state: State, flat: Flat, method: str) -> PyTree:
    return getattr(flat.buffer(), method)(state)
