"""Steps as they read back, with their frame stacks."""

from typing import NamedTuple

import chex
import jax.numpy as jnp

from jaxreplay.base.step import Transition
from jaxreplay.base.types import Padding, PyTree
from jaxreplay.reading.around import split_mark
from jaxreplay.storage.ring import Place, along_last_axis
from jaxreplay.storage.steps import Steps
from jaxreplay.storage.timeline import Timeline


class Stacking(NamedTuple):
    """How many frames a stack has, and what stands for those before the episode's start. 1 adds no axis."""

    frames: int = 1
    padding: Padding = "zeros"

    @property
    def lookback(self) -> int:
        """How many steps before a held one a read needs."""
        return self.frames - 1


def read_single(steps: Timeline, place: Place, stacking: Stacking) -> PyTree:
    """Single steps of either kind. Only a `Transition` has frames to stack."""
    return read_steps(steps, place, stacking) if isinstance(steps, Steps) else steps.read(place)


def read_steps(steps: Steps, first: Place, stacking: Stacking, last: Place | None = None) -> Transition:
    """The steps at `first`, or with `next_obs` and the flags from `last`."""
    chex.assert_scalar_in(stacking.lookback, 0, steps.ring.lookback)
    last, kept = first if last is None else last, steps.observations
    if stacking.lookback:
        obs = kept.read_obs(_stack(steps, first, stacking))
        next_obs = kept.read_next_stack(
            _stack(steps, last, stacking._replace(frames=stacking.lookback)), last.widened()
        )
    else:
        obs, next_obs = kept.read_obs(first), kept.read_next_obs(last)
    mark = split_mark(steps, last)
    return Transition(
        obs,
        steps.action.read(first),
        steps.reward.read(first),
        next_obs,
        terminated=mark.terminated,
        truncated=mark.truncated,
        extras=steps.extras.read(first),
    )


def _stack(steps: Steps, newest: Place, stacking: Stacking) -> Place:
    """The steps whose `obs` make the stack up to each place, along a new last axis. It runs on through a split."""
    back = stacking.lookback - along_last_axis(newest, stacking.frames)
    position = steps.mark(newest).position[..., None]
    if stacking.padding == "edge":
        return steps.ring.moved(newest.widened(), -jnp.minimum(back, position))
    return steps.ring.moved(newest.widened(), -back).only(back <= position)
