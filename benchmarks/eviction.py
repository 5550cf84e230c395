"""The buffers that keep other entries than the newest: a reservoir at two capacities, and a round of PLR.

jaxued sorts the scores for each add.
"""

from unittest import mock

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from benchmarks.network import initial_weights, learn
from benchmarks.timing import Scanned, micros, print_table, race, ratio
from benchmarks.workloads import STEPS, Workload, example, make_steps

RESERVOIR, LEVELS = Workload(), Workload(capacity=4000, envs=32, batch=32)
TEMPERATURE, STALENESS = 0.3, 0.3


def reservoir_steps(capacity: int, draws: bool) -> Scanned:
    """It starts full, and a step first sets its count back, so that it always keeps about half of what comes."""
    buffer, steps = jxr.Reservoir(capacity), make_steps(RESERVOIR, STEPS)
    add, state = jax.jit(buffer.add, donate_argnums=0), buffer.init(example(RESERVOIR))
    for _ in range(2 * capacity // steps.reward.size):
        state = add(state, steps, key=jax.random.key(0))
    clock = jax.device_get(state.clock)

    def step(carry, inputs):
        add_key, sample_key = jax.random.split(inputs[1])
        state = buffer.add(carry[0].replace(clock=clock), inputs[0], key=add_key)
        if not draws:
            return (state, carry[1]), None
        batch = buffer.sample(state, sample_key, RESERVOIR.batch)
        return (state, learn(carry[1], batch.data.obs, batch.data.reward, batch.data.next_obs)[0]), batch

    return Scanned(step, (state, initial_weights()), steps)


def reservoir(rounds: int) -> None:
    def row(name, draws):
        times = race({bits: reservoir_steps(2**bits, draws) for bits in (14, 22)}, rounds)
        return {"step": name} | {f"µs at 2^{bits}": f"{micros(seconds):.0f}" for bits, seconds in times.items()}

    rows = row("add 64", False), row("add 64, draw 256 and learn", True)
    print_table("`Reservoir` (32 float32)", rows)


def scored(weights, levels, key):
    """One update on these levels, and their scores. The noise keeps new levels able to beat those that are held."""
    weights, errors = learn(weights, levels.obs, levels.reward, levels.next_obs)
    return weights, jnp.abs(errors) + 10 * jax.random.uniform(key, errors.shape)


def our_round(levels):
    buffer = jxr.RankedBuffer(LEVELS.capacity, temperature=TEMPERATURE, staleness=STALENESS)

    def step(carry, inputs):
        (state, weights), keys = carry, jax.random.split(inputs[1], 3)
        weights, scores = scored(weights, inputs[0], keys[0])
        state = buffer.add(state, inputs[0], scores=scores)
        batch = buffer.sample(state, keys[1], LEVELS.batch)
        weights, scores = scored(weights, batch.data, keys[2])
        return (buffer.update_scores(state, batch.ids, scores), weights), batch.data

    return step, (buffer.add(buffer.init(example(LEVELS)), levels, scores=levels.reward), initial_weights())


def jaxued_round(levels):
    """Its own `sample_replay_levels` sorts once for each level, so this draws them all from one `level_weights`."""
    from jaxued.level_sampler import LevelSampler

    settings = {"staleness_coeff": STALENESS, "prioritization_params": {"temperature": TEMPERATURE}}
    peer = LevelSampler(LEVELS.capacity, **settings)

    def step(carry, inputs):
        (state, weights), keys = carry, jax.random.split(inputs[1], 3)
        weights, scores = scored(weights, inputs[0], keys[0])
        state, _ = peer.insert_batch(state, inputs[0], scores)
        index = jax.random.choice(keys[1], LEVELS.capacity, (LEVELS.batch,), p=peer.level_weights(state))
        weights, scores = scored(weights, drawn := peer.get_levels(state, index), keys[2])
        return (peer.update_batch(state, index, scores), weights), drawn

    return step, (peer.insert_batch(peer.initialize(example(LEVELS)), levels, levels.reward)[0], initial_weights())


def level_replay(rounds: int) -> None:
    steps = make_steps(LEVELS, LEVELS.rows)
    levels = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), steps)
    with mock.patch.object(jax, "tree_map", jax.tree.map, create=True):  # which jaxued 0.0.1 still calls
        contenders = {"ours": Scanned(*our_round(levels), steps), "jaxued": Scanned(*jaxued_round(levels), steps)}
    times = race(contenders, rounds)
    row = {f"{name} µs": f"{micros(seconds):,.0f}" for name, seconds in times.items()}
    row["against jaxued"] = f"{ratio(times['jaxued'], times['ours']):.1f}x"
    print_table("A round of Prioritized Level Replay: 4,000 levels, 32 adds, a draw of 32 and their rescoring", [row])
