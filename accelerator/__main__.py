"""Checks jaxreplay on JAX's default device, and writes a Markdown report. The exit status is 1 if a check fails."""

import argparse
import os
import platform
import sys
import time
from pathlib import Path

import jax

import jaxreplay as jxr
from accelerator import correctness, memory, speed
from accelerator.report import Report

# Memory comes first, since a device's peak cannot be reset.
SECTIONS = [memory.memory, correctness.models, correctness.returns, memory.in_place, speed.replay, speed.gae]


def main(argv: list[str] | None = None) -> int:
    by_name = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(prog="python -m accelerator", description=__doc__)
    parser.add_argument("--brief", action="store_true", help="a few small cases of each section, as CI runs on a CPU")
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name), help="the sections to run")
    parser.add_argument("--report", type=Path, default="accelerator-report.md", help="default: %(default)s")
    args = parser.parse_args(argv)
    if sys.flags.optimize:
        parser.error("the checks are assertions, which Python's -O turns off")

    report, start, device = Report(args.report), time.perf_counter(), jax.devices()[0]
    report.write(f"# jaxreplay {jxr.__version__} on {device.device_kind}\n")
    report.write(f"jax {jax.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores.")
    report.write("A ratio against another program is how many times faster we are.")
    if device.platform == "cpu":
        report.write("\n**JAX's default device is a CPU**, so this report says nothing of any accelerator.")
    for name, section in by_name.items():
        if name in args.only:
            section(report, args.brief)
    report.conclude(time.perf_counter() - start)
    print(f"\nThe report is in {args.report}.")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
