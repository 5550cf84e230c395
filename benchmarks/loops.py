"""A Python loop around `Stateful`, beside the same loop around cpprb.

For eight updates without priorities, the manual's ratio is against cpprb's faster form, which draws once and scans over
the parts. Against eight draws it is 1.5x, in the same run.
"""

import dataclasses
import functools
import time
import types

import jax
import numpy as np

import jaxreplay as jxr
from benchmarks import network, on_cpprb
from benchmarks.bare import bare
from benchmarks.timing import called, micros, print_table, race, ratio
from benchmarks.workloads import ALPHA, BETA, EPSILON, STEPS, Workload, example, fill, make_buffer, make_steps

ATARI = Workload(True, (84, 84), "uint8", 2**15, envs=1, batch=256, stack=4, compact=True)
LOOPS = {
    "1 environment, uniform": Workload(envs=1),
    "16 environments, prioritized": Workload(prioritized=True, envs=16),
    "Atari, stacks of 4, prioritized": ATARI,
    "the same, batches of 32": dataclasses.replace(ATARI, batch=32),
}
UPDATES = 8  # in a step that makes many

learn = jax.jit(network.learn)


@jax.jit
def learn_from_parts(weights, *batch):
    """`UPDATES` updates, each on its part of one large batch."""
    parts = jax.tree.map(lambda leaf: leaf.reshape(UPDATES, -1, *leaf.shape[1:]), batch)
    return jax.lax.scan(lambda weights, part: network.learn(weights, *part), weights, parts)[0]


def loop(steps, add, train=None, finish=lambda: None):
    """A contender. After each step it waits for the new weights, as an actor must."""
    weights = network.initial_weights()

    def run():
        nonlocal weights
        for step in steps:
            add(step)
            if train:
                weights = train(weights).block_until_ready()
        jax.block_until_ready(finish())
        return STEPS

    return run


def full_replay(w: Workload) -> jxr.Stateful:
    replay = jxr.Stateful(buffer := make_buffer(w))
    replay.state = fill(buffer.extend, buffer.init(example(w)), w)
    return replay


def ours(w: Workload) -> dict:
    """By name, each form of the loop."""
    replay, steps = full_replay(w), on_cpprb.host_steps(w)

    def update(weights, batch, learn=network.learn):
        data = batch.data
        return learn(weights, data.obs, data.reward, data.next_obs, *[batch.weights] * w.prioritized)

    def in_one_program(weights, batch):
        """It also uses the fields that the network does not, or XLA would skip reading them."""
        return *update(weights, batch), (batch.data.action + batch.data.terminated).sum()

    def separately(weights):
        weights, errors = update(weights, batch := replay.sample(w.batch), learn)
        if w.prioritized:
            replay.update_priorities(batch.ids, errors)
        return weights

    def add(step):
        replay.add(jxr.Transition(**step, truncated=None))

    trainers = {
        "add": None,
        "separate": separately,
        "learn": lambda weights: replay.learn(in_one_program, weights, w.batch)[0],
        "many": lambda weights: replay.learn(in_one_program, weights, w.batch, times=UPDATES)[0],
    }
    if w.stack > 1:  # the network uses 32 pixels of a stack, and in one program XLA would read no others
        del trainers["learn"], trainers["many"]
    # Asking for the state sends the steps that were held back, so that they count too.
    forms = {name: loop(steps, add, train, lambda: replay.state) for name, train in trainers.items()}
    return forms if w.prioritized else forms | {"bare": least(w)}


def least(w: Workload):
    """One jitted call that scatters a step in one NumPy array, gathers a batch and learns, with no buffer around it."""
    step, (table, _) = bare(w)
    key, inputs = jax.random.PRNGKey(0), None

    @functools.partial(jax.jit, donate_argnums=0)
    def run(table, key, weights, row):
        (key, used), (obs, next_obs) = jax.random.split(key), jax.numpy.split(row[:, 1:], 2, 1)
        data = types.SimpleNamespace(reward=row[:, 0], obs=obs, next_obs=next_obs)
        return key, *step((table, weights), (data, used))[0]

    def add(data):
        nonlocal inputs
        inputs = np.concatenate([data["reward"][:, None], data["obs"], data["next_obs"]], 1)

    def train(weights):
        nonlocal key, table
        key, table, weights = run(table, key, weights, inputs)
        return weights

    return loop(on_cpprb.host_steps(w), add, train)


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


def theirs(w: Workload) -> dict:
    """cpprb's NumPy batch goes straight into the jitted update, which is faster than a `device_put` first."""
    peer, steps = with_stacks(w) if w.stack > 1 else (on_cpprb.make_cpprb(w), on_cpprb.host_steps(w))
    bulk = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
    for _ in range(w.rows // STEPS + 1):
        peer.add(**bulk)

    def once(weights):
        if not w.prioritized:
            batch = peer.sample(w.batch)
            return learn(weights, batch["obs"], batch["reward"], batch["next_obs"])[0]
        batch = peer.sample(w.batch, BETA)
        weights, errors = learn(weights, batch["obs"], batch["reward"], batch["next_obs"], batch["weights"])
        peer.update_priorities(batch["indexes"], np.abs(np.asarray(errors)))
        return weights

    def in_turn(weights):
        for _ in range(UPDATES):
            weights = once(weights)
        return weights

    def at_once(weights):
        """Without priorities no draw depends on an update, so one draw can serve them all."""
        batch = peer.sample(UPDATES * w.batch)
        return learn_from_parts(weights, batch["obs"], batch["reward"], batch["next_obs"])

    trainers = {"add": None, "once": once, "in turn": in_turn} | ({} if w.prioritized else {"at once": at_once})
    return {name: loop(steps, lambda step: peer.add(**step), train) for name, train in trainers.items()}


def python_loop(rounds: int) -> None:
    # By heading: our form, and those of cpprb's that do the same.
    columns = {
        "separate calls": ("separate", ["once"]),
        "`learn`": ("learn", ["once"]),
        f"`learn(times={UPDATES})`": ("many", ["in turn", "at once"]),
        "`add` alone": ("add", ["add"]),
        "a bare step": ("bare", ["once"]),
    }

    def row(name):
        us, them, row = ours(LOOPS[name]), theirs(LOOPS[name]) if on_cpprb.INSTALLED else {}, {"loop": name}
        for heading, (form, peers) in columns.items():
            if form not in us:
                row[heading] = ""
                continue
            times = race({"ours": us[form]} | {peer: them[peer] for peer in peers if peer in them}, rounds)
            own = times.pop("ours")
            cells = [f"{ratio(seconds, own):.2f}x ({micros(seconds):.0f})" for seconds in times.values()]
            row[heading] = ", ".join([f"{micros(own):.0f} µs", *cells])
        return row

    title = "A Python loop on `Stateful`: its µs, and how many times as fast as each form on cpprb (its µs)"
    print_table(title, map(row, LOOPS))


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
