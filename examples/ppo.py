"""PPO on a RolloutBuffer, with GAE that bootstraps at time limits. The whole run is one compiled loop.

On Pendulum-v1 it also normalizes observations and rewards.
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

NUM_ENVS, NUM_STEPS, EPOCHS, MINIBATCHES = 16, 128, 4, 8
LAMBDA, CLIP = 0.95, 0.2
TASKS = {
    "CartPole-v1": {"gamma": 0.99, "continuous": False, "normalize": False},
    "Pendulum-v1": {"gamma": 0.95, "continuous": True, "normalize": True},
}


def mlp(x, outputs, scale):
    for _ in range(2):
        x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
    return nn.Dense(outputs, kernel_init=nn.initializers.orthogonal(scale))(x)


class Categorical(flax.struct.PyTreeNode):
    logits: jax.Array

    def sample(self, key):
        return jax.random.categorical(key, self.logits)

    def mode(self):
        return self.logits.argmax(-1)

    def log_prob(self, action):
        return -optax.softmax_cross_entropy_with_integer_labels(self.logits, action)


class Gaussian(flax.struct.PyTreeNode):
    mean: jax.Array
    std: jax.Array

    def sample(self, key):
        return self.mean + self.std * jax.random.normal(key, self.mean.shape)

    def mode(self):
        return self.mean

    def log_prob(self, action):
        return jax.scipy.stats.norm.logpdf(action, self.mean, self.std).sum(-1)


class ActorCritic(nn.Module):
    actions: int
    continuous: bool

    @nn.compact
    def __call__(self, obs):
        outputs, value = mlp(obs, self.actions, 0.01), mlp(obs, 1, 1.0)[..., 0]
        if not self.continuous:
            return Categorical(outputs), value
        return Gaussian(outputs, jnp.exp(self.param("log_std", nn.initializers.zeros, (self.actions,)))), value


class State(flax.struct.PyTreeNode):
    learner: TrainState
    rollout: jxr.RolloutState
    env: Any
    obs_stats: jxr.StandardizationState
    reward_stats: jxr.RewardNormalizerState
    episodes: jxr.EpisodeTrackerState


class PPO:
    def __init__(self, env_name, iterations):
        self.task = TASKS[env_name]
        self.envs = GymnaxEnv(*gymnax.make(env_name), num_envs=NUM_ENVS)
        self.buffer = jxr.RolloutBuffer(NUM_STEPS, num_envs=NUM_ENVS)
        self.tracker = jxr.EpisodeTracker(num_envs=NUM_ENVS)
        self.obs_normalizer = jxr.StandardNormalizer(prior_count=0)
        self.reward_normalizer = jxr.RewardNormalizer(self.task["gamma"], num_envs=NUM_ENVS, prior_count=0)
        self.network = ActorCritic(self.envs.env.num_actions, self.task["continuous"])
        rate = jxr.LinearParameter(2e-3, 0.0, iterations * EPOCHS * MINIBATCHES).schedule
        self.optimizer = optax.adam(rate, eps=1e-5)

    def init(self, key):
        env_key, network_key = jax.random.split(key)
        env, example = self.envs.reset(env_key), self.envs.example()
        # One seed at a time: on two cores, jaxlib 0.10.2 can deadlock in the batched QR of orthogonal weights.
        params = jax.custom_batching.sequential_vmap(self.network.init)(network_key, env.obs)
        return State(
            learner=TrainState.create(apply_fn=self.network.apply, params=params, tx=self.optimizer),
            rollout=self.buffer.init(example),
            env=env,
            obs_stats=self.obs_normalizer.init(example.obs),
            reward_stats=self.reward_normalizer.init(example.reward),
            episodes=self.tracker.init(example.reward),
        )

    def apply(self, params, obs_stats, obs):
        """The policy and the value at raw observations."""
        return self.network.apply(
            params, self.obs_normalizer.normalize(obs_stats, obs) if self.task["normalize"] else obs
        )

    def act(self, state, key):
        act_key, env_key = jax.random.split(key)
        policy, _ = self.apply(state.learner.params, state.obs_stats, state.env.obs)
        env, step = self.envs.step(state.env, env_key, policy.sample(act_key))
        done = step.terminated | step.truncated
        return state.replace(
            env=env,
            rollout=self.buffer.add(state.rollout, step),
            reward_stats=self.reward_normalizer.update(state.reward_stats, step.reward, done=done),
            episodes=self.tracker.update(state.episodes, step.reward, done=done),
        ), None

    def loss(self, params, obs_stats, minibatch):
        steps, old_log_prob, estimate = minibatch
        policy, value = self.apply(params, obs_stats, steps.obs)
        ratio = jnp.exp(policy.log_prob(steps.action) - old_log_prob)
        advantages = jax.nn.standardize(estimate.advantages)
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
        return jnp.mean(optax.l2_loss(value, estimate.targets) - gain)

    def step(self, state, key, i):
        act_key, learn_key = jax.random.split(key)
        state, _ = jax.lax.scan(self.act, state, jax.random.split(act_key, NUM_STEPS))
        steps = self.buffer.get_all(state.rollout).data

        policy, values = self.apply(state.learner.params, state.obs_stats, steps.obs)
        _, next_values = self.apply(state.learner.params, state.obs_stats, steps.next_obs)
        scaled = self.reward_normalizer.normalize(state.reward_stats, steps.reward)
        estimate = jxr.gae(
            scaled if self.task["normalize"] else steps.reward,
            values,
            next_values,
            terminated=steps.terminated,
            truncated=steps.truncated,
            gamma=self.task["gamma"],
            lam=LAMBDA,
            time_axis=0,
        )
        data = steps, policy.log_prob(steps.action), estimate

        def update(learner, minibatch):
            grads = jax.grad(self.loss)(learner.params, state.obs_stats, minibatch)
            return learner.apply_gradients(grads=grads), None

        def epoch(learner, key):
            return jax.lax.scan(update, learner, jxr.minibatches(key, data, MINIBATCHES))

        learner, _ = jax.lax.scan(epoch, state.learner, jax.random.split(learn_key, EPOCHS))
        # The statistics change between rollouts only, so that each is learned as it was acted.
        obs_stats = self.obs_normalizer.update(state.obs_stats, steps.obs)
        return state.replace(learner=learner, obs_stats=obs_stats, rollout=self.buffer.clear(state.rollout))

    def score(self, state):
        return self.tracker.read(state.episodes).total.mean()

    def evaluate(self, params, obs_stats):
        """The mean return of the policy's most likely actions over 100 episodes."""

        def act(_, obs):
            return None, self.apply(params, obs_stats, obs)[0].mode()

        return common.evaluate(dataclasses.replace(self.envs, num_envs=100), act, None, jax.random.key(1234))


def main():
    args = common.parser(__doc__, name="ppo", iterations=150, envs=list(TASKS)).parse_args()
    agent = PPO(args.env, args.iterations)
    states, iterations, scores = common.train(agent.init, agent.step, agent.score, args)
    final = jax.jit(jax.vmap(agent.evaluate))(states.learner.params, states.obs_stats)
    common.report(args, f"PPO on {args.env}", iterations * NUM_STEPS * NUM_ENVS, scores, final)


if __name__ == "__main__":
    main()
