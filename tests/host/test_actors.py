"""Calls that wait: the ratio of samples to inserts, timeouts and `close`."""

import concurrent.futures
import copy
import math
import pickle
import signal
import threading
import time

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.checkpoint import saving
from jaxreplay.host import waiting
from tests.buffers.support import steps

BUFFER = jxr.ItemBuffer(64, min_size=4)
LONG = 120  # seconds, after which a test has hung


@pytest.fixture(autouse=True)
def no_naps(monkeypatch):
    """A wait that nothing wakes then fails its test, rather than ending a moment late."""
    monkeypatch.setattr(waiting, "_NAP_SECONDS", 2 * LONG)


def started(buffer=BUFFER, **options):
    replay = jxr.Stateful(buffer, **{"samples_per_insert": 2, "tolerance": 8} | options)
    replay.extend(np.arange(20))  # these make it able to sample, so they do not count
    return replay


def times_until_it_waits(call):
    for count in range(100):
        try:
            call(timeout=0)
        except TimeoutError:
            return count
    raise AssertionError("It never waits.")


def draws_left(replay):
    return times_until_it_waits(lambda timeout: replay.sample(1, timeout=timeout))


def asleep(replay, count):
    deadline = time.monotonic() + LONG
    while len(replay._waiting._condition._waiters) < count:
        assert time.monotonic() < deadline
        time.sleep(0.002)


def waits(replay, call, *arguments, **options):
    """Makes a call in a thread, and gives a function for its result once it waits."""
    future, before = concurrent.futures.Future(), len(replay._waiting._condition._waiters)

    def run():
        try:
            future.set_result(call(*arguments, **options))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    asleep(replay, before + 1)
    return lambda: future.result(LONG)


def counted(carry, batch):
    return carry + batch.valid.sum(), None, None


@pytest.mark.parametrize("rate", [0.1, 2])
def test_a_call_waits_exactly_if_it_would_leave_the_band(rate):
    replay, rng, added, drawn = started(samples_per_insert=rate), np.random.default_rng(0), 0, 0
    outcomes = set()
    for turn in range(1500):
        mask, adds = rng.random(4) < 0.7, rng.random() < (0.97 if turn // 250 % 2 else 0.3)
        call, more_steps, more_rows = [
            (lambda: replay.sample(1, timeout=0), 0, 1),
            (lambda: replay.sample((2, 2), timeout=0), 0, 4),
            (lambda: replay.learn(counted, 0, 1, times=3, timeout=0), 0, 3),
            (lambda: replay.add(0, timeout=0), 1, 0),
            (lambda mask=mask: replay.add(0, mask=mask[0], timeout=0), mask[0], 0),
            (lambda mask=mask: replay.extend(np.arange(4), mask=mask, timeout=0), mask.sum(), 0),
        ][rng.integers(3) + 3 * adds]
        fits, key = abs(round(10 * rate) * (added + more_steps) - 10 * (drawn + more_rows)) <= 80, replay._key
        outcomes.add((adds, bool(fits)))
        if fits:
            call()
            added, drawn = added + int(more_steps), drawn + more_rows
        else:
            with pytest.raises(TimeoutError, match="samples_per_insert"):
                call()
            assert replay._key is key
    assert len(outcomes) == 4


def test_the_side_that_is_ahead_waits_for_the_other():
    replay = started()
    replay.sample(8)
    drawn = waits(replay, replay.sample, 4)
    replay.add(0), replay.add(0)
    assert drawn().valid.all()
    replay.extend(np.arange(4)), replay.extend(np.arange(4))
    added = waits(replay, replay.add, 0)
    assert len(replay) == 30
    replay.sample(4)
    added()
    assert len(replay) == 31


def test_small_calls_do_not_overtake_a_large_one_that_waits():
    replay = started()
    replay.add(0)
    added = waits(replay, replay.extend, np.arange(4))
    with pytest.raises(TimeoutError):
        replay.add(0, timeout=0)
    replay.sample(4)
    added()
    assert len(replay) == 25


def test_wrong_settings_and_calls_that_could_deadlock_are_refused():
    replay = started()
    for call in (lambda: replay.extend(np.arange(5)), lambda: replay.sample((3, 3)), lambda: next(replay.batches(9))):
        with pytest.raises(ValueError, match="more than tolerance=8"):
            call()
    with pytest.raises(ValueError, match="draws 9 rows"):
        replay.learn(counted, 0, 3, times=3)
    for timeout in (-1, math.nan):
        with pytest.raises(ValueError, match="timeout: expected"):
            replay.add(0, timeout=timeout)
    assert (len(replay), draws_left(replay)) == (20, 8)
    for options in ({"tolerance": None}, {"samples_per_insert": None}, {"buffer": jxr.Queue(32)}):
        with pytest.raises(TypeError, match="samples_per_insert"):
            started(**options)
    for options in ({"tolerance": 1}, {"tolerance": math.inf}, {"samples_per_insert": 0}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}: expected"):
            started(**options)


def test_writers_go_on_while_there_is_too_little_to_draw():
    replay = started(tolerance=64)
    drawn = waits(replay, replay.sample, 64, replace=False, timeout=math.inf)  # it finds 60 at most
    for _ in range(10):  # they are worth 80 rows
        replay.extend(np.arange(4), timeout=LONG)
    replay.close()
    with pytest.raises(RuntimeError, match="closed"):
        drawn()
    replay = started()
    replay.extend(np.arange(4))
    added = waits(replay, replay.add, 0)
    replay.buffer = jxr.ItemBuffer(64, min_size=30)
    added()
    assert times_until_it_waits(lambda timeout: replay.add(0, timeout=timeout)) == 5


def test_clear_starts_the_count_anew():
    replay = started()
    replay.extend(np.arange(4))
    added = waits(replay, replay.add, 0)
    replay.clear(), added()
    with pytest.raises(jxr.NotEnoughData):
        replay.sample(1)
    replay.extend(np.arange(20))
    assert draws_left(replay) == 8


def test_checkpoints_and_copies_keep_the_count(tmp_path):
    replay, loaded = started(), started()
    replay.sample(4), replay.add(0), replay.save(tmp_path)
    loaded.load(tmp_path)
    copies = [copy.copy(replay), copy.deepcopy(replay), pickle.loads(pickle.dumps(replay))]
    assert [draws_left(each) for each in (loaded, *copies, replay)] == [6] * 5
    plain = jxr.Stateful(BUFFER)
    plain.load(tmp_path), plain.sample(9), plain.save(tmp_path)
    loaded.load(tmp_path)
    assert draws_left(loaded) == 8


def test_a_learn_of_separate_calls_waits_once_for_all_its_rounds():
    replay, rounds = started(batch_device=jax.devices()[1]), []
    replay.sample(4)
    with pytest.raises(TimeoutError):
        replay.learn(counted, 0, 2, times=3, timeout=0)

    def meddled(carry, batch):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            rounds.append(pool.submit(draws_left, replay).result())  # another learner gets only what is not reserved
        return counted(carry, batch)

    learned = waits(replay, replay.learn, meddled, 0, 2, times=4)
    replay.extend(np.arange(3))
    assert (int(learned()[0]), sum(rounds), draws_left(replay)) == (8, 2, 0)


@pytest.mark.slow
def test_every_way_of_drawing_and_adding_counts():
    replay = jxr.Stateful(jxr.EpisodeBuffer(16, 4, num_envs=2), samples_per_insert=1, tolerance=6)
    replay.extend(steps([1, 2], terminated=[0, 1]), env=0)
    replay.add(steps([1, 1])), replay.add(steps(2), env=1), replay.sample_steps((2, 2))
    assert draws_left(replay) == 5
    replay = jxr.Stateful(jxr.RankedBuffer(4), samples_per_insert=1, tolerance=6)
    replay.add(0, scores=1.0), replay.extend(np.arange(3), scores=np.zeros(3), mask=[1, 0, 1])
    assert draws_left(replay) == 8


def test_batches_obey_the_ratio_and_end_at_close():
    replay = started()
    with replay.batches(4) as batches:
        next(batches), next(batches)
        asleep(replay, 1)
    with replay.batches(4, prefetch=3) as batches:
        asleep(replay, 1)
        replay.extend(np.arange(2))
        next(batches), asleep(replay, 1)
        replay.close()
        assert list(batches) == []


def test_a_draw_with_a_timeout_waits_for_data():
    replay = jxr.Stateful(BUFFER)
    for call in (lambda **options: replay.sample(4, **options), lambda **o: replay.learn(counted, 0, 4, **o)):
        with pytest.raises(jxr.NotEnoughData):
            call()
        with pytest.raises(TimeoutError, match="enough to draw from"):
            call(timeout=0.01)
    learned = waits(replay, replay.learn, counted, 0, 4, timeout=math.inf)
    distinct = waits(replay, replay.sample, 6, replace=False, timeout=math.inf)
    for value in range(6):
        replay.add(value)
    assert (int(learned()[0]), sorted(distinct().data.tolist())) == (4, list(range(6)))
    with pytest.raises(jxr.NotEnoughData):  # it could never be drawn
        replay.sample(65, replace=False, timeout=math.inf)
    with pytest.raises(jxr.NotEnoughData):  # nor could this
        replay.sample(6, replace=False, recent=5, timeout=1)
    with pytest.raises(TimeoutError):  # but this could
        replay.sample(7, replace=False, recent=7, timeout=0)


def test_a_queue_with_timeouts_passes_every_entry_on_in_order():
    queue = jxr.Stateful(jxr.Queue(4))
    taken = waits(queue, queue.take, 2, timeout=math.inf)
    queue.add(0), queue.add(1)
    assert taken().data.tolist() == [0, 1]
    with pytest.raises(TimeoutError, match="entries"):
        queue.take(2, partial=True, timeout=0.01)
    queue.extend(np.arange(2, 6))
    with pytest.raises(ValueError, match="room for 0"):
        queue.add(6)
    with pytest.raises(TimeoutError, match="room"):
        queue.add(6, timeout=0.01)
    with pytest.raises(ValueError, match="got 5"):
        queue.extend(np.arange(5), timeout=math.inf)
    with pytest.raises(ValueError, match="never be taken"):
        queue.take(5, timeout=math.inf)
    added = waits(queue, queue.extend, np.arange(6, 8), timeout=math.inf)
    assert queue.take(2).data.tolist() == [2, 3]
    added(), queue.close()
    assert [queue.take(2, timeout=math.inf).data.tolist() for _ in range(2)] == [[4, 5], [6, 7]]
    with pytest.raises(RuntimeError, match="closed"):
        queue.take(2, timeout=math.inf)


def test_close_wakes_every_waiter_and_keeps_the_data():
    replay = started()
    replay.add(0), replay.extend(np.arange(3))
    waiters = [waits(replay, replay.add, 0), waits(replay, replay.extend, np.arange(2), timeout=LONG)]
    replay.close()
    for call in (*waiters, lambda: replay.sample(1), lambda: replay.learn(counted, 0, 1)):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    assert (len(replay), draws_left(copy.copy(replay))) == (24, 16)
    plain = jxr.Stateful(BUFFER)
    plain.add(0), plain.close()
    with pytest.raises(RuntimeError, match="closed"):
        plain.add(0)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs a signal to one thread")
@pytest.mark.parametrize("name", ["add", "sample", "learn", "take", "batches"])
def test_ctrl_c_ends_a_wait_in_which_a_handler_can_save(name, monkeypatch):
    replay, saved = jxr.Stateful(jxr.Queue(4)) if name == "take" else started(), []
    before, call = {
        "add": (lambda: replay.extend(np.arange(4)), lambda: replay.add(0)),
        "sample": (lambda: replay.sample(8), lambda: replay.sample(1)),
        "learn": (lambda: replay.sample(8), lambda: replay.learn(counted, 0, 1)),
        "take": (lambda: replay.add(0), lambda: replay.take(2, timeout=math.inf)),
        "batches": (lambda: replay.sample(8), lambda: first(replay.batches(1))),
    }[name]

    def first(batches):
        with batches:
            next(batches)

    def handler(*_):
        replay.save("unused")
        raise KeyboardInterrupt

    def press():
        asleep(replay, 1), time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(saving, "save_with_notes", lambda _, state, __, local: saved.append(state.count_items()))
    before()
    size, previous = len(replay), signal.signal(signal.SIGINT, handler)
    try:
        threading.Thread(target=press, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert saved == [size]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # the lock is free, and the call has left the line
        calls = [
            lambda: replay.add(0, timeout=0),
            lambda: (replay.take if name == "take" else replay.sample)(2, timeout=0),
        ]
        for later in calls[:: -1 if name == "add" else 1]:
            pool.submit(later).result(LONG)
