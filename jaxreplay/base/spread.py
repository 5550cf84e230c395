"""The devices over which something is split, and arrays to and from them, in one process or several."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreplay.base.settings import is_tracing
from jaxreplay.base.types import PyTree

Axis = int | None  # of an array: the one that is split, or None if every device has all of it


@dataclasses.dataclass(frozen=True)
class Spread:
    """Some axes of a mesh. Devices that differ only along its other axes hold the same *shard*."""

    mesh: Mesh
    axes: tuple[Any, ...]

    @property
    def count(self) -> int:
        """The number of shards."""
        return math.prod(self.mesh.shape[name] for name in self.axes)

    def sharding(self, axis: Axis) -> NamedSharding:
        return NamedSharding(self.mesh, _spec(self.axes, axis))

    def split(self, tree: PyTree, axis: Axis) -> PyTree:
        """Moves arrays along the mesh's `Explicit` axes, as the compiler does by itself along `Auto` ones."""
        kinds = dict(zip(self.mesh.axis_names, self.mesh.axis_types, strict=True))
        if AxisType.Explicit not in kinds.values():
            return tree
        explicit = tuple(name for name in self.axes if kinds[name] == AxisType.Explicit)
        return jax.sharding.reshard(tree, NamedSharding(self.mesh, _spec(explicit, axis)))

    def run(self, function: Callable[..., PyTree], arguments: Sequence[tuple[PyTree, Axis]], axis: Axis) -> PyTree:
        """`function` of each shard of the arguments, which come with their axes. The results are joined on `axis`.

        With an `axis` of None, every shard must give the same.
        """
        in_specs, out_specs = tuple(_spec(self.axes, axis) for _, axis in arguments), _spec(self.axes, axis)
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return mapped(*(self.split(*argument) for argument in arguments))

    def __str__(self) -> str:
        return f"axes {self.axes} of {self.mesh} on devices {self.mesh.device_ids.tolist()}"

    def __getstate__(self) -> dict[str, Any]:
        return {"mesh": describe_mesh(self.mesh), "axes": self.axes}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, mesh=find_mesh(fields["mesh"]))


def no_current_mesh() -> contextlib.AbstractContextManager[object]:
    """Undoes the caller's `jax.set_mesh`, under which JAX runs nothing on another mesh."""
    return contextlib.nullcontext() if is_tracing() else jax.set_mesh(Mesh(np.empty((), object), ()))


def describe_mesh(mesh: Mesh) -> dict[str, Any]:
    """A mesh as plain data, since JAX pickles no device. Pickles keep these keys for good."""
    kinds = {name: kind.name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True)}
    return {"platform": mesh.devices.flat[0].platform, "ids": mesh.device_ids.tolist(), "axes": kinds}


def find_mesh(described: dict[str, Any]) -> Mesh:
    """The inverse of `describe_mesh`."""
    platform, ids, kinds = (described[key] for key in ("platform", "ids", "axes"))
    try:
        devices = np.vectorize({device.id: device for device in jax.devices(platform)}.__getitem__, [object])(ids)
    except (RuntimeError, KeyError) as error:  # no such platform, or no such id
        raise ValueError(
            f"This was pickled with a mesh of {platform} devices {ids}, which JAX does not have here. To go on with "
            "other devices, pickle the buffer alone, and keep its state with jaxreplay.save."
        ) from error
    return Mesh(devices, tuple(kinds), axis_types=tuple(AxisType[kind] for kind in kinds.values()))


def readable(tree: PyTree) -> PyTree:
    """The same values, with each array that spans processes as one of this process. Every process must call it."""

    def whole(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer) or leaf.is_fully_addressable:
            return leaf
        if not leaf.is_fully_replicated:
            everywhere = NamedSharding(leaf.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
            leaf = jax.jit(_same, out_shardings=everywhere)(leaf)
        return jax.device_get(leaf.addressable_data(0))

    return jax.tree.map(whole, tree)


def any_shard(array: Any) -> Any:
    """The value in an array `[shards]` whose entries are all alike. It asks no other process."""
    return np.asarray(array.addressable_data(0) if isinstance(array, jax.Array) else array)[0]


def _same(array: jax.Array) -> jax.Array:
    return array


def _spec(names: tuple[Any, ...], axis: Axis) -> PartitionSpec:
    return PartitionSpec() if axis is None or not names else PartitionSpec(*[None] * axis, names)
