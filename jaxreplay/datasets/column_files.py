"""Files that hold one array under each key, with a row for each step, as D4RL's and OGBench's do."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreplay.base.paths import PathLike, absolute
from jaxreplay.datasets.declared_arrays import Declared, check_written, reading
from jaxreplay.datasets.step_checks import Flags, as_flags, as_numpy

CUT_SHORT = ("timeouts", "truncations", "episode_terminals")
"""The keys under which files mark an episode that was cut short. The last is d3rlpy's, and marks every end."""

_FLAGS = ("terminals", "valids", "masks", *CUT_SHORT)


def local_file(path: PathLike) -> Path:
    """The absolute path of a file that exists."""
    file = absolute(path, "Download the file first: nothing is fetched here.")
    if not file.is_file():
        got = f"{os.fspath(path)}, a link to {file}" if os.path.islink(os.path.expanduser(path)) else file
        raise FileNotFoundError(
            f"path: expected a dataset's file, got {got}, which is {'a folder' if file.is_dir() else 'missing'}. "
            "Download the file first, and give its path."
        )
    return file


def read_columns(
    path: Path,
    keys: Collection[str],
    declare: Callable[[str, str], Declared],
    required: tuple[str, ...],
    optional: tuple[str, ...],
    remedy: str,
) -> dict[str, Any]:
    """Reads the required and optional arrays of an open file, once all their shapes have passed. Flags come as bool.

    Args:
        path: The file, which errors name.
        keys: All the keys that it has.
        declare: Takes the name for errors and a key, and gives what the file declares about that array.
        required: The keys that it must have, among them `terminals` and `observations`.
        optional: The other keys to read.
        remedy: What the error advises if a required key is missing.
    """
    if missing := [key for key in required if key not in keys]:
        raise ValueError(
            f"{path}: expected the keys {', '.join(required)}, got none named {', '.join(missing)} "
            f"among {list(keys)[:12]}. {remedy}"
        )
    declared = {key: declare(f"{path}: {key}", key) for key in (*required, *optional) if key in keys}
    _check_declared(path, declared)
    columns = {}
    for key, column in declared.items():
        with reading(name := f"{path}: {key}"):
            array = column.read()
        if key in (*_FLAGS, "rewards") and array.shape[1:] == (1,):
            array = array[:, 0]
        columns[key] = as_flags(name, array) if key in _FLAGS else as_numpy(name, array)
    return columns


def cut_short(columns: dict[str, Any]) -> Flags:
    """The rows at which any of the keys in `CUT_SHORT` says that an episode was cut short."""
    flags: Flags = np.zeros_like(columns["terminals"])
    for key in columns.keys() & CUT_SHORT:
        flags |= columns[key] & ~columns["terminals"] if key == "episode_terminals" else columns[key]
    return flags


def _check_declared(path: Path, declared: dict[str, Declared]) -> None:
    rows, obs = declared["terminals"].shape[:1], declared["observations"].shape
    for key, column in declared.items():
        name, shape = f"{path}: {key}", column.shape
        if not (column.dtype == bool or jnp.issubdtype(column.dtype, jnp.number)):
            raise ValueError(
                f"{name}: expected one numeric array, got dtype {column.dtype}. Nothing is unpickled or decoded, so "
                "store it as numbers."
            )
        if key in _FLAGS and (not shape or shape[1:] not in ((), (1,))):
            raise ValueError(f"{name}: expected flags of shape [N], got shape {shape}. Store one flag for each row.")
        if shape[:1] != rows:
            raise ValueError(
                f"{name}: expected {rows[0]} rows, one for each flag in terminals, got shape {shape}. "
                "Every column needs one row for each step, on its leading axis."
            )
        if key == "next_observations" and shape != obs:
            raise ValueError(f"{name}: expected shape {obs}, as in observations, got shape {shape}.")
    unwritten = 0
    for key, column in declared.items():
        unwritten = check_written(f"{path}: {key}", column, unwritten)
