"""Where a ring's rows lie in memory. Only tables know it, so it is free to differ by platform."""

import dataclasses

import jax

from jaxreplay.storage.ring import Place

_LEAST_PADDED = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    """The order of a table's lines, and their padding. A wide row is padded to a multiple of `lanes` elements.

    By default each environment's rows lie together, which suits reads of consecutive steps. With `by_time`, the rows
    that one `add` writes lie together instead, which suits the write.
    """

    lanes: int = 1
    by_time: bool = False

    def index(self, place: Place, num_envs: int, rows: int) -> jax.Array:
        """The line of a table for each place: any one-to-one map onto `0 .. num_envs * rows - 1` would do."""
        return place.row * num_envs + place.env if self.by_time else place.env * rows + place.row

    def width(self, elements: int) -> int:
        return elements if elements < _LEAST_PADDED else -(-elements // self.lanes) * self.lanes


def for_platform(device: object = None) -> Layout:
    """The layout for a device, by default the one on which JAX now makes new arrays.

    Only a TPU needs padding. Without it, it lays a wide table out column-major, and transposes all of it at each step.
    """
    # This is a device, or the name of a platform.
    device = device or jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return Layout(lanes=128) if getattr(device, "platform", device) == "tpu" else Layout()
