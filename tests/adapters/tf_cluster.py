"""Runs two TensorFlow workers. It is started in a network namespace that has only loopback."""

import fcntl
import json
import socket
import struct
import sys
from pathlib import Path

from tests.adapters.ranks import free_ports, run_ranks

SET_INTERFACE_FLAGS, UP = 0x8914, 1

if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    Path(sys.argv[1]).write_text(json.dumps(run_ranks("tests.adapters.tf_worker", *free_ports(2))))
