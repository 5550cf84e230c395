"""Two-hot targets, and the scale between percentiles."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from tests.transforms.helpers import assert_lowers_for_accelerators, mesh


def test_two_hot_on_a_bin_and_out_of_range():
    found = jxr.TwoHot([-2, 0, 2, 4]).encode([0.5, 2, 4, 9, -np.inf]).tolist()
    assert found == [[0, 0.75, 0.25, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 1], [1, 0, 0, 0]]
    assert jxr.TwoHot([0, 4]).encode(1).tolist() == [0.75, 0.25]


def test_two_hot_is_the_interpolation_between_uneven_bins(x64):
    rng = np.random.default_rng(0)
    bins, x = np.cumsum(rng.exponential(size=9)) - 5, rng.normal(0, 4, (5, 20))
    two_hot = jxr.TwoHot(bins)
    expected = np.stack([np.interp(x, bins, one_hot) for one_hot in np.eye(9)], -1)
    np.testing.assert_allclose(jax.jit(jxr.TwoHot.encode)(two_hot, x), expected, atol=1e-5)
    np.testing.assert_allclose(two_hot.decode(expected), x.clip(bins[0], bins[-1]), atol=1e-5)
    assert_lowers_for_accelerators(lambda bins, x: jxr.TwoHot(bins).decode(jxr.TwoHot(bins).encode(x)), bins, x)


def test_equal_probabilities_over_dreamers_bins_decode_to_exactly_zero():
    two_hot = jxr.TwoHot(jxr.symexp(np.arange(-127, 128) * 20 / 127))
    assert two_hot.decode(jax.nn.softmax(jnp.zeros((3, 255)))).tolist() == [0] * 3
    x = np.float32([-3e8, -1e-3, 0.3, 1e5])
    np.testing.assert_allclose(two_hot.decode(two_hot.encode(x)), x, rtol=1e-4)


def test_two_hot_is_a_value_that_checks_its_bins():
    bins = np.float32([0, 1, 2])
    two_hot, bins[0] = jxr.TwoHot(bins), -1
    assert len({two_hot, jxr.TwoHot([0, 1, 2]), pickle.loads(pickle.dumps(two_hot)), jxr.TwoHot(bins)}) == 2
    for wrong in ([1], [[0, 1]], [1, 0], [0, 0], [0, np.inf], [0, np.nan], [1, 1 + 1e-9]):
        with pytest.raises(ValueError, match="bins: expected"):
            jxr.TwoHot(wrong)
    with pytest.raises(ValueError, match="a last axis of 3 bins"):
        two_hot.decode(np.ones((3, 1)))


def test_the_percentile_scale_has_an_effect_and_a_floor():
    scale = jxr.PercentileScale(rate=0.5)
    assert [scale.read(scale.update(scale.init(), np.arange(101) / n)) for n in (1, 100)] == pytest.approx([45, 1])
    scale = jxr.PercentileScale()
    curve = jax.lax.scan(lambda s, _: (s := scale.update(s, np.arange(1001)), scale.read(s)), scale.init(), length=100)
    np.testing.assert_allclose(np.asarray(curve[1])[[0, 1, 99]], [9, 17.91, 570.5709], rtol=1e-5)


@pytest.mark.parametrize(("low", "high"), [(10, 75), (0, 100)])
def test_the_percentile_scale_matches_numpy_over_devices_masks_and_nan(low, high):
    def update(state, x, mask):
        return scale.update(state, x, mask=mask, axis_name="d")

    rng, scale = np.random.default_rng(0), jxr.PercentileScale(low, high, rate=0.3, floor=1e-3)
    update = jax.jit(jax.shard_map(update, mesh=mesh(), in_specs=(P(), P("d"), P("d")), out_specs=P()))
    state, expected, dropped = scale.init(), np.zeros(2), 0
    for chance in [1, 0.5, 0, *[0.1] * 8, 0.8]:
        x = np.where(rng.random((4, 3)) < 0.2, rng.choice([np.nan, -np.inf]), rng.normal(size=(4, 3)))
        mask = rng.random((4, 3)) < chance
        state, kept = update(state, x, mask), x[mask & np.isfinite(x)]
        expected += 0.3 * (np.percentile(kept, [low, high]) - expected) if kept.size else 0
        dropped += mask.sum() - kept.size
        assert (scale.read(state), scale.dropped(state)) == pytest.approx(
            (expected[1] - expected[0], dropped), rel=1e-5
        )


@pytest.mark.parametrize("settings", [{"low": -1}, {"high": 5}, {"high": 101}, {"rate": 0}, {"floor": 0}])
def test_wrong_settings_of_the_percentile_scale(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))}: expected a number"):
        jxr.PercentileScale(**settings)
