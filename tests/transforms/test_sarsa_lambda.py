"""The tabular example, from its command line."""

import re
import runpy
from pathlib import Path

import pytest

pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_every_seed_finds_the_shortest_path(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("sys.argv", ["sarsa_lambda.py", "--seeds", "4", "--plot", str(tmp_path / "curve.png")])
    runpy.run_path(str(EXAMPLES / "sarsa_lambda.py"), run_name="__main__")
    assert re.findall(r"mean return (\S+)", capsys.readouterr().out) == ["-14.00"] * 4
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
