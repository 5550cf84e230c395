"""No concrete number changes silently, and none that is not finite spoils a statistic."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from tests.buffers.support import EXAMPLE, KEY, assert_same, filled, steps
from tests.transforms.helpers import mesh
from tests.transforms.test_contract import CASES, INPUTS

ITEMS, STREAM, ROLLOUT = jxr.ItemBuffer(4), jxr.TransitionBuffer(4), jxr.RolloutBuffer(4)
# Each takes three int32 values.
TAKERS = {
    "add": lambda x: ITEMS.add(ITEMS.init(0), x),
    "overwrite": lambda x: ITEMS.overwrite(ITEMS.init(0), [0, 1, 2], x),
    "extend": lambda x: STREAM.extend(STREAM.init(EXAMPLE), steps([1, 2, 3]).replace(action=x)),
    "add_at": lambda x: ROLLOUT.add_at(ROLLOUT.init(0), x, [0, 1, 2]),
    "Stateful": lambda x: jxr.Stateful(ITEMS).extend(x),
    "FrameStack": lambda x: jxr.FrameStack(2).init(x),
    "minibatches": lambda x: jxr.minibatches(KEY, x[None], 1),
}
MASKED = np.ma.array([2, 4, 900], mask=[0, 0, 1])


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_an_integer_that_would_wrap_and_a_masked_array_are_refused(take):
    with pytest.raises(ValueError, match="which int32 holds, got 4294967305"):
        take(np.array([1, 2**32 + 9, 3]))
    with pytest.raises(TypeError, match=r"masked array.*filled"):
        take(MASKED)


@pytest.mark.parametrize(
    ("dtype", "largest", "refused"),
    [
        (np.int32, 2**31 - 1, [2**31, -(2**31) - 1, 2**63, np.uint32(2**31), jnp.uint32(2**31)]),
        (np.uint32, 2**32 - 1, [-1, np.int8(-1), jnp.int32(-1)]),
        (np.uint8, np.int8(127), [np.int8(-1)]),
        (np.int8, np.uint8(127), [np.uint8(128)]),
        (np.float16, 65504, [70000]),
    ],
)
def test_the_range_of_a_field(dtype, largest, refused):
    state = ITEMS.init(dtype(0))
    assert ITEMS.newest(ITEMS.add(state, largest), 1).data.tolist() == [largest]
    for value in refused:
        for add in (ITEMS.add, lambda state, value: jax.jit(lambda state: ITEMS.add(state, value))(state)):
            with pytest.raises(ValueError, match=f"got {value}"):
                add(state, value)


def test_a_device_array_that_must_fit_is_never_read(monkeypatch):
    state, values = ITEMS.init((0, 0, 0.0)), (jnp.int32(1), jnp.uint8(2), jnp.int32(3))
    monkeypatch.setattr(type(values[0]), "_value", property(lambda _: pytest.fail("It was read.")))
    state = ITEMS.add(state, values)
    monkeypatch.undo()
    assert [leaf.item() for leaf in ITEMS.newest(state, 1).data] == [1, 2, 3]


def test_a_mask_is_dropped_nowhere(tmp_path):
    average = jxr.RunningStandardization()
    for call in [
        lambda: average.update(average.init(0.0), MASKED),
        lambda: jxr.discounted_returns(MASKED, done=[0, 0, 0]),
        lambda: jxr.discounted_returns([MASKED], done=[[0, 0, 0]], time_axis=1),
        lambda: ITEMS.add(ITEMS.init(0), np.arange(3), priorities=MASKED),
        lambda: jxr.save(tmp_path, MASKED),
    ]:
        with pytest.raises(TypeError, match="masked array"):
            call()
    assert ITEMS.get_all(ITEMS.add(ITEMS.init(0), MASKED[:2])).data.tolist() == [2, 4, 0, 0]


def test_a_wide_id_does_not_wrap_to_an_item(x64):
    state = ITEMS.add(ITEMS.init(0), np.arange(4))
    ids = np.array([1, 2**32 + 1, 1 - 2**32, -1])
    for given in [ids, ids.astype(np.uint64), *[jax.device_put(ids)] * x64]:
        assert ITEMS.get(state, given).valid.tolist() == [True, False, False, False]


def test_an_index_beyond_a_batch_neither_wraps_nor_is_clipped():
    batch = ITEMS.get_all(ITEMS.add(ITEMS.init(0), np.arange(4)))
    assert batch[np.array([1, -1])].data.tolist() == [1, 3]
    for index in (2**32 + 1, 4):
        with pytest.raises(IndexError):
            batch[np.array([index])]


def test_a_missing_reward_is_told_to_pass_zero():
    with pytest.raises(TypeError, match=r"example.reward: .* pass 0.0"):
        STREAM.init(EXAMPLE.replace(reward=None))
    with pytest.raises(TypeError, match=r"data.reward: .* pass zeros"):
        STREAM.add(STREAM.init(EXAMPLE), EXAMPLE.replace(reward=None))


STATISTICS = {
    "moments": jxr.RunningStandardization(min_rate=0.2),
    "exponential": jxr.RunningExpWeightedAverage(0.3),
    "window": jxr.RunningAveragedWindow(3),
}


@pytest.mark.parametrize("spoiler", [np.nan, np.inf, -np.inf, 1e300, 1e30])
def test_one_nan_does_not_spoil_a_normalizer(spoiler):
    normalizer = jxr.StandardNormalizer(prior_count=0)
    state = normalizer.init(0.0)
    for x in (np.array([2.0, 6.0]), spoiler, np.array([2.0, 6.0])):
        state = normalizer.update(state, x)
    assert (normalizer.denormalize(state, np.array([0, 1])).tolist(), normalizer.dropped(state)) == ([4, 6], 1)


def test_a_huge_value_that_comes_first_does_not_keep_the_others_out():
    stats, scaler = jxr.RunningStandardization(prior_count=0), jxr.RewardNormalizer(0.5, num_envs=2)
    moments = stats.update(stats.update(stats.init(0.0), 1e30), np.array([2, 6]))
    scales = scaler.init(0.0)
    for rewards in ([1e30, 1], [1, 1]):
        scales = scaler.update(scales, rewards, done=[0, 0])
    assert (stats.mean(moments), stats.dropped(moments), scaler.dropped(scales)) == (4, 1, 1)


def test_a_batch_whose_variance_overflows_is_left_out_of_that_element():
    stats = jxr.RunningStandardization(prior_count=0)
    state = stats.update(
        stats.update(stats.init(np.zeros(2)), np.array([[2, 2], [6, 6]])), np.array([[1.8e19, 4], [-1.8e19, 4]])
    )
    assert (stats.mean(state).tolist(), stats.std(state)[0], stats.dropped(state).tolist()) == ([4, 4], 2, [2, 0])


@pytest.mark.parametrize("subject", STATISTICS.values(), ids=STATISTICS)
def test_each_element_is_as_if_its_own_spoiled_values_never_came(subject):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6, 4, 2, 3)).astype(np.float32)  # updates, devices, rows, elements
    spoiled, mask = rng.random(x.shape) < [0, 0.4, 1], rng.random(x.shape[:3]) < 0.8

    def run(first, x, mask):
        def step(state, batch):
            return subject.update(state, batch[0], mask=batch[1], axis_name="d"), None

        state = jax.lax.scan(step, subject.init(first), (x, mask))[0]
        return subject.mean(state), subject.dropped(state)

    run = jax.jit(jax.vmap(run, (None, 1, 1), axis_name="d"))
    means, dropped = run(np.ones(3), np.where(spoiled, rng.choice([np.nan, np.inf], x.shape), x), mask)
    assert dropped.tolist() == [(spoiled & mask[..., None]).sum((0, 1, 2)).tolist()] * 4
    for i in range(3):
        np.testing.assert_allclose(means[:, i], run(np.ones(3), x, mask & ~spoiled[..., i])[0][:, i], rtol=1e-5)


@pytest.mark.parametrize(("name", "mean"), [("exponential", 3), ("window", 10)])
def test_a_first_value_that_is_not_finite(name, mean):
    average = STATISTICS[name]
    state = average.init(np.nan)
    assert (average.mean(state), average.dropped(state)) == (0, 1)
    assert average.mean(average.update(state, 10.0)) == pytest.approx(mean)


def test_a_spoiled_reward_counts_as_none_and_still_ends_its_episode():
    scaler, tracker = jxr.RewardNormalizer(0.5, prior_count=0), jxr.EpisodeTracker()
    scales, totals = scaler.init(0.0), tracker.init(0.0)
    for reward, done in [(4, False), (np.nan, False), (5, False), (np.inf, True), (2, False)]:
        scales, totals = scaler.update(scales, reward, done=done), tracker.update(totals, reward, done=done)
    assert scaler.normalize(scales, 1.0) == pytest.approx(1 / np.std([4, 6, 2]))
    assert (tracker.read(totals).total, tracker.read(totals).length) == (9, 4)
    assert scaler.dropped(scales) == tracker.dropped(totals) == 2


@pytest.mark.parametrize("window", [None, 2])
def test_a_spoiled_target_is_no_visit(window):
    rate = jxr.VarianceParameter(0.5, increasing=True, window=window, shape=2)
    target, factor = np.array([1e30, 1, np.nan, 3, 2, 7, 4]), np.array([1, 1, 1, 1, np.inf, 1, 1])
    state = rate.update(rate.init(), np.ones(7, int), target=target, factor=factor)
    assert_same(rate.read(state), rate.read(rate.update(rate.init(), np.ones(4, int), target=[1, 3, 7, 4])))
    assert rate.dropped(state).tolist() == [0, 3]


def test_the_count_of_dropped_values_stops_rather_than_wraps():
    stats = jxr.RunningStandardization()
    state = stats.init(np.zeros(2))
    state = state.replace(dropped=state.dropped.add(jnp.float32([2**24, 2**33])))
    assert stats.dropped(stats.update(state, np.full(2, np.nan))).tolist() == [2**24 + 1, 2**31 - 1]


@pytest.fixture(params=[False, True], ids=["no-mesh", "set_mesh"])
def split(request):
    """Shards each leaf's first axis, of 4, over an `Explicit` mesh."""
    devices = mesh(AxisType.Explicit)
    with jax.set_mesh(devices) if request.param else contextlib.nullcontext():
        yield lambda tree: jax.device_put(tree, NamedSharding(devices, P("d")))


@pytest.mark.slow
def test_buffers_take_explicitly_sharded_data(split):
    buffer, data = jxr.TransitionBuffer(8, sampler=jxr.Prioritized()), steps([1, 2, 3, 4])

    def run(data, place):
        state = filled(buffer, data, mask=data.obs > 1)
        ids = place(buffer.newest(state, 4).ids)
        state = buffer.overwrite(buffer.update_priorities(state, ids, data.reward), ids, action=data.next_obs)
        return buffer.get(state, ids), ROLLOUT.get_all(ROLLOUT.add_at(ROLLOUT.init(0), data.obs, data.obs - 1))

    assert_same(run(split(data), split), run(data, lambda ids: ids))


def test_vmap_over_explicitly_sharded_states():
    with jax.set_mesh(mesh(AxisType.Explicit)):
        states, data = jax.device_put((jax.vmap(ITEMS.init)(np.arange(4)), np.arange(4)), P("d"))
        newest = jax.jit(jax.vmap(lambda state, x: ITEMS.newest(ITEMS.add(state, x), 1)))(states, data)
    assert newest.data.tolist() == [[0], [1], [2], [3]]


@pytest.mark.parametrize("axis", [0, 1])
def test_returns_take_explicitly_sharded_data(split, axis):
    def run(rewards, done):
        return jxr.discounted_returns(rewards, done=done, time_axis=axis), jxr.minibatches(KEY, rewards, 2)

    arguments = INPUTS["reward"], INPUTS["done"]
    assert_same(run(*split(arguments)), run(*arguments))


@pytest.mark.parametrize("name", ["standard", "exponential", "window", "variance", "reward", "tracker"])
@pytest.mark.slow
def test_transforms_take_explicitly_sharded_data(split, name):
    case, data = CASES[name], jax.tree.map(lambda leaf: leaf[:, 0], INPUTS)
    subject = type(case.subject)(**vars(case.subject) | ({"num_envs": 4} if "num_envs" in vars(case.subject) else {}))
    outputs = [case.step(subject, subject.init(*case.example), given)[1] for given in (split(data), data)]
    assert_same(*outputs)
