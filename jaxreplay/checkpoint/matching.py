"""Checks that a checkpoint holds what the caller expects, since nothing is cast or padded."""

import re
import warnings
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.settings import is_concrete
from jaxreplay.base.types import PyTree
from jaxreplay.checkpoint.file_format import Json, describe_state, owners
from jaxreplay.checkpoint.leaves import type_of, wants_python_scalar
from jaxreplay.states.buffer_states import State
from jaxreplay.states.compatibility import instead_of


def check(manifest: Json, like: dict[str, PyTree]) -> None:
    """Compares the parts of `like` with the saved ones."""
    states, saved, in_states = manifest["states"], manifest["leaves"], owners(manifest)
    _check_names(dict.fromkeys([*states, *(name for name in saved if name not in in_states)]), like)
    for name, part in like.items():
        if (name in states) != isinstance(part, State):
            was = f"a state of {states[name]['settings']['buffer']}" if name in states else _saved_type(saved[name])
            raise _mismatch(name, was, type_of(part))
        if name in states:
            _check_settings(name, states[name]["settings"], part)
        else:
            check_leaf(name, saved[name], part)


def check_batch(path: str, saved: Json, like: State, shards: int | None = None) -> None:
    """Compares how many states there are, by the shape of their counts. The saved one had so many `shards`."""
    counts = saved.get(f"{path}.steps.count") or saved[f"{path}.count"]
    theirs, ours = counts["array"]["shape"], list(like.store.ring.count.shape)
    if shards != like.shards:
        if batch := theirs[: -1 - bool(shards)] or ours[: -1 - bool(like.shards)]:
            raise ValueError(
                f"like{path}: the checkpoint has {shards or 'no'} shards and like has {like.shards or 'none'}, and a "
                f"batch of {batch} states is not shared out anew. Build like as the saved pytree was built."
            )
    elif theirs != ours:
        raise _mismatch(path, f"{theirs} states and environments", ours, instead_of(like, "num_envs"))


def check_exponents(name: str, loaded: State, like: State) -> None:
    """Compares `alpha` and `epsilon`. They are leaves of the state, so an abstract `like` has no values to compare."""
    for field in ("alpha", "epsilon"):
        theirs, ours = (getattr(getattr(state, "sampler", None), field, None) for state in (loaded, like))
        if theirs is not None and ours is not None and is_concrete(ours) and not jnp.array_equal(theirs, ours):
            raise _mismatch(f"{name}.{field}", theirs, ours, instead_of(like, field))


def _check_settings(path: str, theirs: Json, like: State) -> None:
    ours = describe_state(like)["settings"]
    for name in ours:
        if name in theirs and theirs[name] != ours[name]:
            raise _mismatch(f"{path}: {name}", theirs[name], ours[name], instead_of(like, name))
    _check_names([f"{path}.{name}" for name in theirs], [f"{path}.{name}" for name in ours])


def _check_names(saved: Collection[str], wanted: Collection[str]) -> None:
    faults = [
        f"{'like' + path if path else 'a bare state or leaf'} is not in the checkpoint"
        for path in wanted
        if path not in saved
    ]
    faults += [f"the saved {path or 'leaf'} is not in like" for path in saved if path not in wanted]
    if faults:
        tops = dict.fromkeys(re.findall(r"^\[[^]]*\]", "\n".join(saved), re.MULTILINE))
        holding = f", which holds {', '.join(list(tops)[:12])}" if tops else ""
        raise ValueError(f"like: {'; '.join(faults[:6])}. Pass a pytree with the structure that was saved{holding}.")


def check_leaf(name: str, entry: Json, target: Any) -> None:
    saved = _saved_type(entry)
    if saved != type_of(target):
        raise _mismatch(name, saved, type_of(target))
    if "value" in entry and not wants_python_scalar(target):
        _check_fit(name, entry["value"], target)
    for_jax = isinstance(target, jax.ShapeDtypeStruct)
    if for_jax and jax.dtypes.canonicalize_dtype(target.dtype, True) != target.dtype:
        raise ValueError(f"like{name}: JAX cannot hold {target.dtype} without jax_enable_x64. Pass a NumPy array.")


def _check_fit(name: str, value: float, target: Any) -> None:
    """A number that was saved from Python is about to become an array, because `like` has one in its place."""
    if type(value) is int and not np.iinfo(target.dtype).min <= value <= np.iinfo(target.dtype).max:
        raise _mismatch(name, value, f"{type_of(target)}, which cannot hold it")
    if type(value) is float and np.isfinite(value):
        if abs(value) > np.finfo(target.dtype).max.item():
            raise _mismatch(name, value, f"{type_of(target)}, which cannot hold it")
        if (rounded := np.array(value, target.dtype).item()) != value:
            warnings.warn(
                f"like{name}: the checkpoint has the Python number {value!r}, which becomes {rounded!r} in the "
                f"{type_of(target)} that like has. To get it back exactly, put a Python number there in like.",
                stacklevel=7,
            )


def _saved_type(entry: Json) -> str:
    return type_of(entry["value"]) if "value" in entry else str(entry["type"])


def _mismatch(name: str, saved: object, wanted: object, instead: str = "") -> ValueError:
    return ValueError(
        f"like{name}: the checkpoint has {saved}, but like has {wanted}. Nothing is cast or padded: "
        f"build like as the saved pytree was built.{instead and f' To go on with another, load it so, and {instead}.'}"
    )
