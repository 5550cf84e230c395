"""Parameters and eligibility traces: indices, duplicates and large counts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.transforms.helpers import assert_close

DECAY = jxr.DecayParameter(1.0, shape=(3, 2))
VARIANCE = jxr.VarianceParameter(0.5, increasing=True, shape=(3, 2))
WINDOWED = dataclasses.replace(VARIANCE, window=3)
TRACE = jxr.EligibilityTrace((3, 2), "accumulating")
ROWS, COLUMNS = np.array([[0, 2, 0], [0, 0, 2]]), np.array([[1, 0, 1], [1, 1, 0]])
TARGETS = np.array([[1.0, -2.0, 4.0], [0.5, 3.0, 1.0]])

every_table = pytest.mark.parametrize(
    "subject", [DECAY, VARIANCE, WINDOWED, TRACE], ids=["decay", "variance", "windowed", "trace"]
)


def visit(subject, state, index, target=1.0):
    extra = {"target": target} if isinstance(subject, jxr.VarianceParameter) else {}
    return subject.update(state, index, **extra)


@every_table
def test_parallel_visits_equal_one_after_another(subject):
    expected = subject.init()
    for row, column, target in zip(ROWS.flat, COLUMNS.flat, TARGETS.flat, strict=True):
        expected = visit(subject, expected, (row, column), target)
    assert_close(jax.jit(visit)(subject, subject.init(), (ROWS, COLUMNS), TARGETS), expected)


@every_table
def test_no_visits_change_nothing(subject):
    none = np.zeros(0, int)
    assert_close(visit(subject, subject.init(), (none, none), none), subject.init())


@every_table
def test_a_traced_index_outside_the_table_is_left_out(subject):
    index = np.array([[-1, 3, 0], [1, 0, 3]]), np.array([[0, 0, 2], [1, -1, 2]])
    state = jax.jit(visit)(subject, subject.init(), index, np.ones((2, 3)))
    assert_close(state, visit(subject, subject.init(), (ROWS[0, 0] + 1, COLUMNS[0, 0]), TARGETS[0, 0]))
    if subject is not TRACE:
        assert jax.jit(subject.read)(state, index).tolist() == [[0, 0, 0], [subject.value, 0, 0]]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ((), "index: expected 2 indices .* got 0"),
        ([0, 1], "index: expected 2 indices .* got 1"),
        ((0, 1, 0), "index: expected 2 indices .* got 3"),
        ((3, 0), r"index\[0\]: expected 0 to 2, got 3"),
        ((0, [0, -1]), r"index\[1\]: expected 0 to 1, got -1"),
        ((2**32, 0), r"index\[0\]: expected 0 to 2"),
        ((0.0, 0), r"index\[0\]: expected integers"),
        ((0, True), r"index\[1\]: expected integers"),
        (([0], [0, 1]), "index: expected arrays of one shape"),
    ],
)
def test_a_wrong_index_raises(index, message):
    for subject in (DECAY, VARIANCE, TRACE):
        with pytest.raises((ValueError, TypeError), match=message):
            visit(subject, subject.init(), index)


@every_table
def test_a_state_of_another_shape_raises(subject):
    with pytest.raises(ValueError, match=r"shape: the state was made with \(3, 2\), got \(2, 3\)"):
        visit(dataclasses.replace(subject, shape=(2, 3)), subject.init(), (0, 0))


@every_table
def test_a_visit_in_a_loop_copies_no_table(subject):
    subject = dataclasses.replace(subject, shape=(1000, 100))

    def run(state, cells):
        return jax.lax.scan(lambda state, i: (visit(subject, state, (i, i)), None), state, cells)[0]

    program = jax.jit(run, donate_argnums=0).lower(jax.eval_shape(subject.init), np.arange(5)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100_000


def test_duplicates_all_read_the_value_after_the_last_visit():
    state, values = DECAY.step(DECAY.init(), (ROWS, COLUMNS))
    assert values.tolist() == [[0.25, 0.5, 0.25], [0.25, 0.25, 0.5]]
    assert DECAY.read(state).tolist() == [[1, 0.25], [1, 1], [0.5, 1]]
    assert DECAY.read(state, ([0, 1], 1)).tolist() == [0.25, 1]


def test_one_axis_needs_no_tuple_and_takes_narrow_indices():
    rate = jxr.DecayParameter(1.0, shape=300)
    assert rate.step(rate.init(), np.uint8([255, 0, 255]))[1].tolist() == [0.5, 1, 0.5]


@pytest.mark.parametrize("count", [2**24, 2**31, 2**32])
def test_single_visits_count_on_top_of_a_large_count(count):
    rate = jxr.LinearParameter(0.0, 1.0, n=count + 1024)
    state = rate.init()
    state = state.replace(visits=state.visits.add(float(count)))
    assert rate.read(state) < 1
    state = jax.lax.fori_loop(0, 1024, lambda _, state: rate.update(state), state)
    assert rate.read(state) == 1
    assert sum(map(float, jax.tree.leaves(state))) == count + 1024


@pytest.mark.parametrize(
    "subject",
    [jxr.Parameter(0.3), jxr.LinearParameter(0.9, 0.2, 3), jxr.DecayParameter(2.0, 0.5, max_value=1.5)],
)
def test_schedule_gives_what_each_step_returns(subject):
    _, values = jax.lax.scan(lambda state, _: subject.step(state), subject.init(), length=5)
    assert_close(subject.schedule(np.arange(5)), values)


def test_schedule_takes_counts_beyond_int32():
    rate = jxr.LinearParameter(0.0, 1.0, n=2**34)
    assert_close((rate.schedule(2**33), rate.schedule(jnp.int32(2**31 - 1))), (0.5, 0.125))


def test_linear_parameter_ends_exactly_at_its_threshold():
    assert jxr.LinearParameter(1.0, 0.05, 7).schedule(6) == np.float32(0.05)


@pytest.mark.parametrize("increasing", [True, False])
@pytest.mark.parametrize("exponential", [True, False])
def test_variance_parameter_is_a_half_at_tol(increasing, exponential):
    # Targets 2 apart have the sample variance 2, and a first value of 1 leaves the weight at 1.
    rate = jxr.VarianceParameter(1.0, increasing=increasing, exponential=exponential, tol=2.0)
    state = rate.init()
    for target in (1e4, 1e4 + 2, 0.0):
        state = rate.update(state, target=target)
    assert_close(rate.read(state), 0.5)


def test_variance_parameter_reads_its_clipped_value_before_any_visit():
    rate = jxr.VarianceParameter(0.25, increasing=False, min_value=0.5, shape=2)
    assert rate.read(rate.init()).tolist() == [0.5, 0.5]


def test_variance_parameter_checks_target_factor_and_window():
    with pytest.raises(ValueError, match=r"target: expected shape \(2, 3\)"):
        VARIANCE.update(VARIANCE.init(), (ROWS, COLUMNS), target=1.0)
    with pytest.raises(ValueError, match=r"factor: expected shape \(2, 3\)"):
        VARIANCE.update(VARIANCE.init(), (ROWS, COLUMNS), target=TARGETS, factor=[1.0])
    with pytest.raises(ValueError, match="window: the state was made with None, got 3"):
        WINDOWED.update(VARIANCE.init(), (0, 0), target=1.0)


def test_replacing_trace_sets_only_the_visited_cells():
    trace = jxr.EligibilityTrace((3, 2))
    assert trace.update(np.full((3, 2), 0.5), (ROWS, COLUMNS)).tolist() == [[0.5, 1], [0.5, 0.5], [1, 0.5]]


def test_trace_resets_only_when_done():
    table = np.full((3, 2), np.inf)
    assert not TRACE.reset(table).any()
    assert np.isinf(TRACE.reset(table, done=0)).all()


def test_trace_checks_its_table_factor_and_flag():
    with pytest.raises(TypeError, match="table: expected floats"):
        TRACE.decay(np.ones((3, 2), int), 0.5)
    with pytest.raises(ValueError, match="factor: expected a scalar"):
        TRACE.decay(TRACE.init(), np.ones(2))
    with pytest.raises(ValueError, match=r"done: expected shape \(\)"):
        TRACE.reset(TRACE.init(), [True, False])
