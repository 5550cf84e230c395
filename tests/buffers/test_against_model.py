"""Random histories of every operation, compared after each with the list models."""

import jax
import pytest

import jaxreplay as jxr
from tests.buffers import list_runs
from tests.buffers.stream_run import BUFFER, BUFFERS, HISTORY, Run
from tests.buffers.support import laid_out, slow_but

# XLA's older code generator, which later versions lack, compiles these runs in half the time.
# `test_accelerator_forms.py` and `make accelerator` make such runs with the default one.
QUICK_COMPILER = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
STREAMS = [*((name, None) for name in BUFFERS), ("rainbow", "tpu"), ("episode", "tpu"), ("pad-strided", "time-major")]
QUICK = [
    *((name, None) for name in ("transition", "n-step-stacked", "rainbow", "compact-tight", "trajectory", "episode")),
    *((name, None) for name in ("pad", "inside", "cross")),
    ("rainbow", "tpu"),
]


@pytest.mark.parametrize(("name", "layout"), slow_but(QUICK, STREAMS))
def test_streams_match_the_model(name, layout):
    with laid_out(layout or "cpu"):
        run = Run(BUFFERS[name], wide=bool(layout), compiler_options=QUICK_COMPILER)
    run.check()


@pytest.mark.parametrize(
    ("sampler", "layout"),
    [(jxr.Uniform(), "tpu"), (HISTORY, "cpu"), (BUFFER, "cpu")],
    ids=["uniform", "history", "buffer"],
)
def test_item_buffer_matches_a_list(sampler, layout):
    with laid_out(layout):
        list_runs.check_items(sampler)


@pytest.mark.parametrize("name", ["many_items", "queue", "rollout", "mixture", "stateful"])
def test_the_other_buffers_match_their_lists(name):
    getattr(list_runs, f"check_{name}")()
