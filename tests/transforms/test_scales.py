"""The scale between percentiles."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from tests.transforms.helpers import mesh


def test_the_percentile_scale_has_an_effect_and_a_floor():
    scale = jxr.PercentileScale(rate=0.5)
    assert [scale.read(scale.update(scale.init(), np.arange(101) / n)) for n in (1, 100)] == pytest.approx([45, 1])
    scale = jxr.PercentileScale()
    curve = jax.lax.scan(lambda s, _: (s := scale.update(s, np.arange(1001)), scale.read(s)), scale.init(), length=100)
    np.testing.assert_allclose(np.asarray(curve[1])[[0, 1, 99]], [9, 17.91, 570.5709], rtol=1e-5)


@jax.jit
def update_on_devices(scale, state, x, mask):
    def update(scale, state, x, mask):
        return scale.update(state, x, mask=mask, axis_name="d")

    return jax.shard_map(update, mesh=mesh(), in_specs=(P(), P(), P("d"), P("d")), out_specs=P())(scale, state, x, mask)


@pytest.mark.parametrize(("low", "high"), [(10, 75), (0, 100)])
def test_the_percentile_scale_matches_numpy_over_devices_masks_and_nan(low, high):
    rng, scale = np.random.default_rng(0), jxr.PercentileScale(low, high, rate=0.3, floor=1e-3)
    state, expected, dropped = scale.init(), np.zeros(2), 0
    for chance in [1, 0.5, 0, *[0.1] * 8, 0.8]:
        x = np.where(rng.random((4, 3)) < 0.2, rng.choice([np.nan, -np.inf]), rng.normal(size=(4, 3)))
        mask = rng.random((4, 3)) < chance
        state, kept = jax.device_get(update_on_devices(scale, state, x, mask)), x[mask & np.isfinite(x)]
        expected += 0.3 * (np.percentile(kept, [low, high]) - expected) if kept.size else 0
        dropped += mask.sum() - kept.size
        assert (scale.read(state), scale.dropped(state)) == pytest.approx(
            (expected[1] - expected[0], dropped), rel=1e-5
        )


@pytest.mark.parametrize("settings", [{"low": -1}, {"high": 5}, {"high": 101}, {"rate": 0}, {"floor": 0}])
def test_wrong_settings_of_the_percentile_scale(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))}: expected a number"):
        jxr.PercentileScale(**settings)
