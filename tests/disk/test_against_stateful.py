"""An `OnDisk` gives, byte for byte, what a `Stateful` gives after the same calls."""

import collections
import concurrent.futures
import dataclasses
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.disk import observations
from jaxreplay.disk.files import LeafFile
from jaxreplay.disk.folder import Folder
from tests.disk import film

slow = pytest.mark.slow
PRIORITIZED = jxr.Prioritized()
PIXELS = np.zeros((2, 3), np.uint8)
MIXED = {"eye": PIXELS, "arm": (np.zeros(2, jnp.bfloat16), np.float32(0)), "on": False, "none": np.zeros(0, np.int32)}
CASES = [
    (jxr.TransitionBuffer(9), PIXELS),
    pytest.param(
        jxr.TransitionBuffer(48, n_step=3, num_envs=3, frame_stack=3, compact=True, sampler=PRIORITIZED),
        MIXED,
        marks=slow,
    ),
    pytest.param(jxr.TransitionBuffer(4, n_step=2, compact=True), np.float32(0), marks=slow),
    pytest.param(jxr.TransitionBuffer(20, num_envs=2, frame_stack=4, frame_padding="edge"), PIXELS, marks=slow),
    pytest.param(jxr.SequenceBuffer(40, 4, stride=2, num_envs=2, frame_stack=2, compact=True), PIXELS, marks=slow),
    pytest.param(jxr.SequenceBuffer(20, 3, boundary="cross", num_envs=1, sampler=PRIORITIZED), MIXED, marks=slow),
    pytest.param(jxr.EpisodeBuffer(64, 14, num_envs=2, frame_stack=2, compact=True), PIXELS, marks=slow),
]


def assert_same_bytes(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert isinstance(a, jax.Array)
        assert (a.shape, a.dtype, a.committed) == (b.shape, b.dtype, b.committed)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def random_steps(rng, like, leading, previous):
    """Most follow on from the step before. Few values occur, so an `obs` also equals that one by chance."""

    def draw(leaf):
        values = rng.choice([0.0, -0.0, 1.0, 2.0], leading)
        return (
            np.broadcast_to(values.reshape(leading + (1,) * np.ndim(leaf)), leading + np.shape(leaf))
            .astype(np.asarray(leaf).dtype)
            .copy()
        )

    obs, next_obs, follows = jax.tree.map(draw, like), jax.tree.map(draw, like), rng.random(leading) < 0.7
    for own, following, before in zip(*map(jax.tree.leaves, (obs, next_obs, previous or obs_at(obs))), strict=True):
        own[follows] = np.concatenate([before[None], following[:-1]])[follows]
    flags = {name: rng.random(leading) < 0.15 for name in ("terminated", "truncated")}
    return jxr.Transition(obs, rng.integers(9, size=leading), rng.random(leading), next_obs, **flags)


def obs_at(tree, time=-1):
    return [jax.tree.map(lambda leaf: leaf[time, ...], tree)]


def outcome(replay, method, *arguments, **options):
    try:
        return getattr(replay, method)(*arguments, **options)
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize(("buffer", "like"), CASES)
def test_the_same_calls_give_the_same_results(buffer, like, tmp_path, monkeypatch):
    rng, envs = np.random.default_rng(0), (buffer.num_envs,) if buffer.num_envs else ()
    memory, disk, previous, seen = jxr.Stateful(buffer, seed=3), jxr.OnDisk(buffer, tmp_path, seed=3), None, set()

    def both(method, *arguments, **options):
        ours, theirs = (outcome(replay, method, *arguments, **options) for replay in (disk, memory))
        if isinstance(theirs, str):
            assert ours == theirs
            return None
        assert_same_bytes(ours, theirs)
        seen.add(method)
        return theirs

    # The saves that it makes by itself would take most of the time. In their place, this notes what they would need.
    needed = []

    def note_needed(_, state, files, key):
        tables = [ordered.table for ordered in state.steps.observations.data(state.steps.ring).values()]
        numbers = np.concatenate(jax.tree.leaves(tables))
        needed[:] = numbers, files.read(numbers), files

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "save", note_needed)
        both("init", jxr.Transition(like, 0, 0.0, like, terminated=False, truncated=None))
        for _ in range(80):
            length = rng.choice([1, 1, 1, 3, 3, 40])
            data = random_steps(rng, like, (length, *envs), previous)
            previous, mask = obs_at(data.next_obs), rng.random((length, *envs)) < [0.9, 0.5, 1][: sum(envs) or 1]
            given = data, mask.reshape(length, *envs), rng.random((length, *envs))
            data, mask, priorities = obs_at(given, 0)[0] if length == 1 else given
            env = rng.integers(envs[0]) if envs and rng.random() < 0.3 else None
            if env is not None:
                data, mask, priorities = jax.tree.map(
                    partial(np.take, indices=env, axis=int(length > 1)), (data, mask, priorities)
                )
            both("add" if length == 1 else "extend", data, mask=mask, priorities=priorities, env=env)
            if needed:
                jax.tree.map(np.testing.assert_array_equal, needed[2].read(needed[0]), needed[1])
            if (chance := rng.random()) < 0.15:
                both("clear" if chance < 0.05 else "end_episodes")
            if batch := both("sample", (2, 4)):
                both("update_priorities", batch.ids, rng.random((2, 4)))
                both("read", batch.ids, range(-2, 2))
            both("get_all")
    assert needed
    assert seen >= {"add", "extend", "sample", "clear", "read"}
    disk.close()
    with jxr.OnDisk(buffer, tmp_path, seed=9) as disk:
        for method, *arguments in ("sample", (2, 4)), ("history",), ("extend", given[0]):
            both(method, *arguments)
        both("get_all")


@slow
def test_the_other_methods_give_the_same_results(tmp_path):
    def reach(step, goal):
        return step.replace(reward=(step.next_obs == goal).all().astype(float), obs=step.obs // 2)

    def update(total, batch):
        brightness = batch.data.obs.astype(float).mean((1, 2))
        return total + brightness.sum(), brightness, batch.data.next_obs

    def results(replay):
        replay.extend(jax.device_put(film.steps(0, 10)))
        batch = replay.sample(4)
        replay.overwrite(batch.ids, reward=np.full(4, 5.0))
        goals = replay.sample_goals(batch.ids)
        replay.buffer = dataclasses.replace(replay.buffer, gamma=0.5)
        yield goals, replay.relabel(batch, reach, goals.obs, where=np.arange(4) > 0)
        yield replay.learn(update, 0.0, 4, times=2), replay.get(batch.ids), replay.newest(2), replay.extent(batch.ids)
        with replay.batches(4, prefetch=0) as batches:
            yield next(batches), replay.size(), replay.max_priority()

    with jxr.OnDisk(film.buffer(), tmp_path / "steps") as disk:
        assert_same_bytes(list(results(disk)), list(results(jxr.Stateful(film.buffer()))))
    episodes = jxr.EpisodeBuffer(64, film.EPISODE, num_envs=film.ENVS)
    with jxr.OnDisk(episodes, tmp_path / "episodes") as disk:
        for replay in disk, (memory := jxr.Stateful(episodes)):
            replay.extend(film.steps(0, 8))
        assert_same_bytes(*((replay.sample_steps(4), replay.summary()) for replay in (disk, memory)))


@slow
def test_batches_go_to_the_batch_device(tmp_path):
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
    with jxr.OnDisk(film.buffer(), tmp_path, batch_device=split) as replay:
        replay.extend(film.steps(0, 10))
        batch = replay.sample(8)
        replay.update_priorities(batch.ids, np.full(8, 3.0))
        assert {leaf.sharding.shard_shape(leaf.shape)[0] for leaf in jax.tree.leaves(batch)} == {2}
        assert (len(film.check(batch)), replay.max_priority()) == (8, 3)


Eyes = collections.namedtuple("Eyes", "left right")


@slow
def test_containers_of_the_users_resume_after_init(tmp_path):
    step = jxr.Transition(Eyes(1, 2.0), 0, 0.0, Eyes(3, 4.0), terminated=False, truncated=None)
    with jxr.OnDisk(jxr.TransitionBuffer(8), tmp_path) as replay:
        replay.add(step)
    with jxr.OnDisk(jxr.TransitionBuffer(8), tmp_path) as replay:
        for call in replay.size, replay.end_episodes, replay.clear, lambda: replay.add(step):
            with pytest.raises(ValueError, match=r"Call init\(example\) first"):
                call()
        with pytest.raises(ValueError, match=r"obs.left: int32.*got.*obs.left: float32"):
            replay.init(step.replace(obs=Eyes(1.0, 2.0), next_obs=Eyes(1.0, 2.0)))
        replay.init(step)
        replay.init(step)
        assert jax.tree.map(int, replay.newest(1)[0].data.next_obs) == Eyes(3, 4)


@slow
def test_threads_read_only_true_observations_while_rows_are_replaced(tmp_path):
    def write():
        for start in range(0, 150, 3):
            replay.extend(film.steps(start, start + 3))

    def learn():
        with replay.batches(16) as batches:
            for batch in itertools.takewhile(lambda _: not writer.done(), batches):
                replay.update_priorities(batch.ids, film.check(batch))

    def save():
        while concurrent.futures.wait([writer], 0.5).not_done:
            replay.save()

    with jxr.OnDisk(film.buffer(), tmp_path) as replay, concurrent.futures.ThreadPoolExecutor(4) as pool:
        writer = pool.submit(write)
        for task in [writer, pool.submit(learn), pool.submit(learn), pool.submit(save)]:
            task.result()
        assert film.check_all(replay) == 150
        assert replay.max_priority() > 1


@slow
def test_a_draw_waits_for_steps_until_the_replay_is_closed(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(1) as pool, jxr.OnDisk(film.buffer(), tmp_path) as replay:
        with pytest.raises(TimeoutError):
            replay.sample(4, timeout=0)
        first = pool.submit(replay.sample, 4, timeout=np.inf)
        replay.extend(film.steps(0, 10))
        assert len(film.check(first.result())) == 4
        replay.clear()
        second, batches = pool.submit(replay.sample, 4, timeout=np.inf), replay.batches(4)
    with pytest.raises(RuntimeError, match="closed"):
        second.result()
    assert list(batches) == []


def test_rows_are_requested_ahead_only_after_a_draw_that_used_the_disk(tmp_path, monkeypatch):
    requested, counts = [], []
    monkeypatch.setattr(LeafFile, "request", lambda _, first, count: requested.extend(range(first, first + count)))
    monkeypatch.setattr(observations, "disk_use", iter([0, 5, 5, 5, 5, 5]).__next__)
    files = observations.Observations(
        tmp_path, jax.ShapeDtypeStruct((3,), np.uint8), observations.Size(1, 8, 2), create=True
    )
    for _ in range(3):
        files.read_each([np.array([2, 3, 7]), np.array([[3, 4]])])
        counts.append(len(requested))
    files.close()
    assert (counts, requested) == ([0, 4, 4], [2, 3, 4, 7])
