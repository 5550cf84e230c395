"""Figures of the numbers along one axis: a group's advantages, and a sequence's priority."""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxreplay.base.settings import Scalar, check_axis, check_choice, check_number, compiled
from jaxreplay.base.types import ArrayLike
from jaxreplay.base.validation import validate_floats, validate_mask


def group_advantages(
    rewards: ArrayLike,
    *,
    axis: int,
    baseline: Literal["mean", "leave_one_out"] = "mean",
    normalize: bool = True,
    epsilon: Scalar = 1e-6,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """Compares each reward with the others of its group, as in GRPO (Shao et al., 2024) and RLOO.

    With `normalize=False` it gives Dr. GRPO's advantage, and with `baseline="leave_one_out"` as well it gives RLOO's.
    A group of equal rewards, or of only one, gives exactly 0, where verl gives about the reward for a group of one.
    The result is differentiable.

    Args:
        rewards: An array of any shape with the members of a group along `axis`, such as `[prompts, answers]`.
        axis: The axis of a group, such as the answers to one prompt.
        baseline: What is subtracted from a reward. "mean" takes the mean of its group, and "leave_one_out" that of the
            other members.
        normalize: Whether to divide by the group's sample standard deviation plus `epsilon`.
        epsilon: A scalar of at least 0 that keeps the divisor away from 0. The default is verl's, and TRL's is 1e-4.
        mask: Bools shaped like `rewards`. A false entry gives 0, is never read and is no member of its group.

    Returns:
        An array shaped like `rewards`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> jxr.group_advantages([[1, 0, 0, 0], [3, 3, 3, 3]], axis=1, epsilon=0).tolist()
        [[1.5, -0.5, -0.5, -0.5], [0.0, 0.0, 0.0, 0.0]]
    """
    given = validate_floats("rewards", rewards)
    check_choice("baseline", baseline, ("mean", "leave_one_out"))
    check_choice("normalize", normalize, (True, False))
    check_number("epsilon", epsilon, 0, ends="[)")
    axis, members = check_axis("axis", axis, given.shape), validate_mask(mask, given.shape)
    return _advantages(given, members, epsilon, axis=axis, others=baseline != "mean", normalize=bool(normalize))


def sequence_priorities(td_errors: ArrayLike, *, mask: ArrayLike | None, eta: Scalar = 0.9) -> jax.Array:
    """Computes one priority for each sequence from its TD errors, as R2D2 does (Kapturowski et al., 2019).

    It is `eta * max + (1 - eta) * mean` of the absolute errors. The result is differentiable.

    Args:
        td_errors: The errors `[*B, length]`, with time as the last axis.
        mask: Bools `[*B, length]`, false for padding and burn-in, which are never read. None counts every step.
        eta: The weight of the largest error, a scalar in `[0, 1]`.

    Returns:
        The priorities `[*B]`, in at least float32. A sequence without a step that counts gets 0.

    Examples:
        >>> import jaxreplay as jxr
        >>> jxr.sequence_priorities([[1, -2, 6, 99]], mask=[[1, 1, 1, 0]], eta=0.5).tolist()
        [4.5]
    """
    errors = validate_floats("td_errors", td_errors)
    if not errors.ndim:
        raise ValueError("td_errors: expected an array whose last axis is time, got a scalar.")
    check_number("eta", eta, 0, 1)
    return _priorities(errors, validate_mask(mask, errors.shape), eta)


@compiled
def _advantages(
    rewards: jax.Array, mask: jax.Array, epsilon: Scalar, *, axis: int, others: bool, normalize: bool
) -> jax.Array:
    def total(x: jax.Array) -> jax.Array:
        return jnp.sum(jnp.where(mask, x, 0), axis, keepdims=True)

    count = total(jnp.ones_like(rewards))
    # Subtracting one member's reward first makes a group of equal rewards exactly 0. Subtracting only their rounded
    # mean could leave a small error, which the division by the standard deviation would then magnify.
    member = jnp.max(rewards, axis, keepdims=True, where=mask, initial=jnp.finfo(rewards.dtype).min)  # type: ignore[no-untyped-call]
    gaps = jnp.where(mask, rewards, member) - member
    deviations = jnp.where(mask, gaps - total(gaps) / jnp.maximum(count, 1), 0)
    advantages = deviations * (count / jnp.maximum(count - 1, 1)) if others else deviations
    if not normalize:
        return advantages
    variance = total(deviations**2) / jnp.maximum(count - 1, 1)
    std = jnp.sqrt(jnp.where(variance == 0, 1, variance))
    return advantages / (std + jnp.asarray(epsilon, std.dtype))


@compiled
def _priorities(td_errors: jax.Array, mask: jax.Array, eta: Scalar) -> jax.Array:
    sizes, eta = jnp.where(mask, jnp.abs(td_errors), 0), jnp.asarray(eta, td_errors.dtype)
    mean = sizes.sum(-1) / jnp.maximum(mask.sum(-1), 1).astype(sizes.dtype)
    return eta * sizes.max(-1, initial=0) + (1 - eta) * mean
