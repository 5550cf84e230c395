"""Random histories of every operation on a stream buffer, compared after each with its list model.

`make accelerator` runs these too, so nothing here needs pytest.
"""

import dataclasses
import functools
import itertools
import math

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay.storage.ring import Ring
from tests.buffers.model import Step, StreamModel
from tests.buffers.sparse import Sparse

EXAMPLE = jxr.Transition(0.0, 0, 0.0, 0.0, terminated=False, truncated=False, extras=0)
HISTORY = jxr.Prioritized(alpha=0.5, beta=0.7, epsilon=0.25)
BUFFER = jxr.Prioritized(alpha=1.0, beta=1.0, epsilon=0.0, max_over="buffer")
BUFFERS = {
    "transition": jxr.TransitionBuffer(14, num_envs=3, sampler=HISTORY),
    "n-step-stacked": jxr.TransitionBuffer(7, n_step=3, gamma=0.5, frame_stack=3),
    "n-step-signed": jxr.TransitionBuffer(19, n_step=4, horizon=3, gamma=-1, frame_stack=3, frame_padding="edge"),
    "n-step-tight": jxr.TransitionBuffer(6, n_step=3, gamma=0.5, num_envs=2, sampler=BUFFER),
    "rainbow": jxr.TransitionBuffer(24, n_step=2, num_envs=2, frame_stack=4, compact=True, sampler=HISTORY),
    "compact-tight": jxr.TransitionBuffer(4, num_envs=2, compact=True, sampler=HISTORY),
    "pad": jxr.SequenceBuffer(42, 7, num_envs=2, frame_stack=2, sampler=HISTORY),
    "pad-strided": jxr.SequenceBuffer(26, 4, stride=3, num_envs=2, frame_stack=2, compact=True, sampler=HISTORY),
    "inside": jxr.SequenceBuffer(16, 3, boundary="inside", num_envs=2, sampler=BUFFER),
    "inside-sparse": jxr.SequenceBuffer(9, 2, stride=3, boundary="inside"),
    "cross": jxr.SequenceBuffer(12, 3, boundary="cross", num_envs=2, frame_stack=3),
    "cross-strided": jxr.SequenceBuffer(11, 5, stride=2, boundary="cross", sampler=HISTORY),
    "trajectory": jxr.TrajectoryBuffer(12, 3, num_envs=2),
    "trajectory-pad": jxr.TrajectoryBuffer(13, 4, stride=2, boundary="pad", num_envs=2, sampler=HISTORY),
    "episode": jxr.EpisodeBuffer(22, 4, gamma=0.5, horizon=2, num_envs=2, frame_stack=3, sampler=HISTORY),
    "episode-compact": jxr.EpisodeBuffer(7, 3, gamma=0.9, compact=True),
    "episode-edge": jxr.EpisodeBuffer(9, 2, gamma=-0.5, frame_stack=4, frame_padding="edge", compact=True),
}
AROUND = range(-3, 4)
WIDE = np.arange(1, 71)  # a TPU pads rows of this width


def near_the_wrap(state):
    """An empty state as it would be after almost 2^32 additions."""

    def wind(node):
        return (
            node.replace(lap=jax.device_put(np.full(node.lap.shape, node.laps - 2, np.uint32)))
            if isinstance(node, Ring)
            else node
        )

    return jax.tree.map(wind, state, is_leaf=lambda node: isinstance(node, Ring))


def done_of(buffer, data):
    """What a buffer's `add` needs beside these `Transition`s, which a `TrajectoryBuffer` stores as any other pytree."""
    return {"done": data.terminated | data.truncated} if isinstance(buffer, jxr.TrajectoryBuffer) else {}


def written(buffer, **fields):
    """The arguments with which a buffer's `overwrite` replaces these fields of its `Transition`s."""
    nothing = jax.tree.map(lambda _: None, EXAMPLE)
    return {"data": nothing.replace(**fields)} if isinstance(buffer, jxr.TrajectoryBuffer) else fields


def check_row(batch, index, expected):
    fields = vars(batch.data) | vars(batch)
    for name, value in expected.items():
        got, value = fields[name][index], np.asarray(value)
        assert got.shape == value.shape, name
        if got.tolist() != value.tolist():  # most are equal, and `allclose` is slow
            assert np.allclose(got, value, rtol=1e-5, atol=1e-6), f"{name}: {got} is not {value}"


def check_rows(batch, env, expected):
    """One environment's rows are the expected ones, and after those all zeros."""
    if batch.valid.ndim == 2:
        batch = batch[:, env]
    assert batch.valid.tolist() == [row < len(expected) for row in range(len(batch.valid))]
    for index, row in enumerate(expected):
        check_row(batch, index, row)
    assert not any(leaf[len(expected) :].any() for leaf in jax.tree.leaves(batch.replace(ids=None)))
    return batch.ids[: len(expected)].tolist()


class Run:
    """Drives a buffer and its model alike."""

    def __init__(self, buffer, *, wide=False, sparse=False, compiler_options=None):
        """With `wide`, each observation and extra is stored as its multiples by `WIDE`. For `sparse`, see `Sparse`."""
        if sparse:
            buffer = dataclasses.replace(buffer, num_envs=buffer.num_envs or 1)
        self.settings, self.buffer, self.is_wide = buffer, Sparse(buffer) if sparse else buffer, wide
        self.shape = (buffer.num_envs,) if buffer.num_envs else ()
        jit = functools.partial(jax.jit, compiler_options=compiler_options)
        self.add, self.extend, self.look = map(jit, (self.buffer.add, self.buffer.extend, self._look))
        self.empty = self.buffer.init(self.widened(EXAMPLE))

    def check(self, seeds=4, turns=50):
        for seed in range(seeds):
            self.start(seed)
            for _ in range(turns):
                self.compare()
                self.act()

    def start(self, seed):
        self.rng, self.model = np.random.default_rng(seed), StreamModel(self.settings)
        self.state = near_the_wrap(self.empty) if seed % 2 else self.empty
        self.counter, self.named = itertools.count(1), {}
        self.ending, self.stepping = self.rng.choice([0.03, 0.15, 0.4]), self.rng.choice([0.5, 0.9])

    def wide(self, x):
        return np.multiply.outer(x, WIDE) if self.is_wide else x

    def widened(self, data):
        return data.replace(**{name: self.wide(getattr(data, name)) for name in ("obs", "next_obs", "extras")})

    def narrowed(self, node):
        if not (self.is_wide and isinstance(node, jxr.Transition)):
            return node
        narrow = node.replace(**{name: getattr(node, name)[..., 0] for name in ("obs", "next_obs", "extras")})
        jax.tree.map(np.testing.assert_array_equal, self.widened(narrow), node)
        return narrow

    def _look(self, state, key, ids, offsets):
        buffer = self.buffer
        seen = {name: getattr(buffer, name)(state) for name in ("get_all", "history", "size", "is_full")}
        seen |= {"max": buffer.max_priority(state), "sample": buffer.sample(state, key, 6)}
        if isinstance(self.settings, jxr.EpisodeBuffer):
            seen |= {"steps": buffer.sample_steps(state, key, 6), "summary": buffer.summary(state)}
        seen |= {"zeros": buffer.read(state, ids, AROUND), "edge": buffer.read(state, ids, offsets, pad="edge")}
        return seen | {"extent": buffer.extent(state, ids), "held": buffer.get(state, ids).valid}

    def random_step(self, env):
        rng, past, unique = self.rng, self.model.steps[env], next(self.counter)
        follows = past and rng.random() < (0.2 if past[-1].last else 0.9)
        priority = rng.choice([math.nan, math.inf, float(rng.integers(-9, 9)) + unique / 16], p=[0.5, 0.1, 0.4])
        flags = (rng.random(2) < self.ending).tolist()
        return Step(
            past[-1].next_obs if follows else -unique, unique, unique % 7 - 2, unique, *flags, -unique, priority
        )

    def write(self, method, time):
        mask = self.rng.random((math.prod(time), self.model.envs)) < self.stepping
        grid = []
        for row in mask:
            grid.append([self.random_step(env) for env in range(len(row))])
            self.model.add([step if stepped else None for step, stepped in zip(grid[-1], row, strict=True)])
        obs, action, reward, next_obs, terminated, truncated, priorities = (
            np.array([[getattr(step, name) for step in row] for row in grid]).reshape(time + self.shape)
            for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated", "priority")
        )
        data = jxr.Transition(obs, action, reward, next_obs, terminated=terminated, truncated=truncated, extras=-action)
        options = {"mask": mask.reshape(time + self.shape), "priorities": priorities} | done_of(self.settings, data)
        self.state = method(self.state, self.widened(data), **options)

    def some_ids(self):
        """Mostly recent ones, so that some are live, some stale and some repeated."""
        return self.rng.choice([*list(self.named)[-2 * self.settings.capacity :], 2**32 - 1], 8).astype(np.uint32)

    def overwrite(self):
        ids, offsets, mask = self.some_ids(), self.rng.integers(-2, 3, (8, 2)), self.rng.random((8, 2)) < 0.8
        action = np.reshape([next(self.counter) for _ in range(16)], (8, 2))
        reward, extras = action % 5, 3 * action
        fields = {"action": action, "reward": reward, "extras": self.wide(extras)}
        self.state = self.buffer.overwrite(
            self.state, ids, offsets=offsets, mask=mask, **written(self.settings, **fields)
        )
        for at in map(tuple, np.argwhere(mask)):
            item = self.named.get(ids[at[0]])
            self.model.overwrite(item, offsets[at], action=action[at], reward=reward[at], extras=extras[at])

    def act(self):
        choice = self.rng.random()
        if choice < 0.58:
            self.write(self.add, ())
        elif choice < 0.66:
            self.overwrite()
        elif choice < 0.75:
            # Each length is compiled anew, so only a stride, which a short write may not fill, gets a second one.
            short = getattr(self.settings, "stride", 1) > 1 and self.rng.random() < 0.6
            self.write(self.extend, (3 if short else self.model.rows + 3,))
        elif choice < 0.9:
            ids, values = self.some_ids(), self.rng.choice([0, 0.5, -3, 40, math.nan, -math.inf], 8)
            self.state = self.buffer.update_priorities(self.state, ids, values)
            self.model.update([self.named.get(i) for i in ids.tolist()], values.tolist())
        elif choice < 0.97:
            mask = self.rng.random(self.model.envs) < 0.7
            self.state = self.buffer.end_episodes(self.state, mask.reshape(self.shape))
            self.model.end_episodes(mask)
        else:
            self.state = self.buffer.clear(self.state)
            self.model.clear()

    def chances(self):
        """Each item's probability and priority."""
        sampler, priorities = self.settings.sampler, self.model.priorities
        if isinstance(sampler, jxr.Uniform):
            return {item: {"probabilities": 1 / len(priorities), "priorities": 1} for item in priorities}
        mass = {item: (priority + sampler.epsilon) ** sampler.alpha for item, priority in priorities.items()}
        total = sum(mass.values()) or 1
        return {item: {"probabilities": mass[item] / total, "priorities": priorities[item]} for item in mass}

    def compare(self):
        model, chances, ids = self.model, self.chances(), self.some_ids()
        key = self.rng.integers(2**32, size=2, dtype=np.uint32)
        offsets = self.rng.choice([*range(-9, 10), -(2**31), 2**31 - 1], (8, 3))
        seen = jax.device_get(self.look(self.state, key, ids, offsets))
        seen = jax.tree.map(self.narrowed, seen, is_leaf=lambda node: isinstance(node, jxr.Transition))
        assert seen["size"] == len(chances)
        assert seen["is_full"] == (model.is_full() and not isinstance(self.buffer, Sparse))
        assert seen["max"] == (1 if isinstance(self.settings.sampler, jxr.Uniform) else model.max_priority())
        assert seen["held"].tolist() == [self.named.get(i) in chances for i in ids.tolist()]
        for env in range(model.envs):
            items = model.items(env)
            named = check_rows(seen["get_all"], env, [model.read(item) | chances[item] for item in items])
            for i, item in zip(named, items, strict=True):
                assert self.named.setdefault(i, item) == item
            named = check_rows(seen["history"], env, model.history(env))
            span = "steps" in seen
            owners = {step: item for item in items for step in range(item[1], item[2] if span else item[1] + 1)}
            held = range(model.oldest[env], len(model.steps[env]))
            assert [self.named.get(i) for i in named] == [owners.get(step) for step in held]
        self.compare_sample(seen["sample"], chances)
        for row, item in enumerate(map(self.named.get, ids.tolist())):
            assert {name: field[row] for name, field in vars(seen["extent"]).items()} == model.extent(item)
            self.compare_window(seen["zeros"], row, item, AROUND, "zeros")
            self.compare_window(seen["edge"], row, item, offsets[row].tolist(), "edge")
        if "steps" in seen:
            self.compare_episodes(seen["steps"], seen["summary"])

    def compare_window(self, window, row, item, offsets, pad):
        for column, offset in enumerate(offsets):
            step, inside = self.model.window(item, offset, pad)
            assert window.mask[row, column] == inside
            got = {name: leaf[row, column].tolist() for name, leaf in vars(window.data).items()}
            assert got == step if step else not any(map(np.count_nonzero, got.values()))

    def compare_sample(self, batch, chances):
        drawable = any(chance["probabilities"] for chance in chances.values())
        assert batch.valid.tolist() == [drawable] * 6
        if not drawable:
            assert not any(leaf.any() for leaf in jax.tree.leaves(batch.replace(ids=None)))
            return
        items = [self.named[i] for i in batch.ids.tolist()]
        weights = [chances[item]["probabilities"] ** -getattr(self.settings.sampler, "beta", 1) for item in items]
        for index, item in enumerate(items):
            check_row(
                batch,
                index,
                self.model.read(item) | chances[item] | {"weights": weights[index] / max(weights)},
            )

    def compare_episodes(self, batch, summary):
        episodes = [self.model.read(item) for item in self.model.priorities]
        steps, count = sum(episode["lengths"] for episode in episodes), len(episodes)
        wanted = {
            "episodes": count,
            "steps": steps,
            "mean_total": sum(episode["totals"] for episode in episodes) / (count or 1),
            "mean_length": steps / (count or 1),
            "splits": self.model.splits,
        }
        assert summary.keys() == wanted.keys()
        np.testing.assert_allclose([summary[name] for name in wanted], list(wanted.values()), rtol=1e-6)
        assert batch.valid.tolist() == [count > 0] * 6
        for index in np.flatnonzero(batch.valid):
            episode = self.model.read(item := self.named[batch.ids[index]])
            at = episode["action"].index(batch.data.action[index])
            expected = {
                "offsets": at,
                "returns": episode["returns"][at],
                "totals": episode["totals"],
                "episode_terminated": any(episode["terminated"]),
                "probabilities": 1 / steps,
            }
            check_row(batch, index, self.model.step(item[0], item[1] + at) | expected)
