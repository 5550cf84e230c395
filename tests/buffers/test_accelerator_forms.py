"""The forms that an accelerator runs, here on the CPU against its own, and how many loops they leave."""

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import EXAMPLE, KEY, assert_same, steps

OBS = np.arange(3 * 700).reshape(700, 3)
PRIORITIZED = jxr.TransitionBuffer(1500, n_step=3, num_envs=3, compact=True, sampler=jxr.Prioritized())
UNIFORM = jxr.SequenceBuffer(1500, 4, stride=2, num_envs=3)


def learn(buffer, state):
    state = buffer.add(state, steps(OBS[0]))
    batch = buffer.sample(state, KEY, 64)
    window = buffer.read(state, batch.ids, range(-20, 20, 7), pad="edge")
    state = buffer.overwrite(state, batch.ids, reward=window.data.reward[:, -1])
    return buffer.update_priorities(state, batch.ids, batch.data.action.reshape(64, -1)[:, 0]), (batch, window)


@pytest.mark.parametrize("buffer", [PRIORITIZED, UNIFORM], ids=["prioritized", "uniform"])
@pytest.mark.slow
def test_both_forms_give_the_same_states_and_batches(buffer, monkeypatch):
    def run(state):
        data = steps(OBS, terminated=OBS % 13 == 0)
        return learn(buffer, buffer.extend(state, data, mask=OBS % 7 > 0, priorities=OBS % 11))

    on_cpu, chosen = jax.jit(run)(buffer.init(EXAMPLE)), []

    def as_on_an_accelerator(*args, default, cpu=None, tpu=None):
        chosen.append(tpu or default)
        return chosen[-1](*args)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_an_accelerator)
    jax.clear_caches()
    try:
        assert_same(jax.jit(run)(buffer.init(EXAMPLE)), on_cpu)
    finally:
        jax.clear_caches()
    assert chosen


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("buffer", [PRIORITIZED, UNIFORM], ids=["prioritized", "uniform"])
def test_a_step_has_no_loop_on_an_accelerator(buffer, platform):
    step = jax.jit(lambda state: learn(buffer, state))
    # Not jax.export, which spells out JAX's own cumulative sums as loops for portability.
    program = step.trace(jax.eval_shape(buffer.init, EXAMPLE)).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" not in program
