"""What learns from a batch. Every contender gets the same learner, which gives each row its TD error."""

import jax
import jax.numpy as jnp

INPUTS, OUTPUTS = 32, 16


def initial_weights() -> jax.Array:
    return jnp.full((INPUTS, OUTPUTS), 1e-3)


def learn(weights, obs, reward, next_obs, importance=1.0):
    """One update of a 32 x 16 layer on the last 32 numbers of each observation. A sequence has its first error."""
    obs, next_obs = (x.reshape(reward.size, -1)[:, -INPUTS:].astype(jnp.float32) / 256 for x in (obs, next_obs))
    inputs = obs.shape[1]

    def loss(weights):
        values, next_values = obs @ weights[:inputs], jax.lax.stop_gradient(next_obs @ weights[:inputs])
        errors = (reward.ravel() + 0.99 * next_values.max(1) - values[:, 0]).reshape(len(reward), -1)
        return jnp.mean(importance * jnp.mean(errors**2, 1)), errors[:, 0]

    grads, errors = jax.grad(loss, has_aux=True)(weights)
    return weights - 1e-4 * grads, errors


def no_network(weights, obs, reward, next_obs, importance=1.0):
    """The least that makes each row's error depend on its data."""
    obs, reward, next_obs = (x.reshape(len(x), -1)[:, -1].astype(jnp.float32) for x in (obs, reward, next_obs))
    return weights, reward + (next_obs - obs) / 256
