"""The running mean and standard deviation of pytrees."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, check_state
from jaxreplay.base.settings import Scalar, Settings, check_number, compiled
from jaxreplay.base.types import ArrayLike, AxisName, PyTree
from jaxreplay.base.validation import float_spec, validate_batch
from jaxreplay.transforms.moments import Moments, Sum, as_counts, map_nodes, map_parts, take_in, zeros_for


class StandardizationState(Node):
    """The state of a `RunningStandardization`, `StandardNormalizer` or `MinMaxNormalizer`."""

    moments: PyTree  # the example's structure, with Moments for each leaf
    dropped: PyTree  # the same structure, with a Sum [*S] of the values that were left out


class Standardizer(Settings, leaves=("min_rate", "prior_count")):
    """The running moments that `RunningStandardization` reports and the normalizers apply."""

    min_rate: Scalar
    prior_count: Scalar

    def __post_init__(self) -> None:
        check_number("min_rate", self.min_rate, 0, 1, ends="[)")
        check_number("prior_count", self.prior_count, 0, ends="[)")
        self._allow_large_count("prior_count")

    def init(self, example: PyTree) -> StandardizationState:
        """Makes a state that has seen nothing, whose mean is 0 and whose standard deviation is 1.

        The statistics are float32, or float64 for a float64 example. Counts and sums carry their rounding error in a
        second float, so one more sample still counts after 2^32.

        Args:
            example: One value without batch axes, such as one observation. It is any pytree of arrays `[*S]`.
        """
        like = float_spec("example", example)
        moments = jax.tree.map(lambda leaf: Moments.prior(leaf, self.prior_count), like)
        return StandardizationState(moments, zeros_for(like))

    def update(
        self, state: StandardizationState, x: PyTree, *, mask: ArrayLike | None = None, axis_name: AxisName = None
    ) -> StandardizationState:
        """Takes one value or a batch of them into the statistics, and returns the new state.

        A NaN or infinity is left out of its own element's statistics, and counted in `dropped`.

        Args:
            state: What `init` or an earlier update returned.
            x: A pytree like the one given to `init`, with leaves `[*B, *S]`. All leaves have the same batch axes
                `[*B]`, which may be none.
            mask: Bools `[*B]`, false for the rows to leave out, whatever they hold.
            axis_name: The name of a mapped axis whose devices all take in each other's rows.
        """
        return self._update(state, *validate_batch(x, mask, means_of(state)), axis_name=axis_name)

    def dropped(self, state: StandardizationState) -> PyTree:
        """Returns how many values of each element were left out, as a pytree like the example of int32 `[*S]`.

        A value is left out if it or its square is not finite, which in float32 is from 1.8e19 on. If a batch would
        overflow an element's variance, all of the batch's values of that element are left out. The count stops at the
        largest int32.
        """
        check_state(state, StandardizationState)
        return as_counts(state.dropped)

    @compiled
    def _update(
        self, state: StandardizationState, x: PyTree, mask: jax.Array | None, *, axis_name: AxisName
    ) -> StandardizationState:
        def update(leaf: jax.Array, moments: Moments, dropped: Sum) -> tuple[Moments, Sum]:
            return take_in(moments, dropped, leaf, mask, self.min_rate, axis_name)

        return StandardizationState(*map_parts(update, 2, x, state.moments, state.dropped))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunningStandardization(Standardizer):
    """Keeps the mean and the population standard deviation of everything seen, for each element.

    A batch of `B` rows with mean `b` and squared deviations `M` changes the count `n`, the mean `m` and the squared
    deviations `S` to `n + B`, `m + max(B / (n + B), min_rate) * (b - m)` and `S + M + (b - m)^2 n B / (n + B)`. The
    standard deviation is `sqrt(S / n)`.

    **The default `prior_count=1` overstates the spread of small-scale data.** It adds about `1 / n` to the variance, so
    data of standard deviation 0.01 reads as 0.033 after 1,000 rows, and as 0.014 after 10,000. Pass `prior_count=0` for
    the exact moments.

    The prior also widens data whose mean is far from 0. With a mean of 100, a standard deviation of 1 reads as 3.3
    after 1,000 rows.

    Attributes:
        min_rate: The least share of the way to a batch's mean that one update moves the mean, in `[0, 1)`. The variance
            never forgets.
        prior_count: The statistics start as if they had seen this many samples of mean 0 and variance 1, which are
            never removed. With 0 they are exact, and the standard deviation is 1 until data comes.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> stats = jxr.RunningStandardization(prior_count=0)
        >>> state = stats.update(stats.init(np.zeros(2)), np.array([[7, 1], [7, 3]]))
        >>> stats.mean(state).tolist(), stats.std(state).tolist()
        ([7.0, 2.0], [0.0, 1.0])
    """

    min_rate: Scalar = 0.0
    prior_count: Scalar = 1.0

    def mean(self, state: StandardizationState) -> PyTree:
        """Returns the mean, as a pytree like the example with leaves `[*S]`."""
        check_state(state, StandardizationState)
        return map_nodes(lambda moments: moments.mean.value, state.moments)

    def std(self, state: StandardizationState) -> PyTree:
        """Returns the standard deviation, as a pytree like the example with leaves `[*S]`.

        With `prior_count=0`, it is 0 for an element that has been constant.
        """
        check_state(state, StandardizationState)
        return map_nodes(_std, state.moments)


def means_of(state: StandardizationState) -> PyTree:
    """The state's own arrays of means, which have the shapes and dtypes that an item must have."""
    check_state(state, StandardizationState)
    return map_nodes(lambda moments: moments.mean.high, state.moments)


@compiled
def _std(moments: Moments) -> jax.Array:
    return jnp.sqrt(moments.variance)
