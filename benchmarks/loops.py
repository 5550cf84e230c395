"""A Python loop around `Stateful`, beside the same loop around cpprb."""

import dataclasses
import time

import jax
import numpy as np

import jaxreplay as jxr
from benchmarks import network, on_cpprb
from benchmarks.timing import called, micros, print_table, race, ratio
from benchmarks.workloads import ALPHA, BETA, EPSILON, STEPS, Workload, example, fill, make_buffer, make_steps

ATARI = Workload(True, (84, 84), "uint8", 2**15, envs=1, batch=256, stack=4, compact=True)
LOOPS = {
    "1 environment, uniform": Workload(envs=1),
    "16 environments, prioritized": Workload(prioritized=True, envs=16),
    "Atari, stacks of 4, prioritized": ATARI,
    "the same, batches of 32": dataclasses.replace(ATARI, batch=32),
}


learn = jax.jit(network.learn)


def full_replay(w: Workload) -> jxr.Stateful:
    replay = jxr.Stateful(buffer := make_buffer(w))
    replay.state = fill(buffer.extend, buffer.init(example(w)), w)
    return replay


def ours(w: Workload):
    """The whole loop, and the same with only its adds."""
    replay, steps, weights = full_replay(w), on_cpprb.host_steps(w), network.initial_weights()

    def add(step):
        replay.add(jxr.Transition(**step, truncated=None))

    def whole():
        nonlocal weights
        for step in steps:
            add(step)
            batch = replay.sample(w.batch)
            weights, errors = learn(weights, batch.data.obs, batch.data.reward, batch.data.next_obs)
            if w.prioritized:
                replay.update_priorities(batch.ids, errors)
        jax.block_until_ready((weights, replay.state))
        return STEPS

    def adds():
        for step in steps:
            add(step)
        jax.block_until_ready(replay.state)  # the writes that were held back count too
        return STEPS

    return whole, adds


def with_stacks(w: Workload):
    """cpprb takes whole stacks with the frames last, and stores each frame once."""
    import cpprb

    frames = {"shape": (*w.obs_shape, w.stack), "dtype": w.obs_dtype}
    fields = {"obs": frames, "action": {"dtype": np.int32}, "reward": {}, "terminated": {"dtype": bool}}
    peer = cpprb.PrioritizedReplayBuffer(
        w.capacity, fields, alpha=ALPHA, eps=EPSILON, next_of="obs", stack_compress="obs"
    )
    steps, obs = on_cpprb.host_steps(w), np.asarray(make_steps(w, STEPS).obs)
    stacks = np.stack([np.roll(obs, back, 0) for back in reversed(range(w.stack))], -1)
    return peer, [step | {"obs": stacks[t], "next_obs": stacks[(t + 1) % STEPS]} for t, step in enumerate(steps)]


def theirs(w: Workload):
    peer, steps = with_stacks(w) if w.stack > 1 else (on_cpprb.make_cpprb(w), on_cpprb.host_steps(w))
    weights, options = network.initial_weights(), {"beta": BETA} if w.prioritized else {}
    bulk = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
    for _ in range(w.rows // STEPS + 1):
        peer.add(**bulk)

    def whole():
        nonlocal weights
        for step in steps:
            peer.add(**step)
            sample = peer.sample(w.batch, **options)
            ids, batch = sample.pop("indexes", None), jax.device_put(sample)
            weights, errors = learn(weights, batch["obs"], batch["reward"], batch["next_obs"])
            if w.prioritized:
                peer.update_priorities(ids, np.abs(np.asarray(errors)))
        jax.block_until_ready(weights)
        return STEPS

    def adds():
        for step in steps:
            peer.add(**step)
        return STEPS

    return whole, adds


def python_loop(rounds: int) -> None:
    def row(name):
        sides = {"ours": ours(LOOPS[name])} | ({"cpprb": theirs(LOOPS[name])} if on_cpprb.INSTALLED else {})
        row = {"loop": name}
        for index, part in enumerate(("step", "`add` alone")):
            times = race({side: runs[index] for side, runs in sides.items()}, rounds)
            row[f"{part} µs"] = " / ".join(f"{micros(seconds):.0f}" for seconds in times.values())
            if on_cpprb.INSTALLED:
                row[f"{part} against cpprb"] = f"{ratio(times['cpprb'], times['ours']):.2f}x"
        return row

    print_table("A Python loop that adds, samples, learns and updates: `Stateful` / cpprb", map(row, LOOPS))


def prefetch(rounds: int) -> None:
    def row(name):
        w = LOOPS[name]
        replay = full_replay(w)
        alone = micros(race({"draw": called(replay.sample, w.batch)}, rounds)["draw"])
        # Large batches take longer when several are alive, since each then gets memory that was never touched.
        with replay.batches(w.batch) as batches:
            seconds = micros(race({"draw": called(next, batches)}, rounds)["draw"]) / 1e6
        row = {"loop": name, "`sample` µs": f"{alone:.0f}", "a draw in the background µs": f"{seconds * 1e6:.0f}"}
        for ahead in (0, 2):
            with replay.batches(w.batch, prefetch=ahead) as batches:
                next(batches)
                waited, start = 0.0, time.perf_counter()
                while (asked := time.perf_counter()) < start + rounds / 10:
                    next(batches)
                    waited += time.perf_counter() - asked
                    time.sleep(seconds)
                row[f"waiting with prefetch={ahead}"] = f"{waited / (asked - start):.0%}"
        return row

    print_table("A learner whose step, on another device, is as long as a draw in the background", map(row, LOOPS))
