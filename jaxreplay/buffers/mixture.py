"""Batches that are drawn from several buffers in fixed shares."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.indices import validate_ids
from jaxreplay.base.settings import Scalar, Settings, check_number, compiled, is_concrete
from jaxreplay.base.types import ArrayLike, AxisName, PyTree
from jaxreplay.base.validation import check_key
from jaxreplay.base.warn import warn
from jaxreplay.buffers import choices
from jaxreplay.buffers.batch import Batch, NotEnoughData
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.sampling_buffer import BatchT
from jaxreplay.buffers.slot_buffer import SlotBuffer
from jaxreplay.samplers.integers import word
from jaxreplay.samplers.strata import shuffled
from jaxreplay.storage.ring import NO_ID


@dataclasses.dataclass(frozen=True)
class Mixture(Settings, Generic[BatchT], leaves=("buffers",)):
    """Draws each batch from several buffers, such as half from demonstrations and half from the agent's own steps.

    It has no state: add to each buffer as usual, and pass their states as a tuple in the order of `buffers`.

    Attributes:
        buffers: Sampling buffers whose batches have one structure. They may differ in capacity, `num_envs`, `n_step`,
            `compact` and sampler.
        shares: One number for each buffer, at least 0. Only their ratios count. They fix shapes, so they cannot be
            traced.

    Examples:
        >>> import jax, jaxreplay as jxr
        >>> buffer = jxr.ItemBuffer(8)
        >>> states = buffer.add(buffer.init(0), 1), buffer.add(buffer.init(0), 2)
        >>> sorted(jxr.Mixture([buffer, buffer], [1, 3]).sample(states, jax.random.key(0), 4).data.tolist())
        [1, 2, 2, 2]
    """

    buffers: Sequence[Buffer[BatchT] | SlotBuffer]
    shares: Sequence[float]

    def __post_init__(self) -> None:
        buffers = self.buffers
        if not (isinstance(buffers, list | tuple) and all(isinstance(b, Buffer | SlotBuffer) for b in buffers)):
            raise TypeError(f"buffers: expected a list or tuple of buffers that sample, got {self.buffers!r}.")
        if not is_concrete(self.shares):
            raise TypeError("shares: expected numbers, got traced values. They fix shapes, so close over them.")
        if np.shape(self.shares) != (len(self.buffers),):
            raise ValueError(f"shares: expected one for each of {len(self.buffers)} buffers, got {self.shares!r}.")
        shares = tuple(float(str(x)) if x.dtype.kind == "f" else x.item() for x in np.asarray(self.shares))
        for i, share in enumerate(shares):
            check_number(f"shares[{i}]", share, 0, ends="[)")
        if not any(shares):
            raise ValueError(f"shares: expected one above 0, got {self.shares!r}.")
        vars(self).update(buffers=tuple(self.buffers), shares=shares)

    def sample(
        self,
        states: Sequence[Any],
        key: jax.Array,
        batch_size: int | tuple[int, int],
        *,
        beta: Scalar | None = None,
        axis_name: AxisName = None,
    ) -> BatchT:
        """Draws a batch in which each buffer has exactly its share of the rows, in shuffled order.

        Rows that are left over by rounding go to the largest remainders, and of equal ones to the earlier buffer.

        Args:
            states: The state of each buffer, in the order of `buffers`.
            key: One PRNG key.
            batch_size: The number of rows, or `(num_batches, batch_size)` for several batches that each hold the
                shares.
            beta: A scalar that replaces the `beta` of every prioritized buffer in this call.
            axis_name: The name of a mapped axis, as for a buffer's `sample`.

        Returns:
            The buffers' kind of batch, whose leaves start with the axes `[batch_size]` or `[num_batches, batch_size]`.
                Its `ids` have one more axis, of size 2, and mean something only to this mixture. `weights` and
                `priorities` are each buffer's own, and `probabilities` are its own times its part of the batch.

        Raises:
            NotEnoughData: If a concrete state that has rows to give holds too little. Under a trace only its rows are
                not `valid`.

        Warns:
            UserWarning: If a share above 0 rounds to no row, so that its buffer is never drawn.
        """
        self._check(states)
        *batches, size = choices.batch_shape(batch_size)
        check_key(key)
        order_key, *keys = _split(key, n=len(states) + 1)
        parts: dict[int, Batch] = {}
        for i, rows in enumerate(self._rows(size)):
            if not rows:
                self._warn_if_never_drawn(i, size)
                continue
            try:
                shape = (batches[0], rows) if batches else rows
                parts[i] = self.buffers[i].sample(states[i], keys[i], shape, beta=beta, axis_name=axis_name)
            except NotEnoughData as error:
                raise NotEnoughData(f"states[{i}]: {error}") from None
        _check_alike(parts, len(batches) + 1)
        mixed: BatchT = _mix(parts, order_key)
        return mixed

    def can_sample(self, states: Sequence[Any]) -> jax.Array:
        """Returns whether every buffer with a share above 0 can be sampled, as a bool scalar."""
        self._check(states)
        each = zip(self.buffers, states, self.shares, strict=True)
        return functools.reduce(jnp.logical_and, [buffer.can_sample(state) for buffer, state, share in each if share])

    def update_priorities(self, states: Sequence[Any], ids: ArrayLike, priorities: ArrayLike) -> tuple[Any, ...]:
        """Gives each buffer the priorities of its own rows, and returns a tuple of the new states.

        A `RankedBuffer` takes them as its new scores, signs included.

        Args:
            states: The state of each buffer, in the order of `buffers`.
            ids: The `ids` of a batch of this mixture, `[*B, 2]`.
            priorities: One number for each row, `[*B]`.
        """
        self._check(states)
        sources, own = self.sources(ids), validate_ids(ids)[..., 1]
        updated = []
        for i, (buffer, state) in enumerate(zip(self.buffers, states, strict=True)):
            buffer._check(state)
            updated.append(buffer._prepare_update(state, jnp.where(sources == i, own, NO_ID), priorities).apply(state))
        return tuple(updated)

    def sources(self, ids: ArrayLike) -> jax.Array:
        """Tells which buffer each row of a batch came from, also for a row that is not `valid`.

        Args:
            ids: The `ids` of a batch of this mixture, `[*B, 2]`.

        Returns:
            Indices into `buffers`, as int32 of shape `[*B]`.
        """
        named = validate_ids(ids)
        if named.shape[-1:] != (2,):
            raise ValueError(f"ids: expected those of this mixture's batch, with a last axis of 2, got {named.shape}.")
        return jnp.asarray(NO_ID - named[..., 0]).astype(jnp.int32)

    @property
    def _parts(self) -> list[Fraction]:
        """Each buffer's part of a batch. The shares count as written in decimals, so that 0.1 and 0.3 can tie."""
        shares = [Fraction(str(share)) for share in self.shares]
        return [share / sum(shares) for share in shares]

    def _warn_if_never_drawn(self, i: int, size: int) -> None:
        if part := self._parts[i]:
            warn(
                f"shares[{i}]: {self.shares[i]} comes to {float(size * part):.2g} of a batch's {size} rows, which "
                f"rounds to none, so buffers[{i}] will never be drawn. Raise that share, use batches of "
                f"{math.ceil(1 / part)} rows or more, or make the share 0."
            )

    def _rows(self, size: int) -> list[int]:
        exact = [size * part for part in self._parts]
        rounded_up = sorted(range(len(exact)), key=lambda i: -(exact[i] % 1))[: size - sum(map(int, exact))]
        return [int(rows) + (i in rounded_up) for i, rows in enumerate(exact)]

    def _check(self, states: Sequence[Any]) -> None:
        if not isinstance(states, list | tuple):
            raise TypeError(f"states: expected a tuple with the state of each buffer, got {type(states).__name__}.")
        if len(states) != len(self.buffers):
            raise ValueError(f"states: expected one for each of {len(self.buffers)} buffers, got {len(states)}.")


def _check_alike(parts: Mapping[int, Batch], axes: int) -> None:
    def row(batch: Batch) -> dict[str, str]:
        leaves = jax.tree_util.tree_leaves_with_path(batch)
        types = {jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape[axes:])}" for path, leaf in leaves}
        return {"": type(batch).__name__} | types | {"'s structure": str(jax.tree.structure(batch))}

    (first, expected), *others = ((i, row(batch)) for i, batch in parts.items())
    for i, found in others:
        for path in expected | found:
            if expected.get(path) != found.get(path):
                raise ValueError(
                    f"buffers: expected batches of one structure, but batch{path} is {expected.get(path)} from "
                    f"buffers[{first}] and {found.get(path)} from buffers[{i}]. Give init the same example, and use "
                    "one kind of buffer with the same length and frame_stack."
                )


@compiled
def _split(key: jax.Array, *, n: int) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(key, n))


@compiled
def _mix(parts: Mapping[int, Batch], key: jax.Array) -> PyTree:
    *batches, _ = next(iter(parts.values())).valid.shape
    size, axis = sum(part.valid.shape[-1] for part in parts.values()), len(batches)

    def labelled(source: int, part: Batch) -> Batch:
        # Counted down from the top, where a buffer that is given these ids by mistake finds no item.
        ids = jnp.stack([jnp.full_like(part.ids, NO_ID - source), part.ids], -1)
        return part.replace(ids=ids, probabilities=part.probabilities * (part.valid.shape[-1] / size))

    # A key from `split` is random words already, so the order needs no draw of its own.
    seed, stride = jax.random.key_data(key)[:2]
    batch = 2 * jax.lax.broadcasted_iota(jnp.uint32, (*batches, 1), 0)
    order = shuffled((*batches, size), word(seed, stride, batch), word(seed, stride, batch + 1))
    index = (*jnp.indices(order.shape, jnp.uint32)[:-1], order)

    def mixed(*leaves: jax.Array) -> jax.Array:
        return jnp.concatenate(leaves, axis).at[index].get(mode="promise_in_bounds")

    # Without the barrier, XLA reads each element from its store through the shuffle, and waits for each.
    return jax.tree.map(mixed, *jax.lax.optimization_barrier([labelled(*pair) for pair in parts.items()]))
