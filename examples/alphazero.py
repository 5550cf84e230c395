"""AlphaZero with Gumbel search (Danihelka et al., 2022) on Pgx's Connect Four, as one compiled loop.

A game of self-play opens with eight random moves, and then takes 16 simulations for each. It is cut off at a limit of
moves. It then has no outcome, so it teaches the policy and not the value. Each iteration also searches 16 stored
positions again, and writes the better policies back.

The network is judged without search: it plays its likeliest legal move against a player who moves at random.
"""

import common
import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import mctx
import optax
import pgx
from flax.training.train_state import TrainState

import jaxreplay as jxr

GAME = pgx.make("connect_four")
NUM_ENVS, REANALYSED, SIMULATIONS, BATCH_SIZE, WIDTH = 64, 16, 16, 256, 64
OPENING = 8  # how many moves of each game are random, or self-play would settle on a few games


def start(key):
    position = GAME.init(key)
    return position, position  # the whole position is the observation, so that a search can start from a stored one


def move(key, position, action):
    """One move, with the reward of the player who makes it."""
    after = GAME.step(position, action, key)
    return after, after, after.rewards[position.current_player], after.terminated


def only_legal(logits, position):
    return jnp.where(position.legal_action_mask, logits, -1e9)


def random_moves(key, positions):
    return jax.random.categorical(key, only_legal(0.0, positions))


def around_moves(board):
    """For each column of a `[6, 7, 2]` board, the cells within three of where a piece would land."""
    landings = jnp.maximum(5 - board.sum((0, 2)), 0), jnp.arange(7)  # row 5 is the bottom
    cells = jnp.pad(board, ((3, 3), (3, 3), (0, 0)), constant_values=True)  # beyond the edge, both players have a piece
    return jax.vmap(lambda *corner: jax.lax.dynamic_slice(cells, (*corner, 0), (7, 7, 2)).ravel())(*landings)


class Network(nn.Module):
    """All columns share its weights, so it learns from few games."""

    @nn.compact
    def __call__(self, position):
        """The logits and the value of each position, for the player who is to move."""
        x = jax.vmap(around_moves)(position.observation).astype(jnp.float32)
        x = nn.relu(nn.Dense(WIDTH)(nn.relu(nn.Dense(WIDTH)(x))))
        return only_legal(nn.Dense(1)(x)[..., 0], position), nn.tanh(nn.Dense(1)(x.mean(1)))[:, 0]


class State(flax.struct.PyTreeNode):
    learner: TrainState
    replay: jxr.BufferState
    env: jxr.AutoResetState


class AlphaZero:
    def __init__(self, iterations, max_moves):
        self.envs, self.network = jxr.AutoReset(start, move, num_envs=NUM_ENVS, max_steps=max_moves), Network()
        # The players take turns, so with gamma=-1 a step's return is the outcome for the one who moved.
        self.buffer = jxr.EpisodeBuffer(NUM_ENVS * 1024, max_moves, gamma=-1, num_envs=NUM_ENVS, min_size=NUM_ENVS)
        self.optimizer = optax.adam(jxr.LinearParameter(3e-3, 3e-4, iterations).schedule)

    def init(self, key):
        env_key, network_key = jax.random.split(key)
        env = self.envs.reset(env_key)
        params = self.network.init(network_key, env.obs)
        learner = TrainState.create(apply_fn=self.network.apply, params=params, tx=self.optimizer)
        replay = self.buffer.init(self.envs.example(0).replace(extras={"policy": jnp.zeros(GAME.num_actions)}))
        return State(learner, replay, env)

    def search(self, params, key, positions):
        def expand(params, key, actions, positions):
            after, _, reward, terminated = jax.vmap(move, (None, 0, 0))(key, positions, actions)
            logits, value = self.network.apply(params, after)
            discount, value = jnp.where(terminated, 0.0, -1.0), jnp.where(terminated, 0.0, value)
            return mctx.RecurrentFnOutput(reward=reward, discount=discount, prior_logits=logits, value=value), after

        logits, value = self.network.apply(params, positions)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=positions)
        return mctx.gumbel_muzero_policy(params, key, root, expand, SIMULATIONS, ~positions.legal_action_mask)

    def loss(self, params, batch):
        logits, value = self.network.apply(params, batch.data.obs)
        policy_loss = optax.softmax_cross_entropy(logits, batch.data.extras["policy"])
        value_loss = jnp.where(batch.episode_terminated, (value - batch.returns) ** 2, 0)
        return jnp.mean(batch.weights * (policy_loss + value_loss))

    def step(self, state, key, i):
        play_key, opening_key, env_key, old_key, reanalyse_key, sample_key = jax.random.split(key, 6)
        params, positions = state.learner.params, state.env.obs
        found = self.search(params, play_key, positions)
        opening = positions.observation.sum((1, 2, 3)) < OPENING
        action = jnp.where(opening, random_moves(opening_key, positions), found.action)
        env, step = self.envs.step(state.env, env_key, action)
        replay = self.buffer.add(state.replay, step.replace(extras={"policy": found.action_weights}))

        # A step's id names its game, so without the offsets every write would go to a game's first move.
        old = self.buffer.sample_steps(replay, old_key, REANALYSED)
        policy = self.search(params, reanalyse_key, old.data.obs).action_weights
        replay = self.buffer.overwrite(replay, old.ids, offsets=old.offsets, extras={"policy": policy})

        grads = jax.grad(self.loss)(params, self.buffer.sample_steps(replay, sample_key, BATCH_SIZE))
        return State(state.learner.apply_gradients(grads=grads), replay, env)

    def against_random(self, params, games):
        """The network's reward in each of some whole games. It moves first in half of them."""

        def turn(carry):
            positions, key, rewards = carry
            key, move_key = jax.random.split(key)
            best = self.network.apply(params, positions)[0].argmax(-1)
            random = random_moves(move_key, positions)
            positions = jax.vmap(GAME.step)(positions, jnp.where(positions.current_player == side, best, random))
            return positions, key, rewards + positions.rewards[jnp.arange(games), side]  # a finished game pays no more

        start_key, key = jax.random.split(jax.random.key(1234))
        positions = jax.vmap(GAME.init)(jax.random.split(start_key, games))
        side = (positions.current_player + jnp.arange(games)) % 2
        return jax.lax.while_loop(lambda carry: ~carry[0].terminated.all(), turn, (positions, key, jnp.zeros(games)))[2]

    def score(self, state):
        return self.against_random(state.learner.params, 100).mean()

    def evaluate(self, state):
        """The rewards of 2,000 games, and the share of the stored games that were cut off."""
        steps = self.buffer.history(state.replay).data
        cut_off = steps.truncated.sum() / jnp.maximum((steps.truncated | steps.terminated).sum(), 1)
        return self.against_random(state.learner.params, 2000), cut_off


def main():
    parser = common.parser(__doc__, name="alphazero", iterations=1500)
    parser.add_argument("--max-moves", type=common.positive, default=30, help="in self-play; default: %(default)s")
    args = parser.parse_args()
    agent = AlphaZero(args.iterations, args.max_moves)
    states, iterations, scores = common.train(agent.init, agent.step, agent.score, args)
    rewards, cut_off = jax.jit(jax.vmap(agent.evaluate))(states)
    for seed, (lost, cut) in enumerate(zip((rewards < 0).mean(1), cut_off, strict=True), args.seed):
        print(f"seed {seed}: lost {lost:.2%} against a random player; {cut:.1%} of the stored games were cut off")
    common.report(args, "AlphaZero on Connect Four", iterations * NUM_ENVS, scores, rewards.mean(1))


if __name__ == "__main__":
    main()
