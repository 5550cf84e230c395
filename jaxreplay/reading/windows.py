"""The steps at given offsets from others, within their episodes."""

from typing import Generic

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node
from jaxreplay.base.numerics import widen
from jaxreplay.base.step import Step
from jaxreplay.base.types import Padding, PyTree
from jaxreplay.reading.around import at_offsets, extent
from jaxreplay.reading.stacks import Stacking, read_single
from jaxreplay.storage.ring import Place
from jaxreplay.storage.timeline import Timeline


class Window(Generic[Step], Node):
    """The steps around some items. Every leaf starts with the axes of the ids, and then those that the offsets add.

    Attributes:
        data: Single steps. `Transition`s have one-step rewards and the buffer's frame stacks.
        mask: True for the held steps of the item's episode. Elsewhere `data` is padding.
    """

    data: Step
    mask: jax.Array


def read_window(
    steps: Timeline, start: Place, offsets: jax.Array, stacking: Stacking, *, cross: bool, pad: Padding
) -> Window[PyTree]:
    place = inside = at_offsets(steps, start, offsets, cross=cross)
    if pad == "edge":
        reach = extent(steps, start, cross=cross)
        nearest = jnp.clip(offsets, -widen(reach.before, offsets), widen(reach.after, offsets))
        place = steps.ring.moved(start.widened(offsets.ndim - start.row.ndim), nearest)
    return Window(read_single(steps, place, stacking), inside.valid)
