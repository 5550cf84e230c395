"""Double DQN with prioritized 3-step replay. Environments, replay and learning are one compiled loop.

On Breakout-MinAtar the buffer keeps each frame once and rebuilds the actor's frame stacks. With
--distributional it learns distributions of returns, as C51 and Rainbow do.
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

NUM_ENVS, BATCH_SIZE, ATOMS = 16, 128, 51
TASKS = {
    "CartPole-v1": {"width": 64, "frame_stack": 1, "compact": False, "max_return": 100},
    "Breakout-MinAtar": {"width": 128, "frame_stack": 2, "compact": True, "max_return": 20},
}


class QNetwork(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, obs):
        x = obs.reshape(len(obs), -1)
        for _ in range(2):  # without LayerNorm, about one seed in five ends below 475 on CartPole
            x = nn.relu(nn.LayerNorm()(nn.Dense(self.width)(x)))
        return nn.Dense(self.outputs)(x)


class State(flax.struct.PyTreeNode):
    learner: TrainState
    target_params: Any
    replay: jxr.BufferState
    env: Any
    frames: jxr.FrameStackState
    episodes: jxr.EpisodeTrackerState


class DQN:
    def __init__(self, env_name, iterations, num_envs=NUM_ENVS, batch_size=BATCH_SIZE):
        task, self.batch_size = TASKS[env_name], batch_size
        self.envs = GymnaxEnv(*gymnax.make(env_name), num_envs=num_envs)
        self.buffer = jxr.TransitionBuffer(
            num_envs * 4096,
            n_step=3,
            gamma=0.99,
            num_envs=num_envs,
            frame_stack=task["frame_stack"],
            compact=task["compact"],
            sampler=jxr.Prioritized(alpha=0.6, epsilon=1e-3),
            min_size=1000,
        )
        self.stack, self.tracker = jxr.FrameStack(task["frame_stack"]), jxr.EpisodeTracker(num_envs=num_envs)
        self.network = QNetwork(task["width"], self.envs.env.num_actions)
        self.epsilon = jxr.LinearParameter(1.0, 0.05, max(iterations // 5, 1)).schedule
        self.beta = jxr.LinearParameter(0.4, 1.0, iterations).schedule
        rate = jxr.LinearParameter(1e-3, 0.0, iterations).schedule
        self.optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(rate))

    def init(self, key):
        env_key, network_key = jax.random.split(key)
        env = self.envs.reset(env_key)
        frames = jax.vmap(self.stack.init)(env.obs)
        params = self.network.init(network_key, jax.vmap(self.stack.read)(frames))
        learner = TrainState.create(apply_fn=self.network.apply, params=params, tx=self.optimizer)
        return State(learner, params, self.buffer.init(self.envs.example()), env, frames, self.tracker.init(0.0))

    def q_values(self, params, frames):
        return self.network.apply(params, jax.vmap(self.stack.read)(frames))

    def loss(self, params, target_params, batch):
        def q(params, obs, action):
            return jnp.take_along_axis(self.network.apply(params, obs), action[:, None], 1)[:, 0]

        step = batch.data
        best = self.network.apply(params, step.next_obs).argmax(-1)
        # A terminal observation may be NaN, which a discount of 0 would not remove.
        target = step.reward + jnp.where(step.terminated, 0, batch.discount * q(target_params, step.next_obs, best))
        td_errors = target - q(params, step.obs, step.action)
        # Until the buffer has min_size transitions all weights are 0, so nothing is learned.
        return jnp.mean(batch.weights * optax.huber_loss(td_errors)), td_errors

    def step(self, state, key, i):
        act_key, env_key, sample_key = jax.random.split(key, 3)
        action = common.epsilon_greedy(act_key, self.q_values(state.learner.params, state.frames), self.epsilon(i))
        env, step = self.envs.step(state.env, env_key, action)

        replay = self.buffer.add(state.replay, step)
        batch = self.buffer.sample(replay, sample_key, self.batch_size, beta=self.beta(i))
        grads, td_errors = jax.grad(self.loss, has_aux=True)(state.learner.params, state.target_params, batch)
        replay = self.buffer.update_priorities(replay, batch.ids, td_errors)

        learner = state.learner.apply_gradients(grads=grads)
        target_params = optax.incremental_update(learner.params, state.target_params, 0.02)
        done = step.terminated | step.truncated
        frames = jax.vmap(self.stack.update)(state.frames, env.obs, reset=done)
        episodes = self.tracker.update(state.episodes, step.reward, done=done)
        return State(learner, target_params, replay, env, frames, episodes)

    def score(self, state):
        return self.tracker.read(state.episodes).total.mean()

    def evaluate(self, params):
        """The greedy policy's mean return over 100 episodes."""

        def act(frames, obs):
            frames = jax.vmap(lambda frames, obs: self.stack.update(frames, obs, reset=False))(frames, obs)
            return frames, self.q_values(params, frames).argmax(-1)

        envs, obs = dataclasses.replace(self.envs, num_envs=100), self.envs.example().obs
        blank = jax.vmap(self.stack.init)(jnp.zeros((100, *obs.shape), obs.dtype))
        return common.evaluate(envs, act, blank, jax.random.key(1234))


class C51(DQN):
    """Gives each action a distribution over fixed returns, whose mean is its Q-value."""

    def __init__(self, env_name, iterations):
        super().__init__(env_name, iterations)
        self.two_hot = jxr.TwoHot(jnp.linspace(0, TASKS[env_name]["max_return"], ATOMS))
        self.network = QNetwork(self.network.width, self.network.outputs * ATOMS)

    def logits(self, params, obs):
        return self.network.apply(params, obs).reshape(len(obs), -1, ATOMS)

    def q_values(self, params, frames):
        return self.two_hot.decode(nn.softmax(self.logits(params, jax.vmap(self.stack.read)(frames))))

    def loss(self, params, target_params, batch):
        def chosen(params, obs, action):
            return jnp.take_along_axis(self.logits(params, obs), action[:, None, None], 1)[:, 0]

        step = batch.data
        best = self.two_hot.decode(nn.softmax(self.logits(params, step.next_obs))).argmax(-1)
        # After a terminal step every atom lands on the reward, so any masses will do but those of a NaN observation.
        masses = nn.softmax(jnp.where(step.terminated[:, None], 0, chosen(target_params, step.next_obs, best)))
        target = self.two_hot.project(step.reward[:, None] + jnp.outer(batch.discount, self.two_hot.bins), masses)
        losses = optax.softmax_cross_entropy(chosen(params, step.obs, step.action), target)
        return jnp.mean(batch.weights * losses), losses


def main():
    parser = common.parser(__doc__, name="dqn", iterations=20_000, envs=list(TASKS))
    parser.add_argument("--distributional", action="store_true", help="learn distributions of returns, as C51 does")
    args = parser.parse_args()
    agent = (C51 if args.distributional else DQN)(args.env, args.iterations)
    states, iterations, scores = common.train(agent.init, agent.step, agent.score, args)
    greedy = jax.jit(jax.vmap(agent.evaluate))(states.learner.params)
    common.report(args, f"Double {type(agent).__name__} on {args.env}", iterations * NUM_ENVS, scores, greedy)


if __name__ == "__main__":
    main()
