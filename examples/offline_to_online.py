"""SAC that draws half of each batch from a Minari dataset, as in RLPD (Ball et al., 2023), as one compiled loop.

Without --dataset it records a mediocre policy on Pendulum-v1, once, under MINARI_DATASETS_PATH or else in
~/.minari/datasets. Nothing is downloaded. With --no-data the same agent learns from its own steps alone.

Like RLPD it makes several updates a step and has layer norm in its critics, but it has two critics rather than ten.

A dataset whose shapes or action bounds differ from those of --env is refused, but its dynamics and rewards are not
checked. gymnax's Pendulum-v1 has those of Gymnasium's, so a dataset from either will do.
"""

import dataclasses

import common
import flax.struct
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import minari
import numpy as np
import sac

import jaxreplay as jxr
from jaxreplay import datasets

ENVS = "Pendulum-v1", "MountainCarContinuous-v0", "PointRobot-misc", "Reacher-misc", "Swimmer-misc"
RECORDED = "jaxreplay/pendulum/mediocre-v0"
BATCH_SIZE, UPDATES, WARM_UP, GAMMA = 128, 4, 200, 0.99


class Task:
    """One raw gymnax environment under `AutoReset`, with actions in [-1, 1]."""

    def __init__(self, name):
        env, params = gymnax.make(name)
        self.name, self.obs_space, self.action_space = name, env.observation_space(params), env.action_space(params)

        def step(key, state, action):
            obs, state, reward, terminated, _ = env.step_env(key, state, action * self.action_space.high, params)
            return state, obs, reward, terminated

        self.env = jxr.AutoReset(
            lambda key: env.reset_env(key, params)[::-1], step, max_steps=params.max_steps_in_episode
        )
        self.example = self.env.example(jnp.zeros(self.action_space.shape))


def record(task):
    """Saves 50 episodes of a controller that swings the pendulum up, but takes three actions in five at random."""

    def one(state, key):
        noise_key, choice_key, env_key = jax.random.split(key, 3)
        cos, sin, speed = state.obs
        missing_energy = 15 * (1 - cos) - speed**2 / 2
        action = jnp.where(cos > 0.85, -5 * sin - speed, missing_energy * speed).clip(-1, 1)
        noise = jax.random.uniform(noise_key, (1,), minval=-1)
        return task.env.step(state, env_key, jnp.where(jax.random.bernoulli(choice_key, 0.6), noise, action))

    keys = jax.random.split(jax.random.key(0), 1 + 50 * task.env.max_steps)
    _, steps = jax.lax.scan(one, task.env.reset(keys[0]), keys[1:])
    obs_space, action_space = (
        gymnasium.spaces.Box(np.float32(space.low), np.float32(space.high), space.shape)
        for space in (task.obs_space, task.action_space)
    )
    steps = steps.replace(action=steps.action * action_space.high)  # a dataset holds the environment's own units
    datasets.save_minari(steps, RECORDED, observation_space=obs_space, action_space=action_space)


def load(dataset_id, task):
    """The steps of a local dataset that fits the task, with actions in [-1, 1]."""
    try:
        steps = datasets.load_minari(dataset_id)
    except (FileNotFoundError, ValueError) as error:
        raise SystemExit(str(error)) from None
    dataset, high = minari.load_dataset(dataset_id), np.float32(task.action_space.high)
    obs, action = dataset.observation_space, dataset.action_space
    if not (
        all(isinstance(space, gymnasium.spaces.Box) for space in (obs, action))
        and (obs.shape, action.shape) == (task.example.obs.shape, task.example.action.shape)
        and np.allclose(action.low, -high)
        and np.allclose(action.high, high)
    ):
        raise SystemExit(
            f"--dataset: {task.name} has observations of shape {task.example.obs.shape} and actions of shape "
            f"{task.example.action.shape} from {-high} to {high}, but {dataset_id} has observations in {obs} and "
            f"actions in {action}. Give --env the task that it was recorded on."
        )
    mean_return = steps.reward.sum() / np.sum(steps.terminated | steps.truncated)
    print(f"{dataset_id}: {len(steps.reward)} steps, with a mean return of {mean_return:.2f}")
    steps = steps.replace(action=steps.action / high, extras=None)
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), steps, task.example)


class State(flax.struct.PyTreeNode):
    learner: sac.State
    replay: jxr.BufferState
    env: jxr.AutoResetState


class RLPD:
    def __init__(self, task, iterations, offline_buffers):
        self.task, self.sac = task, sac.SAC(task.example, layer_norm=True)
        self.buffer = jxr.TransitionBuffer(iterations, gamma=GAMMA)
        buffers = [self.buffer, *offline_buffers]
        self.mixture = jxr.Mixture(buffers, [1] * len(buffers))

    def init(self, key):
        learner_key, env_key = jax.random.split(key)
        return State(self.sac.init(learner_key), self.buffer.init(self.task.example), self.task.env.reset(env_key))

    def step(self, state, key, i, *offline):
        env_key, sample_key = jax.random.split(key)
        learner, action = self.sac.explore(state.learner, state.env.obs)
        env, step = self.task.env.step(state.env, env_key, action)
        replay = self.buffer.add(state.replay, step)
        batches = self.mixture.sample((replay, *offline), sample_key, (UPDATES, BATCH_SIZE))
        learner = jax.lax.cond(i >= WARM_UP, self.sac.learn, lambda learner, _: learner, learner, batches)
        return State(learner, replay, env)

    def score(self, state):
        """The mean return without exploration, from the same 100 starts each time."""

        def act(memory, obs):
            return memory, self.sac.exploit(state.learner, obs)

        return common.evaluate(dataclasses.replace(self.task.env, num_envs=100), act, None, jax.random.key(1234))


def main():
    parser = common.parser(__doc__, name="offline_to_online", iterations=4000, envs=ENVS)
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--dataset", metavar="ID", help=f"a local Minari dataset of --env; default: {RECORDED}")
    data.add_argument("--no-data", action="store_true", help="draw whole batches from the agent's own steps")
    parser.add_argument("--target", type=float, default=-200, help="the return to reach; default: %(default)s")
    args = parser.parse_args()

    task, buffers, offline = Task(args.env), [], []
    if not args.no_data:
        if args.dataset is None and args.env != "Pendulum-v1":
            parser.error(f"--env {args.env} needs --dataset or --no-data, since only Pendulum-v1 is recorded here")
        if args.dataset is None and RECORDED not in minari.list_local_datasets():
            record(task)
        steps = load(args.dataset or RECORDED, task)
        buffers = [jxr.TransitionBuffer(datasets.capacity_for(steps), gamma=GAMMA)]
        offline = [datasets.fill(buffers[0], steps)]

    agent = RLPD(task, args.iterations, buffers)
    # The dataset is no part of an agent's state, so all seeds read one copy.
    _, iterations, scores = common.train(agent.init, agent.step, agent.score, args, *offline)
    for seed, reached in enumerate(args.target <= scores.T, args.seed):
        if reached.any():
            print(f"seed {seed}: first reached {args.target:g} after {iterations[reached.argmax()]} steps")
        else:
            print(f"seed {seed}: did not reach {args.target:g} in {args.iterations} steps")
    title = f"SAC on {args.env}, {'without' if args.no_data else 'with'} a dataset"
    common.report(args, title, iterations, scores, scores[-1])


if __name__ == "__main__":
    main()
