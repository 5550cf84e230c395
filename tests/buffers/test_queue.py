"""A queue gives each entry once and in order, and never overwrites."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.stream_run import WIDE, near_the_wrap
from tests.buffers.support import ITEMS, assert_same, bits, laid_out

QUEUE = jxr.Queue(5)


def test_eager_calls_match_a_list():
    """Traced calls, which drop what does not fit, are in `test_against_model.py`."""
    rng = np.random.default_rng(0)
    with laid_out("tpu"):
        state, held, ids = near_the_wrap(QUEUE.init(WIDE)), [], []
    for _ in range(150):
        shape, n = [(), (0,), (2, 3)][rng.integers(3)], int(rng.choice([1, 5]))
        values, mask = rng.integers(1, 1000, shape), rng.random(shape) < 0.6
        offered = held + np.asarray(values)[mask].tolist()
        if len(offered) > 5:
            with pytest.raises(ValueError, match=f"room for {5 - len(held)} entries, got {np.sum(mask)}"):
                QUEUE.add(state, np.multiply.outer(values, WIDE), mask=mask)
        else:
            state, held = QUEUE.add(state, np.multiply.outer(values, WIDE), mask=mask), offered
        if len(held) < n:
            with pytest.raises(jxr.NotEnoughData, match=f"holds {len(held)} entries and take needs {n}"):
                QUEUE.take(state, n)
        else:
            state, batch = QUEUE.take(state, n)
            assert batch.data.tolist() == np.outer(held[:n], WIDE).tolist()
            assert batch.valid.tolist() == batch.weights.tolist() == [True] * n
            held, ids = held[n:], ids + batch.ids.tolist()
        if rng.random() < 0.05:
            state, held = QUEUE.clear(state), []
        assert (QUEUE.size(state), QUEUE.room(state), QUEUE.dropped(state)) == (len(held), 5 - len(held), 0)
    assert len(set(ids)) == len(ids) > 50


def test_a_partial_take_gives_what_there_is():
    state = QUEUE.add(QUEUE.take(QUEUE.add(QUEUE.init(0), np.arange(5)), 5)[0], np.arange(1, 6), mask=np.arange(5) < 3)
    for n, expected in [(1, [1]), (7, [2, 3, 0, 0, 0, 0, 0]), (1, [0])]:
        state, batch = QUEUE.take(state, n, partial=True)
        assert batch.data.tolist() == expected
        assert batch.valid.tolist() == batch.weights.tolist() == [number > 0 for number in expected]
    replay = jxr.Stateful(QUEUE)
    replay.add(4)
    assert (replay.take(2, partial=True).data.tolist(), len(replay)) == ([4, 0], 0)


def live(length):
    """It wraps, and drops what does not fit."""

    def step(state, i):
        return QUEUE.take(QUEUE.extend(state, 10 * i + jnp.arange(4), mask=jnp.arange(4) < length), 2)

    return jax.lax.scan(step, QUEUE.init(0), jnp.arange(4))


@pytest.mark.parametrize("x64", [True], indirect=True)
def test_under_vmap_and_scan_and_through_a_checkpoint(x64, tmp_path):
    states, batches = jax.jit(jax.vmap(live))(np.array([1, 4]))
    assert batches.data.tolist() == [[[0, 0], [0, 10], [0, 0], [20, 30]], [[0, 1], [2, 3], [10, 11], [12, 20]]]
    assert jax.vmap(QUEUE.dropped)(states).tolist() == [0, 5]
    assert "QueueState(Queue, size=[0, 3], capacity=5" in repr(states)
    jxr.save(tmp_path, states)
    assert bits(jxr.load(tmp_path, jax.eval_shape(lambda: states))) == bits(states)
    assert_same(pickle.loads(pickle.dumps(states)), states)
    assert jax.vmap(QUEUE.dropped)(jax.vmap(QUEUE.clear)(states)).tolist() == [0, 0]


def test_a_gradient_passes_through():
    def total(x):
        return QUEUE.take(QUEUE.add(QUEUE.init(0.0), x), 2)[1].data.sum()

    assert jax.jit(jax.grad(total))(np.float32([1, 2, 3])).tolist() == [1, 1, 0]


def test_a_concrete_state_under_a_trace_still_refuses():
    full = QUEUE.add(QUEUE.init(0), np.arange(5))
    with pytest.raises(ValueError, match="room for 0"):
        jax.jit(lambda x: QUEUE.add(full, x))(1)


def test_wrong_calls_say_why():
    state = QUEUE.init(0)
    for call, message in [
        (lambda: jxr.Queue(0), "capacity: expected at least 1"),
        (lambda: QUEUE.init({}), "at least one array"),
        (lambda: QUEUE.take(state, 6), "n: expected at most the capacity"),
        (lambda: QUEUE.add(state, 0.5), "data: expected dtype int32"),
        (lambda: QUEUE.add(state, np.arange(2), mask=True), "mask: expected shape"),
        (lambda: jxr.Queue(6).size(state), "capacity: the state was made with 5"),
        (lambda: QUEUE.size(ITEMS.init(0)), "expected the QueueState"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
