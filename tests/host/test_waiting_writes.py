"""`Stateful` lets writes wait on the host, and no call can tell. It compiles little, and keeps to its devices."""

import dataclasses
import gc
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxreplay as jxr
from jaxreplay.base.settings import enable_x64
from jaxreplay.checkpoint import loading
from tests.buffers.support import EXACT, EXAMPLE, assert_same, bits, steps

SLOW = pytest.mark.slow
BUFFERS = {
    "transition": jxr.TransitionBuffer(40, num_envs=2, sampler=EXACT, min_size=24),
    "episode": jxr.EpisodeBuffer(60, 12, num_envs=2, min_size=3),
}


def outcome(call):
    try:
        return call()
    except ValueError as error:
        return type(error), str(error)


@pytest.mark.parametrize("name", ["transition", pytest.param("episode", marks=SLOW)])
def test_any_calls_give_what_the_pure_buffer_does(name):
    buffer, rng = BUFFERS[name], np.random.default_rng(0)
    replay, state, refused = jxr.Stateful(buffer), buffer.init(EXAMPLE), []
    replay.init(EXAMPLE)
    for _ in range(300):
        if (choice := rng.random()) < 0.6:
            method, shape = ("add", (2,)) if choice < 0.55 else ("extend", (11, 2))
            obs, flags = rng.integers(0, 2, shape), rng.choice([0, 1, 2], shape, p=[0.745, 0.25, 0.005])
            data = steps(obs, next_obs=rng.integers(0, 2, shape), terminated=flags)
            options = {
                "mask": rng.random(shape) < 0.9,
                "priorities": rng.integers(1, 5, shape) if choice < 0.3 else None,
            }
            expected = outcome(lambda: getattr(buffer, method)(state, data, **options))  # noqa: B023
            got = outcome(lambda: getattr(replay, method)(data, **options))  # noqa: B023
            assert got == (expected if isinstance(expected, tuple) else None)
            state = state if got else expected
        elif choice < 0.63:
            state = buffer.end_episodes(state)
            replay.end_episodes()
        elif choice < 0.98:
            expected = outcome(lambda: buffer.sample(state, jax.random.split(replay.key)[1], 4))  # noqa: B023
            batch = outcome(lambda: replay.sample(4))
            refused.append(isinstance(expected, tuple))
            if refused[-1]:
                assert batch == expected
                continue
            assert_same(batch, expected)
            errors = jnp.asarray(rng.integers(1, 5, 4), jnp.float32)
            state = buffer.update_priorities(state, batch.ids, errors)
            replay.update_priorities(batch.ids, errors)
            errors.delete()  # as a donation would
        else:
            state = buffer.clear(state)
            replay.clear()
    assert 10 < sum(refused) < len(refused) - 10
    assert_same(replay.get_all(), buffer.get_all(state))


@pytest.mark.filterwarnings("ignore:min_size")
@pytest.mark.parametrize("put", [np.asarray, jax.device_put], ids=["host", "device"])
def test_a_draw_notices_when_evictions_leave_too_little(put):
    replay = jxr.Stateful(jxr.EpisodeBuffer(16, 5, compact=True, min_size=10))
    replay.extend(steps(np.arange(16), terminated=np.ones(16, bool)))
    assert len(replay) == 15
    replay.sample(1)
    for _ in range(4):
        replay.add(jax.tree.map(put, steps(0)))  # it stores two frames, and so evicts two episodes of one step
    with pytest.raises(jxr.NotEnoughData, match="offers 8 items"):
        replay.sample(1)


def test_a_draw_notices_a_clear():
    replay = jxr.Stateful(jxr.ItemBuffer(8))
    replay.extend(np.arange(8))
    replay.sample(4)
    replay.clear()
    with pytest.raises(jxr.NotEnoughData, match="offers 0 items"):
        replay.sample(4)


def test_a_step_like_an_earlier_one_but_for_its_shape_is_refused():
    replay = jxr.Stateful(jxr.ItemBuffer(8))
    replay.add(np.zeros((2, 3), np.float32))
    with pytest.raises(ValueError, match=r"expected shape \(2, 3\), got shape \(3, 2\)"):
        replay.add(np.zeros((3, 2), np.float32))


def test_a_step_like_an_earlier_one_is_still_checked_by_its_values():
    replay = jxr.Stateful(jxr.ItemBuffer(8))
    replay.init({"small": np.uint8(0), "count": 0})

    def add(small=1, count=np.int64(1), mask=1.0):  # noqa: B008
        replay.add({"small": small, "count": np.ma.array(count) if mask == 0 else count}, mask=mask)

    add(), add(mask=0.0)
    for changes in ({"small": 256}, {"small": 2**70}, {"count": np.int64(2**31)}, {"mask": 0.5}, {"mask": np.nan}):
        with pytest.raises((TypeError, ValueError), match=next(iter(changes))):
            add(**changes)
    with pytest.raises(TypeError, match="masked array"):
        add(count=np.ma.array(1, mask=True), mask=0.0)
    add(255, np.int64(-5))
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(replay.newest(2).data)) == {
        "small": [1, 255],
        "count": [1, -5],
    }


def test_every_dtype_and_memory_order_comes_back_bit_for_bit(x64):
    values = np.arange(-15, 15).reshape(3, 2, 5).T
    dtypes = [bool, "int8", "uint16", "float16", jnp.bfloat16, jnp.float8_e4m3fn, "complex64", int, float]
    data = [values.astype(jax.dtypes.canonicalize_dtype(dtype)) for dtype in dtypes]
    data = *data, np.zeros((5, 0)), np.full(5, np.nan), jax.random.split(jax.random.key(0), 5)
    replay, buffer = jxr.Stateful(jxr.ItemBuffer(7)), jxr.ItemBuffer(7)
    first = jax.tree.map(lambda leaf: leaf[0], data)
    for each in (first, first, data):
        replay.add(each)
    expected = buffer.add(buffer.add(buffer.add(buffer.init(first), first), first), data)
    assert bits(replay.get_all()) == bits(buffer.get_all(expected))


@pytest.mark.parametrize(
    ("buffer", "put"),
    [
        (jxr.TransitionBuffer(9000), np.asarray),
        pytest.param(jxr.EpisodeBuffer(9000, 600), jax.device_put, marks=SLOW),
    ],
)
def test_forty_lengths_cost_at_most_ten_compilations(buffer, put, compilations):
    lengths = np.random.default_rng(0).permutation([*range(1, 31), *range(60, 600, 54)])
    episodes = [jax.tree.map(put, steps(np.arange(n), terminated=np.arange(n) == n - 1)) for n in lengths]
    replay, before = jxr.Stateful(buffer), compilations()
    for episode in episodes:
        replay.extend(episode)
        assert len(replay)
    assert compilations() - before <= 10
    history = jax.device_get(replay.history())
    assert history.data.obs[history.valid].tolist() == [t for n in lengths for t in range(n)]


LARGE = {
    "n-step": jxr.TransitionBuffer(2**20, n_step=2, sampler=jxr.Prioritized()),
    "frames": jxr.SequenceBuffer(
        2**20, 3, stride=2, frame_stack=2, compact=True, sampler=jxr.Prioritized(max_over="buffer")
    ),
}


@pytest.mark.parametrize("name", ["n-step", pytest.param("frames", marks=SLOW)])
def test_writes_that_share_a_program_are_in_place(name):
    replay = jxr.Stateful(LARGE[name])
    for obs in (0, 1, 2):
        replay.add(steps(obs, terminated=True))
        replay.update_priorities(ids := replay.sample(4).ids, np.ones(4))
    assert len(replay._in_place._programs) == 2  # an add with a draw, and an update
    replay.add(steps(3))
    replay.overwrite(ids, reward=np.ones(4))
    if name == "frames":
        replay.add(steps(4)), replay.add(steps(5))
        replay.add(jax.device_put(steps(6)))
    programs = [ready.program.compiled for ready in replay._in_place._programs.values()]
    assert max(program.memory_analysis().temp_size_in_bytes for program in programs) < 2**18


@pytest.mark.slow
def test_memory_is_flat_over_twenty_thousand_calls():
    replay = jxr.Stateful(jxr.ItemBuffer(1000, sampler=jxr.Prioritized()))

    def used(rounds):
        for _ in range(rounds):
            for value in range(8):
                replay.add(np.full(8, value, np.float32))
            replay.update_priorities(replay.sample(4).ids, np.ones(4))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    used(10)
    tracemalloc.start()
    try:
        (before, arrays), (after, later_arrays) = used(100), used(2000)
    finally:
        tracemalloc.stop()
    assert after - before < 50_000
    assert later_arrays == arrays


def test_it_takes_a_queue():
    replay = jxr.Stateful(jxr.Queue(4))
    assert (replay.room(), replay.dropped()) == (4, 0)
    replay.extend(np.arange(3))
    with pytest.raises(ValueError, match="room for 1 entries, got 2"):
        replay.extend(np.arange(2))
    replay.add(7)
    with pytest.raises(ValueError, match="room for 0 entries, got 1"):
        replay.add(8)
    assert (replay.take(3).data.tolist(), replay.room()) == ([0, 1, 2], 3)
    with pytest.raises(jxr.NotEnoughData):
        replay.take(2)
    with pytest.raises(TypeError, match="a Queue has none"):
        replay.add(1, priorities=1.0)
    replay.clear()
    assert len(replay) == 0


def test_the_buffer_and_the_key_may_be_set():
    replay = jxr.Stateful(jxr.TransitionBuffer(8, n_step=2))
    replay.extend(steps([1, 2, 3, 4]))
    key, first = replay.key, replay.sample(16)
    assert first.ids.tolist() != replay.sample(16).ids.tolist()
    replay.key, replay.buffer = jax.random.key_data(key), dataclasses.replace(replay.buffer, gamma=0.5)
    again = replay.sample(16)
    assert (again.ids.tolist(), set(again.discount.tolist())) == (first.ids.tolist(), {0.25})
    with pytest.raises(ValueError, match="n_step: the state was made with 2"):
        replay.buffer = jxr.TransitionBuffer(8)
    with pytest.raises(TypeError, match="key: expected one PRNG key"):
        replay.key = 0
    replay.buffer = dataclasses.replace(replay.buffer, min_size=4)
    with pytest.raises(jxr.NotEnoughData):
        replay.sample(16)


MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
SPLIT, WHOLE = NamedSharding(MESH, PartitionSpec("rows")), NamedSharding(MESH, PartitionSpec())


@pytest.mark.parametrize(
    ("device", "batch_device"),
    [
        (jax.devices()[3], SPLIT),
        pytest.param(None, jax.devices()[2], marks=SLOW),
        pytest.param(WHOLE, SPLIT, marks=SLOW),
    ],
)
def test_the_store_stays_and_batches_go_where_they_are_asked(device, batch_device, tmp_path):
    replay = jxr.Stateful(jxr.ItemBuffer(8, sampler=EXACT), device=device, batch_device=batch_device)
    home = getattr(device, "device_set", {device or jax.devices()[0]})
    replay.extend(np.arange(4))
    with replay.batches(4) as batches:
        for batch in (replay.sample(4), next(batches), replay.newest(3)):
            assert batch.data.devices() == getattr(batch_device, "device_set", {batch_device})
    batch = replay.sample(4)
    assert batch.data.is_fully_replicated == (batch_device is not SPLIT)
    replay.update_priorities(batch.ids, batch.data + 1)
    replay.add(batch.data + 4)
    replay.save(tmp_path)
    replay.load(tmp_path)
    assert replay.get_all().priorities.tolist() == [1, 2, 3, 4, 4, 4, 4, 4]
    assert all(leaf.devices() == home for leaf in jax.tree.leaves(replay.state))


def test_a_store_is_not_split():
    with pytest.raises(ValueError, match="to split batches use batch_device"):
        jxr.Stateful(jxr.ItemBuffer(8), device=SPLIT)


def test_load_first_frees_a_store_that_holds_nothing_and_no_other(tmp_path, monkeypatch):
    replay = jxr.Stateful(jxr.ItemBuffer(8))
    replay.add(5)
    replay.save(tmp_path)

    def fail(path, manifest, like, local):
        raise OSError(f"alive: {column() is not None}")

    with monkeypatch.context() as patch:
        patch.setattr(loading, "load_opened", fail)
        for held in ([], [7], [jax.device_put(np.int32(7))]):
            replay.init(0)
            for entry in held:
                replay.add(entry)
            column = weakref.ref(replay.state.store.table.columns)
            with pytest.raises(OSError, match=f"alive: {bool(held)}"):
                replay.load(tmp_path)
            assert len(replay) == len(held)
    replay.init(0)
    replay.load(tmp_path)
    assert replay.newest(1).data.tolist() == [5]


def test_a_write_of_numpy_alone_leaves_the_store_on_its_device():
    replay = jxr.Stateful(jxr.ItemBuffer(8), device=(device := jax.devices()[1]))
    replay.add(1.0)
    assert replay.state.store.table.columns.devices() == {device}
    with jax.default_device(device):
        replay.state = replay.buffer.init(0.0)
    replay.clear()
    assert replay.state.store.table.columns.devices() == {device}


def test_an_update_from_a_device_that_jax_refuses_is_refused_at_once():
    replay = jxr.Stateful(jxr.ItemBuffer(8, sampler=EXACT))
    replay.add(jax.device_put(np.float32(1), jax.devices()[0]))
    with pytest.raises(ValueError, match="incompatible devices"):
        replay.update_priorities(np.asarray(replay.sample(2).ids), jax.device_put(np.ones(2), jax.devices()[1]))
    assert len(replay) == 1


def test_one_draw_on_another_device_does_not_keep_the_later_ones_there():
    replay, (home, other) = jxr.Stateful(jxr.ItemBuffer(8, sampler=EXACT)), jax.devices()[:2]
    replay.add(1.0)
    assert len(replay) == 1
    with jax.default_device(other):
        replay.sample(2), replay.sample(2)
    replay.sample(2, beta=jax.device_put(0.5, other))
    for _ in range(2):
        data = replay.sample(2).data
        assert (data.devices(), data.committed) == ({home}, False)


def test_a_write_that_waits_outlasts_the_settings_of_its_call():
    replay = jxr.Stateful(jxr.ItemBuffer(8))
    with enable_x64(True):
        replay.add({"count": np.int64(2**40 + 5), "value": np.nan})
    with jax.debug_nans(True):
        assert len(replay) == 1
    with enable_x64(True), replay.batches(1) as batches:
        assert next(batches).data["count"].tolist() == [2**40 + 5]


def test_the_state_may_be_read_under_a_trace_and_loaded_after_a_donation(tmp_path):
    replay = jxr.Stateful(buffer := jxr.ItemBuffer(8))
    replay.add(5)
    assert jax.jit(lambda key: buffer.sample(replay.state, key, 1).data)(replay.key).tolist() == [5]
    replay.save(tmp_path)
    jax.jit(buffer.add, donate_argnums=0)(replay.state, 6)
    assert "donated" in repr(replay)
    with pytest.raises(ValueError, match="it was donated"):
        replay.add(7)
    replay.load(tmp_path)
    assert len(replay) == 1
