"""The promises that every transform makes. A new transform joins by adding a case."""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from tests.transforms.helpers import assert_close, assert_lowers_for_accelerators, mesh

STEPS, ENVS = 4, 3
rng = np.random.default_rng(0)
INPUTS = {
    "x": rng.normal(size=(STEPS, ENVS, 2)).astype(np.float32),
    "reward": rng.normal(size=(STEPS, ENVS)).astype(np.float32),
    "index": tuple(rng.integers(2, size=(2, STEPS, ENVS), dtype=np.int32)),
    "done": rng.random((STEPS, ENVS)) < 0.4,
    "mask": rng.random((STEPS, ENVS)) < 0.8,
}


def row(tree, i):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[i], tree)


@dataclasses.dataclass(frozen=True)
class Case:
    subject: Any
    step: Callable  # (subject, state, one row of INPUTS) -> (state, output)
    example: tuple = ()

    def init(self, **changes):
        """A new state, or None for a transform that has none."""
        case = dataclasses.replace(self, **changes)
        return case.subject.init(*case.example) if hasattr(case.subject, "init") else None

    @functools.cached_property
    def expected(self):
        """The outputs of eager calls."""
        state, outputs = self.init(), []
        for t in range(STEPS):
            state, output = self.step(self.subject, state, row(INPUTS, t))
            outputs.append(output)
        return jax.tree.map(lambda *leaves: np.stack(leaves), *outputs)

    def scan(self, subject, state, inputs):
        return jax.lax.scan(functools.partial(self.step, subject), state, inputs)


def counted(subject, state, data):
    return subject.step(state, data["index"])


def varying(subject, state, data):
    return subject.step(state, data["index"], target=data["reward"], factor=0.5)


def averaged(subject, state, data):
    state = subject.update(state, {"x": data["x"]}, mask=data["mask"])
    return state, subject.mean(state)


def normalized(subject, state, data):
    state = subject.update(state, {"x": data["x"]}, mask=data["mask"])
    output = subject.normalize(state, {"x": data["x"]})
    return state, (output, subject.denormalize(state, output))


def scaled(subject, state, data):
    state = subject.update(state, data["reward"], done=data["done"], mask=data["mask"])
    return subject.end_episodes(state, ~data["mask"]), subject.normalize(state, data["reward"])


def tracked(subject, state, data):
    state = subject.update(state, data["reward"], done=data["done"], mask=data["mask"])
    return subject.end_episodes(state, ~data["mask"]), subject.read(state)


def ranked(subject, state, data):
    state = subject.update(state, data["reward"], mask=data["mask"])
    return state, subject.read(state)


def traced(subject, table, data):
    table = subject.decay(subject.update(subject.reset(table, data["done"][0]), data["index"]), 0.5)
    return table, table


def projected(subject, state, data):
    return state, subject.decode(subject.project(data["x"], subject.encode(data["reward"])[:, :2]))


def smoothed(subject, state, data):
    return state, subject.decode(subject.encode(data["reward"] * 10))


ITEM = ({"x": np.ones(2, np.float32)},)
CASES = {
    "constant": Case(jxr.Parameter(2, max_value=1, shape=(2, 2)), counted),
    "linear": Case(jxr.LinearParameter(1.0, 0.1, 3, shape=(2, 2)), counted),
    "decay": Case(jxr.DecayParameter(1.0, 0.7, min_value=0.5, shape=(2, 2)), counted),
    "variance": Case(jxr.VarianceParameter(0.5, increasing=True, shape=(2, 2)), varying),
    "windowed": Case(jxr.VarianceParameter(0.5, increasing=False, window=2, shape=(2, 2)), varying),
    "standardization": Case(jxr.RunningStandardization(min_rate=0.3), averaged, ITEM),
    "exponential": Case(jxr.RunningExpWeightedAverage(0.3), averaged, ITEM),
    "window": Case(jxr.RunningAveragedWindow(4), averaged, ITEM),
    "standard": Case(jxr.StandardNormalizer(clip=1), normalized, ITEM),
    "minmax": Case(jxr.MinMaxNormalizer({"x": jxr.Box(-2, [2, np.inf])}), normalized, ITEM),
    "reward": Case(jxr.RewardNormalizer(0.9, num_envs=ENVS, max_return=1.5), scaled, (0.0,)),
    "tracker": Case(jxr.EpisodeTracker(num_envs=ENVS), tracked, (0.0,)),
    "percentiles": Case(jxr.PercentileScale(rate=0.5, floor=0.01), ranked),
    "trace": Case(jxr.EligibilityTrace((2, 2), "accumulating"), traced),
}
WITH_STATE = list(CASES)
CASES["two-hot"] = Case(jxr.TwoHot([-1, 0, 0.5, 2]), projected)
CASES["hl-gauss"] = Case(jxr.HLGauss([-1, 0, 0.1, 2], 0.75), smoothed)


@pytest.fixture(params=CASES.values(), ids=CASES.keys())
def case(request):
    return request.param


def types(state):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), state)


def stack(tree, copies):
    return jax.tree.map(lambda leaf: np.stack([leaf] * copies), tree)


def test_a_donated_scan_equals_eager_calls(case):
    state = case.init()
    _, outputs = jax.jit(functools.partial(case.scan, case.subject), donate_argnums=0)(state, INPUTS)
    assert_close(outputs, case.expected)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))


def test_a_state_keeps_its_types_and_none_is_weak(case, x64):
    wide = jax.tree.map(lambda leaf: leaf.astype(np.float64) if leaf.dtype == np.float32 else leaf, INPUTS)
    state = case.init()
    after, output = jax.eval_shape(case.step, case.subject, state, row(wide, 0))
    assert types(after) == types(state)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves((state, output)))


def test_no_leaf_is_shared_with_another_or_with_the_caller(case):
    example = jax.tree.map(jnp.asarray, case.example)
    state = case.init(example=example)
    after, output = case.step(case.subject, state, row(INPUTS, 0))
    leaves = jax.tree.leaves((example, state, after, None if output is after else output))
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)


@pytest.mark.slow
def test_vmap_sweeps_settings_and_data_through_init_and_cond(case):
    def run(subject, inputs):
        def step(state, data):
            stepped, output = case.step(subject, state, data)
            return jax.lax.cond(data["reward"][0] < 100, lambda: stepped, lambda: state), output

        return jax.lax.scan(step, case.init(subject=subject), inputs)[1]

    subjects, inputs = stack((case.subject, INPUTS), 2)
    # The second run differs in settings and data, which must not reach the first.
    for leaf in jax.tree.leaves((subjects, inputs["x"], inputs["reward"])):
        leaf[1] = leaf[1] / 2
    outputs = jax.jit(jax.vmap(run))(subjects, inputs)
    assert_close(row(outputs, 0), case.expected)


def test_settings_may_be_tracers_at_construction(case):
    def rebuild(subject):
        return dataclasses.replace(subject)

    assert jax.tree.structure(jax.eval_shape(rebuild, case.subject)) == jax.tree.structure(case.subject)


@pytest.mark.slow
def test_shard_map_takes_a_shared_state_and_each_devices_data(case):
    def first_step(data):
        output = case.step(case.subject, case.init(), jax.tree.map(lambda leaf: leaf[0], data))[1]
        return jax.tree.map(lambda leaf: leaf[None], output)

    outputs = jax.jit(jax.shard_map(first_step, mesh=mesh(), in_specs=P("d"), out_specs=P("d")))(INPUTS)
    for device in range(4):
        assert_close(row(outputs, device), case.step(case.subject, case.init(), row(INPUTS, device))[1])


def test_a_second_eager_call_compiles_nothing(case, compilations):
    state, _ = case.step(case.subject, case.init(), row(INPUTS, 0))
    before = compilations()
    other = jax.tree.map(lambda leaf: leaf / 2 if isinstance(leaf, float) else leaf, case.subject)
    case.init(subject=other)
    case.step(other, state, row(INPUTS, 1))
    assert compilations() == before


def test_settings_are_frozen_values_that_pickle(case):
    copy, state = pickle.loads(pickle.dumps((case.subject, case.init())))
    assert copy == case.subject
    assert hash(copy) == hash(case.subject)
    assert_close(case.step(copy, state, row(INPUTS, 0))[1], row(case.expected, 0))
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(copy, dataclasses.fields(copy)[0].name, None)


@pytest.mark.parametrize("case", [CASES[name] for name in WITH_STATE], ids=WITH_STATE)
def test_something_else_in_the_states_place_raises(case):
    with pytest.raises(TypeError, match=r"^(state|table): expected"):
        case.step(case.subject, {}, row(INPUTS, 0))


def test_lowers_for_accelerators(case):
    assert_lowers_for_accelerators(functools.partial(case.step, case.subject), case.init(), row(INPUTS, 0))


def test_state_and_result_types_are_exported(case):
    nodes = [node for node in (case.init(), case.expected) if dataclasses.is_dataclass(node)]
    assert all(
        isinstance(node, getattr(jxr, type(node).__name__.removeprefix("Bounded"))) for node in (case.subject, *nodes)
    )


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("value", lambda: jxr.Parameter(np.nan)),
        ("value", lambda: jxr.Parameter([1.0, 2.0])),
        ("min_value", lambda: jxr.Parameter(1.0, min_value=2.0, max_value=1.0)),
        ("max_value", lambda: jxr.DecayParameter(1.0, max_value=np.nan)),
        ("shape", lambda: jxr.Parameter(1.0, shape=(2, 0))),
        ("shape", lambda: jxr.EligibilityTrace(2.0)),
        ("n", lambda: jxr.LinearParameter(1.0, 0.0, 0)),
        ("threshold_value", lambda: jxr.LinearParameter(1.0, np.inf, 2)),
        ("exp", lambda: jxr.DecayParameter(1.0, -1.0)),
        ("increasing", lambda: jxr.VarianceParameter(1.0, increasing="yes")),
        ("window", lambda: jxr.VarianceParameter(1.0, increasing=True, window=0)),
        ("tol", lambda: jxr.VarianceParameter(1.0, increasing=True, tol=0.0)),
        ("min_rate", lambda: jxr.RunningStandardization(min_rate=1.0)),
        ("prior_count", lambda: jxr.StandardNormalizer(prior_count=-1)),
        ("rate", lambda: jxr.RunningExpWeightedAverage(1.5)),
        ("window", lambda: jxr.RunningAveragedWindow(0)),
        ("clip", lambda: jxr.StandardNormalizer(clip=0)),
        ("space", lambda: jxr.MinMaxNormalizer(jxr.Discrete(2))),
        ("gamma", lambda: jxr.RewardNormalizer(1.1)),
        ("max_return", lambda: jxr.RewardNormalizer(0.9, max_return=0)),
        ("num_envs", lambda: jxr.EpisodeTracker(num_envs=0)),
        ("kind", lambda: jxr.EligibilityTrace(2, "dutch")),
        ("lr", lambda: jxr.sgd_optimizer(-0.1, maximize=False)),
        ("lr", lambda: jxr.sgd_optimizer(jxr.Parameter(0.1, shape=2), maximize=False)),
        ("lr", lambda: jxr.sgd_optimizer(jxr.VarianceParameter(0.1, increasing=True), maximize=False)),
        ("maximize", lambda: jxr.adam_optimizer(maximize=None)),
        ("beta2", lambda: jxr.adam_optimizer(maximize=True, beta2=1.0)),
        ("eps", lambda: jxr.adaptive_optimizer(0.0, maximize=True)),
        ("max_norm", lambda: jxr.clip_grad_norms([], np.nan)),
        ("groups", lambda: jxr.clip_grad_norms(np.ones(2))),
        ("low", lambda: jxr.Box([0, 2], 1)),
        ("low", lambda: jxr.Box(np.nan, 1)),
        ("low", lambda: jxr.Box(np.inf, np.inf)),
        ("low", lambda: jxr.Box([0], 1, (3,))),
        ("low", lambda: jxr.Box(0.5, 2, dtype=np.int32)),
        ("high", lambda: jxr.Box([0, 0], [1, 1, 1])),
        ("high", lambda: jxr.Box(0, 256, dtype=np.uint8)),
        ("dtype", lambda: jxr.Box(0, 1, dtype=bool)),
        ("n", lambda: jxr.Discrete(0)),
        ("n", lambda: jxr.Discrete(2**31)),
    ],
)
def test_a_wrong_setting_is_named(name, make):
    with pytest.raises((ValueError, TypeError), match=f"^{name}: "):
        make()
