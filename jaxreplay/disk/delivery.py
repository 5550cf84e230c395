"""Puts the observations in place of their numbers in whatever an `OnDisk` returns."""

from typing import Any, TypeVar

import jax
import numpy as np

from jaxreplay.base.settings import enable_x64
from jaxreplay.base.types import PyTree
from jaxreplay.disk.observations import NUMBER, Observations
from jaxreplay.host.placement import Placement

Tree = TypeVar("Tree")


class Delivery(Placement):
    """The caller holds the lock, so that no write replaces a row between the draw of its number and its read."""

    observations: Observations

    def __init__(self, batch_device: Any) -> None:
        super().__init__(None, batch_device)

    @property
    def moves_batches(self) -> bool:
        return True

    def batch(self, tree: Tree) -> Tree:
        parts, structure = jax.tree.flatten(tree, is_leaf=_is_number)
        numbers = {at: np.asarray(part[NUMBER]) for at, part in enumerate(parts) if _is_number(part)}
        read = self.observations.read_each(list(numbers.values())) if numbers else []
        with enable_x64(True):  # nothing is narrowed, whatever this thread's setting
            for at, obs in zip(numbers, jax.device_put(read) if self._batch is None else read, strict=True):
                parts[at] = obs
            whole: Tree = super().batch(jax.tree.unflatten(structure, parts))
        return whole


def _is_number(node: PyTree) -> bool:
    return type(node) is dict and NUMBER in node
