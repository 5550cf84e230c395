"""Relabelling beside a plain batch, and the queue and the mixture beside flashbax's.

Each is timed alone, and with a network that learns from the batch in the same step. A relabelled batch's time includes
the draw of future goals, and a function that writes them into four rows in five. Both queues make the same scatters
and gathers.
"""

import dataclasses
import warnings

import flashbax
import jax
import jax.numpy as jnp
from flashbax.buffers.mixer import make_mixer

import jaxreplay as jxr
from benchmarks.on_flashbax import flashbax_queue
from benchmarks.timing import Scanned, micros, print_table, race, ratio
from benchmarks.workloads import QUEUE, STEPS, Workload, example, fill, make_buffer, make_steps, our_queue, with_network

W = Workload()


def compare(ours, other, steps, rounds: int, heading: str, better: bool) -> dict:
    """`ours` and `other` each give a step and its state."""
    row = {}
    for suffix, wrap in {"": lambda *pair: pair, ", with a network": with_network}.items():
        times = race({"ours": Scanned(*wrap(*ours()), steps), "other": Scanned(*wrap(*other()), steps)}, rounds)
        pair = (times["other"], times["ours"]) if better else (times["ours"], times["other"])
        row[f"µs{suffix}"] = f"{micros(times['ours']):.0f} ({micros(times['other']):.0f})"
        row[heading + suffix] = f"{ratio(*pair):.2f}x"
    return row


def hindsight(envs: int, length: int | None, relabelled: bool):
    """A batch from a full buffer of episodes of one length, or of one that never ends. Nothing is added."""
    w = dataclasses.replace(W, envs=envs)
    buffer = make_buffer(w)

    def extend(carry, steps):
        time = carry[1] + 1 + jnp.indices(steps.reward.shape)[0]
        ends = time % (length or 2**30) == 0
        return buffer.extend(carry[0], steps.replace(terminated=ends, truncated=None)), time[-1, 0]

    def with_goal(step, goal):
        reached = jnp.abs(step.next_obs[:16] - goal[:16]).sum() < 1
        obs, next_obs = (jnp.concatenate([x[:16], goal[:16]]) for x in (step.obs, step.next_obs))
        return step.replace(obs=obs, next_obs=next_obs, reward=reached, terminated=reached)

    def step(state, inputs):
        if not relabelled:
            return state, buffer.sample(state, inputs[1], w.batch)
        sample_key, goal_key, share_key = jax.random.split(inputs[1], 3)
        batch = buffer.sample(state, sample_key, w.batch)
        goals, where = buffer.sample_goals(state, goal_key, batch.ids), jax.random.bernoulli(share_key, 0.8, (w.batch,))
        return state, buffer.relabel(state, batch, with_goal, goals.obs, where=where)

    return step, fill(extend, (buffer.init(example(w)), 0), w)[0]


def goals(rounds: int) -> None:
    def row(envs, length):
        contenders = (lambda: hindsight(envs, length, True)), (lambda: hindsight(envs, length, False))
        figures = compare(*contenders, jnp.zeros(STEPS), rounds, "over a plain batch", better=False)
        return {"envs": envs, "episode length": length or "endless"} | figures

    cases = [(envs, length) for envs in (64, 1) for length in (50, 1000, None)]
    print_table("A relabelled batch of 256, at capacity 2^20", (row(*case) for case in cases))


def our_mixture():
    buffer = make_buffer(W)
    mixture = jxr.Mixture([buffer] * 2, [1, 1])

    def step(states, inputs):
        states = states[0], buffer.add(states[1], inputs[0])
        return states, mixture.sample(states, inputs[1], W.batch)

    return step, tuple(fill(buffer.extend, buffer.init(example(W)), W) for _ in range(2))


def their_mixture():
    """Each buffer draws only its half. Unlike ours, the batch is not shuffled."""
    with warnings.catch_warnings(action="ignore"):
        buffer = flashbax.make_trajectory_buffer(W.envs, W.batch // 2, 1, 1, 1, max_length_time_axis=W.rows)
    mixer = make_mixer([buffer] * 2, W.batch, [1, 1])

    def extend(state, steps):
        return buffer.add(state, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps))

    def step(states, inputs):
        states = [states[0], extend(states[1], jax.tree.map(lambda leaf: leaf[None], inputs[0]))]
        return states, mixer.sample(states, inputs[1])

    return step, [fill(extend, buffer.init(example(W)), W) for _ in range(2)]


def queue_and_mixture(rounds: int) -> None:
    rows = {
        "`Queue`: add 256, take 256": (our_queue, flashbax_queue, make_steps(QUEUE, STEPS)),
        "`Mixture` of two: add 64, draw 256": (our_mixture, their_mixture, make_steps(W, STEPS)),
    }
    print_table(
        "Queue and mixture, at capacity 2^20",
        ({"step": name} | compare(*row, rounds, "against flashbax", better=True) for name, row in rows.items()),
    )
