"""A checkpoint on disk: a manifest that is replaced in one step, and the Orbax folder that it names."""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxreplay.base.paths import PathLike, absolute, flush, make_folder
from jaxreplay.checkpoint import orbax_io, processes
from jaxreplay.checkpoint.file_format import VERSION, Json, plans
from jaxreplay.checkpoint.files import replacing
from jaxreplay.checkpoint.locks import LOCK, locked
from jaxreplay.checkpoint.own_thread import stop_if_cancelled

_MANIFEST = "jaxreplay.json"
_ARRAYS = re.compile(r"jaxreplay-arrays-(\d+)")
# What file systems, file managers and Jupyter put into folders by themselves, and may change or remove at any time.
_HOUSEKEEPING = re.compile(
    r"lost\+found|\.nfs\w+|\.fuse_hidden\w+|\.__afs\w+|\.smbdelete.+|\.snapshots?|\.zfs|@eaDir|\.Trash.*|\.directory"
    r"|\.DS_Store|\._.+|\.fseventsd|\.Spotlight-V100|\.TemporaryItems"
    r"|Thumbs\.db|[dD]esktop\.ini|\$RECYCLE\.BIN|System Volume Information|\.ipynb_checkpoints"
)


def commit(path: PathLike, manifest: Json, write_arrays: Callable[[Path], None]) -> list[str]:
    """Writes the arrays beside the old ones, then points the manifest at them. Every process calls it.

    The old arrays are removed only when the new ones, and the manifest that names them, are on disk.

    Returns:
        What could not be removed afterwards, and why. The save has succeeded all the same.
    """
    root, leads, untidy = absolute(path), processes.leads(), []
    refuse_foreign(root, "a checkpoint", _MANIFEST, lambda name: name == LOCK or _is_made_by_a_save(name))
    make_folder(root)
    with locked(root, writing=True) if leads else contextlib.nullcontext(False) as lock_was_refused:
        number, mount_lacks_locks = processes.from_first([_next_number(root) if leads else 0, lock_was_refused])
        if mount_lacks_locks:
            orbax_io.avoid_system_locks()
        arrays = root / f"jaxreplay-arrays-{number}"
        if leads:
            _tidy(root, keep=arrays.name)  # what killed saves left could keep this one from fitting on the disk
        try:
            write_arrays(arrays)
            processes.wait_for_all("written")
            if leads:
                _publish(arrays, manifest)
        except BaseException:
            if leads:
                _tidy(root)
            raise
        if leads:
            flush(root)
            untidy = _tidy(root)
    processes.wait_for_all("committed")
    return untidy


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[Json]:
    """Gives the manifest, and keeps writers from replacing the checkpoint until the block ends."""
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
    """The folder of arrays, after checking that each file is as it was saved. Orbax would not notice a change."""
    arrays: Path = absolute(path) / manifest["arrays"]
    for name, digest in manifest["files"].items():
        if not (file := arrays / name).is_file():
            raise ValueError(f"The checkpoint is damaged: {file} is missing.")
        if _digest(file) != digest:
            raise ValueError(f"The checkpoint is damaged: {file} has changed since it was saved.")
    return arrays


def refuse_foreign(root: Path, kind: str, sign: str, is_ours: Callable[[str], bool]) -> None:
    """Requires that a folder is absent, has the entry `sign`, or has nothing that is someone else's."""
    names = [entry.name for entry in root.iterdir()] if root.is_dir() else []
    others = [name for name in names if not (is_ours(name) or _HOUSEKEEPING.fullmatch(name))]
    if (others and sign not in names) or (root.exists() and not root.is_dir()):
        such_as = f", such as {min(others)}" if others else ""
        raise FileExistsError(
            f"{root} holds something other than {kind}{such_as}. Choose a new path or an empty folder."
        )


def _next_number(root: Path) -> int:
    return 1 + max((int(match[1]) for entry in root.iterdir() if (match := _ARRAYS.fullmatch(entry.name))), default=0)


def _publish(arrays: Path, manifest: Json) -> None:
    """Flushes and hashes the new arrays, and then replaces the manifest, which is the moment at which a save counts."""
    files = {}
    for entry in [arrays, *arrays.rglob("*")] if arrays.is_dir() else []:  # Python scalars alone make no folder
        name = entry.relative_to(arrays)
        if not any(map(_HOUSEKEEPING.fullmatch, name.parts)):
            stop_if_cancelled()
            flush(entry)
            if entry.is_file():
                files[name.as_posix()] = _digest(entry)
    parts = {str(piece[0]) for plan in plans(manifest).values() for piece in plan["pieces"]}
    if not parts <= {name.partition("/")[0] for name in files}:
        raise OSError(
            f"Something removed {arrays} during the save, so any earlier checkpoint stays. On a mount without locks, "
            "only one job at a time may save to a path."
        )
    flush(arrays.parent)
    content = {"version": VERSION, "arrays": arrays.name, "files": files, **manifest}
    stop_if_cancelled()
    with replacing(arrays.parent / _MANIFEST) as file:
        file.write(json.dumps(content | {"sha256": _seal(content)}).encode())


def _tidy(root: Path, keep: str = "") -> list[str]:
    """Removes what saves have made and the manifest does not name. Returns what could not be removed, and why.

    It goes by the manifest on disk and not by how far a save got, so it is safe after an error at any point.
    """
    try:
        entries = list(root.iterdir())
        named = read_manifest(root)["arrays"] if root / _MANIFEST in entries else ""
        unused = [entry for entry in entries if _is_made_by_a_save(entry.name) and entry.name not in (named, keep)]
        if unused:
            flush(root)  # or else a power cut could bring back an older manifest, which names one of these
    except (OSError, ValueError) as error:
        return [f"the earlier arrays in {root} ({error})"]
    failures = []
    for entry in unused:
        try:
            _remove(entry)
        except OSError as error:
            failures.append(f"{entry} ({error})")
    return failures


def _remove(entry: Path) -> None:
    if not entry.is_dir():
        entry.unlink(missing_ok=True)
        return
    shutil.rmtree(entry, ignore_errors=True)  # one busy file must not keep the room of all the others
    if entry.exists():
        shutil.rmtree(entry)  # this time it says why


def _is_made_by_a_save(name: str) -> bool:
    """Whether this is a folder of arrays, or a manifest that was never put in place."""
    return bool(_ARRAYS.fullmatch(name)) or name.startswith(f".{_MANIFEST}.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(content: Json) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
