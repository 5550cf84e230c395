"""The buffers against the tests' list models, and the returns against their references."""

import functools
import json

import numpy as np

from accelerator.report import ROOT, Report, in_threads
from tests.buffers import list_runs, slot_runs
from tests.buffers.stream_run import BUFFERS, Run
from tests.returns import model

STREAMS = {
    "`TransitionBuffer`: prioritized, n-step, stacked and compact": "rainbow",
    '`TransitionBuffer`: `max_over="buffer"`': "n-step-tight",
    "`SequenceBuffer`: prioritized, padded and strided": "pad-strided",
    "`SequenceBuffer`: uniform, across episodes": "cross",
    "`TrajectoryBuffer`: prioritized, padded and strided": "trajectory-pad",
    "`EpisodeBuffer`: prioritized": "episode",
}
OTHERS = {
    "`ItemBuffer`: 90,001 prioritized items of uint8, bfloat16 and bool": list_runs.check_many_items,
    "`Queue`": list_runs.check_queue,
    "`RolloutBuffer`": list_runs.check_rollout,
    "`Reservoir`": slot_runs.check_reservoir,
    "`RankedBuffer`": slot_runs.check_ranked,
    "`Mixture`": list_runs.check_mixture,
    "`Stateful`": list_runs.check_stateful,
}


def models(report: Report, brief: bool) -> None:
    def stream(name):
        return lambda: Run(BUFFERS[name], sparse=True).check(seeds=2, turns=10 if brief else 50)

    streams = {title: stream(name) for title, name in list(STREAMS.items())[: 1 if brief else None]}
    title = "Buffers against list models, with three stored levels in each stream's tree"
    report.table(title, ["buffer", "result"], in_threads(streams | OTHERS))


def returns(report: Report, brief: bool) -> None:
    cases = json.loads((ROOT / "tests" / "data" / "returns.json").read_text(encoding="utf-8"))["cases"]

    def check(name):
        for seed, end_rate in enumerate([0.1] if brief else [0, 0.05, 0.2, 1]):
            arguments = model.random_arguments(seed, (37, 4), end_rate=end_rate)
            model.assert_close(model.call(name, arguments), model.expected(name, arguments))
        for case in [case for case in cases if case["kind"] == name][: 1 if brief else None]:
            model.assert_close(model.call_case(case), np.array(list(case["expected"].values())))

    checks = {f"`{name}`": functools.partial(check, name) for name in model.NAMES}
    report.table("Returns against plain loops and reference values", ["function", "result"], in_threads(checks))
