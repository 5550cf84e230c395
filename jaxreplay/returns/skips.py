"""Skipped rows, which are not the agent's moves.

Consecutive skipped rows make a run. A run is folded into the step before it in its episode: that step gets the run's
rewards undiscounted, and the flags and `next_values` of the run's last row.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxreplay.returns.recurrence import discounted_sum
from jaxreplay.returns.trajectory import Trajectory

Result = TypeVar("Result")


def through_skips(estimator: Callable[[Trajectory], Result], steps: Trajectory) -> Result:
    """Runs a recurrence as if each run were folded into its step.

    The rows stay where they are. Within a step and its run, each row passes the sum on undiscounted, and only the last
    one discounts and bootstraps.
    """
    if steps.skip is None:
        return estimator(steps)
    goes_on = _goes_on(steps)
    factors = jax.tree.map(lambda x: jnp.where(goes_on, 1, _of_step(x, steps.skip)), (steps.gamma, steps.lam))
    values, next_values = _zeroed(steps.values, steps.skip), _zeroed(steps.next_values, goes_on)
    result = estimator(steps.replace(gamma=factors[0], lam=factors[1], values=values, next_values=next_values))
    return _zeroed(result, steps.skip)


def without_skips(estimator: Callable[[Trajectory], jax.Array], steps: Trajectory) -> jax.Array:
    """Runs an estimator that reads only rewards and counts rows, as a horizon does, so that runs do not count.

    It folds each run into its step, sorts the skipped rows to the end, runs the estimator, and restores the order.
    """
    if steps.skip is None:
        return estimator(steps)
    last_of_run, one = ~_goes_on(steps), jnp.ones((), steps.rewards.dtype)

    def over_run(x: jax.Array) -> jax.Array:
        return discounted_sum(Trajectory(x, last_of_run, gamma=one))

    ends = steps.skip | (over_run(steps.ends.astype(one.dtype)) > 0)
    folded = Trajectory(_zeroed(over_run(steps.rewards), steps.skip), ends, gamma=steps.gamma, window=steps.window)
    order = jnp.argsort(steps.skip, 0, stable=True)
    result = estimator(jax.tree.map(lambda x: jnp.take_along_axis(x, order, 0) if x.ndim else x, folded))
    return jnp.take_along_axis(result, jnp.argsort(order, 0), 0)


def _goes_on(steps: Trajectory) -> jax.Array:
    """Where the next row is skipped and in the same episode. The last row is an end."""
    return ~steps.ends & jnp.roll(steps.skip, -1, 0)


def _of_step(setting: jax.Array, skip: jax.Array) -> jax.Array:
    """If `gamma` or `lam` has a value for each row, gives each skipped row the value of the step before it."""
    if not setting.ndim:
        return setting
    time = jax.lax.broadcasted_iota(jnp.int32, skip.shape, 0)
    return jnp.take_along_axis(setting, jax.lax.cummax(jnp.where(skip, 0, time)), 0)


def _zeroed(tree: Result, where: jax.Array) -> Result:
    zeroed: Result = jax.tree.map(lambda x: jnp.where(where, 0, x), tree)
    return zeroed
