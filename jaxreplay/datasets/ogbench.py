"""OGBench's npz files."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.base.paths import PathLike
from jaxreplay.base.step import Transition
from jaxreplay.datasets.column_files import CUT_SHORT, cut_short, local_file, read_columns
from jaxreplay.datasets.declared_arrays import check_directory, in_npz, reading
from jaxreplay.datasets.flat_arrays import from_file

_OTHERS = "Minari's datasets go to load_minari, D4RL's to load_d4rl, and any other arrays to from_arrays."


def load_ogbench(path: PathLike) -> Transition:
    """Reads a local npz file of OGBench's. It does not need OGBench itself.

    `terminals` marks the row of a trajectory's final observation, which is no step. The step before it is
    truncated, none is terminated, and the rewards are 0. `qpos`, `qvel` and `button_states` are not read.

    The file may also hold what OGBench's own loader returns, in its regular or compact form. A single-task
    dataset saved in that way keeps its `rewards`, and is terminated where `masks` is 0.

    Args:
        path: The file, with `observations`, `actions` and `terminals` of `N` rows each.

    Returns:
        A `Transition` of NumPy arrays `[M]`, with `M <= N`, in the file's dtypes, so pixels stay `uint8`.

    Raises:
        ValueError: If the file is damaged or has another layout. Its shapes are checked before any data is read.
    """
    path = local_file(path)
    table = _read(path)
    size = len(table["terminals"])
    # The compact form's terminals also flag the last step, so only its valids tell the final observation's row.
    compact = "valids" in table and "next_observations" not in table
    columns = Transition(
        table["observations"],
        table["actions"],
        table.get("rewards", np.zeros(size, np.float32)),
        table.get("next_observations"),
        terminated=np.zeros(size, bool),
        truncated=(~table["valids"] if compact else table["terminals"]) | cut_short(table),
        # A trajectory goes on after a success, so such a step has a true successor. As `terminated` the masks would
        # hide that successor, so they travel in `extras` until the successors have been found.
        extras=table.get("masks", np.ones(size, bool)),
    )
    steps = from_file(path, columns)
    return steps.replace(terminated=~steps.extras, extras=None)


def _read(path: Path) -> dict[str, Any]:
    with reading(str(path)):
        archive = zipfile.ZipFile(path) if zipfile.is_zipfile(path) else None
    if archive is None:
        raise ValueError(
            f"{path}: expected an npz file of OGBench's, got another kind of file or one that is cut short. {_OTHERS}"
        )
    with archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        check_directory(str(path), archive)
        if "timeouts" in members or ("rewards" in members and "masks" not in members):
            raise ValueError(
                f"{path}: expected a file of OGBench's, got one with timeouts, or with rewards but no masks, whose "
                "terminals may be terminations. Pass its arrays to from_arrays, which takes the two flags apart."
            )
        required = "terminals", "observations", "actions"
        optional = "next_observations", "valids", "rewards", "masks", *CUT_SHORT
        return read_columns(
            path, members, lambda name, key: in_npz(name, archive, members[key]), required, optional, _OTHERS
        )
