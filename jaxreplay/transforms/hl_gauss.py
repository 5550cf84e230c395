"""Numbers as histograms of a normal distribution, for a critic that classifies."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.settings import Scalar, Settings, check_number
from jaxreplay.base.types import ArrayLike
from jaxreplay.base.validation import validate_floats
from jaxreplay.transforms.bins import by_rows, mean_over, validate_increasing, validate_probabilities

_REACH = 64.0  # this many sigmas away, a normal's density is 0 even in float64


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class HLGauss(Settings, leaves=("edges", "sigma")):
    """Encodes a number as the histogram of a normal distribution around it (Imani and White, 2018).

    It serves a critic that classifies. Bin `i` gets `Phi((edges[i+1] - x) / sigma) - Phi((edges[i] - x) / sigma)`,
    divided by the sum over all bins. It compares and hashes by value.

    Attributes:
        edges: The edges of the `N` bins, `[N + 1]`. They are two or more finite numbers that increase, at any spacing.
        sigma: The normal's standard deviation, above 0, in the units of the edges. It is often 0.75 of a bin's width.

    Examples:
        >>> import jaxreplay as jxr
        >>> hl_gauss = jxr.HLGauss([-0.5, 0.5, 1.5, 2.5], sigma=0.75)
        >>> [round(share, 3) for share in hl_gauss.encode(1.25).tolist()]
        [0.158, 0.501, 0.341]
    """

    edges: Any
    sigma: Scalar

    def __init__(self, edges: ArrayLike, sigma: Scalar) -> None:
        check_number("sigma", sigma, 0, ends="()")
        vars(self).update(edges=validate_increasing("edges", edges), sigma=sigma)
        self._allow_large_count("sigma")

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, HLGauss) and np.array_equal(self.edges, other.edges) and bool(self.sigma == other.sigma)
        )

    def __hash__(self) -> int:
        return hash((*np.asarray(self.edges).tolist(), float(self.sigma)))

    def encode(self, x: ArrayLike) -> jax.Array:
        """Turns numbers `[*B]` into probabilities `[*B, N]`, which sum to 1.

        A number beyond the edges is not clipped: the further out it lies, the more goes to the nearest bin. The result
        and its gradient are finite for every number, infinity too. NaN gives NaN.

        Examples:
            >>> import jaxreplay as jxr
            >>> jxr.HLGauss([0, 1, 2], sigma=0.75).encode([1, 1e30]).tolist()
            [[0.5, 0.5], [0.0, 1.0]]
        """
        given = validate_floats("x", x)
        return by_rows(self, given, function=_encode, axes=given.ndim)

    def decode(self, probabilities: ArrayLike) -> jax.Array:
        """Turns probabilities `[*B, N]` into their means `[*B]` over the centres of the bins.

        It undoes `encode` only roughly, and pulls a number within a few `sigma` of an outer edge inwards.

        Examples:
            >>> import jaxreplay as jxr
            >>> jxr.HLGauss([0, 2, 6], sigma=1.5).decode([0.75, 0.25]).tolist()
            1.75
        """
        given = validate_probabilities(probabilities, len(self.edges) - 1)
        return by_rows(self, given, function=_decode, axes=given.ndim - 1)


def _encode(hl_gauss: HLGauss, x: jax.Array) -> jax.Array:
    cast = hl_gauss._in_dtype(x.dtype)
    edges, x = jnp.expand_dims(cast.edges, range(x.ndim)), x[..., None]
    nearest = jnp.clip(x, cast.edges[0], cast.edges[-1])
    # An edge lies `gap + offset` sigmas above x. The parts stay apart, as a large gap would round offsets away.
    gap = _in_sigmas(nearest - x, cast.sigma, 2.0 ** (np.finfo(x.dtype).maxexp // 2))
    offsets, widths = (_in_sigmas(length, cast.sigma, _REACH) for length in (edges - nearest, jnp.diff(edges)))
    is_narrow, narrow_masses = _masses_by_series(gap, offsets, widths)
    masses = jnp.where(is_narrow, narrow_masses, _masses_by_tails(gap, offsets, edges > x))
    # The gradient of the last division squares the sum, which must not be tiny.
    masses /= jax.lax.stop_gradient(masses.max(-1, keepdims=True))
    return masses / masses.sum(-1, keepdims=True)


def _decode(hl_gauss: HLGauss, probabilities: jax.Array) -> jax.Array:
    edges = hl_gauss.edges.astype(probabilities.dtype)
    return mean_over(edges[:-1] / 2 + edges[1:] / 2, probabilities)


def _in_sigmas(length: jax.Array, sigma: Scalar, limit: float) -> jax.Array:
    """`length / sigma` within `[-limit, limit]`, without an overflow in it or in its gradient."""
    is_beyond = jnp.abs(length) / limit >= sigma
    return jnp.where(is_beyond, jnp.sign(length) * limit, jnp.where(is_beyond, 0, length) / sigma)


def _density(gap: jax.Array, offsets: jax.Array) -> jax.Array:
    """The normal's density at `gap + offsets`, over that at `gap`. Masses in this unit never all underflow."""
    return jnp.exp(-offsets * (gap + offsets / 2))


def _masses_by_tails(gap: jax.Array, offsets: jax.Array, is_above: jax.Array) -> jax.Array:
    """Each bin's mass from the smaller tail at each edge, since the larger one rounds to 1."""
    above = is_above.astype(gap.dtype)
    side = 2 * above - 1
    tails = side * _mills_ratio(side * (gap + offsets)) * _density(gap, offsets)
    return math.sqrt(2 * math.pi) * jnp.diff(above) - jnp.diff(tails)


def _masses_by_series(gap: jax.Array, offsets: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which bins are so narrow that their two tails would cancel, and their masses by Taylor's series at the centre."""
    centres = (offsets[..., :-1] + offsets[..., 1:]) / 2
    # At this bound the series' next term, of sixth order, is about as large as the rounding error of the tails.
    bound = 3 * float(np.finfo(gap.dtype).eps) ** (1 / 7)
    is_narrow = widths * jnp.maximum(jnp.abs(gap + centres), 1) < bound
    widths = jnp.where(is_narrow, widths, 0)
    u, v = (widths * (gap + centres)) ** 2, widths**2
    return is_narrow, widths * _density(gap, centres) * (1 + (u - v) / 24 + (u * u - 6 * u * v + 3 * v * v) / 1920)


def _mills_ratio(z: jax.Array) -> jax.Array:
    """The normal's mass above `z >= 0`, over its density at `z`."""
    switch = 20.0 if z.dtype == np.float64 else 5.0  # from here on, Laplace's continued fraction is exact to rounding
    is_far = z > switch
    near, far = jnp.where(is_far, 0, z) / math.sqrt(2), jnp.where(is_far, z, switch)
    fraction = far
    for term in range(8, 0, -1):
        fraction = far + term / fraction
    return jnp.where(is_far, 1 / fraction, math.sqrt(math.pi / 2) * jax.lax.erfc(near) * jnp.exp(near**2))
