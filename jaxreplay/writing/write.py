"""A write that has been checked and not yet made."""

from collections.abc import Callable
from typing import TypeVar

from jaxreplay.base.node import Node, static
from jaxreplay.base.types import PyTree
from jaxreplay.states.kinds import State

StateT = TypeVar("StateT", bound=State)


class Write(Node):
    """Whatever can be refused has been, before one exists. So its state may be donated to `apply`."""

    function: Callable[..., State] = static()  # pure and compiled: (state, *arguments) -> state
    arguments: tuple[PyTree, ...] = ()

    def apply(self, state: StateT) -> StateT:
        return self.function(state, *self.arguments)  # type: ignore[return-value]


NOTHING = Write(lambda state: state)
