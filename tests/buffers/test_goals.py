"""Hindsight goals and relabelled transitions: against the list model, by seeded counts, and on known faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxreplay as jxr
from tests.buffers.stream_run import BUFFERS, Run, check_row
from tests.buffers.support import EXAMPLE, KEY, ONE_STEP, added, assert_same, bits, held, slow_but, steps

OPTIONS = {"future": {"discount": 0.7}, "final": {}, "episode": {}}


def change(step, goal):
    """It ends some steps, takes some ends away and changes all else, alike on JAX's values and the model's."""
    reached, keeps = step["action"] % 5 == goal, goal != 0
    return step | {
        "obs": step["obs"] * 2,
        "next_obs": step["next_obs"] * 3,
        "reward": step["reward"] / 2,
        "extras": goal,
        "terminated": reached | (step["terminated"] & keeps),
        "truncated": (step["action"] % 7 == goal) | (step["truncated"] & keeps),
    }


def relabelled(model, item, goal):
    env, start, _ = item
    window = []
    for index in range(start, start + model.read(item)["lengths"]):
        stored = {name: np.asarray(value) for name, value in model.step(env, index).items()}
        window.append(step := change(stored, goal))
        step["truncated"] |= (stored["terminated"] | stored["truncated"]) & ~step["terminated"]
        if step["terminated"] or step["truncated"]:
            break
    gamma = model.buffer.gamma
    return window[0] | {
        **{name: window[-1][name] for name in ("next_obs", "terminated", "truncated")},
        "reward": sum(step["reward"] * gamma**k for k, step in enumerate(window)),
        "lengths": len(window),
        "discount": 0 if window[-1]["terminated"] else gamma ** len(window),
    }


class Hindsight(Run):
    def _look(self, state, key, ids, old, goals, where):
        buffer = self.buffer
        seen = {name: buffer.sample_goals(state, key, ids, strategy=name, **OPTIONS[name]) for name in OPTIONS}
        if isinstance(buffer, jxr.TransitionBuffer):
            seen["relabelled"] = buffer.relabel(
                state, old, lambda step, goal: jxr.Transition(**change(vars(step), goal)), goals, where=where
            )
        return seen | {"all": buffer.get_all(state)}

    def compare(self):
        """The batch to relabel was read before the latest operation, so some of its items have gone."""
        model, rng, old = self.model, self.rng, self.old
        key, goals, where = rng.integers(2**32, size=2, dtype=np.uint32), rng.integers(0, 5, 8), rng.random(8) < 0.8
        seen = jax.device_get(self.look(self.state, key, old.ids, old, goals, where))
        for row, item in enumerate(map(self.named.get, old.ids.tolist())):
            extent = model.extent(item)
            for name, first in {"future": 0, "final": extent["after"], "episode": -extent["before"]}.items():
                offset = seen[name].offsets[row]
                step = model.window(item, offset, "zeros")[0]
                assert seen[name].valid[row] == extent["valid"]
                assert first <= offset <= extent["after"]
                assert (seen[name].obs[row] == (step["next_obs"] if step else 0)).all()
            if "relabelled" in seen:
                self.compare_row(seen["relabelled"], row, item, goals[row] if where[row] else None)
        for env in range(model.envs):
            ids = seen["all"].ids.reshape(-1, model.envs)[:, env]
            self.named |= dict(zip(ids.tolist(), model.items(env), strict=False))
        self.old = jax.device_get(self.buffer.get(self.state, self.some_ids()))

    def compare_row(self, batch, row, item, goal):
        if goal is None:
            assert_same(batch[row], self.old[row])
        elif item in self.model.priorities:
            kept = {name: getattr(self.old, name)[row] for name in ("ids", "weights", "priorities", "valid")}
            check_row(batch, row, relabelled(self.model, item, goal) | kept)
        else:
            assert batch.ids[row] == 2**32 - 1
            assert not any(leaf.any() for leaf in jax.tree.leaves(batch[row].replace(ids=None)))


@pytest.mark.parametrize("name", slow_but(["rainbow"], ["rainbow", "n-step-signed", "episode-edge"]))
def test_goals_and_relabelled_rows_match_the_model(name):
    run = Hindsight(BUFFERS[name])
    for seed in range(2):
        run.start(seed)
        run.old = jax.device_get(run.buffer.get(run.state, run.some_ids()))
        for _ in range(50):
            run.compare()
            run.act()


HALVES = 0.5 ** np.arange(5)


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({}, [0, 0, 1, 1, 1, 1, 1]),
        ({"strategy": "episode"}, [1] * 7),
        ({"discount": 0.5}, [0, 0, *HALVES]),
        ({"discount": 1.0}, [0, 0, 1, 1, 1, 1, 1]),
        ({"discount": 1 - 1e-7}, [0, 0, 1, 1, 1, 1, 1]),
        ({"discount": 0.0}, [0, 0, 1, 0, 0, 0, 0]),
        ({"discount": 0.5, "tail": "clip"}, [0, 0, *HALVES[:4], 2 * HALVES[4]]),
        ({"discount": 1.0, "tail": "clip"}, [0, 0, 0, 0, 0, 0, 1]),
    ],
)
def test_the_distribution_of_offsets(options, chances):
    buffer, obs, draws = ONE_STEP, np.arange(11), 20_000
    state = added(buffer, steps(obs, truncated=obs == 9))  # 3 to 9 are left of the first episode
    goals = buffer.sample_goals(state, KEY, np.full(draws, held(buffer, state).ids[2]), **options)
    goals = jax.device_get(goals)
    counts, chances = np.bincount(goals.obs - 4, minlength=7), np.divide(chances, sum(chances))
    assert (goals.obs == 6 + goals.offsets).all()
    assert (counts > 0).tolist() == (chances > 0).tolist()
    if (chances > 0).sum() > 1:
        assert scipy.stats.chisquare(counts[chances > 0], draws * chances[chances > 0]).pvalue > 1e-3


def test_the_final_goal_is_the_last_successor():
    buffer = ONE_STEP
    state = added(buffer, steps([10, 11, 12, 3], truncated=[0, 0, 1, 1]))
    batch = buffer.newest(state, 4)
    goals = buffer.sample_goals(state, KEY, batch.ids, strategy="final").obs
    assert goals.tolist() == [13, 13, 13, 4]
    paid = buffer.relabel(
        state, batch, lambda step, goal: step.replace(reward=jnp.where(step.next_obs == goal, 0, -1)), goals
    )
    assert paid.data.reward.tolist() == [-1, -1, 0, 0]


def reach(step, goal):
    return step.replace(reward=step.next_obs == goal, terminated=step.next_obs == goal)


def test_the_old_flag_does_not_stay():
    buffer = ONE_STEP
    state = added(buffer, steps([4, 5], terminated=[0, 1]))
    batch = jax.device_get(buffer.relabel(state, buffer.newest(state, 4), reach, np.array([5, 9, 0, 0])))[:2]
    assert (batch.data.reward + 2 * batch.discount).tolist() == [1, 1]
    assert (batch.data.terminated.tolist(), batch.data.truncated.tolist()) == ([True, False], [False, True])


def test_goals_in_an_overwritten_or_unfinished_episode():
    obs = np.array([0, 1, 2, 3, 4, 5, 6, 10, 11])
    state = added(ONE_STEP, steps(obs, terminated=obs == 6))
    goals = ONE_STEP.sample_goals(state, KEY, np.repeat(held(ONE_STEP, state).ids[[0, 6]], 10_000))
    assert [set(row) for row in np.reshape(goals.obs.tolist(), (2, -1))] == [{2, 3, 4, 5, 6, 7}, {11, 12}]


BUFFER = jxr.TransitionBuffer(8, n_step=2, gamma=0.5)


@pytest.fixture(scope="module")
def state():
    return added(BUFFER, steps([1, 2, 3, 4], terminated=[0, 0, 0, 1]))


def test_a_learned_reward_follows_its_parameters_and_has_a_gradient(state, compilations):
    batch, scale = BUFFER.get(state, held(BUFFER, state).ids.reshape(2, 2)), [1]

    def learned(step):
        return step.replace(reward=scale[0] * step.reward)

    assert_same(BUFFER.relabel(state, batch, learned), batch)
    scale[0], before = 2, compilations()
    doubled = BUFFER.relabel(state, batch, learned)
    assert compilations() == before
    assert (doubled.data.reward == 2 * batch.data.reward).all()

    def total(w):
        return BUFFER.relabel(state, batch, lambda step: step.replace(reward=w / step.reward)).data.reward.sum()

    value, slope = jax.jit(jax.value_and_grad(total))(1.0)
    assert slope == pytest.approx(value)  # finite, as fn never sees padding


@pytest.mark.parametrize("x64", [True], indirect=True)
def test_any_leaves_keep_their_types_also_in_one_row(x64):
    obs = {"key": jax.random.key(3), "half": jnp.bfloat16(1.5)}
    step = jxr.Transition(obs, 0, np.ones(2, jnp.bfloat16), obs, terminated=True, truncated=None)

    @jax.jit
    def relabelled_and_not(step):
        state = BUFFER.add(BUFFER.init(step), step)
        row = BUFFER.newest(state, 1)[0]
        goals = BUFFER.sample_goals(state, KEY, row.ids)
        return BUFFER.relabel(state, row, lambda step, goal: step.replace(obs=goal), goals.obs, where=True), row

    again, row = relabelled_and_not(step)
    assert bits(again) == bits(row)


def test_stateful_has_both(state):
    replay = jxr.Stateful(BUFFER, device=jax.devices()[1])
    replay.state = state
    batch = jax.device_put(BUFFER.newest(state, 4), jax.devices()[0])
    goals = replay.sample_goals(batch.ids, strategy="final")
    assert replay.relabel(batch, reach, goals.obs, where=batch.valid).data.reward.tolist() == [0, 0, 0.5, 1]
    assert len({tuple(replay.sample_goals(batch.ids).obs.tolist()) for _ in range(5)}) > 1


def test_wrong_calls_say_why(state):
    batch, crossing = jax.device_get(BUFFER.newest(state, 4))[:3], jxr.SequenceBuffer(8, 2, boundary="cross")
    for options, message in [
        ({"strategy": "random"}, "strategy: expected one of"),
        ({"discount": 1.5}, r"discount: expected a number in \[0, 1\]"),
        ({"discount": 0.5, "strategy": "final"}, "discount: it weighs"),
        ({"tail": "clip"}, "none without discount"),
    ]:
        with pytest.raises(ValueError, match=message):
            BUFFER.sample_goals(state, KEY, batch.ids, **options)
    with pytest.raises(ValueError, match='"cross" knows none'):
        crossing.sample_goals(crossing.init(EXAMPLE), KEY, batch.ids)
    for arguments, message in [
        ((batch.data, reach), "batch: expected a TransitionBatch"),
        ((jax.eval_shape(lambda: jxr.Mixture([BUFFER], [1]).sample([state], KEY, 2)), reach), "not of a Mixture"),
        ((batch, np.zeros(3), reach), "fn: expected a function"),
        ((batch, reach, {"x": np.zeros(2)}), r"goals\['x'\]: expected the batch's leading axes \(3,\)"),
        ((batch, lambda step: step.reward), r"fn\(step\): expected a Transition"),
        ((batch, lambda step: step.replace(reward=step.reward[None])), r"fn\(step\).reward: expected shape \(\)"),
        ((batch, lambda step: step.replace(obs=0.5)), r"fn\(step\).obs: expected dtype int32"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            BUFFER.relabel(state, *arguments)
    for obs in (batch.data.obs[:, None], batch.data.obs.astype(float)):
        with pytest.raises(ValueError, match=r"batch.data.obs: expected rows of int32\[\]"):
            BUFFER.relabel(state, batch.replace(data=batch.data.replace(obs=obs)), lambda step: step, where=batch.valid)
    with pytest.raises(ValueError, match=r"where: expected shape \(3,\)"):
        BUFFER.relabel(state, batch, lambda step: step, where=True)
