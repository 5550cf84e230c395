"""Numbers as distributions over fixed bins, for a critic that classifies."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.loops import count_leading, over_batch
from jaxreplay.base.numerics import float_dtype
from jaxreplay.base.scatters import scatter
from jaxreplay.base.settings import Settings
from jaxreplay.base.types import ArrayLike
from jaxreplay.base.validation import validate_floats
from jaxreplay.transforms.bins import by_rows, mean_over, validate_increasing, validate_probabilities


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class TwoHot(Settings, leaves=("bins",)):
    """Encodes a number as probabilities of its two neighbouring bins, whose mean is that number.

    It serves a critic that classifies, as in DreamerV3 and C51. It compares and hashes by value.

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
        vars(self).update(bins=validate_increasing("bins", bins))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TwoHot) and np.array_equal(self.bins, other.bins)

    def __hash__(self) -> int:
        return hash(tuple(np.asarray(self.bins).tolist()))

    def encode(self, x: ArrayLike) -> jax.Array:
        """Turns numbers `[*B]` into probabilities `[*B, N]`. A number beyond the bins goes wholly to the nearest."""
        given = validate_floats("x", x)
        return by_rows(self, given, function=_encode, axes=given.ndim)

    def decode(self, probabilities: ArrayLike) -> jax.Array:
        """Turns probabilities `[*B, N]` into their means `[*B]`.

        Equal probabilities over bins that mirror each other around 0 give exactly 0. That matters for bins as large as
        DreamerV3's 5e8. Those from `jnp.linspace` do not mirror exactly, so start from a range of integers, as in
        `TwoHot(symexp(jnp.arange(-20, 21)))`.
        """
        given = validate_probabilities(probabilities, len(self.bins))
        return by_rows(self.bins, given, function=mean_over, axes=given.ndim - 1)

    def project(self, values: ArrayLike, probabilities: ArrayLike) -> jax.Array:
        """Moves distributions over any atoms onto the bins, as C51 does (Bellemare et al., 2017).

        The result is `(encode(values) * probabilities[..., None]).sum(-2)`, in memory of the order of the arguments and
        the result. An atom of mass 0 adds nothing, even if its value is NaN.

        Args:
            values: The `K` atoms of each distribution, `[*B, K]`, in any order.
            probabilities: Their masses, shaped like `values`. They are not normalized.

        Returns:
            The masses of the bins, `[*B, N]`.

        Examples:
            >>> import jaxreplay as jxr
            >>> jxr.TwoHot([0, 1, 2]).project([0.5, 1, 9], [0.25, 0.25, 0.5]).tolist()
            [0.125, 0.375, 0.5]
        """
        atoms, masses = validate_floats("values", values), validate_floats("probabilities", probabilities)
        if not atoms.ndim:
            raise ValueError("values: expected a last axis of atoms, got a scalar. For single numbers, use encode.")
        if masses.shape != atoms.shape:
            raise ValueError(
                f"probabilities: expected the shape of values, {atoms.shape}, got shape {masses.shape}. Nothing is "
                "broadcast. If all rows share their atoms or their masses, use jnp.broadcast_to."
            )
        return by_rows(self, atoms, masses, function=_project, axes=atoms.ndim - 1)


def _locate(two_hot: TwoHot, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The lower of the two bins around each number, and the share that goes to the upper one."""
    bins = two_hot.bins.astype(x.dtype)
    x = jnp.clip(x, bins[0], bins[-1])
    lower = count_leading(lambda i: ~(x < bins[i + 1]), len(bins) - 2, x, (x, bins))
    return lower, (x - bins[lower]) / (bins[lower + 1] - bins[lower])


def _encode(two_hot: TwoHot, x: jax.Array) -> jax.Array:
    lower, upper_share = (part[..., None] for part in _locate(two_hot, x))
    above = jax.lax.broadcasted_iota(lower.dtype, (*x.shape, len(two_hot.bins)), x.ndim) - lower
    return jnp.where(above == 0, 1 - upper_share, jnp.where(above == 1, upper_share, 0))


def _project(two_hot: TwoHot, values: jax.Array, masses: jax.Array) -> jax.Array:
    def by_bin(lower: jax.Array, parts: jax.Array) -> jax.Array:
        return scatter(jnp.zeros(len(two_hot.bins), dtype), lower, parts, how="add")

    dtype = float_dtype(values.dtype, masses.dtype)
    values, masses = values.astype(dtype), masses.astype(dtype)
    # Only NaN is replaced, so that the gradient of a mass of 0 is still its atom's code.
    lower, upper_share = _locate(two_hot, jnp.where((masses == 0) & jnp.isnan(values), 0, values))
    staying, rising = (
        over_batch(by_bin, values.ndim - 1)(lower, masses * share) for share in (1 - upper_share, upper_share)
    )
    # Rolling saves a second array of indices. The last bin is never the lower one, so only a 0 wraps around.
    return jnp.add(staying, jnp.roll(rising, 1, -1))
