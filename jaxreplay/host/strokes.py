"""Calling a program and keeping its result in one stroke, so that no interrupt can fall between the two.

Python runs a signal handler only between bytecodes. So C code makes the call here, and C code stores what it returns.
That is safe only if no Python runs in between. JAX runs none on its path in C++, which it takes for arguments like
those of an earlier call. A `Guard` among the arguments stops a call that leaves that path, before anything is donated.
"""

import collections
import gc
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
    collects = gc.isenabled()
    try:
        if collects:  # on Python 3.11 any allocation may start a collection, which calls Python
            gc.disable()
        kept.extend(zip(to_keep, *map(itertools.repeat, beside), strict=False))
    finally:
        if collects:
            gc.enable()
    return next(to_return)


class Guard:
    """A pytree without leaves, which JAX flattens before it runs a program.

    `kept` is the deque that `call_and_keep` will append to, and `latest` the entry there from which the arguments come.
    The guard *refuses* if JAX's Python is flattening it. It also refuses if `latest` is no longer the last entry, since
    a signal handler has then donated the arguments. Without `kept` it never refuses.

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
OPEN = Guard()  # for compiling, and for a call that donates nothing
