"""Finding hidden copies of a donated state in a compiled program."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_LARGE = 2**20  # bytes
_COPY = re.compile(r"= \(?([a-z]+\d*)\w*\[([\d,]*)\][^=]* copy(?:-start)?\(")

_CAUSES = """The usual causes:
  - The step reads the state and then writes something that does not depend on that read, as when
    it samples before it adds. Add first, then sample, then update the priorities.
  - It reads items with get and updates them by the ids that went in. Pass the batch's own ids.
  - A cond over the state runs under vmap, where it becomes a select. Pass mask= instead.
  - The step returns the old state, or part of it, beside the new one."""


def check_in_place(step: Callable[..., Any], *args: Any, donate_argnums: int | Sequence[int] = 0) -> None:
    """Compiles `step(*args)` with donation, and raises if XLA would copy a donated leaf of 1 MiB or more.

    Nothing runs and nothing is donated, and the arguments may be abstract. The optimized program is
    searched for copies with a leaf's dtype and number of elements, so the answer holds for the
    default device and this version of JAX.

    Raises:
        ValueError: Listing the leaves that a copy matches, and the usual causes.

    Examples:
        >>> import jaxreplay as jxr
        >>> buffer = jxr.ItemBuffer(2**20)
        >>> check_in_place(buffer.add, jax.eval_shape(buffer.init, 0.0), 1.0)
    """
    donated = (donate_argnums,) if isinstance(donate_argnums, int) else tuple(donate_argnums)
    if not donated or not all(0 <= index < len(args) for index in donated):
        raise ValueError(f"donate_argnums: expected positions among the {len(args)} arguments, got {donate_argnums}.")
    program = jax.jit(step, donate_argnums=donated).lower(*args).compile().as_text()
    if not program:
        raise RuntimeError("This backend does not show its compiled programs, so copies cannot be found.")
    copies = {(kind, math.prod(map(int, re.findall(r"\d+", dims)))) for kind, dims in _COPY.findall(program)}
    copied = [
        f"  args[{index}]{jax.tree_util.keystr(path)}: {leaf.dtype}{list(leaf.shape)}"
        for index in donated
        for path, leaf in jax.tree_util.tree_leaves_with_path(args[index])
        if hasattr(leaf, "dtype") and _signature(leaf) in copies
    ]
    if copied:
        raise ValueError("\n".join(["XLA would copy a donated array like each of these leaves:", *copied, _CAUSES]))


def _signature(leaf: Any) -> tuple[str, int] | None:
    """A large leaf's element type as XLA spells it, and its number of elements on one device."""
    sharding = getattr(leaf, "sharding", None)
    size = math.prod(sharding.shard_shape(leaf.shape) if sharding else leaf.shape)
    dtype: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, True)
    if size * dtype.itemsize < _LARGE:
        return None
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return "u32", size * dtype.itemsize // 4
    name = re.match(r"[a-z]+\d*", dtype.name)
    assert name is not None
    kinds = {"bool": "pred", "bfloat": "bf", "float": "f", "uint": "u", "int": "s", "complex": "c"}
    return re.sub(r"[a-z]+", lambda kind: kinds[kind[0]], name[0]), size
