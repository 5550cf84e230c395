"""Settings that would train silently wrong get a warning, at the user's line, with the remedy."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.model import Step, StreamModel
from tests.buffers.support import EXAMPLE, KEY


def test_a_share_that_rounds_to_nothing():
    buffer = jxr.ItemBuffer(8)
    states = (jax.eval_shape(buffer.init, 0),) * 2

    def sample(shares, batch_size):
        jax.eval_shape(lambda states: jxr.Mixture([buffer, buffer], shares).sample(states, KEY, batch_size), states)

    with pytest.warns(UserWarning, match=r"0.32 of a batch's 32 rows.*buffers\[1\] will never be drawn.*100 rows"):
        sample([0.99, 0.01], (4, 32))
    sample([0.99, 0.01], 100), sample([1, 0], 32)


@pytest.mark.parametrize(
    ("buffer", "most"),
    [
        (jxr.TransitionBuffer(8, n_step=3), 6),
        (jxr.TransitionBuffer(15, n_step=3, num_envs=2, compact=True), 12),
        (jxr.SequenceBuffer(12, 4, stride=3), 3),
        (jxr.EpisodeBuffer(12, 5), 2),
    ],
)
def test_a_warm_up_that_never_ends(buffer, most):
    model, sizes = StreamModel(buffer), []
    for time in range(40):
        ends = isinstance(buffer, jxr.EpisodeBuffer) and time % 5 == 4
        model.add([Step(time, 0, 0, time + 1, ends, False, 0, np.nan) for _ in range(model.envs)])
        sizes.append(sum(len(model.items(env)) for env in range(model.envs)))
    assert max(sizes) == most
    dataclasses.replace(buffer, min_size=most)
    with pytest.warns(UserWarning, match=f"min_size: {most + 1} is more than the {most} items") as caught:
        dataclasses.replace(buffer, min_size=most + 1)
    assert caught[0].filename == __file__


def test_a_reward_of_one_number_with_an_axis():
    buffer = jxr.TransitionBuffer(8)
    with pytest.warns(UserWarning, match=r"reward: each step has one number of shape \(1,\)") as caught:
        jxr.Stateful(buffer).add(EXAMPLE.replace(reward=np.ones(1)))
    assert [warning.filename for warning in caught] == [__file__]
    jax.eval_shape(buffer.init, EXAMPLE.replace(reward=np.ones(2)))
