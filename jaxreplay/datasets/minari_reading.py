"""Reading Minari's datasets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxreplay.base.step import Transition
from jaxreplay.datasets.libraries import require
from jaxreplay.datasets.whole_episodes import from_episodes

EXTRAS = "jaxreplay_extras"
"""The key in an episode's infos under which the steps' extras lie, after one row for the reset."""


def load_minari(dataset: Any) -> Transition:
    """Reads a local Minari dataset, as `from_episodes` does. It needs the `minari` extra.

    Nothing is downloaded, and no environment is made. Of the infos, only the extras that `save_minari` wrote are
    read. A Text space is refused: encode it or leave it out in each episode, and pass these to `from_episodes`.

    Args:
        dataset: An id such as `"mujoco/hopper/expert-v0"`, or a `MinariDataset`, which may be filtered or split.

    Returns:
        A `Transition` of NumPy arrays `[N]`. Dict and Tuple spaces give dicts and tuples.
    """
    minari = import_minari()
    if isinstance(dataset, str):
        dataset = _open(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(
            f"dataset: expected an id or a MinariDataset, got {type(dataset).__name__}. "
            "Open a dataset's data folder with minari.MinariDataset(path), or pass episodes to from_episodes."
        )
    steps = from_episodes(_episodes(dataset))
    if len(steps.reward) != dataset.total_steps:
        raise ValueError(
            f"dataset: expected the {dataset.total_steps} steps that {dataset.id} declares, got {len(steps.reward)}. "
            "It is damaged, or has an episode too long for Minari before 0.6 to read whole from Arrow or Parquet. "
            "To take the steps that can be read, pass dataset.iterate_episodes() to from_episodes."
        )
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
            f"{name}: expected an id such as 'name-v0' or 'namespace/name-v0', got {dataset_id!r}. It is no path or "
            "URL: datasets lie under MINARI_DATASETS_PATH, to which `minari download` fetches them."
        ) from error
    return minari.storage.get_dataset_path(dataset_id).resolve(), namespace


def _open(dataset_id: str) -> Any:
    minari, folder = import_minari(), locate("dataset", dataset_id)[0] / "data"
    if not folder.exists():
        raise FileNotFoundError(
            f"dataset: {dataset_id} is not in {folder.parent}, and nothing is fetched here. "
            f"Run `minari download {dataset_id}`, or set MINARI_DATASETS_PATH."
        )
    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise ValueError(
            f"dataset: {dataset_id} does not record its spaces, so Minari would import and run the environment "
            f"that it names. If you trust it, pass minari.load_dataset({dataset_id!r})."
        )
    return minari.MinariDataset(folder)


def _episodes(dataset: Any) -> Iterator[dict[str, Any]]:
    """Each episode's fields, and the extras from its infos."""
    number = 0
    try:
        for episode in dataset.iterate_episodes():
            extras = (episode.infos or {}).get(EXTRAS)
            yield {**vars(episode), "extras": jax.tree.map(lambda leaf: leaf[1:], extras)}
            number += 1
    except ValueError as error:
        raise ValueError(
            f"dataset: Minari cannot read episode {number} of {dataset.id} ({error}). It is damaged, or was written "
            "in Arrow or Parquet with an info that is a 1-D NumPy array. Write such an info as a list, or use HDF5."
        ) from error
