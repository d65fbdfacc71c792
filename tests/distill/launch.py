"""Run commands on the CPU under torchrun's agent, forked from one process so that imports are paid once.

The argument is a JSON list of [processes, fault, arguments]. Prints whether each job succeeded.
"""

import gc
import itertools
import json
import math
import os
import signal
import socket
import sys
import time

from torch import distributed
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.nn.parallel import DistributedDataParallel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from sparse_attn.cli import main, reports
from sparse_attn.distill import loop, run


def kill_while_saving():
    calls = itertools.count(1)

    def fsync(file):
        if next(calls) == 3:
            os.ftruncate(file, 99)
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = fsync


def spoil_the_second_loss():
    if os.environ["RANK"] == "1":
        backward = loop._backward
        loop._backward = lambda *arguments: backward(*arguments) * math.nan


def hurry_the_second_clock():
    if os.environ["RANK"] == "1":
        monotonic = time.monotonic
        time.monotonic = lambda: 3 * monotonic()


def require_ddp_to_go_first():
    """A DDP wrapper that outlives its group deadlocks now and then, so here it fails every time."""
    destroy = distributed.destroy_process_group

    def checked(*arguments):
        assert DistributedDataParallel not in map(type, gc.get_objects())
        destroy(*arguments)

    distributed.destroy_process_group = checked


def work(fault, arguments):
    require_ddp_to_go_first()
    if fault:
        globals()[fault]()
    run.write_report = reports.print_evaluation = lambda *_: None
    loop.VALIDATIONS = 4
    if status := main(arguments):
        sys.exit(status)


def succeeds(processes, fault, arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    where = {"rdzv_backend": "static", "rdzv_endpoint": address, "rdzv_configs": {"rank": 0}}
    config = LaunchConfig(1, 1, processes, run_id="test", max_restarts=0, start_method="fork", **where)
    try:
        elastic_launch(config, work)(fault, arguments)
    except ChildFailedError:
        return False
    return True


if __name__ == "__main__":
    get_checkpoint_conversion_mapping("deepseek_v3")  # seconds of work that every first load would repeat
    print(json.dumps([succeeds(*job) for job in json.loads(sys.argv[1])]))
