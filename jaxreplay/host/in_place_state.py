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

_MOST_FUSED = 8  # so many waiting rows share a program with a call. Each further size would compile the call again


class Call(NamedTuple):
    """`function(state, *arguments, *options)` gives a result, or with `writes` the next state and a result."""

    function: Callable[..., Any]
    options: tuple[Hashable, ...] = ()
    writes: bool = False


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
    sends the waiting rows to the device and donates the arrays. So only a shielded step hands either to a program.

    The state is kept as a flat list, since JAX takes longer to rebuild its nodes than to run a small step.

    Attributes:
        like: The state's structure, with no arrays.
        steps: How many steps have been appended here, masked ones included.
        supply: Replace it if items go other than by an append, or if `min_size` changes.
    """

    def __init__(self, state: State, again: Callable[[], State] | None = None) -> None:
        """`again` makes the same state anew, if it is one from `init`."""
        self._arrays, self._structure = jax.tree.flatten(state)
        self.like: Any = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
        self._again, self._shield, self._stage = again, Shield(), Stage(Packing.of(state))
        self.steps, self.supply, self._validated = 0, Supply(), ValidatedShapes(self._stage.packing)
        self._x64 = is_x64()  # rows may still be waiting when the `with` block that turned it on has ended
        self._append: Callable[..., State] | None = None
        self._programs: dict[Hashable, tuple[Callable[..., Any], int]] = {}
        # A state that is committed to no device moves to wherever a write's arguments are, and then needs other
        # programs. `_places` numbers the shardings that its arrays have had, and `_where` is the present number.
        self._where, self._places = 0, {tuple(array.sharding for array in self._arrays): 0}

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
            self._arrays = []
        return not self._arrays or self._arrays[0].is_deleted()

    def stage(self, write: Append, given: PyTree = None) -> None:
        """Lets an append wait. With the arguments that were `given`, later ones like them skip the validator."""
        rows, self._append = self._stage.packing.pack(write), write.function
        if given is not None and write.arguments[1].size == self._stage.packing.envs:
            self._validated.remember(given, write, rows)
        self._put(rows)

    def stage_if_validated(self, given: PyTree) -> bool:
        """Lets one step wait if the validator has passed another like it, and tells whether it did."""
        if (row := self._validated.pack(given)) is not None:
            self._put(row)
        return row is not None

    def write(self, write: Write) -> None:
        self.steps += write.arguments[1].size if isinstance(write, Append) else 0
        self.run(_APPLY, write)

    def run(self, call: Call, *arguments: PyTree) -> Any:
        """The result of a call that comes after the appends that wait. If those are few, one program does both."""
        self._flush(_MOST_FUSED)
        return self._dispatch(call, arguments)

    def _put(self, rows: bytearray | memoryview) -> None:
        self._wake()
        self._again, self.steps = None, self.steps + len(rows) // self._stage.row_bytes * self._stage.packing.envs
        self._stage.put(rows)
        if len(self._stage) >= self._stage.sizes[-1]:
            self._flush(0)

    def _wake(self) -> None:
        """Finishes an interrupted step, allocates a released state again, and refuses one that the user donated."""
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
        """Returns a program, and what `_where` will be after it has run.

        This is done before the shielded step, so that it can be interrupted and sees the caller's JAX settings.
        """
        plan = _Plan(self._structure, structure, call, self._stage.packing, self._append if size else None)
        arrays = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if x.committed else None) for x in self._arrays
        ]
        rows, jitted = self._stage.spec(size) if size else None, _donating if writes else _reading
        with _unwatched(), enable_x64(self._x64 or is_x64()):
            program = _also_in_a_handler(lambda: jitted.lower(arrays, rows, leaves, plan=plan).compile())
        shardings = tuple(program.output_shardings[0] or ())
        return program, self._places.setdefault(shardings, len(self._places))


def _also_in_a_handler(compile_program: Callable[[], Any]) -> Any:
    """Compiles, even in a signal handler that has interrupted JAX while it was tracing one of the same functions.

    JAX takes that for a recursion, since its caches have an unfinished entry for the same shapes and settings. So the
    second try changes the precision of matrix products, which a buffer has none of, and gets entries of its own.
    """
    try:
        return compile_program()
    except RecursionError:
        with jax.default_matmul_precision("F32_F32_F32"):
            return compile_program()


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """Turns off JAX's checks for NaN and infinity. They would raise after the state was donated, and so lose it."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


class _Plan(NamedTuple):
    """The static argument of `_program`."""

    state: Any  # the state's structure
    arguments: Any  # the structure of the call's arguments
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
