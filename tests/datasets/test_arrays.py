"""`from_arrays`, `from_episodes`, and the check of steps."""

import subprocess
import sys
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.datasets import from_arrays, from_episodes
from jaxreplay.datasets.step_checks import check_steps


def model(terminated, truncated, gap, keep):
    """(row, row of the successor, terminated, truncated) of each step. `gap` is None without `next_obs`."""
    episodes = [[]]
    for row in range(len(terminated)):
        episodes[-1].append(row)
        if terminated[row] or truncated[row] or (gap is not None and gap[row]):
            episodes.append([])
    steps = []
    for episode in episodes:
        if gap is None and episode and not terminated[episode[-1]] and not keep:
            episode = episode[:-1]
        for row in episode:
            if terminated[row]:
                steps.append((row, row, True, truncated[row]))
            else:
                last = row == episode[-1]
                steps.append((row, row if keep and last else row + 1, False, last))
    return steps


@pytest.mark.parametrize(("successors", "last_row"), [(False, "drop"), (False, "keep"), (True, "drop")])
def test_from_arrays_agrees_with_a_loop(successors, last_row, assert_same):
    rng = np.random.default_rng(0)

    def obs_of(ids):
        image = np.broadcast_to(ids[:, None, None], (len(ids), 2, 3)).astype(np.uint8)
        return {"image": image, "parts": (ids.astype(np.float32), np.zeros((len(ids), 2), bool))}

    for _ in range(150):
        ids = np.arange(rng.integers(0, 12))
        terminated, truncated, gap = rng.random((3, len(ids))) < rng.random((3, 1)) * 0.7
        next_ids = np.where(terminated | truncated | gap, ids + 100, ids + 1)
        given = [terminated.copy(), truncated.copy()]
        steps = from_arrays(
            obs_of(ids),
            ids * 2,
            ids * 0.5,
            terminated=terminated.astype(rng.choice(["bool", "int8", "float32"])),
            truncated=truncated,
            next_obs=obs_of(next_ids) if successors else None,
            extras={"row": ids},
            gaps="truncate",
            last_row=last_row,
        )
        expected = model(*given, gap if successors else None, last_row == "keep")
        kept, after, ended, cut = np.array(expected, int).reshape(-1, 4).T
        next_obs = obs_of(next_ids[kept] if successors else after)
        flags = {"terminated": ended == 1, "truncated": cut == 1}
        assert_same(steps, jxr.Transition(obs_of(kept), kept * 2, kept * 0.5, next_obs, **flags, extras={"row": kept}))
        assert_same([terminated, truncated], given)


def test_a_dropped_step_flags_nothing_in_another_episode(rows):
    steps = from_arrays(
        [1, 2, 11, 21, 22, 31, 41],
        [0] * 7,
        [0.0] * 7,
        terminated=[0, 1, 0, 0, 0, 1, 0],
        truncated=[0, 0, 1, 0, 1, 1, 0],
    )
    assert rows(steps) == [(1, 2, ""), (2, 2, "terminated"), (21, 22, "truncated"), (31, 31, "terminated")]
    assert steps.truncated.tolist() == [False, False, True, True]


def test_a_demonstration_keeps_its_last_row():
    columns, flags = (
        ([1, 2, 3, 11, 12, 13], [0] * 6, [0, 0, 1] * 2),
        {"terminated": [0] * 6, "truncated": [0, 0, 1] * 2},
    )
    kept = from_arrays(*columns, **flags, last_row="keep")
    assert (kept.reward.sum(), kept.next_obs.tolist()) == (2, [2, 3, 3, 12, 13, 13])
    assert from_arrays(*columns, **flags).reward.sum() == 0


def test_rewards_with_an_axis_of_size_1_get_a_warning():
    rewards = [[1.0], [2.0], [4.0]]
    with pytest.warns(UserWarning, match=r"shape \(3, 1\).*broadcast to \[B, B\].*reward\[:, 0\]") as caught:  # noqa: PT031
        from_arrays([1, 2, 3], [0] * 3, rewards, terminated=[0, 0, 1], truncated=None)
        from_episodes([episode([1, 2, 3, 4], 3, rewards=rewards)])
    assert [warning.filename for warning in caught] == [__file__] * 2


def pair(next_obs, obs, **options):
    """Two unflagged steps, the first of which leads to `next_obs` while the second starts from `obs`."""
    zeros = np.zeros(2)
    stacked = np.stack([obs, obs]), np.stack([next_obs, next_obs])
    return from_arrays(stacked[0], zeros, zeros, terminated=zeros, truncated=None, next_obs=stacked[1], **options)


@pytest.mark.parametrize(
    ("next_obs", "obs", "is_gap"),
    [
        (np.float64([0.1, 1e9 + 1, 1e-50]), np.float32([0.1, 1e9, 0]), False),
        (np.float32([0.1]).astype(float), np.float64([0.1]), False),
        (np.float32([0.1, 1e-9]), np.float16([0.1, 0]), False),
        (np.float32([0.1]), np.array([0.1], jnp.bfloat16), False),
        (np.float32([1, 1e-7]), np.float32([1, 0]), False),
        (np.float32([np.nan, np.inf, 1]), np.float32([np.nan, np.inf, 1 + 1e-7]), False),
        (np.float32([1]), np.float32([1.00001]), True),
        (np.float32([1e-9]), np.float32([2e-9]), True),
        (np.float32([1e7, 0.1]), np.float32([1e7, 0.2]), True),
        (np.array([100], jnp.bfloat16), np.array([100.5], jnp.bfloat16), True),
        (np.float32([np.nan]), np.float32([1]), True),
        (np.float32([np.inf]), np.float32([1]), True),
        (np.float32([np.inf]), np.float32([-np.inf]), True),
        (np.int64([2**60]), np.int64([2**60 + 1]), True),
        (np.uint8([[0, 255]]), np.uint8([[0, 254]]), True),
        (np.True_, np.False_, True),
    ],
)
def test_a_gap_is_a_difference_beyond_rounding(next_obs, obs, is_gap):
    assert pair(next_obs, obs, gaps="truncate").truncated.tolist() == [is_gap, True]


def test_the_first_gap_is_named_by_leaf_and_row():
    obs = {"a": np.arange(6), "b": np.arange(6)}
    next_obs = {"a": np.array([1, 2, 3, 9, 5, 6]), "b": np.array([9, 2, 9, 9, 5, 6])}
    with pytest.raises(ValueError, match=r"next_obs\['b'\]: row 2 .* row 3 \(2 gaps in all\).*gaps='truncate'"):
        from_arrays(obs, [0] * 6, [0] * 6, terminated=[1, 0, 0, 0, 0, 0], truncated=None, next_obs=next_obs)


def test_images_are_compared_in_chunks_and_never_copied(peak_bytes):
    obs, next_obs = np.zeros((2, 2000, 84, 84), np.uint8)
    next_obs[[36, 37, 1998], -1, -1] = 1
    zeros = np.zeros(2000)
    steps, peak = peak_bytes(
        lambda: from_arrays(obs, zeros, zeros, terminated=zeros, truncated=zeros, next_obs=next_obs, gaps="truncate")
    )
    assert np.flatnonzero(steps.truncated).tolist() == [36, 37, 1998, 1999]
    assert steps.obs is obs
    assert peak < obs.nbytes / 10


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"obs": {"p": np.zeros(4)}}, ValueError, r"obs\['p'\]: expected 3 rows.*\(4,\).*from_episodes"),
        ({"obs": None}, ValueError, "obs: expected a pytree with at least one array"),
        ({"obs": [[1], [2], [3, 4]]}, ValueError, "obs: expected a list of rows of one shape"),
        ({"obs": ["a", "b", "c"]}, TypeError, "obs: expected numbers, got text"),
        ({"action": np.ma.array([1, 2, 3], mask=[0, 1, 0])}, TypeError, "action: .*masked.* row 1"),
        ({"reward": 0.0}, ValueError, "reward: expected an array of 3 rows.*scalar"),
        ({"reward": None}, TypeError, "reward: .*pass zeros"),
        ({"reward": {"a": [1, 2, 3]}}, TypeError, "reward: expected one array"),
        ({"terminated": [0, 0.5, 1]}, ValueError, "terminated: expected only 0 or 1, got 0.5 at row 1"),
        ({"truncated": [0, 0, np.nan]}, ValueError, "truncated: .*nan at row 2"),
        ({"truncated": np.zeros((3, 2))}, ValueError, r"truncated: expected flags of shape \[N\]"),
        ({"truncated": [0]}, ValueError, "truncated: expected 3 rows"),
        ({"next_obs": np.zeros((3, 1))}, ValueError, r"next_obs: expected shape \(3,\)"),
        ({"next_obs": {"p": np.zeros(3)}}, ValueError, "next_obs: expected the structure"),
        ({"last_row": None}, ValueError, "last_row: expected one of"),
        ({"gaps": "ignore"}, ValueError, "gaps: expected one of"),
    ],
)
def test_bad_arrays_are_refused_by_name(changes, error, message):
    good = dict.fromkeys(["obs", "action", "reward", "terminated", "truncated"], np.zeros(3))
    with pytest.raises(error, match=message):
        from_arrays(**good | changes)


def episode(observations, size, **changes):
    flags = {"terminations": [False] * size, "truncations": [False] * size}
    return {"observations": observations, "actions": [0] * size, "rewards": [1.0] * size, **flags, **changes}


def test_t_plus_one_observations_in_a_dict():
    steps = from_episodes([episode({"p": [1, 2, 3], "q": [10, 20, 30]}, 2, rewards=[5, 6], truncations=[0, 1])])
    assert {key: value.tolist() for key, value in steps.obs.items()} == {"p": [1, 2], "q": [10, 20]}
    assert {key: value.tolist() for key, value in steps.next_obs.items()} == {"p": [2, 3], "q": [20, 30]}
    assert steps.reward.tolist() == [5, 6]
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([False, False], [False, True])


def test_every_ending_of_an_episode(rows):
    episodes = [
        episode([0], 0),
        episode([1, 2, 3], 2),
        SimpleNamespace(**episode([11, 12], 1, terminations=[1.0], truncations=None)),
        episode([], 0),
        episode([21, 22, 23, 24], 3, terminations=[1, 0, 0], truncations=[0, 1, 0], infos={"text": "abc"}),
    ]
    assert rows(from_episodes(iter(episodes))) == [
        *[(1, 2, ""), (2, 3, "truncated"), (11, 12, "terminated")],
        *[(21, 22, "terminated"), (22, 23, "truncated"), (23, 24, "truncated")],
    ]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (episode({"p": [1, 2]}, 2), r"\.observations\['p'\]: expected 3 rows, for 2 steps and the final observation"),
        (episode({"p": [1, 2, 3]}, 2, actions=[0] * 3), r"\.actions: expected 2 rows"),
        (episode({"p": [1, 2, 3]}, 2, terminations=[]), r"\.actions: expected 0 rows"),
        (episode({"p": [1, 2, 3]}, 2, truncations=[0, 2]), r"\.truncations: .*2 at row 1"),
        (episode({"q": [1, 2, 3]}, 2), ": expected the structure and shapes"),
        (episode({"p": np.zeros((3, 1))}, 2), ": expected the structure and shapes"),
        (episode({"p": [1, 2, 3]}, 2, extras=[1, 2]), ": expected the structure and shapes"),
        ({"observations": [1], "actions": []}, ": .*none named rewards, terminations, truncations"),
    ],
)
def test_a_bad_episode_is_refused_by_its_number(bad, message):
    good = episode({"p": [1, 2, 3]}, 2)
    with pytest.raises(ValueError, match=r"episodes\[1\]" + message):
        from_episodes([good, bad, good])


def test_episodes_without_their_final_observations(rows):
    episodes = [
        episode([1, 2, 3], 3),
        episode([11], 1, truncations=[1]),
        episode([21, 22], 2, terminations=[0, 1]),
        episode([31, 32], 1),
    ]
    rest = [(21, 22, ""), (22, 22, "terminated"), (31, 32, "truncated")]
    assert rows(from_episodes(episodes, last_row="drop")) == [(1, 2, ""), (2, 3, "truncated"), *rest]
    kept = [(1, 2, ""), (2, 3, ""), (3, 3, "truncated"), (11, 11, "truncated"), *rest]
    assert rows(from_episodes(episodes, last_row="keep")) == kept
    with pytest.raises(ValueError, match=r"observations\['q'\]: expected 2 rows"):
        from_episodes([episode({"p": [1, 2], "q": [1, 2, 3]}, 2)], last_row="keep")
    with pytest.raises(ValueError, match="last_row: expected one of"):
        from_episodes(episodes, last_row=True)


def test_episodes_without_a_step_are_refused():
    with pytest.raises(ValueError, match="at least one episode with a step"):
        from_episodes([episode([1], 0)])


def test_streamed_episodes_take_little_more_memory_than_their_steps(peak_bytes):
    episodes = (episode(np.zeros((101, 64, 64), np.uint8), 100) for _ in range(20))
    steps, peak = peak_bytes(lambda: from_episodes(episodes))
    assert peak < 1.15 * (steps.obs.nbytes + steps.next_obs.nbytes)


def test_checked_steps_are_numpy_and_uncopied():
    obs = np.zeros((2, 3))
    steps = check_steps(jxr.Transition(obs, jnp.arange(2), [1, 2], obs, terminated=[0.0, 1.0], truncated=None))
    assert steps.obs is obs
    assert type(steps.action) is np.ndarray
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([False, True], [False, False])
    with pytest.raises(ValueError, match=r"steps\.truncated: .*neither at row 1"):
        check_steps(steps.replace(terminated=np.zeros(2)))
    with pytest.raises(ValueError, match=r"steps\.next_obs: expected the structure"):
        check_steps(steps.replace(next_obs=None))
    with pytest.raises(TypeError, match="expected a Transition"):
        check_steps(vars(steps))
    empty = np.zeros(0)
    assert check_steps(jxr.Transition(*[empty] * 4, terminated=empty, truncated=None)).truncated.shape == (0,)


@pytest.mark.slow
def test_nothing_optional_is_loaded_and_no_device_touched():
    program = """
import sys
from jax._src import xla_bridge
from jaxreplay import datasets
datasets.from_arrays([1.0, 2.0], [0, 0], [0, 0], terminated=[0, 0], truncated=None, next_obs=[2.0000001, 3.0])
assert not {"minari", "h5py", "gymnasium", "PIL", "pyarrow"} & set(sys.modules)
assert not xla_bridge.backends_are_initialized()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
