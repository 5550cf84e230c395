"""A queue gives each entry once and in order, and never overwrites."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.stream_run import WIDE, near_the_wrap
from tests.buffers.support import assert_same, bits, laid_out

QUEUE = jxr.Queue(5)


@pytest.mark.parametrize(
    ("layout", "wrap"), [("cpu", lambda method, **_: method), ("tpu", jax.jit)], ids=["eager", "jit"]
)
def test_it_matches_a_list(layout, wrap):
    rng, add, take = np.random.default_rng(0), wrap(QUEUE.add), wrap(QUEUE.take, static_argnums=1)
    with laid_out(layout):
        state, held, dropped, ids = near_the_wrap(QUEUE.init(WIDE)), [], 0, []
    for _ in range(150):
        shape, n = [(), (0,), (3,), (4, 3)][rng.integers(4)], int(rng.choice([1, 2, 5]))
        values, mask = rng.integers(1, 1000, shape), rng.random(shape) < 0.6
        offered = held + np.asarray(values)[mask].tolist()
        if len(offered) > 5 and wrap is not jax.jit:
            with pytest.raises(ValueError, match=f"room for {5 - len(held)} entries, got {np.sum(mask)}"):
                add(state, np.multiply.outer(values, WIDE), mask=mask)
        else:
            state = add(state, np.multiply.outer(values, WIDE), mask=mask)
            held, dropped = offered[:5], dropped + len(offered[5:])
        if len(held) < n and wrap is not jax.jit:
            with pytest.raises(jxr.NotEnoughData, match=f"holds {len(held)} entries and take needs {n}"):
                take(state, n)
        else:
            (state, batch), enough = take(state, n), len(held) >= n
            assert batch.data.tolist() == np.outer(held[:n] if enough else [0] * n, WIDE).tolist()
            assert batch.valid.tolist() == batch.weights.tolist() == [enough] * n
            held, ids = held[n * enough :], ids + batch.ids.tolist() * enough
        if rng.random() < 0.05:
            state, held, dropped = QUEUE.clear(state), [], 0
        assert (QUEUE.size(state), QUEUE.room(state), QUEUE.dropped(state)) == (len(held), 5 - len(held), dropped)
    assert len(set(ids)) == len(ids) > 50


def live(length):
    """It wraps, and drops what does not fit."""

    def step(state, i):
        return QUEUE.take(QUEUE.extend(state, 10 * i + jnp.arange(4), mask=jnp.arange(4) < length), 2)

    return jax.lax.scan(step, QUEUE.init(0), jnp.arange(4))


def test_under_vmap_and_scan_and_through_a_checkpoint(x64, tmp_path):
    states, batches = jax.jit(jax.vmap(live))(np.array([1, 4]))
    assert batches.data.tolist() == [[[0, 0], [0, 10], [0, 0], [20, 30]], [[0, 1], [2, 3], [10, 11], [12, 20]]]
    assert jax.vmap(QUEUE.dropped)(states).tolist() == [0, 5]
    assert "QueueState(Queue, size=[0, 3], capacity=5" in repr(states)
    jxr.save(tmp_path, states)
    assert bits(jxr.load(tmp_path, jax.eval_shape(lambda: states))) == bits(states)
    assert_same(pickle.loads(pickle.dumps(states)), states)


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
        (lambda: QUEUE.size(jxr.ItemBuffer(5).init(0)), "expected the QueueState"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
