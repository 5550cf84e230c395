"""Arrays to and from Orbax, a bounded part at a time.

Orbax holds about three copies of whatever one call reads, so the arrays are spread over several
Orbax checkpoints, and a large one is cut along an axis that is not sharded.
"""

import contextlib
import functools
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxreplay.base.types import DType, Shape
from jaxreplay.checkpoint import own_thread
from jaxreplay.checkpoint.destinations import is_on_host, placement
from jaxreplay.checkpoint.processes import is_alone, is_local

Plan = dict[str, Any]  # an array's shape, dtype, the axis it is cut along, and pieces of [part, key, start, stop]

PARTS, LEAST_PART_BYTES = 16, 2**24
_PLAIN_PATH = re.compile(r"(?!.*\.__lock|..+:/)[\w/:. =,+@()~-]+")


class Spans(NamedTuple):
    """An array that is never made whole: `cut(start, stop)` makes a span of it along `axis`."""

    shape: Shape
    dtype: DType
    axis: int
    cut: Callable[[int, int], jax.Array]


def plan(arrays: dict[str, Any]) -> dict[str, Plan]:
    """Assigns the pieces of each array to parts. An empty array, which Orbax would refuse, has none.

    `Spans` come last and share no part with other arrays, so `load` can read all the others before any of them.
    """
    sizes = {name: math.prod(array.shape) * array.dtype.itemsize for name, array in arrays.items()}
    limit = max(sum(sizes.values()) // PARTS, LEAST_PART_BYTES)
    plans, part = {}, -1
    for lazy in (False, True):
        used = limit  # so that the first piece opens a part
        for key, (name, array) in enumerate(arrays.items()):
            if isinstance(array, Spans) != lazy:
                continue
            axis = array.axis if lazy else _longest_whole_axis(array) if sizes[name] > limit else None
            length = 1 if axis is None else array.shape[axis]
            pieces, step = [], max(length * limit // max(sizes[name], 1), 1)
            for start in range(0, length if sizes[name] else 0, step):
                stop = min(start + step, length)
                size = sizes[name] * (stop - start) // length
                part, used = (part + 1, size) if used + size > limit else (part, used + size)
                pieces.append([part, str(key), start, stop])
            plans[name] = {"shape": list(array.shape), "dtype": str(array.dtype), "axis": axis, "pieces": pieces}
    return plans


def write(arrays: dict[str, Any], plans: dict[str, Plan], folder: Path) -> None:
    """Writes each part and reads it back at once, since Orbax has been seen to return without having written it."""

    def piece(name: str, start: int, stop: int) -> Any:
        cut = _cut(arrays[name], plans[name]["axis"], start, stop)
        # Among several processes, Orbax takes no JAX array that only one of them has.
        return np.asarray(cut) if is_alone() or (jax.process_count() > 1 and is_local(cut)) else cut

    with _plain_path(folder) as path:
        for part, pieces in _by_part(plans):
            own_thread.stop_if_cancelled()
            items = {key: piece(name, start, stop) for name, key, start, stop in pieces}
            try:
                _save(path / str(part), items)
            except ValueError as error:
                raise _as_os_error(error, folder) from error
            shardings = {key: None if is_local(item) else item.sharding for key, item in items.items()}
            del items
            try:
                _restore(path / str(part), shardings)
            except Exception as error:  # Orbax raises the bare class too
                raise OSError(f"{folder} does not read back, so any earlier checkpoint stays: {error}") from error


def read(plans: dict[str, Plan], targets: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Reads whole arrays. Each comes in NumPy if its target is in NumPy, and otherwise on its target's devices."""

    def piece_sharding(name: str) -> Sharding | None:
        axis = plans[name]["axis"]
        return placement(targets[name]) if axis is None or _is_whole(targets[name], axis) else None

    cut_or_empty = [name for name, entry in plans.items() if entry["axis"] is not None or not entry["pieces"]]
    arrays = {name: _zeros(plans[name], targets[name]) for name in cut_or_empty}
    for name, start, piece in read_pieces(plans, {name: piece_sharding(name) for name in plans}, folder):
        axis, on_host = plans[name]["axis"], is_on_host(targets[name])
        if axis is None:
            arrays[name] = piece if on_host else jax.device_put(piece, placement(targets[name]))
        elif on_host:
            _cut(arrays[name], axis, start, start + piece.shape[axis])[...] = piece
        else:
            arrays[name] = _paste(arrays[name], piece, start, axis).block_until_ready()
        del piece  # before the next part is read
    return arrays


def read_pieces(
    plans: dict[str, Plan], shardings: dict[str, Sharding | None], folder: Path
) -> Iterator[tuple[str, int, Any]]:
    """Yields an array's name, the start of a piece of it, and that piece, which is in NumPy if it has no sharding."""
    with _plain_path(folder) as path:
        for part, pieces in _by_part(plans):
            wanted = {key: shardings[name] for name, key, _, _ in pieces}
            items = own_thread.run(functools.partial(_restore, path / str(part), wanted))
            for name, key, start, _ in pieces:
                yield name, start, items.pop(key)


def avoid_system_locks() -> None:
    """From now on, has TensorStore lock a file by making another beside it, which works on a mount without locks.

    Orbax has no option for this, so it goes into Orbax's private defaults. That is why only such a mount asks for it.
    """
    from orbax.checkpoint._src.serialization import tensorstore_utils

    getattr(tensorstore_utils, "_DEFAULT_OCDBT_TS_CONTEXT", {})["file_io_locking"] = {"mode": "lockfile"}


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """A path to `folder` that Orbax takes literally.

    Orbax globs its paths and TensorStore parses them as URLs, so a name such as `lr=[3,4]` is reached by a link.
    """
    if _PLAIN_PATH.fullmatch(folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        link = Path(temporary, "checkpoint")
        try:
            link.symlink_to(folder.parent, target_is_directory=True)
        except OSError as error:
            raise OSError(
                f"{folder.parent} has characters that Orbax would misread, and a link to it cannot be made ({error}). "
                "Windows allows links only in Developer Mode. Choose a path of letters, digits, spaces and . _ - = , +"
            ) from error
        yield link / folder.name


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # takes seconds, so only those who save or load pay for it

    # By default Orbax renames a finished folder, which a mounted bucket cannot do. Our manifest makes that needless.
    in_place = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE, allow_legacy_atomic_rename=True)
    if is_alone():
        from jaxreplay.checkpoint import orbax_alone

        return orbax_alone.checkpointer(atomicity_options=in_place)
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(), atomicity_options=in_place)


def _save(folder: Path, items: dict[str, Any]) -> None:
    import orbax.checkpoint as ocp

    with _checkpointer() as checkpointer:
        checkpointer.save(folder, ocp.args.PyTreeSave(items))


def _restore(folder: Path, shardings: dict[str, Sharding | None]) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    wanted = {
        key: ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(restore_type=np.ndarray)
        for key, sharding in shardings.items()
    }
    with _checkpointer() as checkpointer:
        items: dict[str, Any] = checkpointer.restore(folder, ocp.args.PyTreeRestore(restore_args=wanted))
    return items


def _as_os_error(error: ValueError, folder: Path) -> OSError:
    """TensorStore reports a failed write, as on a full disk, by a `ValueError` whose text has the system's code."""
    if found := re.search(r"(?:OS error |os_error_code=')(\d+)", str(error)):
        code = int(found[1])
        return OSError(code, f"{os.strerror(code)}, so any earlier checkpoint stays", str(folder))
    return OSError(f"{folder} could not be written, so any earlier checkpoint stays: {error}")


def _is_whole(array: jax.Array, axis: int) -> bool:
    """Whether every device has all of this axis."""
    sharding = placement(array)
    return sharding is None or axis >= array.ndim or sharding.shard_shape(array.shape)[axis] == array.shape[axis]


def _longest_whole_axis(array: jax.Array) -> int | None:
    whole = [axis for axis in range(array.ndim) if _is_whole(array, axis)]
    return max(whole, key=array.shape.__getitem__, default=None)


def _by_part(plans: dict[str, Plan]) -> Iterator[tuple[int, list[tuple[str, str, int, int]]]]:
    parts: dict[int, list[tuple[str, str, int, int]]] = {}
    for name, entry in plans.items():
        for part, key, start, stop in entry["pieces"]:
            parts.setdefault(part, []).append((name, key, start, stop))
    yield from sorted(parts.items())


def _cut(array: Any, axis: int | None, start: int, stop: int) -> Any:
    if isinstance(array, Spans):
        return array.cut(start, stop)
    return array if axis is None else array[(slice(None),) * axis + (slice(start, stop),)]


def _zeros(entry: Plan, target: Any) -> Any:
    if is_on_host(target):
        return np.zeros(entry["shape"], entry["dtype"])
    return jnp.zeros(entry["shape"], entry["dtype"], device=placement(target))


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _paste(array: jax.Array, piece: jax.Array, start: int, axis: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, piece, start, axis)
