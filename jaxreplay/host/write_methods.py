"""The methods of `Stateful` that change its state. The buffer checks each call, and nothing is donated until then."""

# Which methods the buffer has is known only at run time, so the signatures here give their results' types.
# mypy: no-warn-return-any

from typing import Generic

import jax
import numpy as np

from jaxreplay.base.settings import is_tracing
from jaxreplay.base.types import ArrayLike, PyTree
from jaxreplay.base.validation import as_array
from jaxreplay.buffers.any_buffer import example_in
from jaxreplay.buffers.item import ItemBuffer
from jaxreplay.buffers.ordered import OrderedBuffer
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.queue import Queue
from jaxreplay.buffers.ranked import RankedBuffer
from jaxreplay.buffers.rollout import RolloutBuffer
from jaxreplay.buffers.slot_buffer import SlotBuffer
from jaxreplay.host import calls
from jaxreplay.host.core import BatchT, Core, in_turn
from jaxreplay.host.in_place_state import InPlaceState, Supply
from jaxreplay.host.waiting import deadline_of
from jaxreplay.storage.store import Noted
from jaxreplay.writing import appends, one_env, replacements, rollouts
from jaxreplay.writing.write import Append, NoRoom, Write

_ABSTRACT = jax.ShapeDtypeStruct((), bool)  # in place of a state, it leaves only the arguments to be checked


class WriteMethods(Core, Generic[BatchT]):
    @in_turn
    def init(self, example: PyTree) -> None:
        """Allocates an empty state in place of any other. `example` is one step without batch axes."""
        self._go_on_with(self._allocate(example), self._key.typed())

    def add(
        self,
        data: PyTree,
        *,
        mask: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
        done: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        env: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds one step of each environment, as [`Buffer.add`][jaxreplay.Buffer.add] does.

        If the buffer has `num_envs`, then every argument's leaves have a leading axis `[num_envs]`. `done` is for a
        `TrajectoryBuffer` and `scores` for a `RankedBuffer`. A `Reservoir` gets its key from this object.

        With `env`, the step is that environment's alone, and no argument has the axis `[num_envs]`. It does what a mask
        of the others would, and costs the same however many there are.

        With a `timeout` in seconds, which may be `math.inf`, it waits that long for room in a full `Queue` or
        `RolloutBuffer`, or for the draws that `samples_per_insert` asks for, and then raises `TimeoutError`.
        """
        deadline = None if timeout is None else deadline_of(timeout)
        with self._lock:
            data, in_place, ratio = self._noted(data, done, scores), self._in_place, self._ratio
            if (
                in_place is None
                or env is not None
                or self._waiting.is_closed
                or is_tracing()
                or (ratio is not None and not ratio.has_room_now(in_place.envs))
                or not in_place.stage_if_validated((data, mask, priorities))
            ):
                self._append(data, mask, priorities, many=False, env=env, deadline=deadline)
                return
            if ratio is not None:
                ratio.added(in_place.envs if mask is None else int(np.count_nonzero(np.asarray(mask))))
            self._waiting.wake()

    @in_turn
    def extend(
        self,
        data: PyTree,
        *,
        mask: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
        done: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        env: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds `T` steps of each environment, as [`Buffer.extend`][jaxreplay.Buffer.extend] does.

        It takes the arguments of `add`, with the leading axes `[T, num_envs]`, or `[T]` with `env` or without
        `num_envs`. A few compiled programs serve every `T` and `env`, but a `RankedBuffer` compiles one for each `T`.
        """
        if not isinstance(self._buffer, SlotBuffer):  # whose `add` takes many too
            self._needs(Buffer.extend)
        data = self._noted(data, done, scores)
        self._append(data, mask, priorities, many=True, env=env, deadline=deadline_of(timeout))

    @in_turn
    def add_at(self, data: PyTree, step: ArrayLike, env: ArrayLike | None = None) -> None:
        """Writes cells of a rollout, as [`RolloutBuffer.add_at`][jaxreplay.RolloutBuffer.add_at] does.

        `step` and `env` are ints or arrays `[*B]`. The leaves of `data` start with `[*B]`, or with `[*B, num_envs]` if
        the buffer has `num_envs` and `env` is None.
        """
        self._needs(RolloutBuffer.add_at)
        axes = as_array("step", step).ndim
        axes = axes + len(self._buffer._env_shape) if env is None else max(axes, as_array("env", env).ndim)
        in_place = self._in_place or self._allocate(example_in(data, axes))
        self._write(in_place, rollouts.add_at(in_place.state(), data, *self._placement.unchecked((step, env))))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Sets priorities, as [`Buffer.update_priorities`][jaxreplay.Buffer.update_priorities] does.

        `ids` and `priorities` have one shape, `[*B]`.
        """
        self._needs(Buffer.update_priorities)
        self._update(ids, priorities)

    def update_scores(self, ids: ArrayLike, scores: ArrayLike) -> None:
        """Sets scores, as [`RankedBuffer.update_scores`][jaxreplay.RankedBuffer.update_scores] does.

        `ids` and `scores` have one shape, `[*B]`.
        """
        self._needs(RankedBuffer.update_scores)
        self._update(ids, scores)

    @in_turn
    def overwrite(
        self,
        ids: ArrayLike,
        data: PyTree = None,
        *,
        offsets: range | ArrayLike | None = None,
        action: PyTree = None,
        reward: ArrayLike | None = None,
        extras: PyTree = None,
        mask: ArrayLike | None = None,
    ) -> None:
        """Replaces stored data at the `ids` `[*B]`, with new values whose leaves start with `[*B]`.

        An `ItemBuffer` takes `data`, as in [`ItemBuffer.overwrite`][jaxreplay.ItemBuffer.overwrite], and a
        `TrajectoryBuffer` also `offsets`. A buffer of `Transition`s takes the four arguments after `data`, as in
        [`TransitionBuffer.overwrite`][jaxreplay.TransitionBuffer.overwrite].
        """
        self._needs(ItemBuffer.overwrite)
        buffer, in_place = self._buffer, self._allocated()
        given = {"data": data, "offsets": offsets, "action": action, "reward": reward, "extras": extras}
        taken = {name: given.pop(name) for name in buffer._overwrite_takes}
        if any(value is not None for value in given.values()):
            raise TypeError(f"overwrite: beside ids and mask, {type(buffer).__name__} takes only {', '.join(taken)}.")
        self._write(in_place, buffer._prepare_overwrite(in_place.like, ids, mask, **taken))

    @in_turn
    def end_episodes(self, mask: ArrayLike | None = None) -> None:
        """Marks unfinished episodes as truncated, after you have reset environments in mid-episode.

        `mask` is `[num_envs]` or None for all, as in
        [`TransitionBuffer.end_episodes`][jaxreplay.TransitionBuffer.end_episodes].
        """
        self._needs(OrderedBuffer.end_episodes)
        write = appends.end_episodes(self._buffer._env_shape, mask)
        if self._in_place is not None:
            self._write(self._in_place, write)

    @in_turn
    def clear(self) -> None:
        """Empties the buffer, as [`Buffer.clear`][jaxreplay.Buffer.clear] does."""
        if self._in_place is not None:
            self._in_place.supply = Supply()
            self._write(self._in_place, self._buffer._prepare_clear())
            self._count_from(None)
            if self._buffer._note == "key":  # or a reservoir would keep the same positions again
                self._key = self._key.split()[0]

    @in_turn
    def take(self, n: int, *, partial: bool = False, timeout: float | None = None) -> BatchT:
        """Removes a queue's oldest `n` entries, as [`Queue.take`][jaxreplay.Queue.take] does.

        It returns only the batch, whose leaves start with the axis `[n]`. Before the first `add` or `init` it raises
        `NotEnoughData` even with `partial`, since it does not know the shapes of an entry.

        With a `timeout` in seconds, which may be `math.inf`, it waits that long for `n` entries, or with `partial` for
        one, and then raises `TimeoutError`.
        """
        self._needs(Queue.take)
        if (deadline := deadline_of(timeout)) is not None:
            self._buffer._check_take(_ABSTRACT, n, partial)
            self._waiting.until(lambda: self._held() >= (1 if partial else n), deadline, "entries")
        self._buffer._check_take(self._allocated().state(), n, partial)
        batch = self._allocated().run(calls.take(int(n), bool(partial)))
        self._waiting.wake()
        return self._placement.batch(batch)

    def _held(self) -> int:
        return 0 if self._in_place is None else int(self._in_place.run(calls.ask("size"), self._settings))

    def _noted(self, data: PyTree, done: ArrayLike | None, scores: ArrayLike | None) -> PyTree:
        """The data together with the one further argument that this buffer's `add` takes, if there is one."""
        if (wanted := self._buffer._note) is None and done is None and scores is None:
            return data
        given = {"done": done, "scores": scores}
        for name, value in given.items():
            if value is not None and name != wanted:
                raise TypeError(f"{name}: this {type(self._buffer).__name__} takes none.")
        if wanted == "scores" and scores is None:
            raise TypeError("scores: a RankedBuffer needs one for each entry.")
        return Noted(data, replacements.two_words(np.asarray(self._key.data)) if wanted == "key" else given[wanted])

    @in_turn
    def _append(
        self,
        data: PyTree,
        mask: ArrayLike | None,
        priorities: ArrayLike | None,
        *,
        many: bool,
        env: int | None = None,
        deadline: float | None = None,
    ) -> None:
        """A first call allocates the state, which is kept only if the call succeeds."""
        self._waiting.check_open()
        env = None if env is None else one_env.check_env(env, self._buffer._env_shape)
        given, ratio = (data, mask, priorities), self._ratio
        routed, on_host = self._routers[many].route(given)
        while True:
            try:
                in_place, write = self._prepared(*routed, many, env)
                break
            except NoRoom:
                if deadline is None:
                    raise
                self._waiting.sleep(deadline, "room")
        if ratio is not None:
            steps = int(np.count_nonzero(np.asarray(write.arguments[1])))  # the mask, in any buffer that samples
            if ratio.wait_to_add(steps, self._can_sample, deadline):  # the state may be another by now
                in_place, write = self._prepared(*routed, many, env)
        if on_host and isinstance(write, Append):
            in_place.stage(write, None if many or env is not None or self._buffer._add_reads_state else given, env)
            self._in_place = in_place
            self._waiting.wake()
        else:
            self._write(in_place, write)
        if ratio is not None:
            ratio.added(steps)

    def _prepared(
        self, data: PyTree, mask: ArrayLike | None, priorities: ArrayLike | None, many: bool, env: int | None
    ) -> tuple[InPlaceState, Write]:
        """The state or a new one, and the checked write to it."""
        buffer, mask = self._buffer, self._placement.unchecked(mask)
        in_place = self._in_place or self._allocate(
            (buffer if env is None else one_env.without_envs(buffer))._example_in(data, many=many)
        )
        state = in_place.state() if buffer._add_reads_state else in_place.like
        if env is None:
            return in_place, buffer._prepare_add(state, data, mask, priorities, many=many)
        if isinstance(buffer, RolloutBuffer):
            buffer._refuse_priorities(priorities)
            return in_place, rollouts.add_to_one(state, data, mask, env)
        return in_place, one_env.add(
            state, env, lambda one: buffer._prepare_add(one, data, mask, priorities, many=many)
        )
