"""Run as a program: opens one folder in process after process, and kills each at a random moment.

Each process first checks every frame that the one before has left. They are forked, so that JAX is imported only once.
"""

import json
import multiprocessing
import random
import sys
import time

import orbax.checkpoint  # noqa: F401

import jaxreplay as jxr
from jaxreplay.disk.folder import Folder
from tests.disk import film

WIDTH = 5000  # so a frame lies across pages, and shares them with its neighbours


def write(path, pipe, saving, saved, taken, seed):
    rng, save_state = random.Random(seed), Folder._save_state

    def watched(*arguments):
        saving.value = True
        save_state(*arguments)
        saving.value = False

    Folder._save_state = watched
    replay = jxr.OnDisk(film.buffer(400), path)
    now = film.check_all(replay) if len(replay) else 0
    pipe.send(now)
    while True:
        taken.value = (stop := now + rng.choice([1, 1, 1, 7, 7, 70]))
        replay.extend(film.steps(now, stop, WIDTH))
        now = stop
        if rng.random() < 0.1:
            replay.save()
            saved.value = now
        pipe.send(now)
        time.sleep(0.01)


def main(path, kills):
    context, rng, report = multiprocessing.get_context("fork"), random.Random(0), []
    saving, saved, taken = (context.RawValue("i", 0) for _ in range(3))
    for kill in range(kills + 1):
        least, most, was_saving = saved.value, taken.value, saving.value
        saving.value, (ours, theirs) = False, context.Pipe()
        child = context.Process(target=write, args=(path, theirs, saving, saved, taken, kill))
        child.start()
        theirs.close()
        try:
            now = ours.recv()  # raises if the child has found a wrong frame
            saved.value = max(saved.value, now)
            for _ in range(rng.randrange(6)):  # counting writes lets a slow machine get as far as a fast one
                ours.recv()
            time.sleep(rng.uniform(0, 0.3))
            assert child.is_alive()
        finally:
            child.kill()
            child.join()
        report.append({"least": least, "resumed": now, "most": most, "was_saving": was_saving})
    print(json.dumps(report[1:]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
