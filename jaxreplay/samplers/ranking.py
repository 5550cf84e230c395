"""The scores and ages of a `RankedBuffer`: whom they draw, and who gives way."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxreplay.base.long_counts import LongCount
from jaxreplay.base.loops import varying_like
from jaxreplay.base.node import Node
from jaxreplay.base.numerics import count_true, running_count
from jaxreplay.base.scatters import or_dropped, scatter
from jaxreplay.base.settings import Scalar
from jaxreplay.base.types import PyTree, Shape
from jaxreplay.samplers.strata import stratify
from jaxreplay.samplers.tree import Tree, mean


class Odds(NamedTuple):
    """The settings of a `RankedBuffer` that give the chances, as float32."""

    temperature: jax.Array
    staleness: jax.Array

    @classmethod
    def of(cls, temperature: Scalar, staleness: Scalar) -> "Odds":
        return cls(jnp.maximum(jnp.asarray(temperature, jnp.float32), 1e-30), jnp.asarray(staleness, jnp.float32))

    def by_rank(self, held: jax.Array) -> jax.Array:
        """`[capacity]`: the part of each chance that comes from the rank."""
        rank = jnp.arange(1, len(held) + 1, dtype=jnp.float32)
        masses = jnp.where(held, jnp.exp(-jnp.log(rank) / self.temperature), 0)
        return (1 - self.staleness) / jnp.maximum(masses.sum(), 1) * masses

    def by_age(self, held: jax.Array, ages: jax.Array) -> jax.Array:
        """The part that comes from the age."""
        ages = jnp.where(held, ages, 0)
        ages = jnp.where(jnp.any(ages > 0), ages, held.astype(jnp.float32))
        return self.staleness / jnp.maximum(ages.sum(), 1) * ages


class Ranking(Node):
    """Each array is `[capacity]`, with the highest score first, and of equal scores the lower slot.

    The free slots come last, each at the position of its own number. Keeping this order spares a draw and a replacement
    the sort.
    """

    slots: jax.Array
    scores: jax.Array
    stamps: LongCount  # the clock when each was stored or last rescored

    @classmethod
    def empty(cls, capacity: int) -> Self:
        scores = jnp.zeros(capacity, jnp.float32)
        return cls(jnp.arange(capacity, dtype=jnp.int32), scores, LongCount.zeros((capacity,)))

    def chances(self, odds: Odds, count: jax.Array, clock: LongCount) -> jax.Array:
        held = self._positions < count
        return odds.by_rank(held) + odds.by_age(held, clock.since(self.stamps))

    def draw(self, chances: jax.Array, key: jax.Array, shape: Shape) -> jax.Array:
        """Positions in proportion to their chances. A running sum in float32 would lose the small ones."""
        tree = Tree.empty(len(chances), 0.0, mean).grown_from(chances)
        return tree.descend(*stratify(key, shape, tree.depth))

    def position_of(self, slot: jax.Array) -> jax.Array:
        return scatter(jnp.zeros_like(self.slots), self.slots, self._positions, unique=True)[slot]

    def rescored(
        self, position: jax.Array, valid: jax.Array, scores: jax.Array, stamps: LongCount, count: jax.Array
    ) -> Self:
        """With new scores and stamps at the valid positions, which must be distinct. Then `count` slots are held."""

        def rescore(ranking: Self) -> Self:
            index = or_dropped(position, valid, len(self.slots))
            old, new = (ranking.scores, ranking.stamps), (scores, stamps)
            changed = jax.tree.map(lambda array, values: scatter(array, index, values, unique=True), old, new)
            key = jnp.where(ranking.slots < count, -changed[0], jnp.inf)
            order = jax.lax.sort((key, ranking.slots, self._positions), num_keys=2, is_stable=False)[2]
            return type(self)(*jax.tree.map(lambda array: array[order], (ranking.slots, *changed)))

        start = varying_like(self, (position, valid, scores, stamps, count))
        ranking: Self = jax.lax.cond(valid.any(), rescore, lambda ranking: ranking, start)
        return ranking

    def challenged(
        self, odds: Odds, clock: LongCount, offered: jax.Array, contends: jax.Array, scores: jax.Array
    ) -> tuple[Self, jax.Array]:
        """Lets new entries, one after another, each replace the weakest of a full ranking if its score is higher.

        Args:
            odds: The buffer's settings.
            clock: Before the first entry.
            offered: `[N]`, the entries for which the clock ticks.
            contends: `[N]`, those among them that found no free slot.
            scores: `[N]`.

        Returns:
            The new ranking, and the slot that each entry took, or -1.
        """
        everyone = jnp.ones_like(self.slots, bool)
        by_rank = odds.by_rank(everyone)

        def turn(ranking: Self, entry: PyTree) -> tuple[Self, jax.Array]:
            is_in, score, ticks = entry

            def contest(both: tuple[Self, jax.Array]) -> tuple[Self, jax.Array]:
                chances = by_rank + odds.by_age(everyone, clock.plus(ticks - 1).since(both[0].stamps))
                # Of equal chances the last is the weakest. Without staleness that is the lowest score, however the
                # powers of the ranks have been rounded.
                from_last = jax.lax.argmin(jnp.where(odds.staleness > 0, chances, 0)[::-1], 0, jnp.int32)
                return both[0]._replacing(len(chances) - 1 - from_last, score, clock.plus(ticks))

            unchanged = varying_like((ranking, jnp.int32(-1)), entry)
            result: tuple[Self, jax.Array] = jax.lax.cond(
                is_in & (score > ranking.scores[-1]), contest, lambda both: both, unchanged
            )
            return result

        entries = contends, scores, running_count(offered)
        return jax.lax.scan(turn, varying_like(self, (odds, clock, entries)), entries)

    def _replacing(self, weakest: jax.Array, score: jax.Array, stamp: LongCount) -> tuple[Self, jax.Array]:
        """If the score is higher, it takes the slot at `weakest` and moves up to its own position."""
        slot, wins, at = self.slots[weakest], score > self.scores[weakest], self._positions
        own = count_true((self.scores > score) | ((self.scores == score) & (self.slots < slot)))
        moves = wins & (own <= at) & (at <= weakest)

        def shifted(array: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.where(moves, jnp.where(at == own, new, jnp.roll(array, 1)), array)

        return jax.tree.map(shifted, self, type(self)(slot, score, stamp)), jnp.where(wins, slot, -1)

    @property
    def _positions(self) -> jax.Array:
        return jnp.arange(len(self.slots), dtype=jnp.int32)
