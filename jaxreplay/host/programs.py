"""One compiled program for the appends that wait and the call that needs them."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax

from jaxreplay.base.ordering import finish_first
from jaxreplay.base.types import PyTree
from jaxreplay.host.staging import Packing
from jaxreplay.host.strokes import OPEN, Guard
from jaxreplay.states.buffer_states import State
from jaxreplay.storage.bits import is_key
from jaxreplay.writing.write import Write


class Call(NamedTuple):
    """`function(state, *arguments, *options)` gives a result, or with `writes` the next state and a result."""

    function: Callable[..., Any]
    options: tuple[Hashable, ...] = ()
    writes: bool = False
    has_users_code: bool = False


class Plan(NamedTuple):
    """All that a program depends on, but for the shapes and places of its arrays."""

    state: Any  # the state's structure
    arguments: Any  # the structure of the call's arguments
    call: Call
    packing: Packing
    append: Callable[..., State] | None  # None if no rows wait

    @property
    def writes(self) -> bool:
        return self.call.writes or self.append is not None


@dataclasses.dataclass(frozen=True)
class Program:
    """Takes the state's arrays, the rows, the leaves of the call's arguments and a `Guard`.

    It gives the state's new arrays if it writes, and the leaves of the call's result.
    """

    compiled: Any
    result: Any  # the structure of that result
    has_keys: bool  # whether it returns a typed PRNG key, which JAX rebuilds in Python
    may_raise: bool  # whether the user's code in it calls back into Python, where it could fail after the donation

    @classmethod
    def of(cls, plan: Plan, arrays: list[jax.ShapeDtypeStruct], rows: PyTree, leaves: list[PyTree]) -> "Program":
        def compile_it() -> Program:
            lowered = (_donating if plan.writes else _reading).lower(arrays, rows, leaves, OPEN, plan=plan)
            outputs = _run.eval_shape(arrays, rows, leaves, plan=plan)
            has_keys = any(is_key(leaf.dtype) for leaf in jax.tree.leaves(outputs))
            may_raise = plan.call.has_users_code and "_callback" in lowered.as_text()
            return cls(None if may_raise else lowered.compile(), jax.tree.structure(outputs[1]), has_keys, may_raise)

        with unwatched():
            return compile_it() if plan.call.has_users_code else _also_in_a_handler(compile_it)

    @property
    def in_c(self) -> Callable[..., Any] | None:
        """The program without JAX's wrapper in Python, once it has run. JAX does not promise this attribute."""
        return None if self.has_keys else getattr(self.compiled, "_call", None)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Turns off JAX's checks for NaN and infinity. They would raise after the state was donated, and so lose it."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def is_watched() -> bool:
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def _also_in_a_handler(compile_it: Callable[[], Program]) -> Program:
    """Compiles, even in a signal handler that has interrupted JAX while it was tracing one of the same functions.

    JAX takes that for a recursion, since its caches have an unfinished entry for the same shapes and settings. So the
    second try changes the precision of matrix products, which a buffer has none of, and gets entries of its own.
    """
    try:
        return compile_it()
    except RecursionError:
        with jax.default_matmul_precision("F32_F32_F32"):
            return compile_it()


def _nested(arrays: list[jax.Array], rows: jax.Array | None, leaves: list[PyTree], plan: Plan) -> PyTree:
    state, arguments = jax.tree.unflatten(plan.state, arrays), jax.tree.unflatten(plan.arguments, leaves)
    if plan.append is not None and rows is not None:
        append = Write(plan.append, plan.packing.unpack(rows)).apply
        state = finish_first(append, state) if plan.call.writes else append(state)
    result = plan.call.function(state, *arguments, *plan.call.options)
    if plan.call.writes:
        state, result = result
    return state if plan.writes else None, result


def _flat(arrays: list[jax.Array], rows: jax.Array | None, leaves: list[PyTree], _: Guard, plan: Plan) -> PyTree:
    """Returns only lists, since JAX would call Python to rebuild any node of ours."""
    return tuple(map(jax.tree.leaves, _run(arrays, rows, leaves, plan=plan)))


_run = jax.jit(_nested, static_argnames="plan", inline=True)
_reading = jax.jit(_flat, static_argnames="plan")
_donating = jax.jit(_flat, static_argnames="plan", donate_argnums=0)
