"""Meters on two real ranks. One launch holds every case, each with a Meter of its own."""

import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import hpcai_kit as hk
from hpcai_kit.measure.summarize import summaries

WIDTH, LAYERS, LATE = 64, 4, 0.05
BYTES = 4 * LAYERS * (WIDTH * WIDTH + WIDTH)


def train(how):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).to(hk.device())
    if how == "fsdp":
        for part in [*model, model]:
            fully_shard(part)
    elif how not in ("plain", "by hand"):
        model = DDP(model, bucket_cap_mb=0.01, gradient_as_bucket_view=how == "views")
    optimizer = torch.optim.AdamW(model.parameters())
    meter = hk.Meter(model, optimizer, label=how)
    for _ in range(4):
        with meter.step(samples=8):
            if dist.get_rank() == 1:
                time.sleep(LATE)  # so rank 0 has to wait
            for last in [False, True] if how == "no_sync" else [True]:
                with nullcontext() if last else model.no_sync():
                    model(torch.randn(8, WIDTH, device=hk.device())).square().mean().backward()
            if how == "by hand":
                for work in [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]:
                    work.wait()
            optimizer.step()
            optimizer.zero_grad()


def every_case():
    for how in ("plain", "ddp", "views", "no_sync", "fsdp", "by hand"):
        train(how)
    rank, x = dist.get_rank(), torch.ones(100, device=hk.device())
    meter = hk.Meter(label="messages")
    with meter.step(samples=1 + 2 * rank):
        (dist.send if rank == 0 else dist.recv)(x, 1 - rank)
        dist.broadcast(x, src=1)
        dist.all_gather([x.clone(), x.clone()], x)
        dist.gather(x, [x.clone(), x.clone()] if rank == 0 else None, dst=0)
        dist.barrier()
        meter.log_loss(4.0 * rank)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def found(request):
    if request.param == "cuda" and hk.site().ranks < 2:
        pytest.skip("needs two CUDA devices")
    run = hk.launch(every_case, ranks=2, device=request.param, quiet=True)
    assert run.summary.label == "messages"
    return {summary.label: summary for summary in summaries(run.record)}


@pytest.mark.parametrize("how", ["ddp", "views", "no_sync", "by hand"])
def test_each_gradient_is_all_reduced_once(found, how):
    assert found[how].collectives["all_reduce"]["bytes"] == BYTES
    assert found[how].global_batch == 16


@pytest.mark.parametrize("how", ["ddp", "fsdp", "by hand"])
def test_waiting_for_a_late_rank_is_exposed_communication(found, how):
    event = found[how].timeline[0]
    first = event["collectives"][0]
    late = found[how].timeline[1]
    arrival = late["start"] + late["collectives"][0]["start"] - event["start"]  # on rank 0's clock
    assert first["end"] >= arrival - 0.002
    waits = [end for phase, _, end in event["phases"] if phase == "communication"]
    assert max(waits) >= arrival - 0.002
    assert "communication" not in found["plain"].phase_s


def test_ddp_starts_its_first_bucket_before_backward_ends(found):
    event = found["ddp"].timeline[0]
    backward_ends = max(end for phase, _, end in event["phases"] if phase == "backward")
    assert len(event["collectives"]) > 1 and event["collectives"][0]["start"] < backward_ends


def test_buckets_are_a_copy_of_the_gradients_and_no_activation(found):
    plain, ddp, views = (found[how].largest for how in ("plain", "ddp", "views"))
    assert ddp["activations"] == plain["activations"]
    assert ddp["gradients"] == views["gradients"] == BYTES
    if found["ddp"].device == "cpu":
        assert found["ddp"].peak_bytes - found["plain"].peak_bytes == BYTES
        assert found["views"].peak_bytes == found["plain"].peak_bytes


def test_fsdp_halves_the_state_and_gathers_twice(found):
    held = found["fsdp"].largest
    assert (held["parameters"], held["gradients"], held["optimizer"]) == (BYTES / 2, BYTES / 2, BYTES)
    assert found["fsdp"].collectives == {
        "all_gather": {"calls": 2 * LAYERS, "bytes": 2 * BYTES},
        "reduce_scatter": {"calls": LAYERS, "bytes": BYTES},
    }


def test_messages_have_their_bytes_peers_and_ends(found):
    rest = [("broadcast", 400, 1), ("all_gather", 800, None), ("gather", 800, 0), ("barrier", 0, None)]
    for event, first in zip(found["messages"].timeline, [("send", 400, 1), ("recv", 400, 0)], strict=True):
        assert [(call["op"], call["bytes"], call["peer"]) for call in event["collectives"]] == [first, *rest]
        assert all(call["end"] >= call["start"] for call in event["collectives"])


def test_the_loss_is_weighted_by_each_ranks_samples(found):
    assert found["messages"].loss == [3.0]


def test_a_run_over_its_budget_is_summarised_as_out_of_memory():
    def too_much():
        with hk.Meter(budget="1MiB", label="greedy").step():
            torch.zeros(2**20)

    with pytest.raises(hk.RunFailed) as failure:
        hk.launch(too_much, ranks=1, device="cpu", quiet=True)
    summary = failure.value.run.summary
    assert (summary.label, summary.out_of_memory, summary.peak_bytes) == ("greedy", True, None)
    assert summary.budget_bytes == 2**20


def test_a_run_without_a_meter_says_how_to_add_one():
    run = hk.launch(lambda: None, ranks=1, quiet=True)
    with pytest.raises(hk.KitError, match="meter.step"):
        summaries(run.record)


def test_the_last_quick_steps_before_a_failure_are_in_the_record():
    def fails():
        meter = hk.Meter()
        for step in range(5):
            with meter.step():
                meter.log_loss(float(step))
        raise ValueError

    with pytest.raises(hk.RunFailed) as failure:
        hk.launch(fails, ranks=1, quiet=True)
    assert failure.value.run.summary.loss == [0, 1, 2, 3, 4]


def test_among_fake_ranks_memory_and_traffic_are_given_and_what_is_unknown_is_missing():
    run = hk.launch(train, "fsdp", ranks=8, backend="fake", device="cpu", quiet=True)
    summary = run.summary
    assert len(run.results) == 1 and (summary.ranks, summary.fake_ranks, summary.global_batch) == (8, 7, 64)
    assert summary.largest["parameters"] == BYTES / 8
    assert summary.collectives["reduce_scatter"]["bytes"] == BYTES
    assert summary.samples_per_s is None and "communication" not in summary.phase_s
    assert "rank 0 of 8" in repr(hk.table(run)) and "left out" in summary.stand_in


@pytest.mark.parametrize(
    "call",
    [
        lambda **options: hk.train("gpt", **options),
        lambda **options: hk.predict("gpt", {}, **options),
        lambda **options: hk.bench("gpt", **options),
        lambda **options: hk.compare_gradients(print, hk.workload("gpt"), **options),
    ],
)
def test_nothing_that_needs_a_result_runs_among_fake_ranks(call):
    with pytest.raises(hk.UsageError, match='backend="fake"'):
        call(ranks=2, backend="fake")
