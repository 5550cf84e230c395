"""Replay steps beside their peers, and what each option of ours costs.

With sequences, the network is two fifths of our step, and most of the rest is waiting for memory. So it is with large
batches, where we read `obs` and `next_obs` from two tables.

Each fused kernel has a fixed cost to compile. With priorities we have more than flashbax, since we also follow
episodes, ids and pending items.
"""

import dataclasses
import functools

import jax

import jaxreplay as jxr
from benchmarks.on_flashbax import flashbax_layouts
from benchmarks.timing import Scanned, called, micros, print_table, race, ratio
from benchmarks.workloads import (
    LARGE_BATCHES,
    STEPS,
    WORKLOADS,
    Workload,
    example,
    make_buffer,
    make_steps,
    network_alone,
    ours,
    over_seeds,
)


def compare(name: str, w: Workload, rounds: int) -> dict:
    steps = make_steps(w, STEPS if w.batch * w.seeds < 4096 else 16)

    def from_scratch(step, state):
        jax.clear_caches()  # or the time to compile would leave out what filling the state has traced
        return Scanned(*over_seeds(step, state, w.seeds), steps)

    glues = flashbax_layouts(w)
    contenders = {"ours": from_scratch(*ours(w))} | {glue: from_scratch(*make()) for glue, make in glues.items()}
    contenders["network"] = from_scratch(*network_alone(w))
    times = race(contenders, rounds)
    best = min(glues, key=lambda glue: micros(times[glue]))
    us, them, least = contenders["ours"], contenders[best], contenders["successor"].state_bytes
    slots = w.capacity * w.seeds
    return {
        "workload": name,
        "against flashbax": f"{ratio(times[best], times['ours']):.2f}x",
        "µs (flashbax)": f"{micros(times['ours']):,.0f} ({micros(times[best]):,.0f})",
        "the network's µs": f"{micros(times['network']):.0f}",
        "bytes a step (flashbax)": f"{us.state_bytes / slots:,.0f} ({least / slots:,.0f})",
        "scratch kB (flashbax)": f"{us.scratch_bytes / 1e3:,.0f} ({them.scratch_bytes / 1e3:,.0f})",
    }


def workloads(rounds: int) -> None:
    print_table("Replay steps", (compare(name, w, rounds) for name, w in (WORKLOADS | LARGE_BATCHES).items()))


def compiling(rounds: int) -> None:
    def row(name):
        w, steps = WORKLOADS[name], make_steps(WORKLOADS[name], STEPS)
        sides, seconds, kernels = {"ours": ours(w), "flashbax": flashbax_layouts(w)["successor"]()}, {}, {}
        for side, pair in [*sides.items()] * max(rounds // 3, 1):
            jax.clear_caches()
            step = Scanned(*pair, steps)
            seconds.setdefault(side, []).append(step.compile_seconds)
            kernels[side] = step.compiled.as_text().count(" fusion(")
        return {
            "workload": name,
            "over flashbax's": f"{ratio(seconds['ours'], seconds['flashbax']):.2f}x",
            "s (flashbax)": "{:.1f} ({:.1f})".format(*(micros(each) / 1e6 for each in seconds.values())),
            "fusions (flashbax)": "{} ({})".format(*kernels.values()),
        }

    names = "uniform", "prioritized", "prioritized 3-step", "Rainbow, compact"
    print_table("Tracing and compiling a step", map(row, names))


def option_steps(capacity: int):
    """By name, a function that gives a step and a full state."""
    w = Workload(capacity=capacity, obs_shape=(4,))
    p, uniform = dataclasses.replace(w, prioritized=True), make_buffer(w)
    padded = jxr.SequenceBuffer(capacity, 64, num_envs=w.envs, sampler=jxr.Prioritized())
    episodes = jxr.EpisodeBuffer(capacity, 64, num_envs=w.envs)

    def sampling(**options):
        return lambda state, key: uniform.sample(state, key, w.batch, **options)

    return {
        "uniform": lambda: ours(w),
        "`replace=False`": lambda: ours(w, uniform, sampling(replace=False)),
        "`recent=32`": lambda: ours(w, uniform, sampling(recent=32)),
        "`size` after each add": lambda: (lambda s, x: (s := uniform.add(s, x[0]), uniform.size(s)), ours(w)[1][0]),
        "prioritized": lambda: ours(p),
        '`max_over="buffer"`': lambda: ours(p, make_buffer(p, max_over="buffer")),
        "prioritized padded sequences": lambda: ours(dataclasses.replace(w, batch=32), padded),
        "`sample_steps`": lambda: ours(w, episodes, functools.partial(episodes.sample_steps, batch_size=w.batch)),
    }


def options(rounds: int) -> None:
    steps, capacities = make_steps(Workload(obs_shape=(4,)), STEPS), {"µs at 2^14": 2**14, "µs at 2^22": 2**22}

    def row(name):
        times = race({c: Scanned(*option_steps(n)[name](), steps) for c, n in capacities.items()}, rounds)
        return {"option": name} | {column: f"{micros(seconds):.0f}" for column, seconds in times.items()}

    print_table("Options (4 float32, 64 environments)", map(row, option_steps(2**14)))


def writes(rounds: int) -> None:
    def single_adds(words, capacity):
        buffer, items = jxr.ItemBuffer(capacity), jax.numpy.ones((1000, words))

        def step(state, inputs):
            state = buffer.add(state, inputs[0])
            return state, buffer.newest(state, 1).data

        return Scanned(step, buffer.init(items[0]), items)

    def small(words):
        times = race({capacity: single_adds(words, capacity) for capacity in (10**3, 10**6)}, rounds)
        return {"item bytes": 4 * words} | {f"ns at {c:,}": f"{micros(t) * 1e3:.0f}" for c, t in times.items()}

    print_table("One item added and read back, in a loop", map(small, (1, 32, 128)))

    def bulk(prioritized):
        w = Workload(prioritized, envs=1, n_step=3)
        buffer, steps = make_buffer(w), make_steps(w, 100_000)
        extend, state = jax.jit(buffer.extend, donate_argnums=0), [buffer.init(example(w))]

        def run():
            state[0] = extend(state[0], steps)
            return state[0]

        times = race({"extend": called(run), "copy": called(jax.jit(lambda x: x), steps)}, rounds)
        row = {"sampler": type(buffer.sampler).__name__, "ms": f"{micros(times['extend']) / 1e3:.1f}"}
        return row | {"over a copy of the steps": f"{ratio(times['extend'], times['copy']):.1f}x"}

    print_table("One `extend` of 100,000 steps (3-step, 32 float32)", map(bulk, (False, True)))
