"""Items in proportion to their priorities."""

import dataclasses
from typing import Literal

import numpy as np

from jaxreplay.base.settings import Scalar, check_choice, check_number, is_concrete
from jaxreplay.base.types import Count
from jaxreplay.samplers.base import Sampler, SamplerState
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.storage.ring import Ring


@dataclasses.dataclass(frozen=True)
class Prioritized(Sampler, leaves=("alpha", "beta", "epsilon")):
    """Draws items with large priorities more often, as in prioritized replay (Schaul et al., 2016).

    An item is drawn in proportion to its *mass*, `(|priority| + epsilon) ** alpha`, so you can pass TD errors as they
    are. Each batch is stratified, drawn with replacement and shuffled. A row's weight is its `probability ** -beta`,
    divided by the largest of those in the batch.

    Attributes:
        alpha: How much priorities count, where 0 draws uniformly. `init` copies it into the state.
        beta: How much the weights correct for the uneven draw, where 1 corrects it wholly. `sample` can override it.
        epsilon: A small number that keeps items of priority 0 in the draw. `init` copies it into the state.
        max_over: Which priority an item gets if it is given none. With "history" it is the largest of 1 and every
            priority accepted so far. With "buffer" it is the largest among the items that can be sampled now, or 1 if
            there are none. "buffer" takes a second tree, and makes `extend` a loop of adds.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> buffer = jxr.ItemBuffer(2, sampler=jxr.Prioritized(alpha=1.0, beta=1.0, epsilon=0.0))
        >>> batch = buffer.get_all(buffer.extend(buffer.init(0), np.array([7, 8]), priorities=[1.0, -3.0]))
        >>> [round(p, 2) for p in batch.probabilities.tolist()], [round(w, 2) for w in batch.weights.tolist()]
        ([0.25, 0.75], [1.0, 0.33])
    """

    alpha: Scalar = 0.6
    beta: Scalar = 0.4
    epsilon: Scalar = 1e-6
    max_over: Literal["history", "buffer"] = "history"

    def __post_init__(self) -> None:
        for name in self._leaves:
            check_number(name, getattr(self, name), 0, ends="[)")
        check_choice("max_over", self.max_over, ("history", "buffer"))

    def _init(self, ring: Ring, most_pending: int) -> Priorities:
        return Priorities.empty(ring, most_pending, self.alpha, self.epsilon, with_maxima=self.max_over == "buffer")

    def _beta(self, override: Scalar | None) -> Scalar:
        return self.beta if override is None else override

    def _check_state(self, state: SamplerState) -> None:
        for name in ("alpha", "epsilon"):
            ours, theirs = getattr(self, name), getattr(state, name)
            if is_concrete(ours, theirs) and np.float32(ours) != np.asarray(theirs):
                raise ValueError(
                    f"{name}: the state's masses were made with {theirs:g}, but this sampler has {ours}. "
                    f"Use the state with its own {name}, or move its data with jaxreplay.convert."
                )

    def _check_options(self, replace: bool, recent: Count | None) -> None:
        if not replace or recent is not None:
            option = "recent" if replace else "replace=False"
            raise ValueError(f"{option} needs sampler=Uniform(): Prioritized draws all items, with replacement.")
