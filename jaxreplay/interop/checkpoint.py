"""Saving and loading any pytree that holds our states, and checking that it is what the caller expects."""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.interop import arrays, directory, file_format
from jaxreplay.interop.arrays import is_on_host, placement
from jaxreplay.interop.files import PathLike
from jaxreplay.samplers.tree import Tree
from jaxreplay.settings import is_concrete
from jaxreplay.validation import PyTree

_PLAIN = (bool, int, float, str)  # kept in the manifest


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


def load(path: PathLike, like: PyTree) -> PyTree:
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
    manifest = directory.read_manifest(path)
    saved, parts = manifest["leaves"], file_format.named_parts(like)
    _check_settings(manifest["states"], file_format.describe_states(like))
    _check_names(saved, parts)
    targets = {name: _leaves_like(part) if isinstance(part, Tree) else part for name, part in parts.items()}
    for name, target in targets.items():
        _check_leaf(name, saved[name], target)
    layouts = {name: entry["array"] for name, entry in saved.items() if "array" in entry}
    read = arrays.read(layouts, targets, directory.verified_arrays(path, manifest))
    loaded = {}
    for name, part in parts.items():
        leaf = _finish(saved[name], read.pop(name, None), targets[name])
        loaded[name] = _regrow(part, leaf) if isinstance(part, Tree) else leaf
    for state in manifest["states"]:
        _check_exponents(state, loaded, parts)
    return file_format.with_parts(like, loaded)


def save_with_notes(path: PathLike, tree: PyTree, notes: dict[str, Any]) -> None:
    leaves: dict[str, dict[str, Any]] = {}
    stored = {}
    for name, part in file_format.named_parts(tree).items():
        if type(part) in _PLAIN:
            leaves[name] = {"value": part}
        else:
            leaves[name], stored[name] = _describe_array(name, part)
    layouts = arrays.plan(stored)
    for name, layout in layouts.items():
        leaves[name]["array"] = layout
    manifest = {"states": file_format.describe_states(tree), "leaves": leaves, "notes": notes}
    directory.commit(path, manifest, functools.partial(arrays.write, stored, layouts))


def _describe_array(name: str, part: Any) -> tuple[dict[str, Any], Any]:
    """A leaf's entry in the manifest, and the plain array that stands for it."""
    leaf = part.nodes if isinstance(part, Tree) else part
    numeric = isinstance(leaf, jax.Array) or (is_on_host(leaf) and leaf.dtype.kind not in "OSUMm")
    if not (numeric and is_concrete(leaf)):
        raise TypeError(
            f"tree{name}: expected a concrete numeric array or a Python scalar, got {type(leaf).__name__}. "
            "Call save outside jit, and keep other objects with save_object."
        )
    leaf = part.all_leaves() if isinstance(part, Tree) else leaf
    entry = {"type": _type_of(leaf), "weak": getattr(leaf, "weak_type", False)}
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return entry | {"key_impl": str(jax.random.key_impl(leaf))}, jax.random.key_data(leaf)
    return entry, np.asarray(leaf) if is_on_host(leaf) else leaf


def _finish(entry: dict[str, Any], array: Any, target: Any) -> Any:
    """The loaded leaf, of the kind that `target` is."""
    if "value" in entry:
        if type(target) in _PLAIN:
            return entry["value"]
        value = entry["value"]
        return np.array(value, target.dtype) if is_on_host(target) else jax.device_put(value, placement(target))
    if "key_impl" in entry:
        return jax.random.wrap_key_data(array, impl=entry["key_impl"])
    if entry["weak"] and not is_on_host(target):
        # A weak type decides how later arithmetic promotes, so an exact resume needs it back.
        return jax.lax.full_like(np.zeros((), array.dtype).item(), array, shape=array.shape)
    return array


def _leaves_like(tree: Tree) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*tree.nodes.shape[:-1], tree.slots), tree.nodes.dtype, sharding=placement(tree.nodes))


def _regrow(like: Tree, leaves: jax.Array) -> Tree:
    grow = functools.partial(Tree.grown_from, padding=like.padding, combine=like.combine)
    tree: Tree = jax.jit(grow, out_shardings=jax.tree.map(placement, like))(leaves)
    return tree


def _check_settings(saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    for path in saved.keys() & wanted.keys():
        theirs, ours = saved[path]["settings"], wanted[path]["settings"]
        for name in ours:
            if name in theirs and theirs[name] != ours[name]:
                raise _mismatch(f"{path}: {name}", theirs[name], ours[name])


def _check_names(saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    faults = [f"like{path} is not in the checkpoint" for path in wanted if path not in saved]
    faults += [f"the saved {path or 'leaf'} is not in like" for path in saved if path not in wanted]
    if faults:
        tops = dict.fromkeys(re.findall(r"^\[[^]]*\]", "\n".join(saved), re.MULTILINE))
        holding = f", which holds {', '.join(list(tops)[:12])}" if tops else ""
        raise ValueError(f"like: {'; '.join(faults[:6])}. Pass a pytree with the structure that was saved{holding}.")


def _check_leaf(name: str, entry: dict[str, Any], target: Any) -> None:
    saved = _type_of(entry["value"]) if "value" in entry else entry["type"]
    if saved != _type_of(target):
        raise _mismatch(name, saved, _type_of(target))
    value = entry.get("value")
    if type(value) is int and type(target) is not int and np.array(value).astype(target.dtype) != value:
        raise _mismatch(name, value, f"{_type_of(target)}, which cannot hold it")
    for_jax = isinstance(target, jax.ShapeDtypeStruct)
    if for_jax and jax.dtypes.canonicalize_dtype(target.dtype, True) != target.dtype:
        raise ValueError(f"like{name}: JAX cannot hold {target.dtype} without jax_enable_x64. Pass a NumPy array.")


def _type_of(leaf: Any) -> str:
    """A Python scalar and a JAX scalar stand for each other, since `jit` turns one into the other."""
    if type(leaf) in (bool, int, float):
        return f"{jax.dtypes.canonicalize_dtype(type(leaf))}[]"
    return f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else type(leaf).__name__


def _check_exponents(state: str, loaded: dict[str, Any], like: dict[str, Any]) -> None:
    for name in (f"{state}.alpha", f"{state}.epsilon"):
        if name in like and is_concrete(like[name]) and not jnp.array_equal(loaded[name], like[name]):
            raise _mismatch(name, loaded[name], like[name])


def _mismatch(name: str, saved: Any, wanted: Any) -> ValueError:
    return ValueError(
        f"like{name}: the checkpoint has {saved}, but like has {wanted}. Nothing is cast or padded: "
        "build like as the saved pytree was built."
    )
