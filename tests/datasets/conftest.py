import tracemalloc

import jax
import numpy as np
import pytest


@pytest.fixture
def assert_same():
    """Requires two pytrees to have one structure, and NumPy leaves of the same dtypes and values."""

    def check(got, expected):
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            assert type(ours) is np.ndarray
            np.testing.assert_array_equal(ours, theirs, strict=True)

    return check


@pytest.fixture
def rows():
    """Steps with one number for an observation, as a list of (obs, next_obs, ending)."""

    def listed(steps):
        endings = np.where(steps.terminated, "terminated", np.where(steps.truncated, "truncated", ""))
        return list(zip(steps.obs.ravel().tolist(), steps.next_obs.ravel().tolist(), endings.tolist(), strict=True))

    return listed


@pytest.fixture
def peak_bytes():
    """Calls a function, and gives its result and the most memory that Python and NumPy held meanwhile."""

    def measure(function):
        tracemalloc.start()
        try:
            return function(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure
