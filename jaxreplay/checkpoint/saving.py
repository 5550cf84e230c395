"""Saving and loading any pytree that holds our states, and checking that it is what the caller expects."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import TypeVar

import jax

from jaxreplay.base.node import is_donated
from jaxreplay.base.paths import PathLike
from jaxreplay.base.types import PyTree
from jaxreplay.checkpoint import arrays, contents, directory, format_1_transforms, leaves, loading, matching, processes
from jaxreplay.checkpoint.arrangement import arrangement_of
from jaxreplay.checkpoint.file_format import Json, describe_state
from jaxreplay.states.buffer_states import State

Like = TypeVar("Like")


def save(path: PathLike, tree: PyTree) -> None:
    """Saves a pytree of states, arrays, keys and Python scalars to the folder `path`.

    A checkpoint that is there already stays until the new one has been read back and is on disk. Other
    threads and processes that save or load the same path wait their turn. States may be batched by
    `vmap` or sharded; with several processes, all call this with a path that they share.

    Args:
        path: The checkpoint's folder, which is made if need be.
        tree: What to save, such as a dict of a buffer's state, the network's parameters and a key. Its arrays may have
            any shapes.

    Raises:
        FileExistsError: If `path` holds something other than a checkpoint. It is left untouched.
        ValueError: If `path` is a URL, or with several processes a leaf that is not sharded over them differs.

    Examples:
        >>> import tempfile, jax, numpy as np, jaxreplay as jxr
        >>> buffer, folder = jxr.ItemBuffer(4), tempfile.TemporaryDirectory()
        >>> jxr.save(folder.name, {"replay": buffer.extend(buffer.init(0), np.array([7, 8, 9])), "step": 3})
        >>> run = jxr.load(folder.name, like={"replay": jax.eval_shape(buffer.init, 0), "step": 0})
        >>> buffer.newest(run["replay"], 2).data.tolist(), run["step"]
        ([8, 9], 3)
        >>> folder.cleanup()
    """
    save_with_notes(path, tree, {})


def load(path: PathLike, like: Like) -> Like:
    """Loads what [`save`][jaxreplay.save] wrote. The example there shows both.

    Args:
        path: The checkpoint's folder.
        like: A pytree with the structure, shapes and dtypes of the saved one. Pass it abstract, from `jax.eval_shape`,
            and no second state is ever allocated. An abstract or donated one has no `alpha` and `epsilon` to compare,
            so a prioritized state comes back with the saved ones, and a jitted loop goes on with those whatever its
            sampler has. One eager call, such as `buffer.size(state)`, raises if they differ.

    Returns:
        The saved values, in the structure, shapes, dtypes and shardings of `like`.

    Raises:
        FileNotFoundError: If there is no finished checkpoint at `path`.
        ValueError: If a setting, structure, shape or dtype differs, as nothing is cast or padded; if a file is damaged;
            or if the format is newer than this library.
    """
    with directory.opened(path) as manifest:
        return load_opened(path, manifest, like)


def load_opened(path: PathLike, manifest: Json, like: Like) -> Like:
    like = jax.tree.map(lambda x: arrays.stand_in(x, x.shape, arrays.placement(x)) if is_donated(x) else x, like)
    if manifest["version"] > 1:
        return _load(path, manifest, like)
    loaded = _load(path, manifest, format_1_transforms.as_saved(like, manifest))
    with _copying():
        result: Like = format_1_transforms.migrate(like, loaded)
    return result


def save_with_notes(path: PathLike, tree: PyTree, notes: Json) -> None:
    with _copying():
        parts = _named_parts(tree)
        for name, part in parts.items():
            for leaf in jax.tree.leaves(part):
                leaves.check_savable(name, leaf)
        processes.require_alike(parts)
        states, flat = _flattened(parts)
        entries, stored = {}, {}
        for name, leaf in flat.items():
            entries[name], array = leaves.entry_for(leaf)
            if array is not None:
                stored[name] = array
        plans = arrays.plan(stored)
        for name, plan in plans.items():
            entries[name]["array"] = plan
        manifest = {"states": states, "leaves": entries, "notes": notes}
        directory.commit(path, manifest, functools.partial(arrays.write, stored, plans))


def _load(path: PathLike, manifest: Json, like: Like) -> Like:
    parts = _named_parts(like)
    owners = {
        name: owner for owner in manifest["states"] for name in manifest["leaves"] if name.startswith(owner + ".")
    }
    matching.check(manifest, owners, parts)
    with _copying():
        loaded = loading.read(manifest, owners, parts, directory.verified_arrays(path, manifest))
    for name in manifest["states"]:
        matching.check_exponents(name, loaded[name], parts[name])
    result: Like = jax.tree.unflatten(jax.tree.structure(like, is_leaf=_is_state), [loaded[name] for name in parts])
    return result


def _flattened(parts: dict[str, PyTree]) -> tuple[Json, dict[str, PyTree]]:
    """What the manifest says of each state, and every leaf by name, a state's content in the place of its own."""
    states: Json = {}
    flat: dict[str, PyTree] = {}
    for name, part in parts.items():
        if isinstance(part, State):
            states[name], stacked = describe_state(part), jax.tree.map(arrangement_of(f"tree{name}", part).stack, part)
            flat |= {name + inner: array for inner, array in contents.content_of(stacked).items()}
        else:
            flat[name] = part
    return states, flat


@contextlib.contextmanager
def _copying() -> Iterator[None]:
    """A NaN or infinity that is only moved is no fault for JAX's debugging to report."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def _named_parts(tree: PyTree) -> dict[str, PyTree]:
    """Each leaf by its path. A buffer's state is one leaf."""
    parts = jax.tree_util.tree_leaves_with_path(tree, is_leaf=_is_state)
    named = {jax.tree_util.keystr(path): part for path, part in parts}
    if len(named) < len(parts):
        twice = collections.Counter(jax.tree_util.keystr(path) for path, _ in parts).most_common(1)[0][0]
        raise ValueError(
            f"Several leaves have the path {twice}, by which a checkpoint finds one. Give them distinct keys."
        )
    return named


def _is_state(node: object) -> bool:
    return isinstance(node, State)
