"""`Stateful` among threads and interrupts."""

import concurrent.futures
import gc
import itertools
import os
import signal
import threading
import time

import jax
import numpy as np
import pytest

import jaxreplay as jxr

BUFFER = jxr.ItemBuffer(2**19, sampler=jxr.Prioritized())
SECONDS = float(os.environ.get("STRESS_SECONDS", "4"))


def pairs(start, n):
    return np.arange(start, start + n, dtype=np.int32)[:, None] * np.array([1, -1], np.int32)


def held(replay):
    batch = jax.device_get(replay.get_all())
    return batch.data[batch.valid]


def reweighted(carry, batch):
    return carry, batch.weights, None


def started():
    replay = jxr.Stateful(BUFFER)
    replay.add(pairs(0, 1)[0])
    return replay


@pytest.mark.slow
def test_four_writers_a_sampler_an_updater_and_a_saver(tmp_path):
    replay, stop, keys = started(), threading.Event(), []

    def write(writer):
        start = count = writer * 10**7 + 1
        while not stop.wait(SECONDS / 20_000) and count - start < 10**5:
            rows = pairs(count, 1 + count % 5 * (writer % 2))
            (replay.add, replay.extend)[writer % 2](
                rows if writer % 2 else (np.asarray, jax.device_put)[writer // 2](rows[0])
            )
            count += len(rows)
        return range(start, count)

    def sample():
        with replay.batches(64) as batches:
            while not stop.is_set():
                batch = jax.device_get(next(batches))
                assert batch.valid.all()
                assert not batch.data.sum(1).any()
                keys.append(batch.data)

    def update():
        while not stop.is_set():
            batch = replay.sample(64)
            replay.update_priorities(batch.ids, batch.weights)
            keys.append(np.asarray(batch.data))

    def save():
        while not stop.is_set():
            replay.save(tmp_path)
            stop.wait(1)

    with concurrent.futures.ThreadPoolExecutor(7) as pool:
        writers, others = [pool.submit(write, w) for w in range(4)], [pool.submit(f) for f in (sample, update, save)]
        deadline = time.monotonic() + 120
        while (len(keys) < 200 or len(replay) < 1000) and time.monotonic() < deadline:  # while programs are compiled
            time.sleep(0.1)
        time.sleep(SECONDS)
        stop.set()
        written, _ = [writer.result() for writer in writers], [other.result() for other in others]
    saved = jxr.Stateful(BUFFER)
    saved.load(tmp_path)
    numbers, earlier = held(replay)[1:, 0], held(saved)[1:, 0]
    assert [numbers[numbers // 10**7 == writer].tolist() for writer in range(4)] == [list(each) for each in written]
    assert earlier.tolist() == numbers[: len(earlier)].tolist()
    assert len({batch.tobytes() for batch in keys[-200:]}) == 200


def test_no_two_draws_share_a_key_while_another_thread_adds():
    replay, twin = started(), started()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        adding = pool.submit(lambda: [replay.add(row) for row in pairs(1, 300)])
        draws = list(pool.map(lambda _: replay.sample(4).data, range(100)))
    assert len(adding.result()) == 300
    assert not np.sum(draws, -1).any()
    assert held(replay).tolist() == pairs(0, 301).tolist()
    for _ in draws:
        twin.sample(4)
    assert replay.key == twin.key


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that raises a signal")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt inside a finalizer
@pytest.mark.slow
def test_two_hundred_interrupts_leave_each_call_whole():
    replay, rng, count, pending = started(), np.random.default_rng(0), 1, 0

    def turn(kind):
        nonlocal count, pending
        pending = (1, 3, 600, 1)[kind]
        rows = pairs(count, pending)
        replay.add(rows[0]) if kind == 0 else replay.extend(jax.device_put(rows) if kind == 3 else rows)
        count, pending = count + pending, 0
        batch = replay.sample(4)
        replay.update_priorities(batch.ids, batch.weights)
        replay.learn(reweighted, None, 4)

    for kind in [0, 1, 2, 3] * 2:
        turn(kind)

    def interrupt(*_):
        fired.append(True)
        raise KeyboardInterrupt

    previous, fired = signal.signal(signal.SIGALRM, interrupt), []
    try:
        for earlier in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3))
                for kind in itertools.islice(itertools.cycle(range(4)), (start := rng.integers(4)), start + 12):
                    turn(kind)
                while len(fired) == earlier:
                    time.sleep(0.001)
            except BaseException:  # the C code of NumPy and JAX turns some interrupts into other errors
                if len(fired) == earlier:
                    raise
            assert len(replay) in (count, count + pending)
            count, pending = len(replay), 0
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    np.testing.assert_array_equal(held(replay), pairs(0, count))


def drawing():
    return [thread for thread in threading.enumerate() if thread.name == "jaxreplay-batches"]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_wait_for_enough_and_are_drawn_ahead_in_order(prefetch):
    replay, twin = (jxr.Stateful(jxr.ItemBuffer(9, min_size=9)) for _ in range(2))
    twin.extend(np.arange(9))
    with replay.batches(5, prefetch=prefetch, replace=False) as batches:
        threading.Timer(0.05, lambda: [replay.add(value) for value in range(9)]).start()
        for _ in range(3):
            assert next(batches).data.tolist() == twin.sample(5, replace=False).data.tolist()
        for _ in range(prefetch):
            twin.sample(5, replace=False)
        until(lambda: replay.key == twin.key)
    assert not drawing()
    assert replay.key == twin.key
    assert list(batches) == []


def test_the_thread_ends_on_an_error_while_it_waits_and_when_it_is_dropped():
    replay = jxr.Stateful(jxr.ItemBuffer(9))
    with replay.batches(2):
        assert drawing()
    replay.add(0)
    with pytest.raises(ValueError, match="recent: expected at least 1"):
        next(replay.batches(2, recent=0))
    assert not drawing()
    next(replay.batches(2))
    gc.collect()
    until(lambda: not drawing())
