"""Box and Discrete."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from tests.transforms.helpers import assert_close, assert_lowers_for_accelerators, mesh

INF, LARGEST = np.inf, np.finfo(np.float32).max
SPACES = {
    "float": jxr.Box([2, 2, -INF, -INF, 0.1, -LARGEST], [4, INF, 2, INF, 0.1, LARGEST]),
    "bfloat16": jxr.Box(-1, [1, INF], dtype=jnp.bfloat16),
    "uint8": jxr.Box([0, 253], 255, dtype=np.uint8),
    "int8": jxr.Box(-2, 1, dtype=np.int8),
    "int32": jxr.Box([-INF, 0, 2**31 - 2], INF, dtype=np.int32),
    "discrete": jxr.Discrete(3),
}
every_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES.keys())


@jax.jit
def _draw(space, key):
    return jax.vmap(space.sample)(jax.random.split(key, 4096))


def draw(space):
    return np.asarray(_draw(space, jax.random.key(0)))


@every_space
def test_samples_are_finite_items_of_the_space(space):
    samples = draw(space)
    assert (samples.shape[1:], samples.dtype) == (space.shape, space.dtype)
    assert np.isfinite(samples.astype(float)).all()
    assert jax.jit(jax.vmap(space.contains))(samples).all()


@pytest.mark.parametrize("space", [SPACES["uint8"], SPACES["discrete"]])
def test_zeros_serve_as_a_buffers_example(space):
    buffer, item = jxr.ItemBuffer(2), draw(space)[0]
    stored = jax.jit(lambda: buffer.newest(buffer.add(buffer.init(space.zeros()), item), 1).data)()
    assert (stored.dtype, stored.tolist()) == (space.dtype, [item.tolist()])


@every_space
def test_spaces_pickle_and_lower_for_accelerators(space):
    assert {pickle.loads(pickle.dumps(space))} == {space} == {dataclasses.replace(space)}
    assert_lowers_for_accelerators(lambda key: space.contains(space.sample(key)), np.zeros(2, np.uint32))


def test_float_samples_are_uniform_exponential_or_normal():
    samples = draw(SPACES["float"]) / np.array([1, 1, 1, 1, 1, LARGEST], float)
    assert_close(samples.mean(0), np.array([3, 3, 1, 0, 0.1, 0]), atol=0.06)
    assert_close(samples.std(0), np.array([3**-0.5, 1, 1, 1, 0, 3**-0.5]), atol=0.08)


def test_integer_samples_reach_both_bounds():
    assert [set(column) for column in draw(SPACES["uint8"]).T] == [set(range(256)), {253, 254, 255}]
    assert set(draw(SPACES["int8"])) == {-2, -1, 0, 1}
    assert set(draw(SPACES["discrete"])) == {0, 1, 2}
    full, positive, top = draw(SPACES["int32"]).T
    assert_close((np.mean(full < 0), np.mean(positive < 2**30)), (0.5, 0.5), atol=0.03)
    assert set(top) == {2**31 - 2, 2**31 - 1}


def test_wide_dtypes_follow_x64(x64):
    for dtype in (np.float64, np.int64):
        box = jxr.Box(-5, 5, dtype=dtype)
        item = jax.eval_shape(box.sample, jax.random.PRNGKey(0))
        assert item.dtype == box.dtype == box.zeros().dtype
        assert item.dtype.itemsize == (8 if x64 else 4)


def test_bounds_may_be_traced_and_differ_between_devices():
    def sample(high):
        return jxr.Box(high - 1, high).sample(jax.random.key(0))

    samples = jax.jit(jax.shard_map(sample, mesh=mesh(), in_specs=P("d"), out_specs=P("d")))(np.arange(4.0))
    assert np.ceil(np.asarray(samples)).tolist() == [0, 1, 2, 3]


def test_contains_includes_the_bounds_and_nothing_else():
    box = jxr.Box(-0.1, 0.1)
    assert [bool(box.contains(x)) for x in (-0.1, 0.1, 0, 0.11, np.nan)] == [True, True, True, False, False]
    assert [bool(jxr.Discrete(3).contains(x)) for x in (0, 2, 3, -1, 2**32)] == [
        True,
        True,
        False,
        False,
        False,
    ]


def test_contains_does_not_wrap_integers_into_the_space():
    pixels, signed = jxr.Box(0, 255, dtype=np.uint8), jxr.Box(-128, 127, dtype=np.int8)
    assert jax.vmap(pixels.contains)(np.int32([255, 256, -1])).tolist() == [True, False, False]
    assert not signed.contains(np.uint8(200))


def test_contains_raises_for_what_is_no_item():
    with pytest.raises(ValueError, match=r"x: expected shape \(2,\), got shape \(1,\)"):
        jxr.Box(0, 1, (2,)).contains([0.5])
    with pytest.raises(TypeError, match="x: expected dtype int32"):
        jxr.Discrete(2).contains(0.5)


def test_boxes_compare_and_hash_by_value():
    same = {jxr.Box(0, 1, (2,)), jxr.Box([-0.0, 0.0], 1.0), jxr.Box(jnp.zeros(2), np.ones(2), [2], "float32")}
    others = [jxr.Box(0, 2, (2,)), jxr.Box(0, 1, (1, 2)), jxr.Box(0, 1, (2,), np.int32), jxr.Discrete(2)]
    assert len(same) == 1
    assert all(box != other for box in same for other in others)


def test_a_box_cannot_be_changed_through_its_bounds():
    high = np.ones(2, np.float32)
    box = jxr.Box(0, high)
    high[0] = 5
    assert box.high.tolist() == [1, 1]
    with pytest.raises(ValueError, match="read-only"):
        box.high[0] = 5
