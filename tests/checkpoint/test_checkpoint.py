"""What is saved loads whole, an old checkpoint is never lost, and a mismatch is never papered over."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.checkpoint import directory, orbax_io
from tests.buffers.support import EXAMPLE, KEY, bits, filled, laid_out, steps
from tests.checkpoint import histories

ROOT = Path(__file__).parents[2]
BUFFER = jxr.TransitionBuffer(20, n_step=2, sampler=jxr.Prioritized())


def python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False, timeout=300)


@pytest.fixture(scope="module")
def state():
    return filled(BUFFER, steps(np.arange(9)), priorities=np.arange(9) / 7)


@pytest.fixture
def saved(state, tmp_path):
    jxr.save(tmp_path / "run", state)
    return tmp_path / "run"


RUN = """
import sys, jax, jax.numpy as jnp, numpy as np, optax, jaxreplay as jxr
buffer = jxr.TransitionBuffer(64, n_step=3, num_envs=2, frame_stack=2, compact=True, sampler=jxr.Prioritized())
normalizer, optimizer = jxr.StandardNormalizer(), optax.adam(0.1)

def init():
    replay = buffer.init(jxr.Transition(0.0, 0, 0.0, 0.0, terminated=False, truncated=None))
    return replay, normalizer.init(0.0), jnp.ones(2), optimizer.init(jnp.ones(2)), jnp.zeros(2), jax.random.key(0)

def step(run, _):
    replay, stats, params, opt_state, obs, key = run
    key, noise, draw = jax.random.split(key, 3)
    next_obs = jax.random.normal(noise, (2,))
    step = jxr.Transition(obs, jnp.zeros(2, int), obs, next_obs, terminated=next_obs > 1.5, truncated=None)
    replay, stats = buffer.add(replay, step), normalizer.update(stats, obs)
    batch = buffer.sample(replay, draw, 8)
    errors = normalizer.normalize(stats, batch.data.obs) @ params - batch.data.reward
    updates, opt_state = optimizer.update((batch.weights * errors) @ batch.data.obs, opt_state)
    replay = buffer.update_priorities(replay, batch.ids, errors)
    return (replay, stats, params + updates, opt_state, next_obs, key), None

train, path = jax.jit(lambda run: jax.lax.scan(step, run, length=45)[0]), sys.argv[1]
if sys.argv[2] == "start":
    run = train(init())
    jxr.save(path, run)
else:
    run = jxr.load(path, jax.eval_shape(init))
print([np.asarray(leaf).tobytes().hex() for leaf in jax.tree.leaves(train(run)[:-1])])
"""


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_is_bit_identical(tmp_path):
    unbroken, resumed = python(RUN, tmp_path, "start"), python(RUN, tmp_path, "resume")
    assert unbroken.returncode == resumed.returncode == 0, unbroken.stderr + resumed.stderr
    assert unbroken.stdout == resumed.stdout != ""


@pytest.mark.parametrize("part_bytes", [2**24, 600], ids=["whole", "in-pieces"])
def test_any_pytree_round_trips(state, part_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_io, "LEAST_PART_BYTES", part_bytes)
    tree = {
        "batched": jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), state),
        "numpy": [np.arange(200.0).reshape(2, 100), np.zeros((0, 3), np.int64)],
        "plain": (3, float("inf"), True, "text", None, {}),
        "keys": (jax.random.split(jax.random.key(1), 3), jnp.asarray(KEY), jax.random.key(1, impl="rbg")),
        "weak": jnp.asarray(0.5),
    }
    jxr.save(tmp_path, tree)
    loaded = jxr.load(tmp_path, tree)
    assert bits(loaded) == bits(tree)
    assert loaded["weak"].weak_type
    assert not any(leaf.committed for leaf in jax.tree.leaves(loaded["batched"]))


@pytest.mark.parametrize(
    ("name", "saver", "loader"),
    [
        ("transition", "cpu", "tpu"),
        pytest.param("stacked", "tpu", "cpu", marks=pytest.mark.slow),
        pytest.param("cross", "time-major", "tpu", marks=pytest.mark.slow),
        pytest.param("rollout", "tpu", "cpu", marks=pytest.mark.slow),
    ],
)
def test_a_file_from_one_layout_loads_into_another(name, saver, loader, tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_io, "LEAST_PART_BYTES", 600)
    monkeypatch.setattr(orbax_io, "PARTS", 3)

    def made(layout):
        with laid_out(layout):
            if name != "rollout":
                return jax.jit(lambda: histories.live(histories.BUFFERS[name], 7))()
            buffer = jxr.RolloutBuffer(3, num_envs=2)
            return buffer.add_at(buffer.init(np.zeros(70)), np.arange(140).reshape(2, 70), 1)

    source, target = made(saver), made(loader)
    assert bits(source)[1] != bits(target)[1]
    jxr.save(tmp_path, source)
    assert bits(jxr.load(tmp_path, jax.eval_shape(lambda: target))) == bits(target)


def test_a_file_holds_the_steps_in_logical_order(tmp_path):
    buffer = jxr.TransitionBuffer(3)
    jxr.save(tmp_path, filled(buffer, steps([1, 2, 3, 4, 5], truncated=[0, 0, 0, 1, 0])))
    manifest = directory.read_manifest(tmp_path)
    plans = {name: entry["array"] for name, entry in manifest["leaves"].items()}
    read = orbax_io.read(plans, dict.fromkeys(plans, np.zeros(())), tmp_path / manifest["arrays"])
    assert [read[name].tolist() for name in (".data.obs", ".steps.position")] == [[[3], [4], [5]], [[2], [3], [0]]]


@pytest.mark.parametrize("layout", ["cpu", "tpu"])
@pytest.mark.slow
def test_a_batch_in_numpy_is_saved_and_loaded_there(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_io, "LEAST_PART_BYTES", 3000)
    with laid_out(layout):
        states = jax.jit(jax.vmap(lambda length: histories.live(histories.BUFFERS["stacked"], length)))(
            np.array([3, 7])
        )
    on_host = jax.device_get(states)
    jxr.save(tmp_path, on_host)
    loaded = jxr.load(tmp_path, on_host)
    assert bits(loaded) == bits(on_host)
    assert all(leaf.flags.writeable for leaf in jax.tree.leaves(loaded))
    assert bits(jxr.load(tmp_path, states)) == bits(states)


def test_64_bit_data_in_numpy_is_never_narrowed(tmp_path):
    big = steps([2**40 + 1])
    jax.config.update("jax_enable_x64", True)
    try:
        plain, compact = (jax.device_get(filled(jxr.TransitionBuffer(2, compact=c), big)) for c in (False, True))
    finally:
        jax.config.update("jax_enable_x64", False)
    jxr.save(tmp_path, plain)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jxr.save(tmp_path, compact)
    assert bits(jxr.load(tmp_path, plain)) == bits(plain)


@pytest.mark.parametrize("axis", [1, -1])
def test_a_batch_along_another_axis_round_trips(axis, tmp_path):
    buffer = jxr.ItemBuffer(3)
    states = jax.vmap(lambda x: buffer.add(buffer.init(x[0]), x), out_axes=axis)(np.arange(40).reshape(2, 4, 5))
    jxr.save(tmp_path, states)
    assert bits(jxr.load(tmp_path, states)) == bits(states)
    with pytest.raises(ValueError, match="tree: expected a state, or states stacked along leading axes"):
        jxr.save(tmp_path, jax.tree.map(lambda leaf: leaf[:2], states))


def test_debugging_for_nans_does_not_stop_a_checkpoint(state, tmp_path):
    state = BUFFER.add(state, steps(9, reward=np.nan))
    with jax.debug_nans(True):
        jxr.save(tmp_path, state)
        loaded = jxr.load(tmp_path, state)
    assert bits(loaded) == bits(state)


def test_python_and_jax_scalars_stand_for_each_other(tmp_path):
    jxr.save(tmp_path, {"step": jnp.int32(7), "rate": 0.5})
    assert jxr.load(tmp_path, {"step": 0, "rate": jax.ShapeDtypeStruct((), jnp.float32)}) == {"step": 7, "rate": 0.5}


@pytest.mark.parametrize(("large", "zero"), [(2**33, 0), (-(2**70), 0), (1e300, 0.0)])
def test_a_large_python_number_needs_a_python_number(large, zero, tmp_path):
    jxr.save(tmp_path, large)
    assert jxr.load(tmp_path, zero) == large
    with pytest.raises(ValueError, match="cannot hold it"):
        jxr.load(tmp_path, jnp.asarray(zero))


NUMBERS = {"step": 2_100_000_000, "frames": -(2**70), "rate": 0.1, "large": 1e300, "endless": np.inf}


def test_python_numbers_come_back_exactly_into_an_abstract_like(x64, tmp_path):
    jxr.save(tmp_path, NUMBERS)
    loaded = jxr.load(tmp_path, jax.eval_shape(lambda: {name: type(value)() for name, value in NUMBERS.items()}))
    assert repr(sorted(loaded.items())) == repr(sorted(NUMBERS.items()))
    assert loaded["step"] + 100_000_000 == 2_200_000_000


def test_a_python_bool_becomes_an_array_in_an_abstract_like(tmp_path):
    """`eval_shape` makes the same of both, and `~False` would be -1."""
    jxr.save(tmp_path, False)
    assert ~jxr.load(tmp_path, jax.eval_shape(lambda: jnp.zeros((), bool))) == np.True_


def test_a_python_float_that_an_array_rounds_gets_a_warning(tmp_path):
    jxr.save(tmp_path, {"rate": 0.1})
    with pytest.warns(UserWarning, match=r"like\['rate'\].* 0\.1, which becomes 0\.10000000149") as caught:
        assert jxr.load(tmp_path, {"rate": np.float32(0)}) == {"rate": np.float32(0.1)}
    assert caught[0].filename == __file__


def test_saving_again_removes_only_its_own_folders(saved):
    (backup := saved / "jaxreplay-arrays-1.backup").mkdir()
    jxr.save(saved, 1)
    assert sorted(saved.iterdir()) == [backup, saved / "jaxreplay.json", saved / "jaxreplay.lock"]


def test_relative_paths_home_and_missing_parents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    jxr.save("a/b/run", 1)
    jxr.save("~/a/b/run", 2)
    assert jxr.load(tmp_path / "a/b/run", 0) == 2


def test_a_path_that_holds_something_else_is_left_untouched(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, notes):
        with pytest.raises(FileExistsError, match="something other than a checkpoint"):
            jxr.save(path, 1)
    assert (list(tmp_path.iterdir()), notes.read_text()) == ([notes], "mine")


def test_what_cannot_be_saved_is_named(tmp_path):
    for leaf in (object(), np.array(["a"]), jax.ShapeDtypeStruct((), jnp.float32)):
        with pytest.raises(TypeError, match=r"tree\['x'\]: expected a concrete numeric array"):
            jxr.save(tmp_path, {"x": leaf})
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        jxr.load(tmp_path, 0)


def test_another_setting_structure_shape_or_dtype_is_refused(state, saved):
    def like(example=EXAMPLE, **changes):
        return jax.eval_shape(dataclasses.replace(BUFFER, **changes).init, example)

    for other, message in [
        (like(capacity=21), "capacity: the checkpoint has 20, but like has 21"),
        (like(n_step=3), "n_step: the checkpoint has 2"),
        (like(sampler=jxr.Uniform()), "sampler: the checkpoint has Prioritized"),
        (
            like(EXAMPLE.replace(action=np.zeros(1, int))),
            r"data.action: the checkpoint has int32\[\], but like has int32\[1\]",
        ),
        (like(EXAMPLE.replace(action=0.0)), r"data.action: .* but like has float32(?!.*convert)"),
        (like(EXAMPLE.replace(extras=0)), "data.extras is not in the checkpoint"),
        ({"state": state}, "not in the checkpoint"),
        (np.zeros(3), r"has a state of TransitionBuffer, but like has float64\[3\]"),
        (
            jax.eval_shape(jax.vmap(lambda _: state), np.zeros(2)),
            r"\[1\] states and environments, but like has \[2, 1\]",
        ),
        (
            dataclasses.replace(BUFFER, sampler=jxr.Prioritized(alpha=1.0)).init(EXAMPLE),
            "alpha: the checkpoint has 0.6",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            jxr.load(saved, other)


def test_another_structure_is_told_what_the_checkpoint_holds(state, tmp_path):
    jxr.save(tmp_path, {"seed": 1, "step": 2})
    with pytest.raises(ValueError, match=r"which holds \['seed'\], \['step'\]"):
        jxr.load(tmp_path, state)


@pytest.mark.parametrize("like", [np.zeros(3), np.zeros(2, np.int32), jax.ShapeDtypeStruct((2,), np.float64), 0.0])
def test_plain_arrays_are_neither_cast_nor_padded(like, tmp_path):
    jxr.save(tmp_path, np.ones(2))
    with pytest.raises(ValueError, match="float64"):
        jxr.load(tmp_path, like)


def test_damage_and_a_newer_format_are_named(state, saved, tmp_path):
    def largest(root):
        return max((path for path in root.glob("*/**/*") if path.is_file()), key=lambda path: path.stat().st_size)

    def flip(root):
        data = bytearray(largest(root).read_bytes())
        data[len(data) // 2] ^= 1
        largest(root).write_bytes(data)

    def edit(**changes):
        return lambda root: (root / "jaxreplay.json").write_text(json.dumps(manifest | changes))

    manifest = json.loads((saved / "jaxreplay.json").read_text())
    for index, (damage, message) in enumerate(
        [
            (flip, "damaged: .* has changed"),
            (lambda root: largest(root).unlink(), "damaged: .* is missing"),
            (lambda root: (root / "jaxreplay.json").write_text("{"), "damaged: .* cannot be read"),
            (edit(notes={"x": 1}), "damaged: .*jaxreplay.json has changed"),
            (edit(version=3), "has format 3, and this jaxreplay reads up to 2"),
        ]
    ):
        damage(copy := shutil.copytree(saved, tmp_path / str(index)))
        with pytest.raises(ValueError, match=message):
            jxr.load(copy, state)


def test_save_object_is_atomic(tmp_path):
    path = jxr.save_object(tmp_path / "new", "buffer", BUFFER)
    assert path == tmp_path / "new" / "buffer.pkl"
    with pytest.raises(TypeError, match="pickle"):
        jxr.save_object(path.parent, "buffer", [BUFFER, (x for x in "ab")])
    assert list(path.parent.iterdir()) == [path]
    assert pickle.loads(path.read_bytes()) == BUFFER
    with pytest.raises(ValueError, match="name"):
        jxr.save_object(tmp_path, "../up", 1)
