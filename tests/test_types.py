"""The types hold for a user's program, both to mypy and when it runs."""

from pathlib import Path

import pytest

from tests import typed_program


def test_mypy_accepts_the_sound_lines_and_rejects_each_mistake(monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.chdir(Path(__file__).parent.parent)  # for its strict settings, under which an unused ignore fails
    report, errors, status = mypy.run([typed_program.__file__])
    assert status == 0, report + errors


@pytest.mark.slow
def test_the_sound_lines_run(tmp_path):
    typed_program.sound(str(tmp_path))
    assert (tmp_path / "jaxreplay.json").is_file()
