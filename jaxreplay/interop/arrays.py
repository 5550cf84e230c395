"""Arrays to and from Orbax, a bounded part at a time.

Orbax holds about three copies of whatever one call reads, so the arrays are spread over several
Orbax checkpoints, and a large one is cut along an axis that is not sharded.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

Layout = dict[str, Any]  # an array's shape, dtype, the axis it is cut along, and pieces of [part, key, start, stop]

PARTS, LEAST_PART_BYTES = 16, 2**24


def plan(arrays: dict[str, Any]) -> dict[str, Layout]:
    """Assigns the pieces of each array to parts. An empty array, which Orbax would refuse, has none."""
    limit = max(sum(array.nbytes for array in arrays.values()) // PARTS, LEAST_PART_BYTES)
    layouts, part, used = {}, 0, 0
    for key, (name, array) in enumerate(arrays.items()):
        whole = [axis for axis in range(array.ndim) if _is_whole(array, axis)]
        axis = max(whole, key=array.shape.__getitem__) if whole and array.nbytes > limit else None
        length = 1 if axis is None else array.shape[axis]
        pieces, step = [], max(length * limit // max(array.nbytes, 1), 1)
        for start in range(0, length if array.size else 0, step):
            stop = min(start + step, length)
            size = array.nbytes * (stop - start) // length
            part, used = (part + 1, size) if used and used + size > limit else (part, used + size)
            pieces.append([part, str(key), start, stop])
        layouts[name] = {"shape": list(array.shape), "dtype": str(array.dtype), "axis": axis, "pieces": pieces}
    return layouts


def write(arrays: dict[str, Any], layouts: dict[str, Layout], folder: Path) -> None:
    import orbax.checkpoint as ocp  # takes seconds, so only those who save pay for it

    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        for part, pieces in _by_part(layouts):
            items = {key: _cut(arrays[name], layouts[name]["axis"], start, stop) for name, key, start, stop in pieces}
            checkpointer.save(folder / str(part), ocp.args.PyTreeSave(items))


def read(layouts: dict[str, Layout], targets: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Each array in NumPy if its target is, and otherwise where `placement` says."""
    import orbax.checkpoint as ocp

    def options(name: str) -> Any:
        sharding, axis = placement(targets[name]), layouts[name]["axis"]
        if sharding is not None and (axis is None or _is_whole(targets[name], axis)):
            return ocp.ArrayRestoreArgs(sharding=sharding)
        return ocp.RestoreArgs(restore_type=np.ndarray)

    arrays = {
        name: _zeros(layout, targets[name])
        for name, layout in layouts.items()
        if layout["axis"] is not None or not layout["pieces"]
    }
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        for part, pieces in _by_part(layouts):
            wanted = {key: options(name) for name, key, _, _ in pieces}
            items = checkpointer.restore(folder / str(part), ocp.args.PyTreeRestore(restore_args=wanted))
            for name, key, start, stop in pieces:
                axis, on_host = layouts[name]["axis"], is_on_host(targets[name])
                if axis is None:
                    arrays[name] = (
                        items.pop(key) if on_host else jax.device_put(items.pop(key), placement(targets[name]))
                    )
                elif on_host:
                    _cut(arrays[name], axis, start, stop)[...] = items.pop(key)
                else:
                    arrays[name] = _paste(arrays[name], items.pop(key), start, axis).block_until_ready()
    return arrays


def placement(target: Any) -> Any:
    """Where a loaded leaf must go, or None for JAX's default device without a commitment to it."""
    sharding = getattr(target, "sharding", None) if getattr(target, "committed", True) else None
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)):
        return sharding
    # `jax.eval_shape` keeps a mesh's axes and drops its devices. Under `jax.set_mesh`, any new array has them.
    current = jnp.zeros(()).sharding
    if not (isinstance(current, NamedSharding) and current.mesh.abstract_mesh == sharding.mesh):
        raise ValueError(
            f"like: expected shardings that name their devices, got one on {sharding.mesh}. "
            "Call load under jax.set_mesh(mesh), or give each leaf a NamedSharding on that mesh."
        )
    return NamedSharding(current.mesh, sharding.spec)


def is_on_host(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic)


def _is_whole(array: Any, axis: int) -> bool:
    """Whether every device has all of this axis."""
    sharding = placement(array)
    return sharding is None or axis >= array.ndim or sharding.shard_shape(array.shape)[axis] == array.shape[axis]


def _by_part(layouts: dict[str, Layout]) -> Iterator[tuple[int, list[tuple[str, str, int, int]]]]:
    parts: dict[int, list[tuple[str, str, int, int]]] = {}
    for name, layout in layouts.items():
        for part, key, start, stop in layout["pieces"]:
            parts.setdefault(part, []).append((name, key, start, stop))
    yield from sorted(parts.items())


def _cut(array: Any, axis: int | None, start: int, stop: int) -> Any:
    return array if axis is None else array[(slice(None),) * axis + (slice(start, stop),)]


def _zeros(layout: Layout, target: Any) -> Any:
    if is_on_host(target):
        return np.zeros(layout["shape"], layout["dtype"])
    return jnp.zeros(layout["shape"], layout["dtype"], device=placement(target))


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _paste(array: jax.Array, piece: jax.Array, start: int, axis: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, piece, start, axis)
