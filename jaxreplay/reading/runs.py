"""Runs of consecutive steps: sequences and episodes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.base.types import PyTree
from jaxreplay.items.rule import Rule
from jaxreplay.reading.around import run_from, until_end
from jaxreplay.reading.stacks import Stacking, read_single
from jaxreplay.storage.ring import Place
from jaxreplay.storage.timeline import Timeline


class Runs(NamedTuple):
    data: PyTree
    mask: jax.Array
    lengths: jax.Array


def read_runs(steps: Timeline, start: Place, stacking: Stacking, rule: Rule) -> Runs:
    """The steps of the items that start at these places, along a new axis, and zeros past each one's end."""
    if rule.boundary == "pad":
        lengths = until_end(steps, start, rule.length)
    else:
        lengths = jnp.where(start.valid, jnp.int32(rule.length), 0)
    run = run_from(steps, start, rule.length, lengths)
    return Runs(read_single(steps, run, stacking), run.valid, lengths)
