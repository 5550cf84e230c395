"""The time and the peak memory of `datasets.fill`, on the CPU and each size in a process of its own."""

import time

import jax
import numpy as np

import jaxreplay as jxr
from benchmarks.memory import fresh_processes, peak_bytes
from benchmarks.timing import called, micros, print_table, race, ratio
from jaxreplay import datasets

EPISODE = 1000


def half_cheetah(n: int) -> jxr.Transition:
    """Steps of its shapes, made without any large temporary array, which would hide the peak."""
    rng = np.random.default_rng(0)
    obs, action, reward = (rng.standard_normal(shape, np.float32) for shape in ((n, 17), (n, 6), n))
    next_obs, terminated, truncated = np.empty_like(obs), np.full(n, False), np.full(n, False)
    next_obs[:-1], next_obs[-1], truncated[EPISODE - 1 :: EPISODE] = obs[1:], 0, True
    return jxr.Transition(obs, action, reward, next_obs, terminated=terminated, truncated=truncated)


def measure(n: int, settings: dict, rounds: int) -> dict:
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: compiled.append("backend_compile" in event)
    )
    # The compiler's own memory is no part of the peak, so a small buffer of the same kind goes first.
    datasets.fill(jxr.TransitionBuffer(20 * EPISODE, **settings), half_cheetah(EPISODE))
    steps = half_cheetah(n)
    buffer = jxr.TransitionBuffer(
        datasets.capacity_for(steps, num_envs=settings.get("num_envs"), compact="compact" in settings), **settings
    )
    before, start = (peak_bytes(), sum(compiled)), time.perf_counter()
    store = sum(leaf.nbytes for leaf in jax.tree.leaves(datasets.fill(buffer, steps)))
    row = {
        "steps": f"{n:,}",
        "settings": ", ".join(settings) or "default",
        "first call s": f"{time.perf_counter() - start:.1f}",
    }
    row |= {
        "compilations": sum(compiled) - before[1],
        "peak over the store": f"{(peak_bytes() - before[0]) / store:.2f}x",
    }
    times = race({"fill": called(datasets.fill, buffer, steps), "put": called(jax.device_put, steps)}, rounds)
    return row | {
        "ms": f"{micros(times['fill']) / 1e3:.0f}",
        "over `device_put`": f"{ratio(times['fill'], times['put']):.1f}x",
    }


def fill(rounds: int) -> None:
    others = [{"sampler": jxr.Prioritized(), "n_step": 3}, {"num_envs": 16}, {"compact": True}]
    cases = [(10**6, {}), (10**7, {}), *((10**6, settings) for settings in others)]
    with fresh_processes() as pool:
        rows = (pool.submit(measure, n, settings, max(rounds // 3, 1)).result() for n, settings in cases)
        print_table("`fill` with steps of HalfCheetah's size", rows)
