"""`Stateful.learn` gives what its separate calls would, in one program, and an error in `update` loses nothing."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.host import shielding
from tests.buffers.support import assert_same

PRIORITIZED = jxr.ItemBuffer(8, sampler=jxr.Prioritized(), min_size=2)


def update(carry, batch):
    errors = batch.weights * (batch.data - carry["mean"])
    return {"mean": carry["mean"] + errors.mean() / 2}, errors, {"drawn": batch.data}


def twins(buffer=PRIORITIZED, **placement):
    return jxr.Stateful(buffer, seed=3, **placement), jxr.Stateful(buffer, seed=3)


def separately(replay, carry, times, **options):
    each = []
    for _ in range(times):
        batch = replay.sample(4, **options)
        carry, priorities, aux = jax.jit(update)(carry, batch)
        rescore = replay.update_scores if isinstance(replay.buffer, jxr.RankedBuffer) else replay.update_priorities
        rescore(batch.ids, priorities)
        each.append(aux)
    return carry, jax.tree.map(lambda *leaves: np.stack(leaves), *each)


def check_against_separate_calls(replay, twin, times, carry, function=update, **options):
    """The ring wraps, and one row waits at each call but the first."""
    expected = carry
    for number in np.arange(12, dtype=np.float32):
        for each in (replay, twin):
            each.add(number, **({"scores": number % 5} if isinstance(each.buffer, jxr.RankedBuffer) else {}))
        if number == 2:
            assert len(replay) == 3
        if number >= 3:
            before, (carry, aux) = carry, replay.learn(function, carry, 4, times=times, **options)
            assert np.isfinite(before["mean"])  # it was not donated
            assert_same((carry, aux), wanted := separately(twin, expected, times, **options))
            expected = wanted[0]
    assert_same((replay.state, replay.key == twin.key), (twin.state, True))
    return carry


@pytest.mark.parametrize(
    ("buffer", "times", "options"),
    [
        (PRIORITIZED, 3, {"beta": 0.9}),
        (jxr.ItemBuffer(8), 1, {"replace": False, "recent": 5}),
        pytest.param(jxr.RankedBuffer(8, staleness=0.2), 2, {}, marks=pytest.mark.slow),
    ],
    ids=["prioritized", "uniform", "ranked"],
)
def test_it_matches_separate_calls_and_is_one_program(buffer, times, options):
    replay, twin = twins(buffer)
    check_against_separate_calls(replay, twin, times, {"mean": np.float32(0)}, **options)
    programs = replay._in_place._programs
    assert [ready is not None for (call, *_), ready in programs.items() if call.has_users_code] == [True] * 2


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", ["batch_device", "carry", "debug_nans"])
def test_it_gives_the_same_by_separate_calls(elsewhere):
    home, other = jax.devices()[:2]
    replay, twin = twins(device=home, batch_device=other) if elsewhere == "batch_device" else twins()
    carry = jax.device_put({"mean": np.float32(0)}, other if elsewhere == "carry" else None)
    with jax.debug_nans(elsewhere == "debug_nans"):
        carry = check_against_separate_calls(replay, twin, 2, carry)
    assert carry["mean"].devices() == {home if elsewhere == "debug_nans" else other}
    if elsewhere == "batch_device":
        assert {device for leaf in jax.tree.leaves(replay.state) for device in leaf.devices()} == {home}


def needs_a_petabyte(carry, batch):
    line = batch.data[0] + jnp.arange(2.0**24)
    return carry + jnp.sort(line[:, None] * line[None]).sum(), batch.data, None


def fails_while_running(carry, batch):
    def refuse(_):
        raise ArithmeticError("refused")

    return jax.pure_callback(refuse, carry, batch.data), batch.data, None


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda carry, batch: 1 / 0, ZeroDivisionError, "division"),
        (lambda carry, batch: (carry, batch.data), TypeError, r"\(carry, priorities, aux\), got a tuple of 2"),
        (lambda carry, batch: (carry, batch.data.sum(), None), ValueError, r"priorities: expected shape \(4,\)"),
        (fails_while_running, Exception, "refused"),
        pytest.param(needs_a_petabyte, Exception, "(?i)memory|allocat", marks=pytest.mark.slow),
        ([], TypeError, "update: expected a function"),
    ],
    ids=["raises", "pair", "shape", "callback", "memory", "list"],
)
def test_an_error_in_update_loses_nothing(function, error, message):
    replay = twins()[0]
    replay.add(np.float32(1)), len(replay), replay.add(np.float32(2))
    with pytest.raises(error, match=message):
        jax.block_until_ready(replay.learn(function, jnp.zeros(()), 4))
    batch = jax.device_get(replay.get_all())
    assert (batch[batch.valid].data.tolist(), batch[batch.valid].priorities.tolist()) == ([1, 2], [1, 1])


def test_too_little_raises_and_changes_nothing():
    replay, carry = twins()[0], {"mean": np.float32(0)}
    with pytest.raises(jxr.NotEnoughData, match="no store yet"):
        replay.learn(update, carry, 4)
    replay.add(np.float32(5))
    key = replay.key
    with pytest.raises(jxr.NotEnoughData, match="offers 1 items and sampling needs 2"):
        replay.learn(update, carry, 4, times=3, beta=0.9)
    assert (replay.key == key, replay.max_priority(), len(replay)) == (True, 1, 1)
    with pytest.raises(ValueError, match="times: expected at least 1"):
        replay.learn(update, carry, 4, times=0)
    with pytest.raises(TypeError, match="called under jit or another trace"):
        jax.vmap(lambda carry: replay.learn(update, carry, 4))({"mean": np.zeros(2)})


def test_a_bound_method_is_traced_once_and_its_agent_can_be_freed():
    class Agent:
        def __init__(self):
            self.replay, self.traces = jxr.Stateful(jxr.ItemBuffer(8)), 0

        def update(self, carry, batch):
            self.traces += 1
            return carry, None, None

    agent = Agent()
    agent.replay.add(np.float32(1))
    for _ in range(3):  # with a waiting step, and then without
        agent.replay.learn(agent.update, None, 4)
    assert agent.traces == 1
    replay = weakref.ref(agent.replay)
    del agent
    gc.collect()
    assert replay() is None


def counting(carry, batch):
    return jax.tree.map(lambda leaf: jax.random.fold_in(leaf, 1) if leaf.ndim == 0 else leaf + 1, carry), None, None


def test_only_a_call_like_an_earlier_one_goes_without_the_shield(monkeypatch):
    """Any other would pass through JAX's Python, and so would a typed key on its way back."""
    hops, finish = [], shielding._HELPER.finish
    monkeypatch.setattr(shielding._HELPER, "finish", lambda step: hops.append(finish(step)))
    replay = jxr.Stateful(jxr.ItemBuffer(8))

    def hops_for(carry):
        hops.clear()
        replay.add(np.float32(1))
        return replay.learn(counting, carry, 4)[0], len(hops)

    pair, triple, key = jnp.zeros(2), jnp.zeros(3), jax.random.key(0)
    results, counts = zip(*map(hops_for, [pair, pair, triple, triple, key, key]), strict=True)
    assert counts == (1, 0, 1, 0, 1, 1)
    assert [result.tolist() for result in results[:4]] == [[1, 1]] * 2 + [[1, 1, 1]] * 2
    assert results[5] == jax.random.fold_in(key, 1)
    with jax.numpy_rank_promotion("allow"):  # a setting that the call was not made with before, so the guard stops it
        assert [hops_for(pair)[1] for _ in range(2)] == [1, 1]
    assert len(replay) == 8
