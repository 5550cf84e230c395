"""The agent of dqn.py on all devices, which share one network and split the environments and the buffer.

To try it on one CPU:

    JAX_NUM_CPU_DEVICES=4 python distributed_dqn.py

For several processes, start each with its own rank. That of rank 0 listens at the address, and reports:

    COORDINATOR=127.0.0.1:7531 PROCESSES=2 RANK=0 python distributed_dqn.py
"""

import os

import jax
from jax.sharding import Mesh

# Processes must join before the first array is made, and importing gymnax makes some.
if address := os.environ.get("COORDINATOR"):
    jax.distributed.initialize(
        address,
        num_processes=int(os.environ["PROCESSES"]),
        process_id=int(os.environ["RANK"]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )

import common
import dqn

import jaxreplay as jxr


def main():
    args = common.parser(__doc__, name="distributed_dqn", iterations=20_000, envs=list(dqn.TASKS)).parse_args()
    mesh = Mesh(jax.devices(), ("devices",))
    agent = dqn.DQN(args.env, args.iterations, dqn.NUM_ENVS * mesh.size, dqn.BATCH_SIZE * mesh.size)
    # On a mesh of Auto axes, the compiler splits the environments and the learner's batch as the buffer is split.
    agent.buffer = jxr.Sharded(agent.buffer, mesh)
    states, iterations, scores = common.train(agent.init, agent.step, agent.score, args)
    if jax.process_index() == 0:
        greedy = jax.jit(jax.vmap(agent.evaluate))(jax.device_get(states.learner.params))
        steps = iterations * agent.envs.num_envs
        common.report(args, f"Double DQN on {args.env}, {mesh.size} devices", steps, scores, greedy)


if __name__ == "__main__":
    main()
