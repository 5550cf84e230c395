"""Whatever `save` accepts loads, and our states suit other tools."""

import collections
import dataclasses
import json

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState

import jaxreplay as jxr
from jaxreplay.checkpoint import directory, orbax_io
from tests.buffers.support import EXAMPLE, KEY, bits, filled, steps
from tests.checkpoint.every_state import build

DTYPES = """bool int2 uint2 int4 uint4 int8 uint8 int16 uint16 int32 uint32 int64 uint64 float4_e2m1fn float8_e3m4
float8_e4m3 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu bfloat16
float16 float32 float64 complex64 complex128"""
SHAPES = [(), (0,), (1,), (3,), (2, 0), (5, 9), (2, 1, 3)]
Pair = collections.namedtuple("Pair", "left right")
CONTAINERS = [list, tuple, lambda x: {"a.b/['c']": x[0], "": x[1]}, lambda x: dict(enumerate(x)), lambda x: Pair(*x)]


def random_leaves(rng, x64):
    def shape():
        return SHAPES[rng.integers(len(SHAPES))]

    def values(dtype):
        with np.errstate(invalid="ignore"):  # a type of 2 bits holds few of them
            return np.asarray(rng.integers(1, 4, shape())).astype(np.float32).astype(dtype)

    for dtype in map(jnp.dtype, DTYPES.split()):
        yield values(dtype).T
        if x64 or dtype == jax.dtypes.canonicalize_dtype(dtype):
            yield jax.device_put(values(dtype))
    yield from (jnp.full(shape(), value) for value in (1, 0.5, 2j, 7, 0.25))  # weakly typed
    yield from (jax.random.split(jax.random.key(1, impl=impl), shape()) for impl in ("threefry2x32", "rbg"))
    yield from (True, -(2**70), 0.1, "ü\ud800", None, np.arange(3).astype(">i4"))


@pytest.mark.parametrize("part_bytes", [2**24, pytest.param(100, marks=pytest.mark.slow)], ids=["whole", "in-pieces"])
def test_any_dtype_weak_type_rank_size_and_container_loads(part_bytes, x64, tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_io, "LEAST_PART_BYTES", part_bytes)
    rng = np.random.default_rng([part_bytes, x64])
    trees = list(random_leaves(rng, x64))
    while len(trees) > 1:
        trees.append(CONTAINERS[rng.integers(len(CONTAINERS))]([trees.pop(rng.integers(len(trees))) for _ in "ab"]))
    jxr.save(tmp_path, trees)
    abstract = jax.tree.map(lambda x: jax.eval_shape(lambda: x) if isinstance(x, jax.Array) else x, trees)
    loaded = jxr.load(tmp_path, abstract)
    assert bits(loaded) == bits(trees)
    weak = [[getattr(leaf, "weak_type", None) for leaf in jax.tree.leaves(tree)] for tree in (loaded, trees)]
    assert weak[0] == weak[1]


def test_narrow_types_pass_between_numpy_and_jax(tmp_path):
    host = [np.float32([-2, 1]).astype(dtype) for dtype in (jnp.int4, jnp.float4_e2m1fn, jnp.float8_e4m3)]
    for saved, like in [(host, jax.device_put(host)), (jax.device_put(host), host)]:
        jxr.save(tmp_path, saved)
        assert [np.asarray(leaf).astype(float).tolist() for leaf in jxr.load(tmp_path, like)] == [[-2, 1]] * 3


def test_a_vmapped_train_state_loads(tmp_path):
    optimizer = optax.adam(0.1)
    states = jax.vmap(lambda x: TrainState.create(apply_fn=None, params={"w": x}, tx=optimizer))(np.ones((3, 2)))
    jxr.save(tmp_path, states)
    loaded = jxr.load(tmp_path, states)
    assert bits(loaded) == bits(states)
    assert loaded.step.weak_type


@jax.tree_util.register_pytree_with_keys_class
class Twins(list):
    def tree_flatten_with_keys(self):
        return [("twin", leaf) for leaf in self], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(leaves)


def test_what_would_not_load_is_refused_before_anything_is_written(tmp_path):
    (gone := jnp.ones(2) + 1).delete()
    odd = [np.zeros(2, dtype) for dtype in (np.longdouble, "i4,f4", "V2", "m8[s]", jax.dtypes.float0)]
    for leaf, message in [*((x, "of a dtype that JAX knows") for x in odd), (gone, "donated"), (Twins("ab"), "keys")]:
        with pytest.raises((TypeError, ValueError), match=rf"\['x'\].*{message}"):
            jxr.save(tmp_path, {"x": leaf})
    assert not list(tmp_path.iterdir())


BUFFER = jxr.TransitionBuffer(8, n_step=2, sampler=jxr.Prioritized())


def test_a_donated_like_serves_as_an_abstract_one(tmp_path):
    run, like = (jax.device_put((filled(BUFFER, steps([1, 2, 3])), jnp.ones(2)), jax.devices()[1]) for _ in range(2))
    jxr.save(tmp_path, run)
    jax.tree.map(lambda leaf: leaf.delete(), like)
    loaded = jxr.load(tmp_path, like)
    assert bits(loaded) == bits(run)
    assert {device for leaf in jax.tree.leaves(loaded) for device in leaf.devices()} == {jax.devices()[1]}


def test_an_abstract_like_keeps_the_saved_alpha_and_an_eager_call_says_so(tmp_path):
    other = dataclasses.replace(BUFFER, sampler=jxr.Prioritized(alpha=1.0))
    jxr.save(tmp_path, BUFFER.init(EXAMPLE))
    with pytest.raises(ValueError, match=r"alpha: the state's masses were made with 0\.6"):
        other.size(jxr.load(tmp_path, jax.eval_shape(other.init, EXAMPLE)))


def test_a_setting_that_the_file_lacks_is_refused(tmp_path):
    jxr.save(tmp_path, state := BUFFER.init(EXAMPLE))
    manifest = directory.read_manifest(tmp_path)
    del manifest["states"][""]["settings"]["n_step"]
    (tmp_path / "jaxreplay.json").write_text(json.dumps(manifest | {"sha256": directory._seal(manifest)}))
    with pytest.raises(ValueError, match="n_step is not in the checkpoint"):
        jxr.load(tmp_path, state)


def test_orbax_and_flax_save_every_state(tmp_path):
    states = jax.jit(build)()
    del states["key"]  # flax takes no typed key
    states["item"] = jxr.ItemBuffer(3, sampler=jxr.Prioritized()).init(0)  # without the empty leaf of its data
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", states)
        checkpointer.wait_until_finished()
        assert bits(checkpointer.restore(tmp_path / "run", states)) == bits(states)
    restored = flax.serialization.from_bytes(states, flax.serialization.to_bytes(states))
    assert bits(jax.device_put(restored)) == bits(states)


@pytest.mark.parametrize(
    ("changes", "example"),
    [
        ({"capacity": 4}, EXAMPLE),
        ({"capacity": 9}, EXAMPLE),
        ({"num_envs": 2}, EXAMPLE),
        ({"n_step": 3}, EXAMPLE),
        ({"n_step": 1}, EXAMPLE),
        ({}, EXAMPLE.replace(action=0.0)),
        ({}, EXAMPLE.replace(action=np.zeros(2, int))),
    ],
)
def test_arrays_restored_into_another_state_are_refused_at_first_use(changes, example):
    other, saved = dataclasses.replace(BUFFER, **changes), flax.serialization.to_bytes(filled(BUFFER, steps([1, 2, 3])))
    state = flax.serialization.from_bytes(jax.eval_shape(other.init, example), saved)
    for use in (other.size, jax.jit(lambda state: other.sample(state, KEY, 1))):
        with pytest.raises(ValueError, match="come from a buffer with another capacity"):
            use(state)


def test_a_rollout_restored_into_another_is_refused():
    saved, other = flax.serialization.to_bytes(jxr.RolloutBuffer(3).init(0)), jxr.RolloutBuffer(2)
    with pytest.raises(ValueError, match=r"columns: expected int32\[3\], got int32\[4\]"):
        other.get_all(flax.serialization.from_bytes(other.init(0), saved))
