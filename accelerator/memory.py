"""Whether steps are in place on this device: by what it compiles, and by the memory that it really takes."""

import functools
import tempfile

import jax
import numpy as np

import jaxreplay as jxr
from accelerator.report import Report, in_threads
from benchmarks.workloads import Workload, example, make_buffer, make_steps
from tests.buffers.whole_step import arguments, every_buffer, looped

SLACK = 2**26  # bytes that a step may take beside the state, for its batch and the runtime's own needs


def in_place(report: Report, brief: bool) -> None:
    floats, pixels = jax.ShapeDtypeStruct((32,), "float32"), jax.ShapeDtypeStruct((84, 84), "uint8")
    cases = {f"{name}, 2^20 steps of 32 float32": (buffer, floats) for name, buffer in every_buffer(2**20).items()}
    cases = {"rainbow, 2^17 frames of 84 x 84": (every_buffer(2**17)["rainbow"], pixels)} | ({} if brief else cases)

    def check(buffer, obs):
        jxr.check_in_place(looped(buffer), *arguments(buffer, obs))

    checks = {name: functools.partial(check, *case) for name, case in cases.items()}
    report.table("`check_in_place` of every call that writes", ["buffer", "result"], in_threads(checks))


class Life:
    """A Rainbow buffer on pixels that is stepped, saved and loaded. Each stage needs those before it."""

    def __init__(self, capacity: int, path: str):
        self.w = Workload(True, (84, 84), "uint8", capacity, envs=8, batch=32, n_step=3, stack=4, compact=True)
        self.buffer, self.path, self.before = make_buffer(self.w), path, self.peak()

    def peak(self) -> int | None:
        """A device reports only the peak of the whole process, and a CPU reports none."""
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def cells(self, most: float) -> list[str]:
        """Raises if the peak so far is more than `most` times the state."""
        if self.before is None:
            return ["passed", f"{self.size / 1e6:,.0f}", "not reported"]
        used = self.peak() - self.before
        assert used <= most * self.size + SLACK, f"The peak is {used:,} bytes, for a state of {self.size:,}."
        return ["passed", f"{self.size / 1e6:,.0f}", f"{used / self.size:.2f}x"]

    def step(self) -> list[str]:
        def one(state, inputs):
            state = self.buffer.add(state, inputs[0])
            batch = self.buffer.sample(state, inputs[1], self.w.batch)
            return self.buffer.update_priorities(state, batch.ids, batch.data.reward), batch.ids

        run, steps = jax.jit(functools.partial(jax.lax.scan, one), donate_argnums=0), make_steps(self.w, 16)
        self.state = self.buffer.init(example(self.w))
        for seed in range(self.w.rows // 16 + 2):  # until the ring has wrapped
            self.state, ids = jax.block_until_ready(
                run(self.state, (steps, jax.random.split(jax.random.key(seed), 16)))
            )
        self.ids, self.size = np.asarray(ids[-1]), sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))
        self.batch = jax.device_get(self.buffer.get(self.state, self.ids))
        assert self.batch.valid.all()
        return self.cells(1.05)

    def save(self) -> list[str]:
        jxr.save(self.path, self.state)
        del self.state
        return self.cells(1.5)

    def load(self, platform: str | None = None) -> list[str]:
        device = jax.devices(platform)[0]
        with jax.default_device(device):
            state = jxr.load(self.path, jax.eval_shape(self.buffer.init, example(self.w)))
            assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(state))
            batch = jax.device_get(self.buffer.get(state, self.ids))
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), batch, self.batch)
        return self.cells(1.5)


def memory(report: Report, brief: bool) -> None:
    with tempfile.TemporaryDirectory() as path:
        life = Life(2**10 if brief else 2**17, path)
        stages = {"steps until it wraps": life.step, "`save`": life.save, "`load`": life.load}
        stages["`load` on the CPU, which gives the same batch"] = functools.partial(life.load, "cpu")
        columns = ["stage", "result", "state MB", "the device's peak so far, over the state"]
        report.table("Memory and checkpoints of a Rainbow buffer on pixels", columns, stages.items())
