"""Runs a module's scenarios on real ranks, all in one set of processes, since imports are slow.

A scenario is a function of a shared folder. What it returns or raises comes back for each rank.
"""

import multiprocessing
import os
import pickle
import socket
import traceback
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

import agnoload as ag
from tests.adapters.ranks import free_ports

VOCABULARY = 23
LENGTHS = np.array([2 + n * 7 % 15 for n in range(45)])
SOURCE = [
    {"tokens": (np.arange(length) * (n % 5 + 1) + n) % (VOCABULARY - 1) + 1}
    for n, length in enumerate(LENGTHS)
]
EVERY_EXAMPLE = list(range(len(SOURCE)))


def make_batches(shard=(0, 1), **options):
    options = {"max_tokens": 64, "max_shapes": 3, "row_multiple": 4, **options}
    return ag.Batches(SOURCE, ag.bucket(LENGTHS, **options), shard=shard)


def ids(batch):
    return [n for n in batch["example_ids"].flatten().tolist() if n >= 0]


def joined(by_rank):
    """The examples of each step, from each rank's list of them."""
    return [[n for part in parts for n in part] for parts in zip(*by_rank, strict=True)]


def flat(steps):
    return sorted(n for step in steps for n in step)


def error_of(function, *args, **options):
    try:
        function(*args, **options)
    except (ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def weights(model):
    return torch.cat([p.detach().float().flatten() for p in model.parameters()]).numpy()


class Results:
    def __init__(self, by_rank):
        self._by_rank = by_rank

    def __getitem__(self, scenario):
        outcomes = [found.get(scenario.__name__, ("not run", None)) for found in self._by_rank]
        failures = [failure for failure, _ in outcomes if failure]
        assert not failures, "\n".join(failures)
        return [value for _, value in outcomes]


def run_scenarios(size, folder, scenarios, *, tcp=False, backend="gloo"):
    (port,) = free_ports(1)
    # The server imports once, and has none of the threads that make forking pytest unsafe.
    # Importing may start CUDA, which does not survive a fork.
    context = multiprocessing.get_context("spawn" if backend == "nccl" else "forkserver")
    multiprocessing.set_forkserver_preload(["tests.trainers.libraries"])
    ranks = [
        context.Process(target=_rank, args=(rank, size, folder, scenarios, port, tcp, backend))
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    try:
        for process in ranks:
            process.join(600)
    finally:
        for process in ranks:
            process.kill()
    return Results([pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(size)])


def _rank(rank, size, folder, scenarios, port, tcp, backend):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    os.chdir(folder)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    timeout = timedelta(seconds=120)
    store = _tcp_store(rank, size, port, timeout) if tcp else dist.FileStore("store", size)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    found = {}
    for scenario in scenarios:
        try:
            found[scenario.__name__] = None, scenario(folder)
        except Exception:
            found[scenario.__name__] = traceback.format_exc(), None
            break
        finally:
            (folder / f"{rank}.pickle").write_bytes(pickle.dumps(found))
        dist.barrier()
    dist.destroy_process_group()


def _tcp_store(rank, size, port, timeout):
    # Left to itself, the server would listen on every interface.
    listening = None if rank else socket.create_server(("127.0.0.1", port)).detach()
    # In older versions, only the earlier kind of server can take a socket.
    options = {"master_listen_fd": listening, "use_libuv": torch.__version__ >= "2.13"}
    return dist.TCPStore("127.0.0.1", port, size, rank == 0, timeout, **options)
