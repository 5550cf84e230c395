"""What a step lowers to for a GPU, where the cost is loop trips and kernel launches. Needs no GPU."""

import dataclasses
import re

import jax

from benchmarks.on_flashbax import flashbax_step
from benchmarks.timing import print_table
from benchmarks.workloads import WORKLOADS, make_steps, ours


def counts(make_step, w) -> str:
    """Each scatter is a kernel of its own, while gathers often fuse with their readers."""
    built = []

    def abstract_state():
        built.extend(make_step(w))
        return built[1]

    state = jax.eval_shape(abstract_state)
    inputs = jax.tree.map(lambda leaf: leaf[0], make_steps(w, 1)), jax.random.key(0)
    program = jax.jit(built[0]).trace(state, inputs).lower(lowering_platforms=("cuda",)).as_text()
    functions = dict(re.findall(r"func\.func \w+ @(\w+)(.*?)(?=func\.func|\Z)", program, re.DOTALL))

    def count(op: str, name: str = "main") -> int:
        called = re.findall(r"call @(\w+)", functions[name])
        own = len(re.findall(rf'= "?stablehlo\.{op}\b', functions[name]))
        return own + sum(count(op, callee) for callee in called if callee in functions)

    return " / ".join(str(count(op)) for op in ("while", "scatter", "gather"))


def accelerator(rounds: int) -> None:
    def row(name):
        w = dataclasses.replace(WORKLOADS[name], peer_device="gpu")
        peer = counts(lambda w: flashbax_step(w, keep_next_obs=False), w)
        return {"workload": name, "ours": counts(ours, w), "flashbax": peer}

    print_table("Loops / scatters / gathers in a step lowered for CUDA", map(row, WORKLOADS))
