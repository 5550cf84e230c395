"""Random histories of `RankedBuffer` and `Reservoir`, each beside a plain list.

`make accelerator` runs these too, so nothing here needs pytest.
"""

import dataclasses
import math

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay.base.long_counts import LongCount
from tests.buffers.list_runs import KEY, narrow_columns

RANKED, RESERVOIR = jxr.RankedBuffer(5), jxr.Reservoir(5)
SHAPE = 2, 3
EXAMPLE = narrow_columns(np.array(0, np.int32))


def at_clock(state, ticks):
    """A state as it would be after so many entries."""
    return state.replace(clock=LongCount(*jax.device_put([np.uint32(word) for word in divmod(ticks, 2**32)])))


@dataclasses.dataclass
class Level:
    number: int
    score: float
    stamp: int


class RankedModel:
    def __init__(self, buffer):
        self.buffer, self.levels, self.clock = buffer, [], 0

    def chances(self):
        best_first = sorted(self.levels, key=lambda level: -level.score)
        masses = [(best_first.index(level) + 1) ** (-1 / self.buffer.temperature) for level in self.levels]
        ages = [self.clock - level.stamp for level in self.levels]
        ages, share = ages if any(ages) else [1] * len(ages), self.buffer.staleness
        return [(1 - share) * m / sum(masses) + share * a / sum(ages) for m, a in zip(masses, ages, strict=True)]

    def add(self, number, score):
        if math.isnan(score):
            return
        chances, self.clock = self.chances(), self.clock + 1
        if len(self.levels) < self.buffer.capacity:
            self.levels.append(Level(number, score, self.clock))
            return
        weakest = min(range(len(chances)), key=lambda i: (chances[i], self.levels[i].score, -i))
        if score > self.levels[weakest].score:
            self.levels[weakest] = Level(number, score, self.clock)

    def rescore(self, number, score):
        for level in self.levels:
            if level.number == number and not math.isnan(score):
                self.clock += 1
                level.score, level.stamp = score, self.clock


@jax.jit
def _ranked_turn(buffer, state, data, scores, mask, ids, new_scores, key):
    state = buffer.add(state, data, scores=scores, mask=mask)
    state = buffer.update_scores(state, ids, new_scores)
    return state, (buffer.get_all(state), buffer.get(state, ids), buffer.sample(state, key, 64), buffer.is_full(state))


def check_ranked(temperature=0.7, staleness=0.37, turns=80):
    """Scores tie, are infinite and are NaN. Ids are live, stale and repeated, and the clock passes 2^32."""
    rng, buffer = np.random.default_rng(0), dataclasses.replace(RANKED, temperature=temperature, staleness=staleness)
    state, model, named = at_clock(buffer.init(EXAMPLE), 2**32 - 40), RankedModel(buffer), {2**32 - 1: None}
    for turn in range(turns):
        numbers, mask = np.arange(1, 7, dtype=np.int32).reshape(SHAPE) + 6 * turn, rng.random(SHAPE) < rng.random()
        odd = rng.choice([math.nan, math.inf, -math.inf, -0.0], (2, *SHAPE))
        scores, new_scores = np.where(rng.random(odd.shape) < 0.15, odd, rng.integers(-4, 5, odd.shape))
        ids = rng.choice(list(named)[-12:], SHAPE).astype(np.uint32)
        state, seen = _ranked_turn(buffer, state, narrow_columns(numbers), scores, mask, ids, new_scores, KEY + turn)
        for number, score in zip(numbers[mask], scores[mask], strict=True):
            model.add(number, score)
        for i, score in zip(ids.flat, new_scores.flat, strict=True):
            model.rescore(named[i], score)

        everything, got, drawn, is_full = jax.device_get(seen)
        held = {level.number: (level.score, p) for level, p in zip(model.levels, model.chances(), strict=True)}
        assert everything.data["number"].tolist() == [*held, 0, 0, 0, 0, 0][:5]
        assert is_full == (len(held) == 5)
        for i, number in zip(everything.ids.tolist(), held, strict=False):
            assert named.setdefault(i, number) == number
        assert got.valid.ravel().tolist() == [named[i] in held for i in ids.flat]
        assert drawn.valid.tolist() == [bool(held)] * 64
        for batch in (everything, got, drawn):
            rows = _valid_rows(batch, named)
            expected = np.reshape([held[number] for number in rows.data["number"]], (-1, 2))
            assert rows.priorities.tolist() == expected[:, 0].tolist()
            np.testing.assert_allclose(rows.probabilities, expected[:, 1], rtol=1e-4, atol=1e-30)
        counts = [np.sum(drawn.data["number"] == number) for number in held]  # the draw is stratified
        np.testing.assert_allclose(counts, 64 * np.array(model.chances()), atol=2)
        if turn % 30 == 29:
            state, model = buffer.clear(state), RankedModel(buffer)


@jax.jit
def _reservoir_turn(state, data, mask, ids, key):
    def single(state, entry):
        return RESERVOIR.add(state, entry[0], key=key, mask=entry[1]), None

    one_by_one = jax.lax.scan(single, state, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (data, mask)))[0]
    state = RESERVOIR.add(state, data, key=key, mask=mask)
    return state, one_by_one, (RESERVOIR.get_all(state), RESERVOIR.get(state, ids), RESERVOIR.sample(state, key, 64))


def check_reservoir(turns=60):
    """Many entries at once are their single adds. A slot changes only to an entry on offer, under a new id."""
    rng, state, held, offered, named = np.random.default_rng(0), RESERVOIR.init(EXAMPLE), [], [], {2**32 - 1: None}
    for turn in range(turns):
        numbers, mask = np.arange(1, 7, dtype=np.int32).reshape(SHAPE) + 6 * turn, rng.random(SHAPE) < 0.7
        ids = rng.choice(list(named)[-12:], SHAPE).astype(np.uint32)
        state, one_by_one, seen = _reservoir_turn(state, narrow_columns(numbers), mask, ids, KEY + turn)
        jax.tree.map(np.testing.assert_array_equal, state, one_by_one)
        (everything, got, drawn), new = jax.device_get(seen), numbers[mask].tolist()
        before, held, offered = held, everything.data["number"][everything.valid].tolist(), offered + new
        assert held == offered if len(offered) <= 5 else len(set(held)) == 5
        assert all(number in new or number == before[slot] for slot, number in enumerate(held))
        for i, number in zip(everything.ids.tolist(), held, strict=False):
            assert named.setdefault(i, number) == number
        assert got.valid.ravel().tolist() == [named[i] in held for i in ids.flat]
        assert set(drawn.data["number"].tolist()) == set(held or [0])
        for batch in (everything, got, drawn):
            np.testing.assert_allclose(_valid_rows(batch, named).probabilities * len(held), 1, rtol=1e-6)
        if turn % 6 == 5:
            state, held, offered = RESERVOIR.clear(state), [], []


def _valid_rows(batch, named):
    """Those rows, which must hold what their ids name and weigh 1. The others must be zero."""
    rows = batch[batch.valid]
    numbers = np.array([named[i] for i in rows.ids.tolist()], np.int32)
    jax.tree.map(np.testing.assert_array_equal, rows.data, narrow_columns(numbers))
    assert (rows.weights == 1).all()
    assert not any(leaf.any() for leaf in jax.tree.leaves(batch[~batch.valid].replace(ids=None)))
    return rows
