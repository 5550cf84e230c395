"""A state that is updated in place from Python: its arrays, the appends that wait, and its compiled programs."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax

from jaxreplay.base.node import check_state
from jaxreplay.base.settings import enable_x64, is_tracing, is_x64
from jaxreplay.base.types import PyTree
from jaxreplay.host.programs import Call, Plan, Program, is_watched, unwatched
from jaxreplay.host.shielding import Shield
from jaxreplay.host.staging import Packing, Stage
from jaxreplay.host.strokes import OPEN, Guard, call_and_keep
from jaxreplay.host.validated_shapes import ValidatedShapes
from jaxreplay.states.buffer_states import State
from jaxreplay.writing.write import Append, Write

_MOST_FUSED = 8  # so many waiting rows share a program with a call. Each further size would compile the call again
_MOST_PROGRAMS = 256  # and as many jitted functions, since a user may pass `learn` a new one at each call
_UNKNOWN: Any = object()
_CONFIG = cast(Any, jax.config)
_NOTHING = Call(lambda state: None)
_APPLY = Call(lambda state, write: (write.apply(state), None), writes=True)


@dataclasses.dataclass
class _Ready:
    program: Program
    where: int  # which of `_places` the state is in after it
    tries_strokes: bool = True


class CannotShare(Exception):
    """The user's code in a call must not share a program with the state. Nothing has changed."""


class Supply:
    """For how many more steps a draw is sure to find enough items. Until then it need not wait for the device."""

    def __init__(self) -> None:
        self._until = -1

    def note(self, steps: int, spare: int) -> None:
        """After `steps` steps there were `spare` more items than a draw needs. Each later one evicts at most two."""
        self._until = steps + spare // 2 - 1

    def lasts(self, steps: int) -> bool:
        return steps <= self._until


class InPlaceState:
    """A state that no exception at any moment can lose, or leave with half a write.

    Threads take turns by a lock of the caller's. A signal handler may call `state` between any two lines here, which
    sends the waiting rows to the device and donates the arrays. So the arrays and the count of the bytes sent change
    together, as one entry of `_now`. A program's result goes there in one stroke, or else behind the shield.

    The state is kept as a flat list, since JAX takes longer to rebuild its nodes than to run a small step.

    Attributes:
        like: The state's structure, with no arrays.
        envs: How many steps one `add` has, if it skips the validator.
        steps: How many steps have been appended here, masked ones included.
        supply: Replace it if items go other than by an append, or if `min_size` changes.
    """

    def __init__(self, state: State, again: Callable[[], State] | None = None) -> None:
        """`again` makes the same state anew, if it is one from `init`."""
        arrays, self._structure = jax.tree.flatten(state)
        self.like: Any = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
        self._again, self._shield, self._stage = again, Shield(), Stage(Packing.of(state))
        self.steps, self.supply, self._validated = 0, Supply(), ValidatedShapes(self._stage.packing)
        self._x64 = is_x64()  # rows may still be waiting when the `with` block that turned it on has ended
        self.envs = self._stage.packing.envs
        self._packings = self._stage.packing, Packing.of(state, one_env=True)
        self._programs: dict[Hashable, _Ready | None] = {}
        self._jitted: dict[Callable[..., Any], Callable[..., Any]] = {}
        # A state that is committed to no device moves to wherever a write's arguments are, and then needs other
        # programs. `_places` numbers the shardings that its arrays have had.
        self._places = {tuple(array.sharding for array in arrays): 0}
        # Its one entry has a program's outputs, how many staged bytes have been sent, and which of `_places` applies.
        self._now: collections.deque[PyTree] = collections.deque([((arrays, []), 0, 0)], 1)

    @property
    def _arrays(self) -> list[jax.Array]:
        return self._now[0][0][0]  # type: ignore[no-any-return]

    def state(self) -> Any:
        """The state with every write in it. A later one donates it."""
        self._flush(0)
        return jax.tree.unflatten(self._structure, self._arrays)

    @property
    def is_committed(self) -> bool:
        return bool(self._arrays[0].committed)

    def __repr__(self) -> str:
        with contextlib.suppress(Exception):  # the user may have donated the state, which then prints as such
            self._flush(0)
        return repr(jax.tree.unflatten(self._structure, self._arrays) if self._arrays else self.like)

    def release_if_empty(self) -> bool:
        """Frees a state that was never written, until a call needs it. Tells whether there is nothing to lose."""
        self._shield.settle()
        if self._again is not None:
            self._arrays.clear()
        return not self._arrays or self._arrays[0].is_deleted()

    def stage(self, write: Append, given: PyTree = None, env: int | None = None) -> None:
        """Lets an append wait. With the arguments that were `given`, later ones like them skip the validator.

        `env` is the environment of an append to one alone. The rows that wait for another are sent first.
        """
        if self._stage.append is not write.function or self._stage.env != env:
            self._flush(0)
            self._stage = Stage(self._packings[env is not None], write.function, env, self._now[0][1])
        rows = self._stage.packing.pack(write)
        if given is not None and write.arguments[1].size == self._stage.packing.envs:
            self._validated.remember(given, write, rows)
        self._put(rows)

    def stage_if_validated(self, given: PyTree) -> bool:
        """Lets one step wait if the validator has passed another like it, and tells whether it did."""
        if self._stage.env is not None or (row := self._validated.pack(given)) is None:
            return False
        self._put(row)
        return True

    def write(self, write: Write) -> None:
        self.steps += write.arguments[1].size if isinstance(write, Append) else 0
        self.run(_APPLY, write)

    def jitted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """One `jit` for equal functions, as bound methods are. It lives no longer than this state."""
        if (jitted := self._jitted.get(function)) is None:
            if len(self._jitted) >= _MOST_PROGRAMS:
                self._jitted.clear()
            jitted = self._jitted[function] = jax.jit(lambda *arguments: function(*arguments))
        return jitted

    def run(self, call: Call, *arguments: PyTree) -> Any:
        """The result of a call that comes after the appends that wait. If those are few, one program does both."""
        return self._dispatch(call, arguments, self._flush(_MOST_FUSED))

    def _put(self, rows: bytearray | memoryview) -> None:
        self._wake()
        self._again, self.steps = None, self.steps + len(rows) // self._stage.row_bytes * self._stage.packing.envs
        self._stage.put(rows)
        if self._stage.waiting(self._now[0][1]) >= self._stage.sizes[-1]:
            self._flush(0)

    def _wake(self) -> None:
        """Finishes an interrupted step, allocates a released state again, and refuses one that the user donated."""
        self._shield.settle()
        if not self._arrays and self._again is not None:
            with jax.ensure_compile_time_eval() if is_tracing() else contextlib.nullcontext():
                self._arrays[:] = jax.tree.leaves(self._again())
        # A handler may donate the arrays at any moment, but it then keeps their successors.
        if (arrays := self._arrays)[0].is_deleted() and arrays is self._arrays:
            check_state(jax.tree.unflatten(self._structure, arrays), State)

    def _flush(self, down_to: int) -> int:
        """Sends rows until at most so many wait, and gives the size in which those would go."""
        self._wake()
        while (rows := self._stage.waiting(self._now[0][1])) > min(down_to, self._stage.sizes[-1]):
            self._dispatch(_NOTHING, (), self._stage.size_for(rows))
        return self._stage.size_for(rows)

    def _dispatch(self, call: Call, arguments: tuple[PyTree, ...], size: int) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        settings = _CONFIG.jax_enable_x64, _CONFIG.jax_default_device, _CONFIG.jax_default_matmul_precision
        context = self._now[0][2], settings, jax.sharding.get_abstract_mesh()
        key = call, size, size and self._stage.append, structure, context, *map(_type_and_place, leaves)
        if (ready := self._programs.get(key, _UNKNOWN)) is _UNKNOWN:
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs.clear()
            ready = self._programs[key] = self._compile(call, size, leaves, structure)
        if ready is None:
            raise CannotShare
        program = ready.program
        if not (size or call.writes):
            return jax.tree.unflatten(program.result, program.compiled(self._arrays, None, leaves, OPEN)[1])
        if ready.tries_strokes and (in_c := program.in_c) is not None and not is_watched():
            guard = Guard(self._now)
            try:
                return self._write(ready, in_c, size, leaves, guard)
            except TypeError:
                if not guard.has_refused:
                    raise
                ready.tries_strokes = False  # JAX never takes its path in C++ for arguments on which it has failed
        self._again, x64 = None, is_x64()

        def step() -> Any:
            with unwatched(), enable_x64(x64):  # another thread has JAX's global settings
                return self._write(ready, program.compiled, size, leaves, Guard())

        return self._shield.run(step)

    def _write(self, ready: _Ready, run: Callable[..., Any], size: int, leaves: list[PyTree], guard: Guard) -> Any:
        entries = self._stage.entries()  # first, so that they have all that has not been sent
        (arrays, _), sent, _ = guard.latest = self._now[0]
        rows, sent = self._stage.oldest(entries, sent, size)
        _, results = call_and_keep(self._now, run, (arrays, rows, leaves, guard), sent, ready.where)
        result = jax.tree.unflatten(ready.program.result, results)
        results.clear()  # they are the caller's to free
        self._stage.forget(sent)
        return result

    def _compile(self, call: Call, size: int, leaves: list[PyTree], structure: Any) -> _Ready | None:
        """Gives None if the user's code in the call cannot share a program with the state.

        It runs before the shielded step, so that it can be interrupted and sees the caller's JAX settings.
        """
        plan = Plan(self._structure, structure, call, self._stage.packing, self._stage.append if size else None)
        arrays = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if x.committed else None) for x in self._arrays
        ]
        # JAX would move the store to the devices of the user's arrays, or to those that the user's code names.
        home, committed = self._arrays[0].sharding.device_set, (x for x in leaves if getattr(x, "committed", False))
        if call.has_users_code and (any(x.sharding.device_set != home for x in committed) or self._x64 > is_x64()):
            return None
        with enable_x64(self._x64 or is_x64()):
            program = Program.of(plan, arrays, self._stage.spec(size) if size else None, leaves)
        if program is None or (call.has_users_code and program.devices - home):
            return None
        return _Ready(
            program, self._places.setdefault(tuple(program.compiled.output_shardings[0] or ()), len(self._places))
        )


def _type_and_place(leaf: PyTree) -> tuple[object, ...]:
    if isinstance(leaf, jax.Array):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), leaf.sharding, leaf.committed
    return type(leaf), getattr(leaf, "shape", None), getattr(leaf, "dtype", None)
