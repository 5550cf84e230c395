"""`Reservoir` and `RankedBuffer`: which entries they keep, and that they work wherever an `ItemBuffer` does."""

import collections
import dataclasses
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from scipy import stats

import jaxreplay as jxr
from jaxreplay.base.long_counts import LongCount
from jaxreplay.samplers.integers import below_long
from tests.buffers import slot_runs
from tests.buffers.slot_runs import at_clock
from tests.buffers.support import ITEMS, KEY, assert_same, bits, held
from tests.devices import AXIS, KEYS, D, make_mesh, per_device, shard

RESERVOIR, RANKED = jxr.Reservoir(3), jxr.RankedBuffer(3, staleness=0.5)
BUFFERS = {"reservoir": RESERVOIR, "ranked": RANKED}
both = pytest.mark.parametrize("buffer", BUFFERS.values(), ids=BUFFERS)
NUMBERS = np.array([10, 20, 30], np.int32)


def offer(buffer, state, numbers, mask=None):
    note = {"key": KEY} if isinstance(buffer, jxr.Reservoir) else {"scores": numbers % 7}
    return buffer.add(state, numbers, mask=mask, **note)


@pytest.mark.parametrize(
    ("temperature", "staleness"), [(0.7, 0.37), (1.0, 0.0), (math.inf, 0.0), (math.inf, 0.5), (0.01, 0.0), (2.0, 1.0)]
)
def test_a_ranked_buffer_matches_a_list(temperature, staleness):
    slot_runs.check_ranked(temperature, staleness)


def test_a_reservoir_matches_a_list():
    slot_runs.check_reservoir()


def test_the_least_chance_gives_way_to_a_strictly_higher_score():
    state = RANKED.add(RANKED.init(0), NUMBERS, scores=[-1.0, 5.0, 2.0])
    np.testing.assert_allclose(held(RANKED, state).probabilities, [0.424, 0.439, 0.136], atol=1e-3)
    after = [held(RANKED, RANKED.add(state, np.int32(40), scores=score)).data.tolist() for score in (1.0, 2.0, 3.0)]
    assert after == [[10, 20, 30], [10, 20, 30], [10, 20, 40]]


@pytest.mark.slow
def test_without_staleness_it_holds_the_top_k_of_many():
    buffer, scores = jxr.RankedBuffer(300, temperature=1e7), np.random.default_rng(0).permutation(3000) - 2900
    batch = jax.jit(lambda: buffer.get_all(buffer.add(buffer.init(0), scores, scores=scores)))()
    assert sorted(batch.data.tolist()) == sorted(batch.priorities.tolist()) == list(range(-200, 100))


def test_ages_beyond_2_to_the_32_count():
    state = RANKED.add(RANKED.init(0), NUMBERS, scores=[1.0, 1.0, 1.0])
    for slot, ticks in [(1, 2**33), (2, 3 * 2**32)]:
        state = RANKED.update_scores(at_clock(state, ticks), held(RANKED, state).ids[slot], 1.0)
    by_age = dataclasses.replace(RANKED, staleness=1.0)
    np.testing.assert_allclose(held(by_age, state).probabilities, [0.75, 0.25, 0], rtol=1e-6)


def test_every_set_of_a_reservoir_is_as_likely():
    """One key serves both adds, as a user who forgets to split it would have."""

    def kept(key):
        state = RESERVOIR.add(RESERVOIR.init(0), jnp.arange(5), key=key, mask=np.arange(5) != 1)
        return RESERVOIR.get_all(RESERVOIR.add(state, jnp.arange(5, 10), key=key, mask=np.arange(5) < 3)).data

    sets = np.sort(jax.jit(jax.vmap(kept))(jax.random.split(KEY, 35_000)))
    counts = collections.Counter(map(tuple, sets.tolist()))
    assert len(counts) == math.comb(7, 3)
    assert set(sets.flat) == {0, 2, 3, 4, 5, 6, 7}
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.slow
def test_a_reservoir_is_fair_past_2_to_the_32():
    buffer, n = jxr.Reservoir(2**20), 2**19
    add = jax.jit(lambda state: buffer.add(state, np.ones(n, bool), key=KEY))
    full = buffer.init(False)
    full = full.replace(store=full.store.replace(count=jnp.full(1, 2**20, jnp.int32)))
    for seen in (2**32 - n // 2, 3 * 2**32):
        state = add(at_clock(full, seen))
        expected = n * 2**20 / (seen + n / 2)
        assert abs(int(buffer.get_all(state).data.sum()) - expected) < 4 * expected**0.5
        assert int(state.clock.high) * 2**32 + int(state.clock.low) == seen + n


def test_a_draw_below_a_long_count_is_the_product_in_whole_numbers():
    rng = np.random.default_rng(0)
    bounds = [int(rng.integers(1, 2**bits, dtype=np.uint64)) for bits in rng.choice([3, 31, 33, 35, 64], 4000).tolist()]
    keys, count = rng.integers(2**32, size=(4000, 2), dtype=np.uint32), np.uint32([divmod(n, 2**32) for n in bounds])

    def words(key, count):
        return jax.random.fold_in(jax.random.fold_in(key, ~count[0]), count[1])

    fractions = [high * 2**32 + low for high, low in jax.jit(jax.vmap(words))(keys, count).tolist()]
    expected = [min(u * n >> 64, 2**30) for u, n in zip(fractions, bounds, strict=True)]
    assert jax.jit(below_long)(keys, LongCount(*count.T)).tolist() == expected


def life(buffer, state, numbers, key, axis_name=AXIS):
    def step(state, numbers):
        state = offer(buffer, state, numbers, numbers % 5 > 0)
        batch = buffer.sample(state, key, (2, 2), axis_name=axis_name)
        if isinstance(buffer, jxr.RankedBuffer):
            state = buffer.update_scores(state, batch.ids, batch.data % 3)
        return state, (batch, buffer.get(state, batch.ids))

    state, batches = jax.lax.scan(step, state, numbers)
    return jax.lax.cond(numbers[0, 0] == 0, buffer.clear, lambda state: state, state), batches


@pytest.mark.slow
@both
def test_vmap_shard_map_and_a_checkpoint_agree(buffer, x64, tmp_path):
    mesh = make_mesh(AxisType.Explicit)
    empty = jax.tree.map(lambda leaf: np.stack([leaf] * D), buffer.init(np.int32(0)))
    arguments = empty, np.arange(D * 12, dtype=np.int32).reshape(D, 3, 4), KEYS
    states, batches = jax.jit(per_device(lambda *x: life(buffer, *x), mesh))(*shard(arguments, mesh))
    assert_same(jax.jit(jax.vmap(lambda *x: life(buffer, *x), axis_name=AXIS))(*arguments), (states, batches))
    drawn, got = jax.device_get(batches)
    assert drawn.valid.all()
    assert (drawn.data // 12 == np.arange(D).reshape(D, 1, 1, 1)).all()
    assert (got.data == drawn.data).all()
    assert "size=[0, 3, 3, 3], capacity=3" in repr(states)
    jxr.save(tmp_path, states)
    assert bits(jxr.load(tmp_path, states)) == bits(states)


@pytest.mark.slow
@both
def test_pmap_agrees_with_one_device(buffer):
    empty, numbers = buffer.init(0), np.arange(1, 13, dtype=np.int32).reshape(3, 4)
    expected = life(buffer, empty, numbers, KEY, None)
    mapped = jax.pmap(lambda _: life(buffer, empty, numbers, KEY, None))(np.zeros(D))
    assert_same(jax.tree.map(lambda leaf: leaf[1], jax.device_get(mapped)), expected)


def test_both_settings_may_be_traced():
    state = RANKED.add(RANKED.init(0), NUMBERS, scores=[-1.0, 5.0, 2.0])

    def chances(temperature, staleness):
        return jxr.RankedBuffer(3, temperature=temperature, staleness=staleness).get_all(state).probabilities

    swept = jax.jit(jax.vmap(chances))(np.float32([1, np.inf, 1]), np.float32([0, 0, 1]))
    np.testing.assert_allclose(swept, [[2 / 11, 6 / 11, 3 / 11], [1 / 3] * 3, [2 / 3, 1 / 3, 0]], rtol=1e-6)


@both
def test_it_is_a_value_and_a_second_call_compiles_nothing(buffer, compilations):
    state = offer(buffer, buffer.init(0), NUMBERS)
    assert hash(pickle.loads(pickle.dumps(buffer))) == hash(buffer)
    assert_same(pickle.loads(pickle.dumps(state)), state)
    buffer.sample(state, KEY, 4)
    before = compilations()
    dataclasses.replace(buffer, min_size=2).sample(offer(buffer, buffer.init(0), NUMBERS + 1), KEY, 4)
    assert compilations() == before


@both
def test_too_little_raises_or_is_blank(buffer):
    state, picky = offer(buffer, buffer.init(0), NUMBERS, NUMBERS > 10), dataclasses.replace(buffer, min_size=3)
    assert (picky.size(state), picky.can_sample(state), buffer.can_sample(state)) == (2, False, True)
    with pytest.raises(jxr.NotEnoughData, match="offers 2 items and sampling needs 3"):
        picky.sample(state, KEY, 4)
    batch = jax.device_get(jax.jit(lambda state: picky.sample(state, KEY, 4))(state))
    assert not any(leaf.any() for leaf in jax.tree.leaves(batch.replace(ids=None)))


def test_a_reservoir_draws_without_replacement():
    state = offer(RESERVOIR, RESERVOIR.init(0), NUMBERS)
    assert sorted(RESERVOIR.sample(state, KEY, 3, replace=False).data.tolist()) == [10, 20, 30]
    with pytest.raises(jxr.NotEnoughData, match="needs 4"):
        RESERVOIR.sample(state, KEY, 4, replace=False)


def test_stateful_gives_a_reservoir_its_key_and_resumes(tmp_path):
    replay, resumed = jxr.Stateful(RESERVOIR, seed=1), jxr.Stateful(RESERVOIR)
    for number in range(5):
        replay.add(np.int32(number))
    expected = RESERVOIR.add(RESERVOIR.init(0), np.arange(5), key=replay.key)
    assert_same(replay.state, expected)
    assert set(replay.sample(4).data.tolist()) <= set(held(RESERVOIR, expected).data.tolist())
    replay.save(tmp_path)
    resumed.load(tmp_path)
    for each in (replay, resumed):
        each.extend(np.arange(5, 10))
        assert_same(each.state, RESERVOIR.add(expected, np.arange(5, 10), key=replay.key))


def test_stateful_takes_a_key_of_four_words_and_a_new_one_after_clear():
    replay, kept = jxr.Stateful(RESERVOIR), set()
    replay.key = jax.random.key(1, impl="rbg")
    for number in NUMBERS:
        replay.add(number)
    assert replay.get_all().data.tolist() == [10, 20, 30]
    for _ in range(3):
        replay.clear(), replay.extend(np.arange(8))
        kept.add(tuple(replay.get_all().data.tolist()))
    assert len(kept) == 3


def test_stateful_scores_by_the_settings_that_it_has_at_each_call():
    replay = jxr.Stateful(jxr.RankedBuffer(3))
    replay.add(NUMBERS, scores=np.array([-1.0, 5.0, 2.0]))
    replay.buffer = RANKED
    replay.add(NUMBERS + 1, scores=np.array([3.0, np.nan, np.nan]))
    replay.update_scores(replay.get_all().ids, np.array([7.0, np.nan, -8.0]))
    batch = replay.get_all()
    assert (batch.data.tolist(), batch.priorities.tolist()) == ([10, 20, 11], [7, 5, -8])
    assert set(replay.sample(4).data.tolist()) <= {10, 20, 11}


def test_a_mixture_draws_from_them_and_rescores():
    mixture = jxr.Mixture([RESERVOIR, RANKED, ITEMS], [1, 1, 2])

    @jax.jit
    def step():
        states = offer(RESERVOIR, RESERVOIR.init(0), np.int32(1)), offer(RANKED, RANKED.init(0), np.int32(2))
        batch = mixture.sample(states := (*states, ITEMS.add(ITEMS.init(0), 3)), KEY, 4)
        return batch.data, RANKED.get_all(mixture.update_priorities(states, batch.ids, -batch.data)[1]).priorities

    drawn, scores = step()
    assert (sorted(drawn.tolist()), scores.tolist()) == ([1, 2, 3, 3], [-2, 0, 0])


def test_wrong_calls_say_why():
    reservoir, ranked = RESERVOIR.init(0), RANKED.init(0)
    for call, message in [
        (lambda: jxr.Reservoir(0), "capacity: expected at least 1"),
        (lambda: jxr.Reservoir(3, min_size=4), "min_size: expected at most 3"),
        (lambda: jxr.RankedBuffer(3, temperature=0), r"temperature: expected a number in \(0"),
        (lambda: jxr.RankedBuffer(3, staleness=1.5), "staleness: expected a number in"),
        (lambda: RESERVOIR.add(reservoir, 1, key=0), "key: expected one PRNG key"),
        (lambda: RESERVOIR.add(reservoir, 0.5, key=KEY), "data: expected dtype int32"),
        (lambda: RANKED.add(ranked, NUMBERS, scores=1.0), r"scores: expected shape \(3,\)"),
        (lambda: RANKED.update_scores(ranked, NUMBERS, [1.0]), r"scores: expected shape \(3,\)"),
        (lambda: RANKED.sample(ranked, KEY, 2, replace=False), "draws with replacement"),
        (lambda: RESERVOIR.sample(reservoir, KEY, 2, recent=1), "recent: a Reservoir"),
        (lambda: RANKED.size(reservoir), "expected the RankedState"),
        (lambda: jxr.Reservoir(4).size(reservoir), "capacity: the state was made with 3"),
        (lambda: jxr.Stateful(RANKED).add(1), "scores: a RankedBuffer needs"),
        (lambda: jxr.Stateful(RANKED).extend(NUMBERS, scores=1.0), r"scores: expected shape \(3,\)"),
        (lambda: jxr.Stateful(RESERVOIR).add(1, scores=1.0), "scores: this Reservoir takes none"),
        (lambda: jxr.Stateful(RESERVOIR).add(1, priorities=1.0), "priorities: a Reservoir has none"),
        (lambda: jxr.convert(reservoir, RESERVOIR, RESERVOIR), "source: expected an ItemBuffer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
