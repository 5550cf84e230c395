"""Running statistics and observation normalizers: batches, masks, devices and precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from tests.transforms.helpers import assert_close, mesh

rng = np.random.default_rng(0)
BATCH = {"position": rng.normal(3, 2, (4, 3, 2)), "pixel": rng.integers(256, size=(4, 3), dtype=np.uint8)}
MASK = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 1], [0, 1, 0]], bool)
SPOILED = {**BATCH, "position": np.where(MASK[..., None], BATCH["position"], [np.nan, np.inf])}
EXACT = jxr.RunningStandardization(prior_count=0)
SUBJECTS = {
    "exact": EXACT,
    "exponential": jxr.RunningExpWeightedAverage(0.25),
    "short window": jxr.RunningAveragedWindow(4),
    "long window": jxr.RunningAveragedWindow(16),
}
SPACE = {"position": jxr.Box(0, [1, np.inf]), "pixel": jxr.Box(0, 255, dtype=np.uint8)}
# The normalizers share RunningStandardization's update, and both windows one way of pooling.
POOLED = ["exact", "exponential", "short window"]


@pytest.fixture(params=SUBJECTS.values(), ids=SUBJECTS.keys())
def subject(request):
    return request.param


def rows(index):
    return jax.tree.map(lambda leaf: leaf[index], BATCH)


def read(subject, state):
    return subject.mean(state), subject.std(state) if hasattr(subject, "std") else None


def one_by_one(subject, mask):
    state = subject.init(rows((0, 0)))
    for index in zip(*np.nonzero(mask), strict=True):
        state = subject.update(state, rows(index))
    return read(subject, state)


def test_a_batch_equals_its_unmasked_rows_in_order_whatever_the_others_hold(subject):
    state = subject.update(subject.init(rows((0, 0))), SPOILED, mask=MASK)
    assert_close(read(subject, state), one_by_one(subject, MASK))


def test_an_all_false_mask_or_an_empty_batch_changes_nothing(subject):
    fresh = subject.init(rows((0, 0)))
    for state in (fresh, subject.update(fresh, SPOILED, mask=MASK)):
        assert_close(subject.update(state, SPOILED, mask=np.zeros((4, 3))), state, 0, 0)
        assert_close(subject.update(state, rows((0, slice(0)))), state, 0, 0)


@pytest.mark.parametrize("subject", [SUBJECTS[name] for name in POOLED], ids=POOLED)
@pytest.mark.parametrize(("axis_type", "mask"), [(AxisType.Auto, MASK), (AxisType.Explicit, None)])
def test_four_devices_pool_to_what_one_gets(subject, axis_type, mask):
    def update(x, mask):
        return subject.update(subject.init(rows((0, 0))), x, mask=mask, axis_name="d")

    devices, data = mesh(axis_type), (BATCH if mask is None else SPOILED, mask)
    # With out_specs=P(), shard_map itself checks that all devices end with the same state.
    pooled = jax.jit(jax.shard_map(update, mesh=devices, in_specs=P("d"), out_specs=P()))
    state = jax.device_get(pooled(*jax.device_put(data, NamedSharding(devices, P("d")))))
    assert_close(read(subject, state), one_by_one(subject, np.ones_like(MASK) if mask is None else mask))


def test_a_vmap_axis_pools_too():
    subject = SUBJECTS["short window"]

    def update(x, mask):
        return subject.update(subject.init(rows((0, 0))), x, mask=mask, axis_name="v")

    state = jax.jit(jax.vmap(update, axis_name="v", out_axes=None))(SPOILED, MASK)
    assert_close(read(subject, state), one_by_one(subject, MASK))


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        ({"position": BATCH["position"]}, None, r"x\['pixel'\] is missing"),
        ({**BATCH, "position": np.ones((4, 3, 1))}, None, r"x\['position'\]: expected shape \(4, 3, 2\)"),
        ({**BATCH, "position": np.ones((4, 2))}, None, r"x\['position'\]: expected shape \(4, 3, 2\)"),
        (BATCH, MASK[:, 0], r"mask: expected shape \(4, 3\)"),
        (BATCH, MASK * 2, "mask: expected only 0 or 1"),
    ],
)
def test_wrong_data_raises(x, mask, message):
    for subject in (SUBJECTS[name] for name in POOLED):
        with pytest.raises(ValueError, match=message):
            subject.update(subject.init(rows((0, 0))), x, mask=mask)


def test_min_rate_does_not_move_the_mean_without_data():
    stats = jxr.RunningStandardization(min_rate=0.5, prior_count=1)
    state = stats.update(stats.init(rows((0, 0))), {"position": np.full(2, 4.0), "pixel": np.uint8(4)})
    means = stats.mean(stats.update(state, BATCH, mask=np.zeros((4, 3))))
    assert (means["position"].tolist(), means["pixel"].tolist()) == ([2, 2], 2)


def test_exact_moments_start_at_mean_0_and_std_1():
    state = EXACT.init(jax.ShapeDtypeStruct((), jnp.bfloat16))
    assert (EXACT.mean(state), EXACT.std(state), EXACT.std(state).dtype) == (0, 1, jnp.float32)


def feed(subject, state, batches):
    return jax.lax.scan(lambda state, x: (subject.update(state, x), None), state, batches)[0]


@pytest.mark.parametrize("shape", [(2**17,), (2**9, 2**8), (1, 2**17)])
def test_float32_moments_are_right_near_1e4(shape):
    # The drift is in steps that are far too small for a lone float32 mean to follow.
    x = (1e4 + np.random.default_rng(1).normal(size=2**17) + np.linspace(0, 1, 2**17)).astype(np.float32)
    state = feed(EXACT, EXACT.init(0.0), x.reshape(shape))
    assert_close(EXACT.mean(state), x.mean(dtype=float), rtol=1e-7)
    assert_close(EXACT.std(state), x.std(dtype=float))


def test_a_slow_exponential_average_keeps_moving_near_1e4():
    average = jxr.RunningExpWeightedAverage(1e-4)
    state = feed(average, average.init(1e4), np.full(10_000, 1e4 + 1))
    assert_close(average.mean(state), 1e4 + 1 - (1 - 1e-4) ** 10_000, rtol=1e-7)


def test_an_exponential_average_of_rate_1_is_the_last_unmasked_row():
    average = jxr.RunningExpWeightedAverage(1)
    assert average.mean(average.update(average.init(5.0), np.array([1, 2, 3]), mask=[1, 1, 0])) == 2


def test_a_window_forgets_a_huge_value_completely():
    average = jxr.RunningAveragedWindow(2)
    assert average.mean(feed(average, average.init(1e30), np.array([np.inf, 1.0, 2.0]))) == 1.5


def test_moments_are_right_after_2_to_the_32_samples():
    stats = jxr.RunningStandardization(prior_count=2**31)

    def add(_, state):
        # Each member of the vmap axis counts, but XLA sums the shared rows only once.
        update = jax.vmap(
            lambda: stats.update(state, np.tile([1.0, 3.0], 32), axis_name="v"),
            out_axes=None,
            axis_name="v",
            axis_size=2**15,
        )
        return update()

    state = jax.lax.fori_loop(0, 2**10, add, stats.init(0.0))
    assert_close((stats.mean(state), stats.std(state) ** 2), (1, 2))


@pytest.mark.parametrize("count", [2**24, 2**32])
def test_single_samples_still_count_at_a_large_count(count):
    stats = jxr.RunningStandardization(prior_count=count)
    once = stats.update(stats.init(0.0), 1.0)
    assert sum(map(float, jax.tree.leaves(once.moments.count))) == count + 1
    state = feed(stats, once, np.ones(2**17 - 1))
    assert_close(stats.mean(state), 2**17 / (count + 2**17), rtol=1e-6, atol=0)


def test_a_constant_feature_normalizes_to_0():
    normalizer, x = jxr.StandardNormalizer(prior_count=0), np.array([[7.0, 1.0], [7.0, 3.0]])
    state = normalizer.update(normalizer.init(x[0]), x)
    assert_close((EXACT.mean(state), EXACT.std(state)), (np.array([7, 2]), np.array([0, 1])))
    assert_close(normalizer.normalize(state, x), np.array([[0, -1], [0, 1]]))
    assert normalizer.normalize(state, np.array([8.0, 2.0])).tolist() == [10, 0]


@pytest.mark.parametrize("batch_size", [41, 1000])
def test_constants_that_do_not_sum_exactly_normalize_to_0_too(batch_size):
    normalizer, x = jxr.StandardNormalizer(prior_count=0), np.float32([0.1, 1 / 3, 10000.1, -7e9])
    state = feed(normalizer, normalizer.init(x), np.tile(x, (3, batch_size, 1)))
    assert normalizer.normalize(state, x).tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("normalizer", [jxr.StandardNormalizer(), jxr.MinMaxNormalizer(SPACE)])
def test_denormalize_inverts_normalize(normalizer):
    state = normalizer.update(normalizer.init(rows((0, 0))), BATCH)
    assert_close(normalizer.denormalize(state, normalizer.normalize(state, BATCH)), BATCH, atol=1e-4)


def test_minmax_clips_only_what_it_standardizes_and_has_finite_gradients():
    space = jxr.Box([0, 3, 0, -1e20], [2, 3, np.inf, 1e20])
    normalizer = jxr.MinMaxNormalizer(space, clip=2.0)
    state, x = normalizer.init(space.zeros()), np.array([9.0, 9.0, 9.0, -1.0])
    assert normalizer.normalize(state, x).tolist() == [8, 0, 2, -1]
    assert normalizer.denormalize(state, np.ones(4)).tolist() == [2, 3, 1, 1]
    assert jax.grad(lambda x: normalizer.normalize(state, x).sum())(x).tolist() == [1, 0, 0, 1]


def test_settings_that_do_not_fit_the_state_raise():
    normalizer = jxr.MinMaxNormalizer(jxr.Box(0, 1, (1,)))
    with pytest.raises(ValueError, match=r"example .*space.*: expected shape \(1,\), got shape \(3,\)"):
        normalizer.init(np.zeros(3))
    with pytest.raises(ValueError, match=r"state .*space.*: expected shape \(1,\)"):
        normalizer.normalize(EXACT.init(np.zeros(3)), np.zeros(3))
    with pytest.raises(ValueError, match="window: the state was made with 2, got 3"):
        jxr.RunningAveragedWindow(3).mean(jxr.RunningAveragedWindow(2).init(0.0))


def test_states_stacked_by_vmap_each_use_their_own_count():
    x, mask = np.array([[0.0, 0.0], [2.0, 4.0], [9.0, 9.0]]), np.array([[1, 1, 0], [1, 1, 1]])
    states = jax.jit(jax.vmap(lambda mask: EXACT.update(EXACT.init(x[0]), x, mask=mask)))(mask)
    assert_close(EXACT.std(states), np.stack([x[:2].std(0), x.std(0)]))


def test_a_state_prints_no_contents():
    text = repr(jxr.RunningAveragedWindow(3).init({"x": np.full(2, 0.625)}))
    assert "rows['x']: float32[2, 3]" in text
    assert "625" not in text


@pytest.mark.parametrize("scale", [0.1, 0.01, 0.001])
def test_the_default_prior_shrinks_small_data_as_the_docstring_says(scale):
    row = next(line for line in jxr.StandardNormalizer.__doc__.splitlines() if f"| {scale} " in line)
    x = np.tile(np.float32([scale, -scale]), 500)  # of mean 0 and standard deviation `scale`

    def deviation(normalizer, batches):
        state = normalizer.init(0.0)
        for _ in range(batches):
            state = normalizer.update(state, x)
        return np.std(np.asarray(normalizer.normalize(state, x)))

    stated = [float(cell) for cell in row.split("|")[2:4]]
    assert [deviation(jxr.StandardNormalizer(), batches) for batches in (1, 10)] == pytest.approx(stated, abs=0.006)
    assert deviation(jxr.StandardNormalizer(prior_count=0.0), 1) == pytest.approx(1, abs=1e-4)
