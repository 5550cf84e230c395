"""The store of the buffers of `Transition`s."""

import operator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.settings import is_concrete, is_tracing
from jaxreplay.base.step import Transition, validate_steps
from jaxreplay.base.types import ArrayLike, PyTree, Shape
from jaxreplay.base.validation import validate_mask
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.observations import Frames, Pairs
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.table import OrderedTable, Table
from jaxreplay.storage.timeline import Timeline

_FIELDS = "action", "reward", "extras"


class Steps(Timeline):
    """Each environment's `Transition`s. Their flags are in the marks."""

    observations: Pairs | Frames
    action: Table
    reward: Table
    extras: Table

    @classmethod
    def empty(cls, ring: Ring, spec: Transition, layout: Layout, *, compact: bool, limit: int | None) -> Self:
        observations = (Frames if compact else Pairs).empty(ring, spec.obs, layout)
        fields = {name: Table.empty(ring, getattr(spec, name), layout) for name in _FIELDS}
        return cls.around(ring, layout, limit, observations=observations, **fields)

    @property
    def room_per_step(self) -> int:
        return self.observations.room_per_step

    def spec(self) -> Transition:
        obs, flag = self.observations.obs.spec(), jax.ShapeDtypeStruct((), bool)
        fields = {name: getattr(self, name).spec() for name in _FIELDS}
        return Transition(obs=obs, next_obs=obs, terminated=flag, truncated=flag, **fields)

    def validate(self, data: PyTree, mask: ArrayLike | None, envs: Shape, many: bool) -> tuple[Transition, jax.Array]:
        data, leading = validate_steps(data, self.spec(), envs, many)
        stepped = validate_mask(mask, leading)
        if self.limit is not None:
            _refuse_splits(self.position, self.limit, data, stepped)
        return data, stepped

    def write(self, data: Transition, mask: jax.Array) -> tuple[Self, jax.Array]:
        steps, place, ends = self.marked(data.terminated, data.truncated, mask)
        observations, ring = self.observations.write(steps.ring, place, data.obs, data.next_obs)
        fields = {name: getattr(data, name) for name in _FIELDS}
        return steps.replace(ring=ring, observations=observations).overwrite(place, fields), ends

    def overwrite(self, place: Place, values: dict[str, PyTree]) -> Self:
        """`values` has any of the actions, rewards and extras, by their names in a `Transition`."""
        return self.replace(**{name: getattr(self, name).write(place, value) for name, value in values.items()})

    def read(self, place: Place) -> Transition:
        obs, next_obs, mark = (
            self.observations.read_obs(place),
            self.observations.read_next_obs(place),
            self.mark(place),
        )
        fields = {name: getattr(self, name).read(place) for name in _FIELDS}
        return Transition(obs=obs, next_obs=next_obs, terminated=mark.terminated, truncated=mark.truncated, **fields)

    def row_of(self, step: Transition, terminated: PyTree, truncated: PyTree) -> Transition:
        return step.replace(terminated=terminated, truncated=truncated)

    def without_data(self) -> Self:
        return self.replace(observations=None, **dict.fromkeys(_FIELDS))

    def resumed(self, earlier: Transition, position: jax.Array) -> Self:
        """It stores the earlier frames, since the stacks of the next steps reach back to them."""
        obs, next_obs = (jax.tree.map(operator.itemgetter(part), earlier.obs) for part in (slice(-1), slice(1, None)))
        ring, place = self.ring.append(jnp.ones((max(self.ring.lookback, 1), self.ring.num_envs), bool))
        observations, ring = self.observations.write(ring, place, obs, next_obs)
        # A compact store keeps the last frame, which is the next step's `obs`, so that it is not stored twice.
        return self.replace(ring=ring.keeping(0), observations=observations.clear(but=1), position=position)

    def is_full(self) -> jax.Array:
        return jnp.all(self.observations.is_full(self.ring))

    def clear(self) -> Self:
        return super().clear().replace(observations=self.observations.clear())

    def records(self) -> dict[str, PyTree]:
        return super().records() | self.observations.records(self.ring)

    def with_records(self, records: dict[str, PyTree]) -> Self:
        steps = super().with_records(records)
        return steps.replace(observations=self.observations.with_records(steps.ring, records))

    def data(self) -> dict[str, OrderedTable]:
        fields = {f"data.{name}": OrderedTable(getattr(self, name), self.ring) for name in _FIELDS}
        return self.observations.data(self.ring) | fields

    def with_data(self, tables: dict[str, Table]) -> Self:
        fields = {name: tables[f"data.{name}"] for name in _FIELDS}
        return self.replace(observations=self.observations.with_data(tables), **fields)


def _refuse_splits(position: jax.Array, limit: int, data: Transition, mask: jax.Array) -> None:
    """Refuses concrete steps that make an episode too long. It uses NumPy, so a new length compiles nothing."""
    inputs = position, mask, data.terminated, data.truncated
    if not mask.size or not is_concrete(inputs) or is_tracing():
        return
    start, stepped, terminated, truncated = (np.asarray(part).reshape(-1, len(position)) for part in inputs)
    taken = start + np.cumsum(stepped, 0)
    at_end = np.maximum.accumulate(np.where(stepped & (terminated | truncated), taken, 0))
    taken[1:] -= at_end[:-1]
    if (stepped & (taken > limit)).any():
        raise ValueError(
            f"max_length: an episode has more than {limit} steps. Raise max_length, set "
            "truncated at the time limit, or call end_episodes after a reset."
        )
