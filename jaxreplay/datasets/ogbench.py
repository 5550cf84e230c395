"""OGBench's npz files."""

import zipfile

import numpy as np

from jaxreplay.base.paths import PathLike
from jaxreplay.base.step import Transition
from jaxreplay.datasets.arrays import from_file
from jaxreplay.datasets.column_files import local_file, read_table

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
    """
    path = local_file(path)
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path}: expected an npz file of OGBench's, got another kind or part of one. {_OTHERS}")
    with np.load(path, allow_pickle=False) as file:
        if "timeouts" in file or ("rewards" in file and "masks" not in file):
            raise ValueError(
                f"{path}: expected a file of OGBench's, got one with timeouts, or with rewards but no masks, whose "
                "terminals may be terminations. Pass its arrays to from_arrays, which takes the two flags apart."
            )
        optional = ("next_observations", "valids", "rewards", "masks")
        table = read_table(path, file, ("terminals", "observations", "actions"), optional, _OTHERS)
    size = len(table["terminals"])
    # The compact form's terminals also flag the last step, so only its valids tell the final observation's row.
    compact = "valids" in table and "next_observations" not in table
    columns = Transition(
        table["observations"],
        table["actions"],
        table.get("rewards", np.zeros(size, np.float32)),
        table.get("next_observations"),
        terminated=np.zeros(size, bool),
        truncated=~table["valids"] if compact else table["terminals"],
        # A trajectory goes on after a success, so the masks wait here until each step has its true successor.
        extras=table.get("masks", np.ones(size, bool)),
    )
    steps = from_file(path, columns)
    return steps.replace(terminated=~steps.extras, extras=None)
