"""Draws hindsight goals: it picks a stored step of each item's episode, and reads that step's `next_obs`."""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node
from jaxreplay.base.settings import Scalar, check_choice, check_number, compiled
from jaxreplay.base.types import PyTree
from jaxreplay.reading.around import extent
from jaxreplay.reading.stacks import Stacking, read_steps
from jaxreplay.samplers.integers import below, geometric
from jaxreplay.states.buffer_states import BufferState

Strategy = Literal["future", "final", "episode"]
Tail = Literal["renormalize", "clip"]


class Goals(Node):
    """What `sample_goals` returns, which is one goal for each id. `[*B]` is the shape of the ids.

    Attributes:
        obs: The `next_obs` of a stored step of the item's episode, with `[*B]` before each leaf's own axes. With
            `frame_stack` it is a stack, as in a batch.
        offsets: `[*B]`, how many steps after the item's first that step is. At 0, the item's first step reaches the
            goal.
        valid: `[*B]`, false for an id whose item has been evicted. All else in its row is zero.
    """

    obs: PyTree
    offsets: jax.Array
    valid: jax.Array


def check_options(state: BufferState, strategy: Strategy, discount: Scalar | None, tail: Tail) -> None:
    if state.items.rule.crosses:
        raise ValueError('boundary: a goal must be of the item\'s own episode, and "cross" knows none. Use "pad".')
    check_choice("strategy", strategy, ("future", "final", "episode"))
    check_choice("tail", tail, ("renormalize", "clip"))
    if discount is not None:
        check_number("discount", discount, 0, 1)
        if strategy != "future":
            raise ValueError(f'discount: it weighs the offsets of strategy="future", got {strategy!r}. Leave it out.')
    elif tail == "clip":
        raise ValueError('tail: "clip" cuts a geometric draw, and there is none without discount. Give one.')


@compiled
def draw(
    state: BufferState,
    key: jax.Array,
    ids: jax.Array,
    discount: Scalar | None,
    *,
    stacking: Stacking,
    strategy: Strategy,
    tail: Tail,
) -> Goals:
    start = state.first_steps(ids)
    reach = extent(state.steps, start, cross=False)
    if strategy == "final":
        offsets = reach.after
    elif discount is not None:
        offsets = geometric(key, jnp.asarray(discount, jnp.float32), reach.after, clip=tail == "clip")
    else:
        before = reach.before if strategy == "episode" else 0
        offsets = below(key, before + reach.after + 1, ids.shape) - before
    return Goals(
        read_steps(state.steps, state.steps.ring.moved(start, offsets), stacking).next_obs, offsets, start.valid
    )
