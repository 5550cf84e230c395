"""What earlier releases saved still opens, whole. The files in `tests/data` are never written again."""

import functools
import importlib
import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.released.pickles import MOVED
from tests.buffers.support import assert_same, bits, held, laid_out
from tests.checkpoint import batched_statistics, histories, released_settings
from tests.checkpoint.every_state import DATA as STEPS
from tests.checkpoint.every_state import OBJECTS, build
from tests.transforms.helpers import assert_close

DATA = Path(__file__).parents[1] / "data"
# `format-1.pkl` is this dict, as `save_object` wrote it.
SETTINGS = OBJECTS | {
    "constant": jxr.Parameter(1.0),
    "decay": jxr.DecayParameter(1.0, min_value=0.1),
    "normalizer": jxr.StandardNormalizer(),
    "bounded": jxr.MinMaxNormalizer(jxr.Box(0, [1, 2])),
    "discrete": jxr.Discrete(2),
}


@pytest.fixture(scope="module")
def built():
    return jax.jit(build)()


@pytest.fixture(scope="module")
def pickled():
    """Every public name, the states of `build` but for its key, and what the buffers read from them."""
    return pickle.loads((DATA / "format-1-values.pkl").read_bytes())


def without_positions(tree):
    """Format 1 does not say how many steps an episode had before the oldest row, and no read can tell."""

    def blank(node):
        has_marks = isinstance(node, jxr.BufferState) and hasattr(node.store, "marks")
        return node.replace(store=node.store.replace(marks=None, position=None)) if has_marks else node

    return jax.tree.map(blank, tree, is_leaf=lambda node: isinstance(node, jxr.BufferState))


def check_every_state(s):
    o = OBJECTS
    items = held(o["item"], s["item"])
    assert (items.data["half"][:, 0, 1].tolist(), (items.probabilities * 8).tolist()) == ([5, 9, 13], [1, 2, 5])
    assert o["item"].max_priority(s["item"]) == 5
    batch = held(o["transition"], o["transition"].end_episodes(s["transition"]))
    assert batch.data.obs.T.tolist() == [[1, 2, 3, 0, 0, 6, 7, 8, 9, 0, 11, 12], list(range(3, 15))]
    assert batch.data.reward.tolist() == [5.5, 4, 5, 10, 11.5, 13, 14.5, 10, 17.5, 19, 13, 14]
    assert batch.priorities.tolist() == list(range(3, 15))
    assert held(o["sequence"], s["sequence"]).data.obs.tolist() == [[5, 0, 0], [6, 8, 10], [7, 9, 11], [10, 0, 0]]
    assert held(o["episode"], s["episode"]).data.obs.tolist() == [[7, 9, 11, 13], [6, 8, 10, 0]]
    assert o["rollout"].get_all(s["rollout"]).data.tolist() == [[0, 0], [7, 0]]
    assert [o[name].read(s[name]).tolist() for name in ("linear", "variance", "windowed", "stack")] == [
        0.75,
        0.5,
        0.5,
        [1, 2],
    ]
    assert [o[name].mean(s[name]) for name in ("standard", "exponential", "window")] == [3, 2.75, 3]
    assert o["rewards"].normalize(s["rewards"], 4.0) == o["standard"].std(s["standard"]) == 2
    assert o["tracker"].read(s["tracker"]).total.tolist() == [0, 5]
    assert s["trace"].tolist() == [0, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_every_kind_of_state_loads_with_its_contents(version, built):
    loaded = jxr.load(DATA / f"format-{version}", jax.eval_shape(build))
    check_every_state(loaded)
    assert jax.random.key_data(loaded["key"]).tolist() == [0, 5]
    assert bits(without_positions(loaded)) == bits(without_positions(built))


@functools.cache
def lived(layout):
    with laid_out(layout):
        return jax.jit(lambda: histories.build())()


@functools.cache
def loaded_streams(version, layout):
    return jxr.load(DATA / f"format-{version}-streams", lived(layout))


@pytest.mark.slow
@pytest.mark.parametrize("name", histories.BUFFERS)
def test_streams_of_format_1_read_and_go_on_as_if_never_saved(name):
    buffer = histories.BUFFERS[name]

    def look(state):
        batch = buffer.get_all(state)
        around = buffer.extent(state, batch.ids), buffer.read(state, batch.ids, range(-6, 6), pad="edge")
        return batch, around, buffer.history(state), state.store.splits

    @jax.jit
    @jax.vmap
    def go_on(state, length):
        def step(state, inputs):
            return buffer.add(state, inputs[0], mask=inputs[1]), look(state)

        return jax.lax.scan(step, state, histories.steps(length, 20, 26))[1]

    states = loaded_streams(1, "cpu")[name], lived("cpu")[name]
    assert bits(go_on(states[0], histories.LENGTHS)) == bits(go_on(states[1], histories.LENGTHS))


@pytest.mark.slow
def test_either_format_loads_into_a_padded_layout():
    assert bits(loaded_streams(2, "tpu")) == bits(lived("tpu"))
    assert bits(without_positions(loaded_streams(1, "tpu"))) == bits(without_positions(lived("tpu")))


def test_pickled_settings_still_open():
    settings = pickle.loads((DATA / "format-1.pkl").read_bytes())
    assert settings == SETTINGS
    assert jax.tree.structure(settings) == jax.tree.structure(SETTINGS)


@pytest.mark.parametrize("version", released_settings.BY_VERSION)
def test_pickled_settings_of_a_release_still_open(version):
    opened = pickle.loads((DATA / f"settings-{version}.pkl").read_bytes())["settings"]
    made = released_settings.BY_VERSION[version]()
    assert opened == made
    assert jax.tree.structure(opened) == jax.tree.structure(made)
    # A field that a class has gained since is missing from `vars`, and so needs a default in the class.
    assert list(map(repr, opened)) == list(map(repr, made))


@pytest.mark.parametrize(("version", "count"), [("0.2.0", 92), ("0.3.0", 112)])
def test_pickled_names_of_a_release_are_todays(version, count):
    names = pickle.loads((DATA / f"settings-{version}.pkl").read_bytes())["names"]
    assert len(names) == count
    for path, value in names.items():
        module, _, name = path.rpartition(".")
        assert value is getattr(importlib.import_module(module), name)


def test_pickled_names_are_todays(pickled):
    assert len(pickled["names"]) == 62
    for path, value in pickled["names"].items():
        assert value is getattr(jxr, path.removeprefix("jaxreplay."))


@pytest.mark.parametrize("path", MOVED)
def test_a_released_path_imports(path):
    assert functools.reduce(getattr, path.split(".")[1:], jxr) is importlib.import_module(path)


def test_pickled_states_and_results_still_open(pickled, built):
    check_every_state(pickled["states"])
    results = pickled["results"]
    assert_same(results["steps"], STEPS)
    assert_same(results["transitions"], OBJECTS["transition"].get_all(built["transition"]))
    assert_same(results["episodes"], OBJECTS["episode"].get_all(built["episode"]))
    history = OBJECTS["episode"].history(built["episode"])
    assert_same(results["history"], history.replace(offsets=None, episode_terminated=None))
    assert np.shape(results["history"][0].returns) == (2,)


@pytest.mark.parametrize("suffix", ["", ".pkl", ".msgpack"], ids=["save", "pickle", "flax"])
def test_batched_statistics_of_format_1_go_on_as_if_never_saved(suffix):
    path, built = DATA / f"format-1-statistics{suffix}", batched_statistics.build()
    loaded = {
        "": lambda: jxr.load(path, jax.eval_shape(lambda: built)),
        ".pkl": lambda: pickle.loads(path.read_bytes()),
        ".msgpack": lambda: flax.serialization.from_bytes(built, path.read_bytes()),
    }[suffix]()
    later = np.where(batched_statistics.VALUES > 1, np.nan, batched_statistics.VALUES)[:, 4:8]
    assert_close(*(batched_statistics.results(states, later) for states in (loaded, built)))


def test_statistics_of_format_1_with_other_shapes_are_refused():
    like = jax.tree.map(lambda leaf: leaf[0], batched_statistics.build())
    with pytest.raises(ValueError, match=r"like\['exponential'\].* has float32\[3, 3\], but like has float32\[3\]"):
        jxr.load(DATA / "format-1-statistics", like)


@pytest.mark.slow
def test_statistics_that_a_buffer_of_format_1_holds_as_data():
    def read(states):
        batch = jax.vmap(batched_statistics.LEAGUE.get_all)(states)
        data = jax.tree.map(lambda leaf: leaf.reshape(4, *leaf.shape[2:])[:3], batch.data)
        return jax.random.key_data(data["key"]), batched_statistics.results(data["statistics"], later)

    built, later = batched_statistics.stored(), batched_statistics.VALUES[:, 4:8]
    loaded = jxr.load(DATA / "format-1-stored-statistics", jax.eval_shape(lambda: built))
    assert_close(read(loaded), read(built))


def test_the_states_that_came_with_format_2_load():
    """`format-2-additions` has a queue that took 1 to 5, of which it dropped the last, gave two and took 6."""
    queue, scale = jxr.Queue(4), jxr.PercentileScale(0, 100, rate=0.5)
    queued, percentiles = jxr.load(DATA / "format-2-additions", (queue.init(0), scale.init()))
    assert (queue.take(queued, 3)[1].data.tolist(), queue.dropped(queued)) == ([3, 4, 6], 1)
    assert (scale.read(percentiles), scale.dropped(percentiles)) == (4, 1)


def test_trajectories_a_reservoir_and_ranked_entries_load():
    """`format-2-keeping` has the states of these buffers after 1 to 5, which were also their own scores.

    Step 3 was done, and the reservoir kept 1, 4 and 5.
    """
    buffers = jxr.TrajectoryBuffer(4, 2, boundary="pad"), jxr.Reservoir(3), jxr.RankedBuffer(3, staleness=1.0)
    states = jxr.load(DATA / "format-2-keeping", jax.eval_shape(lambda: [buffer.init(0) for buffer in buffers]))
    sequences, kept, best = map(held, buffers, states)
    assert (sequences.data.tolist(), sorted(kept.data.tolist())) == ([[2, 3], [3, 0], [4, 5]], [1, 4, 5])
    assert best.data.tolist() == best.priorities.tolist() == [1, 2, 5]
    np.testing.assert_allclose(best.probabilities, [4 / 7, 3 / 7, 0], rtol=1e-6)
