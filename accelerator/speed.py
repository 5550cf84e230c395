"""The README's rows of speed, beside each peer that imports, and beside the bare cost of moving the same bytes."""

import dataclasses
import functools
import importlib
import warnings

from accelerator.report import Report, in_threads
from benchmarks import returns
from benchmarks.bare import bare
from benchmarks.timing import Scanned, micros, race, ratio
from benchmarks.workloads import QUEUE, STEPS, WORKLOADS, Workload, make_steps, our_queue, ours, with_network

ROUNDS = 7


def optional(report: Report, module: str, peer: str):
    """The module, or None. A peer that was made for another JAX can fail to import in any way."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(module)
    except Exception as error:
        report.write(f"\n{peer} does not import, so its columns are empty: `{type(error).__name__}: {error}`")
        return None


def cells(contenders: dict, brief: bool) -> list[str]:
    """Our time, and then that of the peer's fastest form and the bare one, each also as a multiple of ours."""
    times = race(contenders, 1 if brief else ROUNDS)
    mine, least = times.pop("ours"), times.pop("bare")

    def beside(other):
        return [f"{micros(other):.1f}", f"{ratio(other, mine):.2f}x"] if other else ["", ""]

    return [f"{micros(mine):.1f}", *beside(min(times.values(), key=micros, default=None)), *beside(least)]


def columns(first: str, peer: str) -> list[str]:
    return [first, "µs", f"{peer} µs", f"against {peer}", "bare µs", "against bare"]


def replay(report: Report, brief: bool) -> None:
    peer = optional(report, "benchmarks.on_flashbax", "flashbax")

    def row(w: Workload, is_queue: bool):
        makers = {"ours": lambda: with_network(*our_queue(w)) if is_queue else ours(w), "bare": lambda: bare(w)}
        if peer:
            queue = {"queue": lambda: with_network(*peer.flashbax_queue(w))}
            makers |= queue if is_queue else peer.flashbax_layouts(w)
        steps = make_steps(w, STEPS)
        built = in_threads({name: lambda make=make: Scanned(*make(), steps) for name, make in makers.items()})
        return cells({name: result() for name, result in built}, brief)

    workloads = WORKLOADS | {"queue": QUEUE}
    if brief:
        workloads = {f"{n}, at 2^14": dataclasses.replace(workloads[n], capacity=2**14) for n in ("uniform", "queue")}
    rows = {name: functools.partial(row, w, name.startswith("queue")) for name, w in workloads.items()}
    report.table("Replay steps, with a network in the loop", columns("step", "flashbax"), rows.items())


def gae(report: Report, brief: bool) -> None:
    names = ["ours", "bare"] + ["rlax"] * bool(optional(report, "rlax", "rlax"))

    def row(form, shape):
        return cells(returns.contenders(form, shape, names), brief)

    cases = returns.CASES[: 1 if brief else None]
    rows = {"{}, {} x {}".format(form, *shape): functools.partial(row, form, shape) for form, shape in cases}
    report.table("GAE with targets", columns("arrays", "rlax"), rows.items())
