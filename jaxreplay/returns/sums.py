"""Sums of rewards within episodes, with no bootstrap."""

import jax
import jax.numpy as jnp

from jaxreplay.base.types import ArrayLike
from jaxreplay.returns.recurrence import accumulate_window, discounted_sum
from jaxreplay.returns.skips import through_skips, without_skips
from jaxreplay.returns.trajectory import Trajectory, along_time


def discounted_returns(
    rewards: ArrayLike,
    *,
    done: ArrayLike | None,
    gamma: ArrayLike = 1.0,
    horizon: int | jax.Array | None = None,
    mask: ArrayLike | None = None,
    time_axis: int | None = None,
    skip: ArrayLike | None = None,
) -> jax.Array:
    """Computes the discounted sum of the rewards from each step to the end of its episode.

    It is `G[t] = r[t] + gamma r[t+1] + gamma^2 r[t+2] + ...`, for at most `horizon` terms. An unfinished episode is
    summed as far as it goes. The result is differentiable.

    Args:
        rewards: The reward of each step, `[T]` or any shape with time on `time_axis`, such as `[T, num_envs]`.
        done: Bools, true on an episode's last step. They have the shape of `rewards`, or only its leading axes if each
            step has several rewards. None means never.
        gamma: The discount, as a scalar in `[-1, 1]` or an array shaped like `done`.
        horizon: The most rewards in one sum, an integer scalar of at least 1 that may be traced. None sets no limit.
        mask: Bools shaped like `done`, false for padding. Such a row gives 0, is never read, and ends the episode
            before it.
        time_axis: Which axis is time. It is required when `rewards` has more than one axis.
        skip: Bools shaped like `done`, true for rows that are not the agent's moves. They give 0. The step before a run
            of them in its episode, if there is one, takes the run's rewards undiscounted, and counts once in `horizon`.

    Returns:
        An array shaped like `rewards`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> jxr.discounted_returns([1, 2, 4, 8], done=[0, 0, 1, 0], gamma=0.5).tolist()
        [3.0, 4.0, 4.0, 8.0]
        >>> jxr.discounted_returns([1, 2, 4, 8], done=[0, 0, 0, 0], horizon=2).tolist()
        [3.0, 6.0, 12.0, 8.0]
    """
    return along_time(
        _discounted_returns,
        time_axis,
        False,
        rewards=rewards,
        done=done,
        gamma=gamma,
        horizon=horizon,
        mask=mask,
        skip=skip,
    )


def _discounted_returns(steps: Trajectory) -> jax.Array:
    if steps.window is not None:
        return without_skips(lambda steps: accumulate_window(steps, steps.rewards), steps)
    return through_skips(discounted_sum, steps)


def episode_totals(
    rewards: ArrayLike, *, done: ArrayLike | None, mask: ArrayLike | None = None, time_axis: int | None = None
) -> jax.Array:
    """Gives every step the undiscounted sum of all rewards of its episode, earlier ones included.

    An unfinished episode gets its sum so far. The result is differentiable.

    Args:
        rewards: The reward of each step, `[T]` or any shape with time on `time_axis`, such as `[T, num_envs]`.
        done: Bools, true on an episode's last step. They have the shape of `rewards`, or only its leading axes if each
            step has several rewards. None means never.
        mask: Bools shaped like `done`, false for padding. Such a row gives 0, is never read, and ends the episode
            before it.
        time_axis: Which axis is time. It is required when `rewards` has more than one axis.

    Returns:
        An array shaped like `rewards`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> jxr.episode_totals([1, 2, 3, 4, 5], done=[0, 1, 0, 0, 0]).tolist()
        [3.0, 3.0, 12.0, 12.0, 12.0]
    """
    return along_time(_episode_totals, time_axis, False, rewards=rewards, done=done, mask=mask)


def _episode_totals(steps: Trajectory) -> jax.Array:
    # The return of an episode's first step is the episode's total. With every other return set to 0, a second sum that
    # runs forward in time copies that total to each step of the episode, without rounding.
    steps = steps.replace(gamma=jnp.ones((), steps.rewards.dtype))
    starts = jnp.roll(steps.ends, 1, axis=0)
    totals = jnp.where(starts, _discounted_returns(steps), 0)
    return _discounted_returns(Trajectory(totals[::-1], starts[::-1], gamma=steps.gamma))[::-1]
