"""The steps of one `add` or `extend` on their way to disk: checked, given their rows, and cut into parts that fit."""

import dataclasses
import operator
from typing import Self

import jax
import numpy as np

from jaxreplay.base.sharding import gathered
from jaxreplay.base.step import Transition, validate_steps
from jaxreplay.base.types import ArrayLike, HostArray, PyTree, Shape
from jaxreplay.base.validation import validate, validate_array, validate_mask
from jaxreplay.disk.observations import NUMBER, Observations, Size


@dataclasses.dataclass(frozen=True)
class Incoming:
    small: tuple[Transition, PyTree, PyTree]  # the data without observations, the mask and the priorities, as they came
    obs: list[HostArray]  # the leaves, [T, E, ...]
    next_obs: list[HostArray]
    mask: HostArray  # [T, E]

    @classmethod
    def checked(
        cls,
        data: Transition,
        mask: ArrayLike | None,
        priorities: ArrayLike | None,
        spec: Transition,
        envs: Shape,
        many: bool,
    ) -> Self:
        data, mask, priorities = gathered((data, mask, priorities))
        small, leading = validate_steps(_without_obs(data), _without_obs(spec), envs, many)
        mask = np.asarray(validate_mask(mask, leading))
        if priorities is not None:
            priorities = validate_array("priorities", priorities, leading, np.float32)
        grid = leading[0] if many else 1, envs[0] if envs else 1

        def leaves(name: str) -> list[HostArray]:
            given = getattr(data, name)
            if not _is_as_stored(given, spec.obs, leading):
                given = validate(f"data.{name}", given, spec.obs, leading)
            return [np.asarray(leaf).reshape(grid + leaf.shape[len(leading) :]) for leaf in jax.tree.leaves(given)]

        return cls((small, mask, priorities), leaves("obs"), leaves("next_obs"), mask.reshape(grid))

    def numbered(self, observations: Observations, size: Size, newest: HostArray) -> "Numbered":
        """`size` is that of these steps' environments, and `newest` has the number that each of them wrote last."""
        fresh = observations.find_fresh(newest, self.obs, self.next_obs, self.mask)
        taken = self.mask.astype(int) + fresh
        so_far = taken.cumsum(0)
        at_obs, at_next = (np.where(so_far > 0, size.after(newest, so_far - n), newest) for n in (1, 0))
        return Numbered(**vars(self), taken=taken, at_obs=at_obs, at_next=at_next)


@dataclasses.dataclass(frozen=True)
class Numbered(Incoming):
    taken: HostArray  # [T, E], how many rows each step writes
    at_obs: HostArray  # [T, E]
    at_next: HostArray  # [T, E]. Where an environment does not step, this is the number that it wrote last

    def in_parts(self, most: int) -> list[Self]:
        """Runs of steps, in each of which no environment writes more than so many rows, which are at least 2."""
        so_far, parts, start = self.taken.cumsum(0), [], 0
        if np.all(so_far[-1:] <= most):
            return [self] if len(so_far) else []
        while start < len(so_far):
            limits = so_far[start] - self.taken[start] + most
            stop = min(np.searchsorted(column, limit, "right") for column, limit in zip(so_far.T, limits, strict=True))
            parts.append(type(self)(**jax.tree.map(operator.itemgetter(slice(start, stop)), vars(self))))
            start = stop
        return parts

    def write(self, observations: Observations) -> None:
        observations.write(self.at_obs, self.obs, self.taken == 2)
        observations.write(self.at_next, self.next_obs, self.mask)

    def arguments(self) -> tuple[Transition, PyTree, PyTree]:
        """The data, mask and priorities for the buffer that holds the numbers."""
        data, mask, priorities = self.small
        obs, next_obs = ({NUMBER: at.astype(np.uint32).reshape(mask.shape)} for at in (self.at_obs, self.at_next))
        return data.replace(obs=obs, next_obs=next_obs), mask, priorities


def _without_obs(data: PyTree) -> PyTree:
    return data.replace(obs=None, next_obs=None) if isinstance(data, Transition) else data


def _is_as_stored(given: PyTree, spec: PyTree, leading: Shape) -> bool:
    """Whether the validator would only copy it. That copy would double the memory that a long episode needs."""
    (leaves, structure), (wanted, expected) = jax.tree.flatten(given), jax.tree.flatten(spec)
    return structure == expected and all(  # type: ignore[operator]
        type(leaf) in (np.ndarray, np.memmap) and (leaf.shape, leaf.dtype) == (leading + like.shape, like.dtype)
        for leaf, like in zip(leaves, wanted, strict=True)
    )
