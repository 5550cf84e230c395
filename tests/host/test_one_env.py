"""`env=i` does what a mask of the other environments would, at the cost of that one."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import EXAMPLE, bits, slow_but, steps

ENVS, RANKED = 3, jxr.Prioritized()
BUFFERS = {
    "stacked": jxr.TransitionBuffer(60, n_step=3, frame_stack=2, compact=True, num_envs=ENVS, sampler=RANKED),
    "plain": jxr.TransitionBuffer(30, num_envs=ENVS),
    "largest held": jxr.TransitionBuffer(30, n_step=2, num_envs=ENVS, sampler=jxr.Prioritized(max_over="buffer")),
    "strided": jxr.SequenceBuffer(45, 4, stride=2, boundary="inside", num_envs=ENVS, sampler=RANKED),
    "episodes": jxr.EpisodeBuffer(60, 6, num_envs=ENVS, sampler=RANKED),
    "trajectories": jxr.TrajectoryBuffer(45, 3, boundary="pad", num_envs=ENVS, sampler=RANKED),
}


def among_all(tree, env, axis):
    """With an axis for the environments, and zeros for the others."""

    def padded(leaf):
        return np.stack([leaf if other == env else np.zeros_like(leaf) for other in range(ENVS)], axis)

    return jax.tree.map(padded, tree)


@pytest.mark.parametrize("name", slow_but(["plain"], BUFFERS))
def test_it_gives_the_state_that_masked_calls_do(name):
    buffer, rng, clocks = BUFFERS[name], np.random.default_rng(0), np.zeros(ENVS, int)
    replay, twin = jxr.Stateful(buffer), jxr.Stateful(buffer)
    for turn in range(60):
        env, many = rng.integers(ENVS), turn % 3 > 0
        mask = rng.random(rng.integers(0, 9) if many else 1) < 0.9
        time, clocks[env] = clocks[env] + np.cumsum(mask), clocks[env] + mask.sum()
        call = {"data": steps(1000 * env + time + time // 5, terminated=time % 5 == 4), "mask": mask}
        call["priorities"] = np.where(rng.random(len(mask)) < 0.5, rng.random(len(mask)) * turn, np.nan)
        if name == "trajectories":
            call["done"] = call["data"].terminated
        call = call if many else jax.tree.map(lambda leaf: leaf[0], call)
        method, masked = ("extend" if many else "add"), among_all(call, env, int(many))
        getattr(twin, method)(**masked)
        if turn % 7 == 6:  # the two kinds of call mix
            getattr(replay, method)(**masked)
        else:
            getattr(replay, method)(**jax.device_put(call) if turn % 12 == 3 else call, env=env)
        if turn % 10 == 9:
            replay.end_episodes(np.arange(ENVS) == env), twin.end_episodes(np.arange(ENVS) == env)
            assert bits(replay.sample(4)) == bits(twin.sample(4))
    assert bits(replay.state) == bits(twin.state)


def test_a_rollout_takes_one_environments_next_cell():
    replay = jxr.Stateful(jxr.RolloutBuffer(2, num_envs=2))
    for value, env, mask in [(1, 1, None), (2, 0, False), (3, 1, True), (4, 1, False), (5, 0, None)]:
        replay.add(value, env=env, mask=mask)
    with pytest.raises(ValueError, match="step 2, env 1"):
        replay.add(6, env=1)
    assert (replay.get_all().data.tolist(), int(replay.dropped())) == ([[5, 1], [0, 3]], 0)


def test_a_wrong_call_is_refused_and_changes_nothing():
    replay = jxr.Stateful(BUFFERS["episodes"])
    for env, error in [(-1, ValueError), (ENVS, ValueError), (True, TypeError), (1.0, TypeError), ([0], TypeError)]:
        with pytest.raises(error, match="env: expected"):
            replay.add(EXAMPLE, env=env)
    with pytest.raises(ValueError, match=r"expected shape \[\].*got shape \(3,\)"):
        replay.add(steps([1, 2, 3]), env=0)
    with pytest.raises(ValueError, match="max_length"):
        replay.extend(steps(np.arange(7)), env=1)
    assert replay.state is None
    with pytest.raises(TypeError, match="no num_envs"):
        jxr.Stateful(jxr.ItemBuffer(4)).add(0, env=0)


@pytest.mark.slow
def test_the_length_of_an_episode_is_that_environments_own():
    replay = jxr.Stateful(BUFFERS["episodes"])
    replay.extend(steps(np.arange(5)), env=1)
    replay.extend(steps(np.arange(5)), env=0)
    replay.extend(steps(np.arange(5)), env=2)
    with pytest.raises(ValueError, match="max_length"):
        replay.extend(steps(np.arange(2)), env=1)


@pytest.mark.parametrize("name", slow_but(["stacked"], ["stacked", "plain", "strided"]))
def test_one_program_serves_all_in_place_and_needs_no_more_for_more_environments(name):
    frames = np.zeros((8, 1024), np.uint8)
    data, needs = steps(np.arange(8)).replace(obs=frames, next_obs=frames), []
    for envs in (64, 1024):
        replay = jxr.Stateful(dataclasses.replace(BUFFERS[name], capacity=32 * envs, num_envs=envs))
        for env in (0, 5, envs - 1):
            replay.extend(data, env=env)
        assert len(replay.state.items.pending) == envs
        [ready] = replay._in_place._programs.values()
        memory = ready.program.compiled.memory_analysis()
        needs.append(memory.temp_size_in_bytes + memory.argument_size_in_bytes - memory.alias_size_in_bytes)
        assert f"u8[{envs},1024]{{1,0}} copy(" not in ready.program.compiled.as_text()  # a compact store's last frames
    assert needs[1] < needs[0] + 32 * 1024 < 16 * frames.nbytes  # a few cursors may be copied, but no frame
