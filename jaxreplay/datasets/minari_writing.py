"""Writing steps as a Minari dataset, exactly or not at all."""

import itertools
import operator
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxreplay.base.paths import flush, make_folder
from jaxreplay.base.step import Transition
from jaxreplay.base.types import PyTree
from jaxreplay.datasets.gaps import at_all, find_gaps, first_gap, in_chunks
from jaxreplay.datasets.libraries import require
from jaxreplay.datasets.minari_reading import EXTRAS, import_minari, locate
from jaxreplay.datasets.step_checks import Flags, check_steps


def save_minari(steps: Transition, dataset_id: str, *, observation_space: Any, action_space: Any) -> None:
    """Writes steps as a new local Minari dataset, in HDF5. It needs the `minari` extra.

    Minari's own loader and `load_minari` give back every value exactly: images are not compressed to JPEG.
    Observations and actions take their spaces' dtypes, and bounds are not checked. `extras`, an array or nested
    dicts of arrays, go into each episode's `infos["jaxreplay_extras"]`, after a row of zeros for the reset.
    The dataset appears whole or not at all.

    Args:
        steps: A `Transition` whose leaves have a leading axis `[N]`, episode after episode, with the last step of each
            flagged.
        dataset_id: A new id such as `"pendulum/random-v0"`. The dataset goes under `MINARI_DATASETS_PATH`.
        observation_space: The Gymnasium space of one observation.
        action_space: The Gymnasium space of one action.

    Raises:
        ValueError: Before anything is written, if an `obs` inside an episode is not exactly the `next_obs` before it,
            or if a space's dtype would change a value.
        FileExistsError: If the id is taken.
    """
    minari = import_minari()
    require("h5py", extra="minari")
    steps = _storable(check_steps(steps), observation_space, action_space)
    folder, namespace = locate("dataset_id", dataset_id)
    if folder.exists():
        raise FileExistsError(
            f"dataset_id: {dataset_id} exists, in {folder}. Choose another version, or delete it with Minari."
        )
    # Minari lists no hidden folder, so even a process that is killed leaves nothing that passes for a dataset.
    with tempfile.TemporaryDirectory(prefix=".jaxreplay-", dir=minari.storage.get_dataset_path().resolve()) as scratch:
        partial = Path(scratch, "dataset")
        partial.mkdir()
        storage = minari.dataset.minari_storage.MinariStorage.new(
            partial / "data", observation_space, action_space, data_format="hdf5", jpeg_encoding=False
        )
        storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
        storage.update_episodes(
            minari.data_collector.EpisodeBuffer(**episode)
            for episode in _episodes(steps, observation_space, action_space)
        )
        for path in [*partial.rglob("*"), partial]:
            flush(path)
        make_folder(folder.parent)
        if namespace is not None and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
        partial.rename(folder)  # it fails if another writer has taken the id meanwhile
    flush(folder.parent)


def _storable(steps: Transition, observation_space: Any, action_space: Any) -> Transition:
    """The steps in their spaces' containers, if Minari can hold them exactly."""
    from jaxreplay.interop._arrays import map_space  # it imports Gymnasium, which comes with Minari

    if not len(steps.reward):
        raise ValueError("steps: expected at least one step, got none.")
    steps = steps.replace(
        obs=map_space(_check_leaf, "steps.obs", observation_space, steps.obs),
        next_obs=map_space(_check_leaf, "steps.next_obs", observation_space, steps.next_obs),
        action=map_space(_check_leaf, "steps.action", action_space, steps.action),
    )
    _check_keys("steps.obs", steps.obs)
    _check_keys("steps.action", steps.action)
    _check_plain("steps.reward", steps.reward)
    if steps.extras is not None:
        _check_plain("steps.extras", steps.extras)
        _check_keys("steps.extras", steps.extras)
    if found := find_gaps(steps, at_all):
        path, row = first_gap(found)
        raise ValueError(
            f"steps.next_obs{path}: row {row} has no flag, yet its next_obs is not exactly the obs of row {row + 1}, "
            "and Minari stores the two as one. Truncate the episode there, or make them equal if it goes on."
        )
    return steps


def _check_leaf(path: str, space: Any, leaf: Any) -> Any:
    """Requires rows of the space's shape, which its dtype holds exactly."""
    if not isinstance(leaf, np.ndarray) or leaf.shape[1:] != space.shape:
        got = f"shape {leaf.shape[1:]}" if isinstance(leaf, np.ndarray) else f"a {type(leaf).__name__}"
        raise ValueError(
            f"{path}: expected rows of shape {space.shape} for {space}, got {got}. Pass the space of one environment."
        )

    def changed(rows: NDArray[Any], _: NDArray[Any]) -> Flags:
        # Both comparisons are needed. Casting back hides an integer that wrapped, and comparing two dtypes directly
        # hides a large integer that was rounded.
        with np.errstate(invalid="ignore", over="ignore"):
            cast = rows.astype(space.dtype)
            return at_all(rows, cast) | at_all(rows, cast.astype(rows.dtype))

    if leaf.dtype != space.dtype and (rows := in_chunks(changed, leaf, leaf)).any():
        raise ValueError(
            f"{path}: its space's dtype {space.dtype} would change the {leaf.dtype} values of row {rows.argmax()}. "
            f"Cast it yourself with .astype('{space.dtype}'), or pass a space whose dtype holds them."
        )
    return leaf


def _check_plain(path: str, tree: PyTree) -> None:
    """Requires what HDF5 gives back as it was: arrays of NumPy's own dtypes, in dicts."""
    if isinstance(tree, dict):
        for key, part in tree.items():
            _check_plain(f"{path}[{key!r}]", part)
    elif not isinstance(tree, np.ndarray):
        raise TypeError(
            f"{path}: expected an array or a dict, which Minari gives back as it was, got {type(tree).__name__}. "
            "Use a dict, or leave the extras out with steps.replace(extras=None)."
        )
    elif tree.dtype.isbuiltin == 2:
        raise TypeError(f"{path}: expected a dtype that HDF5 holds, got {tree.dtype}. Cast it with .astype('float32').")


def _check_keys(name: str, tree: PyTree) -> None:
    """Requires keys that can name something in HDF5."""
    for path, _ in jax.tree_util.tree_flatten_with_path(tree)[0]:
        for key in (entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey)):
            if not isinstance(key, str) or key in ("", ".") or "/" in key:
                raise ValueError(
                    f"{name}{jax.tree_util.keystr(path)}: expected keys that are names without '/', as HDF5 needs, "
                    f"got {key!r}. Rename it."
                )


def _episodes(steps: Transition, observation_space: Any, action_space: Any) -> Iterator[dict[str, Any]]:
    """One episode at a time under Minari's field names, so that no more than one is copied."""
    from jaxreplay.interop._arrays import map_space

    def observations(_: str, space: Any, obs: NDArray[Any], next_obs: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([obs, next_obs[-1:]], dtype=space.dtype, casting="unsafe")

    def after_zeros(leaf: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([np.zeros_like(leaf[:1]), leaf])

    for start, stop in itertools.pairwise([0, *(np.flatnonzero(steps.terminated | steps.truncated) + 1)]):
        episode = jax.tree.map(operator.itemgetter(slice(start, stop)), steps)
        yield {
            "observations": map_space(observations, "", observation_space, episode.obs, episode.next_obs),
            "actions": map_space(lambda _, space, leaf: leaf.astype(space.dtype), "", action_space, episode.action),
            "rewards": episode.reward,
            "terminations": episode.terminated,
            "truncations": episode.truncated,
            "infos": {} if episode.extras is None else {EXTRAS: jax.tree.map(after_zeros, episode.extras)},
        }
