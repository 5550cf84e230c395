"""Every item alike."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxreplay.base.loops import count_leading
from jaxreplay.base.settings import Scalar
from jaxreplay.base.types import Shape
from jaxreplay.samplers.base import Chances, Sampler, SamplerState
from jaxreplay.samplers.integers import below, distinct_below
from jaxreplay.storage.ring import Place, Ring


@dataclasses.dataclass(frozen=True)
class Uniform(Sampler):
    """Draws independently and uniformly over the items, however unevenly environments are filled.

    It alone takes `replace=False` and `recent` in `sample`. Neither makes a pass over the buffer:
    `replace=False` sorts the draws, and `recent` is free.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxreplay as jxr
        >>> buffer = jxr.ItemBuffer(8, sampler=jxr.Uniform())
        >>> state = buffer.extend(buffer.init(0), jnp.arange(6))
        >>> sorted(buffer.sample(state, jax.random.key(0), 3, replace=False, recent=3).data.tolist())
        [3, 4, 5]
    """

    def _init(self, ring: Ring, most_pending: int) -> "Alike":
        return ALIKE

    def _beta(self, override: Scalar | None) -> Scalar:
        return 1.0


class Alike(SamplerState):
    """The state of `Uniform`, which has no leaves.

    A draw is a *number* below the count of all items, which are numbered environment after environment.
    """

    def draw(self, ring: Ring, key: jax.Array, shape: Shape, replace: bool) -> Place:
        number = below(key, ring.size, shape) if replace else _distinct_numbers(key, ring.size, shape)
        return _item_numbered(ring, number)

    def chances(self, ring: Ring, place: Place) -> Chances:
        ones = jnp.ones(place.row.shape, jnp.float32)
        size = jnp.maximum(ring.size, 1).astype(jnp.float32)
        return Chances(place, ones / size, -jnp.log(size), ones, jnp.log(size))

    def drawable(self, ring: Ring) -> jax.Array:
        return ring.size

    def default_priority(self) -> jax.Array:
        return jnp.ones((), jnp.float32)


ALIKE = Alike()  # type: ignore[no-untyped-call]  # mypy gives a dataclass without fields no constructor


def _distinct_numbers(key: jax.Array, size: jax.Array, shape: Shape) -> jax.Array:
    """As many whole batches as there are items for are distinct together, and then the next so many."""
    together = jnp.maximum(size // shape[-1], 1) * shape[-1]
    return distinct_below(key, size, math.prod(shape), together).reshape(shape)


def _item_numbered(ring: Ring, number: jax.Array) -> Place:
    # Environment e has the numbers from `stops[e - 1]` to just below `stops[e]`, and its newest item has the last.
    stops = jnp.cumsum(ring.count, dtype=jnp.int32)
    env = count_leading(lambda env: stops[env] <= number, ring.num_envs - 1, number, stops)
    from_head = jnp.minimum(number - stops[env], 0)  # it is negative if there is such an item
    return Place(ring.shift(ring.head[env], from_head), env, from_head < 0)
