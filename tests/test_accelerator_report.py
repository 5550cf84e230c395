"""`make accelerator` reports a wrong result, and goes on. `.ci/run` runs the whole of it briefly."""

import jaxreplay as jxr
from accelerator import correctness
from accelerator.__main__ import main
from tests.returns import model


def test_planted_wrong_results_are_reported_and_the_rest_still_runs(tmp_path, monkeypatch, capsys):
    take, gae = jxr.Queue.take, jxr.gae

    def newest_first(*args):
        state, batch = take(*args)
        return state, batch[::-1]

    def blind_to_time_limits(rewards, values, next_values, *, terminated, gamma, lam):
        return gae(
            rewards, values, next_values, terminated=terminated, truncated=None, gamma=gamma, lam=lam, time_axis=0
        )

    monkeypatch.setattr(jxr.Queue, "take", newest_first)
    monkeypatch.setattr(jxr, "gae", blind_to_time_limits)
    monkeypatch.setattr(correctness, "STREAMS", {})
    monkeypatch.setattr(correctness, "OTHERS", {"`Queue`": correctness.OTHERS["`Queue`"]})
    monkeypatch.setattr(model, "NAMES", ["gae", "td_advantage"])

    assert main(["--brief", "--only", "models", "returns", "--report", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    for line in ("| `Queue` | **FAILED** |", "| `gae` | **FAILED** |", "| `td_advantage` | passed |", "**2 FAILED.**"):
        assert line in report
    assert report.count("Mismatched elements") == 2
    assert report in capsys.readouterr().out
