"""The H100's own compiler, on a machine without one. It needs `jax[cuda13]` and `JAX_PLATFORMS=cpu`; nothing runs."""

import functools
import mmap
import re
from pathlib import Path

import jax
import jax_plugins.xla_cuda13 as plugin
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

LAUNCH_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


@functools.cache
def mesh_of_h100s(count: int) -> Mesh:
    """Of so many cards in one machine. Their description is embedded in JAX's plugin."""
    jax.devices()  # registers the plugin
    with (Path(plugin.__file__).parent / "xla_cuda_plugin.so").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    card = re.search(rb'gpu_device_info \{[^\0]*"NVIDIA H100 80GB HBM3"[^\0]*', library)[0].decode()
    devices = topologies.get_topology_desc("h100", "cuda", target_config=card, topology=f"1x1x{count}").devices
    return Mesh(devices, "devices")


def on_h100(tree):
    """Abstract arguments on that card."""
    sharding = NamedSharding(mesh_of_h100s(1), PartitionSpec())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def count_kernels(program: str) -> int:
    """The instructions of an optimized program that launch something, with each loop's body times its trips."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))

    def count(name: str) -> int:
        total = 0
        for operation, rest in re.findall(r" = .*? ([a-z][a-z-]*)\((.*)", bodies[name]):
            if operation == "while":
                trips = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)[1])
                total += trips * count(re.search(r"body=(%[\w.-]+)", rest)[1])
            else:
                total += operation not in LAUNCH_NOTHING and not operation.endswith("-done")
        return total

    return count("ENTRY")
