"""Compiled steps copy neither the store nor the tree. The evidence is XLA's scratch memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import KEY, slow_but
from tests.buffers.whole_step import arguments, every_buffer, looped

E, CAPACITY = 4, 2**22
SMALLEST_COPY = CAPACITY  # bytes: an array of one-byte flags
OBS = {"state": np.zeros(8, np.float32), "half": np.zeros(2, jnp.bfloat16)}
EXAMPLE = jxr.Transition(OBS, 0, 0.0, OBS, terminated=False, truncated=False)
STEP = jax.tree.map(lambda leaf: np.stack([leaf] * E), EXAMPLE)
PRIORITIZED = {"num_envs": E, "sampler": jxr.Prioritized()}
BUFFERS = {
    "item": jxr.ItemBuffer(CAPACITY, sampler=jxr.Prioritized(max_over="buffer")),
    "uniform": jxr.TransitionBuffer(CAPACITY, num_envs=E),
    "rainbow": jxr.TransitionBuffer(CAPACITY, n_step=3, frame_stack=4, compact=True, **PRIORITIZED),
    "sequence": jxr.SequenceBuffer(CAPACITY, 8, **PRIORITIZED),
    "episode": jxr.EpisodeBuffer(CAPACITY, 8, **PRIORITIZED),
}


def scratch(step, state, *args):
    memory = jax.jit(step, donate_argnums=0).lower(state, *args).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def learn(buffer, state, key):
    batch = buffer.sample(state, key, 16)
    return buffer.update_priorities(state, batch.ids, batch.data.reward.reshape(16, -1).sum(1)), batch


def in_scan(buffer):
    def run(state, step, key):
        return jax.lax.scan(
            lambda state, key: learn(buffer, buffer.add(state, step), key), state, jax.random.split(key)
        )

    return run


def in_cond(buffer):
    def run(state, step, key):
        state = buffer.add(state, step)
        return jax.lax.cond(buffer.can_sample(state), lambda state: learn(buffer, state, key)[0], lambda s: s, state)

    return run


@pytest.mark.parametrize(
    ("name", "form"),
    [("uniform", "scan"), ("episode", "scan"), ("item", "cond"), ("rainbow", "cond"), ("sequence", "vmap")],
)
def test_add_sample_and_update(name, form):
    """The next test has every buffer in a `scan`, with more calls."""
    buffer = BUFFERS[name]
    args = jax.eval_shape(buffer.init, EXAMPLE), STEP, KEY
    if form == "vmap":
        args = jax.eval_shape(lambda args: jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), args), args)
    step = {"scan": in_scan(buffer), "cond": in_cond(buffer), "vmap": jax.vmap(in_scan(buffer))}[form]
    assert scratch(step, *args) < SMALLEST_COPY / 8


@pytest.mark.parametrize(
    ("name", "seeds"),
    slow_but(
        [(name, ()) for name in ("item-prioritized", "one-env", "rainbow", "queue", "mixture")],
        [*((name, ()) for name in every_buffer(CAPACITY)), ("rainbow", (2,)), ("item-prioritized", (2,))],
    ),
)
def test_extent_read_and_overwrite(name, seeds):
    buffer = every_buffer(CAPACITY)[name]
    assert scratch(looped(buffer, seeds), *arguments(buffer, OBS, seeds)) < SMALLEST_COPY / 8


@pytest.mark.slow
def test_check_in_place_lets_a_ranked_buffer_sort_its_scores_and_sees_a_copy_of_its_data():
    buffer = jxr.RankedBuffer(2**19, staleness=0.3)
    state, step, key = arguments(buffer, OBS)
    jxr.check_in_place(looped(buffer), state, step, key)
    with pytest.raises(ValueError, match=r"store\.table"):
        jxr.check_in_place(lambda state: (buffer.add(state, EXAMPLE.replace(extras=OBS), scores=1.0), state), state)


def test_a_recurrent_learner_refreshes_its_stored_states():
    buffer, memory = BUFFERS["sequence"], np.zeros(16, np.float32)

    def step(state, step, weights, key):
        def loss(weights):
            def cell(memory, obs):
                return jnp.tanh(memory @ weights + obs["state"].sum(-1, keepdims=True)), memory

            obs = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1).swapaxes(0, 1), burn_in.obs, batch.data.obs)
            memories = jax.lax.scan(cell, burn_in.extras[:, 0], obs)[1][4:].swapaxes(0, 1)
            errors = (memories.sum(-1) - batch.data.reward).sum(1)
            return jnp.sum(errors**2), (memories, errors)

        state = buffer.add(state, step)
        batch = buffer.sample(state, key, 16)
        burn_in = buffer.read(state, batch.ids, range(-4, 0)).data
        gradient, (memories, errors) = jax.grad(loss, has_aux=True)(weights)
        state = buffer.overwrite(state, batch.ids, offsets=range(8), extras=memories)
        return buffer.update_priorities(state, batch.ids, errors), gradient

    state, weights = jax.eval_shape(buffer.init, EXAMPLE.replace(extras=memory)), np.outer(memory, memory)
    assert scratch(step, state, STEP.replace(extras=np.stack([memory] * E)), weights, KEY) < SMALLEST_COPY / 8


@pytest.mark.parametrize("batch_size", [1, 16])
def test_overwriting_every_field_after_adding_one_row(batch_size):
    buffer = jxr.ItemBuffer(CAPACITY)

    def run(state, row):
        def step(state, key):
            state = buffer.add(state, row)
            batch = buffer.sample(state, key, batch_size)
            return buffer.overwrite(state, batch.ids, batch.data), None

        return jax.lax.scan(step, state, jax.random.split(KEY, 3))

    assert scratch(run, jax.eval_shape(buffer.init, EXAMPLE), EXAMPLE) < SMALLEST_COPY / 8


def test_ids_alone_are_no_read_of_the_store():
    buffer = BUFFERS["uniform"]

    def step(state, step):
        return buffer.add(state, step), buffer.newest(state, 1).ids, buffer.sample(state, KEY, 4).ids

    assert scratch(step, jax.eval_shape(buffer.init, EXAMPLE), STEP) < SMALLEST_COPY / 8


def test_reading_around_needs_no_more_memory_for_a_larger_buffer():
    def used(capacity):
        buffer = jxr.TransitionBuffer(capacity, num_envs=E)

        def read(state, ids):
            return state, buffer.extent(state, ids), buffer.read(state, ids, range(-8, 8), pad="edge")

        return scratch(read, jax.eval_shape(buffer.init, EXAMPLE), np.arange(64))

    assert used(2**26) == used(2**21)  # smaller tables are not fetched ahead


def test_several_writes_in_a_row_and_newest_before_an_update():
    buffer = jxr.EpisodeBuffer(CAPACITY, 8, compact=True, **PRIORITIZED)  # which has rings of steps, frames and items

    def run(state, step):
        state = buffer.add(buffer.end_episodes(buffer.add(state, step)), step)
        newest = buffer.newest(state, 1)
        return buffer.update_priorities(state, newest.ids, jnp.ones((1, E))), newest

    assert scratch(run, jax.eval_shape(buffer.init, EXAMPLE), STEP) < SMALLEST_COPY / 8


def test_refreshing_priorities_from_what_get_read():
    buffer = BUFFERS["item"]

    def refresh(state, ids):
        batch = buffer.get(state, ids)
        return buffer.update_priorities(state, ids, batch.data.reward), batch.weights

    assert scratch(refresh, jax.eval_shape(buffer.init, EXAMPLE), np.arange(8)) < SMALLEST_COPY / 8


def test_sampling_options_make_no_pass_over_the_buffer():
    uniform, episodes = BUFFERS["uniform"], BUFFERS["episode"]
    for buffer, read in [
        (uniform, lambda state: uniform.sample(state, KEY, 16, replace=False, recent=1000)),
        (episodes, lambda state: episodes.sample_steps(state, KEY, 16, recent=1000)),
    ]:
        state = jax.eval_shape(buffer.init, EXAMPLE)
        assert scratch(lambda state, read=read: (state, read(state)), state) < SMALLEST_COPY / 8


def test_rollouts():
    buffer = jxr.RolloutBuffer(CAPACITY // E, num_envs=E)

    def run(state, step):
        return jax.lax.scan(lambda s, t: (buffer.add_at(buffer.add(s, step), step, t), None), state, jnp.arange(5))[0]

    assert scratch(run, jax.eval_shape(buffer.init, EXAMPLE), STEP) < SMALLEST_COPY / 8


@pytest.mark.parametrize(
    "buffer",
    [
        jxr.TransitionBuffer(CAPACITY, sampler=jxr.Prioritized()),
        jxr.SequenceBuffer(CAPACITY, 4, stride=2, compact=True, sampler=jxr.Prioritized()),
    ],
    ids=["transition", "sequence"],
)
def test_one_environment_and_a_batch_of_one(buffer):
    def step(state, key):
        state = buffer.add(state, EXAMPLE)
        batch = buffer.sample(state, key, 1)
        return buffer.update_priorities(state, batch.ids, batch.weights), batch

    state = jax.eval_shape(buffer.init, EXAMPLE)
    assert scratch(lambda state: jax.lax.scan(step, state, jax.random.split(KEY)), state) < SMALLEST_COPY / 8


@pytest.mark.parametrize("words", [1, 128])
def test_scratch_memory_does_not_grow_with_capacity(words):
    def used(capacity):
        buffer, item = jxr.ItemBuffer(capacity), np.zeros(words, np.float32)

        def add_and_read(state, _):
            state = buffer.add(state, item)
            return state, buffer.newest(state, 1).data.sum()

        return scratch(lambda state: jax.lax.scan(add_and_read, state, length=1000), jax.eval_shape(buffer.init, item))

    assert used(1_000_000) == used(1_000)


def test_a_donated_store_keeps_its_memory():
    buffer, item = jxr.ItemBuffer(10_000), np.zeros(1000, np.float32)
    state = buffer.init(item)
    address = state.store.table.columns.unsafe_buffer_pointer()
    state = jax.jit(buffer.add, donate_argnums=0)(state, item)
    assert state.store.table.columns.unsafe_buffer_pointer() == address


def test_compact_rainbow_is_within_a_percent_of_one_frame_for_each_step():
    buffer = jxr.TransitionBuffer(2**16, n_step=3, num_envs=8, frame_stack=4, compact=True, sampler=jxr.Prioritized())
    frame = jax.ShapeDtypeStruct((84, 84), np.uint8)
    state = jax.eval_shape(buffer.init, EXAMPLE.replace(obs=frame, next_obs=frame))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) < 1.01 * 2**16 * 84 * 84
