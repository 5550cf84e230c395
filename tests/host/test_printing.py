"""A `repr` never raises, whatever stands in for a state's arrays."""

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import EXAMPLE

BUFFERS = jxr.TransitionBuffer(8, compact=True, sampler=jxr.Prioritized()), jxr.Queue(4), jxr.RolloutBuffer(2)
SHAPES = [jax.eval_shape(buffer.init, EXAMPLE) for buffer in BUFFERS]
SHAPES.append(jax.eval_shape(jxr.StandardNormalizer().init, np.zeros(3)))
STATES = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), SHAPES)
STAND_INS = {
    "none": lambda leaf: None,
    "some none": lambda leaf: None if leaf.dtype == np.int32 else leaf,
    "objects": lambda leaf: object(),
    "shapes": np.shape,
    "types": lambda leaf: jax.numpy.float32,
    "sums": np.sum,
}


@pytest.mark.parametrize("name", STAND_INS)
def test_a_state_of_placeholders_prints_its_class(name):
    for state in STATES:
        assert repr(jax.tree.map(STAND_INS[name], state)).startswith(type(state).__name__ + "(")


def test_an_nnx_module_that_holds_a_state_prints_its_shapes():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX

    class Agent(nnx.Module):
        def __init__(self):
            self.replay = nnx.Variable(STATES[0])

    assert "TransitionBuffer, size=?, capacity=8" in str(Agent())


def test_a_stateful_prints_before_it_has_a_state_and_after_its_constructor_raised():
    assert repr(jxr.Stateful(BUFFERS[1])) == "Stateful(Queue(capacity=4))"
    with pytest.raises(TypeError, match="expected a buffer"):
        (replay := object.__new__(jxr.Stateful)).__init__(None)
    assert repr(replay) == "Stateful(unfinished)"
