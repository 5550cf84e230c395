"""Numbers as distributions over fixed bins, for a critic that classifies."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.settings import Settings, compiled, is_concrete
from jaxreplay.base.types import ArrayLike
from jaxreplay.base.validation import validate_floats


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class TwoHot(Settings, leaves=("bins",)):
    """Encodes a number as probabilities of its two neighbouring bins, whose mean is that number.

    It serves a critic that classifies, as in DreamerV3. It compares and hashes by value.

    Attributes:
        bins: The `N` values of the bins, `[N]`. They are two or more finite numbers that increase, at any spacing.

    Examples:
        >>> import jaxreplay as jxr
        >>> two_hot = jxr.TwoHot([-2, 0, 2, 4])
        >>> probabilities = two_hot.encode([0.5, 9])
        >>> probabilities.tolist()
        [[0.0, 0.75, 0.25, 0.0], [0.0, 0.0, 0.0, 1.0]]
        >>> two_hot.decode(probabilities).tolist()
        [0.5, 4.0]
    """

    bins: Any

    def __init__(self, bins: ArrayLike) -> None:
        given: Any = validate_floats("bins", bins)
        if given.ndim != 1 or len(given) < 2:
            raise ValueError(f"bins: expected two or more along one axis, got shape {given.shape}.")
        if is_concrete(given):
            given = np.broadcast_to(np.array(given), given.shape)  # read-only
            with np.errstate(over="ignore"):
                rounded = given.astype(np.float32)
            if not (np.isfinite(rounded).all() and (rounded[:-1] < rounded[1:]).all()):
                raise ValueError(f"bins: expected finite numbers that increase in float32, got {rounded}.")
        vars(self).update(bins=given)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TwoHot) and np.array_equal(self.bins, other.bins)

    def __hash__(self) -> int:
        return hash(tuple(np.asarray(self.bins).tolist()))

    def encode(self, x: ArrayLike) -> jax.Array:
        """Turns numbers `[*B]` into probabilities `[*B, N]`. A number beyond the bins goes wholly to the nearest."""
        return self._encode(validate_floats("x", x))

    def decode(self, probabilities: ArrayLike) -> jax.Array:
        """Turns probabilities `[*B, N]` into their means `[*B]`.

        Equal probabilities over bins that mirror each other around 0 give exactly 0.
        """
        given = validate_floats("probabilities", probabilities)
        if given.shape[-1:] != self.bins.shape:
            raise ValueError(f"probabilities: expected a last axis of {len(self.bins)} bins, got shape {given.shape}.")
        return self._decode(given)

    @compiled
    def _encode(self, x: jax.Array) -> jax.Array:
        bins = self.bins.astype(x.dtype)
        x = jnp.clip(x, bins[0], bins[-1])
        lower = jnp.searchsorted(bins[1:-1], x, side="right", method="compare_all")
        upper_share = ((x - bins[lower]) / (bins[lower + 1] - bins[lower]))[..., None]
        above = jax.lax.broadcasted_iota(lower.dtype, (*x.shape, len(bins)), x.ndim) - lower[..., None]
        return jnp.where(above == 0, 1 - upper_share, jnp.where(above == 1, upper_share, 0))

    @compiled
    def _decode(self, probabilities: jax.Array) -> jax.Array:
        bins = jnp.broadcast_to(self.bins.astype(probabilities.dtype), probabilities.shape)
        # DreamerV3's bins reach 5e8, whose rounding would swamp a mean near 0. So mirrored ones cancel first.
        net = jnp.where(bins == -bins[..., ::-1], (probabilities - probabilities[..., ::-1]) / 2, probabilities)
        return jnp.sum(net * bins, -1)
