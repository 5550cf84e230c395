"""`examples/apex.py` outlives a killed actor and a killed shard, and its Ray keeps to loopback."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as jxr

pytest.importorskip("ray")
ROOT = Path(__file__).parent.parent
# Runs a command in a network of its own, which has only loopback, and then prints that network's counters.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && "$@" && cat /proc/net/snmp*', "sh"]
LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}  # as /proc spells it
LONG = 600  # seconds, after which the run has hung


def listening(process):
    """The addresses on which anything listens in the network of a process."""
    tables = [path for name in ("tcp", "udp") for path in Path(f"/proc/{process}/net").glob(f"{name}*")]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] in ("0A", "07")}  # TCP's state, and UDP's


def sent_outside(counters):
    """How often anything tried to reach an address other than loopback."""
    names, values = (line.split() for line in re.findall(r"^Ip: (.*)", counters, re.MULTILINE))
    return int(values[names.index("OutNoRoutes")]) + sum(map(int, re.findall(r"Ip6OutNoRoutes\s+(\d+)", counters)))


def saved(buffer, path):
    """How many items a shard's checkpoint has, and each environment's steps."""
    replay = jxr.Stateful(buffer)
    replay.load(path)
    held = jax.device_get(replay.history())
    return len(replay), [held[held.valid[:, env], env].data for env in range(buffer.num_envs)]


@pytest.mark.slow
def test_a_killed_actor_and_a_killed_shard_come_back(tmp_path, monkeypatch):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace: unshare -rn, and ip")
    # Shard 0 has actors 0 and 2. Shard 1 has actor 1 alone, so the run cannot end unless that comes back.
    arguments = ["--actors", "3", "--iterations", "150", "--save-every", "50", "--checkpoints", "shards"]
    command, output = [*ISOLATED, sys.executable, ROOT / "examples/apex.py", *arguments], ""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "TQDM_DISABLE": "1"}
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}

    def processes(name):
        return [int(found) for found in re.findall(rf"^{name} is process (\d+)", output, re.MULTILINE)]

    def end_all():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(run.pid, signal.SIGKILL)

    with subprocess.Popen(command, **options, text=True, start_new_session=True) as run:
        (watch := threading.Timer(LONG, end_all)).start()
        try:
            for line in run.stdout:
                output += line
                if "saved the shards at iteration 50" in line:
                    os.kill(processes("shard 0")[0], signal.SIGKILL)
                    os.kill(processes("actor 1")[0], signal.SIGKILL)
                    shutil.copytree(tmp_path / "shards/shard-0", tmp_path / "at-the-kill")
                    addresses = listening(run.pid)
            assert run.wait() == 0, output
        finally:
            watch.cancel(), end_all()
    assert addresses
    assert addresses <= LOOPBACK
    assert sent_outside(output) == 0
    assert re.search(r"seed 0: mean return \d", output)

    monkeypatch.syspath_prepend(ROOT / "examples")
    from apex import make_buffer

    items, before = saved(make_buffer(2), tmp_path / "at-the-kill")
    _, after = saved(make_buffer(2), tmp_path / "shards/shard-0")
    _, [alone] = saved(make_buffer(1), tmp_path / "shards/shard-1")
    assert items >= 500
    assert re.findall(r"shard 0 is process \d+, and started with (\d+) items", output) == ["0", str(items)]
    for old, new in zip(before, after, strict=True):
        assert len(new.obs) > len(old.obs)
        np.testing.assert_array_equal(new.obs[: len(old.obs)], old.obs)
        assert not len(old.obs) or (new.terminated | new.truncated)[len(old.obs) - 1]

    first, second = processes("actor 1")
    played = alone.extras["process"]
    [last] = np.flatnonzero(np.diff(played))
    assert (played[last], played[last + 1]) == (first, second)
    assert alone.terminated[last] or alone.truncated[last]
    assert alone.truncated.sum() <= 1 + len(played) // 500  # otherwise only CartPole's time limit cuts an episode
    for steps in (*after, alone):  # every stored episode is one that was played
        goes_on = ~(steps.terminated | steps.truncated)[:-1]
        np.testing.assert_array_equal(steps.next_obs[:-1][goes_on], steps.obs[1:][goes_on])
