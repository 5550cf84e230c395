"""A checkpoint on disk: a manifest that is replaced in one step, and the Orbax folder that it names."""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from jaxreplay.base.paths import PathLike, absolute, flush, make_folder
from jaxreplay.checkpoint.file_format import VERSION, Json
from jaxreplay.checkpoint.files import replacing
from jaxreplay.checkpoint.locks import LOCK, locked
from jaxreplay.checkpoint.processes import wait_for_all

_MANIFEST = "jaxreplay.json"
_ARRAYS = re.compile(r"jaxreplay-arrays-(\d+)")


def commit(path: PathLike, manifest: Json, write_arrays: Callable[[Path], None]) -> None:
    """Writes the arrays beside the old ones, then points the manifest at them. Every process calls it.

    The old arrays go only when the new ones and the manifest that names them are on disk.
    """
    root, leads = absolute(path), jax.process_index() == 0
    names = [entry.name for entry in root.iterdir()] if root.is_dir() else []
    foreign = [name for name in names if name != LOCK and not _is_leftover(name)] if _MANIFEST not in names else []
    if foreign or (root.exists() and not root.is_dir()):
        raise FileExistsError(f"{root} holds something other than a checkpoint. Choose a new path or an empty folder.")
    make_folder(root)
    with locked(root, writing=True) if leads else contextlib.nullcontext():
        wait_for_all("locked")
        numbers = [int(match[1]) for entry in root.iterdir() if (match := _ARRAYS.fullmatch(entry.name))]
        arrays = root / f"jaxreplay-arrays-{max(numbers, default=0) + 1}"
        wait_for_all("listed")
        try:
            write_arrays(arrays)
            wait_for_all("written")
            if leads:
                _publish(arrays, manifest)
        except (OSError, ValueError):  # TensorStore reports its failures as ValueError
            shutil.rmtree(arrays, ignore_errors=True)  # on a full disk, it would keep the next save from fitting
            raise
        if leads:
            flush(root)
            for entry in root.iterdir():
                if _is_leftover(entry.name) and entry != arrays:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    wait_for_all("committed")


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[Json]:
    """The manifest of a checkpoint that no writer replaces meanwhile."""
    with locked(absolute(path), writing=False):
        yield read_manifest(path)


def read_manifest(path: PathLike) -> Json:
    file = absolute(path) / _MANIFEST
    if not file.is_file():
        raise FileNotFoundError(f"There is no finished checkpoint at {file.parent}: {_MANIFEST} is missing.")
    try:
        manifest: Json = json.loads(file.read_bytes())
        newer = manifest["version"] > VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The checkpoint is damaged: {file} cannot be read ({error!r}).") from error
    if newer:
        raise ValueError(
            f"{file.parent} has format {manifest['version']}, and this jaxreplay reads up to {VERSION}. Upgrade it."
        )
    if manifest.pop("sha256", None) != _seal(manifest):
        raise ValueError(f"The checkpoint is damaged: {file} has changed since it was saved.")
    return manifest


def verified_arrays(path: PathLike, manifest: Json) -> Path:
    """The Orbax folder, once every file is as it was saved. Orbax itself reads altered values unawares."""
    arrays: Path = absolute(path) / manifest["arrays"]
    for name, digest in manifest["files"].items():
        if not (file := arrays / name).is_file():
            raise ValueError(f"The checkpoint is damaged: {file} is missing.")
        if _digest(file) != digest:
            raise ValueError(f"The checkpoint is damaged: {file} has changed since it was saved.")
    return arrays


def _publish(arrays: Path, manifest: Json) -> None:
    entries = list(arrays.rglob("*"))
    for entry in [*entries, *[arrays] * bool(entries), arrays.parent]:
        flush(entry)
    files = {file.relative_to(arrays).as_posix(): _digest(file) for file in entries if file.is_file()}
    content = {"version": VERSION, "arrays": arrays.name, "files": files, **manifest}
    with replacing(arrays.parent / _MANIFEST) as file:
        file.write(json.dumps(content | {"sha256": _seal(content)}).encode())


def _is_leftover(name: str) -> bool:
    """Whether an entry is one that a save makes and a later save removes."""
    return bool(_ARRAYS.fullmatch(name)) or name.startswith(f".{_MANIFEST}.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(content: Json) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
