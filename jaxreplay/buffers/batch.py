"""What reading a buffer returns, and the error for too little to read."""

import dataclasses
from typing import Any, Generic, NoReturn, Self

import jax
import numpy as np

from jaxreplay.base.node import Node
from jaxreplay.base.types import Data


class NotEnoughData(ValueError, RuntimeError):
    """Raised when a concrete state holds too little for a call. It is a `ValueError` and a `RuntimeError`.

    Under a trace, as in `jit`, nothing is raised, and the batch's rows are not `valid` instead.
    """


class Batch(Generic[Data], Node):  # in this order, since older flax passes no subclass on to a later base
    """Items read from a buffer. Every leaf starts with the batch's axes `[*B]`, usually `[batch_size]`.

    `batch[i]`, `batch[a:b]` and, outside `jit`, `batch[batch.valid]` index every leaf and give another batch.
    `batch.replace(data=...)` gives a changed copy. In an annotation, `Batch[Step]` has its data in a `Step`.

    Attributes:
        data: The items, in the structure of the example given to `init`, with `[*B]` before each leaf's own axes.
        ids: `[*B]` integers that name the items for `update_priorities` and `get`. Their values mean nothing else.
        probabilities: `[*B]`, the probability that one draw gives the row's item.
        weights: `[*B]`, the importance weights, of which the largest is 1. Multiply each row's loss by its weight.
        priorities: `[*B]`, the items' priorities as they were given, without their signs. Under `Uniform` they are 1.
        valid: `[*B]`, false for a row that holds no item. Its id matches none, and all else in it is zero.
    """

    data: Data
    ids: jax.Array
    probabilities: jax.Array
    weights: jax.Array
    priorities: jax.Array
    valid: jax.Array

    def __getitem__(self, index: Any) -> Self:
        # Spelling out `...` keeps an index on the batch's axes, however many more a leaf has.
        index = index if isinstance(index, tuple) else (index,)
        if (at := next((i for i, part in enumerate(index) if part is ...), None)) is not None:
            used = sum(part is not None for part in index) - 1
            index = (*index[:at], *[slice(None)] * (self.valid.ndim - used), *index[at + 1 :])
        if all(isinstance(part, int | np.integer | np.ndarray | slice) for part in index):
            np.broadcast_to(False, self.valid.shape)[index]  # raises where JAX would return the nearest row
        indexed: Self = jax.tree.map(lambda leaf: leaf[index], self)
        return indexed

    def __iter__(self) -> NoReturn:
        names = ", ".join(field.name for field in dataclasses.fields(self))
        raise TypeError(f"A {type(self).__name__} does not unpack. Read its fields by name: {names}.")
