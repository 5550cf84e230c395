"""Several steps as one transition."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.base.numerics import float_dtype
from jaxreplay.base.settings import Scalar
from jaxreplay.base.step import Transition
from jaxreplay.base.types import Count
from jaxreplay.reading.around import run_from, until_end
from jaxreplay.reading.stacks import Stacking, read_steps
from jaxreplay.storage.ring import Place
from jaxreplay.storage.steps import Steps


class NStep(NamedTuple):
    data: Transition
    lengths: jax.Array
    discount: jax.Array


def read_n_step(steps: Steps, start: Place, stacking: Stacking, n: int, gamma: Scalar, horizon: Count | None) -> NStep:
    """From each item's first step, the next `n` or `horizon` steps as one, or fewer where the episode ends."""
    lengths = until_end(steps, start, n)
    if horizon is not None:
        lengths = jnp.minimum(lengths, jnp.maximum(jnp.asarray(horizon, jnp.int32), 1))
    data = read_steps(steps, start, stacking, last=steps.ring.moved(start, lengths - 1) if n > 1 else None)

    dtype = float_dtype(data.reward.dtype)
    reward, discount = data.reward.astype(dtype), jnp.asarray(gamma, dtype)
    if n > 1:
        powers = jnp.cumprod(jnp.where(jnp.arange(n + 1) > 0, discount, 1))
        rewards = steps.reward.read(run_from(steps, start, n, lengths))
        rewards = jnp.moveaxis(rewards.astype(dtype), lengths.ndim, -1)
        reward, discount = jnp.sum(rewards * jnp.broadcast_to(powers[:n], rewards.shape), -1), powers[lengths]
    return NStep(data.replace(reward=reward), lengths, jnp.where(start.valid & ~data.terminated, discount, 0))
