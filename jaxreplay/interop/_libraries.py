"""Where the libraries behind Gymnasium's interface keep their settings, and how they depart from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv


def is_from(package: str, env: Any) -> bool:
    """Whether the environment inside all wrappers is that package's, which need not be installed."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(env.unwrapped).__mro__)


def check_rows(env: Any) -> None:
    """Refuses a pool that answers with whichever environments finish first."""
    core = env.unwrapped
    config = core.config if is_from("envpool", env) else {}
    batch_size = config.get("batch_size") or getattr(core, "batch_size", env.num_envs)
    if batch_size != env.num_envs:
        raise ValueError(
            f"env: expected all {env.num_envs} environments in every step, got batch_size={batch_size}, "
            "so a row would not stay with one environment. Leave batch_size out."
        )
    if (players := config.get("max_num_players", 1)) != 1:
        raise ValueError(
            f"env: expected one player in each environment, got max_num_players={players}, so a row would not "
            "stay with one environment. Step this pool yourself, and order its rows by info['players']['env_id']."
        )


def mode_of(env: Any, given: AutoresetMode | str | None) -> AutoresetMode:
    """The autoreset mode of a vector environment, which `given` may supply but not contradict."""
    # The attribute comes first, as one environment can overwrite the metadata that it shares with another.
    # ale-py even writes to the base class's, which all inherit that have none of their own.
    metadata = {} if env.metadata is VectorEnv.metadata else env.metadata
    declared = getattr(env.unwrapped, "autoreset_mode", None) or metadata.get("autoreset_mode")
    if declared is None and is_from("gymnax", env):
        declared = AutoresetMode.SAME_STEP
    modes = {AutoresetMode(mode) for mode in (declared, given) if mode is not None}
    if not modes:
        raise ValueError(
            f"env: {type(env.unwrapped).__name__} declares no autoreset mode, and a wrong guess would store false "
            "steps. Pass autoreset_mode='NextStep', 'SameStep' or 'Disabled', whichever it follows."
        )
    if len(modes) > 1:
        raise ValueError(f"autoreset_mode: the environment declares {declared}, got {given}. Leave it out.")
    return modes.pop()


class AtariGames:
    """Follows the games of ale-py's vector environment, whose flags do not say where one restarts.

    With `life_loss_info` and without `episodic_life`, a lost life is `terminated` and the game goes on, unless
    the time limit falls in the same step. Only the frame counters tell, and only once the restart has happened.
    """

    def __init__(self, env: Any) -> None:
        # Only make_vec records the settings. Without them, the first lost life shows which it is.
        self._goes_on: bool | None = None
        if (spec := env.unwrapped.spec) is not None:
            self._goes_on = bool(spec.kwargs.get("life_loss_info")) and not spec.kwargs.get("episodic_life")
        self._counters: Any = None
        self._lost_life = np.zeros(env.num_envs, bool)

    def reset(self, info: Any) -> None:
        self._counters, self._lost_life = self._read(info), np.zeros_like(self._lost_life)

    def step(self, info: Any, terminated: Any) -> tuple[Any, Any]:
        """Where this call may have restarted the game, and where it lost a life that the game should outlast."""
        before, self._counters = self._counters, self._read(info)
        if before is None or self._counters is None:
            return np.ones_like(terminated), np.zeros_like(terminated)
        (old_start, old_lives), (start, lives) = before, self._counters
        restarted = start != old_start
        if self._lost_life.any():
            self._goes_on = bool(self._goes_on or (self._lost_life & ~restarted).any())
        self._lost_life = terminated & ~restarted & (lives > 0) & (lives < old_lives)
        return restarted, self._lost_life & (self._goes_on is not False)

    def _read(self, info: Any) -> Any:
        """The frame at which each game began, and its lives. None if a wrapper hides them and they are not needed."""
        keys = "frame_number", "episode_frame_number", "lives"
        try:
            columns = [info[key] if isinstance(info, Mapping) else [row[key] for row in info] for key in keys]
        except KeyError as error:
            if not self._goes_on:
                return None
            raise ValueError(
                f"env: expected info[{error}], which tells a lost life from a new game under life_loss_info=True. "
                "Remove the wrapper that drops it."
            ) from error
        frame, episode_frame, lives = np.array(columns)
        return frame - episode_frame, lives
