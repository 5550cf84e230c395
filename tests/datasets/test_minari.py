"""Datasets that Minari wrote, and datasets that Minari reads."""

import gc
import json
import re
import sys
import warnings

import gymnasium as gym
import h5py
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset._storages.hdf5_storage import HDF5Storage

import jaxreplay as jxr
from jaxreplay.datasets import from_episodes, load_minari, save_minari

NUMBER = spaces.Box(-np.inf, np.inf, (), np.float32)
PLAIN = {"observation_space": NUMBER, "action_space": spaces.Discrete(3)}
RICH = {
    "observation_space": spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        parts=spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.MultiBinary(3), spaces.Discrete(5)]),
    ),
    "action_space": spaces.Dict(move=spaces.Box(-1, 1, (2,)), keys=spaces.MultiDiscrete([2, 3])),
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def unsigned():
    """Minari warns of a dataset that names no author, code or environment."""
    warnings.filterwarnings("ignore", r".* is (set to )?None", UserWarning, "minari")


def stack(values):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *values)


def rich_episodes():
    """Episodes with each ending, and their steps as a loop makes them."""
    for space in RICH.values():
        space.seed(0)
    episodes, steps = [], []
    for size, terminated, truncated in [(3, True, False), (1, False, True), (2, True, True), (2, False, False)]:
        obs = [RICH["observation_space"].sample() for _ in range(size + 1)]
        actions = [RICH["action_space"].sample() for _ in range(size)]
        rewards, last = np.arange(size) / 3, np.arange(size) == size - 1
        flags = {"terminations": last & terminated, "truncations": last & truncated}
        episodes.append({"observations": stack(obs), "actions": stack(actions), "rewards": rewards, **flags})
        for t in range(size):
            flags = {"terminated": last[t] and terminated, "truncated": last[t] and (truncated or not terminated)}
            steps.append(jxr.Transition(obs[t], actions[t], rewards[t], obs[t + 1], **flags))
    return episodes, stack(steps)


def plain_steps(**changes):
    flags = {"terminated": np.array([0, 0, 1], bool), "truncated": np.zeros(3, bool)}
    steps = jxr.Transition(np.float32([1, 2, 3]), np.arange(3), np.ones(3), np.float32([2, 3, 4]), **flags)
    return steps.replace(**changes)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_dict_tuple_and_image_spaces_load(data_format, unsigned, assert_same):
    episodes, expected = rich_episodes()
    buffers = [EpisodeBuffer(**e, infos={"name": ["x"] * (len(e["rewards"]) + 1)}) for e in episodes]
    dataset = minari.create_dataset_from_buffers(
        "tests/rich-v0", buffers, **RICH, data_format=data_format, jpeg_encoding=False
    )
    assert_same(load_minari("tests/rich-v0"), expected)
    shorter = dataset.filter_episodes(lambda episode: len(episode) < 3)
    assert_same(load_minari(shorter), jax.tree.map(lambda leaf: leaf[3:], expected))


@pytest.mark.filterwarnings("ignore:Implicitly cleaning up:ResourceWarning")
def test_a_collected_dataset_holds_what_the_environment_did(unsigned, assert_same):
    env, steps = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=12)), []
    for seed, actions in enumerate([[0] * 12, [0, 1] * 6]):
        obs, _ = env.reset(seed=seed)
        for action in actions:
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append(jxr.Transition(obs, action, reward, next_obs, terminated=terminated, truncated=truncated))
            obs = next_obs
            if terminated:
                break
    env.create_dataset("cartpole-v0")
    del env
    gc.collect()  # the collector leaves its temporary folders to the garbage collector
    loaded = load_minari("cartpole-v0")
    assert_same(loaded, stack(steps))
    assert (loaded.terminated.sum(), loaded.truncated.sum()) == (1, 1)


def test_text_is_refused_and_goes_in_through_from_episodes(unsigned):
    space = spaces.Dict(cell=spaces.Discrete(9), mission=spaces.Text(9))
    observations = {"cell": [1, 2], "mission": ["go", "go"]}
    buffer = EpisodeBuffer(observations=observations, actions=[0], rewards=[1], terminations=[True], truncations=[0])
    dataset = minari.create_dataset_from_buffers("grid-v0", [buffer], **PLAIN | {"observation_space": space})
    with pytest.raises(TypeError, match=r"episodes\[0\].observations\['mission'\]: .*'go'.*from_episodes"):
        load_minari(dataset)
    steps = from_episodes(vars(episode) | {"observations": episode.observations["cell"]} for episode in dataset)
    assert (steps.obs.tolist(), steps.next_obs.tolist()) == ([1], [2])


def test_a_long_episode_in_arrow_loads_whole_or_is_refused(unsigned, monkeypatch):
    zeros = np.zeros(140_000, int)
    flags = {"terminations": zeros == 1, "truncations": zeros == 1}
    buffer = EpisodeBuffer(observations=np.append(zeros, 0), actions=zeros, rewards=zeros, **flags)
    both = dict.fromkeys(PLAIN, spaces.Discrete(1))
    dataset = minari.create_dataset_from_buffers("long-v0", [buffer], **both, data_format="arrow")
    if len(next(dataset.iterate_episodes()).rewards) == len(zeros):  # from Minari 0.6 on
        assert len(load_minari(dataset).reward) == len(zeros)
        monkeypatch.setattr(type(dataset), "total_steps", len(zeros) + 1)
    with pytest.raises(ValueError, match=f"expected the {dataset.total_steps} steps that long-v0 declares"):
        load_minari(dataset)


def test_an_episode_that_minari_cannot_read_is_named(unsigned):
    fields = {"observations": [0, 0], "actions": [0], "rewards": [0], "terminations": [True], "truncations": [False]}
    buffer, both = EpisodeBuffer(**fields, infos={"x": np.zeros(2)}), dict.fromkeys(PLAIN, spaces.Discrete(1))
    dataset = minari.create_dataset_from_buffers("infos-v0", [buffer], **both, data_format="arrow")
    with pytest.raises(ValueError, match=r"cannot read episode 0 of infos-v0.*1-D NumPy array"):
        load_minari(dataset)


def test_an_environment_that_a_dataset_names_is_never_made(root):
    save_minari(plain_steps(), "named-v0", **PLAIN)
    file = root / "named-v0/data/metadata.json"
    metadata = json.loads(file.read_text())
    metadata["env_spec"] = gym.envs.registration.EnvSpec("Absent-v0", "absent_module:Env").to_json()
    file.write_text(json.dumps(metadata))
    assert load_minari("named-v0").obs.tolist() == [1, 2, 3]
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match=r"does not record its spaces.*If you trust it"):
        load_minari("named-v0")


def test_only_a_local_dataset_is_read(root):
    with pytest.raises(FileNotFoundError, match="minari download absent-v0"):
        load_minari("absent-v0")
    for folder in (root, str(root / "absent-v0"), "../absent-v0"):
        with pytest.raises(FileNotFoundError, match="expected a Minari dataset's folder"):
            load_minari(folder)
    with pytest.raises(TypeError, match="expected an id, a folder or a MinariDataset"):
        load_minari([])


def test_a_dataset_loads_from_its_folder(root, monkeypatch, assert_same):
    save_minari(plain_steps(), "tests/moved-v0", **PLAIN)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(root / "elsewhere"))
    monkeypatch.chdir(root)
    folder = root / "tests/moved-v0"
    for path in (folder, str(folder), folder / "data", "tests/moved-v0"):
        assert_same(load_minari(path), plain_steps())
    assert not (root / "elsewhere").exists()


@pytest.mark.parametrize("name", ["main_data.hdf5", "metadata.json"])
def test_a_dangling_link_is_named(root, name):
    save_minari(plain_steps(), "link-v0", **PLAIN)
    (file := root / "link-v0/data" / name).unlink()
    file.symlink_to("gone")
    for dataset in ("link-v0", root / "link-v0"):
        with pytest.raises(FileNotFoundError, match=f"{name}, a link to .*gone, which is missing"):
            load_minari(dataset)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "JSONDecodeError"),
        (lambda text: "3", "TypeError"),
        (lambda text: text.replace('"total_steps": 3', '"total_steps": "3"'), "total_steps: expected a count"),
        (lambda text: text.replace('"total_episodes": 1', '"total_episodes": 1000000000000'), "more than the folder"),
        (lambda text: text.replace('"total_episodes": 1', '"total_episodes": 2'), "episode_1: .*KeyError"),
        (lambda text: text.replace('"total_steps": 3', '"total_steps": 2'), "hdf5: expected the 2 steps .* got 3"),
        (lambda text: text.replace("minari_version", "version"), "KeyError: 'minari_version'"),
        (lambda text: text.replace("Discrete", "Discreet"), "metadata.json: it cannot be read"),
    ],
)
def test_bad_metadata_is_refused_with_its_path(root, damage, cause):
    save_minari(plain_steps(), "bad-v0", **PLAIN)
    file = root / "bad-v0/data/metadata.json"
    file.write_text(damage(file.read_text()))
    with pytest.raises(ValueError, match=f"^{re.escape(str(file.parent))}.*{cause}"):
        load_minari("bad-v0")


@pytest.mark.parametrize(
    ("key", "shape", "cause"),
    [
        ("observations", (25_000_000, 17), "observations has 25000000 rows, but .* has 3"),
        ("actions", (3, 10**12), "actions: it declares shape .* never written"),
        ("infos/x", (10**12,), "infos/x: it declares shape .* never written"),
    ],
)
def test_an_episode_is_refused_from_the_shapes_that_it_declares(root, peak_bytes, key, shape, cause):
    save_minari(plain_steps(), "bad-v0", **PLAIN)
    with h5py.File(root / "bad-v0/data/main_data.hdf5", "a") as file:
        file["episode_0"].pop(key, None)
        file["episode_0"].create_dataset(key, shape, "f4")

    def refuse():
        with pytest.raises(ValueError, match=f"main_data.hdf5: /episode_0/{cause}"):
            load_minari("bad-v0")

    assert peak_bytes(refuse)[1] < 10**6


def test_unwritten_bytes_count_over_all_episodes(root):
    save_minari(plain_steps(terminated=np.ones(3, bool)), "bad-v0", **PLAIN)
    with h5py.File(root / "bad-v0/data/main_data.hdf5", "a") as file:
        for episode in file.values():
            episode.create_dataset("infos/x", (2, 15_000_000), "u1")
    with pytest.raises(ValueError, match=r"/episode_2/infos/x: .* never written, nor were 60,000,000"):
        load_minari("bad-v0")


@pytest.mark.parametrize(("data_format", "pattern"), [("hdf5", "*.hdf5"), ("parquet", "*/*.parquet")])
def test_a_file_that_is_cut_short_is_refused_with_its_path(root, unsigned, data_format, pattern):
    buffers = [EpisodeBuffer(**rich_episodes()[0][0])]
    minari.create_dataset_from_buffers("cut-v0", buffers, **RICH, data_format=data_format)
    file = next((root / "cut-v0/data").glob(pattern))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"^{re.escape(str(root))}/cut-v0/data.*damaged"):
        load_minari("cut-v0")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_raw_images_that_minari_takes_for_jpeg_are_explained(root, unsigned, data_format):
    episode = rich_episodes()[0][0]
    options = {"data_format": data_format, "jpeg_encoding": False}
    minari.create_dataset_from_buffers("raw-v0", [EpisodeBuffer(**episode)], **RICH, **options)
    file = root / "raw-v0/data/metadata.json"
    metadata = json.loads(file.read_text())
    del metadata["jpeg_encoding"]  # as in a dataset from before Minari compressed images
    file.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match=r'raw-v0/data: .*takes images to be JPEG.*add "jpeg_encoding": false'):
        load_minari("raw-v0")
    file.write_text(json.dumps(metadata | {"jpeg_encoding": False}))
    assert (load_minari("raw-v0").obs["image"] == episode["observations"]["image"][:-1]).all()


@pytest.mark.parametrize("dataset_id", ["file:///data/name-v0", "x.y/name-v0", "unversioned", "a/name-v0"])
def test_a_malformed_id_is_refused(dataset_id, root):
    with pytest.raises(ValueError, match="expected an id such as"):
        load_minari(dataset_id)
    with pytest.raises(ValueError, match="expected an id such as"):
        save_minari(plain_steps(), dataset_id, **PLAIN)
    with pytest.raises(ValueError, match="expected an id such as"):
        save_minari(plain_steps(), "../name-v0", **PLAIN)
    assert not list(root.iterdir())


@pytest.mark.parametrize("module", ["minari", "PIL"])
def test_minari_names_its_extra(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"needs {module}.*\[minari\]"):
        load_minari("name-v0")


def test_saved_steps_come_back_exactly(assert_same):
    episodes, steps = rich_episodes()
    episodes[-1]["truncations"][-1] = True
    steps = steps.replace(extras={"log_prob": np.float16(np.arange(8)), "core": {"h": np.eye(8, 2, dtype=bool)}})
    save_minari(steps, "tests/deep/saved-v0", **RICH)
    dataset = minari.load_dataset("tests/deep/saved-v0")
    assert_same([{field: getattr(episode, field) for field in episodes[0]} for episode in dataset], episodes)
    assert dataset[1].infos["jaxreplay_extras"]["log_prob"].tolist() == [0, 3]
    assert (dataset.observation_space, dataset.action_space) == tuple(RICH.values())
    assert list(minari.list_local_datasets()) == ["tests/deep/saved-v0"]
    assert minari.namespace.list_local_namespaces() == ["tests", "tests/deep"]
    assert_same(load_minari(dataset), steps)


def test_values_take_their_spaces_dtypes_under_a_relative_root(root, monkeypatch, assert_same):
    monkeypatch.chdir(root)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "datasets")
    steps = plain_steps(obs=np.float32([1, np.nan, 3]), next_obs=np.float32([np.nan, 3, np.inf]))
    steps = steps.replace(reward=np.ones((3, 2), np.float32), extras=np.arange(3))
    save_minari(steps.replace(obs=steps.obs.astype(float), action=jnp.arange(3)), "cast-v0", **PLAIN)
    assert_same(load_minari("cast-v0"), steps)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"obs": np.float32([1, 2, 3.0000002])}, ValueError, "row 1 has no flag.*not exactly the obs of row 2"),
        ({"next_obs": np.float64([2, 3, 0.1])}, ValueError, "steps.next_obs: .*float32 would change .* row 2"),
        ({"obs": np.int64([2**60 + 1, 2, 3])}, ValueError, "steps.obs: .*would change .* row 0"),
        ({"action": np.float32([0, np.nan, 1])}, ValueError, "steps.action: .*would change .* row 1"),
        ({"action": np.uint64([0, 1, 2**63])}, ValueError, "steps.action: .*would change .* row 2"),
        ({"action": np.zeros((3, 1), int)}, ValueError, r"steps.action: expected rows of shape \(\)"),
        ({"action": {"a": np.arange(3)}}, ValueError, "steps.action: .*got a dict"),
        ({"terminated": np.zeros(3)}, ValueError, "expected a flag on the last step"),
        ({"reward": np.ones(3, jnp.bfloat16)}, TypeError, "steps.reward: .*bfloat16"),
        ({"extras": {"core": (np.ones(3),)}}, TypeError, r"steps.extras\['core'\]: .*tuple.*extras=None"),
        ({"extras": {"a/b": np.ones(3)}}, ValueError, "without '/'"),
    ],
)
def test_what_minari_cannot_hold_is_refused_before_writing(changes, error, message, root):
    with pytest.raises(error, match=message):
        save_minari(plain_steps(**changes), "tests/bad-v0", **PLAIN)
    assert not list(root.iterdir())


def test_a_failed_write_leaves_nothing(root, monkeypatch):
    write = HDF5Storage.update_episodes

    def fill_the_disk(storage, episodes):
        write(storage, episodes)
        raise OSError("No space left on device")

    monkeypatch.setattr(HDF5Storage, "update_episodes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_minari(plain_steps(), "tests/failed-v0", **PLAIN)
    assert not list(root.iterdir())


def test_an_existing_dataset_is_never_replaced(root, monkeypatch, assert_same):
    write, other = HDF5Storage.update_episodes, plain_steps(reward=np.zeros(3))

    def lose_a_race(storage, episodes):
        monkeypatch.setattr(HDF5Storage, "update_episodes", write)
        save_minari(plain_steps(), "taken-v0", **PLAIN)
        write(storage, episodes)

    monkeypatch.setattr(HDF5Storage, "update_episodes", lose_a_race)
    with pytest.raises(OSError, match="taken-v0"):
        save_minari(other, "taken-v0", **PLAIN)
    with pytest.raises(FileExistsError, match="taken-v0 exists"):
        save_minari(other, "taken-v0", **PLAIN)
    assert_same(load_minari("taken-v0"), plain_steps())
    assert [path.name for path in root.iterdir()] == ["taken-v0"]
