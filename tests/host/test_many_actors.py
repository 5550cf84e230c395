"""Eight writers, two learners and a saver at a fixed ratio. `STRESS_SECONDS=60` lengthens the first test."""

import concurrent.futures
import math
import os
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.host import ratio, waiting
from tests.buffers.support import steps

SECONDS = float(os.environ.get("STRESS_SECONDS", "4"))
LONG = 120  # seconds, after which a test has hung


@pytest.mark.slow
def test_eight_writers_two_learners_and_a_saver(tmp_path, monkeypatch):
    writers, most, rate, tolerance = 8, 2**15 * math.ceil(SECONDS / 4 + 1), 4, 128
    buffer = jxr.TransitionBuffer(writers * most, num_envs=writers, sampler=jxr.Prioritized(), min_size=100)
    replay, sizes = jxr.Stateful(buffer, samples_per_insert=rate, tolerance=tolerance), []
    replay.init(steps(0))
    monkeypatch.setattr(waiting, "_NAP_SECONDS", 2 * LONG)  # a wait that nothing wakes then shows as a deadlock
    count = ratio.Ratio.drawn

    def noting(self, rows):  # it runs under the lock, and asks the store itself how many steps there are
        sizes.append((len(replay), rows))
        count(self, rows)

    monkeypatch.setattr(ratio.Ratio, "drawn", noting)

    def until_closed(call):
        total = 0
        with pytest.raises(RuntimeError, match="closed"):  # noqa: PT012
            while True:
                total += call(total)
        return total

    def write(env):
        def call(done):
            assert done + 32 <= most
            obs = env * most + done + np.arange((1, 1, 1, 3, 8, 8, 20, 32)[env])
            if env == 0:
                replay.add(steps(np.full(writers, obs[0])), mask=np.arange(writers) == 0)
            elif env < 3:
                replay.add(steps(obs[0]), env=env)
            else:
                replay.extend(jax.device_put(steps(obs)) if env == 4 else steps(obs), env=env)
            return len(obs)

        return until_closed(call)

    def update(carry, batch):
        return carry + (batch.valid & (batch.data.next_obs == batch.data.obs + 1)).sum(), batch.weights, None

    def prefetch():
        with replay.batches((2, 16)) as batches:
            return sum(int(update(0, jax.device_get(batch))[0]) for batch in batches)

    def save():
        while not stop.wait(1):
            replay.save(tmp_path)
        replay.save(tmp_path)

    stop = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(writers + 3) as pool:
        try:
            adding, saver = [pool.submit(write, env) for env in range(writers)], pool.submit(save)
            learn = lambda _: int(replay.learn(update, 0, 32, times=4, timeout=math.inf)[0])  # noqa: E731
            learners, end = [pool.submit(until_closed, learn), pool.submit(prefetch)], math.inf
            while time.monotonic() < end:  # the time counts from when the programs are compiled
                before, deadline = len(sizes), time.monotonic() + LONG
                while len(sizes) < before + 100:
                    assert time.monotonic() < deadline, "It has deadlocked."
                    assert not [each.result() for each in (*adding, *learners, saver) if each.done()]
                    time.sleep(0.05)
                end = min(end, time.monotonic() + SECONDS)
        finally:
            replay.close(), stop.set()
        written, rows = [each.result(LONG) for each in adding], [each.result(LONG) for each in learners]
        saver.result(LONG)

    size, drawn = np.array(sizes).T
    assert min(*written, *rows) > 0
    assert sum(rows) == drawn.sum()
    # The count starts with the write that reaches min_size, so at 100 to 131 steps.
    after, before = rate * size - drawn.cumsum(), rate * size - drawn.cumsum() + drawn
    assert any(before.max() - tolerance <= rate * start <= after.min() + tolerance for start in range(100, 132))
    loaded = jxr.Stateful(buffer)
    loaded.load(tmp_path)
    held = jax.device_get(loaded.history())
    for env, total in enumerate(written):
        np.testing.assert_array_equal(held.data.obs[held.valid[:, env], env], env * most + np.arange(total))
    print(f"steps {written}, rows {rows}")


NEVER_CLOSED = """
import atexit, signal, sys, threading
import jaxreplay as jxr

signal.signal(signal.SIGINT, signal.default_int_handler)
replay = jxr.Stateful(jxr.ItemBuffer(64), samples_per_insert=2, tolerance=8)
replay.add(0)
started, ended = threading.Semaphore(0), []

def for_ever(call):
    try:
        call(), started.release()
        while True:
            call()
    finally:
        ended.append(call)

batches = replay.batches(4)
for call in [lambda: replay.add(0)] * 8 + [lambda: replay.sample(4), lambda: next(batches)]:
    threading.Thread(target=for_ever, args=[call]).start()
atexit.register(lambda: print(len(ended), "threads ended"))
for _ in range(10):
    started.acquire()
while True:
    replay.save(sys.argv[1])
    print("saved", flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
def test_one_ctrl_c_ends_them_all_without_a_close(tmp_path):
    command = [sys.executable, "-c", NEVER_CLOSED, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as program:
        try:
            assert program.stdout.readline() == "saved\n"
            program.send_signal(signal.SIGINT)
            output, errors = program.communicate(timeout=LONG)
        finally:
            program.kill()
    assert (program.returncode, output.splitlines()[-1]) == (-signal.SIGINT, "10 threads ended"), errors
    jxr.Stateful(jxr.ItemBuffer(64)).load(tmp_path)
