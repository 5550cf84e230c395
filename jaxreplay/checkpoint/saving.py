"""Saving and loading any pytree that holds our states, and checking that it is what the caller expects."""

import functools
from pathlib import Path
from typing import TypeVar

import jax

from jaxreplay.base.types import PyTree
from jaxreplay.checkpoint import arrays, contents, directory, format_1, leaves, matching
from jaxreplay.checkpoint.file_format import Json, describe_state
from jaxreplay.checkpoint.files import PathLike
from jaxreplay.states.kinds import State

Like = TypeVar("Like")


def save(path: PathLike, tree: PyTree) -> None:
    """Saves a pytree of states, arrays, keys and Python scalars to the folder `path`.

    A checkpoint that is there already stays whole until the new one is. States may be batched by
    `vmap` or sharded; with several processes, all call this with a path that they share.

    Raises:
        FileExistsError: If `path` holds something other than a checkpoint. It is left untouched.

    Examples:
        >>> import tempfile, jaxreplay as jxr
        >>> buffer, folder = jxr.ItemBuffer(4), tempfile.TemporaryDirectory()
        >>> save(folder.name, {"replay": buffer.add(buffer.init(0), 7), "step": 1})
        >>> run = load(folder.name, {"replay": jax.eval_shape(buffer.init, 0), "step": 0})
        >>> buffer.newest(run["replay"], 1).data.tolist(), run["step"]
        ([7], 1)
        >>> folder.cleanup()
    """
    save_with_notes(path, tree, {})


def load(path: PathLike, like: Like) -> Like:
    """Loads what `save` wrote, in the structure of `like` and with its shardings.

    Args:
        path: The checkpoint's folder.
        like: A pytree like the saved one. Pass it abstract, from `jax.eval_shape`, and no second state
            is ever allocated.

    Raises:
        FileNotFoundError: If there is no finished checkpoint at `path`.
        ValueError: If a setting, structure, shape or dtype differs, as nothing is cast or padded; if a
            file is damaged; or if the format is newer than this library.
    """
    manifest, parts = directory.read_manifest(path), _named_parts(like)
    states = {name: part for name, part in parts.items() if isinstance(part, State)}
    owners = {
        name: owner for owner in manifest["states"] for name in manifest["leaves"] if name.startswith(owner + ".")
    }
    matching.check(manifest, owners, parts)
    loaded = _read(manifest, owners, parts, states, directory.verified_arrays(path, manifest))
    for name, state in states.items():
        matching.check_exponents(name, loaded[name], state)
    result: Like = jax.tree.unflatten(jax.tree.structure(like, is_leaf=_is_state), [loaded[name] for name in parts])
    return result


def save_with_notes(path: PathLike, tree: PyTree, notes: Json) -> None:
    states: Json = {}
    flat: dict[str, PyTree] = {}
    for name, part in _named_parts(tree).items():
        if isinstance(part, State):
            for leaf in jax.tree.leaves(part):
                leaves.check_savable(name, leaf)
            states[name] = describe_state(part)
            flat |= {name + inner: array for inner, array in contents.content_of(part).items()}
        else:
            flat[name] = part
    entries, stored = {}, {}
    for name, leaf in flat.items():
        entries[name], array = leaves.describe(name, leaf)
        if array is not None:
            stored[name] = array
    plans = arrays.plan(stored)
    for name, plan in plans.items():
        entries[name]["array"] = plan
    manifest = {"states": states, "leaves": entries, "notes": notes}
    directory.commit(path, manifest, functools.partial(arrays.write, stored, plans))


def _read(
    manifest: Json, owners: dict[str, str], parts: dict[str, PyTree], states: dict[str, State], folder: Path
) -> dict[str, PyTree]:
    """Each part by its name. `owners` has the path of the state for each saved array that belongs to one."""
    saved, is_format_1 = manifest["leaves"], manifest["version"] == 1
    plans = {name: entry["array"] for name, entry in saved.items() if "array" in entry}
    inner = {name: name.removeprefix(owner) for name, owner in owners.items()}
    shardings = {name: contents.sharding_for(states[owner]) for name, owner in owners.items()}
    # Where a column's rows go depends on the records, so columns come second.
    columns = {name: plans.pop(name) for name in owners if contents.is_column(inner[name]) and not is_format_1}

    targets = parts | {
        name: jax.ShapeDtypeStruct(plans[name]["shape"], plans[name]["dtype"], sharding=shardings[name])
        for name in owners.keys() & plans.keys()
    }
    read = arrays.read(plans, targets, folder)
    loaded = {name: leaves.restore(saved[name], read.pop(name, None), targets[name]) for name in saved.keys() - columns}

    def take_arrays_of(state: str) -> dict[str, jax.Array]:
        return {inner[name]: loaded.pop(name) for name in owners if owners[name] == state and name not in columns}

    if is_format_1:
        migrated = {name: format_1.migrate(like, take_arrays_of(name)) for name, like in states.items()}
        return loaded | migrated
    builders = {name: contents.Builder(like, take_arrays_of(name)) for name, like in states.items()}
    for name, start, rows in arrays.read_pieces(columns, shardings, folder):
        builders[owners[name]].write(inner[name], start, rows)
        del rows  # before the next part is read
    return loaded | {name: builder.finish() for name, builder in builders.items()}


def _named_parts(tree: PyTree) -> dict[str, PyTree]:
    """Each leaf by its path. A buffer's state is one leaf."""
    parts = jax.tree_util.tree_leaves_with_path(tree, is_leaf=_is_state)
    return {jax.tree_util.keystr(path): part for path, part in parts}


def _is_state(node: object) -> bool:
    return isinstance(node, State)
