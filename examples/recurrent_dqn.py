"""A GRU agent on prioritized sequences, with stored recurrent state and burn-in, as one compiled loop.

MemoryChain-bsuite shows a bit at an episode's start and pays 1 or -1 for naming it at the end. With
--forget the memory is cleared at each step, and the same agent can do no better than 0.
"""

import dataclasses
from typing import Any

import common
import flax.linen as nn
import flax.struct
import gymnax
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import jaxreplay as jxr
from jaxreplay.interop.gymnax import GymnaxEnv

NUM_ENVS, BATCH_SIZE, WIDTH = 16, 32, 32
LENGTH, STRIDE, BURN_IN = 8, 2, 2


class QNetwork(nn.Module):
    actions: int
    forget: bool

    @nn.compact
    def __call__(self, memory, obs):
        memory, x = nn.GRUCell(WIDTH)(jnp.zeros_like(memory) if self.forget else memory, obs)
        return memory, nn.Dense(self.actions)(nn.relu(nn.Dense(WIDTH)(x)))


class State(flax.struct.PyTreeNode):
    learner: TrainState
    target_params: Any
    replay: jxr.BufferState
    env: Any
    memory: jax.Array
    first: jax.Array  # whether the next step starts an episode
    episodes: jxr.EpisodeTrackerState


class RecurrentDQN:
    def __init__(self, iterations, forget):
        self.envs = GymnaxEnv(*gymnax.make("MemoryChain-bsuite"), num_envs=NUM_ENVS)
        self.buffer = jxr.SequenceBuffer(
            NUM_ENVS * 1024, LENGTH, stride=STRIDE, num_envs=NUM_ENVS, sampler=jxr.Prioritized(), min_size=200
        )
        self.tracker = jxr.EpisodeTracker(num_envs=NUM_ENVS)
        self.network = QNetwork(self.envs.env.num_actions, forget)
        self.epsilon = jxr.LinearParameter(1.0, 0.02, max(iterations // 3, 1)).schedule
        self.optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(2e-3))

    def init(self, key):
        env_key, network_key = jax.random.split(key)
        env, memory, first = self.envs.reset(env_key), jnp.zeros((NUM_ENVS, WIDTH)), jnp.ones(NUM_ENVS, bool)
        params = self.network.init(network_key, memory, env.obs)
        learner = TrainState.create(apply_fn=self.network.apply, params=params, tx=self.optimizer)
        replay = self.buffer.init(self.envs.example().replace(extras={"memory": memory[0], "first": first[0]}))
        return State(learner, params, replay, env, memory, first, self.tracker.init(0.0))

    def unroll(self, params, steps, burning):
        """The Q-values at `obs` and at `next_obs` of `[B, L]` steps, from the memory stored with the first."""

        def step(memory, inputs):
            obs, burning = inputs
            memory, q = self.network.apply(params, memory, obs)
            memory = jnp.where(burning[:, None], jax.lax.stop_gradient(memory), memory)
            return memory, (memory, q)

        _, outputs = jax.lax.scan(step, steps.extras["memory"][:, 0], (steps.obs.swapaxes(0, 1), burning.T))
        memories, q = (output.swapaxes(0, 1) for output in outputs)
        return q, self.network.apply(params, memories, steps.next_obs)[1]

    def loss(self, params, target_params, batch):
        def pick(q, action):
            return jnp.take_along_axis(q, action[..., None], -1)[..., 0]

        # The first steps only refresh a stored memory. At an episode's start it is exact and needs none.
        steps = batch.data
        burning = (jnp.arange(LENGTH) < BURN_IN)[None] & ~steps.extras["first"][:, :1]
        counts = batch.mask & ~burning
        q, next_q = self.unroll(params, steps, burning)
        next_values = pick(self.unroll(target_params, steps, burning)[1], next_q.argmax(-1))
        flags = {"terminated": steps.terminated, "truncated": steps.truncated, "mask": batch.mask}
        targets = jxr.n_step_returns(steps.reward, next_values, **flags, gamma=0.99, n=3, time_axis=1)
        td_errors = jnp.where(counts, targets - pick(q, steps.action), 0)
        priorities = 0.9 * abs(td_errors).max(1) + 0.1 * abs(td_errors).sum(1) / jnp.maximum(counts.sum(1), 1)
        return jnp.mean(batch.weights[:, None] * optax.huber_loss(td_errors)), priorities

    def step(self, state, key, i):
        act_key, env_key, sample_key = jax.random.split(key, 3)
        memory, q = self.network.apply(state.learner.params, state.memory, state.env.obs)
        env, step = self.envs.step(state.env, env_key, common.epsilon_greedy(act_key, q, self.epsilon(i)))

        replay = self.buffer.add(state.replay, step.replace(extras={"memory": state.memory, "first": state.first}))
        batch = self.buffer.sample(replay, sample_key, BATCH_SIZE)
        grads, priorities = jax.grad(self.loss, has_aux=True)(state.learner.params, state.target_params, batch)
        replay = self.buffer.update_priorities(replay, batch.ids, priorities)

        learner = state.learner.apply_gradients(grads=grads)
        target_params = optax.incremental_update(learner.params, state.target_params, 0.02)
        done = step.terminated | step.truncated
        episodes = self.tracker.update(state.episodes, step.reward, done=done)
        return State(learner, target_params, replay, env, jnp.where(done[:, None], 0, memory), done, episodes)

    def score(self, state):
        return self.tracker.read(state.episodes).total.mean()

    def evaluate(self, params):
        """The greedy policy's mean return over 400 episodes."""

        def act(memory, obs):
            memory, q = self.network.apply(params, memory, obs)
            return memory, q.argmax(-1)

        envs = dataclasses.replace(self.envs, num_envs=400)
        return common.evaluate(envs, act, jnp.zeros((400, WIDTH)), jax.random.key(1234))


def main():
    parser = common.parser(__doc__, name="recurrent_dqn", iterations=2000)
    parser.add_argument("--forget", action="store_true", help="clear the memory at each step")
    args = parser.parse_args()
    agent = RecurrentDQN(args.iterations, args.forget)
    states, iterations, scores = common.train(agent.init, agent.step, agent.score, args)
    greedy = jax.jit(jax.vmap(agent.evaluate))(states.learner.params)
    common.report(args, "Recurrent DQN on MemoryChain-bsuite", iterations * NUM_ENVS, scores, greedy)


if __name__ == "__main__":
    main()
