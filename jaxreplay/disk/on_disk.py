"""A `Stateful` whose state holds the numbers of its observations, which are in files."""

import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import numpy as np
from typing_extensions import TypeVar

from jaxreplay.base.paths import PathLike
from jaxreplay.base.step import Transition, step_spec
from jaxreplay.base.types import ArrayLike, HostArray, PyTree
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.buffers.transition import TransitionBatch
from jaxreplay.disk.delivery import Delivery
from jaxreplay.disk.folder import Folder
from jaxreplay.disk.incoming import Incoming
from jaxreplay.disk.observations import NUMBER_SPEC, Observations, newest_numbers
from jaxreplay.host.calls import Key
from jaxreplay.host.core import Core, in_turn
from jaxreplay.host.draw_methods import DrawMethods
from jaxreplay.host.in_place_state import InPlaceState
from jaxreplay.host.waiting import Closed
from jaxreplay.host.write_methods import WriteMethods
from jaxreplay.storage.bits import bits_spec, is_key
from jaxreplay.writing import one_env

BatchT = TypeVar("BatchT", bound=Batch, covariant=True, default=Batch[Transition])

_FLAG = jax.ShapeDtypeStruct((), bool)
_CLOSED = "is closed. Open it again with OnDisk(buffer, path)."
_NEEDS_EXAMPLE = "holds containers of your own, which a file cannot rebuild. Call init(example) first."


class OnDisk(WriteMethods[BatchT], DrawMethods[BatchT]):
    """A [`Stateful`][jaxreplay.Stateful] whose observations are in files, for more pixels than memory holds.

    It has that class's methods, holds the same items after the same calls, and draws the same batches from the same
    seed. Memory holds only the actions, rewards, extras, flags and priorities. It has no `load` or `state`, and cannot
    be copied or pickled: opening a `path` that was saved resumes it, with its priorities and its key.

    After a kill or a power cut it opens as it was at a completed save. It saves of its own accord before a write would
    replace an observation that the last save needs, which is after about a quarter of its capacity. An `extend` of more
    than that is stored in parts with a save after each, so an exception or a kill may leave only its first steps.

    Args:
        buffer: A `TransitionBuffer`, a `SequenceBuffer` or an `EpisodeBuffer`. Set `compact=True`, which halves the
            size of the files.
        path: The replay's own folder, which is made if need be.
        seed: The seed of the random draws, unless a saved key is resumed.
        batch_device: Where batches go, as a device or a sharding for their leading axes. None means JAX's default
            device.

    Raises:
        BlockingIOError: If `path` is open already, in this process or another.
        FileExistsError: If `path` holds something other than a replay. It is left untouched.
        ValueError: If `path` was saved with other settings, or one of its files is missing or cut short.

    Examples:
        >>> import tempfile, numpy as np, jaxreplay as jxr
        >>> buffer, folder = jxr.TransitionBuffer(1000, compact=True), tempfile.TemporaryDirectory()
        >>> frames = np.zeros((2, 84, 84), np.uint8)
        >>> with jxr.OnDisk(buffer, folder.name) as replay:
        ...     replay.add(jxr.Transition(frames[0], 3, 1.0, frames[1], terminated=False, truncated=False))
        >>> with jxr.OnDisk(buffer, folder.name) as replay:
        ...     len(replay), replay.sample(32).data.obs.shape
        (1, (32, 84, 84))
        >>> folder.cleanup()
    """

    _placement: Delivery

    def __init__(
        self, buffer: StreamBuffer[BatchT], path: PathLike, *, seed: int = 0, batch_device: Any = None
    ) -> None:
        _check_kind(buffer)
        self._refusal: str | None = None  # why no call may go on
        self._process = os.getpid()
        Core.__init__(self, buffer, seed, None, batch_device)
        self._placement, self._folder = Delivery(batch_device), Folder(path)
        # The number that each environment wrote last, now and as of a save. None stands for "read it from the state".
        self._newest: HostArray | None = None
        self._saved: HostArray
        if self._folder.manifest is not None:
            try:
                self._open_saved()
            except BaseException:
                self._folder.release()
                raise

    @in_turn
    def init(self, example: Transition) -> None:
        """Says what one step is like. Unlike a `Stateful`'s `init`, it keeps what is stored, which `clear` removes.

        You need it only to resume data in containers of your own, such as a `NamedTuple`, which a file cannot rebuild.

        Raises:
            ValueError: If the steps that are stored are not like `example`.
        """
        spec = step_spec(example)
        if self._refusal is _NEEDS_EXAMPLE:
            self._resume(spec)
        elif self._in_place is None:
            self._create(spec)
        elif jax.tree.flatten(spec.replace(terminated=_FLAG, truncated=_FLAG)) != jax.tree.flatten(self._spec):
            raise ValueError(f"example: {self._folder.path} holds steps like {self._spec}, got {spec}.")

    def save(self) -> None:
        """Writes what is new since the last save, and the small fields. A signal handler may call it.

        Other threads go on while the observations are flushed, and wait while the small fields are written.

        Raises:
            OSError: If the disk is full. The last save stays, and this one may be tried again once there is room.
        """
        if self._in_place is None:
            return
        self._flush()
        with self._lock:
            # A handler may have interrupted a write. An earlier save's numbers then stay, and protect this one too.
            state, newest = self._allocated().state(), self._newest
            self._flush()
            self._folder.save(state, self._placement.observations, self._key.as_json())
            self._saved = self._saved if newest is None else newest

    def close(self) -> None:
        """Saves, and frees the folder for another process. It closes even if that save fails.

        Calls that wait raise `RuntimeError`, as does every later call, and the iterators of `batches` end. In a
        signal handler, call `save` instead: a write that `close` interrupts may return without having stored its steps.
        """
        with self._lock:
            super().close()
            try:
                if self._refusal is None:
                    self.save()
            finally:
                self._refusal = _CLOSED
                self._folder.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if "_folder" not in vars(self):  # a debugger may print one whose constructor has raised
            return "OnDisk(unfinished)"
        return f"OnDisk({self._buffer!r}, {str(self._folder.path)!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An OnDisk cannot be copied or pickled, since its files have one owner. Close it, and open its path."
        )

    @property  # type: ignore[misc]
    def state(self) -> NoReturn:
        raise AttributeError(
            "An OnDisk has no state to read or set, since its observations are in files. Use history()."
        )

    # These keep the lock until they have read the observations of what they drew.
    sample, sample_steps = in_turn(DrawMethods.sample), in_turn(DrawMethods.sample_steps)

    @functools.wraps(DrawMethods.relabel)
    def relabel(
        self,
        batch: TransitionBatch,
        fn: Callable[..., Transition],
        goals: PyTree = None,
        *,
        where: ArrayLike | None = None,
    ) -> TransitionBatch:
        windows = functools.partial(self._read, self._buffer._windows)
        relabelled: TransitionBatch = self._buffer._relabel(windows, batch, fn, goals, where)
        return relabelled

    @property
    def _in_place(self) -> InPlaceState | None:
        """Every method starts from this, so it is where a call is refused."""
        if self._process != os.getpid():
            raise RuntimeError("This OnDisk belongs to the process from which this one was forked. Use it there.")
        if self._refusal is not None:
            raise (Closed if self._refusal is _CLOSED else ValueError)(f"{self._folder.path} {self._refusal}")
        return self._kept

    @_in_place.setter
    def _in_place(self, in_place: InPlaceState | None) -> None:
        self._kept = in_place

    @property
    def _spec(self) -> Transition:
        obs = self._placement.observations.spec
        spec: Transition = self._stored.replace(obs=obs, next_obs=obs)
        return spec

    @in_turn
    def _append(
        self,
        data: PyTree,
        mask: ArrayLike | None,
        priorities: ArrayLike | None,
        *,
        many: bool,
        env: int | None = None,
        deadline: float | None = None,
    ) -> None:
        """Writes the observations before their numbers, so that the state never names a row that is not whole.

        These buffers always have room, so it never waits.
        """
        buffer, envs, is_first = self._buffer, slice(None), self._in_place is None
        if env is not None:
            env = one_env.check_env(env, buffer._env_shape)
            buffer, envs = one_env.without_envs(buffer), slice(env, env + 1)
        spec = step_spec(buffer._example_in(data, many=many)) if is_first else self._spec
        steps = Incoming.checked(data, mask, priorities, spec, buffer._env_shape, many)
        if is_first:
            self._create(spec)
        observations, size = self._placement.observations, self._placement.observations.size.only(envs)
        if (newest := self._newest) is None:
            newest = self._newest = np.array(newest_numbers(self._allocated().state().steps))
        whole = steps.numbered(observations, size, newest[envs])
        if len(parts := whole.in_parts(size.spare)) > 1:  # the buffer must refuse before any part is in
            self._prepared(*whole.arguments(), many, env)
        for part in parts:
            if np.any(size.between(self._saved[envs], newest[envs]) + part.taken.sum(0) > size.spare):
                self.save()
            part.write(observations)
            self._newest, newest = None, newest.copy()  # a save keeps the old array
            super()._append(*part.arguments(), many=many, env=env)
            newest[envs] = part.at_next[-1]
            self._newest = newest

    def _create(self, spec: Transition) -> None:
        _check_kind(self._buffer)
        for path, leaf in jax.tree_util.tree_leaves_with_path(spec.obs):
            name = f"obs{jax.tree_util.keystr(path)}"
            if is_key(leaf.dtype):
                raise TypeError(f"{name}: a file cannot hold a typed key. Store its key_data.")
            if not leaf.dtype.isnative:
                raise TypeError(
                    f"{name}: JAX needs the machine's byte order, got {leaf.dtype}. Convert it with astype."
                )
            bits_spec(leaf)  # refuses what a buffer in memory would
        in_place = self._allocate(spec.replace(obs=NUMBER_SPEC, next_obs=NUMBER_SPEC))
        self._go_on_from(in_place, self._folder.create(in_place.state(), spec.obs, self._key.as_json()), self._key)

    def _open_saved(self) -> None:
        try:
            example = self._folder.saved_example()
        except ValueError:
            self._refusal = _NEEDS_EXAMPLE
        else:
            self._resume(step_spec(example))

    def _resume(self, spec: Transition) -> None:
        state, observations, key = self._folder.load(self._buffer, spec)
        self._go_on_from(self._taken_over(state), observations, Key.from_json(key))
        self._refusal = None

    def _go_on_from(self, in_place: InPlaceState, observations: Observations, key: Key) -> None:
        """Takes over a state that is as it was last saved."""
        self._placement.observations, self._stored = observations, in_place.like.steps.spec()
        self._newest = self._saved = np.array(newest_numbers(in_place.state().steps))
        self._go_on_with(in_place, key.typed())

    def _flush(self) -> None:
        try:
            self._placement.observations.flush()
        except OSError:
            # The system has dropped what it could not write, and would report a second flush as a success.
            self._refusal = "could not write its observations. Close it and open it again, to go on from the last save."
            raise


def _check_kind(buffer: object) -> None:
    if not isinstance(buffer, StreamBuffer):
        raise TypeError(
            f"buffer: expected a TransitionBuffer, a SequenceBuffer or an EpisodeBuffer, got {type(buffer).__name__}. "
            "Only a Transition says which fields are observations."
        )
