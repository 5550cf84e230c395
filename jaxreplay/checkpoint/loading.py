"""Loading a checkpoint: compare it with `like`, verify its files, read its arrays, and make its states of them."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

from jaxreplay.base.node import is_donated
from jaxreplay.base.paths import PathLike
from jaxreplay.base.types import PyTree
from jaxreplay.checkpoint import directory, file_format, leaves, matching, orbax_io, processes, state_as_arrays
from jaxreplay.checkpoint.batch_axes import batch_axes_of
from jaxreplay.checkpoint.destinations import in_host_memory, placed, placement, stand_in
from jaxreplay.checkpoint.file_format import Json
from jaxreplay.checkpoint.regrouping import regrouping
from jaxreplay.checkpoint.state_as_arrays import Builder
from jaxreplay.states.buffer_states import State
from jaxreplay.states.sharded_states import ShardedState, with_shardings

Like = TypeVar("Like")
Parts = dict[str, PyTree]  # a pytree's leaves and whole buffer states, by their paths

# By version, the `load_opened` of each earlier format. `jaxreplay.released` fills this in.
EARLIER_FORMATS: dict[int, Callable[[PathLike, Json, PyTree], PyTree]] = {}


def load(path: PathLike, like: Like, *, local: bool = False) -> Like:
    """Loads what [`save`][jaxreplay.save] wrote. The example there shows both.

    Args:
        path: The checkpoint's folder.
        like: A pytree with the structure, shapes and dtypes of the saved one. Pass it abstract, from `jax.eval_shape`,
            and no second state is ever allocated. An abstract or donated one has no `alpha` and `epsilon` to compare,
            so a prioritized state comes back with the saved ones, and a jitted loop goes on with those whatever its
            sampler has. One eager call, such as `buffer.size(state)`, raises if they differ. The state of a `Sharded`
            loads on any mesh, or on one device without `Sharded`, and the other way round. Ids carry over only to as
            many shards.
        local: If true, this one of several `jax.distributed` processes loads onto its own devices, and waits for no
            other. The checkpoint need not have been saved that way.

    Returns:
        The saved values, in the structure, shapes, dtypes and shardings of `like`. A saved Python number comes back as
            that very number, unless `like` has an array in its place. `jax.eval_shape` of a number counts as a number.

    Raises:
        FileNotFoundError: If there is no finished checkpoint at `path`.
        ValueError: If a setting, structure, shape or dtype differs, as nothing is cast or padded; if a file is damaged;
            or if the format is newer than this library.
    """
    with directory.opened(path) as manifest:
        return load_opened(path, manifest, like, local=local)


def load_opened(path: PathLike, manifest: Json, like: Like, *, local: bool = False) -> Like:
    """`load`, for a caller that has the manifest from `directory.opened`."""
    like = jax.tree.map(lambda leaf: stand_in(leaf, leaf.shape, placement(leaf)) if is_donated(leaf) else leaf, like)
    like = with_shardings(like)
    # A NaN that is only copied is no fault to report.
    with processes.taking_part("like", like, local=local), jax.debug_nans(False), jax.debug_infs(False):
        if manifest["version"] in EARLIER_FORMATS:
            if any(isinstance(part, ShardedState) for part in file_format.named_parts(like).values()):
                raise ValueError(
                    f"like: a checkpoint of format {manifest['version']} does not load into a Sharded. Load it into "
                    "the buffer that saved it, and move its data with jaxreplay.convert."
                )
            earlier: Like = EARLIER_FORMATS[manifest["version"]](path, manifest, like)
            return earlier
        return check_and_read(path, manifest, like, _read_parts)


def check_and_read(path: PathLike, manifest: Json, like: Like, read: Callable[[Path, Json, Parts], Parts]) -> Like:
    """Makes the checks that every format needs, around the function that reads one format."""
    parts = file_format.named_parts(like)
    matching.check(manifest, parts)
    loaded = read(directory.verified_arrays(path, manifest), manifest, parts)
    for name in manifest["states"]:
        matching.check_exponents(name, loaded[name], parts[name])
    structure = jax.tree.structure(like, is_leaf=file_format.is_state)
    result: Like = jax.tree.unflatten(structure, [loaded[name] for name in parts])
    return result


class WantedState:
    """One buffer's state in `like`. It says on which devices to load the saved arrays that make up that state."""

    def __init__(self, path: str, like: State, saved_shards: int | None = None) -> None:
        self.path, self.like, self.batch_axes = path, like, batch_axes_of(f"like{path}", like)
        self.saved_shards, self.regroups = saved_shards, saved_shards != like.shards
        self.stacked: State = jax.tree.map(self.batch_axes.stack_like, like)
        self.sharding = state_as_arrays.sharding_for(self.stacked)
        self.columns = {path + name: leaf for name, leaf in state_as_arrays.arrays_of_columns(self.stacked).items()}

    def target(self, name: str, plan: Json) -> PyTree:
        """An abstract array, or a NumPy one, that tells `orbax_io.read` where to put one of this state's arrays."""
        if self.regroups or in_host_memory(self.columns.get(name)):
            return np.zeros((), plan["dtype"])
        return jax.ShapeDtypeStruct(plan["shape"], plan["dtype"], sharding=self.sharding)

    def pop_arrays(self, loaded: Parts, owners: dict[str, str]) -> Parts:
        """Takes this state's arrays out of `loaded`, and names them without the state's path."""
        names = [name for name in loaded if owners.get(name) == self.path]
        return {name.removeprefix(self.path): loaded.pop(name) for name in names}

    def builder(self, records: Parts) -> Builder:
        if self.regroups:
            return regrouping(self.stacked, records, self.saved_shards, self.sharding)
        return Builder(self.stacked, records)

    def placed(self, stacked: State) -> State:
        """The loaded state with its batch axes, and on its devices, as in `like`."""
        unstack = self.batch_axes.unstack
        result: State = jax.tree.map(lambda leaf, like: placed(unstack(leaf, like), like), stacked, self.like)
        return result


def read_leaves(folder: Path, manifest: Json, targets: Parts) -> Parts:
    """Reads whole each saved leaf that has a target, as the kind of leaf that the target is."""
    entries = {name: entry for name, entry in manifest["leaves"].items() if name in targets}
    plans = {name: entry["array"] for name, entry in entries.items() if "array" in entry}
    arrays = orbax_io.read(plans, targets, folder)
    return {name: leaves.restore(entry, arrays.pop(name, None), targets[name]) for name, entry in entries.items()}


def _read_parts(folder: Path, manifest: Json, like: Parts) -> Parts:
    owners, plans = file_format.owners(manifest), file_format.plans(manifest)
    states = {path: WantedState(path, like[path], saved.get("shards")) for path, saved in manifest["states"].items()}
    for path, state in states.items():
        matching.check_batch(path, manifest["leaves"], state.stacked, state.saved_shards)
    columns = {name: plans[name] for state in states.values() for name in state.columns}

    # First come the ordinary leaves and the states' records, since the records say where each row of data belongs.
    records = {name: states[path].target(name, plans[name]) for name, path in owners.items() if name not in columns}
    loaded = read_leaves(folder, manifest, like | records)
    builders = {path: state.builder(state.pop_arrays(loaded, owners)) for path, state in states.items()}

    # Then the user's data is written into the new stores, a span of rows at a time.
    shardings = {name: None if states[owners[name]].regroups else states[owners[name]].sharding for name in columns}
    for name, start, rows in orbax_io.read_pieces(columns, shardings, folder):
        builders[owners[name]].write(name.removeprefix(owners[name]), start, rows)
        del rows  # before the next part is read
    return loaded | {path: states[path].placed(builder.finish()) for path, builder in builders.items()}
