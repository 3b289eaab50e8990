"""Two processes over NCCL, even on a host with one GPU.

NCCL refuses two ranks on one GPU of one host. So each poses as a host of its own, and they talk
over loopback. That runs how NCCL starts, sends, aborts and ends, but not its links between GPUs.
"""

import os

import torch

from reprotrain.determinism.flags import choose_device
from reprotrain.processes import local
from reprotrain.run import session


def install():
    """Let this process, and those that reprotrain starts from it, share the GPU if it is alone."""
    if torch.cuda.device_count() == 1:
        os.environ.update(NCCL_HOSTID=f"process {os.getpid()}", NCCL_NET="Socket")
        session.choose_device = lambda name, offset=0: choose_device(name)
        local._BOOTSTRAP = f"import two_gpus; two_gpus.install(){local._BOOTSTRAP}"


def spread(work, *arguments):
    install()
    return work(*arguments)
