"""The kit's loop, timers on, beside a hand-written PyTorch loop and accelerate's.

    .venv/bin/python benchmarks/loop.py [--size small] [--rounds 30] [--only meter|loops]

The loops take turns in the same processes, with the same model, batch and fused AdamW. All are timed from
outside, from one optimizer step to the next. The first two steps of a turn are left out: the second is the
kit's memory probe. accelerate runs under DDP only, since its FSDP needs an accelerator.
The Meter's own cost is timed where it weighs most, on a step that is all Python, as a GPU's often is: 24 tiny
blocks under DDP. Turns of 100 steps, with a new Meter and without any, are timed whole.
Exits with 1 if a target is missed.
"""

import argparse
import gc
import sys
from dataclasses import replace
from itertools import islice, pairwise
from statistics import median, quantiles

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import hpcai_kit as hk
from hpcai_kit.measure.clock import Clock
from hpcai_kit.training.loop import Plan, local_batches, take_steps
from hpcai_kit.training.trainer import Trainer

STEPS = 8  # a turn
TARGETS = {"hand-written": 0.99, "accelerate": 1.0}
METER_STEPS, METER_TARGET = 100, 1.03


def kit(workload, strategy):
    plan = Plan(replace(workload, steps=STEPS), hk.Recipe(strategy), "kit")
    trainer = Trainer(plan.workload, plan.recipe, hk.device())

    def turn():
        trainer.steps_done = 0
        take_steps(
            trainer, plan, local_batches(plan.workload, plan.recipe, hk.device(), 0, last=plan.workload.steps)
        )

    return trainer.optimizer, turn


def loader_options(workload):
    return {
        "batch_size": workload.batch_size // dist.get_world_size(),
        "pin_memory": hk.device().type == "cuda",
    }


def hand_written(workload, strategy):
    device = hk.device()
    model = workload.model().to(device)
    if strategy == "ddp":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), workload.lr, fused=True)
    loader = DataLoader(workload.data, sampler=DistributedSampler(workload.data), **loader_options(workload))

    def turn():
        for batch in islice(loader, STEPS):
            workload.loss(model, [part.to(device, non_blocking=True) for part in batch]).backward()
            optimizer.step()
            optimizer.zero_grad()

    return optimizer, turn


def with_accelerate(workload, _):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=hk.device().type == "cpu")
    model = workload.model().to(accelerator.device)
    inner = torch.optim.AdamW(model.parameters(), workload.lr, fused=True)
    loader = DataLoader(workload.data, shuffle=True, **loader_options(workload))
    model, optimizer, loader = accelerator.prepare(model, inner, loader)
    assert isinstance(model, DistributedDataParallel) or dist.get_world_size() == 1

    def turn():
        for batch in islice(loader, STEPS):
            accelerator.backward(workload.loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()

    return inner, turn


def take_turns(workload, strategy, rounds):
    """Each loop's median step in each round, in seconds."""
    makers = {"kit": kit, "hand-written": hand_written} | (
        {"accelerate": with_accelerate} if strategy == "ddp" else {}
    )
    loops = [(name, *make(workload, strategy)) for name, make in makers.items()]
    clock, ends, times = Clock(hk.device()), [], {name: [] for name in makers}
    for _, optimizer, _ in loops:
        optimizer.register_step_post_hook(lambda *_: ends.append(clock.now()))
    for round_ in range(rounds):
        first = round_ % len(loops)
        for name, _, turn in loops[first:] + loops[:first]:
            ends.clear()
            gc.collect()  # the kit's Meter, and its hooks, must be gone while the others run
            dist.barrier()
            turn()
            times[name].append(median(clock.seconds(a, b) for a, b in pairwise(ends[2:])))
    return times


def with_and_without_meter(rounds):
    """The mean step of each turn, in seconds: without a Meter, and with one."""
    device = hk.device()
    blocks = [
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)) for _ in range(24)
    ]
    model = DistributedDataParallel(nn.Sequential(*blocks).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    x, clock, times = torch.randn(4, 16, device=device), Clock(device), {False: [], True: []}

    def step():
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def turn(metered):
        meter = hk.Meter(model, optimizer, warmup=0, memory_step=None) if metered else None
        dist.barrier()
        start = clock.now()
        for _ in range(METER_STEPS):
            if meter is None:
                step()
            else:
                with meter.step(samples=len(x)):
                    meter.log_loss(step())
        if meter is not None:
            meter.flush()
        return clock.seconds(start, clock.now()) / METER_STEPS

    for round_ in range(rounds):
        for metered in (False, True) if round_ % 2 else (True, False):
            gc.collect()
            times[metered].append(turn(metered))
    return times[False], times[True]


def meter_is_too_slow(rounds):
    plain, metered = hk.launch(with_and_without_meter, rounds, site="local", quiet=True).results[0]
    low, middle, high = quantiles([b / a for a, b in zip(plain, metered, strict=True)], method="inclusive")
    print(
        f"Meter: {median(plain) * 1e3:.2f} ms without, {median(metered) * 1e3:.2f} ms with: "
        f"{middle:.3f} times as long (quartiles {low:.3f} to {high:.3f}; target {METER_TARGET})"
    )
    return middle > METER_TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", help="of the gpt model; by default to suit the devices")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--only", choices=["meter", "loops"])
    options = parser.parse_args()
    print(hk.site("local"))
    missed = options.only != "loops" and meter_is_too_slow(options.rounds)
    if options.only == "meter":
        return missed
    workload = (
        hk.workload("gpt", options.size)
        if options.size
        else hk.workload_for("gpt", site="local", on_cpu="small")
    )
    print(workload)
    for strategy in ("ddp", "fsdp"):
        times = hk.launch(take_turns, workload, strategy, options.rounds, site="local", quiet=True).results[0]
        ours = times.pop("kit")
        for name, theirs in times.items():
            low, middle, high = quantiles(
                [b / a for a, b in zip(ours, theirs, strict=True)], method="inclusive"
            )
            missed |= middle < TARGETS[name]
            print(
                f"{strategy:5} kit {median(ours) * 1e3:6.1f} ms, {name:12} {median(theirs) * 1e3:6.1f} ms: "
                f"{middle:.3f} of its throughput (quartiles {low:.3f} to {high:.3f}; target {TARGETS[name]})"
            )
    return missed


if __name__ == "__main__":
    sys.exit(main())
