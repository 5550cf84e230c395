"""Items in proportion to their priorities."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.loops import read_first
from jaxreplay.node import Node
from jaxreplay.numerics import running_count, running_max_from
from jaxreplay.samplers.base import Chances, Sampler
from jaxreplay.samplers.integers import word
from jaxreplay.samplers.tree import Tree, maximum, mean
from jaxreplay.settings import Scalar, check_choice, check_number, is_concrete
from jaxreplay.storage.items import Change
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.validation import Shape

_FLOAT = np.finfo(np.float32)
_ABSENT = -1.0  # in the tree of maxima, a slot with no item on offer


class Priorities(Node):
    values: jax.Array  # [slots], each item's absolute priority
    masses: Tree  # 0 where no item is on offer
    maxima: Tree | None  # of `values`, for max_over="buffer"
    waiting: jax.Array  # [P, E], given for items that are still pending; NaN if none was
    max_priority: jax.Array  # []
    alpha: jax.Array  # []
    epsilon: jax.Array  # []

    def mass(self, priority: jax.Array) -> jax.Array:
        mass = jnp.minimum(priority + self.epsilon, _FLOAT.max) ** self.alpha
        # Any less could vanish from the means above it, and the item could never be drawn.
        least = float(_FLOAT.tiny) * 4.0 ** (self.masses.depth + 1)
        return jnp.where((priority + self.epsilon > 0) | (mass > 0), jnp.clip(mass, least, _FLOAT.max), 0)

    def assign(self, slot: jax.Array, valid: jax.Array, priority: jax.Array | None) -> "Priorities":
        """Sets the leaves of items in the trees, or with None withdraws them. `repair` must follow."""
        mass, value = (0.0, _ABSENT) if priority is None else (self.mass(priority), priority)
        maxima = self.maxima and self.maxima.assign(slot, valid, value)
        return self.replace(masses=self.masses.assign(slot, valid, mass), maxima=maxima)

    def repair(self, slots: list[jax.Array], largest_ever: jax.Array) -> "Priorities":
        maxima = self.maxima and self.maxima.repair(slots)
        largest = largest_ever if maxima is None else jnp.where(maxima.root == _ABSENT, 1, maxima.root)
        return self.replace(masses=self.masses.repair(slots), maxima=maxima, max_priority=largest)


@dataclasses.dataclass(frozen=True)
class Prioritized(Sampler, leaves=("alpha", "beta", "epsilon")):
    """Prioritized replay (Schaul et al., 2016): an item's mass is `(|priority| + epsilon) ** alpha`.

    Each batch is stratified, drawn with replacement and shuffled. Its weights are
    `probability ** -beta` over the largest in the batch. Pass TD errors as they are.

    Attributes:
        alpha: How much priorities count; 0 is uniform. `init` copies it into the state.
        beta: How much the weights correct for that; 1 is wholly. `sample` can override it.
        epsilon: Keeps items of priority 0 in the draw. `init` copies it into the state.
        max_over: What an item without a given priority gets. "history": the largest of 1 and every
            priority accepted so far. "buffer": the largest among the items on offer, or 1 with none.
            That takes a second tree, and makes `extend` a loop of adds.

    Examples:
        >>> import jaxreplay as jxr
        >>> buffer = jxr.ItemBuffer(2, sampler=Prioritized(alpha=1.0, epsilon=0.0))
        >>> state = buffer.extend(buffer.init(0), jnp.array([7, 8]), priorities=[1.0, -3.0])
        >>> sorted(buffer.sample(state, jax.random.key(0), 4).data.tolist())
        [7, 8, 8, 8]
    """

    alpha: Scalar = 0.6
    beta: Scalar = 0.4
    epsilon: Scalar = 1e-6
    max_over: Literal["history", "buffer"] = "history"

    def __post_init__(self) -> None:
        for name in self._leaves:
            check_number(name, getattr(self, name), 0, ends="[)")
        check_choice("max_over", self.max_over, ("history", "buffer"))

    def _init(self, ring: Ring, most_pending: int) -> Priorities:
        return Priorities(
            values=jnp.zeros(ring.slots, jnp.float32),
            masses=Tree.empty(ring.slots, 0.0, mean),
            maxima=Tree.empty(ring.slots, _ABSENT, maximum) if self.max_over == "buffer" else None,
            waiting=jnp.full((most_pending, *ring.head.shape), jnp.nan, jnp.float32),
            max_priority=jnp.ones((), jnp.float32),
            alpha=jnp.array(self.alpha, jnp.float32),
            epsilon=jnp.array(self.epsilon, jnp.float32),
        )

    def _check_state(self, state: Priorities) -> None:
        for name in ("alpha", "epsilon"):
            ours, theirs = getattr(self, name), getattr(state, name)
            if is_concrete(ours, theirs) and np.float32(ours) != np.asarray(theirs):
                raise ValueError(
                    f"{name}: the state's masses were made with {theirs:g}, but this sampler has {ours}. "
                    f"Use the state with its own {name}, or init a new one."
                )

    def _check_options(self, replace: bool, recent: Any) -> None:
        if not replace or recent is not None:
            option = "recent" if replace else "replace=False"
            raise ValueError(f"{option} needs sampler=Uniform(): Prioritized draws all items, with replacement.")

    def _follows_in_bulk(self) -> bool:
        # The largest priority on offer depends on the evictions of each step before.
        return self.max_over == "history"

    def _follow(self, state: Priorities, change: Change, priorities: jax.Array) -> Priorities:
        ring, offered, withdrawn = change.before, change.offered, change.withdrawn
        given = jnp.concatenate([state.waiting, jnp.abs(priorities)])[: len(offered.row)]
        accepted = jnp.where(offered.valid & jnp.isfinite(given), given, 0)
        if change.time is None:
            default = state.max_priority
        else:
            by_time = jnp.zeros_like(priorities[:, 0]).at[change.time].max(accepted)
            default = running_max_from(state.max_priority, by_time)[change.time]
        priority = jnp.where(jnp.isfinite(given), given, default)
        largest = jnp.maximum(state.max_priority, jnp.max(accepted))

        runs = [(ring.head, len(offered.row))]
        if withdrawn is not None:
            state = state.assign(ring.slot(withdrawn), withdrawn.valid, None)
            runs.append((ring.oldest, len(withdrawn.row)))
        state = state.replace(
            values=state.values.at[ring.index(offered)].set(priority, mode="drop"),
            waiting=_enqueue(state.waiting, jnp.abs(priorities), change.started),
        )
        return state.assign(ring.slot(offered), offered.valid, priority).repair(_cover(ring, runs), largest)

    def _update(self, state: Priorities, ring: Ring, place: Place, priorities: jax.Array) -> Priorities:
        priority, slot = jnp.abs(priorities), ring.slot(place)
        accepted = place.valid & jnp.isfinite(priority)
        # A GPU sets duplicate indices in no fixed order, but their maximum is the same in any.
        index = jnp.where(accepted, slot, ring.slots).astype(jnp.uint32)
        values = state.values.at[index].set(0, mode="drop").at[index].max(priority, mode="drop")
        winner, slot = read_first(lambda slot: values[slot], slot, values)
        largest = jnp.maximum(state.max_priority, jnp.max(jnp.where(accepted, priority, 0)))
        return state.replace(values=values).assign(slot, accepted, winner).repair([slot], largest)

    def _draw(self, state: Priorities, ring: Ring, key: jax.Array, shape: Shape, replace: bool) -> Place:
        size, depth = shape[-1], state.masses.depth
        seed, stride = jnp.unstack(jax.random.bits(key, (2, *shape), jnp.uint32))
        # A fixed shuffle between two random rotations gives each row any stratum alike, without a sort.
        shuffle = jnp.asarray(np.random.default_rng(size).permutation(size), jnp.uint32)
        before, after = (word(seed[..., :1], stride[..., :1], n) % size for n in (depth, depth + 1))
        row = jax.lax.broadcasted_iota(jnp.uint32, shape, len(shape) - 1)
        stratum = ((shuffle[(row + before) % size] + after) % size).astype(jnp.float32)
        levels = jax.lax.broadcasted_iota(jnp.uint32, (depth, *shape), 0)
        draws = (word(seed[None], stride[None], levels) >> 8).astype(jnp.float32) * 2.0**-24
        return ring.at_slot(state.masses.descend(stratum / size, (stratum + 1) / size, draws))

    def _chances(self, state: Priorities, ring: Ring, place: Place) -> Chances:
        def read(row: jax.Array) -> tuple[jax.Array, jax.Array]:
            slot = ring.slot(place._replace(row=row))
            return state.masses.leaves(slot), state.values[slot]

        (mass, priority), row = read_first(read, place.row, (state, place))
        scale, root = 4.0**state.masses.depth, jnp.where(state.masses.root > 0, state.masses.root, 1)
        log_probability = jnp.log(mass) - (jnp.log(root) + float(np.log(scale)))
        return Chances(place._replace(row=row), mass / root / scale, log_probability, priority)

    def _drawable(self, state: Priorities, ring: Ring) -> jax.Array:
        return jnp.where(state.masses.root > 0, ring.size, 0)

    def _max_priority(self, state: Priorities) -> jax.Array:
        return state.max_priority

    def _beta(self, override: Scalar | None) -> Scalar:
        return self.beta if override is None else override

    def _clear(self, state: Priorities) -> Priorities:
        return state.replace(
            masses=state.masses.cleared(),
            maxima=state.maxima and state.maxima.cleared(),
            max_priority=jnp.ones_like(state.max_priority),
        )


def _enqueue(waiting: jax.Array, priorities: jax.Array, started: jax.Array) -> jax.Array:
    """The priorities of each environment's newest P items, after those that `[T, E]` steps started."""
    if not len(waiting):
        return waiting
    if len(started) == 1:
        return jnp.where(started, jnp.concatenate([waiting[1:], priorities]), waiting)
    order = running_count(jnp.concatenate([jnp.ones_like(waiting, bool), started]))
    later = order[-1:] - order
    taken = (later < len(waiting)) & jnp.concatenate([jnp.ones_like(waiting, bool), started])
    row, env = jnp.where(taken, len(waiting) - 1 - later, len(waiting)), jnp.indices(later.shape)[1]
    return waiting.at[row, env].set(jnp.concatenate([waiting, priorities]), mode="drop")


def _cover(ring: Ring, runs: list[tuple[jax.Array, int]]) -> list[jax.Array]:
    """For `Tree.repair`, slots under every ancestor of some runs of rows, each a start `[E]` and a length.

    A node on level n spans 4^n slots, so it is enough to name every 4^n-th row of a run, its last, and
    the two rows at which it may wrap.
    """

    def every(gap: int) -> jax.Array:
        rows, wraps = [], False
        for start, length in runs:
            length = min(length, ring.rows)
            offsets = np.arange(length) if length <= 4 else np.union1d(np.arange(0, length, gap), [length - 1])
            rows.append(ring.shift(start[None], jnp.asarray(offsets, jnp.int32)[:, None]))
            wraps |= length > 4
        if wraps:
            rows += [jnp.full_like(rows[0][:1], row) for row in (0, ring.rows - 1)]
        return ring.envs[None] * ring.rows + jnp.concatenate(rows)

    longest = min(max(length for _, length in runs), ring.rows)
    return [every(4**level) for level in range(1, max(((longest - 1).bit_length() + 1) // 2, 1) + 1)]
