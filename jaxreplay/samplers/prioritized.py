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
    """Prioritized replay (Schaul et al., 2016): an item's mass is `(|priority| + epsilon) ** alpha`.

    Each batch is stratified, drawn with replacement and shuffled. Its weights are
    `probability ** -beta` over the largest in the batch. Pass TD errors as they are.

    Attributes:
        alpha: How much priorities count; 0 is uniform. `init` copies it into the state.
        beta: How much the weights correct for that; 1 is wholly. `sample` can override it.
        epsilon: Keeps items of priority 0 in the draw. `init` copies it into the state.
        max_over: What an item without a given priority gets. "history": the largest of 1 and every
            priority accepted so far. "buffer": the largest among the items on offer, or 1 with none.
            That takes a second tree, and makes `extend` a loop of adds.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxreplay as jxr
        >>> buffer = jxr.ItemBuffer(2, sampler=Prioritized(alpha=1.0, epsilon=0.0))
        >>> state = buffer.extend(buffer.init(0), jnp.array([7, 8]), priorities=[1.0, -3.0])
        >>> sorted(buffer.sample(state, jax.random.key(0), 4).data.tolist())
        [7, 8, 8, 8]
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
