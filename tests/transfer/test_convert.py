"""`convert` between all pairs of a grid of settings, against the list model."""

import copy
import dataclasses
import functools
import itertools
import math
import operator
import warnings

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.transfer import stored_steps
from tests.buffers.model import Step, StreamModel
from tests.buffers.stream_run import EXAMPLE, check_rows
from tests.buffers.support import EXACT, assert_same, bits, filled, held, steps, with_priorities
from tests.checkpoint import histories
from tests.checkpoint.test_released import lived, loaded_streams

LONGEST, TIME = 7, 24
OVER_BUFFER = dataclasses.replace(EXACT, max_over="buffer")
GRID = {
    "n-step": jxr.TransitionBuffer(20, n_step=3, gamma=0.5, num_envs=2, frame_stack=3, sampler=EXACT),
    "compact": jxr.TransitionBuffer(90, num_envs=3, frame_stack=3, compact=True, sampler=jxr.Prioritized(0.5)),
    "episode": jxr.EpisodeBuffer(30, LONGEST, num_envs=2, frame_stack=3, sampler=EXACT),
    "single": jxr.SequenceBuffer(17, 3, stride=2, boundary="inside", frame_stack=3, compact=True),
    "cross": jxr.SequenceBuffer(64, 3, boundary="cross", num_envs=2, frame_stack=3, sampler=OVER_BUFFER),
    "flat": jxr.TransitionBuffer(33, n_step=2, num_envs=3, compact=True, sampler=EXACT),
    "flat-episode": jxr.EpisodeBuffer(70, LONGEST + 1),
    "flat-strided": jxr.SequenceBuffer(24, 4, stride=3, num_envs=2, sampler=EXACT),
}
PAIRS = [
    pytest.param(a, b, marks=[pytest.mark.slow] * ((a, b) != ("n-step", "compact")))
    for a, b in itertools.product(GRID, GRID)
    if GRID[a].frame_stack == GRID[b].frame_stack
]


def live(buffer, state, model, rng):
    """Both take the same random steps, each with an action of its own."""
    mask, grid = rng.random((TIME, model.envs)) < rng.choice([0.3, 0.9], model.envs, p=[0.2, 0.8]), []
    for row in mask:
        grid.append([random_step(model, env, rng) for env in range(model.envs)])
        model.add([step if stepped else None for step, stepped in zip(grid[-1], row, strict=True)])
    shape = (TIME, *state.env_shape)
    fields = {
        name: np.reshape([[vars(step)[name] for step in row] for row in grid], shape) for name in vars(grid[0][0])
    }
    data = jxr.Transition(**{name: fields[name] for name in vars(EXAMPLE)})
    return jax.jit(type(buffer).extend)(buffer, state, data, mask=mask.reshape(shape), priorities=fields["priority"])


def random_step(model, env, rng):
    past, unique = model.steps[env], int(rng.integers(2**23))
    goes_on = past and not past[-1].last
    terminated, truncated = (rng.random(2) < 0.1).tolist()
    truncated |= bool(goes_on) and len(model.episodes(env)[-1]) == LONGEST - 1
    obs, priority = past[-1].next_obs if goes_on else -unique, rng.choice([math.nan, rng.integers(1, 9)])
    return Step(obs, unique, unique % 5, unique, terminated, truncated, -unique, priority)


@functools.cache
def source_of(name, seed):
    model = StreamModel(GRID[name])
    return live(GRID[name], GRID[name].init(EXAMPLE), model, np.random.default_rng(seed)), model


@jax.jit
def look(buffer, state):
    return buffer.get_all(state), buffer.history(state), buffer.max_priority(state)


def model_of(target, source, actions):
    """The target's model, if each environment holds the steps with these actions, after what went before them."""
    old, model = copy.deepcopy(source), StreamModel(target)
    where = {step.action: (env, index) for env, past in enumerate(old.steps) for index, step in enumerate(past)}
    for env in range(old.envs):
        for episode in old.episodes(env):
            for index in set(episode) - set(episode[:: source.buffer._rule.stride]):
                old.steps[env][index].priority = math.nan  # no item starts there
    for (env, start, _), priority in source.priorities.items():
        old.steps[env][start].priority = priority
    if old.envs != model.envs:
        old.end_episodes([True] * old.envs)
    for env, taken in enumerate(actions):
        places = [where[action] for action in taken]
        before = old.steps[places[0][0]][: places[0][1]] if places else old.steps[env] * (old.envs == model.envs)
        model.steps[env] = copy.deepcopy(before) + [old.steps[e][index] for e, index in places]
        model.oldest[env], past = len(before), model.steps[env]
        for index, step in enumerate(past):
            step.split, shared = False, index <= len(before) or past[index - 1].next_obs == step.obs
            step.room = 1 if shared or not target.compact else 2
    model.offer(math.nan)
    return model, where


def check_items(buffer, state, model):
    items = jax.device_get(look(buffer, state)[0])
    for env in range(model.envs):
        check_rows(items, env, [model.read(item) for item in model.items(env)])
    return items


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_every_pair_against_the_model(a, b):
    for seed in range(8):
        (state, source), target = source_of(a, seed), GRID[b]
        with warnings.catch_warnings(record=True) as left_out:
            warnings.simplefilter("always")
            new = jxr.convert(state, GRID[a], target)
        _, history, largest = jax.device_get(look(target, new))
        columns = (x.reshape(len(x), -1).T for x in (history.data.action, history.valid))
        actions = [column[valid].tolist() for column, valid in zip(*columns, strict=True)]
        model, where = model_of(target, source, actions)
        items = check_items(target, new, model)

        kept = [where[action] for action in itertools.chain(*actions)]
        was_held = {(env, i) for env, past in enumerate(source.steps) for i in range(source.oldest[env], len(past))}
        assert len(set(kept)) == len(kept)
        assert set(kept) <= was_held
        for env, taken in enumerate(actions):
            for index, action in enumerate(taken, model.oldest[env]):
                assert model.step(env, index)["obs"] == source.step(*where[action])["obs"]
                e, i = where[action]
                if not source.steps[e][i].last and i + 1 < len(source.steps[e]):
                    assert model.steps[env][index + 1].action == source.steps[e][i + 1].action
            if source.envs == model.envs:
                assert [where[x] for x in taken] == sorted(x for x in was_held if x[0] == env)[::-1][: len(taken)][::-1]
        if lost := was_held - set(kept):
            is_full = any(model.used(env) + target.compact >= model.rows for env in range(model.envs))
            cut = source.envs > model.envs and (target._rule.stride > 1 or bool(left_out))
            assert is_full or (cut and all(source.episodes(e) and not starts_held(source, e, i) for e, i in lost))
        assert not left_out or (lost and source.envs != model.envs)

        if isinstance(target.sampler, jxr.Prioritized):
            default = source.max_priority() if isinstance(source.buffer.sampler, jxr.Prioritized) else 1
            for env in range(model.envs):
                got = items.priorities.reshape(-1, model.envs)[:, env]
                for item, priority in zip(model.items(env), got, strict=False):
                    expected = model.priorities[item]
                    is_known = isinstance(source.buffer.sampler, jxr.Prioritized) and not math.isnan(expected)
                    assert priority == expected if is_known else 1 <= priority <= max(largest, 8)
            assert target.sampler is OVER_BUFFER or largest >= default
        check_items(target, live(target, new, model, np.random.default_rng(seed + 99)), model)


def starts_held(model, env, index):
    return next(episode for episode in model.episodes(env) if index in episode)[0] >= model.oldest[env]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["episode", "transition"])
def test_from_format_1(name):
    source = histories.BUFFERS[name]
    target = dataclasses.replace(source, capacity=60, compact=not source.compact, sampler=histories.SAMPLER)

    @jax.jit
    @jax.vmap
    def go_on(state, length):
        data, mask = histories.steps(length, 20, 26)
        later = target.extend(state, data, mask=mask)
        return target.get_all(state), target.get_all(later).replace(ids=None)

    states = loaded_streams(1, "cpu")[name], lived("cpu")[name]
    converted = [jxr.convert(state, source, target, num_shards=len(histories.LENGTHS)) for state in states]
    (after, later), (_, expected) = (jax.device_get(go_on(state, histories.LENGTHS)) for state in converted)
    assert bits(later) == bits(expected)
    before = jax.device_get(jax.vmap(source.get_all)(states[0]))
    assert bits(before[before.valid].data) == bits(after[after.valid].data)


@pytest.mark.slow
def test_format_1_does_not_pass_an_episode_without_its_start_as_whole():
    source, state = histories.BUFFERS["cross"], loaded_streams(1, "cpu")["cross"]
    target = jxr.EpisodeBuffer(60, 30, num_envs=2)
    episodes = jax.device_get(jax.vmap(target.get_all)(jxr.convert(state, source, target, num_shards=12)))
    lengths = np.broadcast_to(histories.LENGTHS[:, None, None], episodes.valid.shape)
    assert episodes.valid.sum() > 20
    assert (episodes.lengths == lengths)[episodes.valid].all()


def test_with_less_room_the_newest_episodes_stay():
    source, target, obs = jxr.TransitionBuffer(24), jxr.TransitionBuffer(8, num_envs=2), np.arange(27)
    state = jxr.convert(filled(source, steps(obs, terminated=np.isin(obs, [18, 20, 22, 24]))), source, target)
    data = held(target, state).data
    assert sorted(data.obs) == list(range(19, 27))
    assert data.obs[data.truncated].tolist() == [26]
    with pytest.warns(UserWarning, match="left out 2 steps or more.*a capacity of 12"):
        jxr.convert(filled(source, steps(np.arange(6))), source, target)


@pytest.mark.slow
def test_a_new_item_gets_the_largest_priority_whenever_it_is_added():
    source, target = jxr.EpisodeBuffer(4, 2, sampler=EXACT), jxr.TransitionBuffer(4, sampler=OVER_BUFFER)
    state = filled(source, steps([0, 1, 2, 3], terminated=[0, 1, 0, 1]), priorities=[0.5, 0, 9, 0])
    assert held(target, jxr.convert(state, source, target)).priorities.tolist() == [0.5, 9, 9, 9]


@pytest.mark.parametrize("compact", [True, False])
def test_reading_one_state_of_a_batch_copies_no_table(compact):
    buffer, obs = jxr.TransitionBuffer(2**16, compact=compact), np.zeros(64, np.float32)
    example = EXAMPLE.replace(obs=obs, next_obs=obs)
    states = jax.eval_shape(jax.vmap(lambda _: buffer.init(example)), np.arange(8))
    program = stored_steps._read_one.lower(states, (3,), np.zeros((2, 16), np.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**19


@pytest.mark.slow
def test_an_open_episode_goes_on_after_clear_and_beyond_the_stored_positions():
    source = jxr.SequenceBuffer(8, 2, stride=3, frame_stack=2)
    target, later = dataclasses.replace(source, capacity=12), steps(np.arange(2**14 + 9, 2**14 + 13))
    state = filled(source, steps(np.arange(2**14 + 9)))
    for start in (state, source.clear(state)):
        expected = held(source, source.extend(start, later)).data
        got = held(target, target.extend(jxr.convert(start, source, target), later)).data
        assert len(expected.obs)
        assert_same(jax.tree.map(operator.itemgetter(slice(-len(expected.obs), None)), got), expected)


def test_entries_keep_their_priorities_through_shards_and_back():
    source, state = with_priorities([1.0, 2.0, 3.0, 4.0, 9.0], capacity=4)
    target = jxr.ItemBuffer(3, sampler=jxr.Prioritized(alpha=2.0, epsilon=0.0))
    shards = jxr.convert(state, source, target, num_shards=2)
    batch = jax.vmap(target.get_all)(shards)
    assert batch.data[:, :2].tolist() == [[1, 3], [2, 4]]
    np.testing.assert_allclose(batch.probabilities[0], [0.2, 0.8, 0], rtol=1e-6)
    merged = held(target, jxr.convert(shards, target, target))
    assert (merged.data.tolist(), merged.priorities.tolist()) == ([2, 3, 4], [3, 4, 9])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_four_devices_to_two(kind):
    buffer, obs = jxr.TransitionBuffer(12, n_step=2), np.arange(24).reshape(4, 6)
    states = jax.vmap(lambda data: filled(buffer, data))(steps(obs, terminated=obs % 6 == 2))
    mesh = jax.make_mesh((4,), ("x",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    states = jax.device_put(states, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))
    batch = jax.device_get(jax.vmap(buffer.get_all)(jxr.convert(states, buffer, buffer, num_shards=2)))
    assert batch.valid.all()
    assert sorted(batch.data.obs.ravel()) == list(range(24))
    assert (batch.data.next_obs == np.minimum(batch.data.obs + 2, batch.data.obs // 3 * 3 + 3)).all()


def test_refusals_say_why():
    source = jxr.TransitionBuffer(24)
    state = filled(source, steps(np.arange(24)))
    for target, error, message in [
        (jxr.ItemBuffer(8), TypeError, "an ItemBuffer converts only to another"),
        (jxr.Queue(8), TypeError, "target: expected an ItemBuffer or a stream buffer"),
        (jxr.TransitionBuffer(8, frame_stack=2), ValueError, "frame_stack: the source has 1"),
        (jxr.EpisodeBuffer(24, 5), ValueError, "max_length: the state has an episode of 24 steps"),
    ]:
        with pytest.raises(error, match=message):
            jxr.convert(state, source, target)
    with pytest.raises(ValueError, match="capacity: the state was made with 24"):
        jxr.convert(state, jxr.TransitionBuffer(8), source)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(jxr.convert)(state, source, source)


def test_a_differing_setting_points_to_convert(tmp_path):
    source, state = with_priorities([1.0, 2.0])
    jxr.save(tmp_path, state)
    for other in (dataclasses.replace(source, capacity=3), jxr.ItemBuffer(2, sampler=jxr.Prioritized())):
        with pytest.raises(ValueError, match=r"jaxreplay\.convert"):
            other.size(state)
        with pytest.raises(ValueError, match=r"jaxreplay\.convert"):
            jxr.load(tmp_path, other.init(0))
