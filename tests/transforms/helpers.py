"""Comparisons and devices for the transforms' tests."""

import re

import jax
import jax.export
import numpy as np
from jax.sharding import AxisType


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    """Equal structures and shapes, close values and no NaN."""

    def check(a, b):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan=False)

    jax.tree.map(check, actual, expected)


def assert_lowers_for_accelerators(function, *args):
    """The function lowers for GPU and TPU, to a program without callbacks to the host."""
    exported = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*args)
    assert "callback" not in "".join(re.findall(r"custom_call @(\w+)", exported.mlir_module()))


def mesh(axis_type=AxisType.Auto):
    """Four devices along the axis "d"."""
    return jax.make_mesh((4,), ("d",), axis_types=(axis_type,))
