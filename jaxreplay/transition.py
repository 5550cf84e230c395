"""One step of an environment."""

import dataclasses

from jaxreplay.node import Node
from jaxreplay.validation import PyTree


class Transition(Node):
    """A step as the environment produced it, or many with leading axes.

    Write `Transition(obs, action, reward, next_obs, terminated=..., truncated=...)`: both flags are
    required, by name. `step.replace(extras=...)` gives a changed copy.

    Attributes:
        obs: What the agent saw: any pytree.
        action: What it did: any pytree.
        reward: One array, which may have trailing axes for agents or objectives.
        next_obs: The true successor of `obs`, also at an episode's end: never an auto-reset observation.
        terminated: The episode and its value end here. It wins if both flags are set.
        truncated: The episode ends here but its value goes on, as at a time limit. None means never.
        extras: Any pytree that describes the step itself, such as a log-probability or recurrent state.
            What a target needs of the successor, such as an action mask, belongs in the observations.

    Examples:
        >>> Transition(0.0, 1, 0.5, 1.0, terminated=False, truncated=None).reward
        0.5
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    next_obs: PyTree
    _: dataclasses.KW_ONLY
    terminated: PyTree
    truncated: PyTree
    extras: PyTree = None
