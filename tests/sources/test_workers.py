import logging
import os
import threading
import time

import psutil
import pytest

from agnoload import open_source
from agnoload.sources import workers
from tests.sources.writers import pairs, write_tfrecord

PAIRS = pairs(640)


@pytest.fixture(autouse=True)
def eager_workers(monkeypatch):
    monkeypatch.setattr(workers, "SECONDS_PER_WORKER", 1e-9)
    monkeypatch.setattr(workers, "num_cores", lambda: 2)
    before = set(psutil.Process().children())
    yield
    # loky keeps a process that removes its semaphores, until this one ends.
    left = [" ".join(child.cmdline()) for child in set(psutil.Process().children()) - before]
    assert [command for command in left if "resource_tracker" not in command] == []


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def jobs_that_wait_for(condition, in_worker):
    """This process stays in its second job until the worker has shown itself."""
    parent = os.getpid()

    def job(number):
        if os.getpid() != parent:
            return in_worker(number)
        if number:
            wait_until(condition)
        return number

    return job


def run(job, **options):
    return workers.run_jobs(job, range(8), sizes=[1] * 8, label="Work", unit="", **options)


def test_a_worker_shares_a_scan_with_a_lambda_that_prints(tmp_path):
    parent, mark = os.getpid(), tmp_path / "mark"
    examples = [{**pair, "id": str(n).encode()} for n, pair in enumerate(PAIRS)]

    def transform(example):
        number = int(example["id"])
        print("Something for the log.")
        # Neither of these is one of the examples that are tried beforehand.
        if os.getpid() != parent and number % 64 == 1:
            mark.touch()
        if number == 65 and os.getpid() == parent:
            wait_until(mark.exists)
        return example["inputs"]

    source = open_source(write_tfrecord(tmp_path / "data", examples), transform=transform)
    assert source.lengths["tokens"].tolist() == [len(pair["inputs"]) for pair in PAIRS]
    assert mark.exists()


def test_the_job_of_a_worker_that_dies_is_done_again(tmp_path):
    mark = tmp_path / "mark"
    job = jobs_that_wait_for(mark.exists, lambda _: (mark.touch(), os._exit(1)))
    assert run(job) == list(range(8))


def test_a_worker_that_gets_other_results_is_not_used(tmp_path):
    log = tmp_path / "log"
    handler = logging.FileHandler(log)
    workers.logger.addHandler(handler)
    try:
        job = jobs_that_wait_for(lambda: "is not used" in log.read_text(), lambda _: "wrong")
        assert run(job, trial=os.getpid) == list(range(8))
    finally:
        workers.logger.removeHandler(handler)
        handler.close()


def test_work_that_cannot_be_pickled_is_done_here(caplog):
    lock = threading.Lock()
    assert run(lambda number: number + lock.locked()) == list(range(8))
    assert "one core only" in caplog.text


def test_an_error_is_raised_here_and_ends_the_workers():
    with pytest.raises(ZeroDivisionError):
        run(lambda number: 1 / (number - 5))


def test_long_work_shows_a_bar(capsys):
    with workers.progress("Measuring", 10, " examples") as advance:
        advance.__self__.start_t -= 60
        advance.__self__.last_print_t -= 60
        advance(5)
    assert "Measuring:  50%" in capsys.readouterr().err
