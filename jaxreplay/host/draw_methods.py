"""The methods of `Stateful` that use its key."""

# Which methods the buffer has is known only at run time, so the signatures here give their results' types.
# mypy: no-warn-return-any

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jaxreplay.base.settings import Scalar, check_size, enable_x64, is_x64
from jaxreplay.base.types import ArrayLike, PyTree
from jaxreplay.buffers import choices
from jaxreplay.buffers.batch import NotEnoughData
from jaxreplay.buffers.episode import EpisodeBuffer, StepBatch
from jaxreplay.buffers.goals import Goals, Strategy, Tail
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.host import calls
from jaxreplay.host.calls import Key
from jaxreplay.host.core import BatchT, in_turn, refuse_traces
from jaxreplay.host.in_place_state import CannotShare
from jaxreplay.host.prefetching import Batches
from jaxreplay.host.programs import Call, is_watched
from jaxreplay.host.read_methods import ReadMethods
from jaxreplay.host.waiting import deadline_of, seconds_until

Carry = TypeVar("Carry")
Aux = TypeVar("Aux")


class DrawMethods(ReadMethods[BatchT]):
    def sample(
        self,
        batch_size: int | tuple[int, int],
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        recent: int | None = None,
        timeout: float | None = None,
    ) -> BatchT:
        """Draws a batch with a fresh key, as [`Buffer.sample`][jaxreplay.Buffer.sample] does.

        Its leaves start with the axes `[batch_size]`, or `[num_batches, batch_size]` if you pass that pair.

        With a `timeout` in seconds, which may be `math.inf`, it waits that long until there is enough to draw from and
        `samples_per_insert` allows the draw, and then raises `TimeoutError`.
        """
        self._needs(Buffer.sample)
        shape = self._buffer._check_draw(batch_size, beta, replace, recent)
        call, needed = calls.sample(shape, bool(replace)), 1 if replace else shape[-1]
        return self._placement.batch(self._draw(call, beta, recent, needed, math.prod(shape), deadline_of(timeout)))

    def learn(
        self,
        update: Callable[[Carry, BatchT], tuple[Carry, ArrayLike | None, Aux]],
        carry: Carry,
        batch_size: int | tuple[int, int],
        *,
        times: int = 1,
        beta: Scalar | None = None,
        replace: bool = True,
        recent: int | None = None,
        timeout: float | None = None,
    ) -> tuple[Carry, Aux]:
        """Does `times` rounds of `sample`, your `update` and `update_priorities`, in one compiled program.

        The steps that wait on the host go in with it, so a step of a Python loop costs one dispatch. `update` is traced
        as by `jax.jit`: define it outside the loop, and put whatever changes in `carry`. The program is compiled for
        no waiting step, for one and for a few, when each first occurs.

        An error in `update` loses no data. So `learn` makes separate calls, with the same results, if `update` calls
        back into Python, or needs more memory than is free when it is compiled. If the device runs out of memory only
        later, the store is lost. It also makes separate calls if the batches or `carry` are on other devices than the
        store, under `jax_debug_nans` or `jax.disable_jit`, and if 64-bit types were on only when the store was made.

        Args:
            update: A pure function from a carry and a batch to the next carry, the batch's new priorities or None, and
                any pytree `aux`, such as a loss. A `RankedBuffer` takes those priorities as scores. With `times` above
                1, the carry must keep its structure, shapes and dtypes.
            carry: A pytree of arrays, such as parameters and an optimizer's state. It is not donated.
            batch_size: As for `sample`.
            times: How many rounds to do. Each draws by the priorities that the one before has set.
            beta: As for `sample`.
            replace: As for `sample`.
            recent: As for `sample`.
            timeout: As for `sample`. Under `samples_per_insert` it waits once, for the rows of all rounds.

        Returns:
            The last carry, and each round's `aux` stacked along a leading axis `[times]`.

        Raises:
            NotEnoughData: If `sample` would.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> replay = jxr.Stateful(jxr.ItemBuffer(100, sampler=jxr.Prioritized()))
            >>> replay.extend(np.full(10, 8.0))
            >>> def update(mean, batch):
            ...     errors = batch.data - mean
            ...     return mean + errors.mean() / 2, errors, errors.mean()
            >>> mean, errors = replay.learn(update, 0.0, 4, times=3)
            >>> float(mean), errors.tolist()
            (7.0, [8.0, 4.0, 2.0])
        """
        self._needs(Buffer.sample)
        shape = self._buffer._check_draw(batch_size, beta, replace, recent)
        check_size("times", times)
        try:
            hash(update), update.__call__  # type: ignore[operator]
        except (TypeError, AttributeError):
            message = f"update: expected a function, got {type(update).__name__}. Put a model in the carry."
            raise TypeError(message) from None
        rows, deadline = int(times) * math.prod(shape), deadline_of(timeout)
        with self._lock:
            if self._in_place is None:  # this raises or waits as a draw would
                refuse_traces(carry)
                self._patiently(self._allocated, None, 1, rows, deadline)
            update = self._allocated().jitted(update)
        if not (self._placement.moves_batches or is_watched() or cast(Any, jax.config).jax_disable_jit):
            call = calls.learn(update, shape, bool(replace), int(times), self._buffer._keeps_priorities)
            try:
                return self._draw(call, beta, recent, 1 if replace else shape[-1], rows, deadline, carry)
            except CannotShare:
                pass
        refuse_traces(carry)
        each: list[Aux] = []
        with self._ratio.reserving(rows, self._lock, deadline) if self._ratio else contextlib.nullcontext():
            for _ in range(times):
                left = None if each else seconds_until(deadline)  # a `TimeoutError` must have changed nothing
                batch = self.sample(batch_size, beta=beta, replace=replace, recent=recent, timeout=left)
                carry, priorities, aux = calls.updated(update, carry, batch)
                if priorities is not None:
                    # If they come from a computation that failed, a write with them would fail too, after its donation.
                    self._update(batch.ids, jax.block_until_ready(priorities))
                each.append(aux)
        return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)

    def sample_steps(self, batch_size: int | tuple[int, int], *, recent: int | None = None) -> StepBatch:
        """Draws steps with a fresh key, as [`EpisodeBuffer.sample_steps`][jaxreplay.EpisodeBuffer.sample_steps] does.

        The batch's leaves start with the axes `[batch_size]`, or `[num_batches, batch_size]` if you pass that pair.
        """
        self._needs(EpisodeBuffer.sample_steps)
        shape = choices.batch_shape(batch_size)
        return self._placement.batch(self._draw(calls.sample_steps(shape), None, recent, 0, math.prod(shape), None))

    def batches(self, batch_size: int | tuple[int, int], *, prefetch: int = 2, **options: Any) -> Batches[BatchT]:
        """Returns an endless iterator of batches like those of `sample`, which a thread draws ahead.

        The thread waits until `can_sample` is true, and obeys `samples_per_insert`. Use the iterator in a `with` block,
        whose end ends the thread. An error in that thread is raised by `next`. After this object's `close`, the
        iterator gives the batches that were ready and then stops.

        Args:
            batch_size: The number of rows, or `(num_batches, batch_size)`, which every leaf of a batch starts with.
            prefetch: How many batches to keep ready on `batch_device`. Each was drawn by the priorities and from the
                steps of that many batches ago. With 0, `next` waits for a new draw.
            **options: The keyword arguments of `sample`. To anneal `beta`, leave it out and assign `buffer` now and
                then.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> replay = jxr.Stateful(jxr.ItemBuffer(100))
            >>> replay.extend(np.arange(10))
            >>> with replay.batches(4) as batches:
            ...     next(batches).data.shape
            (4,)
        """
        self._needs(Buffer.sample)
        check_size("prefetch", prefetch, 0)
        choices.batch_shape(batch_size)

        def draw() -> BatchT:
            while True:
                try:
                    return self.sample(batch_size, **options)
                except NotEnoughData:
                    with self._lock:
                        if self._can_sample():  # raises, unless another thread has added enough since
                            return self.sample(batch_size, **options)
                        self._waiting.until(self._can_sample, None, "steps")

        # A thread starts with JAX's global settings.
        return Batches(enable_x64(is_x64())(draw), prefetch, self._waiting.wake)

    @in_turn
    def sample_goals(
        self,
        ids: ArrayLike,
        *,
        strategy: Strategy = "future",
        discount: Scalar | None = None,
        tail: Tail = "renormalize",
    ) -> Goals:
        """Draws one goal for each of the `ids` `[*B]`, with a fresh key. Every leaf of the result starts with `[*B]`.

        The options are those of [`TransitionBuffer.sample_goals`][jaxreplay.TransitionBuffer.sample_goals].
        """
        following, key = self._key.split()
        goals = self._read(self._buffer.sample_goals, key, ids, strategy=strategy, discount=discount, tail=tail)
        self._key = following
        return goals

    def _draw(
        self,
        call: Call,
        beta: Scalar | None,
        recent: int | None,
        needed: int,
        rows: int,
        deadline: float | None,
        *more: PyTree,
    ) -> Any:
        """The result of a call that draws so many `rows`, and needs `needed` items to choose from."""
        refuse_traces((options := (beta, recent), more))
        if beta is not None or recent is not None:
            options = self._placement.arguments(calls.draw_options(beta, recent))
        if self._ratio is None and deadline is None and not self._waiting.is_closed:
            return self._draw_now(call, recent, needed, *options, *more)
        with self._lock:
            result = self._patiently(
                lambda: self._draw_now(call, recent, needed, *options, *more), recent, needed, rows, deadline
            )
            if self._ratio is not None:
                self._ratio.drawn(rows)
            return result

    def _patiently(
        self, draw: Callable[[], Any], recent: int | None, needed: int, rows: int, deadline: float | None
    ) -> Any:
        """Draws once the ratio allows it. With a deadline, it tries again for as long as there is too little."""
        self._waiting.check_open()
        while True:
            if self._ratio is not None:
                self._ratio.wait_to_draw(rows, deadline)
            try:
                return draw()
            except NotEnoughData:
                envs = math.prod(self._buffer._env_shape)
                if needed >= self._buffer.capacity + envs or (recent is not None and needed > int(recent) * envs):
                    raise  # there will never be so many to choose from
                if self._ratio is not None:
                    self._ratio.starved()
                if deadline is None:
                    raise
                self._waiting.sleep(deadline, "enough to draw from")
                self._waiting.until(self._can_sample, deadline, "enough to draw from")

    def _draw_now(self, call: Call, recent: int | None, needed: int, *arguments: PyTree) -> Any:
        while True:
            with self._lock:
                in_place = self._allocated()
                self._key, result, spare = in_place.run(call, self._key, self._settings, *arguments)
                # JAX runs a program where its committed arguments are, so such a key would pull the store after it.
                if self._key.data.committed and not in_place.is_committed:
                    self._key = Key.of(self._key.typed())
                steps, supply = in_place.steps, in_place.supply
            # Reading `spare` waits for the device. So it is done outside the lock, and only if there may be too little.
            if needed <= 1 and supply.lasts(steps):
                return result
            if (spare := int(spare)) >= 0:
                supply.note(steps, spare)
                return result
            with self._lock:  # raises, unless another thread has added enough since
                choices.require_enough(self._allocated().state(), self._buffer.min_size, recent, needed)
