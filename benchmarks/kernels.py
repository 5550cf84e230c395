"""How many kernels a step launches on an H100, where launches are most of its cost. It is a count, and no timing.

It counts the instructions that launch something in a step without a network, with each loop's body times its trips.
`make bench-kernels` gives these on jax 0.12.1:

    kernels in a step             ours   ours with `xla_gpu_deterministic_ops`   flashbax
    uniform                         12                                      12         19
    uniform, `compact=True`         21                                      21         19
    uniform, 4,096 environments     14                                      14         19
    prioritized                     34                                      51        284
    prioritized 3-step              39                                      63        285
    Rainbow                         43                                      54        237
    sequences, uniform              13                                      13         21
    sequences, prioritized          37                                      55        283
    trajectories, uniform           15                                      15         21
    trajectories, prioritized       39                                      57        283
"""

import dataclasses
from unittest import mock

import jax

from benchmarks import h100
from benchmarks.network import no_network
from benchmarks.on_flashbax import flashbax_step
from benchmarks.timing import print_table
from benchmarks.workloads import WORKLOADS, make_steps, ours


def optimized(make_step, w, *, deterministic: bool = False) -> str:
    """One step with a donated state, as the H100's compiler leaves it."""
    built = []

    def abstract_state():
        built.extend(make_step(w, learner=no_network))
        return built[1]

    state = jax.eval_shape(abstract_state)
    inputs = jax.tree.map(lambda leaf: leaf[0], make_steps(w, 1)), jax.random.key(0)
    lowered = jax.jit(built[0], donate_argnums=0).lower(*h100.on_h100((state, inputs)))
    return lowered.compile({"xla_gpu_deterministic_ops": deterministic}).as_text()


def flashbax_on_gpu(w, learner):
    """flashbax takes its form for a CPU unless it believes that there is a GPU."""
    with mock.patch("flashbax.buffers.prioritised_trajectory_buffer.validate_device", return_value=True):
        return flashbax_step(dataclasses.replace(w, peer_device="gpu"), keep_next_obs=False, learner=learner)


def row(name: str) -> dict:
    makers = {"ours": ours, "flashbax": flashbax_on_gpu}
    counts = {k: h100.count_kernels(optimized(m, WORKLOADS[name])) for k, m in makers.items()}
    deterministic = h100.count_kernels(optimized(ours, WORKLOADS[name], deterministic=True))
    return {"workload": name} | counts | {"ours with `xla_gpu_deterministic_ops`": deterministic}


if __name__ == "__main__":
    print_table(f"Kernels in a step for an H100, without a network, on jax {jax.__version__}", map(row, WORKLOADS))
