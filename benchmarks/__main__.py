"""Measures jaxreplay beside its peers on JAX's default device, and prints Markdown tables."""

import argparse
import os
import platform
import sys

import jax

from benchmarks import actors, agent, composed, disk, eviction, filling, loops, memory, replay, returns, scaling

SECTIONS = [
    replay.workloads,
    replay.compiling,
    returns.gae,
    agent.dqn,
    replay.options,
    composed.goals,
    composed.queue_and_mixture,
    eviction.reservoir,
    eviction.level_replay,
    replay.writes,
    loops.python_loop,
    loops.prefetch,
    filling.fill,
    memory.checkpoint,
    scaling.scaling,
]
if sys.platform == "linux":  # these read its counters and use its network namespaces
    SECTIONS += [disk.disk, actors.actors]


def main() -> None:
    by_name = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name), help="the sections to run")
    parser.add_argument("--rounds", type=int, default=15, help="interleaved rounds; default: %(default)s")
    args = parser.parse_args()
    device = jax.devices()[0].device_kind
    print(f"## jax {jax.__version__}, Python {platform.python_version()}, {device}, {os.cpu_count()} cores")
    for name in args.only:
        by_name[name](args.rounds)


if __name__ == "__main__":
    main()
