"""Estimators of value targets together with advantages.

In the formulas `V` is `values`, `V'` is `next_values`, and `d` is `gamma`, or 0 where terminated. A row
is an *end* if it is terminated, truncated, the last one, or followed by a masked one.
"""

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node
from jaxreplay.base.settings import Scalar
from jaxreplay.base.types import ArrayLike
from jaxreplay.returns.recurrence import accumulate
from jaxreplay.returns.skips import through_skips
from jaxreplay.returns.trajectory import Trajectory, along_time, evaluate


class Estimate(Node):
    """What an advantage estimator returns. Read its two arrays by name, since it does not unpack as a tuple.

    Like the results of all return functions they are float32, also for bfloat16 or integer inputs. With x64 on they
    are float64 if any reward, value or ratio is.

    Attributes:
        targets: What the critic should have predicted, shaped like the rewards.
        advantages: The weights of the policy gradient, shaped like the rewards and not normalized. Like the targets
            they are constants by default, so a critic's loss is `(targets - values) ** 2`.
    """

    targets: jax.Array
    advantages: jax.Array


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    *,
    terminated: ArrayLike | None,
    truncated: ArrayLike | None,
    gamma: ArrayLike,
    lam: ArrayLike,
    mask: ArrayLike | None = None,
    time_axis: int | None = None,
    stop_gradient: bool = True,
    skip: ArrayLike | None = None,
) -> Estimate:
    """Computes generalized advantage estimates (Schulman et al., 2016), as PPO uses them.

    The advantages are `A[t] = r[t] + d[t] V'[t] - V[t] + gamma lam A[t+1]`, without the last term at an end. The
    targets are `A + V`.

    The compiled program of a return function does not grow with the number of steps `T`. A sum to the episode's end
    takes `T` trips of a loop on a CPU. On a GPU or TPU it takes `log T` trips and `T log T` work. The two add in
    different orders, so platforms agree only to rounding. On a CPU, large arrays are fastest with time as axis 0 and
    all environments in one call, since any other `time_axis` transposes the inputs.

    Args:
        rewards: The reward of each step, `[T]` or any shape with time on `time_axis`, such as `[T, num_envs]`.
        values: The value of each step's `obs`, shaped like `rewards`.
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
        skip: Bools shaped like `terminated`, true for rows that are not the agent's moves, such as a tool's tokens. The
            step before a run of them in its episode, if there is one, takes the run's rewards undiscounted, its last
            `next_values` and its flags. Skipped rows give 0, and their `values` are never read.
            verl differs: it ignores the rewards of skipped tokens, and whitens the advantages.

    Returns:
        An `Estimate` whose `targets` and `advantages` are each shaped like `rewards`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> flags = dict(terminated=[0, 0, 0], truncated=[0, 1, 0])
        >>> estimate = jxr.gae([1, 2, 4], [1, 2, 3], [2, 10, 6], **flags, gamma=0.5, lam=0.5)
        >>> estimate.advantages.tolist(), estimate.targets.tolist()
        ([2.25, 5.0, 4.0], [3.25, 7.0, 7.0])
    """
    return along_time(
        _gae_through_skips,
        time_axis,
        stop_gradient,
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        gamma=gamma,
        lam=lam,
        mask=mask,
        skip=skip,
    )


def _gae_through_skips(steps: Trajectory) -> Estimate:
    return through_skips(_gae, steps)


def _gae(steps: Trajectory) -> Estimate:
    def terms(row: Trajectory) -> tuple[jax.Array, jax.Array]:
        return row.bootstrap(row.next_values) - row.values, row.inside(row.gamma) * row.inside(row.lam)

    advantages = accumulate(terms, steps)
    return Estimate(advantages + steps.values, advantages)


def td_advantage(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    *,
    terminated: ArrayLike | None,
    gamma: ArrayLike,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> Estimate:
    """Computes the one-step target `r + d V'`, and the TD error `r + d V' - V` as the advantage.

    Each step stands alone, so there is no time axis, and a truncation changes nothing.

    Args:
        rewards: The reward of each step, in any shape.
        values: The value of each step's `obs`, shaped like `rewards`.
        next_values: The value of each step's true `next_obs`, shaped like `rewards`.
        terminated: Bools, true where an episode and its value end. They have the shape of `rewards`, or only its
            leading axes if each step has several rewards. None means never, as in an imagined rollout.
        gamma: The discount, as a scalar in `[-1, 1]` or an array shaped like `terminated`.
        mask: Bools shaped like `terminated`, false for padding. Such a row gives 0 and is never read.
        stop_gradient: Whether the result is a constant under differentiation.

    Returns:
        An `Estimate` whose `targets` and `advantages` are each shaped like `rewards`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> estimate = jxr.td_advantage([1, 1], [2, 2], [10, 10], terminated=[0, 1], gamma=0.5)
        >>> estimate.advantages.tolist(), estimate.targets.tolist()
        ([4.0, -1.0], [6.0, 1.0])
    """
    return evaluate(
        _td_advantage,
        None,
        stop_gradient,
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        gamma=gamma,
        mask=mask,
    )


def _td_advantage(steps: Trajectory) -> Estimate:
    targets = steps.bootstrap(steps.next_values)
    return Estimate(targets, targets - steps.values)


def monte_carlo_advantage(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    *,
    terminated: ArrayLike | None,
    truncated: ArrayLike | None,
    gamma: ArrayLike,
    mask: ArrayLike | None = None,
    time_axis: int | None = None,
    stop_gradient: bool = True,
) -> Estimate:
    """Computes the discounted return to each episode's end as the target, and `target - V` as the advantage.

    The targets are `G[t] = r[t] + d[t] G[t+1]`, with `V'[t]` in place of `G[t+1]` at an end. No other row of
    `next_values` is read.

    Args:
        rewards: The reward of each step, `[T]` or any shape with time on `time_axis`, such as `[T, num_envs]`.
        values: The value of each step's `obs`, shaped like `rewards`.
        next_values: The value of each step's true `next_obs`, shaped like `rewards`.
        terminated: Bools, true where an episode and its value end. They have the shape of `rewards`, or only its
            leading axes if each step has several rewards. None means never, as in an imagined rollout.
        truncated: Bools shaped like `terminated`, true where an episode is cut short and its value goes on, as at a
            time limit. None means never.
        gamma: The discount, as a scalar in `[-1, 1]` or an array shaped like `terminated`.
        mask: Bools shaped like `terminated`, false for padding. Such a row gives 0, is never read, and makes the row
            before it count as truncated.
        time_axis: Which axis is time. It is required when `rewards` has more than one axis.
        stop_gradient: Whether the result is a constant under differentiation.

    Returns:
        An `Estimate` whose `targets` and `advantages` are each shaped like `rewards`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> flags = dict(terminated=[0, 0, 1], truncated=[0, 1, 0])
        >>> estimate = jxr.monte_carlo_advantage([1, 2, 4], [1, 2, 3], [2, 10, 6], **flags, gamma=0.5)
        >>> estimate.advantages.tolist(), estimate.targets.tolist()
        ([3.5, 5.0, 1.0], [4.5, 7.0, 4.0])
    """
    return along_time(
        _monte_carlo_advantage,
        time_axis,
        stop_gradient,
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        gamma=gamma,
        mask=mask,
    )


def _monte_carlo_advantage(steps: Trajectory) -> Estimate:
    def terms(row: Trajectory) -> tuple[jax.Array, jax.Array]:
        return row.bootstrap(jnp.where(row.ends, row.next_values, 0)), row.inside(row.gamma)

    targets = accumulate(terms, steps)
    return Estimate(targets, targets - steps.values)


def vtrace(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    *,
    ratios: ArrayLike,
    terminated: ArrayLike | None,
    truncated: ArrayLike | None,
    gamma: ArrayLike,
    lam: ArrayLike = 1.0,
    rho_clip: Scalar = 1.0,
    pg_rho_clip: Scalar = 1.0,
    mask: ArrayLike | None = None,
    time_axis: int | None = None,
    stop_gradient: bool = True,
) -> Estimate:
    """Computes V-trace targets and policy-gradient advantages for off-policy steps (Espeholt et al., 2018).

    With `rho` for `ratios`, the targets are `V + e` and the advantages `A`:

        e[t] = min(rho_clip, rho[t]) (r[t] + d[t] V'[t] - V[t]) + gamma lam min(1, rho[t]) e[t+1]
        A[t] = min(pg_rho_clip, rho[t]) (r[t] + d[t] (V[t+1] + lam e[t+1]) - V[t])

    At an end, `e[t+1]` is 0 and `V[t+1]` is `V'[t]`.

    Args:
        rewards: The reward of each step, `[T]` or any shape with time on `time_axis`, such as `[T, num_envs]`.
        values: The value of each step's `obs`, shaped like `rewards`.
        next_values: The value of each step's true `next_obs`, shaped like `rewards`.
        ratios: The probability of each step's action under the policy being learned, divided by that under the policy
            that acted. It is no logarithm, and is shaped like `rewards` or `terminated`.
        terminated: Bools, true where an episode and its value end. They have the shape of `rewards`, or only its
            leading axes if each step has several rewards. None means never, as in an imagined rollout.
        truncated: Bools shaped like `terminated`, true where an episode is cut short and its value goes on, as at a
            time limit. None means never.
        gamma: The discount, as a scalar in `[-1, 1]` or an array shaped like `terminated`.
        lam: The trace decay, as a scalar in `[0, 1]` or an array shaped like `terminated`.
        rho_clip: The largest ratio that weights a TD error in the targets, a scalar that may be infinite.
        pg_rho_clip: The largest ratio that weights an advantage, a scalar that may be infinite.
        mask: Bools shaped like `terminated`, false for padding. Such a row gives 0, is never read, and makes the row
            before it count as truncated.
        time_axis: Which axis is time. It is required when `rewards` has more than one axis.
        stop_gradient: Whether the result is a constant under differentiation.

    Returns:
        An `Estimate` whose `targets` and `advantages` are each shaped like `rewards`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> flags = dict(terminated=[0, 1], truncated=None)
        >>> estimate = jxr.vtrace([1, 4], [0, 0], [0, 0], ratios=[2, 0.5], **flags, gamma=0.5, pg_rho_clip=2)
        >>> estimate.advantages.tolist(), estimate.targets.tolist()
        ([4.0, 2.0], [2.0, 2.0])
    """
    return along_time(
        _vtrace,
        time_axis,
        stop_gradient,
        rewards=rewards,
        values=values,
        next_values=next_values,
        ratios=ratios,
        terminated=terminated,
        truncated=truncated,
        gamma=gamma,
        lam=lam,
        rho_clip=rho_clip,
        pg_rho_clip=pg_rho_clip,
        mask=mask,
    )


def _vtrace(steps: Trajectory) -> Estimate:
    def terms(row: Trajectory) -> tuple[jax.Array, jax.Array]:
        error = jnp.minimum(row.rho_clip, row.ratios) * (row.bootstrap(row.next_values) - row.values)
        return error, row.inside(row.gamma) * row.inside(row.lam) * jnp.minimum(1, row.ratios)

    errors = accumulate(terms, steps)
    next_errors = steps.inside(steps.lam) * steps.inside(jnp.roll(errors, -1, axis=0))
    next_values = jnp.where(steps.ends, steps.next_values, jnp.roll(steps.values, -1, axis=0))
    advantages = steps.bootstrap(next_values + next_errors) - steps.values
    return Estimate(steps.values + errors, jnp.minimum(steps.pg_rho_clip, steps.ratios) * advantages)
