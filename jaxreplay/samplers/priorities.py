"""The state of `Prioritized`, indexed by the slots of the ring of items.

- A slot has mass only while its item is on offer.
- `values` keeps what was given, so a priority reads back exactly; it is stale where none is on offer.
- Each write sets `values`, then the leaves from those, and then their ancestors.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import static
from jaxreplay.base.numerics import running_count, running_max_from
from jaxreplay.base.ordering import read_first
from jaxreplay.base.scatters import or_dropped, scatter
from jaxreplay.base.settings import Scalar
from jaxreplay.base.types import AxisName, PyTree, Shape
from jaxreplay.items.offers import Change
from jaxreplay.samplers.base import Chances, SamplerState
from jaxreplay.samplers.strata import stratify
from jaxreplay.samplers.tree import FAN_OUT, Tree, maximum, mean
from jaxreplay.storage.ring import Place, Ring

_FLOAT = np.finfo(np.float32)
_ABSENT = -1.0  # no priority. Unlike NaN, it does not set off JAX's debugging tools
_SCALARS = "max_priority", "alpha", "epsilon"

Run = tuple[jax.Array, int]  # consecutive rows: the first one in each environment, and how many there are at most


class Priorities(SamplerState):
    values: jax.Array  # [slots], each item's absolute priority
    masses: Tree
    maxima: Tree | None  # of `values`, for max_over="buffer"
    # [P, E]: the priorities that the caller gave for the latest P items to start, the newest last. They wait here until
    # their items are offered. If no item can be pending it is None, since Orbax refuses an empty array.
    waiting: jax.Array | None
    max_priority: jax.Array  # []
    alpha: jax.Array  # []
    epsilon: jax.Array  # []
    shards: AxisName = static(default=None)  # the mapped axes of a `Sharded`, whose states share one `max_priority`

    @classmethod
    def empty(cls, ring: Ring, most_pending: int, alpha: Scalar, epsilon: Scalar, *, with_maxima: bool) -> Self:
        return cls(
            values=jnp.zeros(ring.slots, jnp.float32),
            masses=Tree.empty(ring.slots, 0.0, mean),
            maxima=Tree.empty(ring.slots, _ABSENT, maximum) if with_maxima else None,
            waiting=jnp.full((most_pending, ring.num_envs), _ABSENT, jnp.float32) if most_pending else None,
            max_priority=jnp.ones((), jnp.float32),
            alpha=jnp.array(alpha, jnp.float32),
            epsilon=jnp.array(epsilon, jnp.float32),
        )

    def draw(self, ring: Ring, key: jax.Array, shape: Shape, replace: bool) -> Place:
        return ring.at_slot(self.masses.descend(*stratify(key, shape, self.masses.depth)))

    def chances(self, ring: Ring, place: Place) -> Chances:
        def read(row: jax.Array) -> tuple[jax.Array, jax.Array]:
            slot = ring.slot(place._replace(row=row))
            return self.masses.leaves(slot), self.values[slot]

        leaf, row = read_first(read, place.row, (self, place))
        mass, priority = leaf
        # The root is a mean over FAN_OUT^depth leaves. Their sum might overflow, so it is never formed.
        leaves, root = float(FAN_OUT**self.masses.depth), self.masses.root
        root = jnp.where(root > 0, root, 1)
        log_total = jnp.log(root) + float(np.log(leaves))
        return Chances(place._replace(row=row), mass / root / leaves, jnp.log(mass) - log_total, priority, log_total)

    def drawable(self, ring: Ring) -> jax.Array:
        return jnp.where(self.masses.root > 0, ring.size, 0)

    def default_priority(self) -> jax.Array:
        return self.max_priority

    @property
    def follows_in_bulk(self) -> bool:
        # The largest priority on offer depends on the evictions of each step before.
        return self.maxima is None

    def follow(self, change: Change, priorities: jax.Array | None) -> Self:
        ring, offered, withdrawn = change.before, change.offered, change.withdrawn
        given = jnp.full(change.started.shape, _ABSENT, jnp.float32) if priorities is None else _given(priorities)
        priority, largest = self._first_priorities(change, given, priorities is not None)
        changed, held, runs = offered, offered.valid, [(ring.head, len(offered.row))]
        if withdrawn is not None:
            changed = Place.joined(offered, withdrawn)
            held = change.after.contains(changed)  # an offered item may take a withdrawn one's slot
            runs.append((ring.oldest, len(withdrawn.row)))
        waiting = _enqueue(self.waiting, given, change.started)
        values = scatter(self.values, self._index(ring, offered), priority, unique=True)
        state = self.replace(values=values, waiting=waiting)
        return state._into_trees(ring.slot(changed), changed.valid, held, _cover(ring, runs), largest)

    def update(self, ring: Ring, place: Place, priorities: jax.Array) -> Self:
        priority = _given(priorities)
        place = place.only(priority >= 0)
        # A GPU sets duplicate indices in no fixed order, but their maximum is the same in any.
        index, slot = self._index(ring, place), ring.slot(place)
        values = scatter(scatter(self.values, index, 0.0), index, priority, how="max")
        largest = jnp.maximum(self.max_priority, jnp.max(jnp.where(place.valid, priority, 0)))
        return self.replace(values=values)._into_trees(slot, place.valid, True, [slot], largest)

    def clear(self) -> Self:
        return self.replace(
            masses=self.masses.cleared(),
            maxima=self.maxima and self.maxima.cleared(),
            max_priority=jnp.ones_like(self.max_priority),
        )

    def records(self, ring: Ring) -> dict[str, PyTree]:
        """The masses are saved too. Another platform might round them differently, which would change the draws."""
        slot = ring.slot(ring.in_order(0, ring.rows))
        by_item = {"priorities": self.values[slot], "masses": self.masses.leaves(slot)}
        return by_item | {"pending_priorities": self.waiting} | {name: getattr(self, name) for name in _SCALARS}

    def with_records(self, ring: Ring, records: dict[str, PyTree]) -> Self:
        def by_slot(in_order: jax.Array) -> jax.Array:
            slot = ring.slot(ring.in_order(0, ring.rows))
            return scatter(jnp.zeros(ring.slots, jnp.float32), slot, in_order, unique=True)

        pending = records["pending_priorities"]
        offered = jnp.arange(ring.rows, dtype=jnp.int32)[:, None] >= ring.rows - ring.count[None]
        return self.replace(
            values=by_slot(records["priorities"]),
            masses=self.masses.grown_from(by_slot(records["masses"])),
            maxima=self.maxima and self.maxima.grown_from(by_slot(jnp.where(offered, records["priorities"], _ABSENT))),
            waiting=None if pending is None else jnp.where(jnp.isfinite(pending), pending, _ABSENT),  # format 1 has NaN
            **{name: records[name] for name in _SCALARS},
        )

    def _first_priorities(self, change: Change, priorities: jax.Array, any_given: bool) -> tuple[jax.Array, jax.Array]:
        """Each candidate's priority if it is offered now, and the largest ever accepted after that.

        One with none given gets the largest that was accepted before the step that completes it.
        """
        given = priorities if self.waiting is None else jnp.concatenate([self.waiting, priorities])
        given = given[: len(change.offered.row)]
        accepted = jnp.where(change.offered.valid & (given >= 0), given, 0)
        default = self.max_priority
        if change.time is not None and (any_given or self.waiting is not None):
            largest_at_time = scatter(jnp.zeros_like(priorities[:, 0]), change.time, accepted, how="max")
            default = running_max_from(self.max_priority, self._of_all(largest_at_time))[change.time]
        return jnp.where(given >= 0, given, default), jnp.maximum(self.max_priority, jnp.max(accepted))

    def _of_all(self, largest: jax.Array) -> jax.Array:
        return largest if self.shards is None else jax.lax.pmax(jax.lax.stop_gradient(largest), self.shards)

    def _mass(self, priority: jax.Array) -> jax.Array:
        mass = jnp.minimum(priority + self.epsilon, _FLOAT.max) ** self.alpha
        # A smaller mass could round to zero in the means above it, and the item could then never be drawn.
        least = float(_FLOAT.tiny) * 4 * FAN_OUT**self.masses.depth
        return jnp.where((priority + self.epsilon > 0) | (mass > 0), jnp.clip(mass, least, _FLOAT.max), 0)

    def _index(self, ring: Ring, place: Place) -> jax.Array:
        """Each place's index in `values`. One that is not valid gets an index past the end, which a scatter drops."""
        repaired = self.masses.repaired & (self.maxima is None or self.maxima.repaired)
        return or_dropped(ring.slot(place), place.valid & repaired, ring.slots)

    def _into_trees(
        self, slot: jax.Array, valid: jax.Array, held: jax.Array | bool, cover: list[jax.Array], largest_ever: jax.Array
    ) -> Self:
        """Brings the valid slots' leaves up to date with `values`, or empties those not `held`, and repairs `cover`."""
        priority = self.values.at[slot.astype(jnp.uint32)].get(mode="promise_in_bounds")
        masses = self.masses.assign(slot, valid, jnp.where(held, self._mass(priority), 0), cover)
        if self.maxima is None:
            return self.replace(masses=masses, max_priority=self._of_all(largest_ever))
        maxima = self.maxima.assign(slot, valid, jnp.where(held, priority, _ABSENT), cover)
        largest = self._of_all(maxima.root)
        return self.replace(masses=masses, maxima=maxima, max_priority=jnp.where(largest == _ABSENT, 1, largest))


def _given(priorities: jax.Array) -> jax.Array:
    """The caller's priorities without their signs, and absent where they are not finite."""
    return jnp.where(jnp.isfinite(priorities), jnp.abs(priorities), _ABSENT)


def _enqueue(waiting: jax.Array | None, priorities: jax.Array, started: jax.Array) -> jax.Array | None:
    """`waiting` after the items that `[T, E]` steps started have joined it at the end."""
    if waiting is None:
        return None
    if len(started) == 1:
        return jnp.where(started, jnp.concatenate([waiting[1:], priorities]), waiting)
    is_item = jnp.concatenate([jnp.ones_like(waiting, bool), started])
    newer_items = running_count(is_item)[-1:] - running_count(is_item)
    row = or_dropped(len(waiting) - 1 - newer_items, is_item & (newer_items < len(waiting)), len(waiting))
    env = jnp.indices(row.shape, row.dtype)[1]
    return scatter(waiting, (row, env), jnp.concatenate([waiting, priorities]), unique=True)


def _cover(ring: Ring, runs: list[Run]) -> list[jax.Array]:
    """The `cover` for `Tree.assign` after these runs have changed.

    For each level it has at least one slot under every node that a run touches. Higher levels need fewer slots, until
    one node is as wide as the longest run.
    """
    runs = [(start, min(length, ring.rows)) for start, length in runs]
    longest, spans = max(length for _, length in runs), [FAN_OUT]
    while spans[-1] < longest:
        spans.append(FAN_OUT * spans[-1])
    return [ring.envs[None] * ring.rows + _one_row_a_node(ring, runs, span) for span in spans]


def _one_row_a_node(ring: Ring, runs: list[Run], span: int) -> jax.Array:
    """`[n, E]`: rows of the runs, among which is one under each node of `span` slots that they touch.

    Of a short run it takes every row. Of a long one it takes every `span`-th row and the last. It adds the ring's first
    and last rows, since a run that wraps may touch the nodes there between two of those.
    """
    rows = []
    for start, length in runs:
        offsets = np.arange(length) if length <= 4 else np.union1d(np.arange(0, length, span), [length - 1])
        rows.append(ring.shift(start[None], jnp.asarray(offsets, jnp.int32)[:, None]))
    if any(length > 4 for _, length in runs):
        rows += [jnp.full_like(rows[0][:1], end) for end in (0, ring.rows - 1)]
    return jnp.concatenate(rows)
