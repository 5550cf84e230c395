"""Where the libraries behind Gymnasium's interface keep their settings, and how they depart from it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

# Gymnasium's vector wrappers that sum over each environment's episode, and the arrays in which they keep those sums.
_RUNNING_SUMS = {
    gymnasium.wrappers.vector.RecordEpisodeStatistics: ("episode_returns", "episode_lengths", "episode_start_times"),
    gymnasium.wrappers.vector.NormalizeReward: ("accumulated_reward",),
}


def is_from(package: str, env: Any) -> bool:
    """Whether the environment inside all wrappers is that package's, which need not be installed."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(env.unwrapped).__mro__)


def wrappers_of(env: Any) -> Iterator[Any]:
    """The wrappers around an environment, from the outermost inwards."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env


@contextlib.contextmanager
def keeping_sums(env: Any, running: Any) -> Iterator[None]:
    """Around a partial reset, keeps the wrappers' sums over the episodes that are still `running`.

    Gymnasium's wrappers, at least up to 1.4, take a partial reset for a whole one and zero every environment's sums.
    `RecordEpisodeStatistics` looks for "reset_mask" only after the environment has removed it from the options, and
    `NormalizeReward` does not look.
    """
    kept = [
        (wrapper, name, getattr(wrapper, name)[running])
        for wrapper in wrappers_of(env)
        for kind, names in _RUNNING_SUMS.items()
        if isinstance(wrapper, kind)
        for name in names
        if hasattr(wrapper, name)
    ]
    yield
    for wrapper, name, values in kept:
        getattr(wrapper, name)[running] = values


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
    # ale-py writes to the base class's metadata, which every environment without its own inherits, so we ignore that.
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
        # `_goes_on` says whether a game continues after a lost life. Only an environment from make_vec records the
        # settings that decide it. For any other it is None until the step after the first lost life shows it.
        self._goes_on: bool | None = None
        if (spec := env.unwrapped.spec) is not None:
            self._goes_on = bool(spec.kwargs.get("life_loss_info")) and not spec.kwargs.get("episodic_life")
        self._counters: Any = None
        self._lost_life = np.zeros(env.num_envs, bool)

    def reset(self, info: Any) -> None:
        self._counters, self._lost_life = self._read(info), np.zeros_like(self._lost_life)

    def step(self, info: Any, terminated: Any) -> tuple[Any, Any]:
        """Two masks: where this step may have restarted the game, and where it lost a life but the game goes on."""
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
