"""Run the fine-tuning recipe on the CPU under torchrun's agent, forked so that imports are paid once.

The argument is a JSON list of [processes, fault, arguments]. Prints whether each job succeeded.
"""

import json
import os
import signal
import socket
import sys

import finetune
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.fsdp import FSDPModule
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from transformers import Trainer


def shard_on_the_cpu():
    """accelerate takes its FSDP2 path only with accelerators, though PyTorch's runs on gloo too."""
    initialize, step = AcceleratorState.__init__, Trainer.training_step

    def with_plugin(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    def checked_step(self, model, *args, **kwargs):
        assert all(isinstance(layer, FSDPModule) for layer in model.model.layers)
        return step(self, model, *args, **kwargs)

    AcceleratorState.__init__, Trainer.training_step = with_plugin, checked_step


def kill_while_writing(ending):
    save = torch.save

    def cut_short(value, path, **options):
        save(value, path, **options)
        if str(path).endswith(ending):
            os.truncate(path, 99)
            print("killed in a write", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = cut_short


def work(fault, arguments):
    if "--fsdp" in arguments:
        shard_on_the_cpu()
    if fault:
        kill_while_writing(fault)
    if os.environ["WORLD_SIZE"] == "1":
        del os.environ["LOCAL_RANK"]  # as under plain python
    finetune.main(arguments)


def succeeds(processes, fault, arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    where = {"rdzv_backend": "static", "rdzv_endpoint": address, "rdzv_configs": {"rank": 0}}
    config = LaunchConfig(1, 1, processes, run_id="test", max_restarts=0, start_method="fork", **where)
    try:
        elastic_launch(config, work)(fault, arguments)
    except ChildFailedError as error:
        print(error, file=sys.stderr)
        return False
    return True


if __name__ == "__main__":
    print(json.dumps([succeeds(*job) for job in json.loads(sys.argv[1])]))
