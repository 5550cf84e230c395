"""How a step's time grows with each size, as one plot."""

import dataclasses

import jax
from matplotlib.figure import Figure

from benchmarks.on_flashbax import flashbax_step
from benchmarks.timing import Scanned, micros, print_table, race
from benchmarks.workloads import Workload, make_steps, ours, over_seeds

BASE = Workload(obs_shape=(8,), capacity=2**18)
SWEEPS = {
    "capacity": [2**12, 2**16, 2**20, 2**24],
    "envs": [1, 64, 4096],
    "batch": [32, 512, 8192],
    "seeds": [1, 4, 32],
}
PLOT = "scaling.png"


def measure(axis: str, value: int, prioritized: bool, rounds: int) -> dict:
    w = dataclasses.replace(BASE, prioritized=prioritized, **{axis: value})
    pairs = {"jaxreplay": ours(w), "flashbax": flashbax_step(w, keep_next_obs=False)}
    contenders = {name: Scanned(*over_seeds(*pair, w.seeds), make_steps(w, 16)) for name, pair in pairs.items()}
    row = {"sweep": axis, "value": value, "sampler": "prioritized" if prioritized else "uniform"}
    row |= {f"{name} µs": round(micros(times), 1) for name, times in race(contenders, rounds).items()}
    return row | {"our scratch bytes": contenders["jaxreplay"].scratch_bytes}


def scaling(rounds: int) -> None:
    points = [(axis, value, p) for axis, values in SWEEPS.items() for p in (False, True) for value in values]
    rows = [measure(*point, max(rounds // 3, 3)) for point in points]
    print_table(f"Scaling, drawn in {PLOT}", rows)
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for axes, (axis, values) in zip(figure.subplots(1, 4, sharey=True), SWEEPS.items(), strict=True):
        for sampler, style in (("uniform", "--"), ("prioritized", "-")):
            line = [row for row in rows if (row["sweep"], row["sampler"]) == (axis, sampler)]
            for name, color in (("jaxreplay", "C0"), ("flashbax", "C1")):
                times = [row[f"{name} µs"] for row in line]
                axes.plot(values, times, style, color=color, marker="o", label=f"{name}, {sampler}")
        axes.set_xscale("log", base=2)
        axes.set(yscale="log", xlabel=axis, xticks=values)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("µs a step")
    figure.axes[1].legend(fontsize=8)
    figure.suptitle(f"jax {jax.__version__} on {jax.devices()[0].device_kind}", fontsize=10)
    figure.savefig(PLOT, dpi=110)
