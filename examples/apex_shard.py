"""One shard of the replay of `apex.py`: a `Stateful` in a process of its own, which Ray restarts if it dies."""

import collections
import contextlib
import math
import os
import threading
import uuid

import jax
import numpy as np
import ray

import jaxreplay as jxr


def start(buffer, example, path, **options):
    """`path` is the shard's checkpoint, and the `options` are those of `Stateful`."""
    return Shard.options(max_concurrency=buffer.num_envs).remote(buffer, example, path, options)


# Each call runs on a thread. The learner has threads of its own, so that writers who wait cannot keep it out.
@ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1, concurrency_groups={"learner": 4})
class Shard:
    def __init__(self, buffer, example, path, options):
        jax.config.update("jax_platforms", "cpu")
        self.replay, self.path = jxr.Stateful(buffer, **options), path
        self.replay.init(example)
        with contextlib.suppress(FileNotFoundError):
            self.replay.load(path)
        self.life = {"id": uuid.uuid4(), "process": os.getpid(), "restored": len(self.replay)}
        self.expected, self.turns = {}, collections.defaultdict(threading.Lock)  # both by environment

    def extend(self, env, steps, priorities, sender, number):
        """Adds the chunk that a `sender` has numbered so, once the ratio allows it.

        It continues the stored episode only if it follows the last chunk that was stored. It does not if the actor has
        been restarted, or if this shard has, and so has lost the chunks since its checkpoint.
        """
        with self.turns[env]:  # the last call of a dead actor may still be waiting
            if self.expected.pop(env, None) != (sender, number):
                self.replay.end_episodes(np.arange(self.replay.buffer.num_envs) == env)
            self.replay.extend(steps, priorities=priorities, env=env)
            self.expected[env] = sender, number + 1

    @ray.method(concurrency_group="learner")
    def sample(self, batch_size, beta=None):
        return self.life, jax.device_get(self.replay.sample(batch_size, beta=beta, timeout=math.inf))

    @ray.method(concurrency_group="learner")
    def update_priorities(self, life, ids, priorities):
        if life == self.life:  # after a restart, the same ids may name other items
            self.replay.update_priorities(ids, priorities)

    @ray.method(concurrency_group="learner")
    def save(self):
        self.replay.save(self.path)
