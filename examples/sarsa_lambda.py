"""Tabular SARSA(lambda) in a maze: traces, a learning rate for each state-action pair, fading exploration.

Each step costs 1, so the shortest path, of 14 steps, has the return -14.
"""

import common
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr

MAZE = np.array(
    [
        list(".......#G"),
        list("..#....#."),
        list("S.#....#."),
        list("..#......"),
        list(".....#..."),
        list("........."),
    ]
)
MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])
START, GOAL = (MAZE.ravel().tolist().index(mark) for mark in "SG")
CELLS, ACTIONS = jxr.Discrete(MAZE.size), jxr.Discrete(len(MOVES))
LAMBDA = 0.6  # there is no discount, so this alone makes the traces fade


def move(cell, action):
    """The cell that an action leads to. A wall or an edge leaves the agent where it is."""
    place = jnp.stack(jnp.unravel_index(cell, MAZE.shape)) + jnp.asarray(MOVES)[action]
    target = jnp.ravel_multi_index(tuple(place), MAZE.shape, mode="clip")
    return jnp.where(jnp.asarray(MAZE == "#").ravel()[target], cell, target)


class State(flax.struct.PyTreeNode):
    q: jax.Array
    traces: jax.Array
    visits: jxr.ParameterState
    episodes: jxr.EpisodeTrackerState
    cell: jax.Array
    action: jax.Array


class Sarsa:
    def __init__(self, iterations):
        self.shape = CELLS.size + ACTIONS.size
        self.trace = jxr.EligibilityTrace(self.shape, "replacing")
        self.rate = jxr.DecayParameter(0.5, exp=0.3, shape=self.shape)
        self.epsilon = jxr.LinearParameter(0.3, 0.0, max(iterations * 4 // 5, 1)).schedule
        self.tracker = jxr.EpisodeTracker()

    def init(self, key):
        tables = jnp.zeros(self.shape), self.trace.init(), self.rate.init()
        return State(*tables, self.tracker.init(0.0), jnp.int32(START), ACTIONS.sample(key))

    def step(self, state, key, i):
        pair = state.cell, state.action
        reached, reward = move(*pair), -1.0
        done = reached == GOAL
        cell = jnp.where(done, START, reached)
        action = common.epsilon_greedy(key, state.q[cell], self.epsilon(i))
        td_error = reward + jnp.where(done, 0.0, state.q[cell, action]) - state.q[pair]

        traces, visits = self.trace.update(state.traces, pair), self.rate.update(state.visits, pair)
        q = state.q + self.rate.read(visits) * traces * td_error
        traces = self.trace.reset(self.trace.decay(traces, LAMBDA), done)
        return State(q, traces, visits, self.tracker.update(state.episodes, reward, done=done), cell, action)

    def score(self, state):
        finished = self.tracker.read(state.episodes)
        return jnp.where(finished.count > 0, finished.total, jnp.nan)


def evaluate(q):
    """The greedy policy's return. It is cut off after as many steps as there are cells."""

    def step(cell, _):
        return jnp.where(cell == GOAL, cell, move(cell, q[cell].argmax())), cell != GOAL

    return -jax.lax.scan(step, jnp.int32(START), length=CELLS.n)[1].sum()


def main():
    args = common.parser(__doc__, name="sarsa_lambda", iterations=50_000).parse_args()
    agent = Sarsa(args.iterations)
    states, iterations, scores = common.train(agent.init, agent.step, agent.score, args)
    common.report(args, "SARSA(λ) in a maze", iterations, scores, jax.jit(jax.vmap(evaluate))(states.q))


if __name__ == "__main__":
    main()
