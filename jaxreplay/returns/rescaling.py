"""Two pairs of inverse functions that squash values of any size. Each is elementwise, in at least float32."""

import jax
import jax.numpy as jnp

from jaxreplay.base.settings import Scalar, check_number, compiled
from jaxreplay.base.types import ArrayLike
from jaxreplay.base.validation import validate_floats


def symlog(x: ArrayLike) -> jax.Array:
    """Squashes values by `sign(x) * log(1 + |x|)`, as in DreamerV3 (Hafner et al., 2023). Its slope at 0 is 1.

    Args:
        x: An array of any shape.

    Returns:
        An array shaped like `x`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> round(float(jxr.symlog(-10)), 4), round(float(jxr.symexp(jxr.symlog(-10))), 4)
        (-2.3979, -10.0)
    """
    return _symlog(validate_floats("x", x))


def symexp(x: ArrayLike) -> jax.Array:
    """Undoes `symlog`, by `sign(x) * (exp(|x|) - 1)`.

    In float32, the pair gives back a value between 1e-6 and 1e6 to a relative 1e-5, and has the right slope at 0.

    Args:
        x: An array of any shape.

    Returns:
        An array shaped like `x`, in at least float32.
    """
    return _symexp(validate_floats("x", x))


def signed_hyperbolic(x: ArrayLike, eps: Scalar = 1e-3) -> jax.Array:
    """Squashes values by `sign(x) * (sqrt(|x| + 1) - 1) + eps * x`, as R2D2 does (Pohlen et al., 2018).

    Args:
        x: An array of any shape.
        eps: The slope that the squashing keeps for very large values, a scalar of at least 0.

    Returns:
        An array shaped like `x`, in at least float32.

    Examples:
        >>> import jaxreplay as jxr
        >>> round(float(jxr.signed_hyperbolic(-8)), 4), round(float(jxr.signed_parabolic(-2.008)), 4)
        (-2.008, -8.0)
    """
    check_number("eps", eps, 0, ends="[)")
    return _hyperbolic(validate_floats("x", x), eps)


def signed_parabolic(x: ArrayLike, eps: Scalar = 1e-3) -> jax.Array:
    """Undoes `signed_hyperbolic` with the same `eps`, in a form that cancels no digits.

    In float32, the pair gives back a value between 1e-6 and 1e6 to a relative 1e-5, and has the right slope at 0.

    Args:
        x: An array of any shape.
        eps: The slope that the squashing keeps for very large values, a scalar of at least 0.

    Returns:
        An array shaped like `x`, in at least float32.
    """
    check_number("eps", eps, 0, ends="[)")
    return _parabolic(validate_floats("x", x), eps)


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sign and the size. With `jnp.sign`, which is 0 at 0, there would be no slope there."""
    sign = jnp.where(x < 0, -1, jnp.ones_like(x))
    return sign, sign * x


@compiled
def _symlog(x: jax.Array) -> jax.Array:
    sign, size = _split(x)
    return sign * jnp.log1p(size)


@compiled
def _symexp(x: jax.Array) -> jax.Array:
    sign, size = _split(x)
    return sign * jnp.expm1(size)


@compiled
def _hyperbolic(x: jax.Array, eps: Scalar) -> jax.Array:
    sign, size = _split(jnp.where(jnp.isinf(x), 0, x))
    return jnp.where(jnp.isinf(x), x, sign * (size / (jnp.sqrt(size + 1) + 1) + jnp.asarray(eps, x.dtype) * size))


@compiled
def _parabolic(x: jax.Array, eps: Scalar) -> jax.Array:
    # Let y be the result, and u = sqrt(|y| + 1) - 1. Then |x| = eps * u^2 + (1 + 2 eps) * u, which is solved for u
    # below, and |y| = u * (u + 2).
    (sign, size), eps = _split(jnp.where(jnp.isinf(x), 0, x)), jnp.asarray(eps, x.dtype)
    slope = 1 + 2 * eps
    u = 2 * size / (slope + jnp.sqrt(slope**2 + 4 * eps * size))
    return jnp.where(jnp.isinf(x), x, sign * u * (u + 2))
