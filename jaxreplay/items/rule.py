"""The one description of what a buffer's items are."""

from typing import Literal, NamedTuple


class Rule(NamedTuple):
    """An item starts at every `stride`-th step of an episode and is complete after `length` steps.

    An episode's end shortens the incomplete ones ("pad"), drops them ("inside"), or is ignored, so
    that the stream counts as one episode ("cross").
    """

    length: int
    stride: int
    boundary: Literal["pad", "inside", "cross"]
    splits: bool = False  # whether an episode counts as ended after `length` steps

    @property
    def crosses(self) -> bool:
        return self.boundary == "cross"

    @property
    def most_pending(self) -> int:
        """How many items of an environment can have started and not be complete."""
        return -(-(self.length - 1) // self.stride)

    @property
    def one_per_step(self) -> bool:
        """Whether every step starts an item, so that the ring of steps serves as the ring of items."""
        return self.stride == 1 and (self.boundary != "inside" or self.length == 1)

    def most_offered(self, steps: int) -> int:
        """How many items so many consecutive steps can make, with the episodes that suit the rule best."""
        if self.boundary == "pad":
            return steps
        gap = self.stride if self.crosses else min(self.stride, self.length)
        return (steps - self.length) // gap + 1
