"""Strict JAX settings for the tests and the doctests alike."""

import gc
import os
import sys
import time
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"  # also where there is an accelerator, which `make accelerator` checks
# The suite's time goes to compiling. This skips LLVM's passes only: the optimized HLO stays the same.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + (
    " --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1"  # the workers use every core already
)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# What is compiled once serves the other workers, the processes that tests start, and later runs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import jax
import jax.export  # older versions do not load it with jax
import pytest

gc.set_threshold(100_000)  # tracing makes many objects, and the default has it collect all the time
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _room_for_programs():
    """Frees JAX's programs before they use up the 65,530 memory mappings that Linux allows, which crashes XLA."""
    start = time.monotonic()
    yield
    has_compiled_much = time.monotonic() - start > 1  # counting after every test would take too long
    if has_compiled_much and sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


def pytest_sessionfinish():
    gc.freeze()  # pytest ends with several collections, which take ten seconds over all that JAX has cached


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    """Runs a test with 64-bit types off, then on."""
    jax.config.update("jax_enable_x64", request.param)
    yield request.param
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def compilations(caplog):
    """A function that tells how many programs the test has compiled so far."""
    with jax.log_compiles():
        yield lambda: sum("Finished XLA compilation" in record.getMessage() for record in caplog.records)
