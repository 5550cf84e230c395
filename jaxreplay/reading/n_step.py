"""Several steps as one transition."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.base.numerics import float_dtype, select, widen
from jaxreplay.base.settings import Scalar
from jaxreplay.base.step import Transition
from jaxreplay.base.types import Count
from jaxreplay.reading.around import run_from, until_end
from jaxreplay.reading.stacks import Stacking, read_steps
from jaxreplay.storage.ring import Place, along_last_axis
from jaxreplay.storage.steps import Steps


class NStep(NamedTuple):
    data: Transition
    lengths: jax.Array
    discount: jax.Array


def read_n_step(steps: Steps, start: Place, stacking: Stacking, n: int, gamma: Scalar, horizon: Count | None) -> NStep:
    """From each item's first step, the next `n` or `horizon` steps as one, or fewer where the episode ends."""
    lengths = _lengths(steps, start, n, horizon)
    data = read_steps(steps, start, stacking, last=steps.ring.moved(start, lengths - 1) if n > 1 else None)
    rewards = (
        steps.reward.read(run_from(steps, start, n, lengths)) if n > 1 else jnp.expand_dims(data.reward, lengths.ndim)
    )
    return _summed(data, rewards, lengths, gamma)


def read_windows(
    steps: Steps, start: Place, stacking: Stacking, n: int, horizon: Count | None
) -> tuple[Transition, jax.Array]:
    """The single steps that make up each n-step transition, along a new axis, and how many there are.

    A transition of fewer than `n` steps repeats its last one.
    """
    lengths = _lengths(steps, start, n, horizon)
    offsets = jnp.minimum(along_last_axis(start, n), jnp.maximum(lengths - 1, 0)[..., None])
    place = steps.ring.moved(start.widened(), offsets)
    return read_steps(steps, place._replace(valid=jnp.broadcast_to(place.valid, offsets.shape)), stacking), lengths


def join_windows(stored: Transition, changed: Transition, lengths: jax.Array, gamma: Scalar) -> NStep:
    """Sums the steps from `read_windows` into transitions again, after the caller has `changed` them.

    If the change took away an episode's end, that step counts as truncated, since no later step belongs to it.
    """
    axis, n = lengths.ndim, stored.terminated.shape[-1]
    lost_end = (stored.terminated | stored.truncated) & ~changed.terminated
    changed = changed.replace(truncated=changed.truncated | lost_end)
    offsets = jax.lax.broadcasted_iota(jnp.int32, stored.terminated.shape, axis)
    lengths = jnp.minimum(lengths, 1 + jnp.min(jnp.where(changed.terminated | changed.truncated, offsets, n), -1))

    def at_last(leaf: jax.Array) -> jax.Array:
        last = widen(jnp.maximum(lengths - 1, 0), leaf)
        return (jnp.take_along_axis(leaf, last, axis, mode="clip") if n > 1 else leaf).squeeze(axis)

    data = jax.tree.map(lambda leaf: jax.lax.index_in_dim(leaf, 0, axis, keepdims=False), changed)
    last = {name: jax.tree.map(at_last, getattr(changed, name)) for name in ("next_obs", "terminated", "truncated")}
    return _summed(data.replace(**last), select(offsets < lengths[..., None], changed.reward, 0), lengths, gamma)


def _lengths(steps: Steps, start: Place, n: int, horizon: Count | None) -> jax.Array:
    lengths = until_end(steps, start, n)
    return lengths if horizon is None else jnp.minimum(lengths, jnp.maximum(jnp.asarray(horizon, jnp.int32), 1))


def _summed(data: Transition, rewards: jax.Array, lengths: jax.Array, gamma: Scalar) -> NStep:
    """`rewards` has an axis of steps after those of `lengths`, and is 0 beyond them."""
    dtype = float_dtype(rewards.dtype)
    rewards, discount = jnp.moveaxis(rewards.astype(dtype), lengths.ndim, -1), jnp.asarray(gamma, dtype)
    reward, n = rewards[..., 0], rewards.shape[-1]
    if n > 1:
        powers = jnp.cumprod(jnp.where(jnp.arange(n + 1) > 0, discount, 1))
        reward, discount = jnp.sum(rewards * jnp.broadcast_to(powers[:n], rewards.shape), -1), powers[lengths]
    return NStep(data.replace(reward=reward), lengths, jnp.where((lengths > 0) & ~data.terminated, discount, 0))
