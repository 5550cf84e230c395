"""Finding hidden copies of a donated state in a compiled program."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.base.types import PyTree
from jaxreplay.inspection.hlo import Array, Made, Program
from jaxreplay.states.buffer_states import BufferState, State
from jaxreplay.states.sharded_states import with_shardings
from jaxreplay.states.slot_states import RankedState

_LARGE = 2**20  # bytes
_MOST = 0.9  # of a leaf counts as all of it, since a table has a few spare rows

_CAUSES = """The usual causes:
  - The step reads the state and then writes something that does not depend on that read, as when
    it samples before it adds. Add first, then sample, then update the priorities.
  - A scan with unroll above 1 does the same, as one trip's sample precedes the next one's add. Do not unroll it.
  - It reads items with get and updates them by the ids that went in. Pass the batch's own ids.
  - It uses a field that it read, and overwrites that field with unrelated values. Overwrite first, then get or read.
  - A cond over the state runs under vmap, where it becomes a select. Pass mask= instead.
  - vmap maps over the data but not the state, so each lane writes its own copy. Map over states, or use num_envs.
  - grad runs through stored data that depends on the parameters. Add jax.lax.stop_gradient(data).
  - It reads the whole store, as get_all, history and summary do. Call those outside the step.
  - The step returns the old state, or part of it, beside the new one."""


class _Leaf(NamedTuple):
    name: str
    array: Array  # on one device
    parameter: int  # from the end
    wholes: tuple[int, ...]  # for a `BufferState`, which a step has no cause to read whole: the sizes of such a read
    is_data: bool  # stored floats, of any buffer


def check_in_place(step: Callable[..., PyTree], *args: PyTree, donate_argnums: int | Sequence[int] = 0) -> None:
    """Compiles `step(*args)` with donation, and raises if XLA would copy a donated leaf of 1 MiB or more.

    A leaf counts as copied if the optimized program copies or transposes an array like it, or if its
    donation is dropped while the new results are large enough to hold it. For a buffer's state, other
    scratch of a leaf's size counts too: a gradient of stored data, or anything made from the whole of a
    `BufferState`'s leaf. Elsewhere it does not, since every parameter has a gradient. A
    `RankedBuffer`'s scores and ages are left out, since its calls reorder them.

    Nothing runs and nothing is donated, and the arguments may be abstract. The answer holds for the
    arguments' device and this version of JAX.

    Args:
        step: The function that you would give to `jax.jit`.
        *args: Its arguments, in the shapes and dtypes of the real ones. Their leaves may be `jax.ShapeDtypeStruct`s.
        donate_argnums: The positions of the arguments to donate, as for `jax.jit`.

    Raises:
        ValueError: Listing the leaves, what befalls each, and the usual causes.

    Examples:
        >>> import jax, jaxreplay as jxr
        >>> buffer = jxr.ItemBuffer(2**20)
        >>> jxr.check_in_place(buffer.add, jax.eval_shape(buffer.init, 0.0), 1.0)  # in place, so nothing is raised
    """
    donated = (donate_argnums,) if isinstance(donate_argnums, int) else tuple(donate_argnums)
    if not donated or not all(0 <= index < len(args) for index in donated):
        raise ValueError(f"donate_argnums: expected positions among the {len(args)} arguments, got {donate_argnums}.")
    args = with_shardings(args)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")  # reported below, by name
        compiled = jax.jit(step, donate_argnums=donated, keep_unused=True).lower(*args).compile()
    text, memory = compiled.as_text(), compiled.memory_analysis()
    if not text or memory is None:
        raise RuntimeError("This backend does not show its compiled programs, so copies cannot be found.")
    program, new_results = Program(text), memory.output_size_in_bytes - memory.alias_size_in_bytes
    copies, made = list(program.copies()), list(program.made())

    def fate(leaf: _Leaf) -> str | None:
        if not program.reuses(leaf.parameter) and new_results >= _MOST * leaf.array.size:
            return "its donation is dropped"
        if any(_is_copy(copy, leaf.array) for copy in copies):
            return "copied"
        # An array may be written over the leaf itself. Then the step needs no room for it.
        if memory.temp_size_in_bytes + new_results >= _MOST * leaf.array.size:
            return next((f"{m.array.kind}{list(m.array.shape)} is made" for m in made if _is_scratch(m, leaf)), None)
        return None

    found = [f"  {leaf.name}: {what}" for leaf in _large_leaves(args, donated) if (what := fate(leaf))]
    if found:
        raise ValueError("\n".join(["XLA would copy a donated array like each of these leaves:", *found, _CAUSES]))


def _is_copy(copy: Made, leaf: Array) -> bool:
    """XLA may have reshaped it, but the transposed weights `[512, 512]` of a network are no copy of a `[2**18]`."""
    alike = (copy.array.kind, copy.array.size) == (leaf.kind, leaf.size)
    return alike and (leaf in copy.sources or max(copy.array.shape) % max(leaf.shape) == 0)


def _is_scratch(made: Made, leaf: _Leaf) -> bool:
    """A batch may be as large as a small leaf, but its size is no multiple of the store's."""
    from_leaf = leaf.array in made.sources and made.array.size >= _MOST * leaf.array.size
    is_whole = made.moves or any(made.array.size % whole == 0 for whole in leaf.wholes)
    return (from_leaf and is_whole) or (leaf.is_data and made.array == leaf.array)


def _large_leaves(args: Sequence[PyTree], donated: Sequence[int]) -> Iterator[_Leaf]:
    nodes = jax.tree.leaves(args, is_leaf=lambda node: isinstance(node, State))
    owners = [node for node in nodes for _ in jax.tree.leaves(node)]
    for index, (path, leaf) in enumerate(jax.tree_util.tree_leaves_with_path(args)):
        if path[0].idx not in donated or not hasattr(leaf, "dtype"):
            continue
        (array, nbytes), owner = _as_xla_has_it(leaf), owners[index]
        stored = isinstance(owner, State) and jax.tree_util.GetAttrKey("store") in path
        if nbytes >= _LARGE and (stored or not isinstance(owner, RankedState)):
            name = f"args{jax.tree_util.keystr(path)}: {leaf.dtype}{list(leaf.shape)}"
            is_data = stored and jnp.issubdtype(leaf.dtype, jnp.inexact)
            ring = owner.store.ring if isinstance(owner, BufferState) else None
            wholes = (array.size, ring.slots, ring.capacity * ring.num_envs) if ring else ()
            yield _Leaf(name, array, index - len(owners), wholes, is_data)


def _as_xla_has_it(leaf: jax.Array) -> tuple[Array, int]:
    """A leaf on one device, and its bytes."""
    sharding = getattr(leaf, "sharding", None)
    shape = tuple(sharding.shard_shape(leaf.shape) if sharding else leaf.shape)
    dtype: PyTree = jax.dtypes.canonicalize_dtype(leaf.dtype, True)
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        shape, dtype = (*shape, dtype.itemsize // 4), jnp.dtype(jnp.uint32)
    kinds = {"bool": "pred", "bfloat": "bf", "float": "f", "uint": "u", "int": "s", "complex": "c"}
    word, bits = re.findall(r"([a-z]+)(\d*)", dtype.name)[0]
    array = Array(kinds[word] + bits, shape)
    return array, array.size * dtype.itemsize
