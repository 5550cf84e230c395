"""Behaviour cloning of action chunks, from demonstrations on disk: `Demonstrations`, `OnDisk` and prefetched batches.

Without --dataset it records a scripted controller that steers a dot to a goal, which the clone sees only in pixels,
and reports the return of each. A dataset of your own has no simulator here, so it gets only the error of the clone's
actions on the episodes that were held out, which are the last tenth. Nothing is downloaded.
"""

import argparse
import math
import tempfile
from pathlib import Path

import common
import flax.linen as nn
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jaxreplay as jxr
from jaxreplay import datasets

CHUNK, EXECUTED, BATCH_SIZE = 8, 4, 64  # of each chunk of actions, the clone executes the first few
PIXELS, HORIZON, SPEED = 32, 40, 0.08
LARGEST_IMAGE = 96


def observe(position, goal):
    """The dot is red and the goal is green, in a square from -1 to 1."""
    grid = jnp.stack(jnp.meshgrid(*[jnp.linspace(-1, 1, PIXELS)] * 2), -1)
    red, green = (jnp.exp(-40 * jnp.square(grid - centre).sum(-1)) for centre in (position, goal))
    return {"image": (255 * jnp.stack([red, green, 0 * red], -1)).astype(jnp.uint8), "position": position}


def controller(position, goal):
    """It knows where the goal is, and plans one action at a time."""
    return (4 * (goal - position)).clip(-1, 1)[None]


def run_episodes(plan, key, count):
    """Observations, actions and rewards `[count, HORIZON]`. Each step within 0.1 of the goal earns 1."""

    def episode(key):
        position, goal = jax.random.uniform(key, (2, 2), minval=-0.8, maxval=0.8)

        def step(position, action):
            moved = (position + SPEED * action.clip(-1, 1)).clip(-1, 1)
            return moved, (observe(position, goal), action, jnp.float32(jnp.linalg.norm(moved - goal) < 0.1))

        def follow(position, _):
            return jax.lax.scan(step, position, plan(position, goal))

        _, rows = jax.lax.scan(follow, position, length=HORIZON // len(jax.eval_shape(plan, position, goal)))
        return jax.tree.map(lambda leaf: leaf.reshape(HORIZON, *leaf.shape[2:]), rows)

    return jax.device_get(jax.jit(jax.vmap(episode))(jax.random.split(key, count)))


def record(path, key, count):
    """Writes the controller's episodes in robomimic's layout."""
    obs, actions, rewards = run_episodes(controller, key, count)
    with h5py.File(path, "w") as file:
        for number in range(count):
            for name, rows in {"actions": actions, "rewards": rewards, **{f"obs/{k}": obs[k] for k in obs}}.items():
                file[f"data/demo_{number}/{name}"] = rows[number]
    return path


def prepared(episode):
    """The episode with one vector for an action, and with every few pixels of a large image."""

    def shrunk(leaf):
        stride = math.ceil(max(leaf.shape[1:3]) / LARGEST_IMAGE) if leaf.ndim == 4 else None
        return leaf[:, ::stride, ::stride] if stride else leaf

    obs, next_obs = jax.tree.map(shrunk, (episode.obs, episode.next_obs))
    return episode.replace(obs=obs, next_obs=next_obs, action=side_by_side(episode.action, np))


def side_by_side(tree, xp=jnp):
    return xp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)], 1, dtype=np.float32)


class Policy(nn.Module):
    """From standardized observations `[B]` to standardized actions `[B, CHUNK, size]`."""

    size: int

    @nn.compact
    def __call__(self, obs):
        x = side_by_side([self.keypoints(leaf) if leaf.ndim == 4 else leaf for leaf in jax.tree.leaves(obs)])
        for _ in range(2):
            x = nn.relu(nn.Dense(256)(x))
        return nn.Dense(CHUNK * self.size)(x).reshape(len(x), CHUNK, self.size)

    def keypoints(self, images):
        """Where each feature is, by a spatial softmax (Levine et al., 2016)."""
        x = nn.Conv(16, (3, 3))(nn.relu(nn.Conv(16, (4, 4), 2)(images)))
        grid = jnp.stack(jnp.meshgrid(*(jnp.linspace(-2, 2, n) for n in x.shape[1:3]), indexing="ij"), -1)
        return jnp.einsum("bhwc,hwd->bcd", nn.softmax(x, (1, 2)), grid)


def first(obs):
    return jax.tree.map(lambda leaf: leaf[:, 0], obs)


def clone(replay, args):
    """Trains, and returns a function from observations `[B]` to chunks of actions, and the mean action."""
    sample = replay.sample(4 * BATCH_SIZE).data
    obs, action = first(sample.obs), sample.action[:, 0]
    # An image has one scale for each channel, and any other leaf one for each of its numbers.
    obs_mean, obs_std = (
        jax.tree.map(lambda leaf, f=f: f(jnp.float32(leaf), (0, 1, 2) if leaf.ndim == 4 else 0), obs)
        for f in (jnp.mean, jnp.std)
    )
    action_mean, action_std = action.mean(0), action.std(0) + 1e-3
    policy, optimizer = Policy(action.shape[1]), optax.adam(optax.cosine_decay_schedule(2e-3, args.iterations))

    def predict(params, obs):
        obs = jax.tree.map(lambda leaf, mean, std: (leaf - mean) / (std + 1e-3), obs, obs_mean, obs_std)
        return action_mean + action_std * policy.apply(params, obs)

    @jax.jit
    def update(params, moments, batch):
        def loss(params):
            errors = abs(predict(params, first(batch.data.obs)) - batch.data.action) / action_std
            return errors.mean(-1).mean(where=batch.mask)  # a chunk stops at its episode's end

        value, grads = jax.value_and_grad(loss)(params)
        changes, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, changes), moments, value

    params = jax.jit(policy.init)(jax.random.key(args.seed), obs)
    moments = optimizer.init(params)
    with replay.batches(BATCH_SIZE) as batches:
        for i in (bar := trange(args.iterations)):
            params, moments, value = update(params, moments, next(batches))
            if i % 50 == 0:
                bar.set_postfix_str(f"loss {value:.3f}", refresh=False)
    return jax.jit(lambda obs: predict(params, obs)), action_mean


def held_out_errors(episodes, act, mean_action):
    """The mean absolute error of the clone's next action, and that of the mean action."""
    errors = []
    for episode in map(prepared, episodes):
        for row, action in enumerate(episode.action):
            predicted = act(jax.tree.map(lambda leaf, row=row: leaf[row][None], episode.obs))
            errors.append(abs(np.stack([np.asarray(predicted)[0, 0], mean_action]) - action).mean(1))
    return np.mean(errors, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", help="a local LeRobot folder, or a file in robomimic's layout")
    parser.add_argument("--keys", nargs="+", help="the observations to learn from; default: all")
    parser.add_argument("--episodes", type=common.positive, default=400, help="to record; default: %(default)s")
    parser.add_argument("--iterations", type=common.positive, default=3000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", default=".", help="where the files lie until the run ends; default: %(default)s")
    args = parser.parse_args()
    record_key, test_key = jax.random.split(jax.random.key(args.seed))

    with tempfile.TemporaryDirectory(prefix="imitation-", dir=args.folder) as folder:
        path = args.dataset or record(Path(folder, "demos.hdf5"), record_key, args.episodes)
        try:
            if (count := len(datasets.Demonstrations(path, keys=args.keys))) < 2:
                raise ValueError("It takes two episodes to hold one out.")
        except (OSError, ValueError) as error:
            raise SystemExit(str(error)) from None
        demos = datasets.Demonstrations(path, keys=args.keys, episodes=range(kept := count * 9 // 10), progress=True)
        buffer = jxr.SequenceBuffer(max(demos.capacity, 2 * CHUNK), CHUNK, compact=True)
        with jxr.OnDisk(buffer, Path(folder, "replay"), seed=args.seed) as replay:
            for episode in demos:
                replay.extend(prepared(episode))
            act, mean_action = clone(replay, args)
        held_out = datasets.Demonstrations(path, keys=args.keys, episodes=range(kept, count))
        print(
            "held-out action error: clone {:.3f}, mean action {:.3f}".format(
                *held_out_errors(held_out, act, mean_action)
            )
        )

    def cloned(position, goal):
        obs = observe(position, goal)
        return act({key: obs[key][None] for key in args.keys or obs})[0, :EXECUTED]

    if args.dataset is None:
        returns = (run_episodes(plan, test_key, 200)[2].sum(1).mean() for plan in (cloned, controller))
        print("mean return: clone {:.2f}, controller {:.2f}".format(*returns))


if __name__ == "__main__":
    main()
