"""Multi-step targets that bootstrap from a value.

In the formulas `V'` is `next_values`, and `d` is `gamma`, or 0 where terminated. A row is an *end* if it
is terminated, truncated, the last one, or followed by a masked one.
"""

import jax
import jax.numpy as jnp

from jaxreplay.base.types import ArrayLike
from jaxreplay.returns.recurrence import accumulate, accumulate_window
from jaxreplay.returns.trajectory import Trajectory, along_time


def lambda_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    *,
    terminated: ArrayLike | None,
    truncated: ArrayLike | None,
    gamma: ArrayLike,
    lam: ArrayLike,
    mask: ArrayLike | None = None,
    time_axis: int | None = None,
    stop_gradient: bool = True,
) -> jax.Array:
    """Computes the targets of TD(lambda), or of Peng's Q(lambda) when `next_values` are the largest Q-values.

    They are `G[t] = r[t] + d[t] ((1 - lam) V'[t] + lam G[t+1])`, and `r[t] + d[t] V'[t]` at an end.

    Args:
        rewards: The reward of each step, `[T]` or any shape with time on `time_axis`, such as `[T, num_envs]`.
        next_values: The value of each step's true `next_obs`, shaped like `rewards`.
        terminated: Bools, true where an episode and its value end. They have the shape of `rewards`, or only its
            leading axes if each step has several rewards. None means never, as in an imagined rollout.
        truncated: Bools shaped like `terminated`, true where an episode is cut short and its value goes on, as at a
            time limit. None means never.
        gamma: The discount, as a scalar in `[-1, 1]` or an array shaped like `terminated`.
        lam: The trace decay, as a scalar in `[0, 1]` or an array shaped like `terminated`.
        mask: Bools shaped like `terminated`, false for padding. Such a row gives 0, is never read, and makes the row
            before it count as truncated.
        time_axis: Which axis is time. It is required when `rewards` has more than one axis.
        stop_gradient: Whether the result is a constant under differentiation.

    Returns:
        An array shaped like `rewards`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> flags = dict(terminated=[0, 0, 1], truncated=None)
        >>> jxr.lambda_returns([1, 2, 4], [2, 10, 6], **flags, gamma=0.5, lam=0.5).tolist()
        [2.875, 5.5, 4.0]
    """
    return along_time(
        _lambda_returns,
        time_axis,
        stop_gradient,
        rewards=rewards,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        gamma=gamma,
        lam=lam,
        mask=mask,
    )


def _lambda_returns(steps: Trajectory) -> jax.Array:
    def terms(row: Trajectory) -> tuple[jax.Array, jax.Array]:
        lam = row.inside(row.lam)
        next_values = jnp.where(row.terminated, 0, row.next_values)
        return row.bootstrap((1 - lam) * next_values), row.inside(row.gamma) * lam

    return accumulate(terms, steps)


def n_step_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    *,
    terminated: ArrayLike | None,
    truncated: ArrayLike | None,
    gamma: ArrayLike,
    n: int | jax.Array,
    mask: ArrayLike | None = None,
    time_axis: int | None = None,
    stop_gradient: bool = True,
) -> jax.Array:
    """Computes the discounted sum of `n` rewards, bootstrapped from the state that they lead to.

    It is `G[t] = r[t] + gamma r[t+1] + ... + gamma^(m-1) (r[u] + d[u] V'[u])` with `u = t + m - 1`, where `m` is `n`,
    or fewer if an end comes first.

    The compiled program does not grow with `n`. It makes `log(n)` passes over the `T` steps on a CPU, and `log(T)` on a
    GPU or TPU or when differentiated. So does `discounted_returns` with a `horizon`.

    Args:
        rewards: The reward of each step, `[T]` or any shape with time on `time_axis`, such as `[T, num_envs]`.
        next_values: The value of each step's true `next_obs`, shaped like `rewards`.
        terminated: Bools, true where an episode and its value end. They have the shape of `rewards`, or only its
            leading axes if each step has several rewards. None means never, as in an imagined rollout.
        truncated: Bools shaped like `terminated`, true where an episode is cut short and its value goes on, as at a
            time limit. None means never.
        gamma: The discount, as a scalar in `[-1, 1]` or an array shaped like `terminated`.
        n: The most rewards in one sum, an integer scalar of at least 1. It may be traced, and may exceed `T`.
        mask: Bools shaped like `terminated`, false for padding. Such a row gives 0, is never read, and makes the row
            before it count as truncated.
        time_axis: Which axis is time. It is required when `rewards` has more than one axis.
        stop_gradient: Whether the result is a constant under differentiation.

    Returns:
        An array shaped like `rewards`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> flags = dict(terminated=[0, 0, 1], truncated=None)
        >>> jxr.n_step_returns([1, 2, 4], [2, 10, 6], **flags, gamma=0.5, n=2).tolist()
        [4.5, 4.0, 4.0]
    """
    return along_time(
        _n_step_returns,
        time_axis,
        stop_gradient,
        rewards=rewards,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        gamma=gamma,
        n=n,
        mask=mask,
    )


def _n_step_returns(steps: Trajectory) -> jax.Array:
    return accumulate_window(steps, steps.bootstrap(steps.next_values))


def retrace(
    rewards: ArrayLike,
    next_q: ArrayLike,
    next_values: ArrayLike,
    *,
    next_ratios: ArrayLike,
    terminated: ArrayLike | None,
    truncated: ArrayLike | None,
    gamma: ArrayLike,
    lam: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    time_axis: int | None = None,
    stop_gradient: bool = True,
) -> jax.Array:
    """Computes Retrace targets for the Q-value of each step's own action (Munos et al., 2016).

    They are `G[t] = r[t] + d[t] (V'[t] + lam min(1, next_ratios[t]) (G[t+1] - next_q[t]))`, and `r[t] + d[t] V'[t]` at
    an end. No next action was taken there, so `next_q` and `next_ratios` are not read.

    Args:
        rewards: The reward of each step, `[T]` or any shape with time on `time_axis`, such as `[T, num_envs]`.
        next_q: The Q-value of `next_obs` and the action taken there, shaped like `rewards`.
        next_values: The Q-value of `next_obs` expected under the target policy, shaped like `rewards`.
        next_ratios: The probability of the action taken at `next_obs` under the target policy, divided by that under
            the policy that acted. It is shaped like `rewards` or `terminated`.
        terminated: Bools, true where an episode and its value end. They have the shape of `rewards`, or only its
            leading axes if each step has several rewards. None means never, as in an imagined rollout.
        truncated: Bools shaped like `terminated`, true where an episode is cut short and its value goes on, as at a
            time limit. None means never.
        gamma: The discount, as a scalar in `[-1, 1]` or an array shaped like `terminated`.
        lam: The trace decay, as a scalar in `[0, 1]` or an array shaped like `terminated`.
        mask: Bools shaped like `terminated`, false for padding. Such a row gives 0, is never read, and makes the row
            before it count as truncated.
        time_axis: Which axis is time. It is required when `rewards` has more than one axis.
        stop_gradient: Whether the result is a constant under differentiation.

    Returns:
        An array shaped like `rewards`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> flags = dict(terminated=[0, 1], truncated=None)
        >>> jxr.retrace([1, 4], [2, 0], [3, 0], next_ratios=[0.5, 1], **flags, gamma=0.5).tolist()
        [3.0, 4.0]
    """
    return along_time(
        _retrace,
        time_axis,
        stop_gradient,
        rewards=rewards,
        next_q=next_q,
        next_values=next_values,
        next_ratios=next_ratios,
        terminated=terminated,
        truncated=truncated,
        gamma=gamma,
        lam=lam,
        mask=mask,
    )


def _retrace(steps: Trajectory) -> jax.Array:
    def terms(row: Trajectory) -> tuple[jax.Array, jax.Array]:
        trace = row.inside(row.lam) * jnp.minimum(1, row.inside(row.ratios))
        return row.bootstrap(row.next_values - trace * row.inside(row.next_q)), row.inside(row.gamma) * trace

    return accumulate(terms, steps)
