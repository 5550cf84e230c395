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
    dropped: PyTree  # likewise, with a Sum [*S]


class Standardizer(Settings, leaves=("min_rate", "prior_count")):
    """The running moments that `RunningStandardization` reports and the normalizers apply."""

    min_rate: Scalar
    prior_count: Scalar

    def __post_init__(self) -> None:
        check_number("min_rate", self.min_rate, 0, 1, ends="[)")
        check_number("prior_count", self.prior_count, 0, ends="[)")
        self._allow_large_count("prior_count")

    def init(self, example: PyTree) -> StandardizationState:
        """A state with mean 0 and standard deviation 1. `example` is one item, without batch axes."""
        like = float_spec("example", example)
        moments = jax.tree.map(lambda leaf: Moments.prior(leaf, self.prior_count), like)
        return StandardizationState(moments, zeros_for(like))

    def update(
        self, state: StandardizationState, x: PyTree, *, mask: ArrayLike | None = None, axis_name: AxisName = None
    ) -> StandardizationState:
        """Takes in one item or a batch. A NaN or infinity is left out of its own element, and counted in `dropped`.

        Args:
            state: What `init` or an earlier update returned.
            x: Leaves `[*B, *S]`, with the same batch axes `B`, if any.
            mask: `[*B]`, false for rows to leave out, whatever they hold.
            axis_name: A mapped axis whose devices all take in each other's rows.
        """
        return self._update(state, *validate_batch(x, mask, means_of(state)), axis_name=axis_name)

    def dropped(self, state: StandardizationState) -> PyTree:
        """How many values of each element were left out as not finite: int32, shaped like the example.

        So are those whose squares are not, and all that a batch has of an element whose variance it would overflow.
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
    """The elementwise mean and population standard deviation of everything seen.

    A batch of `B` rows with mean `b` and squared deviations `M` changes the count `n`, the mean `m`
    and the squared deviations `S` to `n + B`, `m + max(B / (n + B), min_rate) * (b - m)` and
    `S + M + (b - m)^2 n B / (n + B)`. The standard deviation is `sqrt(S / n)`.

    Attributes:
        min_rate: The least that one update moves the mean, in `[0, 1)`. `S` and `n` never forget.
        prior_count: Starts as if after so many samples of mean 0 and variance 1. With 0 the moments
            are exact, and the standard deviation is 1 until data comes.

    Examples:
        >>> import jaxreplay as jxr, numpy as np
        >>> stats = jxr.RunningStandardization(prior_count=0)
        >>> state = stats.update(stats.init(np.zeros(2)), np.array([[7, 1], [7, 3]]))
        >>> stats.mean(state).tolist(), stats.std(state).tolist()
        ([7.0, 2.0], [0.0, 1.0])
    """

    min_rate: Scalar = 0.0
    prior_count: Scalar = 1.0

    def mean(self, state: StandardizationState) -> PyTree:
        """The mean, shaped like the example."""
        check_state(state, StandardizationState)
        return map_nodes(lambda moments: moments.mean.value, state.moments)

    def std(self, state: StandardizationState) -> PyTree:
        """The standard deviation, shaped like the example. It is 0 for a constant feature."""
        check_state(state, StandardizationState)
        return map_nodes(_std, state.moments)


def means_of(state: StandardizationState) -> PyTree:
    """The state's own arrays of means, which have the shapes and dtypes that an item must have."""
    check_state(state, StandardizationState)
    return map_nodes(lambda moments: moments.mean.high, state.moments)


@compiled
def _std(moments: Moments) -> jax.Array:
    return jnp.sqrt(moments.variance)
