"""An hk.train job that Slurm takes away comes back, and finishes by itself."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import hpcai_kit as hk

pytestmark = pytest.mark.cluster


def test_after_preemption_and_a_time_limit_the_curve_is_the_unbroken_one(cluster, until):
    def loss(model, batch):
        if "SLURM_JOB_ID" in os.environ and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2:
            time.sleep(0.5)  # too slow to finish in time
        return (model(batch) - batch.square()).square().mean()

    data = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    workload = hk.Workload(lambda: nn.Linear(4, 4), data, loss, batch_size=8, lr=0.01, steps=100)
    recipe = hk.Recipe("fsdp", schedule="cosine")
    with ThreadPoolExecutor() as pool:
        options = {"nodes": 2, "time": "20s", "requeue": 3, "quiet": True}
        training = pool.submit(hk.train, workload, recipe, checkpoint_every=7, **options)
        (run,) = until(lambda: [run for run in hk.runs() if run.record.info.name == "FSDP"])
        try:
            until(lambda: run.record.last(0, "checkpoint"), 120)
            job = run.record.last(None, "submitted")["job"]
            cluster.on("login", "scontrol", "requeue", job)  # as preemption does
            training.result(timeout=240)
        finally:
            run.cancel()
    summary = training.result().summary

    assert [event["host"] for event in run.record.events(1, "started")] == ["node2"] * 3
    assert run.record.last(None, "requeued")["cause"] == "time_limit"
    assert len(run.record.events(0, "step")) < 100 + 2 * 7  # no attempt began again from the start
    unbroken = hk.train(workload, recipe, ranks=1, site="local", quiet=True).summary
    assert summary.loss == pytest.approx(unbroken.loss, rel=1e-4)


def test_a_run_saves_before_the_schedulers_limit_and_before_its_allocation_ends(cluster, until):
    """Slurm's limits are whole minutes, and it is up to a minute late. So this looks only at the save."""
    workload = hk.Workload(
        lambda: nn.Linear(4, 1), torch.randn(8, 4), lambda m, b: (time.sleep(0.05), m(b).square().mean())[1]
    )
    site = cluster.site_with("")
    site.write_text('setup = ["sleep 35"]\n' + site.read_text())
    with ThreadPoolExecutor() as pool, hk.reserve(nodes=1, time="1m"):
        options = {"steps": 10**6, "ranks": 1, "quiet": True}
        trainings = [
            pool.submit(hk.train, workload, **options, **more) for more in ({}, {"site": site, "time": "1m"})
        ]
        try:
            until(lambda: sum(bool(run.record.last(0, "saved")) for run in hk.runs()) == 2, 75)
        finally:
            for run in hk.runs():
                run.cancel()
    for training in trainings:
        with pytest.raises(hk.RunFailed, match=r"checkpoint of step \d+ is saved"):
            training.result()


def test_a_loss_that_splitting_changes_is_refused_before_it_queues(cluster):
    submitted = cluster.calls("sbatch")
    with pytest.raises(hk.UsageError, match="changes when its batch is split"):
        hk.train(hk.Workload(lambda: nn.Linear(4, 1), torch.ones(8, 4), lambda m, b: m(b).sum()), nodes=2)
    assert cluster.calls("sbatch") == submitted
