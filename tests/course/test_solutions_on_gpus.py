"""The checks run on the CPU, but a learner takes these solutions to GPUs, where NCCL refuses CPU tensors."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hpcai_kit as hk

pytestmark = pytest.mark.gpu


def solved(lesson):
    """The functions that a solution defines, without running its checks."""
    (file,) = (Path(__file__).parents[2] / "solutions").glob(f"{lesson}_*.ipynb")
    names = {"torch": torch, "dist": dist, "hk": hk, "nn": nn}
    for cell in json.loads(file.read_text())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and "### BEGIN SOLUTION" in source:
            exec(source, names)
    return names


def answers(folder):
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), hk.device()
    x = torch.ones(2, 1, device=device)
    linear = nn.Linear(1, 1, bias=False, device=device)
    nn.init.constant_(linear.weight, 3)
    linear.weight.grad = torch.full_like(linear.weight, 5)
    solved("04")["average_gradients"](linear, 1 + rank)
    averaged = linear.weight.grad.item()

    resume, file = solved("09"), folder / f"{rank}.pt"
    optimizer = torch.optim.SGD(linear.parameters())
    parts = linear, optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer)
    resume["save"](file, *parts, 1)
    draw = torch.rand(3, device=device)
    resume["load"](file, *parts)
    predictions = resume["predict_all"](linear, x)
    return {
        "00": solved("00")["count_warm_years"]([-1, 2, 3], lambda year: year),
        "03": solved("03")["train_until"]([3.0, 1.0, 0.5], 2.0),
        "04": averaged,
        "09 stop": resume["must_stop"](rank == 0),
        "09 random": torch.equal(torch.rand(3, device=device), draw),
        "09 predict": predictions.flatten().tolist() if rank == 0 else [3, 3],
        "12": solved("12")["accumulate"](nn.parallel.DistributedDataParallel(linear), [(x, x)] * 2),
        "13": solved("13")["job_rate"](10, 2.0) / ranks,
    }


def test_the_solutions_that_communicate_work_under_nccl(tmp_path):
    run = hk.launch(answers, tmp_path, ranks=min(2, hk.site().ranks), device="cuda", quiet=True)
    expected = {
        "00": 2,
        "03": 2,
        "04": 5,
        "09 stop": True,
        "09 random": True,
        "09 predict": [3, 3],
        "12": 4,
        "13": 5,
    }
    for found in run.results:
        assert found == expected
