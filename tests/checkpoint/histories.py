"""Stream buffers after twelve histories each. `tests/data/format-*-streams` are `build()`, saved.

The histories differ in where episodes end, and so in what the oldest held step belongs to.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr

SAMPLER = jxr.Prioritized(1.0, 1.0, 0.0)
BUFFERS = {
    "episode": jxr.EpisodeBuffer(14, 3, num_envs=2),
    "stacked": jxr.EpisodeBuffer(24, 4, num_envs=2, frame_stack=3, compact=True, sampler=SAMPLER),
    "transition": jxr.TransitionBuffer(16, n_step=3, num_envs=2, frame_stack=3, sampler=SAMPLER),
    "cross": jxr.SequenceBuffer(16, 3, stride=2, boundary="cross", num_envs=2),
}
LENGTHS = np.array([1, 2, 3, 4, 5, 6, 7, 9, 10, 13, 17, 99], np.int32)  # of each history's episodes


def steps(length, start, stop):
    """`[stop - start, 2]` steps, and a mask by which the second environment takes too few to fill its ring."""
    time = jnp.arange(start, stop)[:, None] + jnp.zeros((1, 2), int)
    ends, obs = time % length == length - 1, jnp.tile(time[..., None] + 1, (1, 1, 70)).astype(jnp.uint8)
    extras = {"key": jax.vmap(jax.vmap(jax.random.key))(time), "half": time.astype(jnp.bfloat16)}
    flags = {"terminated": ends & (time % 2 == 0), "truncated": ends & (time % 4 > 0)}
    data = jxr.Transition(obs, time, time, obs + 1, **flags, extras=extras)
    return data, (time < 5) | (time >= 20) | (jnp.arange(2) == 0)[None]


def live(buffer, length):
    data, mask = steps(length, 0, 20)
    state = buffer.init(jax.tree.map(lambda leaf: leaf[0, 0], data))
    return buffer.extend(state, data, mask=mask, priorities=data.action + 1)


def build():
    return {name: jax.vmap(lambda length, b=buffer: live(b, length))(LENGTHS) for name, buffer in BUFFERS.items()}


def joined(mesh):
    """A state for each of four devices, which `shard_map` concatenates as it has no scalar leaf."""
    buffer, rows = jxr.ItemBuffer(4), jax.sharding.PartitionSpec(*mesh.axis_names)
    fill = jax.shard_map(lambda x: buffer.extend(buffer.init(x[0]), x), mesh=mesh, in_specs=rows, out_specs=rows)
    return jax.jit(fill)(jax.device_put(np.arange(48).reshape(24, 2), jax.NamedSharding(mesh, rows)))
