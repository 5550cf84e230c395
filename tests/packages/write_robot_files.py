"""Writes small datasets with the real LeRobot, robomimic and flashbax, and beside each what their own loaders give.

`make test-robots` runs each maker in an environment that has it, and then tests/datasets/robots on the result.
`make robot-fixtures` also packs that result as tests/data/robots.zip, which the ordinary tests read.
"""

import argparse
import collections
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

CACHE = tempfile.TemporaryDirectory()  # or LeRobot's loader would leave a copy of each dataset in the home folder
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=CACHE.name, HF_DATASETS_DISABLE_PROGRESS_BARS="1", SVT_LOG="1")

LENGTHS, FPS, CAMERAS = (5, 1, 7, 4), 30, ("observation.images.top", "observation.images.wrist")
DEPTH = "observation.images.depth"


def picture(episode, step, camera=0):
    """A square that moves over a background, so that no two frames are alike even after lossy coding."""
    image = np.full((32, 48, 3), (40 + 50 * episode, 200 - 120 * camera, 90), np.uint8)
    image[4 * episode : 4 * episode + 12, 5 * step : 5 * step + 12] = 255, 20, 30 * step
    return image


def keep(path, rows):
    """Saves what a loader gave, as an array for each name."""
    np.savez(path, **{name: np.stack([row[name] for row in rows]) for name in rows[0]})


def record_lerobot(root, kind, add_frame, depth=False, **options):
    """The videos come with rewards and flags, and the images without. `depth` adds a depth camera."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    def feature(dtype, *shape):
        return {"dtype": dtype, "shape": shape, "names": None}

    cameras = CAMERAS if kind == "video" else CAMERAS[:1]
    features = {name: feature(kind, 32, 48, 3) | {"names": ["height", "width", "channels"]} for name in cameras}
    features |= {"observation.state": feature("float32", 3), "action": feature("float32", 2)}
    if kind == "video":
        features |= {"next.reward": feature("float32", 1), "next.done": feature("bool", 1)}
    elif depth:  # LeRobot cannot convert a matrix from v2.1.
        features |= {"observation.touch": feature("float32", 2, 3), "observation.grip": feature("int64", 1)}
    if depth:
        features[DEPTH] = features[cameras[0]] | {"shape": (32, 48, 1), "info": {"is_depth_map": True}}
    dataset = LeRobotDataset.create("local/robot", FPS, features, root=root, use_videos=kind == "video", **options)
    random = np.random.default_rng(0)
    numbers = {name: f for name, f in features.items() if f["dtype"] != kind}
    for episode, length in enumerate(LENGTHS):
        # LeRobot fails on one frame if it has a matrix, or another codec than AV1.
        for step in range(length := length if kind == "video" and not options else max(length, 3)):
            frame = {name: (9 * random.random(f["shape"])).astype(f["dtype"]) for name, f in numbers.items()}
            if depth:
                frame[DEPTH] = picture(episode, step)[..., :1] / np.float32(100)  # in metres
            frame |= {name: picture(episode, step, camera) for camera, name in enumerate(cameras)}
            if kind == "video":  # As in PushT, the flag is set on the last two rows.
                frame["next.done"] = np.array([episode % 2 == 0 and step >= length - 2])
            add_frame(dataset, frame, f"task {episode % 2}")
        dataset.save_episode()
    return dataset


def read_lerobot(root):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/robot", root=root, video_backend="pyav")
    rows = [{name: value.numpy() for name, value in dataset[i].items() if name != "task"} for i in range(len(dataset))]
    for row in rows:
        for name in dataset.meta.camera_keys:  # It gives floats [C, H, W], from 0 to 1 or in millimetres.
            row[name] = (row[name] if name == DEPTH else np.rint(255 * row[name]).astype(np.uint8)).transpose(1, 2, 0)
    keep(f"{root}.npz", rows)


def lerobot_v2(folder):
    for kind in ("video", "image"):
        record_lerobot(root := folder / f"v2-{kind}", kind, lambda dataset, frame, task: dataset.add_frame(frame, task))
        read_lerobot(root)


def lerobot_v3(folder):
    """It also converts what `lerobot_v2` wrote, which gives a Parquet file of one row group."""
    from lerobot.configs import RGBEncoderConfig
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    # The limits of the second put about two episodes in each file.
    h264 = {
        "rgb_encoder": RGBEncoderConfig(vcodec="h264", g=4),
        "video_files_size_in_mb": 0.004,
        "data_files_size_in_mb": 0.002,
    }
    for name, kind, options in [
        ("video", "video", {}),
        ("h264", "video", h264 | {"depth": True}),
        ("image", "image", {"depth": True}),
    ]:
        root = folder / f"v3-{name}"
        record_lerobot(
            root, kind, lambda dataset, frame, task: dataset.add_frame(frame | {"task": task}), **options
        ).finalize()
        read_lerobot(root)
    for kind in ("video", "image"):
        shutil.copytree(folder / f"v2-{kind}", root := folder / f"converted-{kind}")
        convert_dataset("local/robot", root=root, push_to_hub=False)
        shutil.rmtree(f"{root}_old")
        read_lerobot(root)


def robomimic(folder):
    """Its script turns states into observations. Only the simulator is ours: a point that succeeds beyond x = 2."""
    import h5py
    from robomimic.envs.env_base import EnvBase, EnvType
    from robomimic.scripts.dataset_states_to_obs import dataset_states_to_obs
    from robomimic.utils import file_utils, obs_utils
    from robomimic.utils.dataset import SequenceDataset

    settings = {"env_name": "Point", "type": EnvType.GYM_TYPE, "env_kwargs": {}}
    env = mock.Mock(EnvBase, serialize=lambda: settings)

    def go_to(state):
        env.position = state["states"]
        return {"position": env.position, "front_image": picture(0, int(env.position[0]))[:4, :24:4]}

    env.reset_to, env.step = go_to, lambda action: (go_to({"states": env.position + action}), 0, False, {})
    env.get_reward, env.is_success = lambda: float(env.position[0] > 2), lambda: {"task": env.position[0] > 2}
    random = np.random.default_rng(0)
    with h5py.File(states := folder / "states.hdf5", "w") as file:
        file.create_group("data").attrs["env_args"] = json.dumps(settings)
        for number in range(11):  # so that demo_10 sorts before demo_2 as text
            actions = random.uniform(0.5, 1, (LENGTHS[number % 4], 2))
            file[f"data/demo_{number}/actions"] = actions
            file[f"data/demo_{number}/states"] = np.cumsum(actions, 0) - actions
    modalities = {"low_dim": ["position"], "rgb": ["front_image"]}
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": modalities})
    for name, has_next in [("robomimic", True), ("robomimic-no-next", False)]:
        arguments = argparse.Namespace(
            **dict.fromkeys(
                ["n", "camera_names", "camera_height", "camera_width", "shaped", "copy_rewards", "copy_dones"]
            ),
            dataset=str(states),
            output_name=f"{name}.hdf5",
            done_mode=0,
            compress=not has_next,
            exclude_next_obs=not has_next,
        )
        with mock.patch("robomimic.utils.env_utils.create_env_for_data_processing", return_value=env):
            dataset_states_to_obs(arguments)
        file_utils.create_hdf5_filter_key(
            path := str(folder / f"{name}.hdf5"), ["demo_10", "demo_2", "demo_5"], "valid"
        )
        for split in (None, "valid"):
            dataset = SequenceDataset(
                path,
                ["position", "front_image"],
                ["actions", "rewards", "dones"],
                filter_by_attribute=split,
                load_next_obs=has_next,
            )
            rows = []
            for index in range(len(dataset)):
                item = dataset[index]
                groups = {
                    f"{group}/{key}": value
                    for group in ("obs", "next_obs")
                    for key, value in item.pop(group, {}).items()
                }
                number = int(dataset._index_to_demo_id[index].removeprefix("demo_"))
                rows.append({key: value[0] for key, value in (item | groups).items()} | {"demo": number})
            keep(folder / f"{name}-{split or 'all'}.npz", rows)
    states.unlink()


def vault(folder):
    """Two environments, in a buffer that wraps between its writes to the vault."""
    import flashbax
    import jax
    from flashbax.vault import Vault

    step_type, random = collections.namedtuple("Step", "obs action reward done"), np.random.default_rng(0)

    def steps(*axes):
        obs = {
            "pixels": random.integers(0, 256, (*axes, 4, 3), np.uint8),
            "state": random.random((*axes, 3), np.float32),
        }
        return step_type(
            obs, random.integers(0, 5, axes, np.int32), np.zeros(axes, np.float32), random.random(axes) < 0.3
        )

    buffer = flashbax.make_trajectory_buffer(2, 1, 1, 1, 1, max_length_time_axis=8)
    state = buffer.init(jax.tree.map(lambda leaf: leaf[0], steps(1)))
    place = {"vault_name": "vault", "rel_dir": str(folder), "vault_uid": "run"}
    written = Vault(experience_structure=state.experience, **place)
    for _ in range(3):
        written.write(state := buffer.add(state, steps(2, 5)))
    leaves = jax.tree.flatten_with_path(Vault(**place).read().experience)[0]
    np.savez(folder / "vault.npz", **{jax.tree_util.keystr(path): leaf for path, leaf in leaves})


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (lerobot_v2, lerobot_v3, robomimic, vault)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for job in args.jobs:
        jobs[job](args.folder.resolve())
