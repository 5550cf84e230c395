"""Bad settings and bad data get an error that names the cause."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import EPISODES, EXAMPLE, KEY, TWO_ENVS, added, held, ranked, steps


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jxr.ItemBuffer(0), "capacity: expected at least 1, got 0"),
        (lambda: jxr.ItemBuffer(1e6), "capacity: expected an int"),
        (lambda: jxr.ItemBuffer(2**30 + 1), r"at most 2\*\*30 slots"),
        (lambda: jxr.ItemBuffer(4, min_size=5), "min_size: expected at most 4,"),
        (lambda: jxr.SequenceBuffer(1000, 20, stride=10, boundary="cross", min_size=100), "at most 99,"),
        (lambda: jxr.SequenceBuffer(20, 3, stride=5, boundary="inside", num_envs=2, min_size=7), "at most 6,"),
        (lambda: jxr.ItemBuffer(4, sampler=jxr.Uniform), "sampler: expected Uniform"),
        (lambda: jxr.TransitionBuffer(8, gamma=1.5), r"gamma: expected a number in \[-1, 1\]"),
        (lambda: jxr.EpisodeBuffer(8, 2, gamma=-1.5), r"gamma: expected a number in \[-1, 1\]"),
        (lambda: jxr.TransitionBuffer(8, n_step=3, horizon=0), "horizon: expected at least 1"),
        (lambda: jxr.TransitionBuffer(8, n_step=3, horizon=4), "horizon: expected at most n_step=3, got 4"),
        (lambda: jxr.TransitionBuffer(8, n_step=3, horizon=2.0), "horizon: expected an integer"),
        (lambda: jxr.SequenceBuffer(8, 2, frame_padding="reset"), "frame_padding: expected one of 'zeros', 'edge'"),
        (lambda: jxr.TransitionBuffer(8, gamma=np.ones(2)), "gamma: expected a scalar"),
        (lambda: jxr.TransitionBuffer(8, num_envs=0), "num_envs"),
        (lambda: jxr.TransitionBuffer(8, frame_stack=True), "frame_stack"),
        (lambda: jxr.TransitionBuffer(8, n_step=3, num_envs=4), "leave 2 for each of 4 .* n_step=3 needs 3"),
        (lambda: jxr.TransitionBuffer(5, n_step=3, compact=True), "needs 6 with compact=True"),
        (lambda: jxr.SequenceBuffer(64, 17, num_envs=4), "length=17 needs 17. Raise capacity to 68"),
        (lambda: jxr.SequenceBuffer(8, 2, stride=0), "stride"),
        (
            lambda: jxr.SequenceBuffer(8, 2, boundary="wrap"),
            "boundary: expected one of 'pad', 'inside', 'cross'",
        ),
        (lambda: jxr.SequenceBuffer(8, 2, stride=2**40), "stride"),
        (lambda: jxr.SequenceBuffer(120, np.int8(100), compact=np.True_), "needs 200"),
        (lambda: jxr.ItemBuffer(4).init(jax.ShapeDtypeStruct((), jnp.int4)), "8 bits or more"),
        (lambda: jxr.EpisodeBuffer(8, 9), "max_length=9"),
        (lambda: jxr.EpisodeBuffer(8, 2, horizon=0), "horizon"),
        (lambda: jxr.Prioritized(alpha=-1), "alpha"),
        (lambda: jxr.Prioritized(epsilon=float("nan")), "epsilon"),
        (lambda: jxr.Prioritized(max_over="all"), "max_over"),
        (lambda: jxr.Transition(0, 0, 0.0, 0, terminated=False), "truncated"),
        (lambda: jxr.Transition(0, 0, 0.0, 0, False, False), "positional"),
        (lambda: jxr.ItemBuffer(4).init({"name": "text"}), r"example\['name'\]: expected a numeric array"),
        (lambda: jxr.ItemBuffer(4).init({}), "at least one array"),
        (lambda: jxr.TransitionBuffer(4).init({"obs": 0}), "expected a Transition"),
        (lambda: jxr.TransitionBuffer(4).init((0, EXAMPLE)), "got tuple. Pass only the Transition"),
        (lambda: jxr.TransitionBuffer(4).init(steps([1, 2])), "without batch axes"),
        (
            lambda: jxr.TransitionBuffer(4).init(EXAMPLE.replace(next_obs=np.zeros(2, int))),
            "example.next_obs",
        ),
        (lambda: jxr.TransitionBuffer(4).init(EXAMPLE.replace(reward={"a": 0.0})), "example.reward"),
    ],
)
def test_bad_settings_and_examples(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


PAIR = steps([1, 2])


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (PAIR.replace(reward=np.ones(1)), {}, r"data.reward: expected shape \(2,\), got shape \(1,\)"),
        (PAIR.replace(reward=1.0), {}, r"data.reward: expected shape \(2,\), got shape \(\)"),
        (PAIR.replace(obs=np.ones(2)), {}, r"data.obs: expected dtype int32, got dtype float.*astype"),
        (PAIR.replace(obs={"x": PAIR.obs}), {}, r"data.obs is missing, data.obs\['x'\] is unexpected"),
        (PAIR.replace(extras=PAIR.obs), {}, "data.extras is unexpected"),
        (PAIR.replace(truncated=False), {}, r"data.truncated: expected shape \(2,\)"),
        (steps([[1, 2]]), {}, "add takes one step of each environment, and extend many"),
        (PAIR, {"mask": True}, r"mask: expected shape \(2,\)"),
        (PAIR, {"priorities": np.ones((2, 1))}, r"priorities: expected shape \(2,\)"),
    ],
)
def test_bad_data(data, options, message, traced):
    buffer = TWO_ENVS
    state = buffer.add(buffer.init(EXAMPLE), PAIR)
    with pytest.raises((ValueError, TypeError), match=message):
        (jax.jit(buffer.add, donate_argnums=0) if traced else buffer.add)(state, data, **options)
    assert held(buffer, state).data.obs.tolist() == [1, 2]


def test_flags_may_be_numbers_but_only_0_or_1():
    buffer = TWO_ENVS
    state = buffer.add(buffer.init(EXAMPLE), steps([1, 2], terminated=[1.0, 0.0]), mask=[1, 1])
    assert held(buffer, state).data.terminated.tolist() == [True, False]
    with pytest.raises(ValueError, match=r"data.terminated: expected only 0 or 1, got 0.99"):
        buffer.add(state, steps([1, 2], terminated=[0.99, 0.0]))
    with pytest.raises(ValueError, match="mask: expected only 0 or 1, got 2"):
        buffer.add(state, PAIR, mask=jnp.array([2, 0]))


@pytest.mark.parametrize(
    ("store", "value", "allowed"),
    [
        ("float32", np.float64(3), True),
        ("bfloat16", np.float32(3), True),
        ("int32", np.int64(3), True),
        ("int8", True, True),
        ("float32", 3, True),
        ("uint8", 3, True),
        ("uint8", 300, False),
        ("uint8", np.int32(3), False),
        ("int16", jnp.int32, False),
        ("int32", 0.5, False),
        ("bool", 1, False),
    ],
)
def test_casts(store, value, allowed):
    buffer, value = jxr.ItemBuffer(1), value(3) if callable(value) else value
    state = buffer.init(jax.ShapeDtypeStruct((), jnp.dtype(store)))
    if allowed:
        data = buffer.get_all(buffer.add(state, value)).data
        assert (data.dtype, data.tolist()) == (store, [value])
    else:
        with pytest.raises(TypeError, match=f"expected dtype {store}"):
            buffer.add(state, value)


def test_a_state_serves_only_the_settings_that_made_it():
    buffer = jxr.TransitionBuffer(8, n_step=2, gamma=0.5, sampler=jxr.Prioritized())
    state = added(buffer, steps([1, 2]))
    for name, value in {"capacity": 9, "n_step": 1, "frame_stack": 2, "compact": True, "num_envs": 1}.items():
        with pytest.raises(ValueError, match=f"{name}: the state was made with"):
            dataclasses.replace(buffer, **{name: value}).size(state)
    for name, value in {"alpha": 0.5, "epsilon": 0.1, "max_over": "buffer"}.items():
        with pytest.raises(ValueError, match=f"{name}: the state"):
            dataclasses.replace(buffer, sampler=jxr.Prioritized(**{name: value})).size(state)
    for other, name in ((jxr.TransitionBuffer(8, n_step=2), "sampler"), (jxr.SequenceBuffer(8, 2), "buffer")):
        with pytest.raises(ValueError, match=f"{name}: the state"):
            other.size(state)
    reader = dataclasses.replace(buffer, gamma=1.0, min_size=1, sampler=jxr.Prioritized(beta=1.0))
    assert held(reader, state).data.reward.tolist() == [3]


def test_bad_calls():
    buffer, state = ranked([1.0, 2.0])
    ids = held(buffer, state).ids
    for call, message in [
        (lambda: buffer.sample(KEY, state, 2), "state: expected the BufferState"),
        (lambda: buffer.sample(state, KEY, 0), "batch_size"),
        (lambda: jax.jit(buffer.sample)(state, KEY, 2), "batch_size: .* traced .* static_argnames"),
        (lambda: buffer.sample(state, 0, 2), "key: expected one PRNG key, got int"),
        (lambda: buffer.sample(state, np.stack([KEY, KEY]), 2), r"key: .* got uint32\[2, 2\]"),
        (lambda: buffer.update_priorities(state, buffer.get_all(state), np.ones(2)), r"Pass batch\.ids"),
        (lambda: buffer.sample(state, KEY, (1, 2, 3)), "batch_size"),
        (lambda: buffer.sample(state, KEY, 2, beta=-1), "beta"),
        (lambda: buffer.sample(state, KEY, 2, replace=False), r"replace=False needs sampler=Uniform\(\)"),
        (lambda: buffer.sample(state, KEY, 2, recent=1), r"recent needs sampler=Uniform\(\)"),
        (lambda: buffer.update_priorities(state, np.ones(2), ids), "ids: expected the integer ids"),
        (lambda: buffer.update_priorities(state, ids, np.ones((2, 1))), r"priorities: expected shape \(2,\)"),
        (lambda: buffer.size(jax.tree.map(lambda leaf: np.stack([leaf] * 3), state)), "Use jax.vmap"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.filterwarnings("ignore:min_size")
def test_a_full_buffer_below_min_size_names_the_units():
    buffer = dataclasses.replace(EPISODES, min_size=5)
    with pytest.raises(jxr.NotEnoughData, match=r"offers 4 items .* It is full, .* counts items"):
        buffer.sample(added(buffer, steps(range(8), terminated=[0, 1] * 4)), KEY, 2)


def test_a_donated_state_is_refused():
    buffer, state = ranked([1.0, 2.0])
    jax.jit(buffer.clear, donate_argnums=0)(state)
    with pytest.raises(ValueError, match="state: it was donated"):
        buffer.size(state)


def test_an_example_with_a_batch_axis_is_blamed():
    buffer = TWO_ENVS
    state = jax.eval_shape(buffer.init, EXAMPLE.replace(reward=np.zeros(2)))
    with pytest.raises(ValueError, match=r"data\.reward: expected shape \(2, 2\).* example given to init"):
        buffer.add(state, PAIR)


def test_an_overlong_episode_raises_when_concrete():
    state = added(EPISODES, steps([1, 2, 3]))
    with pytest.raises(ValueError, match="more than 4 steps"):
        EPISODES.extend(state, steps([4, 5]))
    state = EPISODES.end_episodes(EPISODES.add(state, steps(4)))
    state = EPISODES.add(state, steps(5, terminated=True))
    assert held(EPISODES, state).data.obs.tolist() == [[1, 2, 3, 4], [5, 0, 0, 0]]
    assert EPISODES.summary(state)["splits"] == 0
