"""What earlier releases left in their users' pickles and programs: import paths, and the fields of 0.1.0's states."""

import importlib
import sys
from typing import Any

import flax.serialization
import jax
import numpy as np

from jaxreplay.base.settings import is_concrete
from jaxreplay.buffers.episode import EpisodeBuffer
from jaxreplay.buffers.item import ItemBuffer
from jaxreplay.buffers.rollout import RolloutBuffer
from jaxreplay.buffers.sequence import SequenceBuffer
from jaxreplay.buffers.transition import TransitionBuffer
from jaxreplay.checkpoint import loading, saving
from jaxreplay.checkpoint.destinations import is_on_host, placed
from jaxreplay.checkpoint.state_as_arrays import by_name
from jaxreplay.released import format_1_buffers
from jaxreplay.released.format_1_statistics import CHANGED, as_it_was, brought_up_to_date
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.states.buffer_states import State
from jaxreplay.transforms import episode_tracker, rewards

# Each module that a release's pickles or API reference name and that has moved since, with where it is now.
MOVED = {
    "jaxreplay.buffers.state": "jaxreplay.states.buffer_states",
    "jaxreplay.datasets.arrays": "jaxreplay.datasets.flat_arrays",
    "jaxreplay.datasets.episodes": "jaxreplay.datasets.whole_episodes",
    "jaxreplay.host.in_place": "jaxreplay.inspection.in_place",
    "jaxreplay.interop.checkpoint": "jaxreplay.checkpoint.saving",
    "jaxreplay.interop.files": "jaxreplay.checkpoint.files",
    "jaxreplay.interop.in_place": "jaxreplay.inspection.in_place",
    "jaxreplay.interop.stateful": "jaxreplay.host.stateful",
    "jaxreplay.states.kinds": "jaxreplay.states.buffer_states",
    "jaxreplay.storage.items": "jaxreplay.items.offers",
    "jaxreplay.transition": "jaxreplay.base.step",
}
_BUFFERS = {
    kind.__name__: kind for kind in (ItemBuffer, TransitionBuffer, SequenceBuffer, EpisodeBuffer, RolloutBuffer)
}


def install() -> None:
    for old, new in MOVED.items():
        parent, _, name = old.rpartition(".")
        sys.modules[old] = importlib.import_module(new)
        setattr(importlib.import_module(parent), name, sys.modules[old])
    saving.load = loading.load  # type: ignore[attr-defined]  # both releases had it in one module with `save`
    for name in ("EpisodeStats", "EpisodeTracker", "EpisodeTrackerState"):  # and these with `RewardNormalizer`
        setattr(rewards, name, getattr(episode_tracker, name))
    State.__setstate__ = _set_state  # type: ignore[attr-defined]
    for kind in CHANGED:
        kind.__setstate__ = _set_statistic  # type: ignore[attr-defined]
        flax.serialization.register_serialization_state(kind, _to_state_dict, _from_state_dict, override=True)


def _set_statistic(state: Any, fields: dict[str, Any]) -> None:
    """Unpickles a running statistic's state. One of 0.1.0 has no `dropped`."""
    vars(state).update({"dropped": None} | fields)
    if "dropped" not in fields:
        new = brought_up_to_date(jax.tree.map(np.asarray, state))
        on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state))
        vars(state).update(vars(jax.device_put(new) if on_device else new))


def _to_state_dict(state: Any) -> dict[str, Any]:
    return {name: flax.serialization.to_state_dict(value) for name, value in vars(state).items()}


def _from_state_dict(like: Any, saved: dict[str, Any]) -> Any:
    """A normalizer's state often lies in a `TrainState` that flax saved, so that opens too."""
    if "dropped" not in saved:
        old = _from_state_dict(as_it_was(like), saved | {"dropped": None})
        return brought_up_to_date(jax.tree.map(np.asarray, old))
    return like.replace(**flax.serialization.from_state_dict(vars(like), saved))


def _set_state(state: State, fields: dict[str, Any]) -> None:
    """Unpickles a buffer's state. One of 0.1.0 has `splits`, or `written` if it is a rollout's."""
    vars(state).update(vars(_migrated(fields)) if "splits" in fields or "written" in fields else fields)


def _migrated(old: dict[str, Any]) -> State:
    """A pickled state of 0.1.0 has the arrays of format 1, so it takes the same migration.

    Its parts arrive as today's classes with the old fields, on which only `spec` and `Ring.records` are called.
    """
    settings = dict(old["settings"])
    if settings.pop("sampler", None) == "Prioritized":
        settings["sampler"] = Prioritized(max_over=settings.pop("max_over"))
    buffer = _BUFFERS[settings.pop("buffer")](**settings)
    spec, counts = (
        (old["table"].spec(), old["count"]) if "written" in old else (old["store"].spec(), old["items"].pending)
    )
    like = jax.eval_shape(buffer.init, spec)
    if like.store.spec() != spec:
        raise ValueError("This pickled state holds 64-bit data, which JAX would narrow. Set jax_enable_x64.")
    stand_in = np.zeros if is_on_host(counts) else jax.ShapeDtypeStruct
    batch: State = jax.tree.map(lambda leaf: stand_in(counts.shape[:-1] + leaf.shape, leaf.dtype), like)
    if not is_concrete(counts):
        return batch
    migrated: State = jax.tree.map(placed, format_1_buffers.migrate(batch, by_name(_format_1_parts(old))), batch)
    return migrated


def _format_1_parts(old: dict[str, Any]) -> dict[str, Any]:
    """The arrays of a pickled state of 0.1.0, under the names that format 1 gives them."""
    if "written" in old:
        return old | {"data": old["table"].columns, "written": old["written"].columns, "table": None, "settings": None}
    store, items, sampler = old["store"], old["items"], old["sampler"]
    parts: dict[str, Any] = store.ring.records("steps") | {
        "position": items.position,
        "pending": items.pending,
        "splits": old["splits"],
    }
    if items.starts is not None:
        parts |= items.starts.ring.records("items") | {"items.start": items.starts.step_row.columns}
    if sampler is not None:
        parts |= {name: getattr(sampler, name) for name in ("max_priority", "alpha", "epsilon")}
        parts |= {"priorities": sampler.values, "masses": sampler.masses.nodes[..., : sampler.masses.slots]}
        parts |= {"pending_priorities": sampler.waiting}
    if hasattr(store, "table"):
        return parts | {"data": store.table.columns}
    parts |= {f"data.{name}": getattr(store, name).columns for name in ("action", "reward", "extras")}
    parts["ending"], kept = store.ending.columns, store.observations
    if hasattr(kept, "next_obs"):
        return parts | {"data.obs": kept.obs.columns, "data.next_obs": kept.next_obs.columns}
    parts |= kept.ring.records("frames") | {"frames.data": kept.obs.columns, "frames.newest": kept.newest}
    return parts | {"frames.of_step": kept.frame.columns, "frames.first_step": kept.first_step.columns}
