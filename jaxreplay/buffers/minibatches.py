"""Cutting a rollout into shuffled minibatches."""

import jax

from jaxreplay.base.settings import check_choice, check_size, compiled
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import PyTree
from jaxreplay.base.validation import check_key, spec_of, validate


def minibatches(key: jax.Array, data: PyTree, num_minibatches: int, *, keep_time: bool = False) -> PyTree:
    """Shuffles the steps of a rollout and cuts them into minibatches, ready for a `scan` over the first axis.

    Args:
        key: One PRNG key.
        data: Any pytree whose leaves are `[T, E, ...]` for `T` steps of `E` environments, such as a `Batch` and its
            advantages. All leaves are shuffled alike.
        num_minibatches: How many to make, `M`. It must divide `T * E`, or with `keep_time` `E`, so that no step is left
            out unseen.
        keep_time: If true, whole environments are shuffled and their steps stay in order, for recurrent agents. Leaves
            may then differ in `T`, so an initial recurrent state rides along as `h0[None]`.

    Returns:
        The same pytree with leaves `[M, T * E / M, ...]`, or with `keep_time` `[M, T, E / M, ...]`.

    Examples:
        >>> import jax, numpy as np, jaxreplay as jxr
        >>> rollout = {"obs": np.zeros((5, 4, 3)), "h0": np.zeros((4, 8))[None]}
        >>> jxr.minibatches(jax.random.key(0), rollout["obs"], 2).shape
        (2, 10, 3)
        >>> jax.tree.map(np.shape, jxr.minibatches(jax.random.key(0), rollout, 2, keep_time=True))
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
