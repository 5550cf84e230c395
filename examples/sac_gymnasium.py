"""Soft actor-critic on a Gymnasium environment with continuous actions: a Python loop around `Stateful`.

Stop it at any moment and run it again with --resume to go on from its latest checkpoint.
"""

import argparse
import functools
from typing import Any

import common
import flax.linen as nn
import flax.struct
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jaxreplay as jxr
from jaxreplay.interop.gymnasium import GymnasiumEnv

NUM_ENVS, BATCH_SIZE, WIDTH = 4, 256, 64


class MLP(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(WIDTH)(x))
        x = nn.relu(nn.Dense(WIDTH)(x))
        return nn.Dense(self.outputs)(x)


class State(flax.struct.PyTreeNode):
    params: Any
    target_critics: Any
    optimizer: Any
    key: jax.Array


class SAC:
    def __init__(self, example):
        (self.obs_size,), (self.action_size,) = example.obs.shape, example.action.shape
        self.actor, self.critic, self.optimizer = MLP(2 * self.action_size), MLP(1), optax.adam(1e-3)

    @functools.partial(jax.jit, static_argnums=0)
    def init(self, key):
        key, actor_key, *critic_keys = jax.random.split(key, 4)
        params = {
            "actor": self.actor.init(actor_key, jnp.zeros(self.obs_size)),
            "critics": [self.critic.init(key, jnp.zeros(self.obs_size + self.action_size)) for key in critic_keys],
            "log_temperature": jnp.zeros(()),
        }
        return State(params, params["critics"], self.optimizer.init(params), key)

    def policy(self, params, obs, key):
        """An action in [-1, 1], and its log-probability."""
        mean, log_std = jnp.split(self.actor.apply(params["actor"], obs), 2, -1)
        log_std, noise = jnp.clip(log_std, -5, 2), jax.random.normal(key, mean.shape)
        x = mean + jnp.exp(log_std) * noise
        log_slope = 2 * (jnp.log(2.0) - jnp.logaddexp(x, -x))  # of tanh, and finite where that saturates
        return jnp.tanh(x), jnp.sum(jax.scipy.stats.norm.logpdf(noise) - log_std - log_slope, -1)

    def q_values(self, critics, obs, action):
        return jnp.stack([self.critic.apply(critic, jnp.concatenate([obs, action], -1))[:, 0] for critic in critics])

    def loss(self, params, target_critics, batch, key):
        """The sum of three losses, each with a gradient for its own parameters only."""
        step, fixed, (key, next_key) = batch.data, jax.lax.stop_gradient(params), jax.random.split(key)
        temperature = jnp.exp(fixed["log_temperature"])

        next_action, next_log_prob = self.policy(fixed, step.next_obs, next_key)
        next_value = self.q_values(target_critics, step.next_obs, next_action).min(0) - temperature * next_log_prob
        # A physics task may terminate on a NaN observation, which a discount of 0 would not remove.
        target = step.reward + jnp.where(step.terminated, 0, batch.discount * next_value)
        critic_loss = (self.q_values(params["critics"], step.obs, step.action) - target[None]) ** 2

        action, log_prob = self.policy(params, step.obs, key)
        actor_loss = temperature * log_prob - self.q_values(fixed["critics"], step.obs, action).min(0)
        excess_entropy = jax.lax.stop_gradient(self.action_size - log_prob.mean())
        return critic_loss.mean() + actor_loss.mean() + params["log_temperature"] * excess_entropy

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def learn(self, state, batches):
        def update(state, batch):
            key, loss_key = jax.random.split(state.key)
            grads = jax.grad(self.loss)(state.params, state.target_critics, batch, loss_key)
            updates, optimizer = self.optimizer.update(grads, state.optimizer)
            params = optax.apply_updates(state.params, updates)
            target_critics = optax.incremental_update(params["critics"], state.target_critics, 0.01)
            return State(params, target_critics, optimizer, key), None

        return jax.lax.scan(update, state, batches)[0]

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def explore(self, state, obs):
        key, action_key = jax.random.split(state.key)
        return state.replace(key=key), self.policy(state.params, obs, action_key)[0]

    @functools.partial(jax.jit, static_argnums=0)
    def exploit(self, state, obs):
        return jnp.tanh(self.actor.apply(state.params["actor"], obs)[:, : self.action_size])


def make_envs(name, num_envs):
    """Environments with flat observations and actions in [-1, 1]."""

    def wrap(env):
        space = env.action_space
        if not (isinstance(space, gymnasium.spaces.Box) and space.is_bounded() and len(space.shape) == 1):
            raise SystemExit(f"--env: SAC needs a bounded vector of continuous actions, but {name} has {space}.")
        one = np.ones(space.shape, space.dtype)
        return gymnasium.wrappers.RescaleAction(gymnasium.wrappers.FlattenObservation(env), -one, one)

    return GymnasiumEnv(gymnasium.make_vec(name, num_envs, vectorization_mode="sync", wrappers=[wrap]))


def train(args, envs, agent):
    """The trained agent's state, and its curve: the steps at which episodes ended, and their mean totals."""
    buffer, log = jxr.TransitionBuffer(200_000, gamma=0.99, num_envs=NUM_ENVS, min_size=1000), jxr.ItemBuffer(10_000)
    run = {
        "env": args.env,
        "iteration": 0,
        "agent": agent.init(jax.random.key(args.seed)),
        "replay": buffer.init(envs.example()),
        "curve": log.init({"step": 0, "total": 0.0}),
    }
    if args.resume:
        try:
            run = jxr.load(args.checkpoint, run)
        except FileNotFoundError:
            print(f"no checkpoint in {args.checkpoint} yet")
        if run["env"] != args.env:
            raise SystemExit(f"--env: {args.checkpoint} is a run on {run['env']}, not on {args.env}.")
        print(f"going on from iteration {run['iteration']}")

    state, start = run["agent"], run["iteration"]
    # A resumed run must not repeat the first one's resets and draws.
    seed = int(np.random.default_rng([args.seed, start]).integers(2**30))
    replay, curve = jxr.Stateful(buffer, seed=seed), jxr.Stateful(log)
    replay.state, curve.state = run["replay"], run["curve"]
    # No checkpoint holds the environments, so the episodes that were open in it stop there.
    replay.end_episodes()
    obs, _ = envs.reset(seed=seed)
    totals = np.zeros(NUM_ENVS)

    for i in (bar := trange(start + 1, args.iterations + 1, initial=start, total=args.iterations)):
        state, action = agent.explore(state, obs)
        step = envs.step(action)
        obs = step.obs
        replay.add(step.transition, mask=step.mask)
        if replay.can_sample():
            state = agent.learn(state, replay.sample((NUM_ENVS, BATCH_SIZE)))

        totals += step.mask * step.transition.reward
        if (ended := step.transition.terminated | step.transition.truncated).any():
            curve.add({"step": i * NUM_ENVS, "total": totals[ended].mean()})
            bar.set_postfix_str(f"return {totals[ended].mean():.4g}", refresh=False)
            totals[ended] = 0
        if i % args.save_every == 0 or i == args.iterations:
            # One save for everything: it replaces the last one whole or not at all, so the parts always agree.
            run |= {"iteration": i, "agent": state, "replay": replay.state, "curve": curve.state}
            jxr.save(args.checkpoint, run)

    held = jax.device_get(curve.get_all())
    return state, held.data["step"][held.valid], held.data["total"][held.valid]


def evaluate(envs, act):
    """The mean return of one episode in each environment."""
    obs, _ = envs.reset(seed=1234)
    totals, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while running.any():
        step = envs.step(act(obs))
        obs, totals = step.obs, totals + running * step.transition.reward
        running &= ~(step.transition.terminated | step.transition.truncated)
    return totals.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--env", default="Pendulum-v1", help="a Gymnasium id")
    parser.add_argument("--seed", type=int, default=0, help="of the agent and the environments")
    parser.add_argument("--iterations", type=common.positive, default=4000, help="in all, counting those resumed")
    parser.add_argument("--checkpoint", default="sac_gymnasium.checkpoint", help="a folder; each save replaces it")
    parser.add_argument("--save-every", type=common.positive, default=1000, help="iterations between checkpoints")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint, if there is one")
    parser.add_argument("--plot", default="sac_gymnasium.png", help="where the curve goes")
    args = parser.parse_args()

    envs = make_envs(args.env, NUM_ENVS)
    agent = SAC(envs.example())
    state, steps, totals = train(args, envs, agent)
    final = evaluate(make_envs(args.env, 50), functools.partial(agent.exploit, state))
    common.report(args, f"SAC on {args.env}", steps, totals[:, None], [final])


if __name__ == "__main__":
    main()
