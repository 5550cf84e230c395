"""D4RL's HDF5 files."""

from jaxreplay.base.paths import PathLike
from jaxreplay.base.step import Transition
from jaxreplay.datasets.column_files import CUT_SHORT, cut_short, local_file, read_columns
from jaxreplay.datasets.declared_arrays import in_hdf5, reading
from jaxreplay.datasets.flat_arrays import from_file
from jaxreplay.datasets.libraries import require

_OTHERS = "Minari's datasets go to load_minari, OGBench's to load_ogbench, and any other arrays to from_arrays."


def load_d4rl(path: PathLike) -> Transition:
    """Reads a local HDF5 file in D4RL's layout. It needs the `h5py` extra, and not D4RL itself.

    `terminals` are terminations and `timeouts` truncations. With `next_observations` every row is kept, and each
    gap in them truncates an episode, with a warning. Without them the successors are found as in `from_arrays`,
    which drops each row that timed out. `infos` and `metadata` are not read.

    Truncations may also be under `truncations`, or under `episode_terminals`, which marks every end in d3rlpy's older
    files.

    Args:
        path: The file, with `observations`, `actions`, `rewards` and `terminals` of `N` rows each.

    Returns:
        A `Transition` of NumPy arrays `[M]`, with `M <= N`, in the file's dtypes.

    Raises:
        ValueError: If the file has neither truncations nor `next_observations`, as its time limits are then unknown,
            or if it is damaged. Its shapes are checked before any data is read.
    """
    path, h5py = local_file(path), require("h5py", extra="h5py")
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path}: expected an HDF5 file of D4RL's, got another kind. {_OTHERS}")
    with reading(str(path)):
        file = h5py.File(path, "r")
    with file:
        with reading(str(path)):
            keys = list(file)
        required, optional = ("terminals", "observations", "actions", "rewards"), (*CUT_SHORT, "next_observations")
        if set(required) <= set(keys) and set(optional).isdisjoint(keys):
            raise ValueError(
                f"{path}: expected timeouts or next_observations, got neither, so an episode that reached its time "
                "limit would run on into the next. Use a later version of the dataset, or read the file with h5py and "
                "pass its arrays to from_arrays, with truncated set at each step that reaches the environment's time "
                "limit. In D4RL's kitchen, terminals only marks where each demonstration stops: pass it as truncated."
            )
        table = read_columns(path, keys, lambda name, key: in_hdf5(name, file, key), required, optional, _OTHERS)
    columns = Transition(
        table["observations"],
        table["actions"],
        table["rewards"],
        table.get("next_observations"),
        terminated=table["terminals"],
        truncated=cut_short(table),
    )
    return from_file(path, columns)
