"""DQN with hindsight experience replay (Andrychowicz et al., 2017) on bit flipping, as one compiled loop.

An action flips one bit, and only matching a random goal pays, 1, so the mean return is the share of goals solved.
By chance that hardly ever happens, and with --no-hindsight the same agent has nothing to learn from.
"""

import dataclasses
from typing import Any

import common
import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import jaxreplay as jxr

NUM_ENVS, BATCH_SIZE, WIDTH = 32, 128, 256


def with_goal(step, goal):
    """One step as it would have been in pursuit of the bits of `goal`. The environment is made of it too."""
    reached = (step.next_obs["bits"] == goal["bits"]).all()
    obs, next_obs = ({"bits": obs["bits"], "goal": goal["bits"]} for obs in (step.obs, step.next_obs))
    # Only the goal ends an episode here. In an environment that can also crash, keep that: reached | crashed.
    return step.replace(obs=obs, next_obs=next_obs, reward=reached.astype(jnp.float32), terminated=reached)


class Flips(flax.struct.PyTreeNode):
    obs: dict
    time: jax.Array


@dataclasses.dataclass(frozen=True)
class BitFlipping:
    """Environments that reset themselves, after the goal or as many steps as there are bits."""

    bits: int
    num_envs: int

    def reset(self, key):
        bits, goal = jax.random.bernoulli(key, 0.5, (2, self.num_envs, self.bits))
        return Flips({"bits": bits, "goal": goal}, jnp.zeros(self.num_envs, int))

    def step(self, state, key, action):
        after = Flips(state.obs | {"bits": state.obs["bits"] ^ jnp.eye(self.bits, dtype=bool)[action]}, state.time + 1)
        step = jxr.Transition(state.obs, action, None, after.obs, terminated=None, truncated=after.time == self.bits)
        step = jax.vmap(with_goal)(step, {"bits": state.obs["goal"]})
        done = step.terminated | step.truncated
        return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(done, new, old), self.reset(key), after), step


class QNetwork(nn.Module):
    @nn.compact
    def __call__(self, obs):
        x = jnp.where(jnp.concatenate([obs["bits"], obs["goal"]], -1), 1.0, -1.0)
        return nn.Dense(obs["bits"].shape[-1])(nn.relu(nn.Dense(WIDTH)(x)))


class State(flax.struct.PyTreeNode):
    learner: TrainState
    target_params: Any
    replay: jxr.BufferState
    env: Flips
    episodes: jxr.EpisodeTrackerState


class HER:
    def __init__(self, bits, iterations, share):
        self.envs, self.share, self.network = BitFlipping(bits, NUM_ENVS), share, QNetwork()
        self.buffer = jxr.TransitionBuffer(NUM_ENVS * 4096, gamma=0.9, num_envs=NUM_ENVS, min_size=1000)
        self.tracker = jxr.EpisodeTracker(num_envs=NUM_ENVS)
        self.optimizer = optax.adam(jxr.LinearParameter(2e-3, 1e-4, iterations).schedule)

    def init(self, key):
        env_key, network_key = jax.random.split(key)
        env = self.envs.reset(env_key)
        params, obs = self.network.init(network_key, env.obs), jax.tree.map(lambda leaf: leaf[0], env.obs)
        learner = TrainState.create(apply_fn=self.network.apply, params=params, tx=self.optimizer)
        replay = self.buffer.init(jxr.Transition(obs, 0, 0.0, obs, terminated=False, truncated=False))
        return State(learner, params, replay, env, self.tracker.init(0.0))

    def loss(self, params, target_params, batch):
        step = batch.data
        next_value = self.network.apply(target_params, step.next_obs).max(-1).clip(0, 1)
        target = step.reward + jnp.where(step.terminated, 0, batch.discount * next_value)
        q = jnp.take_along_axis(self.network.apply(params, step.obs), step.action[:, None], 1)[:, 0]
        return jnp.mean(batch.weights * (target - q) ** 2)

    def step(self, state, key, i):
        act_key, env_key, sample_key, goal_key, share_key = jax.random.split(key, 5)
        action = common.epsilon_greedy(act_key, self.network.apply(state.learner.params, state.env.obs), 0.2)
        env, step = self.envs.step(state.env, env_key, action)

        replay = self.buffer.add(state.replay, step)
        batch = self.buffer.sample(replay, sample_key, BATCH_SIZE)
        goals = self.buffer.sample_goals(replay, goal_key, batch.ids)
        hindsight = jax.random.bernoulli(share_key, self.share, (BATCH_SIZE,))
        batch = self.buffer.relabel(replay, batch, with_goal, goals.obs, where=hindsight)

        grads = jax.grad(self.loss)(state.learner.params, state.target_params, batch)
        learner = state.learner.apply_gradients(grads=grads)
        target_params = optax.incremental_update(learner.params, state.target_params, 0.02)
        episodes = self.tracker.update(state.episodes, step.reward, done=step.terminated | step.truncated)
        return State(learner, target_params, replay, env, episodes)

    def score(self, state):
        return self.tracker.read(state.episodes).total.mean()

    def evaluate(self, params):
        """The share of 1,000 goals that the greedy policy solves."""

        def act(memory, obs):
            return memory, self.network.apply(params, obs).argmax(-1)

        return common.evaluate(dataclasses.replace(self.envs, num_envs=1000), act, None, jax.random.key(1234))


def main():
    parser = common.parser(__doc__, name="her", iterations=15_000)
    parser.add_argument("--bits", type=common.positive, default=20, help="default: %(default)s")
    parser.add_argument("--no-hindsight", action="store_true", help="relabel no row, in place of four in five")
    args = parser.parse_args()
    agent = HER(args.bits, args.iterations, 0.0 if args.no_hindsight else 0.8)
    states, iterations, scores = common.train(agent.init, agent.step, agent.score, args)
    greedy = jax.jit(jax.vmap(agent.evaluate))(states.learner.params)
    common.report(args, f"DQN on flipping {args.bits} bits", iterations * NUM_ENVS, scores, greedy)


if __name__ == "__main__":
    main()
