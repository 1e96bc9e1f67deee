"""Running one program as several processes that find each other on loopback."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def run_ranks(module, *arguments, count=2, timeout=240):
    """Runs `python -m module RANK RESULT_FILE ARGUMENTS`, and returns each rank's JSON result."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        results = [Path(folder, f"{rank}.json") for rank in range(count)]
        processes = []
        for rank, result in enumerate(results):
            command = [sys.executable, "-m", module, *map(str, (rank, result, *arguments))]
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT)))
            stack.callback(processes[-1].kill)
        assert [process.wait(timeout) for process in processes] == [0] * count
        return [json.loads(result.read_text()) for result in results]
