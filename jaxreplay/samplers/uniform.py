"""Every item alike."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxreplay.loops import count_leading, read_first
from jaxreplay.samplers.base import Chances, Sampler
from jaxreplay.samplers.integers import below, distinct_below
from jaxreplay.settings import Scalar
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.validation import Shape


@dataclasses.dataclass(frozen=True)
class Uniform(Sampler):
    """Draws independently and uniformly over the items, however unevenly environments are filled.

    It alone takes `replace=False` and `recent` in `sample`. Neither makes a pass over the buffer:
    `replace=False` sorts the draws, and `recent` is free.

    Examples:
        >>> import jaxreplay as jxr
        >>> buffer = jxr.ItemBuffer(8, sampler=Uniform())
        >>> state = buffer.extend(buffer.init(0), jnp.arange(6))
        >>> sorted(buffer.sample(state, jax.random.key(0), 3, replace=False, recent=3).data.tolist())
        [3, 4, 5]
    """

    def _init(self, ring: Ring, most_pending: int) -> None:
        return None

    def _draw(self, state: None, ring: Ring, key: jax.Array, shape: Shape, replace: bool) -> Place:
        if replace:
            rank = below(key, ring.size, shape)
        else:
            # As many batches as there are items for are distinct together.
            run = jnp.maximum(ring.size // shape[-1], 1) * shape[-1]
            rank = distinct_below(key, ring.size, math.prod(shape), run).reshape(shape)
        through = jnp.cumsum(ring.count, dtype=jnp.int32)
        env = count_leading(lambda env: through[env] <= rank, len(through) - 1, rank, through)
        row = ring.shift(ring.head[env], jnp.minimum(rank - through[env], 0))
        _, row = read_first(lambda _: (), row, ())  # computed once, rather than in each of the batch's fields
        return Place(row, env, jnp.broadcast_to(ring.size > 0, shape))

    def _chances(self, state: None, ring: Ring, place: Place) -> Chances:
        ones = jnp.ones(place.row.shape, jnp.float32)
        size = jnp.maximum(ring.size, 1).astype(jnp.float32)
        return Chances(place, ones / size, -jnp.log(size), ones)

    def _drawable(self, state: None, ring: Ring) -> jax.Array:
        return ring.size

    def _max_priority(self, state: None) -> jax.Array:
        return jnp.ones((), jnp.float32)

    def _beta(self, override: Scalar | None) -> Scalar:
        return 1.0
