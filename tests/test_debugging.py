"""JAX's debugging tools run through every main path, and report nothing on clean data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxreplay as jxr
from tests.buffers.support import KEY, assert_same, slow_but, steps
from tests.buffers.test_contract import TIME, learn
from tests.transforms.test_contract import CASES, INPUTS, row

CHECKS = checkify.float_checks | checkify.index_checks
# Run op by op, every new shape of every operation is compiled. So the data is plain, and few buffers use every feature.
DATA = steps(TIME / 2, next_obs=TIME / 2 + 1, terminated=TIME % 6 == 4, truncated=TIME % 4 == 3).replace(action=TIME)
STEPS = [row(DATA, t) for t in range(2)]
EXAMPLE = row(STEPS[0], 0)
MAXIMA = jxr.Prioritized(1, 1, 0, max_over="buffer")
BUFFERS = {
    "item": jxr.ItemBuffer(8),
    "rainbow": jxr.TransitionBuffer(12, n_step=3, num_envs=2, frame_stack=2, compact=True, sampler=MAXIMA),
    "episode": jxr.EpisodeBuffer(10, 3, gamma=0.5, num_envs=2, sampler=jxr.Prioritized()),
    "queue": jxr.Queue(3),
    "rollout": jxr.RolloutBuffer(2, num_envs=2),
    "reservoir": jxr.Reservoir(3),
    "ranked": jxr.RankedBuffer(3, staleness=0.5),
}


def use(buffer, state):
    """Every method, with masked steps, evictions and ids that name nothing."""
    if isinstance(buffer, jxr.RolloutBuffer):
        state = buffer.add_at(buffer.add(state, STEPS[0], mask=[1, 0]), STEPS[1], 1)
        return buffer.get_all(state), buffer.get_all(buffer.clear(state))
    if isinstance(buffer, jxr.Queue):
        return buffer.take(buffer.add(state, STEPS[0], mask=[0, 1]), 1)
    empty = buffer.get_all(state)
    if isinstance(buffer, jxr.Reservoir):
        state = buffer.add(state, DATA, key=KEY, mask=TIME != 1)
        return empty, buffer.sample(state, KEY, 2), buffer.get(state, empty.ids)
    if isinstance(buffer, jxr.RankedBuffer):
        state = buffer.add(state, DATA, scores=TIME % 5, mask=TIME != 1)
        batch = buffer.sample(state, KEY, 3)
        return empty, batch, buffer.get(buffer.update_scores(state, batch.ids, -batch.priorities), batch.ids)
    state = buffer.extend(state, DATA, mask=TIME != 1, priorities=TIME)
    state, batch = learn(buffer, state, STEPS[0])
    ids = jnp.concatenate([batch.ids, empty.ids.ravel()[:1]])
    reads = [empty, batch, buffer.get(state, ids)]
    if isinstance(buffer.sampler, jxr.Uniform):
        reads.append(buffer.sample(state, KEY, (2, 2), replace=False, recent=3))
    if isinstance(buffer, jxr.EpisodeBuffer):
        reads += [buffer.sample_steps(state, KEY, 3), buffer.summary(state)]
    if isinstance(buffer, jxr.ItemBuffer):
        return (
            buffer.overwrite(state, ids, reads[2].data),
            reads,
            jxr.Mixture([buffer] * 2, [1, 2]).sample([state] * 2, KEY, 3),
        )
    reads.append(goals := buffer.sample_goals(state, KEY, ids, discount=1.0))
    if isinstance(buffer, jxr.TransitionBuffer):
        reads.append(buffer.relabel(state, reads[2], lambda step, goal: step.replace(obs=goal), goals.obs))
    state = buffer.overwrite(buffer.end_episodes(state, [1, 0]), ids, action=np.ones(5, int))
    return state, reads, buffer.history(state), buffer.read(state, ids, range(-2, 2), pad="edge")


def estimates(rewards, done):
    flags = {"terminated": done, "truncated": None, "gamma": 0.9, "time_axis": 0, "mask": ~jnp.roll(done, 1)}
    return (
        jxr.gae(rewards, rewards, rewards, lam=0.5, skip=rewards > 0, **flags),
        jxr.discounted_returns(rewards, done=done, skip=rewards > 0, horizon=2, time_axis=0),
        jxr.group_advantages(abs(rewards) // 1, axis=1, mask=done, epsilon=0),
        jxr.sequence_priorities(jxr.signed_parabolic(jxr.symlog(rewards)), mask=done),
        jxr.TwoHot([-1, 0, 1]).encode(jxr.signed_hyperbolic(jxr.symexp(rewards))),
        jxr.vtrace(rewards, rewards, rewards, ratios=abs(rewards), **flags),
        jxr.retrace(rewards, rewards, rewards, next_ratios=abs(rewards), **flags),
        jxr.n_step_returns(rewards, rewards, n=3, **flags),
        jxr.episode_totals(rewards, done=done, time_axis=0),
    )


def op_by_op(function, *arguments):
    """`debug_nans` then sees every operation, as when it runs a step again to find where a NaN arose."""
    with jax.disable_jit(), jax.debug_nans(True):
        return function(*arguments)


def checked(function, *arguments):
    error, result = jax.jit(checkify.checkify(function, CHECKS))(*arguments)
    error.throw()
    return result


every_tool = pytest.mark.parametrize("tool", [op_by_op, checked])


@pytest.mark.parametrize(
    ("name", "tool"),
    [
        *((name, tool) for name in ("queue", "rollout") for tool in (op_by_op, checked)),
        *slow_but([], [("rainbow", op_by_op), ("episode", op_by_op), ("item", checked), ("episode", checked)]),
        *slow_but([], [(name, tool) for name in ("reservoir", "ranked") for tool in (op_by_op, checked)]),
    ],
)
def test_buffers(name, tool):
    def run(state):
        return use(BUFFERS[name], state)

    with jax.debug_nans(True), jax.debug_infs(True):
        expected = run(BUFFERS[name].init(EXAMPLE))
    assert_same(tool(run, BUFFERS[name].init(EXAMPLE)), expected)


@pytest.mark.parametrize("name", ["item", "rainbow"])
@pytest.mark.slow
def test_a_draw_from_too_little(name):
    buffer = BUFFERS[name]
    assert not checked(lambda state: learn(buffer, state, STEPS[0], mask=[0, 0])[1], buffer.init(EXAMPLE)).valid.any()


@every_tool
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.slow
def test_transforms(case, tool):
    def run(data):
        return case.step(case.subject, case.init(), data)[1]

    assert_same(tool(run, row(INPUTS, 0)), row(case.expected, 0))


@every_tool
def test_an_average_of_the_newest_value_alone(tool):
    average = jxr.RunningExpWeightedAverage(1.0)
    assert tool(lambda x: average.mean(average.update(average.init(0.0), x)), np.float32([3, 5])) == 5


@every_tool
@pytest.mark.slow
def test_returns(tool):
    arguments = INPUTS["reward"], jnp.asarray(INPUTS["done"])
    assert_same(tool(estimates, *arguments), estimates(*arguments))


@pytest.mark.parametrize("name", slow_but(["rollout"], ["rainbow", "rollout"]))
def test_checkify_takes_a_batch_of_states(name):
    def run(state):
        return BUFFERS[name].size(use(BUFFERS[name], state)[0]) if name != "rollout" else use(BUFFERS[name], state)

    states = jax.tree.map(lambda leaf: np.stack([leaf] * 2), BUFFERS[name].init(EXAMPLE))
    assert_same(row(checked(jax.vmap(run), states), 1), run(BUFFERS[name].init(EXAMPLE)))


def test_checkify_finds_the_users_own_fault_under_vmap_and_grad():
    buffer = jxr.ItemBuffer(4, sampler=jxr.Prioritized())

    def loss(x, less):
        state = buffer.extend(buffer.init(0.0), jax.lax.stop_gradient(jnp.stack([x, x])), mask=[1, 0])
        return jnp.log(x * buffer.sample(state, KEY, 2).data - less).sum()

    slopes, x = jax.jit(checkify.checkify(jax.vmap(jax.grad(loss), (0, None)), CHECKS)), np.float32([1, 2])
    error, found = slopes(x, 0.0)
    assert (error.get(), found.tolist()) == (None, [2, 1])
    assert "primitive: log" in slopes(x, 2.0)[0].get()
