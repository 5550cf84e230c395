"""The agent of dqn.py on every device: each has its own environments and buffer, and all share one network.

To try it on one CPU:

    JAX_NUM_CPU_DEVICES=4 python distributed_dqn.py

For several processes, start each with its own rank. That of rank 0 listens at the address, and reports:

    COORDINATOR=127.0.0.1:7531 PROCESSES=2 RANK=0 python distributed_dqn.py
"""

import os

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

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

AXIS = "devices"
SHARED, OWN = P(), P(AXIS)
LAYOUT = dqn.State(learner=SHARED, target_params=SHARED, replay=OWN, env=OWN, frames=OWN, episodes=OWN)


def own_key(key):
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS))


class DeviceDQN(dqn.DQN):
    """What one device runs. Gradients and one number for the weights cross devices; transitions never do."""

    axis_name = AXIS

    def init(self, key):
        shared, own = super().init(key), super().init(own_key(key))
        return own.replace(learner=shared.learner, target_params=shared.target_params)

    def loss(self, params, target_params, batch):
        # The parameters are shared, so the gradient of this mean is already the mean over devices.
        loss, td_errors = super().loss(params, target_params, batch)
        return jax.lax.pmean(loss, AXIS), td_errors

    def step(self, state, key, i):
        return super().step(state, own_key(key), i)

    def score(self, state):
        return jax.lax.pmean(super().score(state), AXIS)


def main():
    args = common.parser(__doc__, name="distributed_dqn", iterations=20_000, envs=list(dqn.TASKS)).parse_args()
    agent, mesh = DeviceDQN(args.env, args.iterations), Mesh(jax.devices(), (AXIS,))
    # shard_map joins the devices' own arrays along the axis of seeds. With vmap outside it instead, XLA copies
    # every buffer at each step.
    init, step, score = jax.vmap(agent.init), jax.vmap(agent.step, (0, 0, None)), jax.vmap(agent.score)
    init = jax.shard_map(init, mesh=mesh, in_specs=SHARED, out_specs=LAYOUT)
    step = jax.shard_map(step, mesh=mesh, in_specs=(LAYOUT, SHARED, SHARED), out_specs=LAYOUT)
    score = jax.shard_map(score, mesh=mesh, in_specs=(LAYOUT,), out_specs=SHARED)
    states, iterations, scores = common.train(init, step, score, args, batched=True)
    if jax.process_index() == 0:
        greedy = jax.jit(jax.vmap(agent.evaluate))(jax.device_get(states.learner.params))
        steps = iterations * dqn.NUM_ENVS * mesh.size
        common.report(args, f"Double DQN on {args.env}, {mesh.size} devices", steps, scores, greedy)


if __name__ == "__main__":
    main()
