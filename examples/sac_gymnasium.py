"""Soft actor-critic on a Gymnasium environment with continuous actions: a Python loop around `Stateful`.

Stop it at any moment and run it again with --resume to go on from its latest checkpoint.
"""

import argparse
import functools

import common
import gymnasium
import jax
import numpy as np
from sac import SAC
from tqdm import trange

import jaxreplay as jxr
from jaxreplay.interop.gymnasium import GymnasiumEnv

NUM_ENVS, BATCH_SIZE = 4, 256


def make_envs(name, num_envs):
    """Environments with flat observations and actions in [-1, 1]."""

    def wrap(env):
        space = env.action_space
        if not (isinstance(space, gymnasium.spaces.Box) and space.is_bounded() and len(space.shape) == 1):
            raise SystemExit(f"--env: SAC needs a bounded vector of continuous actions, but {name} has {space}.")
        one = np.ones(space.shape, space.dtype)
        return gymnasium.wrappers.RescaleAction(gymnasium.wrappers.FlattenObservation(env), -one, one)

    return GymnasiumEnv(gymnasium.make_vec(name, num_envs, vectorization_mode="sync", wrappers=[wrap]))


def train(args, envs, agent):
    """The trained agent's state, and its curve: the steps at which episodes ended, and their mean totals."""
    buffer, log = jxr.TransitionBuffer(200_000, gamma=0.99, num_envs=NUM_ENVS, min_size=1000), jxr.ItemBuffer(10_000)
    run = {
        "env": args.env,
        "iteration": 0,
        "agent": agent.init(jax.random.key(args.seed)),
        "replay": buffer.init(envs.example()),
        "curve": log.init({"step": 0, "total": 0.0}),
    }
    if args.resume:
        try:
            run = jxr.load(args.checkpoint, run)
        except FileNotFoundError:
            print(f"no checkpoint in {args.checkpoint} yet")
        if run["env"] != args.env:
            raise SystemExit(f"--env: {args.checkpoint} is a run on {run['env']}, not on {args.env}.")
        print(f"going on from iteration {run['iteration']}")

    state, start = run["agent"], run["iteration"]
    # A resumed run must not repeat the first one's resets and draws.
    seed = int(np.random.default_rng([args.seed, start]).integers(2**30))
    replay, curve = jxr.Stateful(buffer, seed=seed), jxr.Stateful(log)
    replay.state, curve.state = run["replay"], run["curve"]
    # No checkpoint holds the environments, so the episodes that were open in it stop there.
    replay.end_episodes()
    obs, _ = envs.reset(seed=seed)
    totals = np.zeros(NUM_ENVS)

    for i in (bar := trange(start + 1, args.iterations + 1, initial=start, total=args.iterations)):
        state, action = agent.explore(state, obs)
        step = envs.step(action)
        obs = step.obs
        replay.add(step.transition, mask=step.mask)
        if replay.can_sample():
            state, _ = replay.learn(agent.update, state, BATCH_SIZE, times=NUM_ENVS)

        totals += step.mask * step.transition.reward
        if (ended := step.transition.terminated | step.transition.truncated).any():
            curve.add({"step": i * NUM_ENVS, "total": totals[ended].mean()})
            bar.set_postfix_str(f"return {totals[ended].mean():.4g}", refresh=False)
            totals[ended] = 0
        if i % args.save_every == 0 or i == args.iterations:
            # One save for everything: it replaces the last one whole or not at all, so the parts always agree.
            run |= {"iteration": i, "agent": state, "replay": replay.state, "curve": curve.state}
            jxr.save(args.checkpoint, run)

    held = jax.device_get(curve.get_all())
    return state, held.data["step"][held.valid], held.data["total"][held.valid]


def evaluate(envs, act):
    """The mean return of one episode in each environment."""
    obs, _ = envs.reset(seed=1234)
    totals, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while running.any():
        step = envs.step(act(obs))
        obs, totals = step.obs, totals + running * step.transition.reward
        running &= ~(step.transition.terminated | step.transition.truncated)
    return totals.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--env", default="Pendulum-v1", help="a Gymnasium id")
    parser.add_argument("--seed", type=int, default=0, help="of the agent and the environments")
    parser.add_argument("--iterations", type=common.positive, default=4000, help="in all, counting those resumed")
    parser.add_argument("--checkpoint", default="sac_gymnasium.checkpoint", help="a folder; each save replaces it")
    parser.add_argument("--save-every", type=common.positive, default=1000, help="iterations between checkpoints")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint, if there is one")
    parser.add_argument("--plot", default="sac_gymnasium.png", help="where the curve goes")
    args = parser.parse_args()

    envs = make_envs(args.env, NUM_ENVS)
    agent = SAC(envs.example())
    state, steps, totals = train(args, envs, agent)
    final = evaluate(make_envs(args.env, 50), functools.partial(agent.exploit, state))
    common.report(args, f"SAC on {args.env}", steps, totals[:, None], [final])


if __name__ == "__main__":
    main()
