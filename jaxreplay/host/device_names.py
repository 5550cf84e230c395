"""Devices and shardings as plain data for a pickle, since JAX pickles neither."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxreplay.base.warn import warn


def name_of(where: Any) -> dict[str, Any] | None:
    """The platform and ids of a device or a sharding, and how a mesh is arranged. Pickles keep these keys for good."""
    if where is None:
        return None
    if not isinstance(where, NamedSharding):
        device, *others = where.device_set if isinstance(where, Sharding) else [where]
        if others:
            raise TypeError(f"{where} cannot be pickled. Give Stateful a device or a NamedSharding, or use its save.")
        return {"platform": device.platform, "ids": device.id}
    devices = where.mesh.devices
    return {
        "platform": devices.flat[0].platform,
        "ids": np.reshape([device.id for device in devices.flat], devices.shape).tolist(),
        "axes": {name: kind.name for name, kind in zip(where.mesh.axis_names, where.mesh.axis_types, strict=True)},
        "spec": tuple(where.spec),
    }


def find(name: dict[str, Any] | None) -> Any:
    """The inverse of `name_of`. On a machine that lacks a device it gives None, so that the data still opens."""
    if name is None:
        return None
    try:
        by_id = {device.id: device for device in jax.devices(name["platform"])}
        devices = np.vectorize(by_id.__getitem__, [object])(name["ids"])
    except (RuntimeError, KeyError):  # no such platform, or no such id
        warn(
            f"This Stateful was pickled for {name['platform']} devices {name['ids']}, which this machine lacks. It "
            "uses JAX's default device instead. To choose another, assign its state and key to a new Stateful."
        )
        return None
    if "axes" not in name:
        return devices.item()
    mesh = Mesh(devices, tuple(name["axes"]), axis_types=tuple(AxisType[kind] for kind in name["axes"].values()))
    return NamedSharding(mesh, PartitionSpec(*name["spec"]))
