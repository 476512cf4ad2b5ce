"""Training on CUDA: no waits for the GPU, the right memory, and the ladder."""

import functools
import warnings
from dataclasses import replace

import pytest
import torch

import hpcai_kit as hk
from hpcai_kit.dlrm.lazy_adamw import LazyAdamW
from hpcai_kit.training.batches import load, micro_batches
from hpcai_kit.training.trainer import Trainer

pytestmark = pytest.mark.gpu

R = hk.Recipe
RECIPES = {  # on two ranks, or on one if that is all that there is
    **{
        f"{strategy} {precision} {optimizer}": R(strategy, precision, optimizer=optimizer, clip=clip)
        for strategy in ("ddp", "zero1", "fsdp", "hsdp", "tables")
        for precision, optimizer, clip in [
            ("fp32", "adamw", None),
            ("bf16", "adamw", 1.0),
            ("fp16", "adamw", None),
            ("fp16", "sgd", 1.0),
        ]
    },
    "accumulation": R("ddp", "fp16", accumulation=2, activation_checkpointing="selective"),
    "tp": R(precision="fp16", tp=2, sequence_parallel=True, clip=1.0),
    "pp": R(precision="fp16", pp=2, clip=1.0),
}


def waits_in_a_steady_step(workload, recipe, devices=1):
    """torch warns at each synchronisation. One in the backward pass is raised on the calling thread too."""
    ranks = torch.distributed.get_world_size()
    recipe = recipe.on(ranks * devices, 1, workload.batch_size)
    trainer = Trainer(workload, recipe, hk.device(), devices=devices)
    local = micro_batches(
        list(range(workload.batch_size)), trainer.dp_rank, trainer.dp_size, recipe.accumulation
    )
    batches = load(workload, local * 5, hk.device(), workers=0, seed=0)
    meter = hk.Meter(trainer.pipeline.stage if trainer.pipeline else trainer.parallel, trainer.optimizer)
    for step in range(4):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn" if step == 3 else "default")
            with meter.step():
                meter.log_loss(trainer.step(batches, [len(piece) for piece in local]))
    torch.cuda.set_sync_debug_mode("default")
    return [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


def small_gpt():
    return replace(hk.workload("gpt", width=64), batch_size=8)


@functools.cache
def waits():
    def of_each(gpt, dlrm):
        return {
            name: waits_in_a_steady_step(dlrm if recipe.strategy == "tables" else gpt, recipe)
            for name, recipe in RECIPES.items()
            if recipe.model_ranks <= torch.distributed.get_world_size()
        }

    dlrm = replace(hk.workload("dlrm", data="generated:2000"), batch_size=64)
    return hk.launch(
        of_each, small_gpt(), dlrm, ranks=min(2, hk.site().ranks), device="cuda", quiet=True
    ).results


@pytest.mark.parametrize("name", RECIPES)
def test_the_host_does_not_wait_for_the_gpu_in_a_steady_step(name):
    if name not in waits()[0]:
        pytest.skip("needs two GPUs")
    # Local batches may differ in size, and an all-to-all must be told how much to receive.
    forced = name.startswith("tables") and len(waits()) > 1
    assert [len(rank[name]) for rank in waits()] == [forced] * len(waits()), waits()[0][name]


@pytest.mark.parametrize("strategy", ["single", "dp"])
def test_nor_in_one_process_and_a_wait_would_be_counted(strategy):
    def both(gpt, recipe, devices):
        reading = replace(gpt, loss=lambda model, batch: (loss := gpt.loss(model, batch)) + 0 * loss.item())
        return waits_in_a_steady_step(gpt, recipe, devices), waits_in_a_steady_step(reading, R("single"))

    devices = 1 if strategy == "single" else min(2, torch.cuda.device_count())
    run = hk.launch(both, small_gpt(), R(strategy, "fp16", clip=1.0), devices, ranks=1, quiet=True)
    assert [len(found) for found in run.results[0]] == [0, 1]


def overflow_then_learn(gpt, dlrm):
    found = {}
    for name, recipe in RECIPES.items():
        if recipe.precision != "fp16" or recipe.model_ranks > 1:
            continue
        workload = dlrm if recipe.strategy == "tables" else gpt
        trainer = Trainer(workload, recipe.on(torch.distributed.get_world_size(), 1, 8), hk.device())
        for scale in (2.0**100, 2.0**8):
            before = [p.detach().clone() for p in trainer.model.parameters()]
            trainer.scaler = torch.GradScaler("cuda", init_scale=scale)
            trainer.step(load(workload, [[0, 1, 2, 3]], hk.device(), 0, 0), [4])
            moves = [
                (p.detach() - old).abs().sum()
                for p, old in zip(trainer.model.parameters(), before, strict=True)
            ]
            found[name, scale] = float(sum(getattr(m, "_local_tensor", m) for m in moves))
    return found


def test_a_step_that_overflows_in_fp16_is_skipped_by_every_optimizer():
    dlrm = hk.workload("dlrm", data="generated:2000")
    run = hk.launch(overflow_then_learn, small_gpt(), dlrm, ranks=min(2, hk.site().ranks), quiet=True)
    for (name, scale), moved in (item for rank in run.results for item in rank.items()):
        assert moved == 0 if scale == 2.0**100 else 0 < moved < float("inf"), name


def test_lazy_adamw_gives_the_cpus_result_when_rows_are_read_several_times():
    tables = [
        torch.nn.Embedding.from_pretrained(torch.ones(6, 2, device=d), False, sparse=True)
        for d in ("cpu", "cuda")
    ]
    for table in tables:
        optimizer = LazyAdamW(table.parameters(), lr=0.1)
        for rows in ([4, 1, 4, 4, 0], [1, 1, 5, 4]):
            read = table(torch.tensor(rows, device=table.weight.device))
            (read * torch.arange(len(rows), device=read.device)[:, None].cos()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(tables[1].weight.cpu(), tables[0].weight)


def test_attention_uses_a_fused_kernel():
    def fused_only(gpt):
        torch.backends.cuda.enable_math_sdp(False)  # without a fused kernel, attention now raises
        half = "bf16" if torch.cuda.is_bf16_supported(False) else "fp16"
        trainer = Trainer(gpt, R("single", half), hk.device())
        return trainer.step(load(gpt, [list(range(8))], hk.device(), 0, 0), [8]).item()

    assert hk.launch(fused_only, small_gpt(), ranks=1, quiet=True).results[0] == pytest.approx(5.5, rel=0.05)


@pytest.mark.real_gpu
def test_batches_copied_ahead_arrive_whole_and_in_order():
    gpt, indices = hk.workload("gpt", "medium"), [list(range(i, i + 16)) for i in range(20)]
    busy, arrived = torch.ones(4096, 4096, device="cuda"), []
    for tokens, _ in load(gpt, indices, torch.device("cuda", 0), workers=0, seed=0):
        busy @ busy
        arrived.append(tokens.clone())
    assert torch.equal(
        torch.stack(arrived).cpu(), torch.stack([gpt.batch(16, start=i)[0] for i in range(20)])
    )


def test_data_parallel_s_replicas_are_watched_on_their_threads():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def flops_and_activations(climate, gpus):
        model = torch.nn.DataParallel(climate.model().cuda(), list(range(gpus)))
        meter = hk.Meter(model, memory_step=1, warmup=1, peak_flops=1e12)
        batch = [tensor.cuda() for tensor in climate.batch(16)]
        with meter.step(samples=16):
            climate.loss(model, batch).backward()
        (memory,) = [event for event in meter.events if event["kind"] == "memory"]
        return memory["flops_per_sample"], memory["largest"]["activations"]

    one, two = (
        hk.launch(flops_and_activations, hk.workload("climate"), n, ranks=1).results[0] for n in (1, 2)
    )
    assert two[0] == one[0] / 2  # the first GPU's, which with its own peak gives the MFU
    assert two[1] == pytest.approx(one[1] / 2, rel=0.05)


def test_running_out_of_memory_in_the_first_step_leaves_a_curve():
    climate = replace(hk.workload("climate", "small"), batch_size=64)
    with pytest.raises(hk.RunFailed) as failure:
        hk.train(climate, R("single", memory_budget="150MiB"), steps=3, quiet=True)
    summary = failure.value.run.summary
    assert summary.out_of_memory and not summary.loss and len(summary.memory_curve["points"]) > 5


def test_tf32_is_set_where_the_gpu_has_it_and_is_always_reported():
    has_it = torch.cuda.get_device_capability() >= (8, 0)
    tiny = replace(hk.workload("climate"), held_out=None, steps=1)

    def setting():
        Trainer(tiny, R("single", tf32=True), hk.device())
        return torch.get_float32_matmul_precision()

    assert hk.launch(setting, ranks=1, quiet=True).results == ["high" if has_it else "highest"]
    assert hk.train(tiny, ranks=1, quiet=True).summary.recipe["tf32"] is False
    torch.set_float32_matmul_precision("high")  # in the notebook
    try:
        assert hk.train(tiny, ranks=1, quiet=True).summary.recipe["tf32"] is has_it
    finally:
        torch.set_float32_matmul_precision("highest")


def test_one_rank_among_fakes_has_the_memory_of_a_real_rank():
    if hk.site().ranks < 2:
        pytest.skip("needs two GPUs")

    def steps(climate, strategy):
        trainer = Trainer(climate, R(strategy), hk.device())
        meter = hk.Meter(trainer.parallel, trainer.optimizer)
        for batch in load(climate, [list(range(8))] * 3, hk.device(), 0, 0):
            with meter.step(samples=8):
                meter.log_loss(trainer.step(iter([batch]), [8]))

    for strategy in ("ddp", "fsdp"):
        real, fake = (
            hk.launch(steps, hk.workload("climate"), strategy, ranks=2, backend=backend, quiet=True).summary
            for backend in ("nccl", "fake")
        )
        assert fake.peak_bytes == pytest.approx(real.peak_bytes, rel=0.02)
        assert fake.collectives == real.collectives and fake.global_batch == real.global_batch == 16
        assert real.loss and not fake.loss


def test_ranks_share_a_gpu_only_when_asked(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("HPCAI_RANKS_PER_GPU", raising=False)
    tiny = replace(hk.workload("climate"), held_out=None, steps=3)
    with pytest.raises(hk.UsageError, match="HPCAI_RANKS_PER_GPU"):
        hk.train(tiny, ranks=2, device="cuda")
    monkeypatch.setenv("HPCAI_RANKS_PER_GPU", "2")
    alone, shared = (hk.train(tiny, R(s), quiet=True).summary for s in ("single", "fsdp"))
    assert shared.loss == pytest.approx(alone.loss, rel=1e-4)
    assert (shared.device, shared.ranks, shared.ranks_per_gpu) == ("cuda", 2, 2)
    assert "take turns" in shared.stand_in and shared.mfu is None
