"""What the buffers of consecutive steps share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.core import BatchT
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.state import BufferState
from jaxreplay.settings import check_choice, check_size, compiled, env_shape
from jaxreplay.storage.ring import Place
from jaxreplay.storage.steps import Steps
from jaxreplay.transition import Transition
from jaxreplay.validation import (
    PyTree,
    Shape,
    as_array,
    spec_of,
    validate,
    validate_flags,
    validate_mask,
)


class StreamBuffer(Buffer[BatchT]):
    """A buffer that takes each environment's `Transition`s in order."""

    num_envs: int | None
    frame_stack: int
    compact: bool

    def history(self, state: BufferState) -> Batch:
        """Every held step, unfinished episodes included, with single frames and one-step rewards.

        The batch is `[rows]` or `[rows, num_envs]`, oldest first and valid rows first, and every valid
        row has weight 1. Its id, probability and priority are those of the item on offer that starts
        there; without one, the id matches no item and the other two are 0.
        """
        self._check(state)
        return self._history(state)

    def end_episodes(self, state: BufferState, mask: Any = None) -> BufferState:
        """Marks open episodes as truncated, after a reset by hand or a resume with fresh environments.

        Args:
            state: The buffer's state.
            mask: Which environments were reset; all by default.
        """
        self._check(state)
        return self._end_episodes(state, self._accept_ends(mask))

    def _accept_ends(self, mask: Any) -> Any:
        return validate_mask(mask, self._env_shape)

    @compiled
    def _history(self, state: BufferState) -> Batch:
        step = state.store.ring.first(self._rows)
        item = self._item_named_by(state, step)
        batch = self._describe(state, item)[0].replace(
            data=state.store.read(step, step, stacked=False),
            weights=step.valid.astype(jnp.float32),
            valid=step.valid,
        )
        by_env: Batch = self._by_env(self._annotate(batch))
        return by_env

    def _item_named_by(self, state: BufferState, step: Place) -> Place:
        item = state.items.latest_started(state.store.ring, step)
        return item.only(state.items.first_step(item).row == step.row)

    def _annotate(self, history: Batch) -> Batch:
        """Adds a buffer's own fields to a history of `[rows, E]`."""
        return history

    @compiled
    def _end_episodes(self, state: BufferState, mask: jax.Array) -> BufferState:
        ends = mask.reshape(1, self._envs)
        state = state.replace(store=state.store.end_episodes(ends[0]))
        no_priorities = jnp.full(ends.shape, jnp.nan, jnp.float32)
        return self._offer(state, state.store.ring, jnp.zeros_like(ends), ends, no_priorities)

    @property
    def _env_shape(self) -> Shape:
        return env_shape(self.num_envs)

    @property
    def _room_per_step(self) -> int:
        return 2 if self.compact else 1

    def _check_stream(self, length_name: str, length: int) -> None:
        """Checks the shared settings, and the one that bounds an item's steps."""
        self._drop_numpy_scalars()
        env_shape(self.num_envs)
        check_size("frame_stack", self.frame_stack)
        check_choice("compact", self.compact, (True, False))
        check_size(length_name, length)
        self._check_settings(spare_rows=(self.frame_stack - 1) * self._room_per_step)
        if self._rows < (needed := int(length) * self._room_per_step):
            raise ValueError(
                f"capacity: {self.capacity} steps leave {self._rows} for each of {self._envs} environments, but "
                f"{length_name}={length} needs {needed}{' with compact=True' * self.compact}. "
                f"Raise capacity to {needed * self._envs} or more."
            )
        self._check_min_size()

    def _empty_store(self, spec: Transition) -> Steps:
        return Steps.empty(self._envs, self._rows, self.frame_stack, self.compact, spec)

    def _spec(self, example: PyTree) -> Transition:
        _check_transition("example", example)
        spec: Transition = spec_of("example", example)
        for name in ("terminated", "truncated"):
            flag = getattr(spec, name)
            if (flag is not None or name == "terminated") and getattr(flag, "shape", None) != ():
                raise ValueError(
                    f"example.{name}: expected one flag of shape (), got {flag}. init takes one step "
                    "of one environment, without batch axes, and agents share their episode's flags."
                )
        if not isinstance(spec.reward, jax.ShapeDtypeStruct):
            raise TypeError(f"example.reward: expected one array, got {spec.reward}. Stack several on a last axis.")
        jax.eval_shape(lambda next_obs: validate("example.next_obs", next_obs, spec.obs), spec.next_obs)
        floating = jnp.issubdtype(spec.reward.dtype, jnp.floating)
        return spec if floating else spec.replace(reward=jax.ShapeDtypeStruct(spec.reward.shape, jnp.float32))

    def _accept_data(self, spec: Transition, data: PyTree, many: bool) -> tuple[Transition, Shape]:
        _check_transition("data", data)
        leading = as_array("data.terminated", data.terminated).shape
        if leading[many:] != self._env_shape or len(leading) < many:
            expected = ", ".join(["T"] * many + [str(n) for n in self._env_shape])
            raise ValueError(
                f"data.terminated: expected shape [{expected}] for num_envs={self.num_envs}, got shape {leading}. "
                "add takes one step of each environment, and extend many along a leading time axis."
            )
        never = np.zeros(leading, bool)
        fields = {
            name: validate(f"data.{name}", getattr(data, name), getattr(spec, name), leading)
            for name in ("obs", "action", "next_obs", "extras")
        }
        return Transition(
            reward=validate("data.reward", as_array("data.reward", data.reward), spec.reward, leading),
            terminated=validate_flags("data.terminated", data.terminated, leading),
            truncated=validate_flags("data.truncated", never if data.truncated is None else data.truncated, leading),
            **fields,
        ), leading

    def _store(self, state: BufferState, data: Transition, mask: jax.Array) -> tuple[BufferState, jax.Array]:
        store = state.store.write(data, mask, split=jnp.zeros_like(mask))
        return state.replace(store=store), episode_ends(data, mask)


def episode_ends(data: Transition, mask: jax.Array) -> jax.Array:
    ends: jax.Array = mask & (data.terminated | data.truncated)
    return ends


def _check_transition(name: str, value: Any) -> None:
    if not isinstance(value, Transition):
        raise TypeError(
            f"{name}: expected a Transition, got {type(value).__name__}. Wrap the step in jaxreplay.Transition, "
            "or use an ItemBuffer for any other pytree."
        )
