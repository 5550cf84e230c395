"""Ape-X on Ray: actors in processes of their own send CartPole's steps to two replay shards, and one learner draws.

Each shard keeps the rows drawn at a fixed ratio to the steps added. Kill an actor or a shard by the process id that is
printed, and it comes back.
"""

import argparse
import itertools
import os
import tempfile
import uuid
from pathlib import Path

import apex_ray
import apex_shard
import common
import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import ray
from flax.training.train_state import TrainState
from tqdm import tqdm

import jaxreplay as jxr
from jaxreplay.interop.gymnasium import GymnasiumEnv

ENV, SHARDS, N_STEP, GAMMA = "CartPole-v1", 2, 3, 0.99
CHUNK = 50  # steps that an actor sends at once
UPDATES, BATCH_SIZE = 8, 128  # of one iteration, which is one draw from one shard
SAMPLES_PER_INSERT = 8


def q_network():
    hidden = [layer for _ in range(2) for layer in (nn.Dense(64), nn.LayerNorm(), nn.relu)]
    return nn.Sequential([*hidden, nn.Dense(2)])


def chosen(q_values, action):
    return jnp.take_along_axis(q_values, action[:, None], 1)[:, 0]


def make_buffer(num_envs):
    sampler = jxr.Prioritized(alpha=0.6, epsilon=1e-3)
    return jxr.TransitionBuffer(2**16, n_step=N_STEP, gamma=GAMMA, num_envs=num_envs, sampler=sampler, min_size=500)


@ray.remote(num_cpus=0)
class Board:
    """Where the learner leaves its parameters, and the actors their returns and news."""

    def __init__(self, params):
        self.params, self.totals, self.news = params, [], []

    def report(self, totals=(), news=()):
        self.totals += totals
        self.news += news
        return self.params

    def publish(self, params):
        gathered, self.params, self.totals, self.news = (self.totals, self.news), params, [], []
        return gathered


@ray.remote(num_cpus=1, max_retries=-1)
def act(index, epsilon, seed, shard, board):
    """Plays for ever. If its process dies, Ray calls it again in another."""
    jax.config.update("jax_platforms", "cpu")
    env, q, sender = GymnasiumEnv(gymnasium.make(ENV)), q_network().apply, uuid.uuid4()
    rng = np.random.default_rng([seed, index, sender.int])  # a restarted actor must not repeat itself
    greedy = jax.jit(lambda params, obs: q(params, obs).argmax())

    @jax.jit
    def td_errors(params, steps):
        flags = {"terminated": steps.terminated, "truncated": steps.truncated}
        targets = jxr.n_step_returns(steps.reward, q(params, steps.next_obs).max(-1), **flags, gamma=GAMMA, n=N_STEP)
        return targets - chosen(q(params, steps.obs), steps.action)

    obs, _ = env.reset(seed=int(rng.integers(2**30)))
    total, totals, news = 0.0, [], [f"actor {index} is process {os.getpid()}"]
    for number in itertools.count():
        params = jax.device_put(ray.get(board.report.remote(totals, news)))
        chunk, totals, news = [], [], []
        for _ in range(CHUNK):
            step = env.step(int(rng.integers(2) if rng.random() < epsilon else greedy(params, obs)))
            obs, total = step.obs, total + step.transition.reward
            chunk.append(step.transition.replace(extras={"process": os.getpid()}))
            if step.reset:
                totals.append(total)
                total = 0.0
        steps = jax.tree.map(lambda *leaves: np.stack(leaves), *chunk)
        # Waiting for the answer keeps the chunks in order, and holds this actor back while the learner is behind.
        ray.get(shard.extend.remote(index // SHARDS, steps, np.asarray(td_errors(params, steps)), sender, number))


@jax.jit
def update(learner, target_params, batches):
    """One step of double DQN for each of the batches. It also gives their TD errors."""
    q = learner.apply_fn

    def loss(params, target_params, batch):
        step = batch.data
        value = chosen(q(target_params, step.next_obs), q(params, step.next_obs).argmax(-1))
        errors = step.reward + batch.discount * value - chosen(q(params, step.obs), step.action)
        return jnp.mean(batch.weights * optax.huber_loss(errors)), errors

    def one(carry, batch):
        learner, target_params = carry
        grads, errors = jax.grad(loss, has_aux=True)(learner.params, target_params, batch)
        learner = learner.apply_gradients(grads=grads)
        return (learner, optax.incremental_update(learner.params, target_params, 0.02)), errors

    return jax.lax.scan(one, (learner, target_params), batches)


def train(args, folder):
    """The learned parameters, and the curve: about how many steps had been played, and the actors' mean returns."""
    example = GymnasiumEnv(gymnasium.make(ENV)).example().replace(extras={"process": 0})
    network = q_network()
    params = target_params = network.init(jax.random.key(args.seed), np.zeros(example.obs.shape, np.float32))
    rate = jxr.LinearParameter(1e-3, 0.0, args.iterations * UPDATES).schedule
    optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(rate))
    learner = TrainState.create(apply_fn=network.apply, params=params, tx=optimizer)

    ratio = {"samples_per_insert": SAMPLES_PER_INSERT, "tolerance": 2 * UPDATES * BATCH_SIZE}
    buffers = [make_buffer(len(range(i, args.actors, SHARDS))) for i in range(SHARDS)]
    shards = [
        apex_shard.start(buffer, example, folder / f"shard-{i}", seed=args.seed * SHARDS + i, **ratio)
        for i, buffer in enumerate(buffers)
    ]
    board = Board.remote(jax.device_get(params))
    epsilons = np.geomspace(0.4, 0.02, args.actors)  # each actor explores at a rate of its own
    actors = [act.remote(i, epsilon, args.seed, shards[i % SHARDS], board) for i, epsilon in enumerate(epsilons)]

    def draw(shard, iteration):
        return shard.sample.remote((UPDATES, BATCH_SIZE), beta=0.4 + 0.6 * iteration / args.iterations)

    draws, lives, curve = [draw(shard, 0) for shard in shards], [None] * SHARDS, []
    for i in (bar := tqdm(range(1, args.iterations + 1))):
        turn = i % SHARDS
        ray.get(ray.wait([*actors, draws[turn]])[0])  # an actor ends only with an error, which this raises
        life, batches = ray.get(draws[turn])
        draws[turn] = draw(shards[turn], i)
        (learner, target_params), errors = update(learner, target_params, batches)
        shards[turn].update_priorities.remote(life, batches.ids, np.asarray(errors))

        totals, news = ray.get(board.publish.remote(jax.device_get(learner.params)))
        if life != lives[turn]:
            lives[turn] = life
            news.append(f"shard {turn} is process {life['process']}, and started with {life['restored']} items")
        if i % args.save_every == 0 or i == args.iterations:
            ray.get([shard.save.remote() for shard in shards])
            news.append(f"saved the shards at iteration {i}")
        for line in news:
            bar.write(line)
        if totals:
            curve.append((i * UPDATES * BATCH_SIZE // SAMPLES_PER_INSERT, np.mean(totals)))
            bar.set_postfix_str(f"return {np.mean(totals):.4g}", refresh=False)
    return learner.params, np.reshape(curve, (-1, 2))


def evaluate(params):
    """The greedy policy's mean return over 100 episodes."""
    envs, q = GymnasiumEnv(gymnasium.make_vec(ENV, 100)), jax.jit(q_network().apply)
    obs, _ = envs.reset(seed=1234)
    totals, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while running.any():
        step = envs.step(np.asarray(q(params, obs)).argmax(-1))
        obs, totals = step.obs, totals + running * step.transition.reward
        running &= ~(step.transition.terminated | step.transition.truncated)
    return totals.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--address", help="of a Ray cluster to join; without it, a local one is started")
    parser.add_argument("--actors", type=common.positive, default=4, help="processes that play")
    parser.add_argument("--seed", type=int, default=0, help="of the network and the draws; no two runs are the same")
    parser.add_argument("--iterations", type=common.positive, default=1500, help=f"each makes {UPDATES} updates")
    parser.add_argument("--checkpoints", help="a folder that the shards start from and save to; else a temporary one")
    parser.add_argument("--save-every", type=common.positive, default=250, help="iterations between checkpoints")
    parser.add_argument("--plot", default="apex.png", help="where the curve goes")
    args = parser.parse_args()
    if args.actors < SHARDS:
        parser.error(f"--actors: each of the {SHARDS} shards needs one, got {args.actors}.")
    if args.address and not args.checkpoints:
        parser.error("--address: a shard may restart on any machine, so give --checkpoints a folder that all share.")

    with tempfile.TemporaryDirectory() as temporary, apex_ray.cluster(args.address, args.actors + SHARDS):
        params, curve = train(args, Path(args.checkpoints or temporary).absolute())
    common.report(args, f"Ape-X on {ENV}", curve[:, 0], curve[:, 1:], [evaluate(params)])


if __name__ == "__main__":
    main()
