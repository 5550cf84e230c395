"""The folder of an `OnDisk`, which one process has at a time. `docs/disk.md` describes the format."""

import contextlib
import fnmatch
import weakref

import jax

from jaxreplay.base.paths import PathLike, absolute, flush, make_folder
from jaxreplay.base.types import PyTree
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.checkpoint import directory, file_format, loading, locks, saving
from jaxreplay.checkpoint.file_format import Json
from jaxreplay.disk import files
from jaxreplay.disk.observations import NUMBER_SPEC, Observations, Size, newest_numbers
from jaxreplay.states.buffer_states import BufferState

VERSION = 1

_LOCK, _STATE = "jaxreplay-disk.lock", "jaxreplay-disk-state"


class Folder:
    """The state is first saved while it is empty, before the files of observations are made.

    So files without a saved state are damage, and so is a saved state that names rows of missing files. Whatever else
    a kill can leave is a replay that is still empty.

    Attributes:
        manifest: That of the save that was found on opening, or None.
        release: Closes the files and ends the lock. It is also called when the folder is dropped.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = absolute(path)
        directory.refuse_foreign(self.path, "a replay", _STATE, lambda name: name == _LOCK or _is_observations(name))
        make_folder(self.path)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(locks.claimed(self.path / _LOCK))
            self.manifest = self._read_manifest()
            self._open = on_failure.pop_all()
        self.release = weakref.finalize(self, self._open.close)

    def create(self, state: BufferState, obs: PyTree, key: Json) -> Observations:
        size = Size.of(state.steps)
        self._save_state(state, obs, size, key)
        return self._observations(obs, size, create=True)

    def saved_example(self) -> PyTree:
        """One step as it was saved. Raises `ValueError` if it had containers of the user's."""
        assert self.manifest is not None
        obs = file_format.decode_example(self.manifest["notes"]["disk"]["obs"])
        return file_format.decode_example(self.manifest["states"][""]["example"]).replace(obs=obs, next_obs=obs)

    def load(self, buffer: Buffer, example: PyTree) -> tuple[BufferState, Observations, Json]:
        """The saved state, observations and key, if they are of this buffer and of steps like `example`."""
        assert self.manifest is not None
        notes = self.manifest["notes"]["disk"]
        if (given := _described(example.obs)) != notes["leaves"]:
            raise ValueError(f"obs: {self.path} holds {notes['leaves']}, got {given}. Use another path for those.")
        like = jax.eval_shape(buffer.init, example.replace(obs=NUMBER_SPEC, next_obs=NUMBER_SPEC))
        state: BufferState = loading.load_opened(self.path / _STATE, self.manifest, like, local=True)
        size = Size.of(state.steps)
        size = size._replace(spare=notes["rows"] - size.needed)
        observations = self._observations(example.obs, size, create=not newest_numbers(state.steps).any())
        return state, observations, self.manifest["notes"]["key"]

    def save(self, state: BufferState, observations: Observations, key: Json) -> None:
        """The observations must have been flushed."""
        self._save_state(state, observations.spec, observations.size, key)

    def _save_state(self, state: BufferState, obs: PyTree, size: Size, key: Json) -> None:
        disk = {
            "version": VERSION,
            "rows": size.rows,
            "obs": file_format.encode_example(obs),
            "leaves": _described(obs),
        }
        saving.save_with_notes(self.path / _STATE, state, {"key": key, "disk": disk}, local=True)

    def _observations(self, obs: PyTree, size: Size, *, create: bool) -> Observations:
        observations = Observations(self.path, obs, size, create=create)
        self._open.callback(observations.close)
        flush(self.path)
        return observations

    def _read_manifest(self) -> Json | None:
        try:
            manifest = directory.read_manifest(self.path / _STATE)
        except FileNotFoundError as error:
            if any(self.path.glob(files.PATTERN)):
                raise ValueError(f"The replay is damaged: {self.path} has observations but no state. {error}") from None
            return None
        if (version := manifest["notes"]["disk"]["version"]) > VERSION:
            raise ValueError(f"{self.path} has format {version}, and this jaxreplay reads up to {VERSION}. Upgrade it.")
        return manifest


def _is_observations(name: str) -> bool:
    return fnmatch.fnmatch(name, files.PATTERN)


def _described(obs: PyTree) -> list[str]:
    leaves = jax.tree_util.tree_leaves_with_path(obs)
    return [f"obs{jax.tree_util.keystr(path)}: {leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves]
