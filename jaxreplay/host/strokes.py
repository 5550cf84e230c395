"""Calling a program and keeping its result in one stroke, so that no interrupt can fall between the two.

Python runs a signal handler only between bytecodes. So C code makes the call here, and C code stores what it returns.
That is safe only while JAX, too, runs no Python after the donation, which is so on its path in C++. It takes that path
for arguments like those of an earlier call. A `Guard` among the arguments stops a call that leaves it, before anything
is donated.
"""

import collections
import itertools
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxreplay.base.types import PyTree


class Missed(Exception):
    """The call cannot be made in one stroke, and has changed nothing."""


def call_and_keep(
    kept: collections.deque[Any], function: Callable[..., Any], arguments: tuple[PyTree, ...], *beside: object
) -> Any:
    """Returns `function(*arguments)`, and appends it to `kept` in a tuple with what is `beside` it."""
    to_keep, to_return = itertools.tee(itertools.starmap(function, [arguments]))
    kept.extend(zip(to_keep, *map(itertools.repeat, beside), strict=False))
    return next(to_return)


class Guard:
    """A pytree without leaves, which JAX flattens before it runs a program.

    With `kept`, it raises `Missed` unless C code that `call_and_keep` called is flattening it, and not JAX's Python. It
    raises as well if `latest` is no longer the last entry, since a signal handler has then donated the arguments.
    """

    __slots__ = "kept", "latest"

    def __init__(self, kept: collections.deque[Any] | None = None, latest: object = None) -> None:
        self.kept, self.latest = kept, latest

    def flatten(self) -> tuple[tuple[()], None]:
        if (kept := self.kept) is None:
            return (), None
        in_c = sys._getframe(1).f_code is call_and_keep.__code__
        # No call may follow the comparison, since a handler could run after one.
        return ((), None) if in_c and kept[-1] is self.latest else _miss()


def _miss() -> Any:
    raise Missed


jax.tree_util.register_pytree_node(Guard, Guard.flatten, lambda *_: Guard())
OPEN = Guard()
