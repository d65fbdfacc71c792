"""Processes that share a gloo group, and run one function after another."""

import inspect
import multiprocessing
import os
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

SECONDS = 600 if torch.cuda.is_available() else 60  # for a function, which on a GPU compiles kernels
START = "spawn" if torch.cuda.is_available() else "forkserver"  # CUDA may not survive a fork


class World:
    def __init__(self, size, new_store):
        self.size, self.new_store, self.pipes, self.processes = size, new_store, [], []

    def run(self, function, fixtures):
        """Call ``function`` on every rank, with the size for its ``world``. A failure ends the processes."""
        if not self.processes:
            self.start()
        known = fixtures | {"world": self.size}
        arguments = {name: known[name] for name in inspect.signature(function).parameters}
        for pipe in self.pipes:
            pipe.send((function, arguments))
        busy = list(self.pipes)
        try:
            while busy:
                ready = wait(busy, SECONDS) or pytest.fail(f"{len(busy)} of {self.size} ranks hang")
                for pipe in ready:
                    if failure := pipe.recv():
                        pytest.fail(f"on rank {self.pipes.index(pipe)}:\n{failure}", pytrace=False)
                    busy.remove(pipe)
        finally:
            if busy:
                self.stop()

    def start(self):
        context, store = multiprocessing.get_context(START), self.new_store()
        context.set_forkserver_preload(["pytest", "sparse_attn.parallel", "torch._dynamo"])  # once for all
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, self.size, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.pipes, self.processes = [], []


def serve(rank, size, store, pipe):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    timeout = timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", store.as_uri(), timeout, world_size=size, rank=rank)
    while True:
        function, arguments = pipe.recv()
        try:
            with torch.no_grad():
                function(**arguments)
            pipe.send(None)
        except (Exception, pytest.fail.Exception):
            pipe.send(traceback.format_exc())
