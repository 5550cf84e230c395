"""Timing in interleaved rounds, so that a slow spell of the machine hits every contender alike."""

import statistics
import time
from collections.abc import Callable

import jax

ROUND_SECONDS = 0.1


class Scanned:
    """`step(state, (data, key)) -> (state, batch)` in a donated `scan` over `steps`.

    The batch is carried, so every step has to write all of it. Keys never repeat, since rows that
    were drawn a moment ago would come from the cache.
    """

    def __init__(self, step: Callable, state, steps):
        self.steps, self.count, key = steps, len(jax.tree.leaves(steps)[0]), jax.random.key(0)
        first = jax.tree.map(lambda leaf: leaf[0], steps), key
        batch = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(step, state, first)[1])

        def loop(carry, steps, key):
            keys = jax.random.split(key, self.count + 1)
            return jax.lax.scan(lambda carry, x: (step(carry[0], x), None), carry, (steps, keys[1:]))[0], keys[0]

        self.carry, self.key = (state, batch), key
        start = time.perf_counter()
        self.compiled = jax.jit(loop, donate_argnums=0).lower(self.carry, steps, key).compile()
        self.compile_seconds = time.perf_counter() - start
        self.state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        self.scratch_bytes = self.compiled.memory_analysis().temp_size_in_bytes

    def __call__(self) -> int:
        self.carry, self.key = jax.block_until_ready(self.compiled(self.carry, self.steps, self.key))
        return self.count


def called(function: Callable, *args) -> Callable[[], int]:
    """A contender whose step is one call."""

    def run() -> int:
        jax.block_until_ready(function(*args))
        return 1

    return run


def race(contenders: dict[str, Callable[[], int]], rounds: int) -> dict[str, list[float]]:
    """Seconds for one step of each contender in each round. A contender returns how many steps it made."""
    times = {name: [] for name in contenders}
    for run in contenders.values():
        run()
    for _ in range(rounds):
        for name, run in contenders.items():
            steps, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
                steps += run()
            times[name].append(elapsed / steps)
    return times


def micros(times: list[float]) -> float:
    return statistics.median(times) * 1e6


def ratio(slower: list[float], faster: list[float]) -> float:
    """The median over rounds of one contender's time over another's."""
    return statistics.median(a / b for a, b in zip(slower, faster, strict=True))


def print_table(title: str, rows) -> None:
    """Prints dicts with equal keys as a Markdown table, each as soon as it is measured."""
    print(f"\n### {title}\n")
    for index, row in enumerate(rows):
        if index == 0:
            print("| " + " | ".join(row) + " |\n|" + "---|" * len(row))
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)
