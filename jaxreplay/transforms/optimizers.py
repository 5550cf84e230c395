"""Optax transformations that say whether they ascend or descend, and gradient clipping by group."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node
from jaxreplay.base.numerics import float_dtype
from jaxreplay.base.settings import Scalar, check_choice, check_number, compiled, is_concrete
from jaxreplay.base.types import PyTree
from jaxreplay.base.validation import spec_of, validate
from jaxreplay.transforms.parameters import CountedParameter, TableParameter

if TYPE_CHECKING:  # each function imports it when called, so only those who use an optimizer pay for it
    import optax

LearningRate = Scalar | Callable[[Any], Any] | CountedParameter
_LIKE = "Give it the shapes of grads."


class ClippedGrads(Node):
    """What `clip_grad_norms` returns. Each field is a list or dict with an entry for each group.

    Attributes:
        grads: The clipped groups, in the structure and shapes that they were given in.
        norms: Each group's norm before clipping, a scalar.
        clipped_norms: Each group's `min(norm, max_norm)`, a scalar.
    """

    grads: Any
    norms: Any
    clipped_norms: Any


def sgd_optimizer(lr: LearningRate = 1e-3, *, maximize: bool) -> "optax.GradientTransformationExtraArgs":
    """Makes an optax optimizer that steps by `lr * grads`.

    Like the two others, it works with `optax.chain`, flax's `TrainState` and `nnx.Optimizer`. `maximize` is required,
    because optax descends and policy search ascends.

    Args:
        lr: The learning rate. It is a number, an optax schedule, or a `Parameter`, `LinearParameter` or
            `DecayParameter` of one value, which is stepped once for each update.
        maximize: Whether to step along the gradient rather than against it.

    Returns:
        A gradient transformation whose updates have the structure and shapes of the gradients.

    Examples:
        >>> import jax.numpy as jnp, jaxreplay as jxr
        >>> optimizer = jxr.sgd_optimizer(0.5, maximize=True)
        >>> updates, state = optimizer.update(jnp.array([2.0, -4.0]), optimizer.init(jnp.zeros(2)))
        >>> updates.tolist()
        [1.0, -2.0]
    """
    import optax

    return _directed(optax.sgd(_as_rate(lr)), maximize)


def adam_optimizer(
    lr: LearningRate = 1e-3, *, maximize: bool, beta1: Scalar = 0.9, beta2: Scalar = 0.999, eps: Scalar = 1e-7
) -> "optax.GradientTransformationExtraArgs":
    """Makes an optax optimizer that steps as Adam does, by `lr * m / (sqrt(v) + eps)`.

    `m` and `v` are the bias-corrected averages of the gradients and of their squares.

    Args:
        lr: The learning rate. It is a number, an optax schedule, or a `Parameter`, `LinearParameter` or
            `DecayParameter` of one value, which is stepped once for each update.
        maximize: Whether to step along the gradient rather than against it.
        beta1: The share of `m` that a step keeps, in `[0, 1)`.
        beta2: The share of `v` that a step keeps, in `[0, 1)`.
        eps: A small number that keeps the step finite where `v` is 0.

    Returns:
        A gradient transformation whose updates have the structure and shapes of the gradients.

    Examples:
        >>> import jax.numpy as jnp, jaxreplay as jxr
        >>> optimizer = jxr.adam_optimizer(0.5, maximize=False)
        >>> updates, state = optimizer.update(jnp.array([2.0, -4.0]), optimizer.init(jnp.zeros(2)))
        >>> updates.round(2).tolist()
        [-0.5, 0.5]
    """
    import optax

    check_number("beta1", beta1, 0, 1, ends="[)")
    check_number("beta2", beta2, 0, 1, ends="[)")
    check_number("eps", eps, 0, ends="[)")
    adam = optax.adam(_as_rate(lr), beta1, beta2, eps)

    def update(updates: PyTree, state: Any, params: Any = None) -> Any:
        # optax raises a float to an integer power, which JAX's strict promotion refuses.
        with jax.numpy_dtype_promotion("standard"):
            return adam.update(updates, state, params)

    return _directed(optax.GradientTransformation(adam.init, update), maximize)


def adaptive_optimizer(eps: Scalar, *, maximize: bool) -> "optax.GradientTransformationExtraArgs":
    """Makes an optax optimizer whose steps have a fixed length, `u / max(sqrt(g . u / eps), 2e-8)`.

    `g` is the gradient, and the dot product runs over all parameters. `u` is the `natural_grads` of
    `update(grads, state, params, natural_grads=None)`, a pytree shaped like `grads`. Without it `u` is `g` itself, and
    the step has length `sqrt(eps)`. A negative `g . u` raises when concrete, and under a trace gives a step of zero.

    Args:
        eps: The squared length of a step, in the metric that made the natural gradient.
        maximize: Whether to step along the gradient rather than against it.

    Returns:
        A gradient transformation whose updates have the structure and shapes of the gradients.

    Examples:
        >>> import jax.numpy as jnp, jaxreplay as jxr
        >>> optimizer = jxr.adaptive_optimizer(4.0, maximize=True)
        >>> updates, state = optimizer.update(jnp.array([0.0, -8.0]), optimizer.init(jnp.zeros(2)))
        >>> updates.tolist()
        [0.0, -2.0]
    """
    import optax

    check_number("eps", eps, 0, ends="()")

    def update(updates: PyTree, state: Any, params: Any = None, natural_grads: PyTree = None, **_: Any) -> Any:
        grads = _as_floats("grads", updates)
        direction = grads if natural_grads is None else validate("natural_grads", natural_grads, grads, (), _LIKE)
        step, product = _adaptive_step(grads, direction, eps)
        if natural_grads is not None and is_concrete(product) and product < 0:
            raise ValueError(
                f"natural_grads: expected a dot product with grads of at least 0, got {product}. "
                "Both must be gradients of one objective, and the Fisher matrix positive definite."
            )
        return sign.update(step, state)

    sign = sgd_optimizer(1.0, maximize=maximize)
    return optax.GradientTransformationExtraArgs(sign.init, update)


def clip_grad_norms(groups: Any, max_norm: Scalar = math.inf) -> ClippedGrads:
    """Clips the norm of each group of gradients, such as an actor's and a critic's, on its own.

    A group is multiplied by `min(1, max_norm / (norm + 1e-6))`, where `norm` is the L2 norm of all its leaves.

    Args:
        groups: A list or dict whose entries are pytrees of gradients, of any shapes.
        max_norm: The largest norm, a scalar. Infinity, 0 or less turns clipping off, and the norms are still reported.

    Returns:
        The clipped groups in the shapes that they had, and a scalar norm for each before and after.

    Examples:
        >>> import jax.numpy as jnp, jaxreplay as jxr
        >>> clipped = jxr.clip_grad_norms({"actor": jnp.array([3.0, 4.0]), "critic": jnp.ones(1)}, 2.5)
        >>> clipped.grads["actor"].round(2).tolist(), float(clipped.norms["actor"])
        ([1.5, 2.0], 5.0)
    """
    if not isinstance(groups, list | tuple | Mapping):
        raise TypeError(
            f"groups: expected a list or dict of pytrees, got {type(groups).__name__}. Pass one group as [grads]."
        )
    check_number("max_norm", max_norm)
    return _clip_groups(_as_floats("groups", groups), max_norm)


def _directed(descent: "optax.GradientTransformation", maximize: bool) -> "optax.GradientTransformationExtraArgs":
    import optax

    check_choice("maximize", maximize, (True, False))
    return optax.chain(descent, optax.scale(-1.0 if maximize else 1.0))


def _as_rate(lr: LearningRate) -> Any:
    if isinstance(lr, TableParameter):
        if not isinstance(lr, CountedParameter):
            raise TypeError(f"lr: a {type(lr).__name__} needs targets, which an optimizer does not have.")
        if lr.shape:
            raise ValueError(f"lr: expected a parameter of shape (), got shape {lr.shape}.")
        return lr.schedule
    if not callable(lr):
        check_number("lr", lr, 0, ends="[)")
    return lr


def _as_floats(name: str, grads: PyTree) -> PyTree:
    def floating(leaf: Any) -> jax.ShapeDtypeStruct:
        return leaf if jnp.issubdtype(leaf.dtype, jnp.floating) else jax.ShapeDtypeStruct(leaf.shape, jnp.float32)

    return validate(name, grads, jax.tree.map(floating, spec_of(name, grads)))


def _dot(a: PyTree, b: PyTree) -> jax.Array:
    """In at least float32, since squares overflow float16. A TPU would do `vdot` in bfloat16."""
    pairs = list(zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))
    dtype = float_dtype(*(x.dtype for x, _ in pairs))
    return sum(((x.astype(dtype) * y.astype(dtype)).sum() for x, y in pairs), jnp.zeros((), dtype))


def _scale(tree: PyTree, factor: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: (leaf.astype(factor.dtype) * factor).astype(leaf.dtype), tree)


@compiled
def _adaptive_step(grads: PyTree, direction: PyTree, eps: Scalar) -> tuple[PyTree, jax.Array]:
    product = _dot(grads, direction)
    length = jnp.sqrt(jnp.maximum(product, 0) / jnp.asarray(eps, product.dtype))
    return _scale(direction, jnp.where(product < 0, 0, 1 / jnp.maximum(length, 2e-8))), product


@compiled
def _clip_groups(groups: Any, max_norm: Scalar) -> ClippedGrads:
    def clip(group: PyTree) -> tuple[PyTree, jax.Array, jax.Array]:
        norm = jnp.sqrt(_dot(group, group))
        limit = jnp.where(max_norm > 0, jnp.asarray(max_norm, norm.dtype), jnp.inf)
        # With clipping off, one infinite or NaN gradient must not spread through its group's norm.
        factor = jnp.where(limit == jnp.inf, 1, jnp.minimum(1, limit / (norm + 1e-6)))
        return _scale(group, factor), norm, jnp.minimum(norm, limit)

    members, container = jax.tree.flatten(groups, lambda node: node is not groups)
    results = [clip(group) for group in members]
    return ClippedGrads(*(jax.tree.unflatten(container, [result[i] for result in results]) for i in range(3)))
