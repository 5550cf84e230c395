"""Offline datasets, from files or arrays into a buffer and out of one.

A dataset is one `Transition` of NumPy arrays with a leading axis `[N]` for its `N` steps. They lie episode after
episode, and the last step of each episode is flagged as terminated or truncated.
"""

from jaxreplay.datasets.d4rl import load_d4rl
from jaxreplay.datasets.demonstrations import Demonstrations, load_lerobot, load_robomimic
from jaxreplay.datasets.filling import capacity_for, fill, steps_of
from jaxreplay.datasets.flat_arrays import from_arrays
from jaxreplay.datasets.minari_reading import load_minari
from jaxreplay.datasets.minari_writing import save_minari
from jaxreplay.datasets.ogbench import load_ogbench
from jaxreplay.datasets.vault import load_vault
from jaxreplay.datasets.whole_episodes import from_episodes

__all__ = [
    "Demonstrations",
    "capacity_for",
    "fill",
    "from_arrays",
    "from_episodes",
    "load_d4rl",
    "load_lerobot",
    "load_minari",
    "load_ogbench",
    "load_robomimic",
    "load_vault",
    "save_minari",
    "steps_of",
]
