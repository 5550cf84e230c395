"""Steps whose observations follow from their actions, so that any batch shows by itself whether it is true."""

import numpy as np

import jaxreplay as jxr

ENVS, EPISODE, STACK = 2, 7, 3


def buffer(capacity=96, **changes):
    settings = {"n_step": 2, "num_envs": ENVS, "frame_stack": STACK, "compact": True, "sampler": jxr.Prioritized()}
    return jxr.TransitionBuffer(capacity, **settings | changes)


def picture(env, episode, position, width):
    """It has no zero byte, and no two are alike within a test."""
    code = ((np.asarray(episode) * (EPISODE + 1) + position) * ENVS + env)[..., None]
    return (1 + code // 255 ** (np.arange(width) % 4) % 255).astype(np.uint8)


def steps(start, stop, width=12):
    """`[T, ENVS]` steps, of which the action is the time and the environment."""
    time, env = np.meshgrid(np.arange(start, stop), np.arange(ENVS), indexing="ij")
    episode, position = np.divmod(time, EPISODE)
    obs, next_obs = (picture(env, episode, position + ahead, width) for ahead in (0, 1))
    action, ends = np.stack([time, env], -1).astype(np.int32), position == EPISODE - 1
    return jxr.Transition(obs, action, np.ones(time.shape), next_obs, terminated=ends, truncated=None)


def check(batch):
    """Checks each frame of each valid row, and returns the rows' times."""
    valid = np.asarray(batch.valid)
    time, env = np.asarray(batch.data.action)[valid].T[..., None]
    episode, position = np.divmod(time, EPISODE)
    for found, ahead in (batch.data.obs, 0), (batch.data.next_obs, np.asarray(batch.lengths)[valid][:, None]):
        at = position + ahead + np.arange(1 - STACK, 1)
        expected = picture(env, episode, at, found.shape[-1]) * (at >= 0)[..., None]
        np.testing.assert_array_equal(np.asarray(found)[valid], expected)
    return time[:, 0]


def check_all(replay):
    """Checks every item, and returns how many steps each environment has taken."""
    check(replay.get_all())
    history = replay.history()
    times = np.asarray(history.data.action)[..., 0][np.asarray(history.valid)]
    assert np.all(np.diff(np.unique(times)) == 1)
    return int(times.max(initial=-1)) + 1
