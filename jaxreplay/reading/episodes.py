"""The steps of whole episodes, and their returns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.base.numerics import widen
from jaxreplay.base.settings import Scalar
from jaxreplay.base.step import Transition
from jaxreplay.base.types import Count
from jaxreplay.items.offers import Items
from jaxreplay.reading.around import run_from, until_end
from jaxreplay.returns.sums import discounted_returns, episode_totals
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.steps import Steps

Returns = tuple[jax.Array, jax.Array]  # the discounted returns, and the undiscounted totals


class Outcome(NamedTuple):
    """What became of single steps' episodes, under the names that a `StepBatch` has for it."""

    returns: jax.Array
    totals: jax.Array
    episode_terminated: jax.Array


def finished_steps(steps: Steps, episodes: Items) -> Ring:
    """The steps of the episodes on offer: from the oldest one's start to the pending one's."""
    ring, offered = steps.ring, episodes.ring(steps.ring)
    oldest = episodes.first_step(offered.at_rank(offered.envs, jnp.zeros_like(offered.count)))
    pending_steps = episodes.pending * episodes.phase
    count = jnp.where(oldest.valid, ring.count - ring.rank_of(oldest) - pending_steps, 0)
    return ring.without_newest(pending_steps).keeping(count)


def padded_returns(rewards: jax.Array, mask: jax.Array, gamma: Scalar, horizon: Count | None) -> Returns:
    """The returns of episodes that are padded with zeros. Time is the last axis of `mask`, and the totals lack it."""
    axis = mask.ndim - 1
    returns = discounted_returns(rewards, done=~mask, gamma=gamma, horizon=horizon, time_axis=axis)
    return returns, jnp.sum(rewards.astype(returns.dtype), axis)


def outcome_at(
    steps: Steps, start: Place, offsets: jax.Array, length: int, gamma: Scalar, horizon: Count | None
) -> Outcome:
    """The outcome of the step at `offsets` in each episode. It reads the whole episode, of at most `length` steps."""
    taken, axis = until_end(steps, start, length), offsets.ndim
    run = run_from(steps, start, length, taken)
    returns, totals = padded_returns(steps.reward.read(run), run.valid, gamma, horizon)
    last = steps.mark(steps.ring.moved(start, taken - 1))
    return Outcome(jnp.take_along_axis(returns, widen(offsets, returns), axis).squeeze(axis), totals, last.terminated)


def stream_outcomes(data: Transition, mask: jax.Array, gamma: Scalar, horizon: Count | None) -> Outcome:
    """The outcome of each of `[T, E]` consecutive steps."""
    ends = {"done": data.terminated | data.truncated, "mask": mask}
    return Outcome(
        discounted_returns(data.reward, **ends, gamma=gamma, horizon=horizon, time_axis=0),
        episode_totals(data.reward, **ends, time_axis=0),
        # Only an episode's last step can be terminated, so this sum carries its flag back to the others.
        discounted_returns(data.terminated, **ends, time_axis=0) > 0,
    )
