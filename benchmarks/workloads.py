"""The workloads, the steps that they feed to every contender, and jaxreplay's side of each."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from benchmarks.network import initial_weights, learn

GAMMA, ALPHA, BETA, EPSILON = 0.99, 0.6, 0.4, 1e-6
STEPS = 64  # in one compiled call
ENDING = 1 / 500  # the chance that a step terminates, and again that it is truncated


@dataclasses.dataclass(frozen=True)
class Workload:
    prioritized: bool = False
    obs_shape: tuple[int, ...] = (32,)
    obs_dtype: str = "float32"
    capacity: int = 2**20
    envs: int = 64
    batch: int = 256
    n_step: int = 1
    stack: int = 1
    compact: bool = False
    length: int | None = None  # of sequences
    any_pytree: bool = False  # a `TrajectoryBuffer` of steps without `next_obs`, which is the following step's `obs`
    seeds: int = 1  # more than one run under `vmap`
    peer_device: str | None = None  # that flashbax is told it runs on; by default the real one

    @property
    def rows(self) -> int:
        return self.capacity // self.envs


WORKLOADS = {
    "uniform": Workload(),
    "uniform, compact": Workload(compact=True),
    "uniform, 4,096 environments": Workload(envs=4096, batch=1024),
    "prioritized": Workload(prioritized=True),
    "prioritized 3-step": Workload(prioritized=True, n_step=3),
    "Rainbow, compact": Workload(True, (84, 84), "uint8", 2**16, envs=8, batch=32, n_step=3, stack=4, compact=True),
    "sequences, uniform": Workload(length=64, batch=32),
    "sequences, prioritized": Workload(prioritized=True, length=64, batch=32),
    "trajectories, uniform": Workload(length=64, batch=32, any_pytree=True),
    "trajectories, prioritized": Workload(prioritized=True, length=64, batch=32, any_pytree=True),
}
LARGE_BATCHES = {
    "batches of 8,192, uniform": Workload(batch=8192),
    "batches of 8,192, prioritized": Workload(prioritized=True, batch=8192),
    "uniform, 32 seeds": Workload(obs_shape=(8,), capacity=2**18, seeds=32),
}
QUEUE = Workload(envs=256)  # a step adds as many entries as it takes


def make_steps(w: Workload, count: int) -> jxr.Transition:
    """`[count, envs]` steps that follow each other, also from the last to the first."""
    rng, leading = np.random.default_rng(0), (count, w.envs)
    obs, final = rng.integers(0, 256, (2, *leading, *w.obs_shape), np.uint8).astype(w.obs_dtype)
    terminated, truncated = rng.random((2, *leading)) < ENDING
    ended = (terminated | truncated).reshape(leading + (1,) * len(w.obs_shape))
    action, reward = rng.integers(0, 4, leading, np.int32), rng.standard_normal(leading, np.float32)
    next_obs = np.where(ended, final, np.roll(obs, -1, 0))
    return jax.device_put(jxr.Transition(obs, action, reward, next_obs, terminated=terminated, truncated=truncated))


def fill(extend, state, w: Workload):
    """The state after more steps than it holds, from `extend(state, steps of [T, envs])`."""
    count = min(w.rows // 2, max(STEPS, 2**20 // w.envs // int(np.prod(w.obs_shape))))
    steps, extend = make_steps(w, count), jax.jit(extend, donate_argnums=0)
    for _ in range(w.rows // count + 2):
        state = extend(state, steps)
    return state


def make_buffer(w: Workload, **sampler_settings) -> jxr.Buffer:
    sampler = jxr.Prioritized(ALPHA, BETA, EPSILON, **sampler_settings) if w.prioritized else jxr.Uniform()
    if w.any_pytree:
        return jxr.TrajectoryBuffer(w.capacity, w.length + 1, num_envs=w.envs, sampler=sampler)
    shared = {"num_envs": w.envs, "frame_stack": w.stack, "compact": w.compact, "sampler": sampler}
    if w.length:
        return jxr.SequenceBuffer(w.capacity, w.length, boundary="cross", **shared)
    return jxr.TransitionBuffer(w.capacity, n_step=w.n_step, gamma=GAMMA, **shared)


def example(w: Workload) -> jxr.Transition:
    return jax.tree.map(lambda leaf: leaf[0, 0], make_steps(w, 1))


def ours(w: Workload, buffer=None, sample=None, learner=learn):
    """A step that adds, samples, learns and updates priorities, and a full state and the weights for it."""
    buffer = buffer or make_buffer(w)
    sample = sample or (lambda state, key: buffer.sample(state, key, w.batch))

    def stored(steps):
        return steps.replace(next_obs=None) if w.any_pytree else steps

    def step(carry, inputs):
        state = buffer.add(carry[0], stored(inputs[0]))
        batch = sample(state, inputs[1])
        data, importance = batch.data, batch.weights if w.prioritized else 1.0
        if w.any_pytree:
            data = jax.tree.map(lambda leaf: leaf[:, :-1], data).replace(next_obs=data.obs[:, 1:])
        weights, errors = learner(carry[1], data.obs, data.reward, data.next_obs, importance)
        return (buffer.update_priorities(state, batch.ids, errors), weights), batch.replace(data=data)

    state = fill(lambda state, steps: buffer.extend(state, stored(steps)), buffer.init(stored(example(w))), w)
    return step, (state, initial_weights())


def over_seeds(step, state, seeds: int):
    if seeds == 1:
        return step, state

    def mapped(states, inputs):
        return jax.vmap(lambda state, key: step(state, (inputs[0], key)))(states, jax.random.split(inputs[1], seeds))

    return mapped, jax.tree.map(lambda leaf: jnp.stack([leaf] * seeds), state)


def network_alone(w: Workload):
    """The update on a batch that is always there, which is the part of a step that no buffer can save."""
    steps = (w.batch, w.length) if w.length else (w.batch,)
    obs = jnp.ones((*steps, *[w.stack] * (w.stack > 1), *w.obs_shape), w.obs_dtype)

    def step(carry, _):
        return (learn(*carry)[0], *carry[1:]), None

    return step, (initial_weights(), obs, jnp.ones(steps), obs + 1)


def our_queue(w: Workload = QUEUE):
    queue = jxr.Queue(w.capacity)
    return lambda state, inputs: queue.take(queue.add(state, inputs[0]), w.batch), queue.init(example(w))


def with_network(step, state):
    """The step, and then one update of a 32 x 16 layer on its batch."""

    def both(carry, inputs):
        state, batch = step(carry[0], inputs)
        data = batch.data if isinstance(batch, jxr.Batch) else batch.experience
        return (state, learn(carry[1], data.obs, data.reward, data.next_obs)[0]), batch

    return both, (state, initial_weights())
