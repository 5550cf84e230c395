"""`OnDisk` beside `Stateful`, with 84 x 84 frames in stacks of 4, on the CPU and each case in a process of its own.

It reads Linux's counters, and needs 25 GB of room in the temporary folder and 16 GB of memory. A process's own memory
is its anonymous memory. That leaves out the page cache, which the system takes back when it needs it.

TorchRL takes part if it is installed. Its storage is indexed directly with five consecutive frames for each row, which
is its fastest form. That skips its samplers, knows no episode's end, and copies five frames where we copy eight.
"""

import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import os
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import jax

import jaxreplay as jxr
from benchmarks import network
from benchmarks.memory import fresh_processes
from benchmarks.timing import called, micros, print_table, race, ratio
from benchmarks.workloads import Workload, make_buffer, make_steps

FRAME, CHUNK = 84 * 84, 32  # bytes, and the steps of each environment in one `extend`

learn, WEIGHTS = jax.jit(network.learn), network.initial_weights()


def atari(gigabytes: float) -> Workload:
    return Workload(False, (84, 84), "uint8", int(gigabytes * 1e9 / FRAME) // 8 * 8, envs=8, stack=4, compact=True)


def feed(replay, w: Workload, share: float = 1.0) -> None:
    """Adds this share of the capacity."""
    steps = jax.device_get(make_steps(w, CHUNK))
    for _ in range(round(share * w.rows / CHUNK)):
        replay.extend(steps)


def train(replay, batch_size: int) -> jax.Array:
    data = replay.sample(batch_size).data
    return learn(WEIGHTS, data.obs, data.reward, data.next_obs)[0].block_until_ready()


def seconds(function, *args) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def counter(file: str, name: str) -> int:
    return int(re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[1])


@contextlib.contextmanager
def own_memory() -> Iterator[list[int]]:
    """The process's anonymous bytes, every 10 ms. Linux keeps no peak of those."""
    readings, done = [], threading.Event()

    def watch():
        while not done.wait(0.01):
            readings.append(1024 * counter("status", "RssAnon"))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield readings
        finally:
            done.set()
    watcher.result()


def save_times(replay, w: Workload, *path: str) -> float:
    """The median time of three saves, each after 1% of new steps."""
    times = []
    for _ in range(3):
        feed(replay, w, 0.01)
        times.append(seconds(replay.save, *path))
    return statistics.median(times)


def on_disk(gigabytes: float) -> tuple[int, float, float]:
    """The peak growth of memory, and the bytes and seconds of a save."""
    for w in atari(0.02), atari(gigabytes):  # the first loads the compiler and Orbax, whose memory is not the replay's
        with (
            tempfile.TemporaryDirectory() as path,
            own_memory() as readings,
            jxr.OnDisk(make_buffer(w), path) as replay,
        ):
            feed(replay, w)
            for _ in range(100):
                train(replay, 32)
            replay.save()
            before = counter("io", "write_bytes")
            spent = save_times(replay, w)
            written = (counter("io", "write_bytes") - before) / 3
    return max(readings) - readings[0], written, spent


def in_memory(gigabytes: float) -> float:
    feed(replay := jxr.Stateful(make_buffer(w := atari(gigabytes))), w)
    with tempfile.TemporaryDirectory() as path:
        return save_times(replay, w, path)


def storing(pool: concurrent.futures.Executor, gigabytes: float) -> dict:
    growth, written, spent = pool.submit(on_disk, gigabytes).result()
    whole = pool.submit(in_memory, gigabytes).result()
    return {
        "frames": f"{gigabytes} GB",
        "own memory": f"{growth / 1e6:.0f} MB, {growth / gigabytes / 1e9:.1%}",
        "bytes a step": f"{growth / atari(gigabytes).capacity:.0f}",
        "written for 1% of new steps and a save": f"{written / gigabytes / 1e9:.2%}",
        "s of that save (`Stateful.save`)": f"{spent:.2f} ({whole:.1f})",
        "times as fast": f"{whole / spent:.0f}x",
    }


def on_torchrl(w: Workload, path: str):
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage

    storage, steps = LazyMemmapStorage(w.capacity, scratch_dir=path), jax.device_get(make_steps(w, CHUNK))
    fields = {name: torch.tensor(getattr(steps, name)).flatten(0, 1) for name in ("obs", "action", "reward")}
    for rows in torch.arange(w.capacity).split(CHUNK * w.envs):
        storage.set(rows, TensorDict(fields, CHUNK * w.envs)[: len(rows)])
    from_frames = jax.jit(lambda weights, obs, reward: network.learn(weights, obs[:, :4], reward[:, 3], obs[:, 1:])[0])

    def step():
        data = storage.get(torch.randint(w.capacity - 4, (w.batch, 1)) + torch.arange(5))
        return from_frames(WEIGHTS, data["obs"].numpy(), data["reward"].numpy())

    return called(step)


def cold_draw(w: Workload, path: str) -> float:
    """The median of the first five draws after the frames have been dropped from the page cache."""
    with open(Path(path, "observations-0.bin")) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with jxr.OnDisk(make_buffer(w), path) as replay:
        train(replay, 1)
        return statistics.median(seconds(train, replay, w.batch) for _ in range(5))


def drawing(w: Workload, rounds: int) -> dict:
    with tempfile.TemporaryDirectory() as path, tempfile.TemporaryDirectory() as other_path:
        with jxr.OnDisk(make_buffer(w), path) as ours:
            replays = {"disk": ours, "memory": jxr.Stateful(make_buffer(w))}
            for replay in replays.values():
                feed(replay, w)
            ours.save()
            contenders = {name: called(train, replay, w.batch) for name, replay in replays.items()}
            if importlib.util.find_spec("torchrl"):
                contenders["torchrl"] = on_torchrl(w, other_path)
            os.sync()  # or the system would write the files while the draws are timed
            times = race(contenders, rounds)
        cold = [cold_draw(w, path) for _ in range(3)]
    return {
        "batch": w.batch,
        "µs": f"{micros(times['disk']):.0f}",
        "over `Stateful`": f"{ratio(times['disk'], times['memory']):.2f}x",
        "over TorchRL": f"{ratio(times['disk'], times['torchrl']):.2f}x" if "torchrl" in times else "not installed",
        "µs with a cold cache": f"{micros(cold):.0f}",
    }


def disk(rounds: int) -> None:
    with fresh_processes() as pool:
        print_table("`OnDisk`: memory and saves", (storing(pool, gigabytes) for gigabytes in (1, 10)))
        cases = (dataclasses.replace(atari(1), batch=batch) for batch in (32, 256))
        print_table("`OnDisk`: a draw and an update", (pool.submit(drawing, w, rounds).result() for w in cases))
