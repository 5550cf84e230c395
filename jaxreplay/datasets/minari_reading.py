"""Reading Minari's datasets."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxreplay.base.paths import absolute
from jaxreplay.base.step import Transition
from jaxreplay.datasets.column_files import local_file
from jaxreplay.datasets.declared_arrays import (
    UNREADABLE,
    Declared,
    check_written,
    of_hdf5,
    raise_if_from_system,
    reading,
)
from jaxreplay.datasets.libraries import require
from jaxreplay.datasets.step_checks import warn_of_reward_column
from jaxreplay.datasets.whole_episodes import join_episodes

EXTRAS = "jaxreplay_extras"
"""The key in an episode's infos under which the steps' extras lie, after one row for the reset."""


def load_minari(dataset: Any) -> Transition:
    """Reads a local Minari dataset, as `from_episodes` does. It needs the `minari` extra.

    Nothing is downloaded, and no environment is made. Of the infos, only the extras that `save_minari` wrote are
    read. A Text space is refused: encode it or leave it out in each episode, and pass these to `from_episodes`.

    Args:
        dataset: An id such as `"mujoco/hopper/expert-v0"`, the path of a dataset's folder or of the `data` folder in
            it, or a `MinariDataset`, which may be filtered or split. A string that could be both is taken as an id if
            Minari has a local dataset of that id.

    Returns:
        A `Transition` of NumPy arrays `[N]`. Dict and Tuple spaces give dicts and tuples.

    Raises:
        OSError: If a file is missing, locked or not yours to read, with its path.
        ValueError: If the dataset is damaged, with its path and the cause.
    """
    minari = import_minari()
    if isinstance(dataset, str | os.PathLike):
        dataset = _open(_data_folder(dataset))
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(
            f"dataset: expected an id, a folder or a MinariDataset, got {type(dataset).__name__}. "
            "Pass other episodes to from_episodes."
        )
    folder = Path(dataset.storage.data_path)
    if dataset.storage.FORMAT == "hdf5":
        _check_shapes(folder / "main_data.hdf5", dataset.episode_indices, dataset.total_steps)
    try:
        steps = join_episodes(_episodes(dataset))
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{folder}: {error}") from error
    if len(steps.reward) != dataset.total_steps:
        raise ValueError(
            f"{folder}: expected the {dataset.total_steps} steps that {dataset.id} declares, got {len(steps.reward)}. "
            "It is damaged, or has an episode too long for Minari before 0.6 to read whole from Arrow or Parquet. "
            "To take the steps that can be read, pass dataset.iterate_episodes() to from_episodes."
        )
    warn_of_reward_column(steps)
    return steps


def import_minari() -> Any:
    """Minari, which reads no format without Pillow, though it does not declare it."""
    minari = require("minari", extra="minari")
    require("PIL", extra="minari")
    return minari


def locate(name: str, dataset_id: str) -> tuple[Path, str | None]:
    """The folder and the namespace of the local dataset with this id, which need not exist."""
    minari = import_minari()
    try:
        namespace = minari.dataset.minari_dataset.parse_dataset_id(dataset_id)[0]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name}: expected an id such as 'name-v0' or 'namespace/name-v0', got {dataset_id!r}. Datasets lie "
            "under MINARI_DATASETS_PATH, to which `minari download` fetches them. load_minari also takes a folder."
        ) from error
    # Minari's own `get_dataset_path` would create the root folder.
    root = os.environ.get("MINARI_DATASETS_PATH", os.path.expanduser("~/.minari/datasets"))
    return Path(root, dataset_id).resolve(), namespace


def _data_folder(dataset: str | os.PathLike[str]) -> Path:
    """The folder that holds the metadata of the dataset with this id or path."""
    if isinstance(dataset, str):
        is_folder = os.path.isdir(text := os.path.expanduser(dataset))
        try:
            by_id = locate("dataset", dataset)[0]
        except ValueError:
            # A string that starts as a real path does is a folder's name, perhaps mistyped, and no malformed id.
            if not (is_folder or os.path.isabs(text) or os.path.exists(text.split("/")[0])):
                raise
        else:
            if (by_id / "data").exists():
                return by_id / "data"
            if not is_folder:
                raise FileNotFoundError(
                    f"dataset: {dataset} is not in {by_id}, and nothing is fetched here. "
                    f"Run `minari download {dataset}`, set MINARI_DATASETS_PATH, or pass the dataset's folder."
                )
    folder = absolute(dataset, "Download the dataset first: nothing is fetched here.")
    for candidate in (folder / "data", folder):
        if os.path.lexists(candidate / "metadata.json"):
            return candidate
    fault = "has no data/metadata.json" if folder.exists() else "is missing"
    raise FileNotFoundError(
        f"dataset: expected a Minari dataset's folder, got {folder}, which {fault}. "
        "Pass the folder that is named after the dataset, such as expert-v0."
    )


def _open(folder: Path) -> Any:
    """Opens a dataset, unless its metadata would make Minari run an environment or take memory without bound."""
    minari, file = import_minari(), folder / "metadata.json"
    local_file(file)
    with reading(str(file)):
        metadata = dict(minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder))
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise ValueError(
            f"{file}: it does not record its spaces, so Minari would import and run the environment that it names. "
            f"If you trust it, pass minari.MinariDataset({str(folder)!r})."
        )
    for key in ("total_episodes", "total_steps"):
        if type(metadata.get(key)) is not int or metadata[key] < 0:
            raise ValueError(f"{file}: {key}: expected a count, got {metadata.get(key)!r}. The metadata is damaged.")
    for data in [folder / "main_data.hdf5"] if metadata.get("data_format") == "hdf5" else folder.glob("*/part-*"):
        local_file(data)
    # Minari allocates an array as long as total_episodes, so a wrong count could exhaust memory. A true count cannot
    # exceed the size in bytes of the folder's entries, because every episode takes up at least one byte.
    size = sum(path.stat().st_size or 1 for path in folder.iterdir() if path.exists())
    if metadata["total_episodes"] > size:
        raise ValueError(
            f"{file}: it declares {metadata['total_episodes']} episodes, more than the folder's {size:,} bytes can "
            "hold. The dataset is damaged or incomplete, so download or write it again."
        )
    with reading(str(file)):
        return minari.MinariDataset(folder)


def _check_shapes(path: Path, numbers: Any, total_steps: int) -> None:
    """Refuses an HDF5 episode whose declared shapes cannot be right, since Minari would read all of it first."""
    h5py = require("h5py", extra="minari")

    def arrays(node: Any) -> Iterator[tuple[str, Declared]]:
        if isinstance(node, h5py.Dataset):
            if node.shape is not None:
                yield node.name, of_hdf5(node)
        elif isinstance(node, h5py.Group):
            for key in node:
                yield from arrays(node[key])

    with reading(str(path)):
        file = h5py.File(path, "r")
    steps = unwritten = 0
    with file:
        for number in numbers:
            with reading(f"{path}: episode_{number}"):
                declared = dict(arrays(file[f"episode_{number}"]))
            rows = {key: array.shape[0] for key, array in declared.items() if array.shape and _is_step_data(key)}
            # Observations have one row more than the rest. `from_episodes` names any smaller mistake.
            if rows and rows[most := max(rows, key=rows.__getitem__)] > min(rows.values()) + 1:
                least = min(rows, key=rows.__getitem__)
                raise ValueError(
                    f"{path}: {most} has {rows[most]} rows, but {least} has {rows[least]}. An episode of T steps has "
                    "T + 1 observations and T rows of the rest, so the dataset is damaged."
                )
            for key, array in declared.items():
                unwritten = check_written(f"{path}: {key}", array, unwritten)
            steps += min(rows.values(), default=0)
            if steps > total_steps:
                raise ValueError(
                    f"{path}: expected the {total_steps} steps that the metadata declares, got {steps} by the end of "
                    f"episode_{number}. The dataset is damaged, so download or write it again."
                )


def _is_step_data(key: str) -> bool:
    """Whether an HDF5 path such as "/episode_0/actions/move" is of an array with a row for each step."""
    return not {"observations", "actions", "rewards", "terminations", "truncations"}.isdisjoint(key.split("/")[2:3])


def _episodes(dataset: Any) -> Iterator[dict[str, Any]]:
    """Each episode's fields, and the extras from its infos."""
    number = 0
    try:
        for episode in dataset.iterate_episodes():
            extras = (episode.infos or {}).get(EXTRAS)
            yield {**vars(episode), "extras": jax.tree.map(lambda leaf: leaf[1:], extras)}
            number += 1
    except (MemoryError, ImportError, Warning):
        raise
    except Exception as error:  # Minari passes on whatever h5py, Arrow or Pillow raises, and checks by `assert`.
        raise_if_from_system(str(dataset.storage.data_path), error)
        raise ValueError(
            f"Minari cannot read episode {number} of {dataset.id} ({type(error).__name__}: {error}). "
            + _likely_cause(dataset, error)
        ) from error


def _likely_cause(dataset: Any, error: Exception) -> str:
    spaces = dataset.observation_space, dataset.action_space
    decodes_images = dataset.storage.jpeg_encoding and any(map(_has_image, spaces))
    # Raw pixels reach Pillow as bytes that it does not recognize, or from Arrow as a list that is not bytes at all.
    if decodes_images and isinstance(error, TypeError | require("PIL", extra="minari").UnidentifiedImageError):
        return (
            "Minari takes images to be JPEG unless the metadata says otherwise, and these are not. If they are raw "
            'pixels, add "jpeg_encoding": false to metadata.json in this folder.'
        )
    if dataset.storage.FORMAT != "hdf5" and isinstance(error, ValueError):
        return (
            "It is damaged, or was written in Arrow or Parquet with an info that is a 1-D NumPy array. Write such an "
            "info as a list, or use HDF5."
        )
    return UNREADABLE


def _has_image(space: Any) -> bool:
    if (parts := getattr(space, "spaces", None)) is None:
        return bool(import_minari().dataset.minari_storage.is_image_space(space))
    return any(map(_has_image, parts.values() if isinstance(parts, dict) else parts))
