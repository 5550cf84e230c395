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


def call_and_keep(
    kept: collections.deque[Any], function: Callable[..., Any], arguments: tuple[PyTree, ...], *beside: object
) -> Any:
    """Returns `function(*arguments)`, and appends it to `kept` in a tuple with what is `beside` it."""
    to_keep, to_return = itertools.tee(itertools.starmap(function, [arguments]))
    kept.extend(zip(to_keep, *map(itertools.repeat, beside), strict=False))
    return next(to_return)


class Guard:
    """A pytree without leaves, which JAX flattens before it runs a program.

    With `kept`, it *refuses* unless C code that `call_and_keep` called is flattening it, and not JAX's Python. It also
    refuses if `latest` is no longer the last entry, since a signal handler has then donated the arguments.

    It refuses by showing another structure than the program was compiled for, so that JAX raises a `TypeError`. An
    exception from inside JAX's flattening would use up some of Python's recursion limit for good.
    """

    __slots__ = "has_refused", "kept", "latest"

    def __init__(self, kept: collections.deque[Any] | None = None) -> None:
        self.kept, self.has_refused = kept, False
        self.latest: object = None

    def flatten(self) -> tuple[tuple[()], bool]:
        if (kept := self.kept) is not None:
            in_python = sys._getframe(1).f_code is not call_and_keep.__code__
            # No call follows the comparison, since a handler could run after one.
            self.has_refused |= in_python or kept[-1] is not self.latest
        return (), self.has_refused


jax.tree_util.register_pytree_node(Guard, Guard.flatten, lambda *_: Guard())
OPEN = Guard()
