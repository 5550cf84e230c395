"""Loading a checkpoint of format 1, which release 0.1.0 wrote. `docs/checkpoints.md` describes it."""

from pathlib import Path

import jax
import numpy as np

from jaxreplay.base.paths import PathLike
from jaxreplay.base.types import PyTree
from jaxreplay.checkpoint import file_format, matching
from jaxreplay.checkpoint.batch_axes import STACKED
from jaxreplay.checkpoint.file_format import Json
from jaxreplay.checkpoint.loading import Parts, WantedState, check_and_read, read_leaves
from jaxreplay.released import format_1_buffers, format_1_statistics


def load_opened(path: PathLike, manifest: Json, like: PyTree) -> PyTree:
    loaded = check_and_read(path, manifest, format_1_statistics.as_saved(like, manifest), _read_parts)
    return format_1_statistics.migrate(like, loaded)


def _read_parts(folder: Path, manifest: Json, like: Parts) -> Parts:
    """Every array is read whole, since format 1 holds each as it lay in memory."""
    owners, plans = file_format.owners(manifest), file_format.plans(manifest)
    states = {path: WantedState(path, like[path]) for path in manifest["states"]}
    for path in states:
        matching.check_batch(path, manifest["leaves"], like[path])
    targets = {name: _target(states[path], name, plans[name]) for name, path in owners.items()}
    loaded = read_leaves(folder, manifest, like | targets)
    for path, state in states.items():
        arrays = {name: _stacked(state, array) for name, array in state.pop_arrays(loaded, owners).items()}
        loaded[path] = state.placed(format_1_buffers.migrate(state.stacked, arrays))
    return loaded


def _target(state: WantedState, name: str, plan: Json) -> PyTree:
    """Format 1 did not stack a batch of states. One that needs stacking is read into NumPy, where that is no copy."""
    return state.target(name, plan) if state.batch_axes == STACKED else np.zeros((), plan["dtype"])


def _stacked(state: WantedState, array: PyTree) -> PyTree:
    if state.batch_axes == STACKED:
        return array
    stacked = state.batch_axes.stack(array)
    return jax.device_put(stacked, state.sharding) if state.sharding else stacked
