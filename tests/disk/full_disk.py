"""Run as a program on a small disk: fills it under an open replay, and prints how many steps that keeps."""

import contextlib
import errno
import sys
from pathlib import Path

import pytest

import jaxreplay as jxr
from tests.disk import film

WIDTH = 5000


def fill(ballast):
    with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def fails(call, *arguments):
    with pytest.raises(OSError, match="space") as caught:
        call(*arguments)
    assert caught.value.errno == errno.ENOSPC


def main(disk):
    buffer, path, ballast = film.buffer(400), disk / "replay", disk / "ballast"
    with jxr.OnDisk(buffer, path) as replay:
        replay.extend(film.steps(0, 10, WIDTH))
        fill(ballast)
        fails(replay.extend, film.steps(10, 20, WIDTH))
        fails(replay.save)
        print(film.check_all(replay))
        ballast.unlink()
        replay.extend(film.steps(10, 20, WIDTH))
    replay = jxr.OnDisk(buffer, path)
    print(film.check_all(replay))
    replay.extend(film.steps(20, 30, WIDTH))
    fill(ballast)
    fails(replay.close)
    print(film.check_all(jxr.OnDisk(buffer, path)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
