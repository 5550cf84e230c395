"""Cutting a rollout into shuffled minibatches."""

import jax

from jaxreplay.base.settings import check_choice, check_size, compiled
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import PyTree
from jaxreplay.base.validation import check_key, spec_of, validate


def minibatches(key: jax.Array, data: PyTree, num_minibatches: int, *, keep_time: bool = False) -> PyTree:
    """Shuffles leaves of `[T, E, ...]` alike into `[M, T * E / M, ...]`, ready for a `scan` over M.

    Args:
        key: A PRNG key of either kind.
        data: Any pytree, such as a `Batch` and its advantages.
        num_minibatches: M. A remainder is an error, since it would be left out unseen.
        keep_time: Shuffle whole environments into `[M, T, E / M, ...]`, for recurrent agents. Leaves may
            then differ in T, so an initial recurrent state rides along as `h0[None]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> rollout = {"obs": jnp.zeros((5, 4, 3)), "h0": jnp.zeros((4, 8))[None]}
        >>> jax.tree.map(jnp.shape, minibatches(jax.random.key(0), rollout, 2, keep_time=True))
        {'h0': (2, 1, 2, 8), 'obs': (2, 5, 2, 3)}
    """
    check_key(key)
    check_size("num_minibatches", num_minibatches)
    check_choice("keep_time", keep_time, (True, False))
    num_minibatches, keep_time = int(num_minibatches), bool(keep_time)
    spec = spec_of("data", data)
    leaves = jax.tree_util.tree_leaves_with_path(spec)
    if not leaves:
        raise ValueError(f"data: expected a pytree with at least one array, got {data!r}.")
    leading = leaves[0][1].shape[:2]
    for path, leaf in leaves:
        name = "data" + jax.tree_util.keystr(path)
        if leaf.ndim < 2:
            raise ValueError(
                f"{name}: expected leading axes [T, E], got shape {leaf.shape}. For one environment, pass x[:, None]."
            )
        if leaf.shape[keep_time:2] != leading[keep_time:]:
            raise ValueError(
                f"{name}: expected leading axes {leading} like the first leaf, got shape {leaf.shape}. "
                "Leaves must agree in E, and without keep_time in T."
            )
    units = leading[1] if keep_time else leading[0] * leading[1]
    if units % num_minibatches:
        raise ValueError(
            f"num_minibatches: {units} {'environments' if keep_time else 'steps'} do not divide into "
            f"{num_minibatches} minibatches. Choose a divisor of {units}."
        )
    return _shuffle(
        key, validate("data", gathered(data), spec), units=units, count=num_minibatches, keep_time=keep_time
    )


@compiled
def _shuffle(key: jax.Array, data: PyTree, *, units: int, count: int, keep_time: bool) -> PyTree:
    order = jax.random.permutation(key, units).reshape(count, units // count)
    if keep_time:
        return jax.tree.map(lambda leaf: leaf[:, order].swapaxes(0, 1), data)
    return jax.tree.map(lambda leaf: leaf.reshape(units, *leaf.shape[2:])[order], data)
