"""The pure functions that `Stateful` runs together with the appends that wait, and the arguments that they take."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import Node, static
from jaxreplay.base.settings import Scalar, check_count, compiled
from jaxreplay.base.types import Count, PyTree, Shape
from jaxreplay.base.validation import check_key
from jaxreplay.buffers.queue import take_oldest
from jaxreplay.host.programs import Call
from jaxreplay.states.buffer_states import BufferState, QueueState, State

Update = Callable[[Any, Any], tuple[Any, Any, Any]]  # the user's, from a carry and a batch


class Key(Node):
    """A PRNG key of either kind as plain words, which JAX passes in and out of a program the fastest."""

    data: jax.Array
    impl: Any = static()

    @classmethod
    def of(cls, key: jax.Array) -> "Key":
        """A copy, which outlives a donation of the caller's."""
        check_key(key)
        return cls(jax.device_put(np.array(jax.random.key_data(key))), jax.random.key_impl(key))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Key":
        return cls.of(jax.random.wrap_key_data(jnp.array(saved["data"], jnp.uint32), impl=saved["impl"]))

    def as_json(self) -> dict[str, Any]:
        return {"data": self.data.tolist(), "impl": str(self.impl)}

    def typed(self) -> jax.Array:
        key: jax.Array = jax.random.wrap_key_data(self.data, impl=self.impl)
        return key

    @compiled
    def split(self) -> tuple["Key", jax.Array]:
        """The key to keep for next time, and one to use now."""
        following, key = jax.random.split(self.typed())
        return self.replace(data=jax.random.key_data(following)), key


class FlatBuffer(Node):
    """A buffer as its traceable settings, which are quicker to pass than the buffer."""

    leaves: list[PyTree]
    structure: Any = static()

    def buffer(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)


def sample(shape: Shape, replace: bool) -> Call:
    """Takes a `Key`, a `FlatBuffer` and `draw_options`. Gives the next `Key`, the batch and a count of spare items.

    That count says how many more items there are than `min_size`, or is -1 if there was too little to draw. With
    `epsilon=0` it is at most 0, since an update of priorities could leave no item that can be drawn.
    """
    return Call(_draw, (shape, replace))


def sample_steps(shape: Shape) -> Call:
    """Like `sample`."""
    return Call(_draw, (shape, None))


def learn(update: Update, shape: Shape, replace: bool, times: int, writes: bool) -> Call:
    """Like `sample`, with a carry after the arguments. It gives the carry and the stacked `aux` in place of a batch.

    `writes` says whether the buffer keeps priorities.
    """
    return Call(_learn, (update, shape, replace, times, writes), writes, has_users_code=True)


def updated(update: Update, carry: PyTree, batch: PyTree) -> tuple[PyTree, PyTree, PyTree]:
    results = update(carry, batch)
    if not (isinstance(results, tuple) and len(results) == 3):
        got = f"a tuple of {len(results)}" if isinstance(results, tuple) else type(results).__name__
        raise TypeError(
            f"update: expected it to return (carry, priorities, aux), got {got}. Either of the last two may be None."
        )
    return results


def draw_options(beta: Scalar | None, recent: Count | None) -> PyTree:
    """Both in fixed dtypes, so that one program serves all their values. `beta` has been checked."""
    if recent is not None:
        check_count("recent", recent)
    pairs = (beta, np.float32), (recent, np.int32)
    return [value if value is None or isinstance(value, jax.Array) else dtype(value) for value, dtype in pairs]


def take(n: int, partial: bool) -> Call:
    return Call(_take, (n, partial), writes=True)


def ask(method: str) -> Call:
    """Takes a `FlatBuffer`, and gives what a method of its buffer says of the state."""
    return Call(_ask, (method,))


def _draw(
    state: BufferState,
    key: Key,
    flat: FlatBuffer,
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
    has_mass = getattr(getattr(state, "sampler", None), "epsilon", 1) > 0
    spare = jnp.where(has_mass, state.count_items() - jnp.asarray(buffer.min_size, jnp.int32), 0)
    return key.replace(data=jnp.where(enough, following.data, key.data)), batch, jnp.where(enough, spare, -1)


def _learn(
    state: BufferState,
    key: Key,
    flat: FlatBuffer,
    beta: Scalar | None,
    recent: Count | None,
    carry: PyTree,
    update: Update,
    shape: Shape,
    replace: bool,
    times: int,
    writes: bool,
) -> PyTree:
    def one_round(before: PyTree, _: None) -> PyTree:
        carried, key, carry = before
        now = carried if writes else state
        key, batch, spare = _draw(now, key, flat, beta, recent, shape, replace)
        carry, priorities, aux = updated(update, carry, batch)
        if priorities is not None:
            now = flat.buffer()._prepare_update(now, batch.ids, priorities).apply(now)
        return (now if writes else None, key, carry), (aux, spare)

    start = state if writes else None, key, carry
    if times == 1:  # without a loop, the carry may change its types
        (new, key, carry), each = one_round(start, None)
        aux, spares = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), each)
    else:
        (new, key, carry), (aux, spares) = jax.lax.scan(one_round, start, length=times)
    result = key, (carry, aux), spares.min()
    return (new, result) if writes else result


def _take(state: QueueState, n: int, partial: bool) -> PyTree:
    return take_oldest(state, n=n, partial=partial)


def _ask(state: State, flat: FlatBuffer, method: str) -> PyTree:
    return getattr(flat.buffer(), method)(state)
