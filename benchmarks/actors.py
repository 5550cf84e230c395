"""The steps that one shard of the Ape-X example takes from actors in other processes, and the rows that it serves.

Ray runs in a network namespace of its own, so this section needs Linux, `unshare` and `ip`.
"""

import subprocess
import sys
import time
import uuid
from pathlib import Path

import jax
import numpy as np

import jaxreplay as jxr
from benchmarks.timing import print_table

ROOT = Path(__file__).parent.parent
ACTORS, CHUNK, BATCH_SIZE = (1, 2, 4, 8, 16), 50, 512
SECONDS_A_ROUND = 0.4


def atari_steps(seed: int) -> jxr.Transition:
    """The last frame is the first again, so these can be sent over and over as one episode."""
    frames, flags = np.random.default_rng(seed).integers(0, 256, (CHUNK, 84, 84), np.uint8), np.zeros(CHUNK, bool)
    action, reward = np.zeros(CHUNK, np.int32), np.zeros(CHUNK, np.float32)
    return jxr.Transition(frames, action, reward, np.roll(frames, -1, 0), terminated=flags, truncated=flags)


def measure(seconds: float) -> None:
    sys.path.append(str(ROOT / "examples"))
    import apex_ray
    import apex_shard
    import ray

    @ray.remote(num_cpus=1)
    class Sender:
        """An actor that plays nothing, so that the shard sets the pace."""

        def __init__(self, env: int):
            self.env, self.steps, self.priorities = env, atari_steps(env), np.ones(CHUNK, np.float32)

        def send(self, shard, seconds: float) -> int:
            sender, chunks, end = uuid.uuid4(), 0, time.perf_counter() + seconds
            while not chunks or time.perf_counter() < end:
                ray.get(shard.extend.remote(self.env, self.steps, self.priorities, sender, chunks))
                chunks += 1
            return chunks * CHUNK

    def rates(shard, senders: list, draws: list, seconds: float) -> tuple[float, float]:
        """Steps and rows a second. The learner keeps its `draws` under way, and sets every row's priority."""
        start, rows = time.perf_counter(), 0
        sending = waiting = [sender.send.remote(shard, seconds) for sender in senders]
        while waiting or time.perf_counter() < start + seconds:
            [done], _ = ray.wait(waiting + draws)
            waiting = [each for each in waiting if each != done]
            if done in draws:
                life, batch = ray.get(done)
                draws[draws.index(done)], rows = shard.sample.remote(BATCH_SIZE), rows + BATCH_SIZE
                shard.update_priorities.remote(life, batch.ids, batch.weights)
        elapsed = time.perf_counter() - start
        return sum(ray.get(sending)) / elapsed, rows / elapsed

    settings = {"n_step": 3, "frame_stack": 4, "compact": True, "sampler": jxr.Prioritized()}
    buffer = jxr.TransitionBuffer(2**17, num_envs=max(ACTORS), **settings)
    example = jax.tree.map(lambda leaf: leaf[0], atari_steps(0))
    with apex_ray.cluster(None, max(ACTORS) + 2):
        senders = [Sender.remote(env) for env in range(max(ACTORS))]
        free, paced = (
            apex_shard.start(buffer, example, ROOT / "build/never-saved", **ratio)
            for ratio in ({}, {"samples_per_insert": 1, "tolerance": BATCH_SIZE})
        )
        draws = [paced.sample.remote(BATCH_SIZE) for _ in range(2)]
        for _ in range(2):  # every process starts, and every program compiles
            rates(free, senders, [], 1), rates(paced, senders, draws, 1)

        def row(actors: int) -> dict:
            alone = rates(free, senders[:actors], [], seconds)[0]
            taken, served = rates(paced, senders[:actors], draws, seconds)
            figures = {"steps taken, no learner": alone, "steps taken at a ratio of 1": taken, "rows served": served}
            return {"actors": actors} | {name: f"{round(value, -2):,.0f}" for name, value in figures.items()}

        print_table("What one shard of Atari frames does in a second", map(row, ACTORS))
        draws = [free.sample.remote(BATCH_SIZE) for _ in range(2)]
        _, (_, served) = (rates(free, [], draws, each) for each in (2, seconds))
        print(f"\nWith no actor it serves {round(served, -2):,.0f} rows a second.")


def actors(rounds: int) -> None:
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    program = f"from benchmarks import actors; actors.measure({rounds * SECONDS_A_ROUND})"
    sys.stdout.flush()
    subprocess.run([*isolated, sys.executable, "-c", program], cwd=ROOT, check=True)
