"""The DQN example whole, on our buffer and on flashbax."""

import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.on_flashbax import make_flashbax, transitions, weights
from benchmarks.timing import Scanned, micros, print_table, race, ratio
from benchmarks.workloads import Workload

FIELDS = "obs", "action", "reward", "next_obs", "terminated", "truncated"
ITERATIONS = 500  # in one compiled call


class OnFlashbax:
    """The four calls that the agent makes, with the glue that flashbax needs behind them."""

    def __init__(self, ours, batch_size):
        self.w = Workload(True, (4,), capacity=ours.capacity, envs=ours.num_envs, batch=batch_size, n_step=ours.n_step)
        self.buffer, self.epsilon = make_flashbax(self.w, ours.n_step), ours.sampler.epsilon

    def init(self, example):
        leaves = {name: getattr(example, name) for name in FIELDS}
        state = self.buffer.init({name: jnp.zeros(leaf.shape, leaf.dtype) for name, leaf in leaves.items()})
        return jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype), state)

    def add(self, state, step):
        return self.buffer.add(state, {name: getattr(step, name)[:, None] for name in FIELDS})

    def sample(self, state, key, batch_size, *, beta):
        sample = self.buffer.sample(state, key)
        data = types.SimpleNamespace(**transitions(self.w, sample.experience))
        importance = jnp.where(self.buffer.can_sample(state), weights(sample.probabilities, beta), 0)
        return types.SimpleNamespace(data=data, discount=data.discount, weights=importance, ids=sample.indices)

    def update_priorities(self, state, ids, td_errors):
        return self.buffer.set_priorities(state, ids, jnp.abs(td_errors) + self.epsilon)


def dqn(rounds: int) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    import dqn as example

    def contender(on_flashbax):
        agent = example.DQN("CartPole-v1", 20_000)
        if on_flashbax:
            agent.buffer = OnFlashbax(agent.buffer, example.BATCH_SIZE)
        state = jax.jit(agent.init)(jax.random.key(0))
        return Scanned(lambda s, x: (agent.step(s, x[1], x[0]), None), state, jnp.arange(ITERATIONS))

    times = race({"ours": contender(False), "flashbax": contender(True)}, 2 * rounds)
    row = {f"{name} µs an iteration": f"{micros(seconds):.0f}" for name, seconds in times.items()}
    print_table("The DQN example", [row | {"against flashbax": f"{ratio(times['flashbax'], times['ours']):.2f}x"}])
