"""Soft actor-critic's networks, loss and update, which sac_gymnasium.py and offline_to_online.py share."""

import functools
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import optax

WIDTH = 64


class MLP(nn.Module):
    outputs: int
    layer_norm: bool = False

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.Dense(WIDTH)(x)
            x = nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)
        return nn.Dense(self.outputs)(x)


class State(flax.struct.PyTreeNode):
    params: Any
    target_critics: Any
    optimizer: Any
    key: jax.Array


class SAC:
    """For steps like `example`, with flat observations and actions in [-1, 1]. `layer_norm` is for the critics."""

    def __init__(self, example, *, layer_norm=False):
        (self.obs_size,), (self.action_size,) = example.obs.shape, example.action.shape
        self.actor, self.critic, self.optimizer = MLP(2 * self.action_size), MLP(1, layer_norm), optax.adam(1e-3)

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

    def update(self, state, batch):
        """The next state, with no priorities and nothing to report, as `Stateful.learn` takes it."""
        key, loss_key = jax.random.split(state.key)
        grads = jax.grad(self.loss)(state.params, state.target_critics, batch, loss_key)
        updates, optimizer = self.optimizer.update(grads, state.optimizer)
        params = optax.apply_updates(state.params, updates)
        target_critics = optax.incremental_update(params["critics"], state.target_critics, 0.01)
        return State(params, target_critics, optimizer, key), None, None

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def learn(self, state, batches):
        return jax.lax.scan(lambda state, batch: (self.update(state, batch)[0], None), state, batches)[0]

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def explore(self, state, obs):
        key, action_key = jax.random.split(state.key)
        return state.replace(key=key), self.policy(state.params, obs, action_key)[0]

    @functools.partial(jax.jit, static_argnums=0)
    def exploit(self, state, obs):
        return jnp.tanh(self.actor.apply(state.params["actor"], obs)[:, : self.action_size])
