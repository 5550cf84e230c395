"""What an H100 would be slow at is absent from what its compiler makes. Nothing runs: see `make test-gpu`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from benchmarks import kernels
from benchmarks.h100 import count_kernels, on_h100
from benchmarks.workloads import WORKLOADS, ours
from jaxreplay.base.ordering import finish_first
from tests.buffers.whole_step import arguments, every_buffer, looped
from tests.returns import model

BUFFERS = every_buffer(2**20)
NARROW = [jax.ShapeDtypeStruct(*kind) for kind in [((84, 3), "uint8"), ((5,), "bfloat16"), ((), "bool")]]
# The most kernels in a step, without `xla_gpu_deterministic_ops` and with it.
KERNELS = {
    "uniform": (12, 12),
    "uniform, compact": (21, 21),
    "uniform, 4,096 environments": (14, 14),
    "prioritized": (34, 53),
    "prioritized 3-step": (39, 64),
    "Rainbow, compact": (43, 57),
    "sequences, uniform": (13, 13),
    "sequences, prioritized": (37, 55),
    "trajectories, uniform": (15, 15),
    "trajectories, prioritized": (39, 57),
}


def faults(step, args, folder):
    """The kernels that loop on a compare-and-swap, and the loops for whose end the GPU must wait for its host.

    The first argument is a state, which is donated.
    """
    dump = {"xla_dump_to": str(folder), "xla_dump_emitter_re": "llvm-to-ptx|ptx"}
    program = jax.jit(step, donate_argnums=0).lower(*on_h100(args)).compile(dump).as_text()
    entries = [entry for path in folder.glob("*.ptx") for entry in path.read_text().split(".entry ")[1:]]
    assert entries
    swapping = [entry.split("(")[0] for entry in entries if re.search(r"\batom\.\S*cas\b", entry)]
    return swapping + [line for line in program.splitlines() if " while(" in line and "known_trip_count" not in line]


def test_both_faults_would_be_seen(tmp_path):
    def step(pixels, index):
        return jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x.at[index].set(x[index + 1] + 1), pixels)

    found = faults(step, (np.zeros(1000, np.uint8), np.zeros(16, np.int32)), tmp_path)
    assert {" while(" in fault for fault in found} == {False, True}


@pytest.mark.parametrize("name", BUFFERS)
def test_no_call_of_a_buffer_swaps_or_waits(name, tmp_path):
    assert faults(looped(BUFFERS[name]), arguments(BUFFERS[name], NARROW), tmp_path) == []


@pytest.mark.parametrize("name", ["rainbow", "episode"])
def test_what_stateful_makes_of_held_back_steps_and_an_update_is_in_place_and_does_not_wait(name, tmp_path):
    buffer = BUFFERS[name]

    def step(state, one, ids):
        steps = jax.tree.map(lambda leaf: jnp.stack([leaf] * 8), one)
        state = finish_first(lambda state: buffer.extend(state, steps), state)
        return buffer.update_priorities(state, ids, ids.astype(jnp.float32))

    args = *arguments(buffer, NARROW)[:2], np.zeros(32, np.uint32)
    assert faults(step, args, tmp_path) == []
    jxr.check_in_place(step, *on_h100(args))


@pytest.mark.parametrize("name", model.NAMES)
def test_no_return_function_waits(name, tmp_path):
    given = model.takes(name, model.random_arguments(0, (128, 64)) | {"horizon": 5})
    traced = {key: jnp.asarray(value) for key, value in given.items()}
    assert faults(lambda _, given: model.outputs(name, given), (None, traced), tmp_path) == []


def test_no_distributional_target_swaps_or_waits(tmp_path):
    def targets(_, x):
        return jxr.TwoHot(np.arange(51)).project(x, x), jxr.HLGauss(np.arange(52), 0.75).encode(x)

    assert faults(targets, (None, jnp.ones((128, 51))), tmp_path) == []


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_has_few_kernels(name, deterministic):
    program = kernels.optimized(ours, WORKLOADS[name], deterministic=deterministic)
    assert count_kernels(program) <= KERNELS[name][deterministic]
