"""What the processes of both trainers share: a list of jobs to run, and a log of what they saw."""

import json
import os
import signal
import sys
import traceback
from pathlib import Path

RANK, COUNT = int(sys.argv[2]), int(sys.argv[3])
VOCAB_SIZE, LENGTH = 128, 64


def note(job, kind, value):
    with open(f"{job['name']}.{RANK}.log", "a") as log:
        print(json.dumps([kind, value]), file=log)


def documents(inputs, labels, positions):
    """[inputs, labels] for each run of tokens that begins at position 0. Padding is left out."""
    found = []
    for token, label, position in zip(inputs, labels, positions, strict=True):
        if position == 0:
            found.append([[], []])
        assert position == len(found[-1][0])
        found[-1][0].append(int(token))
        found[-1][1].append(int(label))
    return found


def kill_if_due(job, step):
    if step == job.get("killed_at"):
        os.kill(os.getpid(), signal.SIGKILL)


def run_all(train):
    for job in json.loads(Path(sys.argv[1]).read_text()):
        try:
            train(job)
        except (ValueError, ImportError) as error:
            traceback.print_exc()
            note(job, "error", str(error))
