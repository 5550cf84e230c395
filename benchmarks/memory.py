"""The peak memory of loading a checkpoint of 2 GB, in a process of its own."""

import concurrent.futures
import multiprocessing
import resource
import sys
import tempfile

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


def fresh_processes() -> concurrent.futures.Executor:
    """A process for each task. A spawned one would start from this one's peak, so these fork from a small server."""
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1)


def checkpoint(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as path, fresh_processes() as pool:
        pool.submit(save, path).result()
        print_table("Host memory of `load` into an abstract state", [pool.submit(load, path).result()])
