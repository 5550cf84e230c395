"""The peak memory of loading a checkpoint of 2 GB, on the CPU and in a process of its own."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Iterator
from unittest import mock

import jax

import jaxreplay as jxr
from benchmarks.timing import print_table

BUFFER, ITEM = jxr.ItemBuffer(2**19, sampler=jxr.Prioritized()), jax.ShapeDtypeStruct((1024,), "float32")


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def save(path: str) -> None:
    extend = jax.jit(lambda state, key: BUFFER.extend(state, jax.random.normal(key, (2**14, 1024))), donate_argnums=0)
    state = BUFFER.init(ITEM)
    for key in jax.random.split(jax.random.key(0), 32):
        state = extend(state, key)
    jxr.save(path, state)


def load(path: str) -> dict:
    like, before = jax.eval_shape(BUFFER.init, ITEM), peak_bytes()
    size = sum(leaf.block_until_ready().nbytes for leaf in jax.tree.leaves(jxr.load(path, like)))
    return {"state GB": f"{size / 1e9:.2f}", "peak over the state": f"{(peak_bytes() - before) / size:.2f}x"}


@contextlib.contextmanager
def fresh_processes() -> Iterator[concurrent.futures.Executor]:
    """A process for each task. A spawned one would start from this one's peak, so these fork from a small server.

    They run on the CPU, since they measure the host's memory, and since this process holds any accelerator.
    """
    context = multiprocessing.get_context("forkserver")
    with (
        mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"),
        concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        yield pool


def checkpoint(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as path, fresh_processes() as pool:
        pool.submit(save, path).result()
        print_table("Host memory of `load` into an abstract state", [pool.submit(load, path).result()])
