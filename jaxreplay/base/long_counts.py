"""Counts of 64 bits, which JAX lacks when x64 is off."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.base.types import Shape


class LongCount(NamedTuple):
    """`high * 2**32 + low`, in two uint32 arrays."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def zeros(cls, shape: Shape = ()) -> "LongCount":
        return cls(jnp.zeros(shape, jnp.uint32), jnp.zeros(shape, jnp.uint32))

    def plus(self, more: jax.Array) -> "LongCount":
        low = self.low + more.astype(jnp.uint32)
        return LongCount(self.high + (low < self.low).astype(jnp.uint32), low)

    def since(self, earlier: "LongCount") -> jax.Array:
        """The difference as a float32, which is rounded only after it is taken."""
        high = self.high - earlier.high - (self.low < earlier.low).astype(jnp.uint32)
        return high.astype(jnp.float32) * 2.0**32 + (self.low - earlier.low).astype(jnp.float32)
