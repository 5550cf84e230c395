"""The same buffers and steps for cpprb, which lives on the host."""

import importlib.util

import jax
import numpy as np

from benchmarks.workloads import ALPHA, EPSILON, STEPS, Workload, example, make_steps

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
