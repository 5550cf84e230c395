"""The optimizers inside optax and flax, and clipping by group."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from tests.transforms.helpers import assert_close, assert_lowers_for_accelerators, mesh

GRADS = {"a": np.float32([3, 0]), "b": np.float32([0, -4])}
ZEROS = jax.tree.map(np.zeros_like, GRADS)


def times(factor, tree=GRADS):
    return jax.tree.map(lambda leaf: factor * leaf, tree)


# Each optimizer with its first step up GRADS, given a rate of 0.25.
OPTIMIZERS = {
    "sgd": (jxr.sgd_optimizer, times(0.25)),
    "adam": (jxr.adam_optimizer, times(0.25, jax.tree.map(np.sign, GRADS))),
    "adaptive": (jxr.adaptive_optimizer, times(0.5 / 5)),
}
every_optimizer = pytest.mark.parametrize(("make", "step"), OPTIMIZERS.values(), ids=OPTIMIZERS.keys())


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX


@pytest.fixture
def model_of(nnx):
    class Model(nnx.Module):
        def __init__(self, values):
            self.a, self.b = nnx.Param(jnp.asarray(values["a"])), nnx.Param(jnp.asarray(values["b"]))

        def values(self):
            return {"a": self.a[...], "b": self.b[...]}

    return Model


@every_optimizer
def test_in_a_chain(make, step):
    chain = optax.chain(optax.scale(2.0), optax.scale(0.5), make(0.25, maximize=False), optax.scale(3.0))
    assert_close(chain.update(GRADS, chain.init(ZEROS), ZEROS, value=1.0)[0], times(-3, step), 1e-4)


@every_optimizer
def test_in_a_train_state(make, step):
    state = TrainState.create(apply_fn=None, params=ZEROS, tx=make(0.25, maximize=True))
    assert_close(jax.jit(lambda state: state.apply_gradients(grads=GRADS))(state).params, step, 1e-4)


@every_optimizer
def test_in_an_nnx_optimizer(make, step, nnx, model_of):
    model = model_of(ZEROS)
    optimizer = nnx.Optimizer(model, make(0.25, maximize=True), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model_of(GRADS)))
    assert_close(model.values(), step, 1e-4)


@every_optimizer
def test_a_traced_rate_under_vmap_and_shard_map_and_for_accelerators(make, step):
    def first_step(rate):
        optimizer = make(rate, maximize=True)
        return optimizer.update(GRADS, optimizer.init(ZEROS))[0]

    rates = np.float32([0.25, 1, 2, 3])
    sweep = jax.jit(jax.shard_map(jax.vmap(first_step), mesh=mesh(), in_specs=P("d"), out_specs=P("d")))
    assert_close(jax.tree.map(lambda leaf: np.asarray(leaf)[0], sweep(rates)), step, 1e-4)
    assert_lowers_for_accelerators(first_step, rates[0])


@every_optimizer
def test_a_second_eager_call_compiles_nothing(make, step, compilations):
    optimizer, grads = make(0.25, maximize=True), jax.tree.map(jnp.asarray, GRADS)
    _, state = optimizer.update(grads, optimizer.init(grads))
    before = compilations()
    assert_close(optimizer.update(grads, state)[0], step, 1e-4)
    assert compilations() == before


@every_optimizer
def test_maximize_is_required(make, step):
    with pytest.raises(TypeError, match="maximize"):
        make(0.25)


@pytest.mark.parametrize("make", [jxr.sgd_optimizer, jxr.adam_optimizer])
@pytest.mark.parametrize(
    "lr", [jxr.DecayParameter(1.0), jxr.DecayParameter(1.0).schedule], ids=["parameter", "schedule"]
)
def test_a_parameter_is_stepped_once_for_each_update(make, lr):
    optimizer, one = make(lr, maximize=True), jnp.ones(())
    _, steps = jax.lax.scan(lambda state, _: optimizer.update(one, state)[::-1], optimizer.init(one), length=3)
    assert_close(steps, 1 / np.arange(1, 4), 1e-4)


def test_natural_gradients_pass_through_a_chain_and_an_nnx_optimizer(nnx, model_of):
    chain = optax.chain(optax.identity(), jxr.adaptive_optimizer(4.0, maximize=True))
    natural = {"a": np.float32([0, 1]), "b": np.float32([0, -4])}
    model = model_of(ZEROS)
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)
    optimizer.update(model, nnx.state(model_of(GRADS)), natural_grads=nnx.state(model_of(natural)))
    assert_close(model.values(), times(0.5, natural))


def test_a_natural_gradient_against_the_gradient_raises_or_moves_nothing():
    optimizer = jxr.adaptive_optimizer(1.0, maximize=True)
    state = optimizer.init(ZEROS)
    with pytest.raises(ValueError, match=r"natural_grads: .* at least 0, got -25"):
        optimizer.update(GRADS, state, natural_grads=times(-1))
    assert_close(jax.jit(optimizer.update)(GRADS, state, natural_grads=times(-1))[0], ZEROS)
    with pytest.raises(ValueError, match=r"natural_grads\['b'\]: expected shape \(2,\)"):
        optimizer.update(GRADS, state, natural_grads={**GRADS, "b": np.ones(1)})


def test_clipping_treats_each_group_on_its_own():
    groups = {"large": GRADS, "small": times(0.1), "empty": {}}
    clipped = jax.jit(jxr.clip_grad_norms)(groups, 1.0)
    assert_close(clipped.grads, {**groups, "large": times(0.2)})
    assert_close(clipped.norms, {"large": 5, "small": 0.5, "empty": 0})
    assert_close(clipped.clipped_norms, {"large": 1, "small": 0.5, "empty": 0})
    with pytest.raises(TypeError, match="unpack"):
        _, _, _ = clipped


@pytest.mark.parametrize("max_norm", [np.inf, 0.0, -1.0])
def test_with_clipping_off_even_infinite_gradients_come_back_unchanged(max_norm):
    clipped = jxr.clip_grad_norms([np.float32([np.inf, 2])], max_norm)
    assert clipped.grads[0].tolist() == [np.inf, 2]
    assert clipped.clipped_norms == clipped.norms == [np.inf]


def test_half_precision_gradients_keep_their_dtype_and_do_not_overflow():
    clipped = jxr.clip_grad_norms([[np.float16([3000]), np.float32([4000])]], 5)
    assert [leaf.dtype for leaf in clipped.grads[0]] == [np.float16, np.float32]
    assert_close((clipped.grads[0][0], clipped.norms), (np.array([3]), [5000]))


def test_clipping_lowers_for_accelerators():
    assert_lowers_for_accelerators(jxr.clip_grad_norms, [GRADS], 1.0)
