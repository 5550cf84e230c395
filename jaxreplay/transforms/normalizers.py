"""Normalizers of observations: by running moments, or by a space's bounds where it has them."""

import abc
import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay.base.settings import Scalar, check_number, compiled
from jaxreplay.base.types import PyTree
from jaxreplay.base.validation import validate, validate_batch
from jaxreplay.transforms.moments import Moments
from jaxreplay.transforms.spaces import Box
from jaxreplay.transforms.statistics import StandardizationState, Standardizer, means_of

_MIN_STD = 1e-8  # so that a constant feature gives 0
_UNBOUNDED = 1e20  # environments often write the largest float for "no bound"

Scaling = tuple[jax.Array, jax.Array, jax.Array]
"""The centre, scale and clip of one leaf, each `[*S]` or `[]`. A scale of 0 maps everything to 0."""


def standard_scaling(moments: Moments, clip: Scalar) -> Scaling:
    """The scaling that standardizes by these moments."""
    std = jnp.maximum(jnp.sqrt(moments.variance), _MIN_STD)
    return moments.mean.value, std, jnp.asarray(clip, std.dtype)


def scale_down(x: jax.Array, scaling: Scaling) -> jax.Array:
    """`clip((x - centre) / scale)`, for `x` with any leading axes."""
    centre, scale, clip = (jnp.broadcast_to(part, x.shape) for part in scaling)
    return jnp.clip((x - centre) / jnp.where(scale == 0, jnp.inf, scale), -clip, clip)


def _scale_up(x: jax.Array, scaling: Scaling) -> jax.Array:
    centre, scale, _ = (jnp.broadcast_to(part, x.shape) for part in scaling)
    return x * scale + centre


class Normalizer(Standardizer, abc.ABC, leaves=("clip",)):
    """Shifts and scales each element of a pytree."""

    clip: Scalar

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("clip", self.clip, 0, ends="(]")

    def normalize(self, state: StandardizationState, x: PyTree) -> PyTree:
        """Normalizes one value or a batch of them. The state does not learn from them, which takes `update`.

        A NaN is passed on, so that you see it.

        Args:
            state: What `init` or `update` returned.
            x: A pytree like the example, with leaves `[*B, *S]` for any batch axes `[*B]`, which may be none.

        Returns:
            A pytree of floats with the structure and shapes of `x`.
        """
        return self._normalize(state, validate_batch(x, None, means_of(state))[0])

    def denormalize(self, state: StandardizationState, x: PyTree) -> PyTree:
        """Undoes `normalize`, wherever that did not clip.

        Args:
            state: What `init` or `update` returned.
            x: Normalized values, as a pytree like the example with leaves `[*B, *S]`.

        Returns:
            A pytree of floats with the structure and shapes of `x`.
        """
        return self._denormalize(state, validate_batch(x, None, means_of(state))[0])

    @compiled
    def _normalize(self, state: StandardizationState, x: PyTree) -> PyTree:
        return jax.tree.map(scale_down, x, self._scalings(x, state))

    @compiled
    def _denormalize(self, state: StandardizationState, x: PyTree) -> PyTree:
        return jax.tree.map(_scale_up, x, self._scalings(x, state))

    @abc.abstractmethod
    def _scalings(self, x: PyTree, state: StandardizationState) -> PyTree:
        """A `Scaling` for each leaf of `x`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StandardNormalizer(Normalizer):
    """Normalizes each element of an observation to `clip((x - mean) / max(std, 1e-8))`.

    The mean and the standard deviation are those of all that `update` has seen, as in `RunningStandardization`.

    **The default `prior_count=1` leaves small-scale data too small.** It adds about `1 / n` to the variance after `n`
    rows, so data of standard deviation `s` needs many more than `1 / s^2` rows before it comes out with a standard
    deviation of 1. This is the standard deviation that normal data of mean 0 comes out with:

    | `s`   | after 1,000 rows | after 10,000 | after 1,000,000 |
    | ----- | ---------------- | ------------ | --------------- |
    | 0.1   | 0.95             | 1.0          | 1.0             |
    | 0.01  | 0.30             | 0.71         | 1.0             |
    | 0.001 | 0.03             | 0.10         | 0.71            |

    With `prior_count=0` it is 1 in every case. Then update with a batch before you normalize: after a single row the
    standard deviation is 0, and any other value comes out as `clip` or `-clip`.

    Attributes:
        clip: The largest magnitude that `normalize` returns. `math.inf` turns clipping off.
        min_rate: The least share of the way to a batch's mean that one update moves the mean, in `[0, 1)`. The variance
            never forgets.
        prior_count: The statistics start as if they had seen this many samples of mean 0 and variance 1, which are
            never removed. With 0 they are exact, and the standard deviation is 1 until data comes.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> normalizer = jxr.StandardNormalizer(prior_count=0)
        >>> obs = np.array([[7.0, 1.0], [7.0, 3.0]])
        >>> state = normalizer.update(normalizer.init(obs[0]), obs)
        >>> normalizer.normalize(state, obs).tolist()
        [[0.0, -1.0], [0.0, 1.0]]
    """

    clip: Scalar = 10.0
    min_rate: Scalar = 0.0
    prior_count: Scalar = 1.0

    def _scalings(self, x: PyTree, state: StandardizationState) -> PyTree:
        return jax.tree.map(lambda _, moments: standard_scaling(moments, self.clip), x, state.moments)


@dataclasses.dataclass(frozen=True)
class MinMaxNormalizer(Normalizer, leaves=("space",)):
    """Maps each element's bounds `[low, high]` to `[-1, 1]`, and standardizes the elements that lack either bound.

    Elements with both bounds are not clipped, and one with `low == high` gives 0. A bound of magnitude 1e20 or more
    counts as none.

    The other elements are treated as by [`StandardNormalizer`][jaxreplay.StandardNormalizer], so the default
    `prior_count=1` leaves them too small if their scale is small. One of standard deviation 0.01 comes out with 0.3
    after 1,000 rows, and with 1 under `prior_count=0`.

    Attributes:
        space: A `Box`, or a pytree of them with the structure of the data.
        clip: The largest magnitude that `normalize` returns for a standardized element.
        min_rate: The least share of the way to a batch's mean that one update moves the mean, in `[0, 1)`. The variance
            never forgets.
        prior_count: The statistics start as if they had seen this many samples of mean 0 and variance 1, which are
            never removed. With 0 they are exact, and the standard deviation is 1 until data comes.

    Examples:
        The first element lies between 0 and 4, and the second has no upper bound:

        >>> import numpy as np, jaxreplay as jxr
        >>> space = jxr.Box(0.0, [4.0, np.inf])
        >>> normalizer = jxr.MinMaxNormalizer(space, prior_count=0)
        >>> obs = np.array([[0.0, 10.0], [3.0, 30.0]])
        >>> state = normalizer.update(normalizer.init(obs[0]), obs)
        >>> normalizer.normalize(state, obs).tolist()
        [[-1.0, -1.0], [0.5, 1.0]]
    """

    space: PyTree
    _: dataclasses.KW_ONLY
    clip: Scalar = 10.0
    min_rate: Scalar = 0.0
    prior_count: Scalar = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        boxes = jax.tree.leaves(self.space, _is_box)
        if not boxes or not all(map(_is_box, boxes)):
            raise TypeError(f"space: expected a Box or a pytree of them, got {self.space!r}. Use Box(low, high).")

    def __hash__(self) -> int:
        # Through the flattened form, because a dict of boxes does not hash.
        leaves, structure = jax.tree.flatten(self, _is_box)
        return hash((*leaves, structure))

    def init(self, example: PyTree) -> StandardizationState:
        """Makes a state that has seen nothing.

        Args:
            example: One value without batch axes, whose leaves have the shapes `[*S]` of the boxes in `space`.
        """
        state = super().init(example)
        self._check_space("example", state)
        return state

    def _check_space(self, name: str, state: StandardizationState) -> None:
        like = jax.tree.map(lambda box: jax.ShapeDtypeStruct(box.shape, jnp.float32), self.space, is_leaf=_is_box)
        validate(f"{name} (against space)", means_of(state), like)

    def _scalings(self, x: PyTree, state: StandardizationState) -> PyTree:
        def scaling(leaf: jax.Array, moments: Moments, box: Box) -> Scaling:
            mean, std, clip = standard_scaling(moments, self.clip)
            low, high = box.low.astype(leaf.dtype), box.high.astype(leaf.dtype)
            bounded = (abs(low) < _UNBOUNDED) & (abs(high) < _UNBOUNDED)
            low, high = jnp.where(bounded, low, 0), jnp.where(bounded, high, 0)
            centre, scale = jnp.where(bounded, (high + low) / 2, mean), jnp.where(bounded, (high - low) / 2, std)
            return centre, scale, jnp.where(bounded, jnp.inf, clip)

        self._check_space("state", state)
        return jax.tree.map(scaling, x, state.moments, self.space)


def _is_box(node: object) -> bool:
    return isinstance(node, Box)
