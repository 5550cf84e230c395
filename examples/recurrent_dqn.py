"""A GRU agent with the replay of R2D2 (Kapturowski et al., 2019), as one compiled loop.

It learns on prioritized sequences with a rescaled n-step target. The steps before each are read as burn-in, and
the memories stored with its own steps are overwritten with fresh ones.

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
    episodes: jxr.EpisodeTrackerState


class RecurrentDQN:
    def __init__(self, iterations, forget):
        self.envs = GymnaxEnv(*gymnax.make("MemoryChain-bsuite"), num_envs=NUM_ENVS)
        self.buffer = jxr.SequenceBuffer(
            NUM_ENVS * 1024, LENGTH, stride=STRIDE, num_envs=NUM_ENVS, sampler=jxr.Prioritized(0.9, 0.6), min_size=200
        )
        self.tracker = jxr.EpisodeTracker(num_envs=NUM_ENVS)
        self.network = QNetwork(self.envs.env.num_actions, forget)
        self.epsilon = jxr.LinearParameter(1.0, 0.02, max(iterations // 3, 1)).schedule
        self.optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(2e-3))

    def init(self, key):
        env_key, network_key = jax.random.split(key)
        env, memory = self.envs.reset(env_key), jnp.zeros((NUM_ENVS, WIDTH))
        params = self.network.init(network_key, memory, env.obs)
        learner = TrainState.create(apply_fn=self.network.apply, params=params, tx=self.optimizer)
        replay = self.buffer.init(self.envs.example().replace(extras=memory[0]))
        return State(learner, params, replay, env, memory, self.tracker.init(0.0))

    def warm_up(self, params, burn_in, steps):
        """The memory at each sequence's start, run up from the one stored with the first step that is held."""

        def step(memory, inputs):
            obs, held, stored_next = inputs
            return jnp.where(held[:, None], self.network.apply(params, memory, obs)[0], stored_next), None

        stored = jnp.concatenate([burn_in.data.extras, steps.extras[:, :1]], 1).swapaxes(0, 1)
        inputs = burn_in.data.obs.swapaxes(0, 1), burn_in.mask.T, stored[1:]
        return jax.lax.stop_gradient(jax.lax.scan(step, stored[0], inputs)[0])

    def unroll(self, params, burn_in, steps):
        """For `[B, L]` steps, the memory before each, and the Q-values at its `obs` and at its `next_obs`."""

        def step(before, obs):
            after, q = self.network.apply(params, before, obs)
            return after, (before, after, q)

        _, outputs = jax.lax.scan(step, self.warm_up(params, burn_in, steps), steps.obs.swapaxes(0, 1))
        before, after, q = (output.swapaxes(0, 1) for output in outputs)
        return before, q, self.network.apply(params, after, steps.next_obs)[1]

    def loss(self, params, target_params, burn_in, batch):
        def pick(q, action):
            return jnp.take_along_axis(q, action[..., None], -1)[..., 0]

        steps = batch.data
        memories, q, next_q = self.unroll(params, burn_in, steps)
        # The network gives rescaled values, so they are expanded for the sum and that is rescaled again.
        next_values = jxr.signed_parabolic(pick(self.unroll(target_params, burn_in, steps)[2], next_q.argmax(-1)))
        flags = {"terminated": steps.terminated, "truncated": steps.truncated, "mask": batch.mask}
        returns = jxr.n_step_returns(steps.reward, next_values, **flags, gamma=0.99, n=3, time_axis=1)
        td_errors = jnp.where(batch.mask, jxr.signed_hyperbolic(returns) - pick(q, steps.action), 0)
        return jnp.mean(batch.weights[:, None] * td_errors**2), (td_errors, memories)

    def step(self, state, key, i):
        act_key, env_key, sample_key = jax.random.split(key, 3)
        memory, q = self.network.apply(state.learner.params, state.memory, state.env.obs)
        env, step = self.envs.step(state.env, env_key, common.epsilon_greedy(act_key, q, self.epsilon(i)))

        replay = self.buffer.add(state.replay, step.replace(extras=state.memory))
        batch = self.buffer.sample(replay, sample_key, BATCH_SIZE)
        burn_in = self.buffer.read(replay, batch.ids, range(-BURN_IN, 0))
        gradient = jax.grad(self.loss, has_aux=True)
        grads, (td_errors, memories) = gradient(state.learner.params, state.target_params, burn_in, batch)
        replay = self.buffer.overwrite(replay, batch.ids, offsets=range(LENGTH), extras=memories, mask=batch.mask)
        replay = self.buffer.update_priorities(replay, batch.ids, jxr.sequence_priorities(td_errors, mask=batch.mask))

        learner = state.learner.apply_gradients(grads=grads)
        target_params = optax.incremental_update(learner.params, state.target_params, 0.02)
        done = step.terminated | step.truncated
        episodes = self.tracker.update(state.episodes, step.reward, done=done)
        return State(learner, target_params, replay, env, jnp.where(done[:, None], 0, memory), episodes)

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
