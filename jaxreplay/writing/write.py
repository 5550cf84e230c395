"""A write that has been checked and not yet made."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jaxreplay.base.node import Node, static
from jaxreplay.base.types import PyTree
from jaxreplay.states.buffer_states import State

StateT = TypeVar("StateT", bound=State)


class NoRoom(ValueError):
    """Refuses a write that would fit if the buffer held less."""


class Write(Node):
    """All arguments are checked before a `Write` is made. So `apply` never refuses, and can take a donated state."""

    function: Callable[..., State] = static()  # pure and compiled: (state, *arguments) -> state
    arguments: tuple[PyTree, ...] = ()

    def apply(self, state: StateT) -> StateT:
        return self.function(state, *self.arguments)  # type: ignore[return-value]


class Append(Write):
    """Its arguments are data, a mask and priorities or None, with the same leading axes.

    A row whose mask is false changes nothing, and two of these do what one with the rows of both would.
    """

    def complete(self) -> tuple[PyTree, ...]:
        """The arguments, with infinity for priorities that were not given, which means the same."""
        data, mask, priorities = self.arguments
        return data, mask, np.full(mask.shape, np.inf, np.float32) if priorities is None else priorities


NOTHING = Write(lambda state: state)
