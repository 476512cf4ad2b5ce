"""Launching an unchanged script beside torchrun, and what measuring it costs.

    python benchmarks/script.py

The three ways to start the script take turns. The cost of measuring is timed where it weighs most, on a step
that is all Python: 24 tiny blocks under DDP. Exits with 1 if a target is missed.
"""

import gc
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median, quantiles

import hpcai_kit as hk

SCRIPT = Path(__file__).parents[1] / "tests/scripts/plain.py"
BIN = Path(sys.executable).parent


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_shell(*command):
    return lambda: subprocess.run([*command, SCRIPT], check=True, capture_output=True)


def step_times(rounds):
    import torch
    from torch import nn

    from hpcai_kit.measure.script_meter import measuring

    blocks = [
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)) for _ in range(24)
    ]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks).to(hk.device()))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    x, times = torch.randn(4, 16, device=hk.device()), {False: [], True: []}

    def steps(count):
        for _ in range(count):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    for round_ in range(rounds):
        for measured in (False, True) if round_ % 2 else (True, False):
            gc.collect()
            with measuring("steps") if measured else nullcontext():
                steps(15)  # these have their memory watched, or keep a timeline
                times[measured].append(seconds(lambda: steps(50)))
    return [with_ / without for without, with_ in zip(times[False], times[True], strict=True)]


def main():
    ways = {
        "torchrun": in_shell(
            BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
        ),
        "hpcai launch": in_shell(BIN / "hpcai", "launch", "--ranks=2", "--site=local"),
        "hk.launch": lambda: hk.launch(SCRIPT, ranks=2, site="local", quiet=True),
    }
    rounds = [{name: seconds(work) for name, work in ways.items()} for _ in range(6)][1:]
    taken = {name: median(round_[name] for round_ in rounds) for name in ways}
    for name, time_ in taken.items():
        print(f"{name:13} {time_:6.2f} s, {taken['torchrun'] / time_:5.1f} times as fast as torchrun")
    ratios = hk.launch(step_times, 30, site="local", quiet=True).results[0]
    low, middle, high = quantiles(ratios, method="inclusive")
    print(f"a measured step takes {middle:.3f} times as long (quartiles {low:.3f} to {high:.3f})")
    targets = {
        "a repeat launch is 10 times as fast": taken["torchrun"] >= 10 * taken["hk.launch"],
        "a cold one is no slower": taken["torchrun"] >= taken["hpcai launch"],
        "measuring costs at most 3%": middle <= 1.03,
    }
    for target, met in targets.items():
        print(f"{target}: {'met' if met else 'MISSED'}")
    return not all(targets.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["HPCAI_RUNS"]:
        sys.exit(main())
