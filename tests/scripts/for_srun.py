"""A script that was written for srun: it reads Slurm's variables, and picks its own address and port."""

import os
import subprocess

import torch
import torch.distributed as dist

rank, ranks, local_rank = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "NTASKS", "LOCALID"))
host = os.environ["SLURM_JOB_NODELIST"]
if "SLURM_JOB_ID" in os.environ:
    host = subprocess.check_output(["scontrol", "show", "hostnames", host], text=True).split()[0]
os.environ.update(MASTER_ADDR=host, MASTER_PORT="29500")
dist.init_process_group("gloo", rank=rank, world_size=ranks)
dist.all_reduce(total := torch.tensor(rank + 1))
print(rank, local_rank, os.environ["SLURM_NODEID"], total.item())
