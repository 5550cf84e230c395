"""Double DQN with Rainbow's replay on ale-py: prioritized 3-step transitions, with each frame stored once on the host.

Actors step on a thread, and batches are drawn ahead onto JAX's default device. Ctrl-C or a scheduler's SIGTERM saves
the run, and the next start with the same --checkpoint goes on from there. With --disk the frames are in files, so
they may outgrow memory, and a save writes only the new ones. On a CPU, expect it to run but not to play well.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import os
import signal
import threading
import time
from pathlib import Path

import ale_py
import common
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jaxreplay as jxr
from jaxreplay.interop.gymnasium import GymnasiumEnv

NUM_ENVS, BATCH_SIZE, STACK = 4, 32, 4  # one update for each step of all four environments
LEAD = 16  # how many steps the actors may be ahead of the learner
OPTIMIZER = optax.adam(6.25e-5, eps=1.5e-4)


class QNetwork(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, stacks):
        x = jnp.moveaxis(stacks, 1, -1).astype(jnp.float32) / 255
        for features, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = nn.relu(nn.Conv(features, (size, size), stride, "VALID")(x))
        return nn.Dense(self.actions)(nn.relu(nn.Dense(512)(x.reshape(len(x), -1))))


def newest_frames(stacks):
    return stacks[:, -1]


def store_device():
    """The CPU, or the accelerator if JAX has no other back end, as with JAX_PLATFORMS=cuda."""
    try:
        return jax.devices("cpu")[0]
    except RuntimeError:
        return jax.devices()[0]


class Run:
    def __init__(self, args):
        # ale-py gives stacks of one frame. The actors stack them as the buffer does, with zeros before a start.
        self.envs = GymnasiumEnv(ale_py.AtariVectorEnv(args.game, NUM_ENVS, stack_num=1))
        self.args, self.network = args, QNetwork(self.envs.env.single_action_space.n)
        self.act, self.learn = jax.jit(self._act), jax.jit(self._learn)
        buffer = jxr.TransitionBuffer(
            args.capacity,
            n_step=3,
            num_envs=NUM_ENVS,
            frame_stack=STACK,
            compact=True,
            sampler=jxr.Prioritized(alpha=0.5),
            min_size=args.warm_up,
        )
        if args.disk:  # this resumes by itself, also from a save of its own that is later than the agent's
            self.replay = jxr.OnDisk(buffer, Path(args.disk, args.game), seed=args.seed)
        else:
            self.replay = jxr.Stateful(buffer, seed=args.seed, device=store_device())
        self.turns, self.warm, self.stopping = threading.Semaphore(LEAD), threading.Event(), False
        self.returns, self.seconds = collections.deque(maxlen=20), collections.Counter()

        frame = jax.ShapeDtypeStruct((84, 84), np.uint8)
        example = jxr.Transition(frame, 0, 0.0, frame, terminated=False, truncated=False)
        params = self.network.init(jax.random.key(args.seed), jnp.zeros((1, STACK, *frame.shape)))
        self.agent = {"params": params, "target": params, "optimizer": OPTIMIZER.init(params)}
        self.steps = self.updates = 0
        try:
            with jax.default_device(store_device()):
                self.resume(jxr.load(args.checkpoint, self.parts(jax.eval_shape(buffer.init, example))))
        except FileNotFoundError:  # this is the first start, or the first save was killed
            self.replay.init(example)
        self.replay.end_episodes()  # no checkpoint holds the games that were open
        if self.steps:
            print(f"going on from update {self.updates}, with {len(self.replay)} steps to replay")

    def resume(self, run):
        if run["game"] != self.args.game:
            raise SystemExit(f"--game: {self.args.checkpoint} is a run on {run['game']}, not on {self.args.game}.")
        self.agent, self.steps, self.updates = run["agent"], run["steps"], run["updates"]
        if not self.args.disk:
            self.replay.state, self.replay.key = run["replay"], run["key"]

    def save(self):
        """Returns the bytes that the replay has, in its files or in memory."""
        if self.args.disk:
            self.replay.save()
            jxr.save(self.args.checkpoint, self.parts(None))
            return sum(file.stat().st_size for file in Path(self.args.disk, self.args.game).rglob("*"))
        jxr.save(self.args.checkpoint, self.parts(self.replay.state))
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.replay.state))

    def stop(self, *_):
        """Also the signal handler, so it takes no lock: the code that it interrupts might hold that."""
        self.stopping = True

    def parts(self, state):
        run = {"game": self.args.game, "steps": self.steps, "updates": self.updates, "agent": self.agent}
        return run if self.args.disk else run | {"replay": state, "key": self.replay.key}

    @contextlib.contextmanager
    def timed(self, name):
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start

    def _act(self, params, frames, obs, reset, steps):
        frames = jax.vmap(lambda *each: jxr.FrameStack(STACK).update(*each[:2], reset=each[2]))(frames, obs, reset)
        q_values = self.network.apply(params, jax.vmap(jxr.FrameStack(STACK).read)(frames))
        key = jax.random.fold_in(jax.random.key(self.args.seed), steps)
        return frames, common.epsilon_greedy(key, q_values, jnp.maximum(1 - steps / 250_000, 0.01))

    def _learn(self, agent, batch):
        step, rows = batch.data, jnp.arange(BATCH_SIZE)
        best = self.network.apply(agent["params"], step.next_obs).argmax(-1)
        target = step.reward + batch.discount * self.network.apply(agent["target"], step.next_obs)[rows, best]

        def loss(params):
            errors = target - self.network.apply(params, step.obs)[rows, step.action]
            return jnp.mean(batch.weights * optax.huber_loss(errors)), errors

        grads, errors = jax.grad(loss, has_aux=True)(agent["params"])
        updates, optimizer = OPTIMIZER.update(grads, agent["optimizer"])
        return agent | {"params": optax.apply_updates(agent["params"], updates), "optimizer": optimizer}, errors

    def collect(self):
        """The actors' thread."""
        obs = newest_frames(self.envs.reset(seed=self.args.seed + self.steps)[0])
        frames, reset, totals = jax.vmap(jxr.FrameStack(STACK).init)(obs), np.ones(NUM_ENVS, bool), np.zeros(NUM_ENVS)
        while not self.stopping:
            frames, action = self.act(self.agent["params"], frames, obs, reset, self.steps)
            result = self.envs.step(action)
            obs, reset, step = newest_frames(result.obs), result.reset, result.transition
            step = step.replace(obs=newest_frames(step.obs), next_obs=newest_frames(step.next_obs))
            with self.timed("add"):
                self.replay.add(step, mask=result.mask)
            self.steps += int(result.mask.sum())
            totals += step.reward
            self.returns.extend(totals[ended := step.terminated | step.truncated])
            totals[ended] = 0
            if self.warm.is_set():
                self.turns.acquire()
            elif self.replay.can_sample():
                self.warm.set()

    def train(self):
        """Learns until `stop` or the last update. Returns how many updates were timed, and their seconds."""
        args, first, start = self.args, self.updates, time.perf_counter()
        with self.replay.batches(BATCH_SIZE) as batches, tqdm(initial=first, total=args.updates, unit="update") as bar:
            while self.updates < args.updates and not self.stopping:
                with self.timed("next"):
                    batch = next(batches)
                self.agent, errors = jax.block_until_ready(self.learn(self.agent, batch))
                with self.timed("update"):
                    self.replay.update_priorities(batch.ids, errors)
                self.updates += 1
                self.turns.release()
                if self.updates % 2000 == 0:
                    self.agent = self.agent | {"target": self.agent["params"]}
                    sampler = jxr.Prioritized(alpha=0.5, beta=0.4 + 0.6 * self.updates / args.updates)
                    self.replay.buffer = dataclasses.replace(self.replay.buffer, sampler=sampler)
                if self.updates == first + LEAD:  # everything has been compiled by now
                    self.seconds, start = collections.Counter(), time.perf_counter()
                bar.set_postfix_str(f"clipped return {np.mean(self.returns.copy() or 0):.1f}", refresh=False)
                bar.update()
        return self.updates - first - LEAD, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--game", default="breakout", help="the name of a ROM of ale-py")
    parser.add_argument("--seed", type=int, default=0, help="of the agent and the games")
    parser.add_argument("--updates", type=common.positive, default=2_500_000, help="in all, counting those resumed")
    parser.add_argument(
        "--capacity", type=common.positive, default=250_000, help="steps, of 7 kB each; Rainbow has 1e6"
    )
    parser.add_argument("--warm-up", type=common.positive, default=20_000, help="steps before the first update")
    parser.add_argument("--checkpoint", default="atari.checkpoint", help="a folder; each save replaces it")
    parser.add_argument("--disk", nargs="?", const="atari.replay", metavar="FOLDER", help="keeps the frames in files")
    args = parser.parse_args()

    # By default JAX claims three quarters of a GPU at its first use, which fails if another program is using it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    run = Run(args)
    # Stopping between updates keeps the counts in step with the agent. The replay is safe at any moment.
    signal.signal(signal.SIGINT, run.stop)
    signal.signal(signal.SIGTERM, run.stop)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        actors = pool.submit(run.collect)
        actors.add_done_callback(run.stop)
        try:
            while not (run.warm.wait(0.1) or run.stopping):
                pass
            updates, seconds = run.train()
        finally:
            run.stop()
            run.turns.release()
    size = run.save()
    actors.result()

    print(f"saved update {run.updates}, with {len(run.replay)} steps to replay, in {args.checkpoint}")
    print(f"{size / args.capacity:.0f} bytes a step")
    if updates > 0:
        shares = ", ".join(f"{name} {spent / seconds:.2%}" for name, spent in run.seconds.items())
        print(f"{seconds / updates * 1e3:.1f} ms an update, of which in calls of the replay: {shares}")


if __name__ == "__main__":
    main()
