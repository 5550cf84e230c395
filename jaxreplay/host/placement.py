"""Where a `Stateful` keeps its state, and where its arguments and batches go."""

import collections
import math
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxreplay.base.settings import enable_x64
from jaxreplay.base.types import PyTree, Shape

Tree = TypeVar("Tree")

_MOST_SHAPES, _REPEATS = 4, 3


class Placement:
    """Without a `device` or a `batch_device`, nothing is committed and JAX's own rules hold.

    Attributes:
        device: One of the store's devices, or None for JAX's default.
    """

    device: Any

    def __init__(self, device: Any, batch_device: Any) -> None:
        self._store, self._batch = _as_sharding("device", device), _as_sharding("batch_device", batch_device)
        if self._store is None and self._batch is not None:  # or JAX would move the store to a batch's ids
            self._store = _scalar_on(None).sharding
        devices: PyTree = self._store.addressable_devices if self._store else ()
        self.device = min(devices, key=lambda device: device.id) if devices else None
        if self._store and not (
            self._store.is_fully_replicated and self._store.memory_kind == self.device.default_memory().kind
        ):
            raise ValueError(
                f"device: expected a device or a sharding that replicates in device memory, got {device}. For a "
                "store in the host's memory pass jax.devices('cpu')[0], and to split batches use batch_device."
            )
        # A batch that stayed committed to the CPU would make JAX run the user's training step there.
        self._to_default = bool(devices) and self.device.platform == "cpu" != _scalar_on(None).device.platform

    def device_for_new_state(self) -> Any:
        """What `jax.default_device` must be for `init` to lay out and allocate a state where it is to live."""
        return self.device or cast(Any, jax.config).jax_default_device

    def state(self, tree: Tree) -> Tree:
        placed: Tree = jax.tree.map(lambda x: x if self._is_placed(x) else jax.device_put(x, self._store), tree)
        return placed

    def unchecked(self, tree: Tree) -> Tree:
        """Moves the JAX arrays among a user's arguments to the store. Any other leaf would be narrowed on the way."""
        placed: Tree = jax.tree.map(lambda leaf: self.state(leaf) if isinstance(leaf, jax.Array) else leaf, tree)
        return placed

    def arguments(self, tree: Tree) -> Tree:
        """Moves the JAX arrays among checked arguments to the store, and the 64-bit NumPy ones too.

        The program may run in another thread, where `jax_enable_x64` may be off and would narrow those.
        """

        def place(leaf: PyTree) -> PyTree:
            moves = isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray | np.generic) and leaf.itemsize > 4)
            return jax.device_put(leaf, self._store) if moves and not self._is_placed(leaf) else leaf

        placed: Tree = jax.tree.map(place, tree)
        return placed

    @property
    def moves_batches(self) -> bool:
        return self._to_default if self._batch is None else self._batch != self._store

    def batch(self, tree: Tree) -> Tree:
        placed: Tree = tree
        if self._batch is not None:
            sharding = self._batch
            placed = jax.device_put(tree, jax.tree.map(lambda leaf: _fitted(sharding, leaf.shape), tree))
        elif self._to_default:
            # By way of NumPy the batch is committed to no device. With 64-bit types on, no leaf is narrowed meanwhile.
            with enable_x64(True):
                placed = jax.device_put(jax.device_get(tree))
        return placed

    def _is_placed(self, leaf: PyTree) -> bool:
        return isinstance(leaf, jax.Array) and (
            self._store is None or (leaf.committed and leaf.sharding == self._store)
        )


class Router:
    """Decides whether the data of an append goes by way of the host, where any length is padded without compiling.

    Data that is mostly on a device is faster to write from there, but each new shape compiles a program. So it stays
    there only if its shapes are the first that came, or have come several times in a row. The second rule is for a
    loop that begins with a warm-up of another length. On a CPU with jax 0.10.2, it makes an `extend` and a `sample`
    1.2 times as fast with 64 small steps, and 2.9 times with 256 frames of 84 by 84 pixels.
    """

    def __init__(self) -> None:
        self._direct: set[tuple[Shape, ...]] = set()
        self._latest: collections.deque[tuple[Shape, ...]] = collections.deque(maxlen=_REPEATS)

    def route(self, arguments: Tree) -> tuple[Tree, bool]:
        """Returns the arguments, and whether they go by way of the host. If so, they have been fetched."""
        leaves = jax.tree.leaves(arguments)
        if not (on_device := [leaf for leaf in leaves if isinstance(leaf, jax.Array)]):
            return arguments, True
        if sum(leaf.nbytes for leaf in on_device) > sum(x.nbytes for x in leaves if isinstance(x, np.ndarray)):
            self._latest.append(shapes := tuple(leaf.shape for leaf in on_device))
            if not self._direct or (self._latest.count(shapes) == _REPEATS and len(self._direct) < _MOST_SHAPES):
                self._direct.add(shapes)
            if shapes in self._direct:
                return arguments, False
        return jax.tree.map(_fetched, arguments), True


def _fetched(leaf: PyTree) -> PyTree:
    """A weak scalar stays, since NumPy would give it a dtype that the store may refuse."""
    return (
        jax.device_get(leaf) if isinstance(leaf, jax.Array) and (leaf.ndim or not jax.typeof(leaf).weak_type) else leaf
    )


def _as_sharding(name: str, where: Any) -> Sharding | None:
    if where is None or isinstance(where, Sharding):
        return where
    if not isinstance(where, jax.Device):
        raise TypeError(f"{name}: expected a device or a sharding, such as jax.devices('cpu')[0], got {where!r}.")
    return cast(Sharding, _scalar_on(where).sharding)


def _scalar_on(device: Any) -> Any:
    """A scalar on a device, or on the default one. It shows that device and its sharding in any JAX version."""
    return jax.device_put(np.zeros(()), device)


def _fitted(sharding: Sharding, shape: Shape) -> Sharding:
    """The sharding along those axes of a leaf that it divides, and replicated along the rest."""
    if not isinstance(sharding, NamedSharding):
        return sharding

    def divides(names: Any, size: int) -> bool:
        return size % math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names)) == 0

    parts = (names if divides(names, size) else None for names, size in zip(sharding.spec, shape, strict=False))
    return sharding.update(spec=PartitionSpec(*parts))
