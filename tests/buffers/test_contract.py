"""One promise for every buffer and sampler, in every way of calling them."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.stream_run import done_of, written
from tests.buffers.support import ITEMS, KEY, assert_same, slow_but

E, T = 2, 6
KINDS = {
    "item": lambda **shared: jxr.ItemBuffer(8, **shared),
    "transition": lambda **shared: jxr.TransitionBuffer(
        10, n_step=2, num_envs=E, frame_stack=2, compact=True, **shared
    ),
    "sequence": lambda **shared: jxr.SequenceBuffer(10, 3, stride=2, num_envs=E, **shared),
    "trajectory": lambda **shared: jxr.TrajectoryBuffer(10, 3, boundary="pad", num_envs=E, **shared),
    "episode": lambda **shared: jxr.EpisodeBuffer(10, 3, gamma=0.5, num_envs=E, **shared),
}
BUFFERS = {
    f"{kind}-{type(sampler).__name__}": make(sampler=sampler)
    for kind, make in KINDS.items()
    for sampler in (jxr.Uniform(), jxr.Prioritized())
}
TIME = np.arange(T * E).reshape(T, E)
DATA = jxr.Transition(
    {"pixels": np.stack([TIME, TIME], -1).astype(np.uint8), "speed": TIME / 2},
    TIME,
    np.stack([TIME, -TIME, TIME / 4], -1),  # one reward for each of three agents
    {"pixels": np.stack([TIME + E, TIME + E], -1).astype(np.uint8), "speed": (TIME + E) / 2},
    terminated=TIME % 6 == 4,
    truncated=TIME % 4 == 3,
)
EXAMPLE = jax.tree.map(lambda leaf: leaf[0, 0], DATA)
STEPS = [jax.tree.map(lambda leaf, t=t: leaf[t], DATA) for t in range(T)]

# Buffers know of samplers only through one interface, so each buffer runs with one, and is traced with the other.
RUN = "item-Prioritized", "transition-Prioritized", "sequence-Uniform", "trajectory-Uniform", "episode-Uniform"
every_buffer = pytest.mark.parametrize("buffer", [BUFFERS[name] for name in RUN], ids=RUN)


def learn(buffer, state, step, key=KEY, mask=None):
    """One step of a training loop. Needs an item to be on offer after the add."""
    state = buffer.add(state, step, mask=mask, **done_of(buffer, step))
    batch = buffer.sample(state, key, 4)
    state = buffer.update_priorities(state, batch.ids, batch.data.reward.reshape(4, -1).sum(1))
    return state, batch


def warm(buffer):
    state = buffer.init(EXAMPLE)
    for step in STEPS[:3]:
        state = buffer.add(state, step, **done_of(buffer, step))
    return state


def types(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), tree)


@pytest.mark.parametrize(
    ("name", "x64"),
    slow_but(
        [("item-Uniform", True), ("transition-Prioritized", False)],
        [
            ("item-Uniform", True),
            ("transition-Prioritized", False),
            ("sequence-Prioritized", True),
            ("trajectory-Prioritized", False),
            ("episode-Uniform", False),
        ],
    ),
    indirect=["x64"],
)
def test_eager_jit_vmap_and_scan_agree(name, x64):
    buffer = BUFFERS[name]
    state, batches = warm(buffer), []
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(buffer.init(EXAMPLE)))
    for step in STEPS[3:]:
        state, batch = learn(buffer, state, step)
        batches.append(batch)
    assert types(state) == types(buffer.init(EXAMPLE))
    assert all(batch.valid.all() for batch in batches)
    expected = jax.device_get((state, jax.tree.map(lambda *leaves: np.stack(leaves), *batches)))

    def scanned(buffer, state, key):
        later = jax.tree.map(lambda leaf: leaf[3:], DATA)
        return jax.lax.scan(lambda state, step: learn(buffer, state, step, key), state, later)

    key = jax.random.wrap_key_data(KEY)
    both = jax.tree.map(lambda *leaves: np.stack(leaves), buffer.init(EXAMPLE), warm(buffer))
    mapped = jax.device_get(
        jax.jit(jax.vmap(scanned, (None, 0, None)), donate_argnums=1)(buffer, jax.device_put(both), key)
    )
    assert_same(jax.tree.map(lambda leaf: leaf[1], mapped), expected)


@pytest.mark.parametrize(("name", "x64"), [(name, name not in RUN) for name in BUFFERS], indirect=["x64"])
def test_the_rest_of_the_protocol_traces_to_the_same_types_and_lowers_for_accelerators(name, x64):
    buffer = BUFFERS[name]

    def everything(state):
        state = buffer.extend(state, DATA, mask=TIME > 0, priorities=TIME, **done_of(buffer, DATA))
        state = jax.lax.cond(buffer.is_full(state), buffer.clear, lambda state: state, state)
        state, batch = learn(buffer, state, STEPS[0])
        reads = [
            buffer.get(state, batch.ids),
            buffer.newest(state, 2),
            buffer.sample(state, KEY, (2, 3), beta=0.5),
        ]
        reads += [method(state) for method in (buffer.get_all, buffer.size, buffer.can_sample, buffer.max_priority)]
        if isinstance(buffer.sampler, jxr.Uniform):
            reads.append(buffer.sample(state, KEY, (2, 2), replace=False, recent=3))
        if isinstance(buffer, jxr.EpisodeBuffer):
            reads += [buffer.sample_steps(state, KEY, (2, 3), recent=2), buffer.summary(state)]
        if not isinstance(buffer, jxr.ItemBuffer):
            state = buffer.end_episodes(state)
            state = buffer.overwrite(state, batch.ids, offsets=range(2), **written(buffer, action=np.ones((4, 2), int)))
            reads += [buffer.history(state), buffer.extent(state, batch.ids)]
            reads += [buffer.read(state, batch.ids, range(-2, 2), pad=pad) for pad in ("zeros", "edge")]
        else:
            state = buffer.overwrite(state, batch.ids, batch.data.replace(obs=None))
        return state, reads

    state, function = jax.eval_shape(buffer.init, EXAMPLE), jax.jit(everything)
    after, reads = function.eval_shape(state)
    assert types(after) == types(state)
    assert all(leaf.shape[:2] == (2, 3) for leaf in jax.tree.leaves(reads[2]))
    if not x64:
        lowered = jax.export.export(function, platforms=("cuda", "tpu"))(state)
        assert "callback" not in lowered.mlir_module()


@every_buffer
def test_a_second_eager_call_compiles_nothing(buffer, compilations):
    state, _ = learn(buffer, warm(buffer), STEPS[3])
    before = compilations()
    learn(dataclasses.replace(buffer, min_size=2), state, STEPS[4])
    warm(buffer)
    assert compilations() == before


@every_buffer
@pytest.mark.filterwarnings("ignore:min_size")
def test_too_little_raises_when_concrete(buffer):
    state = warm(buffer)
    size, picky = int(buffer.size(state)), dataclasses.replace(buffer, min_size=8)
    with pytest.raises(jxr.NotEnoughData, match=f"offers {size} items and sampling needs 8") as caught:
        picky.sample(state, KEY, 4)
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, RuntimeError)
    assert not picky.can_sample(state)


@pytest.mark.parametrize("name", ["item-Prioritized", "sequence-Uniform"])
@pytest.mark.filterwarnings("ignore:min_size")
def test_too_little_is_blank_under_a_trace(name):
    buffer = BUFFERS[name]
    state, picky = warm(buffer), dataclasses.replace(buffer, min_size=8)
    batch = jax.device_get(jax.jit(lambda: picky.sample(state, KEY, 4))())
    assert not any(leaf.any() for leaf in jax.tree.leaves(batch.replace(ids=None)))
    assert_same(buffer.update_priorities(state, batch.ids, np.full(4, 9.0)), state)


@every_buffer
def test_a_buffer_is_a_frozen_picklable_hashable_value(buffer):
    again = pickle.loads(pickle.dumps(buffer))
    assert again == buffer
    assert hash(again) == hash(buffer)
    assert isinstance(buffer, jxr.Buffer)
    with pytest.raises(dataclasses.FrozenInstanceError):
        buffer.capacity = 3
    state = warm(buffer)
    assert_same(learn(again, pickle.loads(pickle.dumps(state)), STEPS[3]), learn(buffer, state, STEPS[3]))


@every_buffer
def test_a_state_prints_its_size_and_leaves_but_no_contents(buffer):
    state = warm(buffer)
    text = repr(state)
    assert f"size={buffer.size(state)}," in text
    assert f"bytes={sum(leaf.nbytes for leaf in jax.tree.leaves(state)):,}" in text
    assert "obs['pixels']: uint8[2]" in text
    assert "Array" not in text + repr(buffer.sample(state, KEY, 4))
    assert "size=?" in repr(jax.eval_shape(buffer.init, EXAMPLE))
    assert "placeholders" in repr(jax.tree.map(lambda _: 0, state))


def test_a_huge_state_prints_from_its_counts_alone(compilations):
    buffer = jxr.TransitionBuffer(2**24, n_step=3, num_envs=2)
    state = buffer.init(jxr.Transition(False, False, np.float16(0), False, terminated=False, truncated=None))
    before = compilations()
    assert repr(state).startswith("BufferState(TransitionBuffer, size=0, capacity=16777216, bytes=150,99")
    assert compilations() - before <= 1


def test_batched_and_donated_states_print():
    buffer = jxr.ItemBuffer(4)
    states = jax.jit(jax.vmap(lambda mask: buffer.add(buffer.init(0), 7, mask=mask)))(np.arange(1000) > 0)
    assert "size=[0, 1, 1, ..., 1, 1, 1]," in repr(states)
    jax.jit(lambda states: states, donate_argnums=0)(states)
    assert repr(states).startswith("BufferState(ItemBuffer, donated, capacity=4,")


def test_vmap_sweeps_the_settings_that_fix_no_shape():
    def run(gamma, alpha):
        buffer = jxr.TransitionBuffer(12, n_step=2, gamma=gamma, num_envs=E, sampler=jxr.Prioritized(alpha, 1.0, 0.0))
        batch = buffer.get_all(buffer.extend(buffer.init(EXAMPLE), DATA, priorities=TIME + 1))
        return batch.discount[0, 0], batch.probabilities[0, 1] / batch.probabilities[0, 0]

    discounts, odds = jax.jit(jax.vmap(run))(np.array([0.5, 1.0]), np.array([1.0, 2.0]))
    np.testing.assert_allclose([discounts, odds], [[0.25, 1], [2, 4]], rtol=1e-6)


def test_vmap_sweeps_stacked_buffers_over_one_concrete_state():
    stacked, state = jax.tree.map(lambda _: np.array([1, 8]), ITEMS), ITEMS.add(ITEMS.init(0), 7)
    assert jax.vmap(lambda buffer: buffer.sample(state, KEY, 1).valid)(stacked).tolist() == [[True], [False]]


def test_numpy_scalars_serve_as_settings():
    buffer = jxr.TransitionBuffer(np.uint16(1000), num_envs=np.int8(4))
    assert jax.eval_shape(lambda: buffer.get_all(buffer.init(EXAMPLE))).valid.shape == (250, 4)
    assert jxr.minibatches(KEY, TIME, np.uint8(2), keep_time=np.True_).shape == (2, T, 1)


@pytest.mark.parametrize("buffer", [jxr.ItemBuffer(500), jxr.RolloutBuffer(500)], ids=["item", "rollout"])
def test_eager_calls_keep_no_array_of_the_caller(buffer):
    memory = np.zeros(8192 + 64, np.uint8)
    frame = memory[-memory.ctypes.data % 64 :][:8192]  # JAX reads an aligned array in place, and later
    state = buffer.init(frame)
    for value in range(12):
        frame[:] = value
        state = buffer.add(state, frame)
    jax.tree.map(lambda leaf: leaf.delete(), buffer.clear(state))
    assert buffer.get_all(state).data[:12, -1].tolist() == list(range(12))


def test_a_batch_is_indexed_and_never_unpacked():
    buffer = BUFFERS["sequence-Uniform"]
    batch = jax.device_get(buffer.get_all(warm(buffer)))
    assert batch[1:3].data.obs["pixels"].shape == (2, E, 3, 2)
    assert batch[0, 1].mask.shape == (3,)
    assert_same(batch[..., 1], batch[:, 1])
    assert batch[batch.valid].lengths.shape == (buffer.size(warm(buffer)),)
    with pytest.raises(IndexError):
        buffer.get_all(warm(buffer))[5]
    with pytest.raises(TypeError, match="does not unpack"):
        _, _ = batch


def test_keys_and_narrow_floats_are_stored_exactly():
    item = {"key": jax.random.key(3), "half": jnp.bfloat16(1.5), "nothing": np.zeros(0), "wave": 1 + 2j}
    buffer = jxr.TransitionBuffer(4, compact=True, frame_stack=2)
    step = jxr.Transition(item, 0, 0.0, item, terminated=False, truncated=None)
    state = buffer.add(buffer.init(step), step)
    state = buffer.add(state, step.replace(obs=item | {"wave": 1 + 3j}))  # which only its imaginary part makes new
    obs = buffer.newest(state, 1).data.obs
    assert jax.random.key_data(obs["key"]).tolist() == [[[0, 3], [0, 3]]]
    assert (obs["half"].dtype, obs["half"].tolist()) == (jnp.bfloat16, [[1.5, 1.5]])
    assert obs["wave"].tolist() == [[1 + 2j, 1 + 3j]]


def test_compact_compares_bits():
    buffer = jxr.TransitionBuffer(4, compact=True)
    obs, next_obs = np.float32([1, np.nan, -0.0]), np.float32([np.nan, 0.0, 5])
    data = jxr.Transition(obs, obs, obs, next_obs, terminated=np.zeros(3), truncated=None)
    batch = buffer.get_all(buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], data)), data))
    # NaN equals itself and takes one frame; -0.0 is not 0.0 and takes two.
    assert np.asarray(batch[batch.valid].data.obs).tobytes() == obs[1:].tobytes()
