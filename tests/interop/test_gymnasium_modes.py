"""Every autoreset mode gives what one environment gives when it is stepped by hand."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import jaxreplay as jxr
from jaxreplay.interop.gymnasium import GymnasiumEnv
from tests.interop.hand_stepping import MODES, SEED, STEPS, TASKS, check, nested, script, through_adapter, undeclared


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_gives_what_hand_stepping_gives(mode, task):
    expected = check(GymnasiumEnv(SyncVectorEnv([TASKS[task]] * 3, copy=False, autoreset_mode=mode)), TASKS[task])
    if task == "both_flags":
        assert {(True, False), (False, True)} <= {row[4:] for rows in expected for row in rows}


@pytest.mark.parametrize("task", TASKS)
def test_a_single_environment(task):
    check(GymnasiumEnv(TASKS[task]()), TASKS[task])


def test_a_buffer_made_from_the_example_stores_the_unmasked_steps():
    envs = GymnasiumEnv(SyncVectorEnv([nested] * 3))
    steps = through_adapter(envs, script(spaces.Discrete(2), 3))
    replay = jxr.Stateful(jxr.TransitionBuffer(3 * STEPS, num_envs=envs.num_envs))
    replay.init(envs.example())
    for step in steps:
        replay.add(step.transition, mask=step.mask)
    history = jax.device_get(replay.history())
    given, masks = jax.tree.map(lambda *leaves: np.stack(leaves), *[(step.transition, step.mask) for step in steps])
    assert not masks.all()
    for stored, leaf in zip(jax.tree.leaves(history.data), jax.tree.leaves(given), strict=True):
        np.testing.assert_array_equal(stored.swapaxes(0, 1)[history.valid.T], leaf.swapaxes(0, 1)[masks.T])


@pytest.mark.parametrize("mode", MODES)
def test_worker_processes_that_share_their_memory(mode):
    make = TASKS["both_flags"]
    check(GymnasiumEnv(AsyncVectorEnv([make] * 2, copy=False, context="spawn", autoreset_mode=mode)), make)


def test_a_reset_that_a_worker_would_repeat_is_refused():
    make = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=1)
    envs = GymnasiumEnv(AsyncVectorEnv([make], shared_memory=False, context="spawn"))
    envs.reset()
    envs.step([0])
    with pytest.raises(RuntimeError, match="shared_memory=False"):
        envs.reset()
    envs.env.close()


def test_a_single_environment_that_reuses_and_changes_arrays():
    class InPlace(gymnasium.Wrapper):
        out = np.zeros(3, np.float32)

        def reset(self, **options):
            self.out[:], info = self.env.reset(**options)
            return self.out, info

        def step(self, action):
            self.out[:], *rest = self.env.step(action)
            action[:] = 0
            return self.out, *rest

    check(GymnasiumEnv(InPlace(TASKS["continuous"]())), TASKS["continuous"])


def test_a_partial_reset_leaves_the_other_observations_alone():
    rng, env = np.random.default_rng(0), SyncVectorEnv([TASKS["both_flags"]] * 3, autoreset_mode="Disabled")
    envs = GymnasiumEnv(gymnasium.wrappers.vector.TransformObservation(env, lambda obs: obs + rng.random()))
    steps = through_adapter(envs, script(env.single_action_space, 3))
    assert any(0 < step.reset.sum() < 3 for step in steps)
    for step in steps:
        assert ((step.obs == step.transition.next_obs).all(-1) == ~step.reset).all()
        assert (step.reset_info is not None) == step.reset.any()


def test_a_partial_reset_leaves_the_wrappers_sums_of_the_other_episodes_alone():
    vector, env = gymnasium.wrappers.vector, SyncVectorEnv([TASKS["both_flags"]] * 3, autoreset_mode="Disabled")
    scaled = vector.NormalizeReward(vector.RecordEpisodeStatistics(env), gamma=1.0)
    envs, lengths, partial = GymnasiumEnv(scaled), np.zeros(3), 0
    envs.reset(seed=SEED)
    for action in script(env.single_action_space, 3).T:
        step, lengths = envs.step(action), lengths + 1
        if step.reset.any():
            logged = step.info["episode"]
            np.testing.assert_array_equal([logged["r"], logged["l"]], [lengths * step.reset] * 2)
        assert (scaled.accumulated_reward >= lengths)[~step.reset].all()
        lengths, partial = lengths * ~step.reset, partial + (0 < step.reset.sum() < 3)
    assert partial > 2


def test_the_native_cartpole_has_no_step_across_a_reset():
    envs = GymnasiumEnv(gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=14))
    steps = through_adapter(envs, script(envs.env.single_action_space, 3))
    assert not all(step.mask.all() for step in steps)
    for step in steps:
        obs, next_obs = step.transition.obs, step.transition.next_obs
        # The cart moves by its velocity for 0.02 s.
        assert (np.isclose(next_obs[:, 0], obs[:, 0] + 0.02 * obs[:, 1], atol=1e-6) == step.mask).all()


def test_a_reset_by_hand_cancels_the_pending_autoreset():
    envs = GymnasiumEnv(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=1))
    envs.reset(seed=0)
    assert envs.step([0, 0]).transition.truncated.all()
    envs.reset()
    assert envs.step([0, 0]).mask.all()


def test_another_environment_cannot_change_the_mode(monkeypatch):
    make = TASKS["both_flags"]
    env = gymnasium.wrappers.vector.ClipReward(SyncVectorEnv([make] * 3, autoreset_mode="SameStep"), 0, 1)
    monkeypatch.setitem(env.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    check(GymnasiumEnv(env), make)


def test_an_undeclared_mode_must_be_given(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)  # left by another environment
    with pytest.raises(ValueError, match="declares no autoreset mode"):
        GymnasiumEnv(undeclared("SameStep"))
    check(GymnasiumEnv(undeclared("SameStep"), autoreset_mode="SameStep"), TASKS["both_flags"])


@pytest.mark.parametrize(("real", "given"), [("SameStep", "NextStep"), ("NextStep", "SameStep")])
def test_a_wrong_mode_is_refused(real, given):
    with pytest.raises(ValueError, match="the environment declares"):
        GymnasiumEnv(SyncVectorEnv([TASKS["both_flags"]], autoreset_mode=real), autoreset_mode=given)
    with pytest.raises(ValueError, match="contradicts"):
        through_adapter(GymnasiumEnv(undeclared(real), autoreset_mode=given), script(spaces.Discrete(2), 3))


@pytest.mark.parametrize("mode", MODES)
def test_info_as_a_list(mode):
    check(GymnasiumEnv(DictInfoToList(SyncVectorEnv([nested] * 3, autoreset_mode=mode))), nested)
