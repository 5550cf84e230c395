"""What several `jax.distributed` processes must agree on to write one checkpoint."""

import hashlib
from typing import Any

import jax
import numpy as np

from jaxreplay.base.types import PyTree
from jaxreplay.storage.bits import is_key


def wait_for_all(stage: str) -> None:
    if jax.process_count() > 1:
        from jax.experimental import multihost_utils

        multihost_utils.sync_global_devices(f"jaxreplay-{stage}")


def from_first(numbers: list[int]) -> list[int]:
    """The first process's numbers, in every process. The others wait until it has them."""
    if jax.process_count() == 1:
        return numbers
    from jax.experimental import multihost_utils

    return list(map(int, multihost_utils.broadcast_one_to_all(np.array(numbers, np.int32))))


def is_local(leaf: object) -> bool:
    """Whether this process has the whole leaf."""
    return bool(getattr(leaf, "is_fully_addressable", True))


def require_alike(parts: dict[str, PyTree]) -> None:
    """A checkpoint holds one value of each leaf, so a part that each process has for itself must be equal in all."""
    if jax.process_count() == 1:
        return
    if not _agree([list(parts)]).all():
        raise ValueError(f"tree: its structure differs between the processes. This one has {list(parts)[:12]}.")
    agreed = _agree(list(parts.values()))
    if differing := [f"tree{name}" for name, same in zip(parts, agreed, strict=True) if not same]:
        raise ValueError(
            f"{', '.join(differing[:6])}: expected the same value in every process, or an array sharded over them. "
            "To keep each process's own, stack them with jax.make_array_from_process_local_data, or a small one with "
            "multihost_utils.process_allgather, and take row jax.process_index() after loading."
        )


def _agree(trees: list[PyTree]) -> Any:
    """For each pytree, whether all processes have the same."""
    from jax.experimental import multihost_utils

    digests = np.array([_digest(tree) for tree in [*trees, None]])  # the extra one keeps the array from being empty
    gathered = multihost_utils.process_allgather(digests)
    return (gathered == gathered[0]).all((0, 2))[:-1]


def _digest(tree: PyTree) -> Any:
    digest = hashlib.sha256()
    for leaf in filter(is_local, jax.tree.leaves(tree)):
        if isinstance(leaf, jax.Array | np.ndarray | np.generic):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode())
            plain = jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf  # type: ignore[arg-type]
            digest.update(np.ascontiguousarray(plain).reshape(-1).view(np.uint8).data)
        else:
            digest.update(ascii(leaf).encode())
    return np.frombuffer(digest.digest(), np.uint32)
