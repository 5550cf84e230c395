"""One step that makes every call which must be in place, for the checks on a CPU, a TPU and a GPU."""

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from tests.buffers.stream_run import done_of, written

ENVS, BATCH, PRIORITIZED = 4, 16, jxr.Prioritized()
MOST_RANKED = 2**12  # the scores are sorted, which takes scratch memory of their size


def every_buffer(capacity):
    envs = {"num_envs": ENVS}
    stacks = envs | {"frame_stack": 4, "sampler": PRIORITIZED}
    return {
        "item": jxr.ItemBuffer(capacity),
        "item-prioritized": jxr.ItemBuffer(capacity, sampler=jxr.Prioritized(max_over="buffer")),
        "uniform": jxr.TransitionBuffer(capacity, **envs),
        "one-env": jxr.TransitionBuffer(capacity, n_step=2, sampler=PRIORITIZED),
        "rainbow": jxr.TransitionBuffer(capacity, n_step=3, horizon=2, compact=True, **stacks),
        "sequence": jxr.SequenceBuffer(capacity, 4, stride=2, frame_padding="edge", **stacks),
        "cross": jxr.SequenceBuffer(capacity, 4, boundary="cross", compact=True, **envs),
        "trajectory": jxr.TrajectoryBuffer(capacity, 4, boundary="pad", sampler=PRIORITIZED, **envs),
        "episode": jxr.EpisodeBuffer(capacity, 8, sampler=PRIORITIZED, **envs),
        "rollout": jxr.RolloutBuffer(capacity // ENVS, **envs),
        "queue": jxr.Queue(capacity),
        "reservoir": jxr.Reservoir(capacity),
        "ranked": jxr.RankedBuffer(min(capacity, MOST_RANKED), staleness=0.3),
        "mixture": jxr.Mixture([jxr.TransitionBuffer(capacity, n_step=n, sampler=PRIORITIZED) for n in (1, 2)], [1, 3]),
    }


def arguments(buffer, obs, seeds=()):
    """An abstract state, step and key for `whole_step`. `obs` serves as the extras too."""
    example = jxr.Transition(obs, 0, 0.0, obs, terminated=False, truncated=False, extras=obs)
    envs = () if getattr(buffer, "num_envs", None) is None else (ENVS,)
    init = (
        (lambda x: tuple(part.init(x) for part in buffer.buffers)) if isinstance(buffer, jxr.Mixture) else buffer.init
    )
    step = jax.eval_shape(lambda x: jax.tree.map(lambda leaf: jnp.full(envs + leaf.shape, leaf), x), example)
    one = jax.eval_shape(init, example), step, jax.eval_shape(jax.random.key, 0)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*seeds, *leaf.shape), leaf.dtype), one)


def whole_step(buffer, state, step, key):
    """It overwrites in both ways that are in place: before a field is read, and with values made from that read."""
    if isinstance(buffer, jxr.Mixture):
        state = state[0], buffer.buffers[1].add(state[1], step)
        drawn = buffer.sample(state, key, (2, BATCH))
        return buffer.update_priorities(state, drawn.ids, drawn.data.reward), drawn
    if isinstance(buffer, jxr.Reservoir):
        state = buffer.add(state, step, key=key)
        drawn = buffer.sample(state, key, BATCH)
        return buffer.add(state, drawn.data, key=key), buffer.size(state)
    if isinstance(buffer, jxr.RankedBuffer):
        state = buffer.add(state, step, scores=step.reward)
        drawn = buffer.sample(state, key, BATCH)
        state = buffer.update_scores(state, drawn.ids, drawn.data.reward)
        return buffer.add(state, drawn.data, scores=drawn.priorities), buffer.size(state)
    state = buffer.add(state, step, **done_of(buffer, step))
    if isinstance(buffer, jxr.Queue):
        state, taken = buffer.take(state, 2)
        return buffer.add(state, step), taken
    if isinstance(buffer, jxr.RolloutBuffer):
        return buffer.add_at(state, step, step.action[0]), buffer.size(state)
    if isinstance(buffer, jxr.ItemBuffer):
        drawn = buffer.sample(state, key, BATCH)
        fresh = drawn.data.replace(obs=None, reward=2 * drawn.data.reward, extras=drawn.data.obs)
        state = buffer.overwrite(state, drawn.ids, fresh)
        return buffer.update_priorities(state, drawn.ids, drawn.data.reward), buffer.get(state, drawn.ids).data
    state = buffer.end_episodes(state, step.truncated)
    drawn = (buffer.sample_steps if isinstance(buffer, jxr.EpisodeBuffer) else buffer.sample)(state, key, BATCH)
    extras = jax.tree.map(lambda leaf: jnp.ones((BATCH, *leaf.shape), leaf.dtype), state.store.spec().extras)
    last = buffer.extent(state, drawn.ids).after
    state = buffer.overwrite(state, drawn.ids, offsets=last, **written(buffer, reward=drawn.weights, extras=extras))
    batch, window = buffer.get(state, drawn.ids), buffer.read(state, drawn.ids, range(-1, 1), pad="edge")
    goals = None
    if hasattr(buffer, "sample_goals") and getattr(buffer, "boundary", None) != "cross":
        goals = buffer.sample_goals(state, key, drawn.ids, discount=0.9).obs
        if isinstance(buffer, jxr.TransitionBuffer):
            batch = buffer.relabel(state, batch, lambda step, goal: step.replace(obs=goal), goals, where=last > 1)
    state = buffer.overwrite(state, drawn.ids, offsets=range(-1, 1), **written(buffer, action=window.data.action + 1))
    state = buffer.update_priorities(state, drawn.ids, window.data.reward[:, 0])
    return state, (batch.data.replace(action=None), window, goals)


def looped(buffer, seeds=()):
    """Three such steps in a `scan`, under `vmap` if there are seeds."""

    def run(state, step, key):
        return jax.lax.scan(lambda state, key: whole_step(buffer, state, step, key), state, jax.random.split(key, 3))

    return jax.vmap(run) if seeds else run
