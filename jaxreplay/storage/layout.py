"""Where a ring's rows lie in memory. Only tables know it, so it is free to differ by platform."""

import dataclasses

import jax

from jaxreplay.storage.ring import Place

_LEAST_PADDED = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each environment's rows are adjacent, and a wide row is padded to a multiple of `lanes` elements."""

    lanes: int = 1

    def index(self, place: Place, num_envs: int, rows: int) -> jax.Array:
        """The line of a table for each place: any one-to-one map onto `0 .. num_envs * rows - 1` would do."""
        return place.env * rows + place.row

    def width(self, elements: int) -> int:
        return elements if elements < _LEAST_PADDED else -(-elements // self.lanes) * self.lanes


def for_platform() -> Layout:
    """A TPU lays out any other wide table column-major, and transposes all of it at each step."""
    return Layout(lanes=128) if jax.default_backend() == "tpu" else Layout()
