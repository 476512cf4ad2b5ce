"""The launcher on CUDA and NCCL."""

import os
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import hpcai_kit as hk
from hpcai_kit.launcher import gpu_check
from hpcai_kit.measure.telemetry.reading import read_telemetry
from hpcai_kit.measure.torch_private import flight_recorder, replaced


@pytest.fixture
def two_ranks():
    if hk.site().ranks < 2:
        pytest.skip("needs two GPUs")
    return {"ranks": 2, "device": "cuda", "quiet": True}


def uneven(late=0):
    rank, device = dist.get_rank(), hk.device()
    time.sleep(late * rank)
    parts = [torch.empty(1 + i, device=device) for i in range(2)]
    dist.all_gather(parts, torch.ones(1 + rank, device=device))
    gathered = torch.cat(parts).tolist()
    time.sleep(late * rank)
    dist.reduce_scatter(mine := torch.empty(1 + rank, device=device), parts)
    return gathered, mine.tolist()


@pytest.mark.gpu
def test_uneven_collectives_with_a_late_rank_are_no_deadlock(two_ranks):
    assert hk.launch(uneven, 4, **two_ranks).results == [([1, 1, 1], [2]), ([1, 1, 1], [2, 2])]


@pytest.mark.gpu
def test_each_collective_is_pending_once_however_nccl_logs_it(two_ranks):
    def as_if_none_had_finished():
        uneven()
        x, peer = torch.ones(2, device=hk.device()), 1 - dist.get_rank()
        dist.all_reduce(x)
        for work in dist.batch_isend_irecv(
            [dist.P2POp(op, x.clone(), peer) for op in (dist.isend, dist.irecv)]
        ):
            work.wait()
        logs = flight_recorder._flight_recorders(entries=True)
        for entry in (entry for log in logs for entry in log.get("entries", [])):
            entry["retired"] = False
        with replaced(flight_recorder, "_flight_recorders", lambda _: lambda entries: logs):
            return Counter(call["number"] for call in flight_recorder.recent_collectives()[0])

    assert hk.launch(as_if_none_had_finished, **two_ranks).results == [{1: 1, 2: 1, 3: 1}] * 2


@pytest.mark.gpu
def test_a_real_deadlock_under_nccl_is_still_proven(two_ranks):
    def rank_1_leaves():
        dist.barrier()
        if dist.get_rank() == 0:
            dist.all_reduce(x := torch.ones(1, device=hk.device()))
            x.item()

    with pytest.raises(hk.RunFailed, match="rank 1 returned while rank 0 was still waiting"):
        hk.launch(rank_1_leaves, **two_ranks)


@pytest.mark.gpu
def test_a_cpu_rank_leaves_cuda_alone():
    def one_step():
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        return torch.cuda.is_initialized(), torch.cuda.is_available(), torch.cuda.device_count()

    assert hk.launch(one_step, ranks=1, device="cpu", quiet=True).results == [(False, False, 0)]


@pytest.mark.gpu
def test_a_workstations_other_gpus_are_not_the_runs_and_its_notebook_is_no_stranger():
    (rank,) = read_telemetry(hk.launch(time.sleep, 0.5, ranks=1, quiet=True).record)
    assert len(rank.machine["gpus_given"]) == 1
    assert os.getpid() in rank.machine["ancestors"]


@pytest.mark.parametrize(
    ("capability", "architectures", "works"),
    [
        ((7, 0), ["sm_75", "sm_80", "sm_120", "compute_120"], False),  # a V100, and torch for CUDA 13
        ((8, 9), ["sm_75", "sm_80", "sm_90"], True),
        ((8, 0), ["sm_75", "sm_86"], False),
        ((12, 0), ["sm_80", "sm_90", "sm_90a"], False),
        ((12, 0), ["sm_80", "compute_90"], True),
        ((12, 1), ["sm_120"], True),
    ],
)
def test_which_builds_have_kernels_for_a_gpu(capability, architectures, works):
    assert gpu_check.has_kernels(capability, architectures) == works
