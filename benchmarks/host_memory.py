"""The host memory that four ranks of one node need to set a model up under FSDP, in copies of the model.

    python benchmarks/host_memory.py

Memory is the ranks' proportional set size, added up, less what it was before. It includes the pages of a
mapped file. The ranks are on the CPU, so their shards, which make one copy, are in host memory too.
Needs Linux. Exits with 1 if the kit needs more than one copy besides the shards.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hpcai_kit as hk
from hpcai_kit.training.checkpoints.state import load_weights
from hpcai_kit.training.trainer import Trainer

RANKS, LAYERS, WIDTH = 4, 48, 2048
BYTES = 4 * LAYERS * WIDTH * (WIDTH + 1)
TARGET = 1.25  # copies; a quarter is allowed for the layer that each rank is working on


def build():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def on_meta():
    with torch.device("meta"):
        return build()


def plain_pytorch():
    model, mesh = build(), init_device_mesh("cpu", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def with_the_kit(factory, weights=None):
    workload = hk.Workload(
        factory, torch.randn(8, WIDTH), lambda model, x: model(x).square().mean(), batch_size=4
    )
    trainer = Trainer(workload, hk.Recipe("fsdp"), hk.device(), will_load=weights is not None)
    if weights:
        load_weights(trainer.model, weights)
    return trainer


def copies(set_up, *arguments):
    def on_rank():
        dist.barrier()
        print("ready")
        time.sleep(1)
        kept = set_up(*arguments)
        dist.barrier()
        time.sleep(0.3)
        del kept

    run = hk.submit(on_rank, ranks=RANKS, site="local", device="cpu", quiet=True)
    while "ready" not in run.logs(0) and run.state != "failed":
        time.sleep(0.05)
    ranks, used = [psutil.Process(run.record.last(rank, "started")["pid"]) for rank in range(RANKS)], []
    while run.state == "running":
        try:
            used.append(sum(rank.memory_full_info().pss for rank in ranks))
        except psutil.Error:
            break
    run.wait(quiet=True)
    return (max(used) - used[0]) / BYTES


def main(folder):
    torch.save(build().state_dict(), weights := Path(folder, "weights.pt"))
    found = {
        "plain PyTorch: each rank builds the model": copies(plain_pytorch),
        "hk.train: rank 0 builds it": copies(with_the_kit, build),
        "hk.train: on the meta device, with load=": copies(with_the_kit, on_meta, weights),
    }
    print(f"A model of {BYTES / 2**20:.0f} MiB on {RANKS} ranks")
    for name, peak in found.items():
        print(f"{name:42} {peak:.2f} copies, of which the shards are 1")
    return max(list(found.values())[1:]) - 1 > TARGET


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["HPCAI_RUNS"]:
        sys.exit(main(os.environ["HPCAI_RUNS"]))
