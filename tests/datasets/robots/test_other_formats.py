"""The manual's lines for Diffusion Policy, RLDS and ManiSkill, on data in the layouts that their makers describe."""

import numpy as np
import pytest

from jaxreplay import datasets
from tests.manual import ROOT, blocks


def from_manual(name):
    [block] = [block for block in blocks(ROOT / "docs/datasets.md") if f"def {name}(" in block]
    exec(block, namespace := {"np": np, "datasets": datasets})
    return namespace[name]


def test_diffusion_policy(tmp_path, rows):
    root = pytest.importorskip("zarr").open(path := str(tmp_path / "pusht.zarr"), mode="w", zarr_format=2)
    root["data/state"], root["data/action"] = np.array([1, 2, 3, 11, 12]), np.arange(5)
    root["meta/episode_ends"] = np.array([3, 5])
    steps = from_manual("load_zarr")(path, ["state"])
    steps = steps.replace(obs=steps.obs["state"], next_obs=steps.next_obs["state"])
    assert rows(steps) == [(1, 2, ""), (2, 3, ""), (3, 3, "truncated"), (11, 12, ""), (12, 12, "truncated")]
    assert steps.action.tolist() == [0, 1, 2, 3, 4]


def test_rlds(rows):
    def episode(observations, terminates):
        for obs in observations:
            flags = {"is_last": (is_last := obs == observations[-1]), "is_terminal": is_last and terminates}
            yield {"observation": obs, "action": {"arm": -obs}, "reward": 0.5 * obs, "words": b"lift it"} | flags

    episodes = [{"steps": episode([1, 2, 3], True)}, {"steps": episode([11, 12], False)}]
    steps = datasets.from_episodes(map(from_manual("rlds_episode"), episodes))
    assert rows(steps) == [(1, 2, ""), (2, 3, "terminated"), (11, 12, "truncated")]
    assert (steps.action["arm"].tolist(), steps.reward.tolist()) == ([-1, -2, -11], [0.5, 1, 5.5])


def test_maniskill(tmp_path, rows):
    with pytest.importorskip("h5py").File(tmp_path / "trajectory.h5", "w") as file:
        for number, (obs, terminated) in enumerate([([1, 2, 3], [True, True]), ([11, 12], [False])]):
            group = file.create_group(f"traj_{number}")
            group["obs/agent/qpos"], group["actions"] = obs, obs[:-1]
            group["terminated"], group["truncated"] = terminated, [False] * len(terminated)
        file["traj_0/rewards"] = [0.5, 1]
        steps = datasets.from_episodes(map(from_manual("maniskill_episode"), file.values()))
    steps = steps.replace(obs=steps.obs["agent"]["qpos"], next_obs=steps.next_obs["agent"]["qpos"])
    assert rows(steps) == [(1, 2, ""), (2, 3, "terminated"), (11, 12, "truncated")]
    assert (steps.action.tolist(), steps.reward.tolist()) == ([1, 2, 11], [0.5, 1, 0])
