"""Two-hot codes, their projection, and HL-Gauss."""

import dataclasses
import itertools
import pickle

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import integrate, stats

import jaxreplay as jxr
from tests.transforms.helpers import assert_close, assert_lowers_for_accelerators, mesh

UNEVEN = np.float32([-4, -3.5, -1, 0, 0.125, 2, 5])
TWO_HOT, HL_GAUSS = jxr.TwoHot(UNEVEN), jxr.HLGauss(UNEVEN, 0.75)


def codes(x):
    return np.stack([np.interp(x, UNEVEN, one_hot) for one_hot in np.eye(len(UNEVEN))], -1)


def projected(values, masses):
    return (codes(values) * masses[..., None]).sum(-2)


def histogram(x, sigma):
    """Integrates the density over each bin, relative to its peak between the edges so that it cannot underflow."""
    edges, x, sigma = np.float64(UNEVEN), float(x), float(sigma)
    peak = np.clip(x, edges[0], edges[-1])
    gap = (peak - x) / sigma
    reach = 800 / max(abs(gap), 20)  # the density is 0 beyond it
    bins = itertools.pairwise(np.clip((edges - peak) / sigma, -reach, reach))
    masses = [integrate.quad(lambda t: np.exp(-t * (gap + t / 2)), *ends, epsabs=0, epsrel=1e-13)[0] for ends in bins]
    return np.array(masses) / sum(masses)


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
    assert two_hot.decode(np.full((3, 255), 1 / 255)).tolist() == [0] * 3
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


def test_the_worked_examples():
    assert_close(jxr.TwoHot([0, 1, 2]).project([0.5, 1, 1.5], [0.2, 0.3, 0.5]), np.array([0.1, 0.65, 0.25]))
    hl_gauss = jxr.HLGauss([-0.5, 0.5, 1.5, 2.5], 0.75)
    assert_close(hl_gauss.encode(1.25), np.array([0.158, 0.501, 0.341]), atol=5e-4)
    assert_close(hl_gauss.decode([0.158, 0.501, 0.341]), 0.501 + 2 * 0.341)


def test_project_is_the_weighted_sum_of_the_codes(x64):
    rng = np.random.default_rng(0)
    values, masses = rng.normal(0, 4, (2, 3, 7)), rng.random((2, 3, 7), np.float32)
    values[0, 0], values[0, 1, :4], values[0, 2] = UNEVEN, [np.inf, -np.inf, 3e38, -9], 0.1
    expected = projected(values, masses)
    # NaN spoils the bins that it does in `encode`, unless it has no mass.
    values[1, 0, :2], masses[1, 0, :2], values[1, 1, 0] = [np.nan, np.inf], 0, np.nan
    expected[1, 0] = projected(values[1, 0, 2:], masses[1, 0, 2:])
    expected[1, 1] = projected(values[1, 1, 1:], masses[1, 1, 1:]) + np.asarray(TWO_HOT.encode(np.nan))
    found = TWO_HOT.project(values, masses)
    assert (found.dtype, np.isnan(found).sum()) == (np.float64 if x64 else np.float32, 2)
    np.testing.assert_allclose(found, expected, atol=1e-12 if x64 else 1e-6)


def test_the_gradients_of_project():
    values, masses = np.array([-3.75, 1, 3, 9, -np.inf, np.nan]), np.array([0.25, 0, 0.5, 0.125, 0.125, 0])
    weights = np.float32([3, -1, 4, 1, -5, 9, 2])
    by_value, by_mass = jax.jit(jax.grad(lambda *x: TWO_HOT.project(*x) @ weights, (0, 1)))(values, masses)
    assert_close(by_value, masses * [-4 / 0.5, 0, -7 / 3, 0, 0, 0])
    assert_close(np.asarray(by_mass)[:-1], codes(values[:-1]) @ weights)
    assert np.isfinite(by_mass).all()


def test_project_holds_no_array_of_atoms_by_bins():
    batch = jax.ShapeDtypeStruct((32_768, 101), np.float32)
    compiled = jax.jit(jxr.TwoHot(np.arange(101)).project).lower(batch, batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 150e6


def test_hl_gauss_is_accurate_at_any_distance_and_width(x64):
    far = [sign * 10.0**power for sign in (-1, 1) for power in (1, 1.5, 2, 4, 8, 18, 30, 38.5)]
    x = np.array([*UNEVEN, -4.5, -2.25, 0.3, 4.9, 7, *far], np.float64 if x64 else np.float32)
    for sigma in np.float32([1e-12, 0.01, 0.75, 3, 10, 100, 1e4, 1e9, 1e25]).tolist():
        found, expected = jxr.HLGauss(UNEVEN, sigma).encode(x), np.stack([histogram(point, sigma) for point in x])
        assert_close(found, expected, rtol=1e-12 if x64 else 2e-5, atol=1e-25)
    x[:3] = -np.inf, np.inf, np.nan
    np.testing.assert_array_equal(np.asarray(HL_GAUSS.encode(x))[:3], [*np.eye(6)[[0, -1]], [np.nan] * 6])


def test_the_gradients_of_hl_gauss():
    def mean(x, sigma):
        hl_gauss = jxr.HLGauss(UNEVEN, sigma)
        return hl_gauss.decode(hl_gauss.encode(x))

    def expected(x, sigma):
        edges = (np.float64(UNEVEN) - x) / sigma
        return np.diff(stats.truncnorm.cdf(edges, edges[0], edges[-1])) @ (UNEVEN[:-1] + UNEVEN[1:]) / 2

    usual = list(itertools.product([-30, -4, -2.25, 0, 0.3, 5, 7], [0.75, 4]))
    extreme = itertools.product([-3e38, -1e19, 0, 1e4, np.inf], [1e-12, 0.75, 1e25])
    found = np.stack(jax.jit(jax.vmap(jax.grad(mean, (0, 1))))(*np.float32([*usual, *extreme]).T), -1)
    assert np.isfinite(found).all()
    for point, gradient in zip(usual, found, strict=False):
        slopes = [(expected(*point + step) - expected(*point - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
        assert_close(gradient, np.array(slopes), rtol=1e-3, atol=1e-5)


def test_each_device_keeps_its_rows_on_an_explicit_mesh():
    def run(x, masses):
        return TWO_HOT.decode(TWO_HOT.project(x, masses)), HL_GAUSS.encode(x)

    x, masses = np.linspace(-6, 6, 8, dtype=np.float32).reshape(4, 2), np.full((4, 2), 0.5, np.float32)
    with jax.set_mesh(devices := mesh(AxisType.Explicit)):
        means, histograms = jax.jit(run)(jax.device_put(x, NamedSharding(devices, P("d"))), masses)
    assert means.sharding.spec[0] == histograms.sharding.spec[0] == "d"
    assert_close(means, x.clip(-4, 5).mean(-1))
    assert_close(histograms, np.array([[histogram(point, 0.75) for point in row] for row in x]))


def test_hl_gauss_is_a_value_that_checks_its_settings():
    others = dataclasses.replace(HL_GAUSS, sigma=2**40), jxr.HLGauss(UNEVEN + 1, 0.75)
    assert len({HL_GAUSS, jxr.HLGauss(UNEVEN.tolist(), 0.75), *others}) == 3
    assert HL_GAUSS not in (*others, TWO_HOT)
    with pytest.raises(ValueError, match="edges: expected finite numbers that increase"):
        jxr.HLGauss([0, 0], 1)
    for wrong in (0, -1, np.inf, np.nan, np.ones(6)):
        with pytest.raises(ValueError, match="sigma: expected"):
            jxr.HLGauss(UNEVEN, wrong)


def test_both_are_saved_by_save(tmp_path):
    jxr.save(tmp_path, [TWO_HOT, HL_GAUSS])
    assert jxr.load(tmp_path, [jxr.TwoHot(UNEVEN + 1), jxr.HLGauss(UNEVEN + 1, 2.0)]) == [TWO_HOT, HL_GAUSS]


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match="probabilities: expected a last axis of 6 bins"):
        HL_GAUSS.decode(UNEVEN)
    with pytest.raises(ValueError, match=r"probabilities: expected the shape of values, \(7,\), got shape \(2, 7\)"):
        TWO_HOT.project(UNEVEN, np.ones((2, 7)))
    with pytest.raises(ValueError, match="values: expected a last axis of atoms"):
        TWO_HOT.project(1.0, 1.0)
