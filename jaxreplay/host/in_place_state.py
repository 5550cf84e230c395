"""A state that is updated in place from Python: its arrays, the appends that wait, and its compiled programs."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, cast

import jax

from jaxreplay.base.node import check_state
from jaxreplay.base.ordering import finish_first
from jaxreplay.base.settings import enable_x64, is_tracing, is_x64
from jaxreplay.base.types import PyTree
from jaxreplay.host.shielding import Shield
from jaxreplay.host.staging import Packing, Stage
from jaxreplay.host.validated_shapes import ValidatedShapes
from jaxreplay.states.buffer_states import State
from jaxreplay.writing.write import Append, Write

_MOST_FUSED = 8  # rows that go in with another call. More go first, since each size compiles that call again


class Call(NamedTuple):
    """`function(state, *arguments, *options)` gives a result, or with `writes` the next state and a result."""

    function: Callable[..., Any]
    options: tuple[Hashable, ...] = ()
    writes: bool = False


class Supply:
    """Until when a draw is sure to find enough, so that it need not wait for the device to say so."""

    def __init__(self) -> None:
        self._until = -1

    def note(self, steps: int, spare: int) -> None:
        """After `steps`, there were `spare` items more than a draw needs. A step withdraws at most two."""
        self._until = steps + spare // 2 - 1

    def lasts(self, steps: int) -> bool:
        return steps <= self._until


class InPlaceState:
    """No exception at any moment loses the state or half applies a write. Callers take turns by a lock of their own.

    The state is held as a flat list, since JAX takes longer to rebuild its nodes than to run a small step.

    Attributes:
        like: The state's structure, with no arrays.
        steps: At least as many as have been appended here.
        supply: To be replaced when items go other than by an append, or a draw needs more of them.
    """

    def __init__(self, state: State, again: Callable[[], State] | None = None) -> None:
        """`again` makes the same state anew, if it is one from `init`."""
        self._arrays, self._structure = jax.tree.flatten(state)
        self.like: Any = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
        self._again, self._shield, self._stage = again, Shield(), Stage(Packing.of(state))
        self.steps, self.supply, self._validated = 0, Supply(), ValidatedShapes(self._stage.packing)
        self._x64 = is_x64()  # a write that waits may outlast a `with` block that set it
        self._append: Callable[..., State] | None = None
        self._programs: dict[Hashable, tuple[Callable[..., Any], int]] = {}
        # A state that is committed to no device follows a write's arguments, and then needs other programs.
        self._where, self._places = 0, {tuple(array.sharding for array in self._arrays): 0}

    def state(self) -> Any:
        """The state with every write in it. A later one donates it."""
        self._flush(0)
        return jax.tree.unflatten(self._structure, self._arrays)

    @property
    def is_committed(self) -> bool:
        return bool(self._arrays[0].committed)

    def __repr__(self) -> str:
        self._shield.settle()
        is_gone = self._arrays and self._arrays[0].is_deleted()
        return repr(jax.tree.unflatten(self._structure, self._arrays) if is_gone else self.state())

    def release_if_empty(self) -> bool:
        """Frees a state that was never written, until a call needs it. Tells whether there is nothing to lose."""
        self._shield.settle()
        if self._again is not None:
            self._arrays = []
        return not self._arrays or self._arrays[0].is_deleted()

    def stage(self, write: Append, given: PyTree = None) -> None:
        """Stages an append. With the arguments that it was made from, the next call like it may `repeat`."""
        rows, self._append = self._stage.packing.pack(write), write.function
        if given is not None and write.arguments[1].size == self._stage.packing.envs:
            self._validated.remember(given, write, rows)
        self._put(rows)

    def stage_if_validated(self, given: PyTree) -> bool:
        """Stages a step like one that `stage` had, unless it needs the validator."""
        if (row := self._validated.pack(given)) is not None:
            self._put(row)
        return row is not None

    def write(self, write: Write) -> None:
        self.steps += write.arguments[1].size if isinstance(write, Append) else 0
        self.run(_APPLY, write)

    def run(self, call: Call, *arguments: PyTree) -> Any:
        """The call's result, after the appends that wait: with a few of them, in one dispatch."""
        self._flush(_MOST_FUSED)
        return self._dispatch(call, arguments)

    def _put(self, rows: bytearray | memoryview) -> None:
        self._wake()
        self._again, self.steps = None, self.steps + len(rows) // self._stage.row_bytes * self._stage.packing.envs
        self._stage.put(rows)
        if len(self._stage) >= self._stage.sizes[-1]:
            self._flush(0)

    def _wake(self) -> None:
        self._shield.settle()
        if not self._arrays and self._again is not None:
            with jax.ensure_compile_time_eval() if is_tracing() else contextlib.nullcontext():
                self._arrays = jax.tree.leaves(self._again())
        if self._arrays[0].is_deleted():
            check_state(jax.tree.unflatten(self._structure, self._arrays), State)

    def _flush(self, down_to: int) -> None:
        self._wake()
        while len(self._stage) > min(down_to, self._stage.sizes[-1]):
            self._dispatch(_NOTHING, ())

    def _dispatch(self, call: Call, arguments: tuple[PyTree, ...]) -> Any:
        stage, (leaves, structure) = self._stage, jax.tree.flatten(arguments)
        size = stage.next_size()
        writes = bool(size or call.writes)
        context = self._where, cast(Any, jax.config).jax_default_device, jax.sharding.get_abstract_mesh()
        key = call, size, context, structure, *[(x.shape, x.dtype, getattr(x, "sharding", None)) for x in leaves]
        if (found := self._programs.get(key)) is None:
            found = self._programs[key] = self._compile(call, size, leaves, structure, writes)
        program, where = found
        if not writes:
            return program(self._arrays, None, leaves)[1]

        def step() -> Any:
            with _unwatched():
                self._arrays, result = program(self._arrays, stage.oldest(size) if size else None, leaves)
            self._again, self._where = None, where
            stage.drop(size)
            return result

        return self._shield.run(step)

    def _compile(
        self, call: Call, size: int, leaves: list[PyTree], structure: Any, writes: bool
    ) -> tuple[Callable[..., Any], int]:
        """A program, and `_where` after it. Out here, compiling can be interrupted and sees the caller's settings."""
        plan = _Plan(self._structure, structure, call, self._stage.packing, self._append if size else None)
        rows, jitted = self._stage.oldest(size) if size else None, _donating if writes else _reading
        with _unwatched(), enable_x64(self._x64 or is_x64()):
            program = jitted.lower(self._arrays, rows, leaves, plan=plan).compile()
        shardings = tuple(program.output_shardings[0] or ())
        return program, self._places.setdefault(shardings, len(self._places))


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """JAX's check for NaN raises after the state was donated, and from a later call than the one that gave it."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


class _Plan(NamedTuple):
    state: Any  # its structure
    arguments: Any  # theirs
    call: Call
    packing: Packing
    append: Callable[..., State] | None


def _program(arrays: list[jax.Array], rows: jax.Array | None, leaves: list[PyTree], plan: _Plan) -> PyTree:
    state, arguments = jax.tree.unflatten(plan.state, arrays), jax.tree.unflatten(plan.arguments, leaves)
    if plan.append is not None and rows is not None:
        append = Write(plan.append, plan.packing.unpack(rows)).apply
        state = finish_first(append, state) if plan.call.writes else append(state)
    result = plan.call.function(state, *arguments, *plan.call.options)
    if plan.call.writes:
        state, result = result
    return jax.tree.leaves(state) if plan.call.writes or rows is not None else None, result


_reading = jax.jit(_program, static_argnames="plan")
_donating = jax.jit(_program, static_argnames="plan", donate_argnums=0)
_NOTHING = Call(lambda state: None)
_APPLY = Call(lambda state, write: (write.apply(state), None), writes=True)
