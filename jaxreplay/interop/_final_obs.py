"""The last observation of an episode, where an environment has reset itself and left it in `info`."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import vector, wrappers
from gymnasium.vector import AutoresetMode

from jaxreplay.base.types import PyTree
from jaxreplay.interop._arrays import copy_obs, same_obs, with_rows
from jaxreplay.interop._libraries import is_from, wrappers_of

# Gymnasium's name, that of gymnax and of Gymnasium before 1.0, and that of Stable-Baselines3.
_KEYS = "final_obs", "final_observation", "terminal_observation"
_OBSERVATION_WRAPPERS = (
    gymnasium.ObservationWrapper,
    vector.VectorObservationWrapper,
    wrappers.AtariPreprocessing,
    wrappers.FrameStackObservation,
    wrappers.MaxAndSkipObservation,
)


class FinalObs:
    """Finds each step's true `next_obs`, and refuses one that has not been through the wrappers as `obs` has.

    A final observation that is left in `info` is called a report here. A vector environment in same-step mode reports
    under "final_obs", and Gymnasium's wrappers are meant to change that along with `obs`. They know of no other report,
    such as that of a single environment which resets itself, so they pass it on unchanged.
    """

    def __init__(self, env: Any, space: Any, mode: AutoresetMode) -> None:
        self._space, self._mode, self._single = space, mode, not isinstance(env, vector.VectorEnv)
        core, outer = env.unwrapped, list(wrappers_of(env))
        self._has_members = isinstance(core, vector.SyncVectorEnv | vector.AsyncVectorEnv)
        members = core.envs if isinstance(core, vector.SyncVectorEnv) else []
        layers = outer + [wrapper for member in members for wrapper in wrappers_of(member)]
        # These wrappers change `obs` and leave "final_obs" as it was.
        self._skips_final_obs = [type(wrapper).__name__ for wrapper in outer if _skips_final_obs(wrapper)]
        # These may change `obs`, and would leave any other report as it was.
        self._changes_obs = [type(wrapper).__name__ for wrapper in layers if _may_change_obs(wrapper)]
        if isinstance(core, vector.AsyncVectorEnv):
            self._changes_obs.append("a wrapper inside AsyncVectorEnv's workers")
        self._custom = [type(wrapper).__name__ for wrapper in layers if not _is_gymnasiums(wrapper.step)]
        self._gymnax = any(is_from("gymnax", member) for member in members or [env])

    def next_obs(self, obs: PyTree, info: Any, ended: Any) -> PyTree:
        """`obs`, with the final observation wherever an episode has `ended` and `obs` is already the next one's."""
        if self._gymnax and self._custom:
            self._check_running(obs, info, ~ended)
        expected = self._gymnax or self._mode is AutoresetMode.SAME_STEP
        if not ended.any() or (not expected and isinstance(info, Mapping) and _key(info) is None):
            return obs
        finals = {row: self._final(_at(obs, row), _info_at(info, row)) for row in self._rows(ended)}
        return with_rows(self._space, obs, finals, "final observation")

    def _rows(self, where: Any) -> list[Any]:
        return [()] * int(where) if self._single else np.flatnonzero(where).tolist()

    def _final(self, obs: PyTree, info: Mapping[str, Any]) -> Any:
        """The final observation of one environment whose episode has ended, from its own `obs` and `info`."""
        same_step, key = self._mode is AutoresetMode.SAME_STEP, _key(info)
        if not self._single and key == "final_obs":
            if not same_step:
                raise self._contradiction(f"with info[{key!r}]")
            if self._skips_final_obs:
                raise _unchanged(key, self._skips_final_obs)
            obs = copy_obs(self._space, info[key], "final observation")
            # If the environment inside the vector resets itself, then "final_obs" is already its next episode's first
            # observation. The true one is in that environment's own report, under "final_info".
            info = info.get("final_info", {}) if self._has_members else {}
            key = _key(info)
        elif same_step and key is None:
            raise self._contradiction("without info['final_obs']")

        if key is None:
            if self._gymnax and not self._custom:
                raise ValueError(
                    "env: an episode of gymnax ended without info['final_observation'], so its last observation "
                    "is lost. Install gymnax 1.1 or later."
                )
            return obs
        if same_obs(self._space, obs, info[key]) and not (self._gymnax and self._changes_obs):
            return obs  # the environment reported its final observation, but has not reset
        if not (self._single or self._has_members or same_step):
            raise self._contradiction(f"with info[{key!r}]")
        if self._changes_obs:
            raise _unchanged(key, self._changes_obs)
        return info[key]

    def _check_running(self, obs: PyTree, info: Any, running: Any) -> None:
        """Detects a wrapper that changes observations although nothing in its class says so.

        gymnax reports a final observation at every step. While an episode runs, that must equal `obs`.
        """
        for row in self._rows(running)[:1]:
            report = _info_at(info, row)
            if (key := _key(report)) and not same_obs(self._space, _at(obs, row), report[key]):
                raise _unchanged(key, self._custom + self._changes_obs)

    def _contradiction(self, how: str) -> ValueError:
        return ValueError(
            f"env: an episode ended {how}, which contradicts {self._mode}. "
            "Correct the mode, or remove the wrapper that changes it or info."
        )


def _unchanged(key: str, names: list[str]) -> ValueError:
    return ValueError(
        f"env: the environment leaves its last observation in info[{key!r}], as one that resets itself does, but "
        f"{' or '.join(dict.fromkeys(names))} may change observations and not that one. Remove the wrapper, or "
        f"put it around single environments whose step returns info.pop({key!r}) as the observation."
    )


def _key(info: Mapping[str, Any]) -> str | None:
    return next((key for key in _KEYS if info.get(key) is not None), None)


def _at(batch: PyTree, row: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[row], batch)


def _info_at(info: Any, row: Any) -> Mapping[str, Any]:
    """What one environment reported about its final observation, from a dict of batches or a list of dicts."""
    if row == () or not isinstance(info, Mapping):
        own = info if row == () else info[row]
        return own if isinstance(own, Mapping) else {}
    found = {key: _unbatch(info[key], row, parts=key != "final_obs") for key in _KEYS if _has(info, key, row)}
    if isinstance(info.get("final_info"), Mapping):
        found["final_info"] = _info_at(info["final_info"], row)
    return found


def _has(info: Mapping[str, Any], key: str, row: int) -> bool:
    """Whether a row has a value for `key`. Gymnasium marks such rows under "_key"; ale-py and gymnax fill every row."""
    return info.get(key) is not None and (f"_{key}" not in info or bool(info[f"_{key}"][row]))


def _unbatch(value: Any, row: int, *, parts: bool = True) -> Any:
    """One environment's row of a batched value.

    With `parts`, a tuple holds a batch for each part of a Tuple space. Without it, a tuple has one item for each row.
    """
    if parts and isinstance(value, tuple):
        return tuple(_unbatch(part, row) for part in value)
    if isinstance(value, Mapping):
        marks = {f"_{key}" for key in value}
        return {key: _unbatch(part, row) for key, part in value.items() if key not in marks}
    return (np.asarray(value) if isinstance(value, jax.Array) else value)[row]


def _is_gymnasiums(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("gymnasium.")


def _may_change_obs(wrapper: Any) -> bool:
    """Whether a wrapper may change observations. One that does must change the first too, so it overrides `reset`."""
    return (
        isinstance(wrapper, _OBSERVATION_WRAPPERS)
        or not _is_gymnasiums(wrapper.reset)
        or getattr(wrapper, "_observation_space", None) is not None
    )


def _skips_final_obs(wrapper: Any) -> bool:
    """Whether this is one of Gymnasium's vector wrappers that changes `obs` and not "final_obs".

    Gymnasium refuses to put these around a same-step environment, but only if that environment's metadata is right.
    """
    return (
        isinstance(wrapper, vector.VectorObservationWrapper)
        and _is_gymnasiums(wrapper.step)
        and getattr(wrapper, "autoreset_mode", None) is not AutoresetMode.SAME_STEP
    )
