"""What several `jax.distributed` processes must agree on to write one checkpoint."""

import contextlib
import contextvars
import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay.base.settings import check_choice
from jaxreplay.base.types import PyTree
from jaxreplay.storage.bits import is_key

_alone = contextvars.ContextVar("alone", default=False)  # `own_thread.run` hands it on


@contextlib.contextmanager
def taking_part(name: str, tree: PyTree, *, local: bool) -> Iterator[None]:
    """Inside, all processes save or load `tree` together, or with `local` this one does so alone."""
    check_choice("local", local, (True, False))
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree) if local else ():
        if not is_local(leaf):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)}: with local=True, expected an array on this process's own "
                "devices, got one that spans processes. Leave local out, and make this call in every process."
            )
    token = _alone.set(bool(local))
    try:
        yield
    finally:
        _alone.reset(token)


def is_alone() -> bool:
    """Whether this call has `local=True`."""
    return _alone.get()


def leads() -> bool:
    """Whether this is the process that locks the folder and writes the manifest."""
    return is_alone() or jax.process_index() == 0


def _has_company() -> bool:
    return not is_alone() and jax.process_count() > 1


def wait_for_all(stage: str) -> None:
    if _has_company():
        from jax.experimental import multihost_utils

        multihost_utils.sync_global_devices(f"jaxreplay-{stage}")


def from_first(numbers: list[int]) -> list[int]:
    """The first process's numbers, in every process. The others wait until it has them."""
    if not _has_company():
        return numbers
    from jax.experimental import multihost_utils

    return list(map(int, multihost_utils.broadcast_one_to_all(np.array(numbers, np.int32))))


def is_local(leaf: object) -> bool:
    """Whether this process has the whole leaf."""
    sharding = getattr(leaf, "sharding", None)
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)  # it names no devices
    return sharding is None or is_abstract or bool(sharding.is_fully_addressable)


def require_alike(parts: dict[str, PyTree]) -> None:
    """A checkpoint holds one value of each leaf, so a part that each process has for itself must be equal in all."""
    if not _has_company():
        return
    if not _agree([list(parts)]).all():
        raise ValueError(f"tree: its structure differs between the processes. This one has {list(parts)[:12]}.")
    agreed = _agree(list(parts.values()))
    if differing := [f"tree{name}" for name, same in zip(parts, agreed, strict=True) if not same]:
        raise ValueError(
            f"{', '.join(differing[:6])}: expected the same value in every process, or an array sharded over them. "
            "To keep each process's own, save it with local=True to a path of its own."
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
