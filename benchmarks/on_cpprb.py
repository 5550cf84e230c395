"""The same steps on cpprb, which lives on the host and has to hand each batch to the device."""

import importlib.util

import jax
import numpy as np

from benchmarks.workloads import ALPHA, BETA, EPSILON, STEPS, Workload, example, make_steps

INSTALLED = importlib.util.find_spec("cpprb") is not None
FIELDS = "obs", "action", "reward", "next_obs", "terminated"


def make_cpprb(w: Workload):
    import cpprb

    leaves = {name: getattr(example(w), name) for name in FIELDS}
    fields = {name: {"shape": leaf.shape or 1, "dtype": leaf.dtype} for name, leaf in leaves.items()}
    if w.prioritized:
        return cpprb.PrioritizedReplayBuffer(w.capacity, fields, alpha=ALPHA, eps=EPSILON)
    return cpprb.ReplayBuffer(w.capacity, fields)


def host_steps(w: Workload):
    steps = jax.device_get(make_steps(w, STEPS))
    return [{name: np.array(getattr(steps, name)[t]) for name in FIELDS} for t in range(STEPS)]


def cpprb_contender(w: Workload):
    """One-step transitions only: cpprb's n-step sums and frame stacks assume a single environment."""
    buffer, steps = make_cpprb(w), host_steps(w)
    for t in range(w.rows):
        buffer.add(**steps[t % STEPS])

    def run() -> int:
        for step in steps:
            buffer.add(**step)
            sample = buffer.sample(w.batch, beta=BETA) if w.prioritized else buffer.sample(w.batch)
            ids = sample.pop("indexes", None)
            jax.block_until_ready(jax.device_put(sample))
            if w.prioritized:
                errors = sample["reward"][:, 0] + (sample["next_obs"][:, -1] - sample["obs"][:, -1]) / 256
                buffer.update_priorities(ids, np.abs(errors))
        return STEPS

    return run
