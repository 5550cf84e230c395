"""One compiled program for the appends that wait and the call that needs them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.base.ordering import finish_first
from jaxreplay.base.types import PyTree
from jaxreplay.host.staging import Packing
from jaxreplay.host.strokes import OPEN, Guard
from jaxreplay.states.buffer_states import State
from jaxreplay.storage.bits import is_key
from jaxreplay.writing.write import Write

_LEAST_PROBED = 2**26  # bytes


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
    stays_in_c: bool  # JAX uses Python to rebuild a typed PRNG key, and to spread rows over several devices

    @classmethod
    def of(cls, plan: Plan, arrays: list[jax.ShapeDtypeStruct], rows: PyTree, leaves: list[PyTree]) -> "Program | None":
        """None if the user's code in it could fail while it runs, when the state has been donated."""
        is_users = plan.call.has_users_code
        nested, flat = _jitted(plan) if is_users else _shared(plan)

        def compile_it() -> Program | None:
            traced = flat.trace(arrays, rows, leaves, OPEN)
            if is_users and "_callback" in str(traced.jaxpr):
                return None
            compiled, outputs = traced.lower().compile(), nested.eval_shape(arrays, rows, leaves)
            if is_users and not _has_room_for(compiled):
                return None
            has_keys = any(is_key(leaf.dtype) for leaf in jax.tree.leaves(outputs))
            return cls(compiled, jax.tree.structure(outputs[1]), not has_keys and len(_devices(compiled)) <= 1)

        with unwatched():
            return compile_it() if is_users else _also_in_a_handler(compile_it)

    @property
    def devices(self) -> set[Any]:
        return _devices(self.compiled)

    @property
    def in_c(self) -> Callable[..., Any] | None:
        """The program without JAX's wrapper in Python, once it has run. JAX does not promise this attribute."""
        return getattr(self.compiled, "_call", None) if self.stays_in_c else None


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Turns off JAX's checks for NaN and infinity. They would raise after the state was donated, and so lose it."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def is_watched() -> bool:
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def _also_in_a_handler(compile_it: Callable[[], Program | None]) -> Program | None:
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


def _jitted(plan: Plan) -> tuple[Any, Any]:
    """The plan's function, and the same with only lists for results. JAX would call Python to rebuild a node."""
    nested = jax.jit(functools.partial(_nested, plan=plan), inline=True)

    def flat(arrays: list[jax.Array], rows: jax.Array | None, leaves: list[PyTree], _: Guard) -> PyTree:
        return tuple(map(jax.tree.leaves, nested(arrays, rows, leaves)))

    return nested, jax.jit(flat, donate_argnums=(0,) if plan.writes else ())


# Buffers with equal settings share their programs. A user's function stays out, or it would live as long as this cache.
_shared = functools.lru_cache(1024)(_jitted)


def _devices(compiled: Any) -> set[Any]:
    return {device for sharding in jax.tree.leaves(compiled.output_shardings) for device in sharding.device_set}


def _has_room_for(compiled: Any) -> bool:
    """Whether the device can now allocate what the program needs beside its arguments."""
    memory = compiled.memory_analysis()
    needed = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes if memory else 0
    if needed >= _LEAST_PROBED:
        try:
            jnp.empty((needed >> 20, 2**20), jnp.uint8, device=next(iter(_devices(compiled)))).block_until_ready()
        except jax.errors.JaxRuntimeError:
            return False
    return True
