"""`RolloutBuffer` and `minibatches`. `test_against_model.py` compares the buffer with a dict of cells."""

import pickle

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import KEY, assert_same

BUFFER = jxr.RolloutBuffer(4, num_envs=3)


@pytest.mark.parametrize("x64", [True], indirect=True)
def test_eager_scan_and_vmap_agree(x64):
    data = {"obs": np.arange(24.0).reshape(4, 3, 2), "action": np.arange(12).reshape(4, 3)}
    empty = pickle.loads(pickle.dumps(BUFFER)).init({"obs": np.zeros(2), "action": 0})
    eager = BUFFER.add_at(empty, jax.tree.map(lambda leaf: leaf[::-1], data), np.arange(4)[::-1])
    assert "size=12" in repr(eager)

    def fill(state):
        return jax.lax.scan(lambda state, step: (BUFFER.add(state, step), None), BUFFER.clear(state), data)[0]

    mapped = jax.jit(jax.vmap(fill))(jax.tree.map(lambda *leaves: np.stack(leaves), eager, empty))
    assert_same(jax.tree.map(lambda leaf: leaf[1], jax.device_get(mapped)), eager)
    assert "callback" not in jax.export.export(jax.jit(fill), platforms=("cuda", "tpu"))(empty).mlir_module()
    assert_same(jax.jit(fill, donate_argnums=0)(empty), eager)


def test_one_environment_has_no_axis():
    buffer = jxr.RolloutBuffer(3)
    state = buffer.add(buffer.add_at(buffer.init(0), 5, 1), 6)
    assert buffer.get_all(state).data.tolist() == [0, 5, 6]
    with pytest.raises(ValueError, match="step 3, env 0"):
        buffer.add(state, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 2, 1), "step 2, env 1 is written already"),
        ((1, -1, 1), "step -1, env 1"),
        ((1, 2**32 + 1, 0), "outside the 4 steps"),
        ((1, 0, 3), "step 0, env 3"),
        ((np.ones(2, int), [0, 0], [1, 1]), "step 0, env 1"),
        ((1, 0.0, 0), "step: expected an int"),
        ((np.ones(2, int), [0, 1], [0]), "env: expected an int or the shape of step"),
        ((1, 0), r"data: expected shape \(3,\)"),
    ],
)
def test_a_concrete_call_never_overwrites(arguments, message):
    state = BUFFER.add_at(BUFFER.init(0), 9, 2, 1)
    with pytest.raises((ValueError, TypeError), match=message):
        BUFFER.add_at(state, *arguments)


def test_minibatches_shuffle_all_leaves_alike():
    cells = np.arange(24).reshape(6, 4)
    flat = jax.device_get(jxr.minibatches(KEY, {"a": cells, "b": np.stack([cells, -cells], -1)}, 3))
    assert flat["a"].shape == (3, 8)
    assert sorted(flat["a"].ravel()) == list(range(24)) != flat["a"].ravel().tolist()
    assert (flat["b"][..., 1] == -flat["a"]).all()


def test_minibatches_keep_time():
    cells = np.arange(48).reshape(6, 8)
    steps, h0 = jax.device_get(jxr.minibatches(KEY, (cells, cells[0][None]), 2, keep_time=True))
    assert (steps.shape, h0.shape) == ((2, 6, 4), (2, 1, 4))
    assert (steps == h0 + 8 * np.arange(6)[:, None]).all()
    assert sorted(h0.ravel()) == list(range(8)) != h0.ravel().tolist()


@pytest.mark.parametrize(
    ("data", "count", "keep_time", "message"),
    [
        (np.zeros((3, 4)), 5, False, "12 steps do not divide into 5"),
        (np.zeros((3, 4)), 3, True, "4 environments do not divide into 3"),
        ([np.zeros((3, 4)), np.zeros((1, 4))], 2, False, r"data\[1\]: expected leading axes \(3, 4\)"),
        ([np.zeros((3, 4)), np.zeros((4, 8))], 2, True, r"data\[1\]: expected leading axes"),
        (np.zeros(4), 2, False, r"expected leading axes \[T, E\]"),
    ],
)
def test_minibatches_refuse_remainders_and_mismatches(data, count, keep_time, message):
    with pytest.raises(ValueError, match=message):
        jxr.minibatches(KEY, data, count, keep_time=keep_time)
