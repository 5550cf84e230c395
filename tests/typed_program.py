"""A user's typed program. `test_types.py` runs it, and has mypy check it: each `ignore` is a mistake to be caught."""

from typing import Any, NamedTuple, assert_type

import jax
import jax.numpy as jnp

import jaxreplay as jxr


class Sample(NamedTuple):
    board: jax.Array
    value: jax.Array


KEY, SAMPLE = jax.random.key(0), Sample(jnp.zeros(3), jnp.zeros(()))
STEP = jxr.Transition(0, 0, 0.0, 1, terminated=True, truncated=None)
ITEMS, EPISODES, TRANSITIONS = jxr.ItemBuffer(4), jxr.EpisodeBuffer(4, 2), jxr.TransitionBuffer(4)


def sound(path: str) -> None:
    state = EPISODES.add(EPISODES.init(STEP), STEP)
    assert_type(state, jxr.BufferState[jxr.Transition])
    assert_type(EPISODES.history(state).returns, jax.Array)
    assert_type(EPISODES.read(state, EPISODES.newest(state, 1).ids, range(2)).data, jxr.Transition)

    samples = ITEMS.add(ITEMS.init(SAMPLE), SAMPLE)
    assert_type(ITEMS.sample(samples, KEY, 2)[0].data, Sample)
    assert_type(ITEMS.get_all(ITEMS.init(0)).data, jax.Array)
    assert_type(ITEMS.get_all(ITEMS.init({"x": 0})).data, dict[str, Any])
    rollout = jxr.RolloutBuffer(2)
    assert_type(rollout.get_all(rollout.add(rollout.init(SAMPLE), SAMPLE)).data, Sample)

    queue = jxr.Queue(2)
    assert_type(queue.take(queue.add(queue.init(SAMPLE), SAMPLE), 1)[1].data, Sample)
    assert_type(jxr.Mixture([EPISODES], [1]).sample([state], KEY, 2), jxr.EpisodeBatch)

    trajectories, best = jxr.TrajectoryBuffer(4, 1), jxr.RankedBuffer(2)
    assert_type(trajectories.sample(trajectories.add(trajectories.init(SAMPLE), SAMPLE), KEY, 2).data, Sample)
    assert_type(best.sample(best.add(best.init(SAMPLE), SAMPLE, scores=1.0), KEY, 2).data, Sample)

    jxr.save(path, samples)
    assert_type(jxr.load(path, samples), jxr.BufferState[Sample])

    episodes, items = jxr.Stateful(EPISODES), jxr.Stateful[Sample](ITEMS)
    episodes.add(STEP)
    items.add(SAMPLE)
    assert_type(episodes.sample(2), jxr.EpisodeBatch)
    assert_type(episodes.history().returns, jax.Array)
    assert_type(items.sample(2).data, Sample)


def annotations_need_no_arguments(buffer: jxr.Buffer, state: jxr.BufferState, replay: jxr.Stateful) -> jxr.Batch:
    newest: jxr.Batch = buffer.newest(state, 1)
    return newest if len(replay) else replay.newest(1)


def mistaken(state: jxr.BufferState[jxr.Transition], samples: jxr.BufferState[Sample]) -> None:
    batch = TRANSITIONS.sample(state, KEY, 2)
    print(batch.data.rewrad)  # type: ignore[attr-defined]
    print(batch.returns)  # type: ignore[attr-defined]
    print(TRANSITIONS.history(state).returns)  # type: ignore[attr-defined]
    print(ITEMS.sample(jxr.load("run", samples), KEY, 2).data.borad)  # type: ignore[attr-defined]
    print(jxr.Stateful(TRANSITIONS).sample(2).data.rewrad)  # type: ignore[attr-defined]
    print(jxr.Stateful[Sample](ITEMS).sample(2).data.borad)  # type: ignore[attr-defined]
    TRANSITIONS.update_priorities(state, batch, batch.weights)  # type: ignore[arg-type]
    TRANSITIONS.read(state, batch.ids, range(2), pad="wrap")  # type: ignore[arg-type]
