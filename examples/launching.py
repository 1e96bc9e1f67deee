"""Run the current script in several processes on this machine, as a cluster's launcher would."""

import functools
import os
import signal
import socket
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


def add_cluster_options(parser):
    add = parser.add_argument
    add("--processes", type=int, default=2)
    add("--cpu-devices", type=int, default=2, help="in each process")
    add("--coordinator", help="HOST:PORT of process 0")
    add("--process-id", type=int)


def start_jax(parser, args):
    """Join the job's other processes. Without a coordinator, run the whole job and return False."""
    if (args.coordinator is None) != (args.process_id is None):
        parser.error("pass --coordinator and --process-id together")
    if args.coordinator is None and args.processes != 1:
        os.environ["JAX_PLATFORMS"] = "cpu"  # The processes would compete for an accelerator.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launch(args.processes, f"--coordinator=127.0.0.1:{port}")
        return False

    import jax
    from jaxlib import _jax

    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator is None:
        return True
    if args.coordinator.startswith("127.0.0.1:"):
        # JAX has no setting for this, and would listen on the address of the host's name.
        gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        _jax.make_gloo_tcp_collectives = gloo
    jax.distributed.initialize(
        *(args.coordinator, args.processes, args.process_id),
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,
    )
    return True
