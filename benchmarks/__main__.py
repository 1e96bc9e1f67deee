"""Measure agnoload and its peers on the same data. Run it on an otherwise idle Linux machine."""

import argparse
import multiprocessing
import os
import platform
from pathlib import Path

from benchmarks.setting import Setting, run_section

SECTIONS = [
    "planning",
    "loading",
    "sources",
    "peers",
    "scale",
    "start",
    "course",
    "balance",
    "workers",
    "storage",
    "checking",
    "buckets",
    "bucket_peer",
    "soak",
    "prepare_rate",
    "training",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--data", type=Path, help="see docs/benchmarks.md; else data is generated")
    parser.add_argument("--runs", type=int, default=3, help="how many timings make a median")
    parser.add_argument("--fraction", type=float, default=1, help="shrink the work, to try it out")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {SECTIONS}")
    os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    setting, failed = Setting(arguments.data, arguments.runs, arguments.fraction), []
    for section in arguments.sections or SECTIONS:
        # A process each, so that one section's threads and memory do not weigh on the next.
        process = multiprocessing.get_context("spawn").Process(
            target=run_section, args=(section, setting)
        )
        process.start()
        process.join()
        failed += [section] if process.exitcode else []
    raise SystemExit(f"These sections failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
