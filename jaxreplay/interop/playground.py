"""MuJoCo Playground's environments as an `AutoReset`, with the true final observation of each episode."""

from typing import Any

from jaxreplay.envs.auto_reset import AutoReset
from jaxreplay.interop._physics import Randomization, auto_reset, check_raw

__all__ = ["from_playground"]


def from_playground(
    env: Any,
    *,
    num_envs: int | None = None,
    episode_length: int | None = None,
    action_repeat: int | None = None,
    pool: int | None = None,
    randomization_fn: Randomization | None = None,
) -> AutoReset:
    """Runs a raw Playground environment, in place of `wrap_for_brax_training`. `state.env_state` is its `State`.

    It treats episodes and training wrappers as [`from_brax`][jaxreplay.interop.brax.from_brax] does.

    Playground runs with `impl="jax"` and with `impl="warp"`, which is tested on a CPU and without vision. Warp holds
    the contacts of a whole batch in `naconmax` places, and a pool is made as one batch, so allow for its size.

    Args:
        env: What `mujoco_playground.registry.load` returns, with or without wrappers of your own.
        num_envs: How many to run, or None for one and no leading axis.
        episode_length: The time limit in steps of `env`, so each repeat of an action counts. None takes the config's.
        action_repeat: How many steps of `env` make one transition. Their rewards add up, until one terminates. None
            takes the config's, or 1 if it has none.
        pool: How many first states to make once and draw among, or None for a new one in every episode.
        randomization_fn: As in Playground, it takes `env.mjx_model` and returns `num_envs` models and their `in_axes`.
            For one of Playground's own, pass
            `functools.partial(registry.get_domain_randomizer(name), rng=jax.random.split(key, num_envs))`.

    Returns:
        An `AutoReset` whose actions are `[num_envs, env.action_size]`, and whose rewards and flags are `[num_envs]`.
            Without `num_envs` they lack that axis.
    """
    check_raw(env, "mujoco_playground.registry.load")
    config = getattr(env.unwrapped, "_config", {})
    if episode_length is None and "episode_length" not in config:
        raise ValueError("episode_length: expected one in the environment's config, which has none. Pass it by name.")
    return auto_reset(
        env,
        "_mjx_model",
        num_envs=num_envs,
        episode_length=config["episode_length"] if episode_length is None else episode_length,
        action_repeat=config.get("action_repeat", 1) if action_repeat is None else action_repeat,
        pool=pool,
        randomization_fn=randomization_fn,
    )
