"""D4RL's HDF5 files."""

from jaxreplay.base.paths import PathLike
from jaxreplay.base.step import Transition
from jaxreplay.datasets.arrays import from_file
from jaxreplay.datasets.column_files import local_file, read_table
from jaxreplay.datasets.libraries import require

_OTHERS = "Minari's datasets go to load_minari, OGBench's to load_ogbench, and any other arrays to from_arrays."


def load_d4rl(path: PathLike) -> Transition:
    """Reads a local HDF5 file in D4RL's layout. It needs the `h5py` extra, and not D4RL itself.

    `terminals` are terminations and `timeouts` truncations. With `next_observations` every row is kept, and each
    gap in them truncates an episode, with a warning. Without them the successors are found as in `from_arrays`,
    which drops each row that timed out. `infos` and `metadata` are not read.

    Args:
        path: The file, with `observations`, `actions`, `rewards` and `terminals` of `N` rows each.

    Returns:
        A `Transition` of NumPy arrays `[M]`, with `M <= N`, in the file's dtypes.

    Raises:
        ValueError: If the file has neither `timeouts` nor `next_observations`, as its time limits are then unknown.
    """
    path, h5py = local_file(path), require("h5py", extra="h5py")
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path}: expected an HDF5 file of D4RL's, got another kind. {_OTHERS}")
    with h5py.File(path, "r") as file:
        required, optional = ("terminals", "observations", "actions", "rewards"), ("timeouts", "next_observations")
        table = read_table(path, file, required, optional, _OTHERS)
    if table.keys().isdisjoint(optional):
        raise ValueError(
            f"{path}: expected timeouts or next_observations, got neither, so an episode that reached its time limit "
            "would run on into the next. Use a later version of the dataset, or read the file with h5py and pass "
            "its arrays to from_arrays, with truncated set at each step that reaches the environment's time limit."
        )
    columns = Transition(
        table["observations"],
        table["actions"],
        table["rewards"],
        table.get("next_observations"),
        terminated=table["terminals"],
        truncated=table.get("timeouts"),
    )
    return from_file(path, columns)
