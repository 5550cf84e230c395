"""Random histories of the buffers that hold no streams, each beside a plain list or dict.

`make accelerator` runs these too, so nothing here needs pytest.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from tests.buffers.sparse import SLOTS
from tests.buffers.stream_run import WIDE, near_the_wrap

EXACT = jxr.Prioritized(alpha=1.0, beta=1.0, epsilon=0.0)
KEY = np.array([0, 7], np.uint32)


def check_items(sampler):
    """A small `ItemBuffer` under adds of every shape, masks, missing priorities and overwrites."""
    rng, buffer = np.random.default_rng(0), jxr.ItemBuffer(5, sampler=sampler)
    state, held, largest, ids = near_the_wrap(buffer.init(WIDE)), [], 1.0, np.zeros(0, int)
    of_buffer = getattr(sampler, "max_over", None) == "buffer"
    for turn in range(60):
        shape = [(), (5,), (4, 3)][turn % 3]
        values, mask = rng.integers(1, 1000, shape), rng.random(shape) < 0.7
        priorities = np.where(rng.random(shape) < 0.5, np.nan, rng.integers(1, 5 + turn, shape))
        state = buffer.add(state, np.multiply.outer(values, WIDE), mask=mask, priorities=priorities)
        for value, given in zip(np.asarray(values)[mask], priorities[mask], strict=True):
            default = max((p for _, p in held), default=1.0) if of_buffer else largest
            priority = 1.0 if sampler == jxr.Uniform() else default if np.isnan(given) else given
            held, largest = [*held, (value, priority)][-5:], max(largest, priority)

        live = np.asarray(buffer.get_all(state).ids)[: len(held)]
        ids, values, mask = rng.choice([*ids, *live, 2**32 - 1], 4), rng.integers(1, 1000, 4), rng.random(4) < 0.7
        state = buffer.overwrite(state, ids, np.multiply.outer(values, WIDE), mask=mask)
        for named, value in zip(ids[mask], values[mask], strict=True):
            held = [(value if i == named else old, p) for i, (old, p) in zip(live, held, strict=True)]

        batch = jax.device_get(buffer.get_all(state))
        assert batch.data[batch.valid].tolist() == [(value * WIDE).tolist() for value, _ in held]
        assert batch.priorities[batch.valid].tolist() == [priority for _, priority in held]
        assert buffer.is_full(state) == (len(held) == 5)


def narrow_columns(number):
    """Items of 8 and 16 bits in rows of odd widths, so that neighbouring rows share a word of memory."""
    pixels = (number[..., None] * np.array([1, 3, 7]) % 251).astype(np.uint8)
    return {"number": number, "pixels": pixels, "half": (number % 255).astype(jnp.bfloat16), "flag": number % 3 == 0}


def check_many_items(chunk=7001, batch_size=512):
    """A prioritized `ItemBuffer` whose tree stores three levels, filled by masked chunks until it has wrapped."""
    rng, buffer = np.random.default_rng(0), jxr.ItemBuffer(SLOTS, sampler=EXACT)

    def step(state, items, mask, priorities, key):
        state = buffer.extend(state, items, mask=mask, priorities=priorities)
        batch = buffer.sample(state, key, batch_size)
        state = buffer.update_priorities(state, batch.ids, batch.data["number"] % 5)
        return state, (batch, buffer.get_all(state))

    step, state = jax.jit(step, donate_argnums=0), buffer.init(narrow_columns(np.array(0, np.int32)))
    held, priority_of = np.zeros(0, np.int32), np.zeros(0)
    for turn in range(2 * SLOTS // chunk):
        numbers, mask = np.arange(turn * chunk, (turn + 1) * chunk, dtype=np.int32), rng.random(chunk) < 0.9
        priorities = rng.choice([0.0, 1.0, 50.0], chunk, p=[0.5, 0.49, 0.01]) * (1 + turn % 4)
        state, seen = step(state, narrow_columns(numbers), mask, priorities, KEY + turn)
        batch, everything = jax.device_get(seen)
        held, priority_of = np.append(held, numbers[mask])[-SLOTS:], np.append(priority_of, priorities)

        drawn, total = batch.data["number"], priority_of[held].sum()
        assert np.isin(drawn, held[priority_of[held] > 0]).all()
        jax.tree.map(np.testing.assert_array_equal, batch.data, narrow_columns(drawn))
        np.testing.assert_allclose(batch.probabilities, priority_of[drawn] / total, rtol=1e-5)
        # The draw is stratified, so the items of one chunk get their share of the rows to within a few.
        shares = np.bincount(held // chunk, priority_of[held], turn + 1) / total
        np.testing.assert_allclose(np.bincount(drawn // chunk, None, turn + 1), batch_size * shares, atol=4)

        priority_of[drawn] = drawn % 5
        everything = everything[everything.valid]
        jax.tree.map(np.testing.assert_array_equal, everything.data, narrow_columns(held))
        np.testing.assert_allclose(everything.probabilities, priority_of[held] / priority_of[held].sum(), rtol=1e-5)


def check_queue():
    rng, queue = np.random.default_rng(0), jxr.Queue(5)
    step = jax.jit(lambda state, items, mask: queue.take(queue.extend(state, items, mask=mask), 2))
    state, held, dropped = near_the_wrap(queue.init(narrow_columns(np.array(0, np.int32)))), [], 0
    for _ in range(100):
        numbers, mask = rng.integers(1, 1000, 4, np.int32), rng.random(4) < rng.random()
        state, batch = step(state, narrow_columns(numbers), mask)
        offered = held + numbers[mask].tolist()
        taken = offered[:2] if len(offered) >= 2 else []
        held, dropped, batch = offered[len(taken) : 5], dropped + len(offered[5:]), jax.device_get(batch)
        assert batch.valid.tolist() == [bool(taken)] * 2
        jax.tree.map(np.testing.assert_array_equal, batch[batch.valid].data, narrow_columns(np.array(taken, np.int32)))
        assert (queue.size(state), queue.dropped(state)) == (len(held), dropped)


def check_rollout():
    rng, buffer = np.random.default_rng(0), jxr.RolloutBuffer(4, num_envs=3)
    add, add_at = jax.jit(buffer.add), jax.jit(buffer.add_at)
    state, cells, dropped, ever_full = buffer.init(0), {}, 0, False
    for turn in range(1, 200):
        values, mask = rng.integers(1, 100, 3), rng.random(3) < 0.8
        if rng.random() < 0.6:
            state = add(state, values, mask=mask)
            asked = [(max([t + 1 for t, e in cells if e == env], default=0), env) for env in range(3) if mask[env]]
            values = values[mask]
        else:
            step, env = rng.integers(-1, 5, 3), rng.integers(-1, 4, 3)
            state, asked = add_at(state, values, step, env), zip(step, env, strict=True)
        for cell, value in zip(asked, values, strict=True):
            refused = cell in cells or cell not in list(np.ndindex(4, 3))
            cells, dropped = (cells, dropped + 1) if refused else (cells | {cell: value}, dropped)
        batch = jax.device_get(buffer.get_all(state))
        assert batch.data.tolist() == [[cells.get((t, e), 0) for e in range(3)] for t in range(4)]
        assert (batch.valid == (batch.data > 0)).all()
        assert (batch.weights == batch.valid).all()
        assert (buffer.size(state), buffer.dropped(state)) == (len(cells), dropped)
        assert buffer.is_full(state) == (len(cells) == 12)
        ever_full |= len(cells) == 12
        if turn % 8 == 0:
            state, cells, dropped = buffer.clear(state), {}, 0
    assert ever_full


def check_mixture():
    """A quarter of each batch is positive numbers, drawn by priority. The rest is negative ones, drawn uniformly."""
    buffers = jxr.ItemBuffer(7, sampler=EXACT), jxr.ItemBuffer(4)
    mixture = jxr.Mixture(buffers, (1, 3))

    @jax.jit
    def step(states, number, key):
        states = buffers[0].add(states[0], number, priorities=2), buffers[1].add(states[1], -number)
        batch = mixture.sample(states, key, 8)
        return mixture.update_priorities(states, batch.ids, batch.data), batch

    states, priorities = tuple(buffer.init(0) for buffer in buffers), {}
    for number in range(1, 40):
        states, batch = step(states, number, KEY + number)
        priorities = {n: priorities.get(n, 2) for n in range(max(number - 6, 1), number + 1)}
        chances = {n: priority / sum(priorities.values()) / 4 for n, priority in priorities.items()}
        chances |= {-n: 3 / 4 / min(number, 4) for n in range(max(number - 3, 1), number + 1)}
        drawn = batch.data.tolist()
        assert sum(n > 0 for n in drawn) == 2
        np.testing.assert_allclose(batch.probabilities, [chances[n] for n in drawn], rtol=1e-5)
        priorities |= {n: n for n in drawn if n > 0}


def check_stateful():
    """NumPy data that `Stateful` holds back is written by the next draw, or by the next update of priorities."""
    rng, replay, priorities = np.random.default_rng(0), jxr.Stateful(jxr.ItemBuffer(7, sampler=EXACT)), {}
    replay.init(np.int32(0))

    def add(number):
        replay.add(np.int32(number), priorities=2.0)
        priorities[number] = 2
        priorities.pop(number - 7, None)

    for number in range(1, 80, 2):
        add(number)
        batch = jax.device_get(replay.sample(4))
        drawn = batch.data.tolist()
        expected = [priorities[n] / sum(priorities.values()) for n in drawn]
        np.testing.assert_allclose(batch.probabilities, expected, rtol=1e-5)
        add(number + 1)
        factor = int(rng.integers(1, 5))
        replay.update_priorities(batch.ids, jax.device_put(factor * batch.data))
        priorities |= {n: factor * n for n in drawn if n in priorities}
