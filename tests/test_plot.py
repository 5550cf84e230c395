"""What `jaxreplay.plot` draws, read back from the axes and compared with the data that went in."""

import importlib
import runpy
import sys

import jax
import numpy as np
import pytest

import jaxreplay as jxr

plt = pytest.importorskip("matplotlib.pyplot")
plot = importlib.import_module("jaxreplay.plot")

EXAMPLE = jxr.Transition(0, 0, 0.0, 0, terminated=False, truncated=False)
ITEMS = jxr.ItemBuffer(8, sampler=jxr.Prioritized(alpha=1.0, epsilon=0.0))
EPISODES = jxr.EpisodeBuffer(18, 4, num_envs=3, sampler=jxr.Prioritized(alpha=0.5, epsilon=0.0))


@pytest.fixture
def ax():
    """Axes that pyplot does not know, so no test needs a display or leaves a figure open."""
    return plt.Figure().subplots()


def written(buffer, *envs, priorities=1.0):
    """A state after each environment's steps: `.` goes on, `x` terminates, `o` is truncated and `b` is both."""
    codes = np.array([list(steps.ljust(max(map(len, envs)))) for steps in envs]).T
    codes = codes if buffer.num_envs else codes[:, 0]
    obs = np.indices(codes.shape, np.int32)[0]
    flags = {"terminated": np.isin(codes, ["x", "b"]), "truncated": np.isin(codes, ["o", "b"])}
    steps = jxr.Transition(obs, obs, obs, obs + 1, **flags)
    priorities = np.broadcast_to(priorities, codes.shape)
    return buffer.extend(buffer.init(EXAMPLE), steps, mask=codes != " ", priorities=priorities)


def holding(priorities):
    given = np.resize(np.float32(priorities), 8)
    return ITEMS.extend(ITEMS.init(0), np.arange(8), mask=np.arange(8) < len(priorities), priorities=given)


def markers(ax, name):
    (found,) = (collection for collection in ax.collections if collection.get_label() == name)
    return np.asarray(found.get_offsets()), found.get_sizes()


def picture(ax):
    """Each environment's band, in the letters of `written`."""
    cells = np.where(np.asarray(ax.images[0].get_array()) == 1, ".", " ")
    labels = {collection.get_label() for collection in ax.collections}
    for name in labels & {"terminated", "truncated"}:
        for step, env in markers(ax, name)[0].astype(int):
            assert cells[env, step] == "."
            cells[env, step] = "x" if name == "terminated" else "o"
    return ["".join(row) for row in cells]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def shares(ax, *priorities):
    """The height of the bars and of the line at each of these priorities."""
    bars = ax.containers[0]
    draws, edges, _ = ax.patches[-1].get_data()
    assert all(ax.get_xlim()[0] < priority < ax.get_xlim()[1] for priority in priorities)
    items = [sum(bar.get_height() for bar in bars if 0 <= p - bar.get_x() < bar.get_width()) for p in priorities]
    return items, draws[np.searchsorted(edges, priorities) - 1].tolist()


@pytest.mark.parametrize(
    "buffer",
    [
        jxr.TransitionBuffer(18, n_step=3, num_envs=3, frame_stack=2),
        EPISODES,
    ],
    ids=lambda buffer: type(buffer).__name__,
)
def test_fill_shows_wrapped_uneven_and_empty_environments(buffer, ax):
    assert plot.fill(buffer, written(buffer, ".x..o.b..", "x.o.", ""), ax=ax) is ax
    assert picture(ax) == [".o.x..", "x.o.  ", "      "]
    assert legend(ax) == ["10 of 18 held", "2 terminated", "2 truncated"]
    assert ax.images[0].get_extent() == [-0.5, 5.5, 2.5, -0.5]


def test_fill_shows_the_room_that_compact_gives_to_first_observations(ax):
    buffer, obs = jxr.SequenceBuffer(8, 2, compact=True), np.arange(0, 40, 2)  # no obs is the previous next_obs
    steps = jxr.Transition(obs, obs, obs, obs + 1, terminated=obs < 36, truncated=obs >= 36)
    plot.fill(buffer, buffer.extend(buffer.init(EXAMPLE), steps), ax=ax)
    assert picture(ax) == ["xxoo    "]


@pytest.mark.parametrize(("count", "expected"), [(0, "        "), (3, "...     "), (8, "........")])
def test_fill_of_items_has_no_ends(count, expected, ax):
    plot.fill(ITEMS, holding([1.0] * count), ax=ax)
    assert (picture(ax), legend(ax)) == ([expected], [f"{count} of 8 held"])


def test_fill_of_a_rollout_keeps_cells_in_place(ax):
    buffer = jxr.RolloutBuffer(4, num_envs=2)
    state = buffer.add_at(buffer.init(0), np.arange(3), step=np.array([3, 0, 2]), env=np.array([0, 1, 1]))
    assert picture(plot.fill(buffer, state, ax=ax)) == ["   .", ". . "]


def test_fill_bins_many_environments(ax):
    buffer = jxr.TransitionBuffer(4096 * 4, num_envs=4096)
    plot.fill(buffer, written(buffer, *["x..o"] * 512, *[".x", ""] * 1792), ax=ax)
    held = np.asarray(ax.images[0].get_array())
    assert len(held) < 4096
    np.testing.assert_array_equal(held, [[1] * 4] * (len(held) // 8) + [[0.5, 0.5, 0, 0]] * (len(held) * 7 // 8))
    assert legend(ax) == ["5,632 of 16,384 held", "2,304 terminated", "512 truncated"]

    (terminated, areas), (truncated, full_area) = markers(ax, "terminated"), markers(ax, "truncated")
    assert [(step, env // 512) for step, env in terminated] == [(0, 0)] + [(1, band) for band in range(1, 8)]
    assert [(step, env // 512) for step, env in truncated] == [(3, 0)]
    assert (areas / full_area).tolist() == [1] + [0.5] * 7


def test_fill_bins_a_long_stream(ax):
    buffer = jxr.TransitionBuffer(10_007)
    plot.fill(buffer, written(buffer, "...x" * 1000 + "...o" * 500), ax=ax)
    held = np.asarray(ax.images[0].get_array())
    assert held.size < 1000
    assert held.mean() == pytest.approx(6000 / 10_007, abs=1 / held.size)
    (terminated, areas), (truncated, other_areas) = markers(ax, "terminated"), markers(ax, "truncated")
    assert len(terminated) + len(truncated) < 100
    assert "binned" in ax.get_xlabel()
    assert areas.sum() / other_areas.sum() == pytest.approx(2)
    assert np.average(terminated[:, 0], weights=areas) == pytest.approx(2000, rel=0.01)
    assert np.average(truncated[:, 0], weights=other_areas) == pytest.approx(5000, rel=0.01)


@pytest.mark.parametrize(
    ("priorities", "at", "items", "draws"),
    [
        ([0.5, -0.5, 0.5, 18.5], [0.5, 18.5], [0.75, 0.25], [0.075, 0.925]),
        ([0, 0, 0, 1e-3, 3e-3], [0, 1e-3, 3e-3], [0.6, 0.2, 0.2], [0, 0.25, 0.75]),
        ([1, 1], [1], [1], [1]),
        ([0.3] * 8, [0.3], [1], [1]),
        ([0, 0], [0], [1], [0]),
        ([0, 1e-30, 3e38, 3e38], [0, 1e-30, 3e38], [0.25, 0.25, 0.5], [0, 0, 1]),
        ([], [1], [0], [0]),
    ],
    ids=["spread", "zeros", "all 1", "all equal", "all 0", "extremes", "empty"],
)
def test_priorities_shows_the_shares_of_items_and_of_draws(priorities, at, items, draws, ax):
    assert plot.priorities(ITEMS, holding(priorities), ax=ax) is ax
    np.testing.assert_allclose(shares(ax, *at), [items, draws], atol=1e-6)
    assert len(ax.containers[0]) == np.count_nonzero(items)
    assert legend(ax) == [f"{len(priorities)} on offer", "draws"]
    assert (0 in ax.get_xticks()) == (0 in priorities)


def test_priorities_fit_an_axis_that_two_plots_share():
    left, right = plt.Figure().subplots(1, 2, sharey=True)
    plot.priorities(ITEMS, holding([1, 2, 3, 4]), ax=left)
    plot.priorities(ITEMS, holding([1]), ax=right)
    assert left.get_ylim()[0] == 0
    assert left.get_ylim()[1] >= 1


def test_priorities_leaves_out_evicted_and_unfinished_items(ax):
    given = np.full((9, 3), 1000.0)
    given[5, 0], given[0, 1] = 4, 9  # at the first steps of the only two episodes that are held whole
    plot.priorities(EPISODES, written(EPISODES, ".x..o.b..", ".x..", "", priorities=given), ax=ax)
    np.testing.assert_allclose(shares(ax, 4, 9), [[0.5, 0.5], [0.4, 0.6]], rtol=1e-6)


def test_both_draw_a_new_figure_from_a_stateful_buffer(x64):
    buffer = jxr.ItemBuffer(4)
    replay = jxr.Stateful(buffer)
    replay.extend(np.arange(3))
    held, uniform = plot.fill(buffer, replay.state), plot.priorities(buffer, replay.state)
    plt.close(held.figure)
    plt.close(uniform.figure)
    assert held.figure is not uniform.figure
    assert picture(held) == ["... "]
    np.testing.assert_allclose(shares(uniform, 1), [[1], [1]], rtol=1e-6)

    held.figure.draw_without_rendering()
    assert 0 <= held.get_legend().get_window_extent().y0 < held.xaxis.label.get_window_extent().y0


@pytest.mark.parametrize(
    "buffer",
    [
        jxr.TransitionBuffer(2**24, n_step=20, num_envs=4096, frame_stack=4, compact=True, sampler=jxr.Prioritized()),
        jxr.SequenceBuffer(2**24, 80, stride=40, num_envs=16),
        jxr.EpisodeBuffer(2**24, 1000),
    ],
    ids=lambda buffer: type(buffer).__name__,
)
def test_neither_reads_observations_or_windows(buffer):
    frame = np.zeros((84, 84), np.uint8)
    state = jax.eval_shape(buffer.init, EXAMPLE.replace(obs=frame, next_obs=frame))
    for reader in (plot._slots, plot._items):
        memory = reader.lower(buffer, state).compile().memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 64 * buffer.capacity


@pytest.mark.parametrize("draw", [plot.fill, plot.priorities])
def test_a_wrong_call_says_what_to_pass_and_opens_no_figure(draw):
    state, figures = holding([1.0]), plt.get_fignums()
    with pytest.raises(TypeError, match=r"got BufferState.*buffer and then its state"):
        draw(state, ITEMS)
    with pytest.raises(TypeError, match=r"got Stateful.*replay\.state"):
        draw(ITEMS, jxr.Stateful(ITEMS))
    with pytest.raises(ValueError, match="capacity: the state was made with 8, got 9"):
        draw(jxr.ItemBuffer(9), state)
    with pytest.raises(ValueError, match=r"batch of shape \(2,\).*pick one"):
        draw(ITEMS, jax.tree.map(lambda leaf: np.stack([leaf, leaf]), state))
    with pytest.raises(TypeError, match="plot it outside"):
        jax.jit(lambda state: draw(ITEMS, state))(state)
    with pytest.raises(TypeError, match="plot it outside"):
        jax.jit(lambda: draw(ITEMS, state))()
    with pytest.raises(TypeError, match="abstract"):
        draw(ITEMS, jax.eval_shape(ITEMS.init, 0))
    with pytest.raises(TypeError, match="ax: expected one matplotlib Axes"):
        draw(ITEMS, state, ax=plt.Figure())
    assert plt.get_fignums() == figures


def test_a_rollout_has_no_priorities():
    with pytest.raises(TypeError, match="RolloutBuffer, which has no priorities"):
        plot.priorities(jxr.RolloutBuffer(2), None)


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"needs matplotlib.*\[plot\]"):
        runpy.run_path(plot.__file__)


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_the_legend_stays_on_a_figure_of_the_callers(layout):
    figure, ax = plt.subplots(layout=layout)
    plot.fill(ITEMS, holding([1.0]), ax=ax)
    figure.draw_without_rendering()
    assert all(figure.bbox.contains(*corner) for corner in ax.get_legend().get_window_extent().corners())


@pytest.mark.parametrize("buffer", [jxr.TrajectoryBuffer(8, 3), jxr.RankedBuffer(8)], ids=["trajectory", "ranked"])
def test_fill_counts_the_steps_or_entries_of_any_pytree(buffer, ax):
    numbers, state = np.arange(5), buffer.init(0)
    state = buffer.extend(state, numbers) if hasattr(buffer, "extend") else buffer.add(state, numbers, scores=numbers)
    assert [text.get_text() for text in plot.fill(buffer, state, ax=ax).get_legend().get_texts()] == ["5 of 8 held"]
