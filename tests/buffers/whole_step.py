"""One step that makes every call which must be in place, for the checks on a CPU, a TPU and a GPU."""

import jax
import jax.numpy as jnp

import jaxreplay as jxr

ENVS, BATCH, PRIORITIZED = 4, 16, jxr.Prioritized()


def every_buffer(capacity):
    envs = {"num_envs": ENVS}
    stacks = envs | {"frame_stack": 4, "sampler": PRIORITIZED}
    return {
        "item": jxr.ItemBuffer(capacity),
        "item-prioritized": jxr.ItemBuffer(capacity, sampler=jxr.Prioritized(max_over="buffer")),
        "uniform": jxr.TransitionBuffer(capacity, **envs),
        "rainbow": jxr.TransitionBuffer(capacity, n_step=3, horizon=2, compact=True, **stacks),
        "sequence": jxr.SequenceBuffer(capacity, 4, stride=2, frame_padding="edge", **stacks),
        "cross": jxr.SequenceBuffer(capacity, 4, boundary="cross", compact=True, **envs),
        "episode": jxr.EpisodeBuffer(capacity, 8, sampler=PRIORITIZED, **envs),
        "rollout": jxr.RolloutBuffer(capacity // ENVS, **envs),
    }


def arguments(buffer, obs, seeds=()):
    """An abstract state, step and key for `whole_step`. `obs` serves as the extras too."""
    example = jxr.Transition(obs, 0, 0.0, obs, terminated=False, truncated=False, extras=obs)
    step = jax.eval_shape(lambda x: jax.tree.map(lambda leaf: jnp.stack([leaf] * ENVS), x), example)
    one = jax.eval_shape(buffer.init, example), step, jax.eval_shape(jax.random.key, 0)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*seeds, *leaf.shape), leaf.dtype), one)


def whole_step(buffer, state, step, key):
    """What is overwritten does not depend on the batch's own reading of that field, which is the hard case."""
    state = buffer.add(state, step)
    if isinstance(buffer, jxr.RolloutBuffer):
        return buffer.add_at(state, step, step.action[0]), buffer.size(state)
    if isinstance(buffer, jxr.ItemBuffer):
        batch = buffer.sample(state, key, BATCH)
        state = buffer.overwrite(state, batch.ids, batch.data.replace(obs=None, extras=batch.data.obs))
        return buffer.update_priorities(state, batch.ids, batch.data.reward), batch
    state = buffer.end_episodes(state, step.truncated)
    batch = (
        buffer.sample_steps(state, key, BATCH)
        if isinstance(buffer, jxr.EpisodeBuffer)
        else buffer.sample(state, key, BATCH)
    )
    extent = buffer.extent(state, batch.ids)
    extras = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf[0], (BATCH, *leaf.shape[1:])), step.extras)
    state = buffer.overwrite(state, batch.ids, offsets=extent.after, reward=batch.weights, extras=extras)
    window = buffer.read(state, batch.ids, range(-1, 1), pad="edge")
    state = buffer.overwrite(state, batch.ids, offsets=range(-1, 1), action=window.data.action + 1)
    return buffer.update_priorities(state, batch.ids, window.data.reward[:, 0]), (batch, window)


def looped(buffer, seeds=()):
    """Three such steps in a `scan`, under `vmap` if there are seeds."""

    def run(state, step, key):
        return jax.lax.scan(lambda state, key: whole_step(buffer, state, step, key), state, jax.random.split(key, 3))

    return jax.vmap(run) if seeds else run
