"""Saving any pytree that holds our states."""

import functools
import warnings

import jax

from jaxreplay.base.paths import PathLike
from jaxreplay.base.types import PyTree
from jaxreplay.checkpoint import directory, leaves, orbax_io, own_thread, processes, state_as_arrays
from jaxreplay.checkpoint.batch_axes import batch_axes_of
from jaxreplay.checkpoint.file_format import Json, describe_state, named_parts
from jaxreplay.states.buffer_states import State


def save(path: PathLike, tree: PyTree, *, local: bool = False) -> None:
    """Saves a pytree of states, arrays, keys and Python scalars to the folder `path`.

    A checkpoint that is there already stays until the new one has been read back and is on disk. So whenever a save
    fails or is killed, the old or the new checkpoint loads. Other threads and processes that save or load the same path
    wait their turn. A signal handler may call it, also during another save. States may be batched by `vmap` or sharded;
    with several processes, all call this with a path that they share.

    Args:
        path: The checkpoint's folder, which is made if need be.
        tree: What to save, such as a dict of a buffer's state, the network's parameters and a key. Its arrays may have
            any shapes.
        local: If true, this one of several `jax.distributed` processes saves its own arrays, and waits for no other.
            Give each process a path of its own.

    Raises:
        FileExistsError: If `path` holds something other than a checkpoint. It is left untouched.
        OSError: If the files cannot be written, as on a full disk.
        RuntimeError: If Python is exiting, as in an `atexit` handler. Save in a `finally` block instead.
        ValueError: If `path` is a URL, or with several processes a leaf that is not sharded over them differs.
            With `local`, if a leaf is sharded over them.

    Examples:
        >>> import tempfile, jax, numpy as np, jaxreplay as jxr
        >>> buffer, folder = jxr.ItemBuffer(4), tempfile.TemporaryDirectory()
        >>> jxr.save(folder.name, {"replay": buffer.extend(buffer.init(0), np.array([7, 8, 9])), "step": 3})
        >>> run = jxr.load(folder.name, like={"replay": jax.eval_shape(buffer.init, 0), "step": 0})
        >>> buffer.newest(run["replay"], 2).data.tolist(), run["step"]
        ([8, 9], 3)
        >>> folder.cleanup()
    """
    save_with_notes(path, tree, {}, local=local)


def save_with_notes(path: PathLike, tree: PyTree, notes: Json, *, local: bool = False) -> None:
    if untidy := own_thread.run(functools.partial(_save, path, tree, notes, local)):
        warnings.warn(
            f"The checkpoint is saved, but {'; '.join(untidy)} could not be removed. The next save tries again.",
            stacklevel=3,
        )


def _save(path: PathLike, tree: PyTree, notes: Json, local: bool) -> list[str]:
    parts = named_parts(tree)
    for name, part in parts.items():
        for leaf in jax.tree.leaves(part):
            leaves.check_savable(name, leaf)
    with processes.taking_part("tree", tree, local=local):
        processes.require_alike(parts)
        return _write(path, parts, notes)


def _write(path: PathLike, parts: dict[str, PyTree], notes: Json) -> list[str]:
    states, flat = _flattened(parts)
    entries, stored = {}, {}
    for name, leaf in flat.items():
        entries[name], array = leaves.entry_for(leaf)
        if array is not None:
            stored[name] = array
    plans = orbax_io.plan(stored)
    for name, plan in plans.items():
        entries[name]["array"] = plan
    manifest = {"states": states, "leaves": entries, "notes": notes}
    return directory.commit(path, manifest, functools.partial(orbax_io.write, stored, plans))


def _flattened(parts: dict[str, PyTree]) -> tuple[Json, dict[str, PyTree]]:
    """What the manifest says of each state, and every leaf by name, with each state replaced by its arrays."""
    states: Json = {}
    flat: dict[str, PyTree] = {}
    for name, part in parts.items():
        if isinstance(part, State):
            states[name], stacked = describe_state(part), jax.tree.map(batch_axes_of(f"tree{name}", part).stack, part)
            flat |= {name + inner: array for inner, array in state_as_arrays.arrays_of(stacked).items()}
        else:
            flat[name] = part
    return states, flat
