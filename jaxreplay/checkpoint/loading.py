"""Reading the arrays of a checkpoint that matches `like`, and making its states of them."""

from pathlib import Path

import jax
import numpy as np

from jaxreplay.base.types import PyTree
from jaxreplay.checkpoint import arrays, contents, format_1, leaves, matching
from jaxreplay.checkpoint.arrangement import STACKED, arrangement_of
from jaxreplay.checkpoint.file_format import Json
from jaxreplay.states.buffer_states import State


class _Wanted:
    """One state of `like`, and where the arrays go from which it is made."""

    def __init__(self, path: str, like: State, manifest: Json) -> None:
        self.path, self.like, self.arrangement = path, like, arrangement_of(f"like{path}", like)
        self.stacked: State = jax.tree.map(self.arrangement.stack_like, like)
        self.sharding = contents.sharding_for(self.stacked)
        self.columns = {path + name: leaf for name, leaf in contents.arrays_of_columns(self.stacked).items()}
        # Format 1 holds a batch as it was arranged. That is stacked on the host, where it costs no copy.
        self.restacks = manifest["version"] == 1 and self.arrangement != STACKED
        matching.check_batch(path, manifest["leaves"], like if self.restacks else self.stacked)

    def target(self, name: str, plan: arrays.Plan) -> PyTree:
        if self.restacks or contents.in_host_memory(self.columns.get(name)):
            return np.zeros((), plan["dtype"])
        return jax.ShapeDtypeStruct(plan["shape"], plan["dtype"], sharding=self.sharding)

    def restacked(self, array: PyTree) -> PyTree:
        stacked = self.arrangement.stack(array) if self.restacks else array
        return jax.device_put(stacked, self.sharding) if self.restacks and self.sharding else stacked

    def placed(self, state: State) -> State:
        unstack = self.arrangement.unstack
        result: State = jax.tree.map(lambda leaf, like: contents.placed(unstack(leaf, like), like), state, self.like)
        return result


def read(manifest: Json, owners: dict[str, str], like: dict[str, PyTree], folder: Path) -> dict[str, PyTree]:
    """Each part of `like` by its name. `owners` has the path of the state for each saved array that belongs to one."""
    saved, is_format_1 = manifest["leaves"], manifest["version"] == 1
    states = {path: _Wanted(path, like[path], manifest) for path in manifest["states"]}
    plans = {name: entry["array"] for name, entry in saved.items() if "array" in entry}
    # Where a column's rows go depends on the records, so columns come second.
    later = {} if is_format_1 else {name: plans.pop(name) for state in states.values() for name in state.columns}

    targets = like | {name: states[owners[name]].target(name, plans[name]) for name in owners.keys() & plans.keys()}
    whole = arrays.read(plans, targets, folder)
    loaded = {n: leaves.restore(saved[n], whole.pop(n, None), targets[n]) for n in saved if n not in later}

    def take_arrays(state: _Wanted) -> dict[str, PyTree]:
        names = [name for name in loaded if owners.get(name) == state.path]
        return {name.removeprefix(state.path): state.restacked(loaded.pop(name)) for name in names}

    if is_format_1:
        made = {path: format_1.migrate(state.stacked, take_arrays(state)) for path, state in states.items()}
    else:
        builders = {path: contents.Builder(state.stacked, take_arrays(state)) for path, state in states.items()}
        for name, start, rows in arrays.read_pieces(later, {n: states[owners[n]].sharding for n in later}, folder):
            builders[owners[name]].write(name.removeprefix(owners[name]), start, rows)
            del rows  # before the next part is read
        made = {path: builder.finish() for path, builder in builders.items()}
    return loaded | {path: states[path].placed(state) for path, state in made.items()}
