"""Plain-Python models of the stream buffers. They keep every step, and work the rest out afresh."""

import dataclasses
import math

import numpy as np

import jaxreplay as jxr


@dataclasses.dataclass
class Step:
    obs: float
    action: int
    reward: float
    next_obs: float
    terminated: bool
    truncated: bool
    extras: int
    priority: float = math.nan
    room: int = 1  # of the capacity
    split: bool = False
    cut: bool = False  # by `end_episodes`, in a buffer that does not write it into the step

    @property
    def last(self):
        return self.terminated or self.truncated or self.cut


class StreamModel:
    """An item is `(env, start, stop)`, indices into that environment's steps."""

    def __init__(self, buffer):
        self.buffer, self.compact = buffer, getattr(buffer, "compact", False)
        self.envs = buffer.num_envs or 1
        self.rows = math.ceil(buffer.capacity / self.envs)
        self.steps = [[] for _ in range(self.envs)]
        self.oldest = [0] * self.envs
        self.priorities, self.largest, self.splits = {}, 1.0, 0

    def add(self, steps):
        """Takes a `Step` or None for each environment."""
        default = self.max_priority()
        for env, step in enumerate(steps):
            if step is None:
                continue
            past = self.steps[env]
            shared = self.oldest[env] < len(past) and past[-1].next_obs == step.obs
            step.room = 2 if self.compact and not shared else 1
            self.splits += bool(past) and past[-1].split and not past[-1].last
            past.append(step)
            if isinstance(self.buffer, jxr.EpisodeBuffer):
                step.split = len(self.episodes(env)[-1]) % self.buffer.max_length == 0
            while self.used(env) > self.rows:
                self.oldest[env] += 1
        self.offer(default)

    def end_episodes(self, mask):
        default = self.max_priority()
        for past, ends in zip(self.steps, mask, strict=True):
            if ends and past and not past[-1].last:
                setattr(past[-1], "cut" if isinstance(self.buffer, jxr.TrajectoryBuffer) else "truncated", True)
        self.offer(default)

    def clear(self):
        self.oldest = [len(past) for past in self.steps]
        self.priorities, self.largest, self.splits = {}, 1.0, 0

    def update(self, items, priorities):
        accepted = [(i, abs(p)) for i, p in zip(items, priorities, strict=True) if math.isfinite(p)]
        for item, priority in sorted((i, p) for i, p in accepted if i in self.priorities):
            self.priorities[item] = priority
            self.largest = max(self.largest, priority)

    def offer(self, default):
        old, self.priorities = self.priorities, {}
        for env in range(self.envs):
            for item in self.items(env):
                given = abs(self.steps[env][item[1]].priority)
                self.priorities[item] = old.get(item, given if math.isfinite(given) else default)
        self.largest = max([self.largest, *self.priorities.values()])

    def max_priority(self):
        if getattr(self.buffer.sampler, "max_over", "history") == "history":
            return self.largest
        return max(self.priorities.values(), default=1.0)

    def used(self, env):
        return sum(step.room for step in self.steps[env][self.oldest[env] :])

    def is_full(self):
        return all(self.used(env) + 1 + self.compact > self.rows for env in range(self.envs))

    def episodes(self, env):
        episodes = [[]]
        for index, step in enumerate(self.steps[env]):
            episodes[-1].append(index)
            if step.last:
                episodes.append([])
        return [episode for episode in episodes if episode]

    def items(self, env):
        buffer, past = self.buffer, self.steps[env]
        if isinstance(buffer, jxr.TransitionBuffer):
            length, stride, boundary = buffer.n_step, 1, "pad"
        elif isinstance(buffer, jxr.SequenceBuffer | jxr.TrajectoryBuffer):
            length, stride, boundary = buffer.length, buffer.stride, buffer.boundary
        else:
            length, stride, boundary = buffer.max_length, buffer.max_length, "pad"
        items = []
        for run in [range(len(past))] if boundary == "cross" else self.episodes(env):
            for at in range(0, len(run), stride):
                window = run[at : at + length]
                complete = len(window) == length or (boundary == "pad" and past[run[-1]].last)
                if complete and window[0] >= self.oldest[env]:
                    items.append((env, window[0], window[-1] + 1))
        return items

    def step(self, env, index, stacked=True):
        """A step as it reads back."""
        step, k = self.steps[env][index], getattr(self.buffer, "frame_stack", 1)
        obs, next_obs = step.obs, step.next_obs
        if stacked and k > 1:
            episode = next(episode for episode in self.episodes(env) if index in episode)
            frames = [self.steps[env][i].obs for i in episode if i <= index]
            obs = ([frames[0] if self.buffer.frame_padding == "edge" else 0] * k + frames)[-k:]
            next_obs = [*obs[1:], step.next_obs]
        truncated = step.truncated or (step.split and not step.terminated)
        fields = obs, step.action, step.reward, next_obs, step.terminated, truncated, step.extras
        names = "obs", "action", "reward", "next_obs", "terminated", "truncated", "extras"
        return dict(zip(names, fields, strict=True))

    def read(self, item):
        """The fields of an item's row, those of its data among them."""
        buffer, (env, start, stop) = self.buffer, item
        if isinstance(buffer, jxr.TransitionBuffer) and buffer.horizon:
            stop = min(stop, start + buffer.horizon)
        steps = [self.step(env, index) for index in range(start, stop)]
        rewards = [step["reward"] for step in steps]
        if isinstance(buffer, jxr.TransitionBuffer):
            return steps[0] | {
                **{name: steps[-1][name] for name in ("next_obs", "terminated", "truncated")},
                "reward": sum(reward * buffer.gamma**k for k, reward in enumerate(rewards)),
                "lengths": len(steps),
                "discount": 0 if steps[-1]["terminated"] else buffer.gamma ** len(steps),
            }
        length = buffer.max_length if isinstance(buffer, jxr.EpisodeBuffer) else buffer.length
        row = {name: [step[name] for step in steps] for name in steps[0]} | {"mask": [True] * len(steps)}
        if isinstance(buffer, jxr.EpisodeBuffer):
            row["returns"] = self.returns(rewards)
        row = {name: rows + [np.zeros_like(rows[0])] * (length - len(rows)) for name, rows in row.items()}
        return row | {"lengths": len(steps)} | ({"totals": sum(rewards)} if "returns" in row else {})

    def around(self, item):
        """The held steps of an item's episode, as indices, and whether its last is among them."""
        env, start, _ = item
        past, cross = self.steps[env], getattr(self.buffer, "boundary", None) == "cross"
        ends = [] if cross else [index for index, step in enumerate(past) if step.last or step.split]
        first = max([self.oldest[env]] + [end + 1 for end in ends if end < start])
        last = min([len(past) - 1] + [end for end in ends if end >= start])
        return range(first, last + 1), last in ends

    def extent(self, item):
        if item not in self.priorities:
            return {"before": 0, "after": 0, "ended": False, "valid": False}
        steps, ended = self.around(item)
        return {"before": item[1] - steps[0], "after": steps[-1] - item[1], "ended": ended, "valid": True}

    def window(self, item, offset, pad):
        """The step at an offset from an item, or None for zeros; and whether it is inside the episode."""
        if item not in self.priorities:
            return None, False
        steps, index = self.around(item)[0], item[1] + offset
        nearest = min(max(index, steps[0]), steps[-1])
        return self.step(item[0], nearest) if index in steps or pad == "edge" else None, index in steps

    def overwrite(self, item, offset, **fields):
        if self.window(item, offset, "zeros")[1]:
            vars(self.steps[item[0]][item[1] + offset]).update(fields)

    def returns(self, rewards):
        gamma, horizon = self.buffer.gamma, self.buffer.horizon
        return [sum(r * gamma**k for k, r in enumerate(rewards[t:][:horizon])) for t in range(len(rewards))]

    def history(self, env):
        rows = [self.step(env, index, False) for index in range(self.oldest[env], len(self.steps[env]))]
        if isinstance(self.buffer, jxr.EpisodeBuffer):
            episode = []
            for row in rows:
                episode.append(row)
                if row["terminated"] or row["truncated"] or row is rows[-1]:
                    rewards = [step["reward"] for step in episode]
                    for step, value in zip(episode, self.returns(rewards), strict=True):
                        step.update(returns=value, totals=sum(rewards), episode_terminated=row["terminated"])
                    episode = []
            starts = {index: start for _, start, stop in self.items(env) for index in range(start, stop)}
            for index, row in enumerate(rows, self.oldest[env]):
                row["offsets"] = index - starts.get(index, index)
        return rows
