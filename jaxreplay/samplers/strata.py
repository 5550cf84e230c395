"""The random numbers of a stratified batch."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.types import Shape
from jaxreplay.samplers.integers import word


def stratify(key: jax.Array, shape: Shape, depth: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The arguments of `Tree.descend`. Along the last axis, the rows share out `[0, 1]` in equal strata."""
    # Each row takes two words from the key, and stretches them into one draw for each level of the tree. The first row
    # of a batch makes two more, which shuffle the strata.
    seed, stride = jnp.unstack(jax.random.bits(key, (2, *shape), jnp.uint32))
    level = jax.lax.broadcasted_iota(jnp.uint32, (depth, *shape), 0)
    draws = (word(seed[None], stride[None], level) >> 8).astype(jnp.float32) * 2.0**-24
    before, after = (word(seed[..., :1], stride[..., :1], n) for n in (depth, depth + 1))
    stratum = shuffled(shape, before, after).astype(jnp.float32)
    return stratum / shape[-1], (stratum + 1) / shape[-1], draws


def shuffled(shape: Shape, before: jax.Array, after: jax.Array) -> jax.Array:
    """The stratum of each row. A fixed shuffle between two random rotations makes each as likely, without a sort."""
    size = shape[-1]
    shuffle = jnp.asarray(np.random.default_rng(size).permutation(size), jnp.uint32)
    row = jax.lax.broadcasted_iota(jnp.uint32, shape, len(shape) - 1)
    return (shuffle[(row + before % size) % size] + after % size) % size
