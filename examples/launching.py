"""Run the current script in several processes on this machine, as a cluster's launcher would."""

import os
import signal
import subprocess
import sys
import time


def launch(count, *options):
    """Run it again with `options` and each `--process-id`. If one process fails, all stop."""
    if count < 1:
        raise SystemExit(f"--processes is {count}. Pass 1 or more.")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    threads = max((os.cpu_count() or 1) // count, 1)
    environment = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": str(threads), **os.environ}
    command = [sys.executable, *sys.argv, *options]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    children = []
    try:
        for index in range(count):
            children.append(subprocess.Popen([*command, f"--process-id={index}"], env=environment))
        while True:
            codes = [child.poll() for child in children]
            if any(codes):
                raise SystemExit(f"A process failed. Exit codes: {codes}.")
            if None not in codes:
                return
            time.sleep(0.1)
    finally:
        for child in children:
            child.kill()
            child.wait()
