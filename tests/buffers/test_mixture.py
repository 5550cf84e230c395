"""Each batch of a mixture holds its shares, and each row is what its own buffer would have given."""

import pickle

import jax
import numpy as np
import pytest
import scipy.stats

import jaxreplay as jxr
from tests.buffers.support import EXACT, EXAMPLE, ITEMS, KEY, added, assert_same, held, steps

BUFFERS = jxr.TransitionBuffer(8, n_step=2, sampler=EXACT), jxr.TransitionBuffer(8, num_envs=2, compact=True)
MIXTURE = jxr.Mixture(BUFFERS, (1, 3))
SHAPE = (3000, 8)


@pytest.fixture(scope="module")
def states():
    """One holds 1, 2 and 3 at those priorities, and the other 10 to 13."""
    first = added(BUFFERS[0], steps([1, 2, 3], terminated=[0, 0, 1]), priorities=[1, 2, 3])
    return first, added(BUFFERS[1], steps([[10, 12], [11, 13]]))


def test_each_batch_holds_its_shares_in_shuffled_order(states):
    batch = jax.device_get(MIXTURE.sample(states, KEY, SHAPE))
    obs, sources = batch.data.obs, np.asarray(MIXTURE.sources(batch.ids))
    assert (sources == (obs >= 10)).all()
    assert (sources.sum(1) == 6).all()
    assert scipy.stats.chisquare((sources == 0).sum(0)).pvalue > 1e-3

    chances = dict.fromkeys(range(10, 14), 3 / 16) | {i: i / 24 for i in (1, 2, 3)}
    np.testing.assert_allclose(batch.probabilities, np.vectorize(chances.get)(obs), rtol=1e-6)
    assert (
        scipy.stats.chisquare([(obs == i).sum() for i in chances], obs.size * np.array([*chances.values()])).pvalue
        > 1e-3
    )
    rarest = obs.min(1, keepdims=True)
    np.testing.assert_allclose(batch.weights, np.where(sources, 1, rarest / obs), rtol=1e-6)
    assert (batch.lengths == np.where(obs < 3, 2, 1)).all()
    assert (batch.data.next_obs == obs + batch.lengths).all()


@pytest.mark.parametrize(
    ("shares", "size", "rows"),
    [
        ((1, 1, 1), 4, [2, 1, 1]),
        ((0.5, 0.3, 0.2), 4, [2, 1, 1]),
        ((0.15, 0.25, 0.6), 4, [1, 1, 2]),
        ((0.1, 0.3, 0.4), 4, [1, 1, 2]),
        (np.float32([0.7, 0.3, 0]), 5, [4, 1, 0]),
        ((0, 7, 1), 2, [0, 2, 0]),
    ],
)
@pytest.mark.filterwarnings("ignore:shares")
def test_rounding_by_largest_remainder(shares, size, rows):
    batch = jxr.Mixture([ITEMS] * 3, shares).sample([ITEMS.add(ITEMS.init(0), i) for i in range(3)], KEY, size)
    assert np.bincount(batch.data, minlength=3).tolist() == rows


def test_priorities_go_back_to_their_own_buffers():
    buffer = jxr.ItemBuffer(8, sampler=EXACT)
    mixture, states = (
        jxr.Mixture([buffer] * 2, [1, 1]),
        [buffer.add(buffer.init(0), np.array([i, i + 1])) for i in (8, 3)],
    )
    batch = mixture.sample(states, KEY, (2, 4), beta=0.0)
    updated = mixture.update_priorities(states, batch.ids, batch.data)
    assert [held(buffer, state).priorities.tolist() for state in updated] == [[8, 9], [3, 4]]
    assert np.all(mixture.sample(updated, KEY, (2, 4), beta=0.0).weights == 1)
    assert not buffer.get(states[0], batch.ids).valid.all(-1).any()


def test_a_buffer_with_too_little(states):
    uneven = BUFFERS[0].clear(states[0]), states[1]
    with pytest.raises(jxr.NotEnoughData, match=r"states\[0\]: The buffer offers 0"):
        MIXTURE.sample(uneven, KEY, 8)
    assert (MIXTURE.can_sample(uneven), MIXTURE.can_sample(states)) == (False, True)
    assert jxr.Mixture(BUFFERS, (0, 1)).can_sample(uneven)


def learn(mixture, states, key):
    batch = mixture.sample(states, key, SHAPE)
    return mixture.update_priorities(states, batch.ids, batch.data.reward)[0], batch


def test_a_second_call_compiles_nothing(states, compilations):
    learn(MIXTURE, states, KEY)
    before, again = compilations(), pickle.loads(pickle.dumps(MIXTURE))
    learn(again, states, KEY + 1)
    assert compilations() == before
    assert (again, hash(again)) == (MIXTURE, hash(MIXTURE))


def test_vmap_agrees_and_blanks_the_rows_of_a_buffer_with_too_little(states):
    both = jax.tree.map(lambda *leaves: np.stack(leaves), states, (BUFFERS[0].clear(states[0]), states[1]))
    mapped = jax.device_get(jax.jit(jax.vmap(learn, (None, 0, None)))(MIXTURE, both, KEY))
    assert_same(jax.tree.map(lambda leaf: leaf[0], mapped), learn(MIXTURE, states, KEY))
    batch = mapped[1][1]
    assert (batch.valid == np.asarray(MIXTURE.sources(batch.ids))).all()
    assert not any(leaf.any() for leaf in jax.tree.leaves(batch[~batch.valid].replace(ids=None)))
    assert_same(MIXTURE.update_priorities(states, batch.ids, np.full(SHAPE, 9.0)), states)


def test_wrong_calls_say_why(states):
    other, items = jax.eval_shape(BUFFERS[0].init, EXAMPLE.replace(action=0.0)), jax.eval_shape(ITEMS.init, EXAMPLE)

    def trace(mixture, first):
        jax.eval_shape(lambda first: mixture.sample((first, states[1]), KEY, SHAPE), first)

    for call, message in [
        (lambda: jxr.Mixture(ITEMS, [1]), "buffers: expected a list or tuple"),
        (lambda: jxr.Mixture([jxr.Queue(2)], [1]), "buffers that sample"),
        (lambda: jxr.Mixture(BUFFERS, [1]), "one for each of 2"),
        (lambda: jxr.Mixture(BUFFERS, [1, -1]), r"shares\[1\]: expected a number"),
        (lambda: jxr.Mixture(BUFFERS, [0, 0]), "one above 0"),
        (lambda: jax.jit(lambda share: jxr.Mixture(BUFFERS, [share, 1]))(1.0), "They fix shapes"),
        (lambda: MIXTURE.sample(states[0], KEY, 4), "states: expected a tuple"),
        (lambda: MIXTURE.can_sample(states[:1]), "one for each of 2"),
        (lambda: MIXTURE.sample(states[::-1], KEY, 4), "the state was made with"),
        (lambda: trace(MIXTURE, other), r"batch.data.action is float32\[\] from buffers\[0\]"),
        (lambda: trace(jxr.Mixture([ITEMS, BUFFERS[1]], [1, 3]), items), "batch is Batch from"),
        (lambda: MIXTURE.update_priorities(states, np.arange(4), np.ones(4)), "those of this mixture's batch"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
