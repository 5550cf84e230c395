"""Files that hold one array under each key, as D4RL's and OGBench's do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxreplay.base.paths import PathLike, absolute
from jaxreplay.datasets.step_checks import as_flags, as_numpy, as_rows

_FLAGS = ("terminals", "timeouts", "valids", "masks")


def local_file(path: PathLike) -> Path:
    """The absolute path of a file that exists."""
    file = absolute(path, "Download the file first: nothing is fetched here.")
    if not file.is_file():
        raise FileNotFoundError(
            f"path: expected a dataset's file, got {file}, which is none. Download the file first, and give its path."
        )
    return file


def read_table(
    path: Path, file: Mapping[str, Any], required: tuple[str, ...], optional: tuple[str, ...], remedy: str
) -> dict[str, Any]:
    """The arrays under these keys, of which the first is `terminals`, all with as many rows. Flags come as bool."""
    if missing := [key for key in required if key not in file]:
        raise ValueError(
            f"{path}: expected the keys {', '.join(required)}, got none named {', '.join(missing)} "
            f"among {list(file)[:12]}. {remedy}"
        )
    table = {}
    for key in (key for key in (*required, *optional) if key in file):
        name = f"{path}: {key}"
        try:
            array = file[key][...]
        except (TypeError, ValueError) as error:  # an HDF5 group, or objects that only unpickling would give
            raise ValueError(f"{name}: expected one numeric array ({error}). Store it as one.") from error
        array = as_numpy(name, array)
        if key in (*_FLAGS, "rewards") and array.shape[1:] == (1,):
            array = array[:, 0]
        table[key] = as_flags(name, array) if key in _FLAGS else array
        as_rows(name, array, len(table["terminals"]), "one for each flag in terminals")
    if (shape := table["observations"].shape) != (got := table.get("next_observations", table["observations"]).shape):
        raise ValueError(f"{path}: next_observations: expected shape {shape}, as in observations, got shape {got}.")
    return table
