"""Brax's environments as an `AutoReset`, with the true final observation of each episode."""

from typing import Any

from jaxreplay.envs.auto_reset import AutoReset
from jaxreplay.interop._physics import Randomization, auto_reset, check_raw

__all__ = ["from_brax"]


def from_brax(
    env: Any,
    *,
    num_envs: int | None = None,
    episode_length: int = 1000,
    action_repeat: int = 1,
    pool: int | None = None,
    randomization_fn: Randomization | None = None,
) -> AutoReset:
    """Runs a raw Brax environment, in place of Brax's training wrappers. `state.env_state` is Brax's `State`.

    The raw environment's `done` is `terminated`, whatever its `info["time_out"]` says. An episode has at most
    `ceil(episode_length / action_repeat)` transitions, and what differs between randomized systems becomes `params`.

    Brax 0.14.2 does not run on MuJoCo 4, so the `brax` extra installs an earlier MuJoCo. Its environments do not
    pickle, and neither does an `AutoReset` around one.

    An environment from `brax.envs.create`, `training.wrap` or Playground's `wrap_for_brax_training` raises
    `ValueError`, since those training wrappers cannot give a right `Transition`:

    - They replace `state.obs` with a first observation where `done` is set. The final one is gone, so a truncated step
      would bootstrap from the wrong state.
    - They set `done` at a time limit too, with `info["truncation"]`, which Playground's `full_reset=True` then zeroes.
      A time limit so reads as a termination, and loses its bootstrap.
    - Without `full_reset`, they give each environment one first state forever and never reset `info`, so an episode
      inherits the one before.
    - They keep only the last `done` of an action's repeats, so an episode can run past its end.

    Args:
        env: What `brax.envs.get_environment` returns, with or without wrappers of your own.
        num_envs: How many to run, or None for one and no leading axis.
        episode_length: The time limit in steps of `env`, so each repeat of an action counts.
        action_repeat: How many steps of `env` make one transition. Their rewards add up, until one terminates.
        pool: How many first states to make once and draw among, or None for a new one in every episode.
        randomization_fn: As in Brax, it takes `env.sys` and returns `num_envs` systems and their `in_axes`.

    Returns:
        An `AutoReset` whose actions are `[num_envs, env.action_size]`, and whose rewards and flags are `[num_envs]`.
            Without `num_envs` they lack that axis.
    """
    check_raw(env, "brax.envs.get_environment")
    return auto_reset(
        env,
        "sys",
        num_envs=num_envs,
        episode_length=episode_length,
        action_repeat=action_repeat,
        pool=pool,
        randomization_fn=randomization_fn,
    )
